"""A dataset in a store is read whole, or refused."""

import subprocess
import sys

import pytest

import granular
from granular import tools

SPEC = {"x": "bytes", "y": "bytes"}
REFUSALS = granular.CorruptBagError, granular.StoreError, FileNotFoundError


def write(url, first=b"a", size=5000, count=6, **options):
    """Versions differ in their first value alone."""
    kind = granular.ShardedDatasetWriter if options else granular.DatasetWriter
    with kind(url, SPEC, attrs={"first": first.decode()}, **options) as writer:
        writer.extend(dict.fromkeys(SPEC, (b"z" if i else first) * size) for i in range(count))
    return url


@pytest.mark.parametrize("size", [5000, 800_000])
@pytest.mark.parametrize("options", [{}, {"shardlen": 3}])
def test_a_stale_column_is_named(bucket, s3, tmp_path, options, size):
    ours, other = (write(f"{bucket}/{v}", v.encode(), size, **options) for v in "ab")
    reader = granular.open(ours)
    assert reader.id == granular.open(write(tmp_path / "a", b"a", size, **options)).id
    assert reader.attrs == {"first": "a"} and reader[0]["y"][:1] == b"a"
    folder = "/000000" * bool(options)
    for name in "y.bag", "y.idx", "y.bag.sum":
        s3.copy(f"{other}{folder}/{name}", f"{ours}{folder}/{name}")
    with pytest.raises(REFUSALS, match=r"y\.bag no longer starts"):
        granular.open(ours)[0]
    assert not tools.verify(ours).ok


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("000000/spec.json", b'{"x": "utf8", "y": "bytes"}'),
        ("000000/shards.json", None),
        ("000001/x.bag.sum", None),
        ("000002", None),
    ],
)
def test_a_changed_or_lost_file_is_named(bucket, s3, name, content):
    write(bucket, shardlen=2)
    s3.pipe(f"{bucket}/{name}", content) if content else s3.rm(f"{bucket}/{name}", recursive=True)
    with pytest.raises(REFUSALS, match=name):
        granular.open(bucket)[:]


def test_a_left_over_shard_is_named(bucket, s3, tmp_path):
    write(bucket, shardlen=2)
    for file in write(tmp_path, b"b", count=4, shardlen=2).rglob("*.*"):
        s3.pipe(f"{bucket}/{file.relative_to(tmp_path)}", file.read_bytes())
    with pytest.raises(granular.CorruptBagError, match=r"000002.*left over"):
        granular.open(bucket)


def test_several_writers_leave_one_manifest(bucket, proxy):
    for start in 2, 0, 1:
        with pytest.raises((granular.UnfinishedError, FileNotFoundError)):
            granular.open(bucket)
        write(bucket, count=2 + start * 2, shardlen=2, shardstart=start, shardstep=3)
    proxy.reset()
    assert (len(granular.open(bucket)), len(proxy.requests)) == (12, 6)


KILLED = """
import os, sys, granular
writer = granular.ShardedDatasetWriter(sys.argv[1], {"x": "bytes", "y": "bytes"}, append=True)
writer.append({"x": b"", "y": b""})
writer.flush(sync=True)
os._exit(0)
"""


def test_a_killed_writer_leaves_it_unfinished(bucket, spools):
    subprocess.check_call([sys.executable, "-c", KILLED, write(bucket, shardlen=4)])
    with pytest.raises(granular.UnfinishedError, match="append=True"):
        granular.open(bucket)
    assert len(granular.open(bucket, strict=False)) == 7
    granular.ShardedDatasetWriter(bucket, SPEC, append=True).close()
    assert len(granular.open(bucket)) == 7 and tools.verify(bucket).ok
