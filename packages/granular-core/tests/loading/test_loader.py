"""The loader over lists and functions, against the source called step by step."""

import itertools
import threading
import time

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granular.loader import Loader
from granular.sources import Epochs, Interleave, Mix, Sample, Transform, Truncate

EXECUTORS = ["inline", "thread", "process"]


def points(count, start=0):
    return [{"x": x} for x in range(start, start + count)]


def take(loader, count):
    return [batch["x"].tolist() for batch in itertools.islice(loader, count)]


def scramble(point, seed):
    return {"x": (point["x"] * 31 + seed[0] * 7 + sum(seed[1:])) % 1_000_003}


seeds = st.integers(0, 3)
chains = st.recursive(
    st.builds(points, st.sampled_from([1, 2, 7, 40, 1500]), st.integers(0, 9000)),
    lambda inner: st.one_of(
        st.builds(
            lambda source, limit, shuffle, seed, epochs: Epochs(
                Truncate(source, limit), None, shuffle, seed, epochs=epochs
            ),
            inner,
            st.sampled_from([3, 2000]),
            st.booleans(),
            seeds,
            st.none() | st.integers(1, 3),
        ),
        st.builds(lambda source, seed: Sample(Truncate(source, 5000), seed=seed), inner, seeds),
        st.builds(Transform, inner, st.just(scramble), seeds),
        st.builds(Interleave, st.lists(inner, min_size=1, max_size=3)),
        st.builds(
            lambda a, b, w, s: Mix([a, b], [w, 1], s), inner, inner, st.integers(0, 3), seeds
        ),
    ).filter(lambda source: source._end != 0),
    max_leaves=4,
)


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    source=chains,
    batch=st.integers(1, 9),
    shards=st.integers(1, 3),
    start=st.integers(0, 5) | st.integers(0, 10**12),
    executor=st.sampled_from(["inline", "thread"]),
)
def test_the_ranks_joined_equal_the_source(source, batch, shards, start, executor):
    oracle = Transform(source, lambda point: point["x"])
    end = 10**13 if oracle._end is None else oracle._end
    start %= end + 1
    ranks = []
    for rank in range(shards):
        with Loader(source, batch, shard_id=rank, num_shards=shards, executor=executor) as loader:
            loader.load({**loader.save(), "step": start})
            ranks.append(take(loader, 12))
            stop = loader.consumed
    assert stop == min(end, start + 12 * batch * shards)
    joined = [x for batches in zip(*ranks, strict=True) for rows in batches for x in rows]
    assert joined == [oracle(step) for step in range(start, stop)]


@pytest.mark.parametrize("executor", EXECUTORS)
@pytest.mark.parametrize("kind", [KeyError, StopIteration])
def test_an_exception_arrives_with_its_step_and_traceback(executor, kind):
    def fragile(step):
        if step == 75:
            raise kind("no luck")
        return {"x": step}

    with Loader(fragile, 2, executor=executor, workers=1) as loader:
        assert take(loader, 37)[-1] == [72, 73]
        with pytest.raises(RuntimeError, match=f"step 75: {kind.__name__}.*no luck") as caught:
            next(loader)
        assert isinstance(caught.value.__cause__, kind)
        assert "in fragile" in str(caught.getrepr(style="native"))
        assert loader.consumed == 74
        loader.consumed = 76
        assert take(loader, 1) == [[76, 77]]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_a_source_that_ends(executor):
    ranks = [
        Loader(
            points(7),
            2,
            workers=1,
            shard_id=rank,
            num_shards=3,
            executor=executor,
            ragged=["x"][:rank],
        )
        for rank in range(3)
    ]
    batches = [[list(map(int, batch["x"])) for batch in loader] for loader in ranks]
    assert batches == [[[0, 1], [6]], [[2, 3], []], [[4, 5], []]]
    assert [loader.save()["step"] for loader in ranks] == [7, 7, 7]
    assert not [thread for thread in threading.enumerate() if thread.name == "granular-loader"]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_empty_source(executor):
    loader = Loader([], 2, executor=executor, ragged=["x"])
    assert loader.spec == {} and list(loader) == []


