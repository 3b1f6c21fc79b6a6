"""`info` and `show`."""

import base64
import json
import tracemalloc

import numpy as np
import pytest

import granular
from granular import tools
from granular.tools import describing
from granular_cli import main


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


@pytest.fixture(params=["plain", "sharded"])
def dataset(request, tmp_path):
    spec = {"n": "int", "t": "utf8", "w": "int[]", "x": "array", "o": "bytes?", "u": "mine"}
    encoders = granular.encoders | {"mine": bytes}
    if request.param == "plain":
        writer = granular.DatasetWriter(tmp_path / "d", spec, encoders)
    else:
        writer = granular.ShardedDatasetWriter(tmp_path / "d", spec, encoders, 4)
    with writer:
        for i in range(11):
            row = {"n": i, "t": "é" * i, "w": range(2 * i), "x": np.zeros((3 * i, 2))}
            writer.append({**row, "o": b"ab" if i % 2 else None, "u": bytes(i)})
    return str(tmp_path / "d")


def test_info(dataset, capsys):
    assert main(["info", dataset, "--json"]) == 0
    found, reader = strict(capsys.readouterr().out), granular.open(dataset, None)
    assert (found["length"], found["bytes"], found["spec"]) == (11, reader.size, reader.spec)
    assert found["shards"] == (3 if found["sharded"] else 1) == getattr(reader, "shards", 1)
    keys = found["keys"]
    spreads = {k: [keys[k]["lengths"][p] for p in ("unit", "min", "median", "max")] for k in "twxu"}
    assert spreads == {
        "t": ["characters", 0, 5, 10],
        "w": ["items", 0, 10, 20],
        "x": ["rows", 0, 15, 30],
        "u": ["stored bytes", 0, 5, 10],
    }
    assert keys["n"]["lengths"] is None and keys["o"]["missing"] == 6
    assert [key for key in keys if not keys[key]["installed"]] == ["u"]
    assert not any(facts["sample"] for facts in keys.values())
    assert main(["info", dataset]) == 0
    out = capsys.readouterr().out
    assert out.startswith("11 datapoints") and "codec not installed" in out


