"""The loader over lists and functions, against the source called step by step."""

import itertools
import json
import random
import threading
import time
import tracemalloc
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from granular.loader import Loader
from granular.ragged import Ragged
from granular.sources import Epochs, Interleave, Mix, Sample, Transform, Truncate

EXECUTORS = ["inline", "thread", "process"]


def points(count, start=0):
    return [{"x": x} for x in range(start, start + count)]


def take(loader, count):
    return [batch["x"].tolist() for batch in itertools.islice(loader, count)]


def column(values, **options):
    data = [{"k": value} for value in values]
    return next(Loader(data, len(data), **options))["k"]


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
def test_batches_have_every_kind_of_value_and_stay_as_they_are(executor):
    def source(step):
        return {
            "int": step,
            "float": step / 3,
            "bool": step % 2 == 0,
            "image": np.full((2, 3), step, ">u2").T,
            "none": np.zeros((0, 2)),
            "text": "é" * step,
            "bytes": b"\0" * step,
            "words": ["a"] * (step % 3),
            "nested": {"half": np.float16(step), "tokens": list(range(step % 4))},
        }

    with Loader(source, 3, ragged=["nested/tokens"], executor=executor) as loader:
        assert loader.spec == {
            "int": (np.int64, ()),
            "float": (np.float64, ()),
            "bool": (bool, ()),
            "image": (np.dtype(">u2"), (3, 2)),
            "none": (np.float64, (0, 2)),
            **dict.fromkeys(["text", "bytes", "words"], (object, ())),
            "nested": {"half": (np.float16, ()), "tokens": (np.int64, (None,))},
        }
        batches = list(itertools.islice(loader, 60))
    for number, batch in enumerate(batches):
        rows = [source(3 * number + row) for row in range(3)]
        for key in ("int", "float", "bool", "image", "none"):
            assert batch[key].dtype == loader.spec[key][0]
            assert batch[key].flags.c_contiguous and batch[key].flags.aligned
            assert np.array_equal(batch[key], [row[key] for row in rows])
            batch[key][...] = 0  # Which must not show in later batches.
        for key in ("text", "bytes", "words"):
            assert batch[key] == [row[key] for row in rows]
        tokens = batch["nested"]["tokens"]
        assert [row.tolist() for row in tokens] == [row["nested"]["tokens"] for row in rows]
        tokens.values[:] = -1


def test_a_source_may_reuse_its_arrays():
    buffer = np.zeros(2)

    def source(step):
        buffer[:] = step
        return {"dense": buffer, "uneven": buffer}

    batch = next(Loader(source, 3, workers=0, ragged=["uneven"]))
    assert batch["dense"][:, 0].tolist() == batch["uneven"].padded()[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([-(2**63), 2**63 - 1], "i8"),
        ([2**64 - 1, 1], "u8"),
        ([[2**63, 1], [2, 3]], "u8"),
        ([[1, 2.5], [0.5, 1.5]], "f8"),
        ([((1, 2), (3, 4)), [[5, 6], [7, 8]]], "i8"),
        ([[True], [False]], "?"),
        ([1j, 2j], "c16"),
        ([np.int64(1), 2], "i8"),
    ],
)
def test_python_numbers_are_exact(values, dtype):
    assert column(values).dtype == dtype
    assert np.array_equal(column(values), np.array(values, dtype))


def test_other_objects_come_as_lists():
    for values in ([None, "a", {"b": 1}], [[1, "a"], [2]], [[], []], [[2**60, 0.5], [1.5]]):
        assert column(values) == values
    objects = np.array([None, 1])
    assert column([objects])[0] is objects


def test_ragged_lists():
    assert column([[], [], [0.5]], ragged=["k"]).padded(9).tolist() == [[9], [9], [0.5]]
    assert column([[], []], ragged="k").shapes.tolist() == [[0], [0]]
    frames = column([[], [np.ones(3, "f4")] * 2], ragged=["k"])
    assert isinstance(frames, Ragged) and frames.dtype == "f4"
    assert frames.shapes.tolist() == [[0, 3], [2, 3]]


