"""A path that is no dataset, or lacks a part of one, is refused with its name."""

import shutil

import pytest

import granular
from granular import CorruptBagError, DatasetWriter, ShardedDatasetWriter
from granular.tools import verify

SPEC = {"n": "int"}


def numbers(*span):
    return [{"n": n} for n in range(*span)]


@pytest.mark.parametrize("name", ["a.bag", "a.idx"])
def test_a_missing_file_is_named(tmp_path, write, name):
    (write(tmp_path, {"a": "int"}, [{"a": 1}]) / name).unlink()
    for attempt in granular.open, lambda path: DatasetWriter(path, {"a": "int"}, append=True):
        with pytest.raises(FileNotFoundError, match=name):
            attempt(tmp_path)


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


def test_the_list_spares_opening_each_shard(memory_path, write):
    write(memory_path, SPEC, numbers(100), shardlen=1)
    memory_path.reads.clear()
    reader = granular.open(memory_path)
    assert memory_path.reads.count("spec.json") == 2
    assert list(reader) == numbers(100)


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


def test_opening_files_points_to_import(tmp_path):
    (tmp_path / "a.csv").write_text("a\n1\n")
    with pytest.raises(NotADirectoryError, match=r"a\.csv is a file.*'granular import'"):
        granular.open(tmp_path / "a.csv")
    for function in granular.open, verify:
        with pytest.raises(FileNotFoundError, match="'granular import'"):
            function(tmp_path)
