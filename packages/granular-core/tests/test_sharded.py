import shutil
import subprocess
import sys

import numpy as np
import pytest

import granular
from granular import CorruptBagError, ShardedDatasetReader, ShardedDatasetWriter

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


def test_other_files_beside_the_shards_are_ignored(tmp_path, write):
    write(tmp_path, SPEC, numbers(3), shardlen=2)
    for name in ".DS_Store", "README.md", "2024", "000001.zip":
        (tmp_path / name).touch()
    assert list(granular.open(tmp_path)) == numbers(3)


@pytest.mark.parametrize("count", [4, 40])
@pytest.mark.parametrize("lost", [0, 2, -1])
def test_a_missing_shard_is_named(tmp_path, write, count, lost):
    lost %= count
    shutil.rmtree(write(tmp_path, SPEC, numbers(count), shardlen=1) / f"{lost:06}")
    with pytest.raises(FileNotFoundError, match=f"shard {lost:06}.*strict=False"):
        granular.open(tmp_path)
    assert granular.open(tmp_path, strict=False)[:]["n"] == [n for n in range(count) if n != lost]
    with pytest.raises((FileNotFoundError, FileExistsError), match=r"00000\d|000039"):
        write(tmp_path, SPEC, numbers(2), shardlen=1, append=True)


@pytest.mark.parametrize("lost", ["000000", "000001"])
def test_an_emptied_or_unlisted_shard_is_not_passed_over(tmp_path, write, lost):
    write(tmp_path, SPEC, numbers(10), shardlen=4, checksums=False)
    for path in (tmp_path / lost).iterdir():
        path.unlink()
    for append in True, False:
        with pytest.raises(FileExistsError, match=f"lacks {lost}"):
            ShardedDatasetWriter(tmp_path, SPEC, shardlen=4, append=append)
    with pytest.raises(FileNotFoundError, match=f"shard {lost}"):
        granular.open(tmp_path)


def test_a_cut_last_shard_can_be_repaired(tmp_path, write):
    last = write(tmp_path, SPEC, numbers(7), shardlen=4) / "000001" / "n.bag"
    last.write_bytes(last.read_bytes()[:-1])
    write(tmp_path, SPEC, numbers(6, 9), shardlen=4, append=True, repair=True)
    assert list(granular.open(tmp_path)) == numbers(9)


def test_the_list_spares_opening_each_shard(memory_path, write):
    write(memory_path, SPEC, numbers(100), shardlen=1)
    memory_path.reads.clear()
    reader = granular.open(memory_path)
    assert memory_path.reads.count("spec.json") == 2
    assert list(reader) == numbers(100)


