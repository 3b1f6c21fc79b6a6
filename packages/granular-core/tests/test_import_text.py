"""CSV, TSV and JSON Lines: no value changes, however the file was saved."""

import csv
import gzip
import io
import json
import random

import numpy as np
import pytest

import granular
from granular.importing.formats import _text_files
from granular.tools import import_data


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray) else value


@pytest.fixture
def load(tmp_path):
    """Import some text, and return the findings and the columns."""

    def load(content, name="a.csv", **options):
        source = tmp_path / name
        source.write_bytes(content.encode() if isinstance(content, str) else content)
        dataset = tmp_path / f"out{len(list(tmp_path.iterdir()))}"
        found = import_data(source, dataset, workers=0, **options)
        reader = granular.open(dataset)
        assert (reader.spec, len(reader)) == (found.spec, found.length)
        return found, {key: [plain(row[key]) for row in reader] for key in found.spec}

    return load


CELLS = [
    ("1 -2 0", "int", [1, -2, 0]),
    ("12345678901234567890 1", "int", [12345678901234567890, 1]),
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
def test_cells_keep_their_values(load, cells, kind, values):
    found, columns = load("n,x\n" + "".join(f"1,{c.strip('~')}\n" for c in cells.split()))
    assert (found.spec["x"], repr(columns["x"])) == (kind, repr(values))


def test_numbers_that_stay_text_come_with_a_remedy(load):
    text = "a;b;c\n1;1,5;1\nNA;2,25;007\n"
    notes = load(text, delimiter=";")[0].notes
    assert "line 3 has 'NA'" in notes[0]
    assert "--decimal-comma" in notes[1]
    assert "line 3 has '007'" in notes[2]
    options = {"missing": ["NA"], "decimal_comma": True, "types": {"c": "int"}}
    found, columns = load(text, delimiter=";", **options)
    assert (columns, found.notes) == ({"a": [1, None], "b": [1.5, 2.25], "c": [1, 7]}, [])
    assert load("a;b\n1;1.234\n2;2,5\n", decimal_comma=True)[1]["b"] == ["1.234", "2,5"]


def test_dropped_zeros_get_a_note(load):
    text = "version,size\n1.9,1.0\n1.10,2.5\n"
    [note] = load(text)[0].notes
    assert "'1.10' at a.csv, line 3. If one of ['version']" in note
    found, columns = load(text, types={"version": "utf8"})
    assert (columns["version"], found.notes) == (["1.9", "1.10"], [])


CLEAN = 'id,Sepal Length,größe\n1,5.1,"a\nb"\n2,4.9,"x, y"\n3,,z\n'
SEMI = 'id;Sepal Length;größe\n1;5.1;"a\nb"\n2;4.9;x, y\n3;;z\n'
SAVED = {
    "bom": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n").replace("a\r\nb", "a\nb"),
    "cr": CLEAN.replace("\n", "\r").replace("a\rb", "a\nb"),
    "no last newline": CLEAN[:-1],
    "semicolons": SEMI,
    "tabs": SEMI.replace(";", "\t"),
    "sep line": "sep=;\n" + SEMI,
    "blank rows": "\n\n" + CLEAN.replace("\n2,", "\n\n,,\n  \n2,") + "\n,,\n",
    "title": "Iris\n" + CLEAN,
    "padded title": "Iris;;\n;;\n" + SEMI,
    "title with commas": "Iris, by size, in cm, 2024\n\n" + CLEAN,
    "title with commas over semicolons": "Iris, by size\n" + SEMI,
    "title in the table's width": "Iris, by size, 2024\n\n" + CLEAN,
    "title over each group": "Sizes,,Words\n" + CLEAN,
    "joined files": CLEAN.replace("\n3,", "\nid,Sepal Length,größe\n3,"),
    "remarks": "# from the lab\nExported,2024-01-02\n\n" + CLEAN,
    "unused columns": 'id,Sepal Length,größe,,\n1,5.1,"a\nb",,\n2,4.9,"x, y",,\n3,,z,,\n',
    "trailing delimiter": 'id,Sepal Length,größe\n1,5.1,"a\nb",\n2,4.9,"x, y",\n3,,z,\n',
    "all quoted": '"id","Sepal Length","größe"\n"1","5.1","a\nb"\n"2","4.9","x, y"\n"3","","z"\n',
    "spaces": 'id, Sepal Length, größe\n1, 5.1, "a\nb"\n2, 4.9, "x, y"\n3, , z\n',
}
EXPECTED = {"id": [1, 2, 3], "Sepal Length": [5.1, 4.9, None], "größe": ["a\nb", "x, y", "z"]}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(load, how):
    found, columns = load(SAVED[how])
    assert columns == EXPECTED
    assert ("title" in how or how == "remarks") == any("title" in s.reason for s in found.skipped)


def test_encodings_are_never_guessed(load):
    for encoding in "cp1252", "utf-16", "utf-16-be":
        data = gzip.compress(CLEAN.encode(encoding))
        with pytest.raises(ValueError, match=r"A\.CSV\.GZ .*--encoding"):
            load(data, "A.CSV.GZ")
        assert load(data, "A.CSV.GZ", encoding=encoding)[1] == EXPECTED


@pytest.mark.parametrize(
    ("text", "options", "columns"),
    [
        ("tags\na;b\nc\n", {}, {"tags": ["a;b", "c"]}),
        ("all tags\na|b\nc|b\n", {}, {"all tags": ["a|b", "c|b"]}),
        ("tags\na;b\nc;d\n", {"delimiter": ","}, {"tags": ["a;b", "c;d"]}),
        (",0\na,x\nb,y\n", {}, {"column": ["a", "b"], "0": ["x", "y"]}),
        ("a,b,c\n\nx,y\nu,v\n", {}, {"a": ["x", "u"], "b": ["y", "v"], "c": [None, None]}),
        ("a,b,,\nx,y,,z\nu,v,,w\n", {}, {"a": ["x", "u"], "b": ["y", "v"], "column": ["z", "w"]}),
        ("GDP,,\nland,2020,2021\nx,1,2\n", {}, {"land": ["x"], "2020": [1], "2021": [2]}),
        ("Towns\nname,land\nUlm,DE\n", {}, {"name": ["Ulm"], "land": ["DE"]}),
        ('"a\r\nb",c\r1,2\r', {}, {"a__b": [1], "c": [2]}),
        ('x\n""\n\n1\n', {}, {"x": [None, 1]}),
        ("a,b,c\n1,2\n3\n4,5,6\n", {}, {"a": [1, 3, 4], "b": [2, None, 5], "c": [None, None, 6]}),
        (",a\n0,x\n", {}, {"column": [0], "a": ["x"]}),
        ("a,b\n", {}, {"a": [], "b": []}),
        ("name,2020\nx,1\n", {}, {"name": ["x"], "2020": [1]}),
        ("1,2\n3,4\n", {"header": 0}, {"column_1": [1, 3], "column_2": [2, 4]}),
        ("x,y\na,b\n1,2\n", {"header": 2}, {"a": [1], "b": [2]}),
        ('a\tb\n"x" y\t"\n', {"quote": "none"}, {"a": ['"x" y'], "b": ['"']}),
        ("a:b\n1:2\n", {"delimiter": ":"}, {"a": [1], "b": [2]}),
        ('a,b\n1,"[1, 2]"\n', {"types": {"b": "array:uint8"}}, {"a": [1], "b": [[1, 2]]}),
        (f'a,b\n1,"{"x" * 999_999}\n"\n', {}, {"a": [1], "b": ["x" * 999_999 + "\n"]}),
    ],
    ids=range(20),
)
def test_shapes_of_table(load, text, options, columns):
    assert load(text, **options)[1] == columns


def test_doubtful_rows_get_a_note(load):
    notes = load('a\tb\n1\t"x\n2\ty"\n3\n\t\n', "a.tsv")[0].notes
    assert [note.split(", line ")[1][0] for note in notes] == ["2", "4", "5"]
    assert "--quote none" in notes[0]


@pytest.mark.parametrize("block", [10, 1000])
def test_quotes_in_tsv_are_text_if_one_is_stray(load, monkeypatch, block):
    monkeypatch.setattr(_text_files, "BLOCK", block)
    start = "en\tde\nGood day.\tGuten Tag.\n"
    stray, enclosed = 'Say "hi".\t"Hallo", bitte.\n', '"Good bye."\t"Ade."\n'
    found, columns = load(start + stray + enclosed, "a.tsv")
    assert columns["de"] == ["Guten Tag.", '"Hallo", bitte.', '"Ade."']
    assert "line 3 has a stray" in found.notes[0]
    found, columns = load(start + enclosed, "a.tsv")
    assert columns["de"] == ["Guten Tag.", "Ade."]
    assert "--quote none" in found.notes[0]
    if block == 10:  # By then, rows were read the other way.
        with pytest.raises(ValueError, match="line 4 has a stray quote"):
            load(start + enclosed + stray, "a.tsv")


@pytest.mark.parametrize(
    "text",
    ["Go.\tGeh.\nHi.\tHallo!", "a\tspam\nb\tspam", "a\t1\nb\t2", "T\t\t\na\tb\t\n1\t2\t3\n4\t5\t6"],
)
def test_a_header_that_looks_like_data_gets_a_note(load, text):
    assert "--header 0" in load(text, "a.tsv")[0].notes[0]


def test_commas_do_not_split_prose_in_tsv(load):
    assert load("Hi, you\nyes, sir\nno, sir\n", "a.tsv")[1] == {"Hi, you": ["yes, sir", "no, sir"]}


def test_names_become_keys_by_one_rule(load):
    header = ["a/b", "a_b", "Label", "label", "Label", "", "refs", ".x", " y ", "é" * 150]
    found, columns = load(",".join(header) + "\n" + ",".join("abcdefghij") + "\n")
    keys = ["a_b_2", "a_b", "Label", "label_2", "Label_3", "column", "refs_2", "_x", "y", "é" * 100]
    assert columns == {key: [value] for key, value in zip(keys, "abcdefghij", strict=True)}
    assert found.renamed == {k: n for k, n in zip(keys, header, strict=True) if k != n}
    picked = load(",".join(header) + "\n" + ",".join("abcdefghij"), keys=["a/b", "Label_3"])[1]
    assert picked == {"a_b_2": ["a"], "Label_3": ["e"]}


def lines(*values):
    return "".join(f'{{"x": {value}}}\n' for value in values)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (["1", "123456789012345678901234567890"], "int"),
        (["1", "0.5", "1e308", "-Infinity"], "float"),
        (["9007199254740993", "0.5"], "msgpack"),
        (["1", '"1"', "null"], "msgpack?"),
        (["1", "true"], "msgpack"),
        (['"007"', '""', '"\\u2028"', "null"], "utf8?"),
        (["[]", "[1, 2]", "[9007199254740993]"], "array"),
        (["[[1, 2], [3, 4]]", "[[0.5]]", "[]", "null"], "array?"),
        (["[9007199254740993]", "[0.5]"], "msgpack"),
        (["[1, true]", "[1, null]", "[[1], []]"], "msgpack"),
        (["[1]", "[[1]]"], "msgpack"),
        (["[1]", "[123456789012345678901234567890]"], "int[]"),
        (['["a"]', "[]"], "utf8[]"),
        (['["a"]', "[]", "null"], "utf8[]?"),
        (['{"a": {"b": [1, 2.5]}}', "{}"], "msgpack"),
    ],
)
def test_json_values_keep_their_values(load, values, kind):
    found, columns = load(lines(*values), "a.jsonl")
    assert (found.spec["x"], columns["x"]) == (kind, [json.loads(value) for value in values])


