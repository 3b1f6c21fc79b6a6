import http.client
import itertools

import numpy as np
import pytest


def test_damage_far_into_a_file_cuts_the_reply_short(tmp_path, write, serve, damage):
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


def test_bad_requests_are_refused(tmp_path, write, serve):
    client = serve(write(tmp_path / "data", {"x": "int[]"}, [{"x": [1]}]))
    for host in "example.com", f"example.com:{client.port}", "localhost.example.com", "":
        assert client.get("/dataset", Host=host).status == 403
    assert client.get("/dataset", Host="localhost:9000").status == 200
    for path, status in {
        "/": 200,
        "/../routes.py": 404,
        "/cells": 400,
        "/cells?key=1&rows=0": 400,
        "/cells?key=0&rows=0,1": 400,
        "/cells?key=0&rows=-1": 400,
        "/cells?key=0&rows=0" + ",0" * 100: 400,
        "/cells?key=0&rows=" + "9" * 5000: 400,
        "/file?key=0&row=0&item=1": 400,
    }.items():
        reply = client.get(path)
        assert reply.status == status
        assert reply.headers["Content-Security-Policy"].startswith("default-src 'none'; ")
    assert client.get("/", "POST").status == 501


def test_every_route_needs_the_secret(tmp_path, write, serve):
    path = write(tmp_path / "data", {"x": "utf8"}, [{"x": "private"}])
    client, other = serve(path), serve(path)
    root, routes = (
        client.root,
        ["", "page.js", "dataset", "cells", "summary", "matches", "value", "file"],
    )
    assert client.get("").headers["Location"] == f"{root}/"
    for route in routes:
        reply = client.get(f"/{route}?key=0&row=0&rows=0")
        assert (reply.status, reply.headers["Referrer-Policy"]) == (200, "no-referrer")
    for client.root in "", "/", other.root, root[:-1], f"{root}x", "/%C3%A9", f"/x/..{root}":
        for route, method in itertools.product([*routes, "converted"], ["GET", "HEAD"]):
            reply = client.get(f"/{route}?key=0&row=0", method)
            assert reply.status == 403
            assert root[1:] not in str(reply.headers) + reply.body.decode()
