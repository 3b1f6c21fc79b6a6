import collections
import json
import os
import struct
import tracemalloc

import numpy as np
import pytest

import granular
import granular.tools
from granular.codecs.builtin import arrays

MARKUP = "<img src=x onerror=alert(1)></td><script>alert('$&amp;$')</script>"


def one_record(folder, kind, start, size):
    """Write a dataset of one value that ends in zeros, as a file with a hole."""
    folder.mkdir()
    (folder / "spec.json").write_text(json.dumps({"x": kind}))
    (folder / "x.bag").write_bytes(start)
    os.truncate(folder / "x.bag", size)
    (folder / "x.idx").write_bytes(struct.pack("<Q", size))
    return folder


class Counted:
    """A user's path class that adds up what is read through it."""

    def __init__(self, path, reads):
        self._path, self.name, self.reads = path, path.name, reads
        self.exists = path.exists

    def __truediv__(self, name):
        return Counted(self._path / name, self.reads)

    def open(self, mode):
        return CountedFile(self._path.open(mode), self)


class CountedFile:
    def __init__(self, file, path):
        self._file, self._path = file, path
        self.seek, self.tell, self.close = file.seek, file.tell, file.close

    def read(self, size=-1):
        data = self._file.read(size)
        self._path.reads[self._path.name] += len(data)
        return data

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()


VALUES = [
    ("int", 2**53 + 1, {"kind": "number", "text": "9007199254740993"}),
    ("int", -(10**40), {"text": "-1" + "0" * 40}),
    ("u64", 2**64 - 1, {"text": "18446744073709551615"}),
    ("float", float("nan"), {"text": "nan"}),
    ("float", 0.1 + 0.2, {"text": "0.30000000000000004"}),
    ("bool", False, {"text": "False"}),
    ("utf8", MARKUP, {"kind": "text", "text": MARKUP, "more": False}),
    ("utf8", "é" * 401, {"text": "é" * 400, "more": True, "note": "401 characters"}),
    ("utf8", "a" + "é" * 40_000, {"text": "a" + "é" * 399, "more": True, "note": "80.0 kB"}),
    ("utf8?", "", {"kind": "text", "blank": "empty"}),
    ("utf8", " \n\u200b", {"blank": "blank", "note": "3 characters"}),
    ("utf8?", None, {"kind": "missing"}),
    ("utf8[]?", None, {"kind": "missing"}),
    ("utf8[]?", [], {"kind": "sequence", "length": 0}),
    ("bytes", b"\0\xff", {"kind": "code", "text": "00 ff", "note": "2 B"}),
    ("bytes?", b"\x89PNG\r\n\x1a\n", {"kind": "image"}),
    ("array", np.array([[0.1, np.nan], [-np.inf, 2]], "f4"), {"note": "-inf to 2.0, 1 NaN"}),
    ("array", np.array([0.1, 2], "f4"), {"title": "float32 [2]", "text": "0.1, 2.0"}),
    ("array", np.array([2**64 - 1, 0], ">u8"), {"note": "0 to 18446744073709551615"}),
    ("array", np.array([2 / 3, 1e-9 / 3]), {"text": "0.6666…, 3.3333…e-10", "brief": True}),
    ("array", np.arange(9), {"text": "0, 1, 2, 3, 4, 5, 6, 7", "more": True}),
    ("array", np.zeros((0, 3)), {"title": "float64 [0, 3]", "text": "", "note": ""}),
    ("array", np.array(["a", "b,"]), {"text": "'a', 'b,'"}),
    ("array", np.array(1j), {"title": "complex128 []", "text": "1j"}),
    ("array", np.array(["NaT", "2020"], "M8[Y]"), {"note": "2020 to 2020, 1 NaT"}),
    ("array?", np.arange(2**19, dtype="i4"), {"note": "0 to 16383 in the first 16,384"}),
    (
        "tree",
        {"a": {"b": [1, "1", None], 2**63: {}}, "c d": [[b"x"], {"e": np.arange(2), "f": 0}]},
        {
            "text": 'a:\n  b: [1, "1", None]\n  9223372036854775808: {}\n"c d":\n'
            "  - [b'x']\n  - e: int64 [2] (0 to 1): 0, 1\n    f: 0"
        },
    ),
    ("msgpack", "a" * 2**21, {"kind": "large", "note": "2.1 MB"}),
]


