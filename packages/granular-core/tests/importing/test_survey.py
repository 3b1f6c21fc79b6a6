"""The first pass sees every row, and finds faults before anything is written."""

import contextlib
import gzip
import json

import pytest

import granular
from granular.tools import export, import_data

RAW = granular.decoders | dict.fromkeys(["image", "mask", "audio", "video"], bytes)


def lines(*values):
    return "".join(f'{{"x": {value}}}\n' for value in values)


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("a.csv", 'a,b\n1,2\n3,"x\n4,5\n', {}, "line 3: a quote is never closed"),
        ("a.csv", 'a,b\n1,"x\n2,"y"\n', {}, "line 2: a quote is out of place"),
        ("a.csv", 'a,b\n1,"\n"\n2,3\n4,5,6\n7,8\n', {}, "line 5: it has 3 cells"),
        ("a.csv", "name\nann\nbob\nLee,Jo\n", {}, "line 4: it has 2 cells"),
        ("a.csv", "text\nyes, sir\nno, sir\n", {}, "line 2: it has 2 cells"),
        ("a.csv", "a,b\nr,1,2\ns,3,4\n", {}, "line 2: it has 3 cells"),
        ("a.csv", "a,b\nr,s,t,u\nv,w,x,y\n", {}, "line 2: it has 4 cells"),
        ("a.csv", "Preis in Euro\n1,5\n2,25\n", {}, "line 2: it has 2 cells.*--delimiter tab"),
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
    load_text, tmp_path, name, text, options, message
):
    with pytest.raises(ValueError, match=message):
        load_text(text, name, **options)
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


@pytest.mark.parametrize("format", ["images", "webdataset", "parquet"])
def test_broken_media_stops_the_import_before_it_writes_or_is_skipped(
    load, picture, make, pack, format, tmp_path
):
    good = picture("JPEG")
    files = {f"{n}.jpg": good[:-30] if n in (1, 299) else good + bytes(n) for n in range(301)}
    if format == "images":
        source, key, where = make(tmp_path / "in", files), "image", "1.jpg"
    elif format == "webdataset":
        source, key, where = pack(tmp_path / "a.tar", files.items()), "jpg", "a.tar, sample 1"
    else:
        source, key, where = tmp_path / "a.parquet", "image", "a.parquet, row 2"
        with granular.DatasetWriter(tmp_path / "raw", {key: "image"}, {"image": bytes}) as writer:
            for file in files.values():
                writer.append({key: file})
        export(tmp_path / "raw", source)
    with pytest.raises(ValueError, match=f"^{where}, column '{key}'.*--skip-broken"):
        import_data(source, tmp_path / "out", workers=0)
    assert not (tmp_path / "out").exists()
    assert load(source, types={key: "bytes"})[1][:][key] == list(files.values())

    def interrupt(done, total):
        if total and done < total:
            raise KeyboardInterrupt

    options = {"skip_broken": True, "workers": 0}
    with contextlib.suppress(KeyboardInterrupt):
        import_data(source, tmp_path / "out", progress=interrupt, **options)
    result = import_data(source, tmp_path / "out", **options)
    assert (result.length, result.skipped_count, result.skipped[0].what) == (299, 2, where)
    sound = [file for file in files.values() if file.startswith(good)]
    assert granular.open(tmp_path / "out", RAW)[:][key] == sound
