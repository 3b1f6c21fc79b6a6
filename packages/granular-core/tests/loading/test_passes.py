"""A loader that has run out, and threads that share one."""

import itertools
import json
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from granular.loader import Bucket, Loader, Pack
from granular.sources import Concat, Epochs, Interleave, Mix, Subset, Transform, Window, split

POINTS = [{"x": x, "t": np.arange(5 + x % 7)} for x in range(22)]
OPTIONS = {"ragged": ["t"], "workers": 0}


def ids(batches):
    return [x for batch in batches for x in batch["x"].tolist()]


def augment(point, seed):
    return {**point, "noise": [np.random.default_rng(seed).random(), random.random()]}


def draws(batches):
    return [(b["x"].tolist(), b["noise"].tolist(), [t.tolist() for t in b["t"]]) for b in batches]


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("plan", [None, Bucket("t", window=8)])
def test_passes_are_the_epochs_of_a_longer_run(plan, workers):
    def loader(epochs):
        source = Window(Epochs(Window(POINTS, "t", 6), seed=3, epochs=epochs), "t", 5)
        return Loader(Transform(source, augment), 2, ragged=["t"], plan=plan, workers=workers)

    short = loader(1)
    assert draws([*short, *short, *short]) == draws(loader(3))


@pytest.mark.parametrize("plan", [None, Pack("t", 30, window=8)])
def test_a_pass_ends_at_its_last_batch_and_not_before(plan):
    loader, whole = (Loader(Epochs(POINTS, epochs=1), 2, plan=plan, **OPTIONS) for _ in range(2))
    first = ids(whole)
    assert (
        ids(itertools.islice(loader, 2)) + ids(itertools.islice(loader, len(loader) - 2)) == first
    )
    second = ids(loader)
    assert second == ids(whole) != first and sorted(second) == sorted(first)
    assert next(loader, None) is next(loader, None) is None
    loader.consumed = 0
    assert ids(loader) == second


@pytest.mark.parametrize("plan", [None, Bucket("t", window=8)])
def test_a_state_knows_its_pass(plan):
    def make(epochs=1):
        return Loader(Epochs(POINTS, epochs=epochs), 4, plan=plan, **OPTIONS)

    loader, resumed = make(), make()
    start, first = loader.save(), ids(loader)
    resumed.load(loader.save())
    assert ids(resumed) == []
    assert ids(itertools.islice(resumed, 2)) == ids(itertools.islice(loader, 2))
    state = json.loads(json.dumps(loader.save()))
    resumed = make()
    resumed.load(state)
    assert ids([*resumed, *resumed]) == ids([*loader, *loader])
    loader.load(start)
    assert ids(loader) == first
    longer = make(2)
    with pytest.raises(ValueError, match="different order"):
        longer.load(state)
    assert ids(longer)[:22] == first


@pytest.mark.parametrize("merge", [Interleave, lambda parts: Mix(parts, [1, 2])])
def test_an_endless_branch_goes_on_in_the_next_pass(merge):
    endless = Epochs(POINTS[5:])
    loader = Loader(merge([Epochs(POINTS[:5], epochs=1), endless]), 3, **OPTIONS)
    found = [x for x in ids([*loader, *loader, *loader]) if x >= 5]
    assert found == [endless(step)["x"] for step in range(len(found))]


def test_parts_keep_their_items_in_every_pass():
    shuffled = Epochs(POINTS, epochs=1)
    for part in Subset(shuffled, range(9)), split(shuffled, [1, 1])[0]:
        loader = Loader(Concat([Epochs(part, epochs=1)]), 3, **OPTIONS)
        first, second = ids(loader), ids(loader)
        assert first != second and sorted(first) == sorted(second)


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("plan", [None, Bucket("t", window=64)])
def test_threads_get_each_row_once_even_if_one_comes_late(executor, plan):
    rows = [{"x": x, "t": "t" * (x % 5)} for x in range(6000)]
    loader, found = Loader(rows, 2, executor=executor, plan=plan), []
    start, done = threading.Barrier(3), threading.Event()

    def drain():
        batches = iter(loader)
        start.wait()
        found.extend(ids(iter(lambda: next(batches, None), None)))
        done.set()

    def late():
        done.wait()
        found.extend(ids(loader))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            for future in [pool.submit(work) for work in (late, drain, drain, drain)]:
                future.result()
    finally:
        sys.setswitchinterval(interval)
    assert sorted(found) == list(range(6000))


def on_a_new_thread(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


@pytest.mark.parametrize("first", [ids, lambda loader: on_a_new_thread(ids, loader)])
def test_only_a_thread_that_read_a_pass_starts_the_next(first):
    loader, alone = (Loader(Epochs(POINTS, epochs=1), 4, **OPTIONS) for _ in range(2))
    assert first(loader) == ids(alone)
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"Another thread or task has read.*next_pass"):
            on_a_new_thread(ids, loader)
    loader.next_pass()
    assert on_a_new_thread(ids, loader) == ids(alone)
    with pytest.raises(RuntimeError, match="Another thread or task has read"):
        ids(loader)


def test_each_task_of_a_pool_counts_as_a_thread():
    loader = Loader(POINTS, 4, **OPTIONS)
    with ThreadPoolExecutor(1) as pool:
        assert len(pool.submit(lambda: ids(loader) + ids(loader)).result()) == 44
        with pytest.raises(RuntimeError, match="next_pass"):
            pool.submit(ids, loader).result()


def test_a_thread_that_is_late_for_a_shared_pass_gets_nothing():
    loader = Loader(POINTS, 4, **OPTIONS)
    on_a_new_thread(next, loader)
    assert len(on_a_new_thread(ids, loader)) == 18
    assert ids(loader) == ids(loader) == on_a_new_thread(ids, loader) == []
