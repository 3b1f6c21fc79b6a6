"""CSV and TSV, however the file was saved."""

import gzip

import pytest

from granular.importing.formats import _text_files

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
    "joined with marks": CLEAN.replace("\n3,", "\n\ufeffid,Sepal Length,größe\n3,"),
    "unused header cells": CLEAN.replace("größe", "größe,,"),
    "remarks": "# from the lab\nExported,2024-01-02\n\n" + CLEAN,
    "unused columns": 'id,Sepal Length,größe,,\n1,5.1,"a\nb",,\n2,4.9,"x, y",,\n3,,z,,\n',
    "trailing delimiter": 'id,Sepal Length,größe\n1,5.1,"a\nb",\n2,4.9,"x, y",\n3,,z,\n',
    "all quoted": '"id","Sepal Length","größe"\n"1","5.1","a\nb"\n"2","4.9","x, y"\n"3","","z"\n',
    "spaces": 'id, Sepal Length, größe\n1, 5.1, "a\nb"\n2, 4.9, "x, y"\n3, , z\n',
}
SHORT = {"keep_rows": ["short"]}
EXPECTED = {"id": [1, 2, 3], "Sepal Length": [5.1, 4.9, None], "größe": ["a\nb", "x, y", "z"]}


@pytest.mark.parametrize("how", SAVED)
def test_files_as_people_save_them(load_text, how):
    found, columns = load_text(SAVED[how])
    assert columns == EXPECTED
    assert ("title" in how or how == "remarks") == any("title" in s.reason for s in found.skipped)


def test_encodings_are_never_guessed(load_text):
    for encoding in "cp1252", "utf-16", "utf-16-be":
        data = gzip.compress(CLEAN.encode(encoding))
        with pytest.raises(ValueError, match=r"A\.CSV\.GZ .*--encoding"):
            load_text(data, "A.CSV.GZ")
        assert load_text(data, "A.CSV.GZ", encoding=encoding)[1] == EXPECTED


