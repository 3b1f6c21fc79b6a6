import collections
import http.client
import itertools
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import threading
import tracemalloc
import urllib.parse
from html.parser import HTMLParser

import numpy as np
import pytest

import granular
import granular.tools
from granular.codecs.builtin import arrays
from granular_cli import main

MARKUP = "<img src=x onerror=alert(1)></td><script>alert('$&amp;$')</script>"
Reply = collections.namedtuple("Reply", "status headers body")


class Client:
    def __init__(self, url):
        address = urllib.parse.urlsplit(url)
        self.port, self.root = address.port, address.path.removesuffix("/")
        self.connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)

    def get(self, path, method="GET", **headers):
        self.connection.request(method, self.root + path, headers=headers)
        reply = self.connection.getresponse()
        return Reply(reply.status, reply.headers, reply.read())

    def json(self, path):
        return json.loads(self.get(path).body)

    def cell(self, key=0, row=0, more=""):
        (cell,) = self.json(f"/cells?key={key}&row={row}{more}")
        return cell


@pytest.fixture
def serve():
    running = []

    def serve(dataset, **options):
        viewer = granular.tools.view(dataset, **options)
        running.append((viewer, Client(viewer.url)))
        return running[-1][1]

    yield serve
    for viewer, client in running:
        viewer.close()
        client.connection.close()


def damage(file, at):
    data = bytearray(file.read_bytes())
    data[at] ^= 1
    file.write_bytes(data)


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
    ("utf8?", "", {"kind": "text", "text": ""}),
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
    found = client.json("/cells?key=0&row=1&rows=20&item=55&items=10")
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
    assert len(client.json("/cells?key=2&row=1990&rows=20")) == 20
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
    assert client.get("/lengths?key=0").status == 200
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
    found = client.json("/lengths?key=0")
    assert found["measured"] <= 1000 and found["sampled"]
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
        assert [client.get(f"/lengths?key={key}").status for key in range(2)] == [200, 200]
        assert tracemalloc.get_traced_memory()[1] < 10_000_000
    finally:
        tracemalloc.stop()


def test_histograms_count_the_lengths(tmp_path, write, serve):
    sizes = np.random.default_rng(0).integers(3, 90, 205).tolist()
    spec = {"a": "int[]", "b": "utf8", "c": "array?", "d": "bytes", "e": "float"}
    rows = [
        {"a": [0] * n, "b": "é" * n, "c": np.ones((n, 2)), "d": bytes(n), "e": n} for n in sizes
    ]
    rows[0]["c"] = None
    client = serve(write(tmp_path / "data", spec, rows, shardlen=120))
    for key, unit in enumerate(["items", "characters", "rows", "bytes"]):
        found, expected = client.json(f"/lengths?key={key}"), sizes[unit == "rows" :]
        assert (found["unit"], found["min"], found["max"]) == (unit, min(expected), max(expected))
        counts = [sum(b["low"] <= n <= b["high"] for n in expected) for b in found["bins"]]
        assert [b["count"] for b in found["bins"]] == counts
        assert found["measured"] == sum(counts) == len(expected) and not found["sampled"]
    assert client.json("/lengths?key=4") is None


def test_faults_stay_in_their_own_cells(tmp_path, write, serve):
    rows = [{"a": b"a" * 8192, "b": [b"b" * 8192] * 2, "c": b"", "d": b"\xff"}] * 3
    spec = {"a": "utf8", "b": "utf8[]", "c": "unheard_of", "d": "utf8"}
    path = write(tmp_path / "data", spec, rows, encoders=None)
    damage(path / "a.bag", 9000)
    damage(path / "b.bag", 0)
    client = serve(path)
    first, second, third = client.json("/cells?key=0&row=0&rows=3")
    assert first["kind"] == third["kind"] == "text"
    assert second["kind"] == "error" and "a.bag is damaged" in second["text"]
    assert [item["kind"] for item in client.cell(1)["items"]] == ["error", "text"]
    assert "No codec is installed for the type 'unheard_of'" in client.cell(2)["text"]
    assert client.cell(3)["kind"] == "error"
    assert "a.bag is damaged" in client.json("/file?key=0&row=1")["error"]