def test_values_are_described_exactly(tmp_path, write, serve):
    spec = {f"{at:02}": kind for at, (kind, _, _) in enumerate(VALUES)}
    row = {f"{at:02}": value for at, (_, value, _) in enumerate(VALUES)}
    client = serve(write(tmp_path / "data", spec, [row]))
    for key, (_, _, expected) in enumerate(VALUES):
        cell = client.cell(key)
        assert {name: cell.get(name) for name in expected} == expected, cell


def test_a_clipped_value_can_be_seen_whole(tmp_path, write, serve):
    row = {"a": "é" * 70_000, "b": np.arange(12).reshape(3, 4), "c": list(range(500))}
    client = serve(write(tmp_path / "data", {"a": "utf8", "b": "array", "c": "msgpack"}, [row]))
    assert [client.cell(key)["more"] for key in range(3)] == [True] * 3
    assert [client.json(f"/value?key={key}&row=0")["text"] for key in range(3)] == [
        row["a"],
        "0, 1, 2, 3\n4, 5, 6, 7\n8, 9, 10, 11",
        str(row["c"]),
    ]


@pytest.mark.parametrize("kind", ["utf8[]", "utf8?[]", "utf8[]?", "utf8+zstd[]", "utf8[]?+zstd"])
def test_any_part_of_a_sequence_is_found(anywhere, write, serve, kind):
    if "zstd" in kind:
        pytest.importorskip("zstandard")
    rows = [{"x": [f"{i}.{j}" + " " * 300 * (j % 2) for j in range(30 * i)]} for i in range(5)]
    client = serve(write(anywhere, {"x": kind}, rows, shardlen=2))
    found = client.cells(0, range(1, 5), "&item=55&items=10")
    assert [cell["length"] for cell in found] == [30, 60, 90, 120]
    assert [[item["text"] for item in cell["items"]] for cell in found] == [
        row["x"][55:65] for row in rows[1:]
    ]
    assert client.get("/file?key=0&row=4&item=118").body == b"4.118"


def test_a_joined_reader_keeps_its_decoders_and_stays_open(tmp_path, write, serve):
    write(tmp_path / "a", {"a": "int", "b": "int"}, [{"a": 1, "b": 2}])
    write(tmp_path / "b", {"b": "mine"}, [{"b": b"xy"}], encoders=None)
    reader = granular.join(tmp_path / "a", granular.open(tmp_path / "b", {"mine": list}))
    client = serve(reader)
    assert [client.cell(key)["text"] for key in range(2)] == ["1", "[120, 121]"]
    granular.tools.view(reader).close()
    assert reader[0]["a"] == 1


def test_only_what_is_asked_for_is_read(tmp_path, write, serve):
    rows = [{"long": [], "other": "x", "text": f"{i:500}"} for i in range(9000)]
    rows[2000]["long"] = [b"x" * 20] * 100_000
    write(tmp_path / "data", {"long": "bytes[]", "other": "utf8", "text": "utf8"}, rows)
    reads = collections.Counter()
    client = serve(Counted(tmp_path / "data", reads))
    assert client.json("/dataset")["length"] == 9000
    assert reads.total() < 30_000
    reads.clear()
    assert len(client.cells(2, range(1990, 2010))) == 20
    assert 10_000 < reads["text.bag"] < 50_000
    assert len(client.cell(0, 2000, "&item=90000")["items"]) == 12
    assert 0 < reads["long.bag"] < 30_000
    assert reads["other.bag"] == 0 and reads["refs.bag"] < 60_000


