"""A loader's length and its statistics."""

import itertools
import time

import pytest

from granular.loader import Loader
from granular.sources import Epochs, Transform

EXECUTORS = ["inline", "thread", "process"]
POINTS = [{"x": x} for x in range(10)]


@pytest.mark.parametrize(("count", "batch", "shards"), [(0, 2, 1), (10, 5, 1), (10, 3, 3)])
def test_len_counts_the_batches_of_a_pass(count, batch, shards):
    loader = Loader(POINTS[:count], batch, shard_id=shards - 1, num_shards=shards)
    assert loader
    assert len(loader) == len(list(loader)) == len(loader) == -(-count // (batch * shards))


def test_an_endless_loader_has_no_length_but_is_true():
    loader = Loader(Epochs(POINTS), 2)
    assert loader
    with pytest.raises(TypeError, match="epochs="):
        len(loader)


def test_use_as_a_torch_dataset_is_refused_with_advice():
    # A DataLoader takes the length of its dataset, and then indexes it.
    for use in lambda: len(Loader(Epochs(POINTS), 2)), lambda: Loader(POINTS, 2)[0]:
        with pytest.raises(TypeError, match="in place of torch's DataLoader"):
            use()


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("slow", ["read", "transform", "batch"])
def test_stats_say_where_time_goes(executor, slow):
    def stage(name):
        return lambda value: time.sleep(0.005 * (name == slow)) or value

    source = Transform(lambda step: stage("read")({"x": step}), stage("transform"))
    with Loader(source, 1, batch_transform=stage("batch"), executor=executor) as loader:
        assert not any(loader.stats().values())
        list(itertools.islice(loader, 8))
        stats = loader.stats()
    assert (stats["batches"], stats["skipped"], stats["plan_seconds"]) == (8, 0, 0)
    assert bool(stats["workers"]) == (executor == "thread")
    # A sleep is never shorter than asked for, so these hold on any machine.
    assert stats["read_seconds" if slow == "read" else "transform_seconds"] >= 8 * 0.004
    if executor == "inline":
        assert stats["startup_seconds"] >= 0.004
        assert stats["startup_seconds"] + stats["wait_seconds"] >= 8 * 0.004
        assert 0 < stats["wait_share"] <= 1


def test_batches_that_are_ready_are_no_wait():
    loader = Loader(POINTS, 10)
    next(loader)
    assert loader.stats()["wait_share"] == loader.stats()["wait_seconds"] == 0