def test_overrides_convert_json(load):
    text = lines("0.12345678901234567890123", '{"a": [1e999, 99999999999999999999]}', '"t"')
    texts = ["0.12345678901234567890123", '{"a": [1E+999, 99999999999999999999]}', "t"]
    assert load(text, "a.jsonl", types={"x": "utf8"})[1]["x"] == texts
    assert load(lines(texts[0]), "a.jsonl", types={"x": "float"})[1]["x"] == [float(texts[0])]
    assert load(lines('"12"', "3.0"), "a.jsonl", types={"x": "i64"})[1]["x"] == [12, 3]


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.csv", 'a,b\n1,2\n3,"x\n4,5\n', {}, "line 3: a quote is never closed"),
        ("a.csv", 'a,b\n1,"x\n2,"y"\n', {}, "line 2: a quote is out of place"),
        ("a.csv", 'a,b\n1,"\n"\n2,3\n4,5,6\n7,8\n', {}, "line 5 has 3 cells"),
        ("a.csv", "name\nann\nbob\nLee,Jo\n", {}, "line 4 has 2 cells"),
        ("a.csv", "text\nyes, sir\nno, sir\n", {}, "line 2 has 2 cells"),
        ("a.csv", "a,b\nr,1,2\ns,3,4\n", {}, "line 2 has 3 cells"),
        ("a.csv", "a,b\nr,s,t,u\nv,w,x,y\n", {}, "line 2 has 4 cells"),
        ("a.csv", "Preis in Euro\n1,5\n2,25\n", {}, "line 2 has 2 cells.*--delimiter tab"),
        ("a.csv", "Name;Preis,EUR\nA;1,5\n", {}, "with ',' or with ';'.*--delimiter"),
        ("a.csv", "1,a|b|c\n2,d|e|f\n", {"header": 0}, "--delimiter"),
        ("a.csv", "my tags\na;b\nc;d\n", {}, "--delimiter"),
        ("a.csv", "a\n1\n", {"delimiter": '"'}, "must differ"),
        ("a.json", '[{"a": 1},\n{"a": 2}', {}, "line 2, item 2: Expecting ','"),
        ("a.json", '[{"a": 1},\n{"a": x}]', {}, "line 2, item 2: Expecting value"),
        ("a.json", '[{"a": 1}, 2]', {}, "line 1, item 2: .*one JSON object"),
        ("a.json", '[{"a": 1}]\n[{"a": 2}]', {}, "goes on after its array"),
        ("a.jsonl", lines("null", '{"k": 1}'), {"types": {"x": "utf8[]"}}, "line 2.* one dict"),
        ("a.csv", "a\n1\n\n1.5\n", {"types": {"a": "int"}}, "line 4, column 'a'.* '1.5'"),
        ("a.csv", "a\n9007199254740993\n", {"types": {"a": "float"}}, "line 2, column 'a'"),
        ("a.csv", "a\n1\n", {"keys": ["b"]}, r"--keys names 'b'.*\['a'\]"),
        ("a.csv", "a\n1\n", {"types": {"b": "int"}}, "--type names 'b'"),
        ("a.csv", "a\n1\n", {"types": {"a": "integer"}}, "No codec .* 'integer'"),
        ("a.csv", "a\n1\n", {"encoding": "zip"}, "no text encoding"),
        ("a.csv", "\n", {}, "no data"),
        ("a.csv.gz", gzip.compress(b"a\n1\n", mtime=0)[:-6], {}, "not a whole gzip file"),
        ("a.xlsx", "a", {}, "Pass --format"),
        ("a.jsonl", lines(1), {"delimiter": ";"}, "no option 'delimiter'"),
        ("a.jsonl", lines(1) + '\n{"x": 1', {}, "line 3, character 8"),
        ("a.jsonl", "[1]\n", {}, "line 1.*one JSON object"),
        ("a.jsonl", lines(1, '{"k": 1, "k": 2}'), {}, "line 2: .* 'k' twice"),
        ("a.jsonl", lines(1, "1e999"), {}, "line 2, column 'x'.*--type x=utf8"),
        ("a.jsonl", lines("1e999"), {"types": {"x": "float"}}, "range of a float"),
        ("a.jsonl", lines(0.5, 10**30), {}, "line 2, column 'x'"),
        ("a.jsonl", lines('"a"', '"\\ud83d"'), {}, "line 2, column 'x'.*surrogate"),
        ("a.jsonl", lines("[" * 10**5), {}, "line 1"),
        ("a.jsonl", lines("[1]", "[300]"), {"types": {"x": "array:uint8"}}, "line 2.*fit uint8"),
        ("a.jsonl", json.dumps(dict.fromkeys(range(10_001))), {}, "more than 10,000"),
    ],
    ids=range(37),
)
def test_bad_input_is_named_before_anything_is_written(
    load, tmp_path, name, text, options, message
):
    with pytest.raises(ValueError, match=message):
        load(text, name, **options)
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_a_late_change_of_type_widens_the_column(tmp_path):
    (tmp_path / "a.csv").write_text("a,b,c\n" + "1,1,1\n" * 100_000 + "0.5,x,\n")
    found = import_data(tmp_path / "a.csv", tmp_path / "out", workers=0)
    assert found.spec == {"a": "float", "b": "utf8", "c": "int?"}
    reader = granular.open(tmp_path / "out")
    assert [reader[0], reader[100_000]] == [
        {"a": 1, "b": "1", "c": 1},
        {"a": 0.5, "b": "x", "c": None},
    ]
    assert "a.csv, line 100002 has 'x'" in found.notes[0]


