"""The types of CSV cells, and the notes on them."""

import pytest

import granular
from granular.tools import import_data

CELLS = [
    ("1 -2 0", "int", [1, -2, 0]),
    ("12345678901234567890 1", "int?", [12345678901234567890, 1]),
    ("1 2.5 1e-05 .5 1e5", "float", [1.0, 2.5, 1e-5, 0.5, 1e5]),
    ("1.50 2.5 3", "float", [1.5, 2.5, 3.0]),
    ("0.5 inf 1.000000000000000056e-01", "float", [0.5, float("inf"), 0.1]),
    ("true FALSE True", "bool", [True, False, True]),
    ('1 ~ ""', "int?", [1, None, None]),
    ('a ~ ""', "utf8?", ["a", None, ""]),
    ('"a,"",b" """" ""', "utf8", ['a,",b', '"', ""]),
    ('5" 6"" x', "utf8", ['5"', '6""', "x"]),
    ("~ ~", "utf8?", [None, None]),
]
TEXTS = [
    "007 8",
    "1e5 12",
    "+1 2",
    "-0 1",
    "9007199254740993 0.5",
    "9007199254740993.0 0.5",
    "0.12345678901234567890123 0.5",
    "1e999 0.5",
    "1e-999 0.5",
    "NaN 1",
    "NA 1.5",
    "null None",
    "true 1",
    "2024-01-02 01/02/2024",
    "1_000 2",
    "١٢ 3",
]


@pytest.mark.parametrize(
    ("cells", "kind", "values"), CELLS + [(cells, "utf8", cells.split()) for cells in TEXTS]
)
def test_cells_keep_their_values(load_text, cells, kind, values):
    found, columns = load_text("n,x\n" + "".join(f"1,{c.strip('~')}\n" for c in cells.split()))
    assert (found.spec["x"], repr(columns["x"])) == (kind, repr(values))


def test_numbers_that_stay_text_come_with_a_remedy(load_text):
    text = "a;b;c\n1;1,5;1\nNA;2,25;007\n"
    notes = load_text(text, delimiter=";")[0].notes
    assert "line 3 has 'NA'" in notes[0]
    assert "--decimal-comma" in notes[1]
    assert "line 3 has '007'" in notes[2]
    options = {"missing": ["NA"], "decimal_comma": True, "types": {"c": "int"}}
    found, columns = load_text(text, delimiter=";", **options)
    assert (columns, found.notes) == ({"a": [1, None], "b": [1.5, 2.25], "c": [1, 7]}, [])
    assert load_text("a;b\n1;1.234\n2;2,5\n", decimal_comma=True)[1]["b"] == ["1.234", "2,5"]


@pytest.mark.parametrize(("one", "other"), [("1.9", "1.10"), ("3.8", "3.10"), ("250.0", "250.00")])
def test_a_zero_that_may_matter_needs_a_choice(load_text, one, other):
    text = f"version,size\n{one},1.0\n{other},2.5\n"
    with pytest.raises(ValueError, match=rf"line 3, column 'version': '{other}'.*version=utf8"):
        load_text(text)
    assert load_text(text, types={"version": "utf8"})[1]["version"] == [one, other]


def test_versions_in_two_files_need_a_choice(tmp_path, make, load):
    source = make(tmp_path / "s", {"a.csv": b"python\n3.8\n3.9\n", "b.csv": b"python\n3.10\n"})
    with pytest.raises(ValueError, match=r"b\.csv, line 2.*'3\.10' may be a version"):
        load(source)


def test_prices_are_floats(load_text):
    found, columns = load_text("price\n1.50\n2.25\n1.10\n3\n")
    assert (columns["price"], found.notes) == ([1.5, 2.25, 1.1, 3.0], [])


@pytest.mark.parametrize(
    "name, text, refused",
    [
        ("a.csv", "n;x\n12;a\n1.234;b\n", True),
        ("a.tsv", "n\tx\n12\t0,5\n1.234\t2,25\n", True),
        ("a.csv", "n,x\n12,a\n1.234,b\n", False),
        ("a.csv", "n;x\n12;a\n0.234;b\n", False),
    ],
)
def test_a_point_that_may_mark_thousands_is_refused(tmp_path, name, text, refused):
    (tmp_path / name).write_text(text)
    if refused:
        with pytest.raises(ValueError, match=r"line 3.*'1\.234'.*thousands.*--type n=float"):
            import_data(tmp_path / name, tmp_path / "out")
    found = import_data(tmp_path / name, tmp_path / "out", types={"n": "float"} if refused else {})
    assert found.spec["n"] == "float"
    import_data(tmp_path / name, tmp_path / "commas", decimal_comma=True)
    assert granular.open(tmp_path / "commas")[0]["n"] == "12"


@pytest.mark.parametrize(("cell", "comma"), [("1,234.75", False), ("1.234,75", True)])
def test_a_type_is_not_suggested_for_numbers_that_it_refuses(load_text, cell, comma):
    text, options = f"n;x\n1;5\n2;{cell}\n", {"delimiter": ";", "decimal_comma": comma}
    [note] = load_text(text, **options)[0].notes
    assert note.endswith("without separators of thousands.")
    with pytest.raises(ValueError, match="not a number"):
        load_text(text, types={"x": "float"}, **options)