@pytest.mark.parametrize("count", [2, 40])
def test_a_writer_of_one_shard_keeps_the_manifest_true(tmp_path, write, count):
    write(tmp_path, SPEC, numbers(count), shardlen=1)
    for last in count - 1, count:
        write(tmp_path / f"{last:06}", SPEC, [{"n": last + 1}], append=True)
        assert list(granular.open(tmp_path)) == numbers(last + 2)
    write(tmp_path / f"{count // 2 - 1:06}", SPEC, [{"n": -1}], append=True)
    assert granular.open(tmp_path)[count // 2] == {"n": -1}


def test_a_listed_shard_that_was_replaced_is_not_misread(tmp_path, write):
    write(tmp_path / "data", {"n": "i64"}, numbers(40), shardlen=1)
    shutil.rmtree(tmp_path / "data" / "000007")
    write(tmp_path / "other", {"n": "float"}, numbers(5)).rename(tmp_path / "data" / "000007")
    with pytest.raises(CorruptBagError, match=r"000007.n\.bag no longer"):
        granular.open(tmp_path / "data")[7]


def test_shards_must_agree(tmp_path, write):
    write(tmp_path / "000000", SPEC, numbers(1))
    write(tmp_path / "000001", {"n": "utf8"}, [{"n": "a"}])
    with pytest.raises(ValueError, match=r"key 'n' is 'int' in .*000000, but 'utf8' in .*000001"):
        granular.open(tmp_path)
    shutil.rmtree(tmp_path / "000001")
    write(tmp_path / "000001", SPEC, numbers(1), layout="refs")
    with pytest.raises(ValueError, match="different layouts"):
        granular.open(tmp_path)


def test_what_is_not_a_dataset(tmp_path, write):
    with pytest.raises(FileNotFoundError, match="mounted"):
        granular.open(tmp_path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        granular.open(tmp_path / "none")
    write(tmp_path / "inner", SPEC, numbers(1), shardlen=1)
    with pytest.raises(FileNotFoundError, match="is not a dataset"):
        granular.open(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"granular\.open"):
        granular.DatasetReader(tmp_path / "inner")
    with pytest.raises(FileExistsError, match="ShardedDatasetWriter"):
        granular.DatasetWriter(tmp_path / "inner", SPEC)


@pytest.mark.parametrize("option", [{"shardlen": 0}, {"shardstart": -1}, {"shardstep": 0}])
def test_bad_shard_options(tmp_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        ShardedDatasetWriter(tmp_path, SPEC, **option)


@pytest.mark.exhaustive
@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_two_thousand_shards_with_few_open_files(tmp_path, write):
    source = write(tmp_path / "one", SPEC, numbers(2))
    for number in range(2000):
        shutil.copytree(source, tmp_path / "many" / f"{number:06}")
    script = """
import resource, sys, bagfile.read.arena, granular
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
for bagfile.read.arena.MAX_MAPPINGS in bagfile.read.arena.MAX_MAPPINGS, 0:
    reader = granular.open(sys.argv[1])
    print(reader.take(range(4000))["n"].tolist() == [0, 1] * 2000, reader[-1]["n"])
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path / "many"], text=True)
    assert output.split() == ["True", "1"] * 2


def test_a_large_take_of_small_rows_across_shards(tmp_path, write):
    vectors = np.random.default_rng(0).random((5000, 32), np.float32)
    data = [{"n": n, "x": vector} for n, vector in enumerate(vectors)]
    data[-1]["x"] = vectors[-1].view(np.int32)  # The same size, but another header.
    reader = granular.open(write(tmp_path, {"n": "int", "x": "array"}, data, shardlen=700))
    order = np.random.default_rng(1).permutation(4999)
    batch = reader.take(order)
    assert (batch["n"] == order).all() and (batch["x"] == vectors[order]).all()
    assert [x.dtype for x in reader.take([*order, -1])["x"][-2:]] == [np.float32, np.int32]


@pytest.mark.parametrize("dtype", ["u1", "<i4", ">f8"])
def test_a_large_take_of_uneven_vectors(tmp_path, write, dtype):
    rng = np.random.default_rng(0)
    rows = [rng.integers(0, 99, size).astype(dtype) for size in rng.integers(0, 400, 2000)]
    rows.append(np.zeros(5, "<u4"))
    reader = granular.open(write(tmp_path, {"x": "array"}, [{"x": x} for x in rows], shardlen=700))
    order = rng.permutation(2000)
    found = reader.take(order, ragged=["x"])["x"]
    assert found.dtype == dtype and found.shapes[:, 0].tolist() == [len(rows[i]) for i in order]
    assert found.values.tobytes() == b"".join(rows[i].tobytes() for i in order)
    assert reader.take([*order, -1], ragged=["x"])["x"][-1].dtype == "<u4"


def test_records_whose_sizes_only_average_out_are_not_taken_for_even(tmp_path, write):
    blobs = [b"ab"] * 1200 + [b"a", b"abc"]
    reader = granular.open(write(tmp_path, {"x": "bytes"}, [{"x": x} for x in blobs], shardlen=700))
    assert reader[:]["x"] == reader[:]["x"] == blobs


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