@pytest.mark.parametrize(
    ("usual", "odd", "ragged", "message"),
    [
        (1, 1.75, [], "float64 of shape.*was int64.*Transform"),
        (1.5, 1, [], "int64 of shape.*was float64"),
        (True, 2, [], "int64 of shape.*was bool"),
        (np.uint8(1), 300, [], "int64 of shape.*was uint8"),
        (1, 2**63, [], "uint64"),
        (1, 2**64, [], "too large"),
        (1, None, [], "None"),
        (1, "1", [], "type str"),
        ("a", 1, [], "no number"),
        (np.ones(3), np.ones(1), [], r"shape \(1,\).*shape \(3,\).*ragged=\['k'\]"),
        ([1, 2], [], [], r"empty list.*ragged=\['k'\]"),
        ([[1], [2]], [[1], [2, 3]], [], "do not form one array"),
        (np.ones(3), np.ones(3, "f4"), ["k"], "float32"),
        (np.ones(3), np.ones((3, 1)), ["k"], "dtype and rank"),
        ({"a": 1}, {"a": 1, "b": 2}, [], r"keys \['a', 'b'\]"),
        ({"a": 1}, 1, [], "was a dict"),
    ],
)
def test_drift_is_an_error_after_the_sound_batches(usual, odd, ragged, message):
    loader = Loader([{"k": odd if step == 45 else usual} for step in range(99)], 2, ragged=ragged)
    assert len(list(itertools.islice(loader, 22))) == 22
    with pytest.raises(ValueError, match=f"At step 45, key 'k' .*{message}"):
        next(loader)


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
        Loader(points(7), 2, shard_id=rank, num_shards=3, executor=executor, ragged=["x"][:rank])
        for rank in range(3)
    ]
    batches = [[list(map(int, batch["x"])) for batch in loader] for loader in ranks]
    assert batches == [[[0, 1], [6]], [[2, 3], []], [[4, 5], []]]
    assert [loader.save()["step"] for loader in ranks] == [7, 7, 7]
    assert not [thread for thread in threading.enumerate() if thread.name == "granular-loader"]


def test_a_second_pass_is_not_empty_in_silence():
    loader = Loader(points(3), 2)
    assert take(loader, 9) == [[0, 1], [2]]
    with pytest.warns(UserWarning, match="consumed = 0"):
        assert take(loader, 9) == []
    loader.consumed = 0
    assert take(loader, 9) == [[0, 1], [2]]


@pytest.mark.parametrize("executor", EXECUTORS)
def test_an_empty_source(executor):
    loader = Loader([], 2, executor=executor, ragged=["x"])
    assert loader.spec == {} and list(loader) == []


@pytest.mark.parametrize("executor", EXECUTORS)
def test_resume(executor):
    source = Transform(Epochs(points(10), seed=5), scramble)
    with Loader(source, 4, executor=executor) as loader:
        assert iter(loader) is loader
        take(loader, 5)
        state = json.loads(json.dumps(loader.save()))
        expected = take(loader, 30)
        loader.load(state)
        assert take(loader, 30) == expected
    assert (state["step"], state["seed"]) == (20, 5)
    other = Loader(source, 8, workers=0)
    other.load(state)
    assert take(other, 1) == [expected[0] + expected[1]]


def test_the_saved_state_is_frozen():
    data = points(10)
    inner = [Epochs(data, seed=3), Sample(Truncate(data, 4)), Interleave([data, Epochs(data)])]
    loader = Loader(Transform(Mix(inner, [0.5, 0.25, 0.25]), scramble, 9), 2, workers=0)
    next(loader)
    assert loader.save() == {"step": 2, "seed": 9, "fingerprint": "2d2c25e48d85ab52"}


@pytest.mark.parametrize(
    "other",
    [
        Epochs(points(10), seed=2),
        Epochs(points(11), seed=1),
        Epochs(points(10), shuffle=False, seed=1),
        Sample(points(10), seed=1),
        Transform(Epochs(points(10), seed=2), scramble, seed=1),
        points(10),
    ],
)
def test_a_state_from_another_order_is_refused(other):
    with pytest.raises(ValueError, match="different order"):
        Loader(other, 2).load(Loader(Epochs(points(10), seed=1), 2).save())


def test_a_state_survives_changes_that_keep_the_order():
    loader = Loader(Epochs(points(10), epochs=1), 4)
    take(loader, 9)
    longer = Loader(Transform(Epochs(points(12), 10, epochs=2), lambda point: point), 4, workers=0)
    longer.load(loader.save())
    assert sorted(itertools.chain(*take(longer, 9))) == list(range(10))


def test_upstream_states_load_with_a_warning():
    loader = Loader(points(10), 2)
    with pytest.warns(UserWarning, match="upstream"):
        loader.load({"step": 4, "other": 1})
    assert take(loader, 1) == [[4, 5]]


@pytest.mark.parametrize("step", [-1, 11, 1.5, None])
def test_a_bad_step_is_refused(step):
    loader = Loader(points(10), 2)
    with pytest.raises((TypeError, ValueError), match="step"):
        loader.load({**loader.save(), "step": step})
    with pytest.raises(ValueError, match="'step'"):
        loader.load({})
    assert loader.consumed == 0


