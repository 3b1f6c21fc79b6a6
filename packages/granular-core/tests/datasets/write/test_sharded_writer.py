"""Filling shards, sharing a folder among writers, and continuing it."""

import sys

import pytest

import granular
from granular import ShardedDatasetReader, ShardedDatasetWriter

SPEC = {"n": "int"}


def numbers(*span):
    return [{"n": n} for n in range(*span)]


def shard_contents(folder):
    return {path.name: granular.open(path)[:]["n"] for path in folder.iterdir()}


def test_counts_and_sizes(tmp_path):
    with ShardedDatasetWriter(tmp_path, SPEC, granular.encoders, 2) as writer:
        assert [writer.append(datapoint) for datapoint in numbers(4)] == [0, 1, 2, 3]
        assert (writer.shards, writer.shardnum) == (2, 2)
    reader = ShardedDatasetReader(tmp_path, granular.decoders)
    assert (len(writer), writer.shards, writer.size) == (len(reader), reader.shards, reader.size)
    assert shard_contents(tmp_path) == {"000000": [0, 1], "000001": [2, 3]}
    with pytest.raises(ValueError, match="closed"):
        writer.append({"n": 5})


def test_sharding_by_bytes(tmp_path, write):
    write(tmp_path, {"n": "bytes"}, [{"n": bytes(n)} for n in (92, 1, 500, 3)], shardsize=100)
    lengths = {name: [*map(len, rows)] for name, rows in shard_contents(tmp_path).items()}
    assert lengths == {"000000": [92], "000001": [1, 500], "000002": [3]}


def test_writers_and_readers_that_share_a_folder(anywhere, write):
    for start in 1, 0:
        write(anywhere, SPEC, numbers(start, 8, 2), shardlen=2, shardstart=start, shardstep=2)
    assert granular.open(anywhere)[:]["n"] == [0, 2, 1, 3, 4, 6, 5, 7]
    assert ShardedDatasetReader(anywhere, shardstart=1, shardstep=2)[:]["n"] == [1, 3, 5, 7]
    assert len(ShardedDatasetReader(anywhere, shardstart=9)) == 0


@pytest.mark.parametrize("layout", ["columns", "refs"])
@pytest.mark.parametrize("first", [0, 4, 5])
def test_reopening_continues_in_the_last_shard(tmp_path, write, layout, first):
    write(tmp_path, SPEC, numbers(first), shardlen=2, layout=layout)
    with ShardedDatasetWriter(tmp_path, SPEC, shardlen=2, append=True) as writer:
        assert [writer.append(d) for d in numbers(first, 9)] == list(range(first, 9))
    assert shard_contents(tmp_path) == {f"{i:06}": [*range(9)][2 * i :][:2] for i in range(5)}
    assert list(granular.open(tmp_path)) == numbers(9)
    with pytest.raises(FileExistsError, match="already has 9"):
        ShardedDatasetWriter(tmp_path, SPEC, shardlen=2)


def test_a_cut_last_shard_can_be_repaired(tmp_path, write):
    last = write(tmp_path, SPEC, numbers(7), shardlen=4) / "000001" / "n.bag"
    last.write_bytes(last.read_bytes()[:-1])
    write(tmp_path, SPEC, numbers(6, 9), shardlen=4, append=True, repair=True)
    assert list(granular.open(tmp_path)) == numbers(9)


@pytest.mark.parametrize("count", [2, 40])
def test_a_writer_of_one_shard_keeps_the_manifest_true(tmp_path, write, count):
    write(tmp_path, SPEC, numbers(count), shardlen=1)
    for last in count - 1, count:
        write(tmp_path / f"{last:06}", SPEC, [{"n": last + 1}], append=True)
        assert list(granular.open(tmp_path)) == numbers(last + 2)
    write(tmp_path / f"{count // 2 - 1:06}", SPEC, [{"n": -1}], append=True)
    assert granular.open(tmp_path)[count // 2] == {"n": -1}


@pytest.mark.parametrize("option", [{"shardlen": 0}, {"shardstart": -1}, {"shardstep": 0}])
def test_bad_shard_options(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ShardedDatasetWriter(tmp_path, SPEC, **option)


@pytest.mark.skipif(sys.platform == "win32", reason="needs modes")
@pytest.mark.parametrize("layout", ["columns", "refs"])
def test_what_is_added_to_a_private_dataset_is_private(tmp_path, layout):
    options = {"shardlen": 2, "layout": layout, "append": True}
    with ShardedDatasetWriter(tmp_path, {"n": "int"}, checksums=False, **options) as writer:
        writer.append({"n": 0})
    for path in tmp_path.rglob("*"):
        path.chmod(0o700 if path.is_dir() else 0o600)
    with ShardedDatasetWriter(tmp_path, {"n": "int"}, **options) as writer:
        writer.extend({"n": n} for n in range(1, 5))
    assert granular.open(tmp_path)[:] == {"n": [0, 1, 2, 3, 4]}
    assert [path for path in tmp_path.rglob("*") if path.stat().st_mode & 0o077] == []