def test_the_automatic_choice():
    assert Loader(Epochs(points(3)), 2).executor == "inline"
    assert Loader(Transform(points(3), scramble), 2).executor == "process"
    assert Loader(lambda step: {"x": step}, 2).executor == "process"
    assert Loader(lambda step: {"x": step}, 2, workers=0).executor == "inline"


def test_fetches_start_small_and_are_bounded_by_bytes():
    steps = []

    def source(step):
        steps.append(step)
        return {"x": np.zeros(200_000, np.uint8)}

    loader = Loader(source, 2, workers=0)
    next(loader)
    assert max(steps) == 1
    for _ in range(100):
        next(loader)
        assert max(steps) < loader.consumed + 20


@pytest.mark.parametrize("prefetch", [0, 3])
def test_prefetch_bounds_the_work_done_ahead(prefetch):
    steps, reached = [], threading.Event()

    def source(step):
        steps.append(step)
        if len(steps) > 2 + prefetch:  # The constructor looks at step 0 twice.
            reached.set()
        return {"x": step}

    with Loader(source, 1, prefetch=prefetch, workers=1, executor="thread") as loader:
        iter(loader)
        assert reached.wait(60)
    assert max(steps) == prefetch


def test_workers_are_added_while_they_wait_for_input():
    def source(step):
        time.sleep(0.01)
        return {"x": threading.get_ident()}

    with Loader(source, 1, workers=6, executor="thread") as loader:
        assert len(set(itertools.chain(*take(loader, 150)))) == 6


def test_upstream_positional_arguments():
    positional = Loader(points(9), 2, 4, 0, 2, 1, 2, None)
    named = Loader(points(9), batch=2, recycle_after=False, shard_id=1, num_shards=2)
    assert take(positional, 9) == take(named, 9) == [[2, 3], [6, 7], []]


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Loader(points(3), 0), ValueError, "batch must be at least 1"),
        (lambda: Loader(points(3), 1, shard_id=2, num_shards=2), ValueError, "below num_shards"),
        (lambda: Loader(points(3), 1, workers=-1), ValueError, "workers"),
        (lambda: Loader(points(3), 1, executor="fork"), ValueError, "'inline'"),
        (lambda: Loader(points(3), 1, executor="thread", workers=0), ValueError, "at least 1"),
        (lambda: Loader(points(3), 1, mp="spawn"), TypeError, "get_context"),
        (lambda: Loader(points(3), 1, [abs]), TypeError, "Transform"),
        (lambda: Loader(points(3), 1, (), None, 4, 0), TypeError, "third argument is prefetch"),
        (lambda: Loader(points(3), 1, None, None, 4), TypeError, "prefetch must be an integer"),
        (lambda: Loader(points(3), 1, shuffle=True), TypeError, "shuffle"),
        (lambda: Loader(points(3), 1, 2, prefetch=3), TypeError, "multiple values"),
        (lambda: Loader(points(3), 1, *[1] * 7), TypeError, "positional arguments"),
        (lambda: Loader(points(3), 1, ragged=["y"]), ValueError, r"\['y'\].*\['x'\]"),
        (lambda: Loader([{"x": "a"}], 1, ragged=["x"]), ValueError, "must hold arrays"),
        (lambda: Loader([{"x": 2**64}], 1), ValueError, "too large"),
        (lambda: Loader([1, 2], 1), ValueError, "needs a dict"),
        (lambda: Loader(lambda step: 1 / step, 1), RuntimeError, "step 0: ZeroDivisionError"),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("name", ["plan", "batch_transform", "skip_damaged"])
def test_options_of_the_wrong_type(name):
    with pytest.raises(TypeError, match=f"{name} must be"):
        Loader(points(3), 2, **{name: "yes"})