def test_damage_far_into_a_file_cuts_the_reply_short(tmp_path, write, serve):
    path = write(tmp_path / "data", {"x": "bytes"}, [{"x": bytes(3 << 20)}])
    damage(path / "x.bag", 2 << 20)
    with pytest.raises(http.client.IncompleteRead):
        serve(path).get("/file?key=0&row=0")


def test_ranges(tmp_path, write, serve):
    data = b"OggS\0" + np.random.default_rng(0).bytes(3 << 20)
    client = serve(write(tmp_path / "data", {"x": "bytes"}, [{"x": b"first"}, {"x": data}]))
    path, size = "/file?key=0&row=1", len(data)
    for asked, (start, stop) in {
        "0-0": (0, 1),
        "5-2999999": (5, 3_000_000),
        "7-": (7, 7 + (2 << 20)),
        "3000000-": (3_000_000, size),
        "3000000-9999999": (3_000_000, size),
        "-10": (size - 10, size),
        "-9999999": (0, size),
    }.items():
        status, headers, body = client.get(path, Range=f"bytes={asked}")
        assert (status, headers["Content-Range"]) == (206, f"bytes {start}-{stop - 1}/{size}")
        assert body == data[start:stop] and headers["Content-Type"] == "audio/ogg"
    assert {client.get(path, Range=f"bytes={r}").status for r in (f"{size}-", "-0")} == {416}
    assert client.get(path, "HEAD").headers["Content-Length"] == str(size)
    assert all(client.get(path, Range=r).body == data for r in ("bytes=0-1,4-5", "bytes=-"))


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


def test_bad_requests_are_refused(tmp_path, write, serve):
    client = serve(write(tmp_path / "data", {"x": "int[]"}, [{"x": [1]}]))
    for host in "example.com", f"example.com:{client.port}", "localhost.example.com", "":
        assert client.get("/dataset", Host=host).status == 403
    assert client.get("/dataset", Host="localhost:9000").status == 200
    for path, status in {
        "/": 200,
        "/../routes.py": 404,
        "/cells": 400,
        "/cells?key=1&row=0": 400,
        "/cells?key=0&row=1": 400,
        "/cells?key=0&row=-1": 400,
        "/cells?key=0&row=0&rows=1000000": 400,
        "/cells?key=0&row=" + "9" * 5000: 400,
        "/file?key=0&row=0&item=1": 400,
    }.items():
        reply = client.get(path)
        assert reply.status == status
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'; ")
    assert client.get("/", "POST").status == 501


def test_every_route_needs_the_secret(tmp_path, write, serve):
    path = write(tmp_path / "data", {"x": "utf8"}, [{"x": "private"}])
    client, other = serve(path), serve(path)
    root, routes = client.root, ["", "page.js", "dataset", "cells", "lengths", "value", "file"]
    assert client.get("").headers["Location"] == f"{root}/"
    for route in routes:
        reply = client.get(f"/{route}?key=0&row=0")
        assert (reply.status, reply.headers["Referrer-Policy"]) == (200, "no-referrer")
    for client.root in "", "/", other.root, root[:-1], f"{root}x", "/%C3%A9", f"/x/..{root}":
        for route, method in itertools.product([*routes, "converted"], ["GET", "HEAD"]):
            reply = client.get(f"/{route}?key=0&row=0", method)
            assert reply.status == 403
            assert root[1:] not in str(reply.headers) + reply.body.decode()