@pytest.mark.parametrize(
    ("text", "options", "columns"),
    [
        ("tags\na;b\nc\n", {}, {"tags": ["a;b", "c"]}),
        ("all tags\na|b\nc|b\n", {}, {"all tags": ["a|b", "c|b"]}),
        ("tags\na;b\nc;d\n", {"delimiter": ","}, {"tags": ["a;b", "c;d"]}),
        (",0\na,x\nb,y\n", {}, {"column": ["a", "b"], "0": ["x", "y"]}),
        ("a,b,c\n\nx,y\nu,v\n", SHORT, {"a": ["x", "u"], "b": ["y", "v"], "c": [None, None]}),
        ("a,b,,\nx,y,,z\nu,v,,w\n", {}, {"a": ["x", "u"], "b": ["y", "v"], "column": ["z", "w"]}),
        ("GDP,,\nland,2020,2021\nx,1,2\n", {}, {"land": ["x"], "2020": [1], "2021": [2]}),
        ("Towns\nname,land\nUlm,DE\n", {}, {"name": ["Ulm"], "land": ["DE"]}),
        ('"a\r\nb",c\r1,2\r', {}, {"a__b": [1], "c": [2]}),
        ('x\n""\n\n1\n', {}, {"x": [None, 1]}),
        (
            "a,b,c\n1,2\n3\n4,5,6\n",
            SHORT,
            {"a": [1, 3, 4], "b": [2, None, 5], "c": [None, None, 6]},
        ),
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
def test_shapes_of_table(load_text, text, options, columns):
    assert load_text(text, **options)[1] == columns


@pytest.mark.parametrize(
    ("kind", "line", "text"),
    [
        ("short", 3, "a,b,c\n1,2,x\n3,y\n4,5,z\n"),
        ("header", 3, "word,meaning\nHaus,house\nword,meaning\nMaus,mouse\n"),
        ("totals", 5, "item,count\npen,1\nink,2\n\nTotal:,3\n,\n"),
        ("totals", 4, "id,item,price\r\n1,pen,1.50\r\n2,ink,2.25\r\nTOTAL,,3.75"),
        ("units", 2, "name,mass,size\n,kg,m\na,1,2\nb,3,4\n"),
        ("units", 4, "name,mass\na,1\nb,2\nunit,(kg)\n"),
    ],
)
def test_a_row_that_may_be_no_data_needs_a_choice(load_text, kind, line, text):
    with pytest.raises(ValueError, match=f"line {line}: .*--keep-rows {kind}.*--skip-broken"):
        load_text(text)
    assert load_text(text, keep_rows=[kind])[0].length == 3
    found, _ = load_text(text, skip_broken=True)
    assert (found.length, found.skipped[0].what) == (2, f"a.csv, line {line}")


@pytest.mark.parametrize(
    "text", ["a,b\nx,NA\ny,1\nz,2\n", "a,b\ntotal,1\nx,2\ntotal,3\n", "a,b\nx,1\ny,2\nz,many\n"]
)
def test_rows_like_those_are_data(load_text, text):
    assert load_text(text)[0].length == 3


def test_a_misplaced_quote_is_skipped_if_its_row_ends_with_its_line(load_text):
    found, columns = load_text('a,b\n1,"x" y\n2,"z\n"\n3,""w\n4,v\n', skip_broken=True)
    assert (columns, found.skipped_count) == ({"a": [2, 4], "b": ["z\n", "v"]}, 2)
    with pytest.raises(ValueError, match="line 2: a quote is out of place"):
        load_text('a,b\n1,"x\n2,"y"\n', skip_broken=True)


@pytest.mark.parametrize(
    ("text", "cell"),
    [('"a"\t"b"\n1\t"x"\n', "x"), ('a\tb\n1\t"x ""y"""\n', 'x "y"'), ('a\tb\n1\t"x, y"\n', "x, y")],
)
def test_quotes_in_tsv_enclose_cells_if_a_program_wrote_them(load_text, text, cell):
    assert load_text(text, "a.tsv")[1] == {"a": [1], "b": [cell]}


@pytest.mark.parametrize("block", [10, 1000])
def test_quotes_in_tsv_are_text_if_one_is_stray(load_text, monkeypatch, block):
    monkeypatch.setattr(_text_files, "BLOCK", block)
    start = "en\tde\nGood day.\tGuten Tag.\n"
    stray, enclosed = 'Say "hi".\t"Hallo", bitte.\n', '"Good bye."\t"Ade."\n'
    found, columns = load_text(start + stray + enclosed, "a.tsv")
    assert columns["de"] == ["Guten Tag.", '"Hallo", bitte.', '"Ade."']
    assert "line 3 has a stray" in found.notes[0]
    for text in start + enclosed, 'a\tb\n1\t"x\n2\ty"\n':
        with pytest.raises(ValueError, match=r"may enclose a cell.*--quote none"):
            load_text(text, "a.tsv")
    assert load_text(start + enclosed, "a.tsv", quote='"')[1]["de"] == ["Guten Tag.", "Ade."]
    if block == 10:  # By then, rows were read the other way.
        with pytest.raises(ValueError, match="line 4 has a stray quote"):
            load_text(start + enclosed.replace("bye", '""bye""') + stray, "a.tsv")


@pytest.mark.parametrize(
    "text",
    ["Go.\tGeh.\nHi.\tHallo!", "a\tspam\nb\tspam", "a\t1\nb\t2", "T\t\t\na\tb\t\n1\t2\t3\n4\t5\t6"],
)
def test_a_header_that_looks_like_data_is_refused(load_text, text):
    with pytest.raises(ValueError, match="--header 0"):
        load_text(text, "a.tsv")
    assert load_text(text, "a.tsv", header=0)[0].length == text.count("\n") + 1


def test_commas_do_not_split_prose_in_tsv(load_text):
    assert load_text("Hi, you\nyes, sir\nno, sir\n", "a.tsv")[1] == {
        "Hi, you": ["yes, sir", "no, sir"]
    }