def noisy(point):
    return {"x": [point["x"], random.random(), np.random.random()]}


def test_global_generators_follow_from_seed_and_step():
    def draws(seed=0, batch=4, **options):
        with Loader(Transform(Epochs(points(1), seed=seed), noisy), batch, **options) as loader:
            return np.concatenate(take(loader, 40 // batch))[:, 1:]

    expected = draws(workers=0)
    assert expected[0].tolist() == [0.11002885095125248, 0.2154321582853157]  # Frozen for ever.
    assert len(np.unique([expected, draws(seed=1, workers=0)])) == 160
    assert np.array_equal(draws(batch=5, workers=2), expected)
    assert np.array_equal(draws(batch=1, shard_id=1, num_shards=2, workers=0)[:20], expected[1::2])
    assert not np.array_equal(draws(workers=0, seed_globals=False), expected)


def test_an_inline_run_restores_the_global_generators():
    def draw(between):
        random.seed(1)
        np.random.seed(1)
        np.random.standard_normal()  # Leaves a second number waiting.
        between()
        return random.random(), np.random.standard_normal(2).tolist()

    assert draw(lambda: take(Loader(Transform(points(9), noisy), 2, workers=0), 3)) == draw(list)


def test_threads_refuse_a_source_that_draws_from_global_generators():
    source = Transform(points(4), noisy)
    with pytest.raises(ValueError, match="global random generator"):
        Loader(source, 2, executor="thread")
    assert len(take(Loader(source, 2, executor="thread", seed_globals=False), 9)) == 2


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
    newer = Loader(points(9), 2, 4, 0, 2, 1, 2, None)
    older = Loader(points(9), 2, (), None, 4, 0, 2, 1, 2, None)
    named = Loader(points(9), batch=2, fns=[], recycle_after=False, shard_id=1, num_shards=2)
    assert take(newer, 9) == take(older, 9) == take(named, 9) == [[2, 3], [6, 7], []]


def test_a_closed_loader_saves_but_gives_no_batches():
    with Loader(points(9), 2) as loader:
        take(loader, 2)
    loader.close()
    assert loader.save()["step"] == 4
    with pytest.raises(ValueError, match="closed"):
        next(loader)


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
        (lambda: Loader(points(3), 1, shuffle=True), TypeError, "Epochs"),
        (lambda: Loader(points(3), 1, 2, prefetch=3), TypeError, "both"),
        (lambda: Loader(points(3), 1, *[1] * 7), TypeError, "at most 8"),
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


@pytest.mark.parametrize("executor", EXECUTORS)
def test_branches_get_distinct_seeds(executor):
    a, b, c = (Transform(points(400), lambda _, seed: {"x": str(seed)}) for _ in range(3))
    source = Mix([a, Interleave([b, Epochs(c)])], [1, 1])
    with Loader(source, 10, executor=executor) as loader:
        seeds = [x for batch in itertools.islice(loader, 30) for x in batch["x"]]
    assert seeds == [source(step)["x"] for step in range(300)]
    assert len(set(seeds)) == 300


@pytest.mark.parametrize("executor", EXECUTORS)
def test_keeping_a_column_does_not_keep_the_others(executor):
    def source(step):
        return {"image": np.zeros(1 << 20, np.uint8), "wide": np.full(2000, step), "x": step}

    tracemalloc.start()
    try:
        with Loader(source, 4, executor=executor, workers=1) as loader:
            kept = [(batch["x"], batch["wide"]) for batch in itertools.islice(loader, 20)]
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert kept[-1][0].tolist() == kept[-1][1][:, -1].tolist() == [76, 77, 78, 79]
    assert held < 16 << 20  # The images are 80 MB.


def test_seeding_on_a_background_thread_warns():
    source = Transform(points(99), noisy)
    with ThreadPoolExecutor(1) as background:
        with pytest.warns(UserWarning, match="background thread.*seed_globals=False") as caught:
            background.submit(take, Loader(source, 2, workers=0), 30).result()
        assert [warning.filename for warning in caught] == [__file__]
        with pytest.warns(UserWarning, match="main thread"):
            background.submit(Loader, source, 2).result()
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            for loader in (
                Loader(source, 2, workers=0, seed_globals=False),
                Loader(source, 2, workers=1),
                Loader(points(9), 2),
            ):
                with loader:
                    assert len(background.submit(take, loader, 2).result()) == 2