def test_the_browser_gets_an_address_that_works_once(tmp_path, write, monkeypatch, capsys):
    def browse(address):
        client, root = Client(address), Client(capsys.readouterr().out.split()[-3]).root
        assert root not in address
        if sys.platform == "linux" and os.geteuid():
            with monkeypatch.context() as patch:
                patch.setattr(os, "geteuid", lambda: os.getuid() + 1)
                assert client.get("/").status == 403
        elif sys.platform == "linux":  # A socket belongs to the user who made it.
            os.seteuid(65534)
            try:
                stranger = Client(address)
                stranger.connection.sock = socket.socket()
            finally:
                os.seteuid(0)
            stranger.connection.sock.connect(("127.0.0.1", client.port))
            assert stranger.get("/").status == 403
            stranger.connection.close()
        assert client.get("/").headers["Location"] == f"{root}/"
        assert client.get("/").status == 403
        client.connection.close()
        opened.append(address)
        raise KeyboardInterrupt

    opened = []
    monkeypatch.setattr("webbrowser.open", browse)
    assert main(["view", str(write(tmp_path / "data", {"x": "int"}, [{"x": 1}])), "--open"]) == 0
    assert opened


def test_closing_ends_every_thread_and_frees_the_port(tmp_path, write, capfd):
    path = write(tmp_path / "data", {"x": "bytes"}, [{"x": bytes(20_000_000)}])
    before = set(threading.enumerate())
    with granular.tools.view(path) as viewer:
        idle, stalled, gone = (Client(viewer.url) for _ in range(3))
        for client in stalled, gone:
            client.connection.request("GET", f"{client.root}/file?key=0&row=0")
            client.connection.sock.recv(1)
        gone.connection.close()
        assert idle.get("/").status == 200
    viewer.close()
    assert set(threading.enumerate()) <= before
    granular.tools.view(path, port=idle.port).close()
    idle.connection.close()
    stalled.connection.close()
    assert capfd.readouterr() == ("", "")


def test_the_command_explains_why_it_cannot_start(tmp_path, write, capsys):
    path = str(write(tmp_path / "data", {"x": "int"}, [{"x": 1}]))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        for arguments, words in [
            ([path, "--port", str(busy.getsockname()[1])], "it is in use. Choose another"),
            ([path, "--port", "65536"], "from 0 to 65535"),
            ([str(tmp_path / "nothing")], "nothing"),
        ]:
            assert main(["view", *arguments]) == 1
            (line,) = capsys.readouterr().err.splitlines()
            assert words in line


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_the_command_shows_what_is_left_until_ctrl_c(tmp_path, write):
    path = write(tmp_path / "data", {"x": "utf8"}, [{"x": "ab"}, {"x": "cd"}])
    os.truncate(path / "x.bag", 3)
    command = [sys.executable, "-m", "granular", "view", path, "--no-strict"]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A shell may ignore it.
    ) as process:
        try:
            client = Client(process.stdout.readline().split()[-3])
            assert client.json("/dataset")["length"] == 1
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=30) == ("", "") and process.returncode == 0
            client.connection.close()
        finally:
            process.kill()


def test_the_notebook_table_is_small_and_keeps_text_as_text(tmp_path, write):
    spec = {"a&lt;": "utf8", "b": "msgpack[]", "c": MARKUP, "d": "int?", "e": "utf8"}
    row = {"a&lt;": MARKUP, "b": [{MARKUP: 2**63}] * 99, "c": b"", "d": None, "e": "e" * 9999}
    write(tmp_path / "data", spec, [row] * 50, encoders=granular.encoders | {MARKUP: bytes})
    page = granular.open(tmp_path / "data", None)._repr_html_()
    parser, tags, texts = HTMLParser(), [], []
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.append(tag), texts.append
    parser.feed(page)
    assert not {"img", "script"} & set(tags) and tags.count("tr") == 6 and len(page) < 20_000
    assert texts.count(MARKUP) == 6 and texts.count("missing") == 5 and "a&lt;" in texts
    assert any(text.startswith(" No codec") and MARKUP[:12] in text for text in texts)
    assert f'"{MARKUP}": {2**63}' in texts and "5 of 50 datapoints" in texts[-1]


def test_an_empty_dataset_is_shown(tmp_path, write, serve):
    path = write(tmp_path / "data", {"x": "utf8"}, [])
    assert "0 of 0 datapoints" in granular.open(path)._repr_html_()
    client = serve(path)
    assert client.json("/dataset")["length"] == 0 and client.json("/lengths?key=0") is None