def random_rows(rng, nested):
    def word():
        return "w" + "".join(rng.choices('ab ,;\t"\n\r\\é\u2028\0', k=rng.randrange(6)))

    makers = [
        word,
        lambda: rng.getrandbits(rng.choice([3, 70])) - 4,
        lambda: rng.random() * 10.0 ** rng.randint(-20, 20),
        lambda: rng.random() < 0.5,
    ]
    if nested:
        makers += [
            lambda: [word() for _ in range(rng.randrange(3))],
            lambda: [rng.random() for _ in range(rng.randrange(3))],
            lambda: rng.choice([1, "a", {"k": [word()]}, [], 2.5]),
        ]
    columns = {f"k{at}": (rng.choice(makers), rng.choice([0, 0.2])) for at in range(4)}
    return [
        {"n": n}
        | {k: None if rng.random() < gaps else make() for k, (make, gaps) in columns.items()}
        for n in range(rng.randint(1, 40))
    ]


@pytest.mark.parametrize("seed", range(30))
def test_random_rows_come_back(load, monkeypatch, seed):
    rng = random.Random(seed)
    monkeypatch.setattr(_text_files, "BLOCK", rng.choice([30, 100, 1000]))  # Many chunks.
    rows = random_rows(rng, nested=seed % 2)
    if seed % 2:
        sparse = [{k: v for k, v in r.items() if v is not None or not r["n"]} for r in rows]
        name, text = "a.jsonl", "\n".join(json.dumps(r, ensure_ascii=seed % 3) for r in sparse)
        if seed % 4 == 1:
            name, text = "a.json", json.dumps(sparse, indent=rng.choice([None, 2]))
    else:
        out = io.StringIO(newline="")
        writer = csv.DictWriter(out, rows[0], delimiter=rng.choice(",;\t"))
        writer.writeheader()
        writer.writerows(rows)
        name, text = "a.csv", out.getvalue()
    assert load(text, name)[1] == {key: [row[key] for row in rows] for key in rows[0]}


@pytest.mark.parametrize(
    "name, text, noted",
    [
        ("a.csv", "n;x\n12;a\n1.234;b\n", True),
        ("a.tsv", "n\tx\n12\t0,5\n1.234\t2,25\n", True),
        ("a.csv", "n,x\n12,a\n1.234,b\n", False),
        ("a.csv", "n;x\n12;a\n0.234;b\n", False),
    ],
)
def test_a_point_that_may_mark_thousands_gets_a_note(tmp_path, name, text, noted):
    (tmp_path / name).write_text(text)
    found = import_data(tmp_path / name, tmp_path / "out")
    assert any("'1.234'" in note and "thousands" in note for note in found.notes) == noted
    import_data(tmp_path / name, tmp_path / "commas", decimal_comma=True)
    assert granular.open(tmp_path / "commas")[0]["n"] == "12"