def test_info_samples_all_parts_of_a_large_dataset(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(describing, "MAX_ROWS", 300)
    with granular.DatasetWriter(tmp_path, {"t": "bytes"}, None) as writer:
        writer.extend({"t": bytes(i // 300)} for i in range(3000))
    facts = tools.info(tmp_path)["keys"]["t"]
    assert facts["sample"] <= 300
    assert (facts["lengths"]["min"], facts["lengths"]["max"]) == (0, 9)
    assert main(["info", str(tmp_path)]) == 0
    assert "from a sample of" in capsys.readouterr().out


def test_info_measures_large_values_without_unpacking_them(tmp_path):
    pytest.importorskip("zstandard")
    spec = {"a": "array?+zstd", "b": "bytes+zstd", "c": "utf8+zstd", "d": "int[]?", "e": "int?"}
    row = {"a": np.ones(20_000_000, "u1"), "b": bytes(20_000_000), "c": "c" * 20_000_000}
    with granular.DatasetWriter(tmp_path, spec) as writer:
        writer.append(row | {"d": [1, 2], "e": None})
    tracemalloc.start()
    try:
        a, b, c, d, e = tools.info(tmp_path)["keys"].values()
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()
    assert [(each["lengths"]["unit"], each["lengths"]["max"]) for each in (a, b, c, d)] == [
        ("rows", 20_000_000),
        ("bytes", 20_000_000),
        ("stored bytes", c["bytes"] - 8),
        ("items", 2),
    ]
    assert (a["missing"], b["missing"], e["missing"], e["lengths"]) == (0, None, 1, None)


def test_a_scalar_among_arrays_has_no_length(tmp_path):
    with granular.DatasetWriter(tmp_path, {"x": "array"}) as writer:
        writer.extend({"x": np.zeros(shape)} for shape in [(), (3,), (5, 2)])
    lengths = tools.info(tmp_path)["keys"]["x"]["lengths"]
    assert (lengths["unit"], lengths["min"], lengths["max"]) == ("rows", 3, 5)


def test_an_unfinished_import_does_not_pass_as_whole(tmp_path, capsys):
    source, path, file = tmp_path / "in.jsonl", str(tmp_path / "d"), str(tmp_path / "x.jsonl")
    source.write_text('{"n": 1}\n' * 5)
    tools.import_data(source, path, shardlen=2, workers=0)
    assert tools.info(path)["unfinished"] is None and tools.verify(path).ok
    journal = tmp_path / "d/000000/import.json"
    journal.write_text(json.dumps(json.loads(journal.read_text()) | {"finished": False}))
    for words, status in [
        (["info", path], 0),
        (["info", path, "--json"], 0),
        (["show", path, "0"], 0),
        (["show", path, "5"], 1),
        (["verify", path, "--copy-to", str(tmp_path / "copy")], 1),
        (["export", path, file], 1),
        (["index", path], 1),
    ]:
        assert main(words) == status
        text = "".join(capsys.readouterr())
        assert "import, which should reach 5 datapoints" in text and "all sound" not in text
    assert tools.export(tmp_path / "copy", file) == 5
    journal.write_text("{")
    assert [each.file for each in tools.verify(path).damage] == [str(journal)]


def test_an_empty_dataset(tmp_path):
    granular.DatasetWriter(tmp_path, {"t": "utf8[]"}).close()
    assert tools.info(tmp_path)["keys"]["t"]["lengths"] is None
    assert tools.verify(tmp_path).ok
    with pytest.raises(IndexError, match="its length is 0"):
        tools.show(tmp_path, 0)


def test_show(dataset, capsys):
    assert main(["show", dataset, "-2", "--json"]) == 0
    out, err = capsys.readouterr()
    row = {"n": 9, "t": "é" * 9, "w": [*range(18)], "x": [[0, 0]] * 27, "o": {"base64": "YWI="}}
    assert strict(out) == {**row, "u": {"base64": base64.b64encode(bytes(9)).decode()}}
    assert "as stored bytes. No codec is installed for the type 'mine'" in err
    assert main(["show", dataset, "9", "--keys", "x,n"]) == 0
    out, err = capsys.readouterr()
    assert out.startswith("x  float64 (27, 2) [0.0,") and out.endswith("\nn  9\n") and not err
    for arguments in ["11"], ["-12"], ["0", "--keys", "nope"]:
        assert main(["show", dataset, *arguments]) == 1
        assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize(
    ("type_name", "value", "form"),
    [
        ("int", -(10**40) - 1, -(10**40) - 1),
        ("float", float("nan"), "NaN"),
        ("array", np.array([[1, np.inf, -np.inf]], np.float16), [[1, "Infinity", "-Infinity"]]),
        ("array", np.array(2**64 - 1, np.uint64), 2**64 - 1),
        ("array", np.array([1 + 2j]), [{"real": 1, "imag": 2}]),
        ("array", np.array([1, "NaT"], "M8[ns]"), ["1970-01-01T00:00:00.000000001", "NaT"]),
        ("array", np.array([3], "m8[s]"), ["3 seconds"]),
        ("array", np.array([b"a"]), [{"base64": "YQ=="}]),
        ("msgpack", {1: "a", "1": "b"}, {"pairs": [[1, "a"], ["1", "b"]]}),
        ("tree", {"x": [np.arange(2), None]}, {"x": [[0, 1], None]}),
        ("jpg[]", [b"a"], [{"type": "jpg", "base64": "YQ=="}]),
        ("wav?", b"a", {"type": "wav", "base64": "YQ=="}),
    ],
)
def test_the_json_form(tmp_path, capsys, type_name, value, form):
    encoders = granular.encoders | {"jpg": bytes, "wav": bytes}
    with granular.DatasetWriter(tmp_path, {"v": type_name}, encoders) as writer:
        writer.append({"v": value})
    for arguments in ["show", str(tmp_path), "0", "--json"], ["export", str(tmp_path), "-"]:
        assert main(arguments) == 0
        assert strict(capsys.readouterr().out) == {"v": form}
    assert main(["show", str(tmp_path), "0"]) == main(["info", str(tmp_path)]) == 0
