"""Whichever request of one writer comes late, the writer whose `close` succeeded has its data."""

import itertools
import json
import threading

import loopback
import pytest
import upath

import granular
from granular import BagWriter, DatasetWriter, ShardedDatasetWriter

pytestmark = pytest.mark.usefixtures("short_pauses", "spools")

LARGE = 17 << 20


def write(kind, url, endpoint, record, won):
    path = upath.UPath(url, endpoint_url=endpoint)
    try:
        if kind == "bag":
            with BagWriter(path) as writer:
                writer.append(record)
        elif kind in ("shards", "quits"):
            with ShardedDatasetWriter(path, {"x": "bytes"}) as writer:
                if kind == "quits":
                    raise FileExistsError
                writer.append({"x": record})
        else:
            with DatasetWriter(path, {"x": "bytes"}, layout=kind) as writer:
                writer.append({"x": record})
    except (FileExistsError, granular.BagLockedError):
        return
    won.append(record)


def read(kind, url):
    return granular.BagReader(url)[:] if kind == "bag" else granular.open(url)[:]["x"]


def leave_a_killed_upload(s3, url, kind):
    names = ["x.idx", "x.bag.sum", *["x.bag"] * (kind != "bag")]
    folder, lock = (
        (url[:-6], f"{url[:-4]}.idx.lock") if kind == "bag" else (url, f"{url}/writer.lock")
    )
    s3.pipe({f"{folder}/{name}": b"left" for name in names})
    s3.pipe(lock, json.dumps({"writer": "killed", "files": names}).encode())


def race(s3_server, url, kinds, records, is_late):
    """Run a second writer while the first one's request is held. Return who won, if one was."""
    won, reached, ended = [], threading.Event(), threading.Event()

    def hold(request):
        if not reached.is_set() and is_late(request):
            reached.set()
            return "late"

    def first():
        write(kinds[0], url, proxy.url, records[0], won)
        ended.set()
        reached.set()

    with loopback.Proxy(s3_server, fault=hold) as proxy:
        thread = threading.Thread(target=first)
        thread.start()
        assert reached.wait(60)
        if held := not ended.is_set():
            write(kinds[1], url, s3_server, records[1], won)
        proxy.released.set()
        thread.join()
    return won if held else None


@pytest.mark.parametrize(
    ("kind", "second", "size", "after_a_kill"),
    [
        ("columns", "columns", 1, False),
        ("columns", "columns", 1, True),
        ("columns", "columns", LARGE, False),
        ("columns", "refs", 1, False),
        ("refs", "columns", 1, False),
        ("shards", "shards", 1, False),
        ("quits", "shards", 1, False),
        ("bag", "bag", 1, True),
        ("bag", "bag", LARGE, False),
    ],
)
def test_any_request_may_be_late(bucket, s3, s3_server, kind, second, size, after_a_kill):
    for late in itertools.count():
        url, seen = f"{bucket}/{late}" + "/x.bag" * (kind == "bag"), itertools.count()
        if after_a_kill:
            leave_a_killed_upload(s3, url, kind)

        def is_late(request, late=late, seen=seen):
            return request.method not in ("GET", "HEAD") and next(seen) == late

        won = race(s3_server, url, [kind, second], [bytes(size), b"second"], is_late)
        if won is None:
            break
        assert len(won) == 1 and read(kind, url) == won
        s3.rm(s3.find(bucket))
    assert late > (1 if kind == "quits" else 4)


def is_join(request):
    return request.method == "POST" and "uploadId" in request.query


def test_a_rerun_with_the_same_bytes_need_not_wait_for_a_late_join(bucket, s3_server):
    records = [bytes(LARGE), bytearray(LARGE)]
    (winner,) = race(s3_server, bucket, ["columns"] * 2, records, is_join)
    assert winner is records[1] and read("columns", bucket) == [records[0]]


def test_a_store_without_conditional_replacement_still_takes_a_lock_over(bucket, proxy, s3):
    leave_a_killed_upload(s3, bucket, "columns")
    proxy.fault = lambda request: "unknown" if "if-match" in request.headers else None
    write("columns", bucket, proxy.url, b"new", [])
    assert read("columns", bucket) == [b"new"]
    assert any(request.status == 501 for request in proxy.requests)
