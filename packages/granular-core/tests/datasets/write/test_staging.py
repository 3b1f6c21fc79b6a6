"""An outsider's tasks, whose shards are committed together. tests/cloud has the same for stores."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest

import granular
import granular.tools
from granular.datasets import StagedDataset

SPEC = {"n": "int"}


def numbers(start, stop):
    return [{"n": n} for n in range(start, stop)]


def test_other_processes_write_and_the_driver_chooses_the_order(tmp_path):
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    with pool, StagedDataset(tmp_path, SPEC, shardlen=3) as staged:
        tasks = [numbers(4, 6), [], numbers(0, 4), numbers(0, 2)]
        late, empty, early, _failed_try = pool.map(staged.write, tasks)
        with pytest.raises(FileNotFoundError):
            granular.open(tmp_path)
        assert [len(shard) for shard in early + empty + late] == [3, 1, 2]
        staged.commit(early + empty + late)
    assert list(granular.open(tmp_path)) == numbers(0, 6)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["000000", "000001", "000002"]
    assert granular.tools.verify(tmp_path).ok


def test_without_a_commit_there_is_no_dataset_and_the_job_can_run_again(tmp_path):
    with StagedDataset(tmp_path, SPEC) as staged:
        staged.write(numbers(0, 2))
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]
    with pytest.raises(FileNotFoundError):
        granular.open(tmp_path, strict=False)
    with StagedDataset(tmp_path, SPEC) as staged:
        staged.commit([])
    assert (len(granular.open(tmp_path)), granular.open(tmp_path).spec) == (0, SPEC)
    with pytest.raises(FileExistsError, match="holds a dataset"), StagedDataset(tmp_path, SPEC):
        pass


def test_encoded_keys_are_stored_as_they_are(tmp_path):
    spec = {"plain": "utf8", "ready": "utf8?", "unknown": "own[]"}
    with StagedDataset(tmp_path, spec, encoded=["ready", "unknown"]) as staged:
        staged.commit(staged.write([{"plain": "a", "ready": b"b", "unknown": [b"c"]}]))
    reader = granular.open(tmp_path, {**granular.decoders, "own": bytes})
    assert list(reader) == [{"plain": "a", "ready": "b", "unknown": [b"c"]}]


def test_shards_that_cannot_be_committed_are_refused_before_any_moves(tmp_path):
    with StagedDataset(tmp_path / "a", SPEC) as one, StagedDataset(tmp_path / "b", SPEC) as other:
        shards = one.write(numbers(0, 2))
        for wrong in shards * 2, shards + other.write(numbers(2, 4)), [shards]:
            with pytest.raises(ValueError, match="each at most once"):
                one.commit(wrong)
        one.commit(shards)
    assert list(granular.open(tmp_path / "a")) == numbers(0, 2)


def test_bad_arguments_are_refused_at_once(tmp_path, memory_path):
    with pytest.raises(ValueError, match="through a MemoryPath"):
        StagedDataset(memory_path, SPEC)
    for bad in {"shardlen": 0}, {"layout": "rows"}, {"encoded": ["m"]}, {"encoders": {}}:
        with pytest.raises((KeyError, ValueError)):
            StagedDataset(tmp_path / "new", SPEC, **bad)
    assert not (tmp_path / "new").exists()