@pytest.mark.skipif(os.name == "nt", reason="needs files with holes")
@pytest.mark.parametrize("kind", ["utf8", "bytes", "array", "msgpack", "mp4", "png"])
def test_a_value_of_a_gigabyte_is_not_read(tmp_path, serve, kind):
    start = arrays.header(np.dtype("u1"), (10**9,)) if kind == "array" else b""
    reads = collections.Counter()
    path = Counted(one_record(tmp_path / "data", kind, start, len(start) + 10**9), reads)
    client = serve(path)
    assert client.cell()["kind"] in ("text", "code", "array", "large", "video")
    assert client.get("/summary?key=0").status == 200
    assert client.get("/file?key=0&row=0", Range="bytes=900000000-900000009").body == bytes(10)
    assert "Error" not in granular.open(path, None)._repr_html_()
    assert reads.total() < 500_000


@pytest.mark.skipif(os.name == "nt", reason="needs files with holes")
def test_a_billion_datapoints_are_not_read(tmp_path, serve):
    path = one_record(tmp_path / "data", "utf8", b"last", 4)
    with (path / "x.idx").open("wb") as index:
        index.seek(8 * (10**9 - 1))
        index.write(struct.pack("<Q", 4))
    reads = collections.Counter()
    client = serve(Counted(path, reads))
    assert client.cell(0, 10**9 - 1)["text"] == "last"
    assert reads.total() < 100_000
    found = client.json("/summary?key=0")
    assert found["counted"] == 4096
    assert reads.total() < 2_000_000


def test_a_small_record_with_large_content_is_not_unpacked(tmp_path, write, serve):
    pytest.importorskip("zstandard")
    row = {"a": np.ones(30_000_000, np.uint8), "b": b"\1" * 30_000_000 + b"end"}
    client = serve(write(tmp_path / "data", {"a": "array?+zstd", "b": "bytes+zstd?"}, [row]))
    tracemalloc.start()
    try:
        assert client.cell(0)["title"] == "uint8 [30000000]"
        assert client.cell(1)["note"] == "30.0 MB"
        assert client.get("/file?key=1&row=0", Range="bytes=-4").body == b"\1end"
        assert [client.get(f"/summary?key={key}").status for key in range(2)] == [200, 200]
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_faults_stay_in_their_own_cells(tmp_path, write, serve, damage):
    rows = [{"a": b"a" * 8192, "b": [b"b" * 8192] * 2, "c": b"", "d": b"\xff"}] * 3
    spec = {"a": "utf8", "b": "utf8[]", "c": "unheard_of", "d": "utf8"}
    path = write(tmp_path / "data", spec, rows, encoders=None)
    damage(path / "a.bag", 9000)
    damage(path / "b.bag", 0)
    client = serve(path)
    first, second, third = client.cells(0, range(3))
    assert first["kind"] == third["kind"] == "text"
    assert second["kind"] == "error" and "a.bag is damaged" in second["text"]
    assert [item["kind"] for item in client.cell(1)["items"]] == ["error", "text"]
    assert "No codec is installed for the type 'unheard_of'" in client.cell(2)["text"]
    assert client.cell(3)["kind"] == "error"
    assert "a.bag is damaged" in client.json("/file?key=0&row=1")["error"]


@pytest.mark.parametrize("kind", ["png", "image", "bytes", "utf8"])
def test_stored_markup_is_only_ever_a_download(tmp_path, write, serve, kind):
    rows = [{"x": b"<!doctype html><script>1</script>"}, {"x": b"<svg onload='1'/>"}]
    client = serve(write(tmp_path / "data", {"x": kind}, rows, encoders=None))
    for row in range(2):
        _, headers, body = client.get(f"/file?key=0&row={row}")
        assert body == rows[row]["x"]
        assert headers["Content-Type"] == "application/octet-stream"
        assert headers["Content-Disposition"] == "attachment"
        assert headers["X-Content-Type-Options"] == "nosniff"
        assert client.get(f"/converted?key=0&row={row}").status >= 400


def test_an_empty_dataset_is_shown(tmp_path, write, serve):
    path = write(tmp_path / "data", {"x": "utf8"}, [])
    assert "0 of 0 datapoints" in granular.open(path)._repr_html_()
    client = serve(path)
    assert client.json("/dataset")["length"] == 0 and client.json("/summary?key=0")["counted"] == 0
