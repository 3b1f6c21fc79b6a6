"""One stream, whatever runs it and wherever it resumes, in memory that stays flat."""

import collections
import itertools
import json
import tracemalloc
import warnings

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import granular
from granular import sources
from granular.loader import Bucket, Loader, Pack

POINTS = [{"id": n, "t": [100 * n + t for t in range(1 + 5 * n % 9)]} for n in range(60)]


@pytest.fixture(scope="module")
def reader(tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "data"
    with granular.ShardedDatasetWriter(path, {"id": "int", "t": "int[]"}, shardlen=25) as out:
        for point in POINTS:
            out.append(point, flush=False)
    with granular.open(path) as reader:
        yield reader


def scramble(point, seed):
    return {**point, "id": (31 * point["id"] + sum(seed) + np.random.default_rng(seed).integers(9))}


def bounded(source):
    return sources.Truncate(source, 40)


def apart(source):
    """Give a branch an order that no other has."""
    return sources.Subset(source, range(len(bounded(source)))[::-1])


WRAPPERS = {
    "epochs": lambda a, b, n: sources.Epochs(bounded(a), seed=n, epochs=n or None),
    "sample": lambda a, b, n: sources.Sample(bounded(a), seed=n),
    "transform": lambda a, b, n: sources.Transform(a, scramble, n),
    "select": lambda a, b, n: sources.Select(a, ["t", "id"]),
    "window": lambda a, b, n: sources.Window(a, "t", 2 + n, n),
    "subset": lambda a, b, n: sources.Subset(a, np.arange(9 + n) * 7 % len(bounded(a))),
    "split": lambda a, b, n: sources.split(sources.Concat([bounded(a)] * 2), [2, 1], n)[n % 2],
    "concat": lambda a, b, n: sources.Concat([bounded(a), bounded(b)]),
    "interleave": lambda a, b, n: sources.Interleave([a, b]),
    "mix": lambda a, b, n: sources.Mix([a, apart(b)], [1, n], n),
}
recipes = st.recursive(
    st.sampled_from(["reader", "list"]),
    lambda inner: st.tuples(st.sampled_from(list(WRAPPERS)), inner, inner, st.integers(0, 3)),
    max_leaves=6,
)
plans = st.sampled_from(
    [None, Bucket("t", window=7), Bucket("t", budget=12, window=9), Pack("t", 11, window=8)]
)


def build(recipe, reader):
    if isinstance(recipe, str):
        return reader if recipe == "reader" else POINTS
    name, first, second, number = recipe
    with warnings.catch_warnings(action="ignore"):  # Branches may still repeat each other.
        source = WRAPPERS[name](build(first, reader), build(second, reader), number)
    assume(not source._refusal)
    return source


def units(batch, plan):
    """Return what ranks take turns at: examples, bucketed batches or packed rows."""
    if isinstance(plan, Pack):
        ids = iter(batch["id"].tolist())
        rows = zip(batch["segment_counts"], batch["t"], batch["positions"], strict=True)
        return [(list(itertools.islice(ids, n)), t.tolist(), p.tolist()) for n, t, p in rows]
    rows = [(n, t.tolist()) for n, t in zip(batch["id"].tolist(), batch["t"], strict=True)]
    return [rows] if plan and rows else rows


def check(reader, recipe, plan, batch, legs):
    source, stream, state = build(recipe, reader), [], None
    for executor, workers, shards, steps in legs:
        ranks, states = [], []
        for rank in range(shards):
            options = {"executor": executor, "workers": workers, "plan": plan, "ragged": ["t"]}
            with Loader(source, batch, shard_id=rank, num_shards=shards, **options) as loader:
                if state:
                    loader.load(state)
                ranks.append([units(b, plan) for b in itertools.islice(loader, steps)])
                states.append(json.dumps(loader.save()))
        assert len(set(states)) == 1
        state = json.loads(states[0])
        stream += [unit for turn in zip(*ranks, strict=True) for part in turn for unit in part]
    # The oracle reads no files, and without a plan it uses no loader.
    oracle = sources.Transform(build(recipe, POINTS), dict)
    most = sum(shards * steps for _, _, shards, steps in legs)
    if plan is None:
        points = map(oracle, range(most * batch)[: oracle._end])
        assert stream == [(point["id"], point["t"]) for point in points]
    else:
        alone = Loader(oracle, batch, workers=0, plan=plan, ragged=["t"], seed_globals=False)
        assert stream == [unit for b in itertools.islice(alone, most) for unit in units(b, plan)]


def legs(executors, shards):
    leg = st.tuples(executors, st.integers(1, 3), st.integers(1, shards), st.integers(0, 9))
    return st.lists(leg, min_size=1, max_size=3)


@settings(max_examples=100, deadline=None, derandomize=True)
@given(recipes, plans, st.integers(1, 5), legs(st.sampled_from(["inline", "thread"]), 4))
def test_one_stream(reader, recipe, plan, batch, legs):
    check(reader, recipe, plan, batch, legs)


@pytest.mark.parametrize("plan", [None, Bucket("t", budget=12, window=9), Pack("t", 11, window=8)])
@settings(max_examples=2, deadline=None, derandomize=True)
@given(recipe=recipes, workers=st.integers(1, 2), before=legs(st.just("inline"), 3))
def test_one_stream_through_processes(reader, plan, recipe, workers, before):
    endless = ("window", ("epochs", recipe, "list", 0), "list", 3)
    check(reader, endless, plan, 3, [*before, ("process", workers, 1, 9), ("thread", 2, 2, 3)])


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("plan", [None, Bucket("t")])
def test_memory_is_flat(monkeypatch, executor, plan):
    # Small fetches, so that a leak of one object for each batch would outweigh them.
    monkeypatch.setattr("granular.loading.batching.FETCH_ROWS", 16)
    source = sources.Epochs([{"t": "a" * n} for n in range(64)])
    with Loader(source, 1, plan=plan, executor=executor, workers=1, prefetch=0) as loader:
        tracemalloc.start()
        try:
            sizes = []
            for count in 500, 5000:
                collections.deque(itertools.islice(loader, count), 0)
                sizes.append(tracemalloc.get_traced_memory()[0])
        finally:
            tracemalloc.stop()
    assert sizes[1] - sizes[0] < 100_000
