"""Bucketing, token budgets and packing."""

import hashlib
import itertools
import json

import numpy as np
import pytest

import granular
from granular.loader import Bucket, Loader, Pack
from granular.sources import Epochs, Mix, Select, Transform, Window

PLANS = [
    Bucket("t", window=16),
    Bucket("t", budget=30, window=16),
    Pack("t", 20, window=16),
]


def examples(lengths):
    return [{"id": n, "t": np.arange(size) + 100 * n} for n, size in enumerate(lengths)]


DATA = examples((7 * n + 3) % 13 for n in range(50))


def load(source, plan, batch=4, **options):
    return Loader(source, batch, ragged=["t"], plan=plan, **options)


def ids(loader, count=None):
    return [batch["id"].tolist() for batch in itertools.islice(loader, count)]


@pytest.fixture(scope="module")
def tokens():
    """200,000 log-normal lengths, with a median of 100."""
    lengths = np.random.default_rng(0).lognormal(np.log(100), 0.7, 200_000)
    rows = [np.ones(size, np.uint8) for size in range(1025)]
    sizes = lengths.round().clip(1, 1024).astype(int).tolist()
    return Epochs([{"t": rows[size]} for size in sizes], epochs=1), sum(sizes)


def test_bucketing_fills_padded_batches(tokens):
    source, total = tokens
    columns = [batch["t"].shapes for batch in load(source, Bucket("t"), 64)]
    assert {len(shapes) for shapes in columns} == {64}
    assert sum(shapes.sum() for shapes in columns) == total
    assert total / sum(64 * shapes.max() for shapes in columns) >= 0.9


def test_packing_fills_rows(tokens):
    source, total = tokens
    used = room = 0
    for batch in load(source, Pack("t", 1024), 64):
        used, room = used + int(batch["t"].sum()), room + batch["t"].size
    assert used == total
    assert used / room >= 0.98


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize(("count", "shards"), [(0, 2), (1, 3), (50, 1), (50, 4)])
def test_a_pass_has_each_item_once_and_all_ranks_as_many_steps(plan, count, shards):
    source = Epochs(DATA[:count], epochs=1)
    loaders = [
        Loader(source, 4, ragged=["t"], plan=plan, shard_id=rank, num_shards=shards)
        for rank in range(shards)
    ]
    ranks = [ids(loader) for loader in loaders]
    assert len({*map(len, ranks), *map(len, loaders)}) == 1
    assert sorted(n for rank in ranks for batch in rank for n in batch) == list(range(count))
    assert {loader.consumed for loader in loaders} == {count}


@pytest.mark.parametrize("budget", [12, 30, 1000])
def test_a_budget_bounds_the_padded_size(budget):
    batches = list(load(DATA, Bucket("t", budget=budget), 9))
    for batch in batches:
        assert batch["t"].padded().size <= budget
        assert [row.tolist() for row in batch["t"]] == [DATA[n]["t"].tolist() for n in batch["id"]]
    assert max(len(batch["id"]) for batch in batches) <= 9
    roomy = [b for b in batches if len(b["id"]) < 9]
    assert sum((len(b["id"]) + 1) * b["t"].shapes.max() <= budget for b in roomy) <= 1


@pytest.mark.parametrize("stored", [False, True])
def test_packed_rows_hold_the_examples(tmp_path, write, stored):
    points = [
        {**p, "on": [bool(t % 2) for t in p["t"]], "xy": np.stack([p["t"], -p["t"]], 1)}
        for p in DATA
    ]
    spec = {"id": "int", "t": "array", "on": "bool[]", "xy": "array"}
    with granular.open(write(tmp_path / "data", spec, points)) as reader:
        loader = Loader(reader if stored else points, 3, plan=Pack(["t", "on", "xy"], 20, fill=1))
        batches = list(loader)
    assert loader.spec["xy"] == (np.int64, (20, 2))
    for batch in batches:
        assert {key: (v.dtype, v.shape[1:]) for key, v in batch.items()} == loader.spec
        numbers = iter(batch["id"].tolist())
        for row, count in enumerate(batch["segment_counts"]):
            inside = [points[n] for n in itertools.islice(numbers, count)]
            sizes = [len(point["t"]) for point in inside]
            pad = 20 - sum(sizes)
            for key, fill in ("t", 1), ("on", True), ("xy", [1, 1]):
                values = [x for point in inside for x in np.asarray(point[key]).tolist()]
                assert batch[key][row].tolist() == values + [fill] * pad
            segments = [n for n, size in enumerate(sizes, 1) for _ in range(size)]
            assert batch["segment_ids"][row].tolist() == segments + [0] * pad
            assert (
                batch["positions"][row].tolist() == [t for s in sizes for t in range(s)] + [0] * pad
            )
        assert next(numbers, None) is None


def test_windows_stop_at_an_epochs_end():
    batches = ids(load(Epochs(DATA), Bucket("t"), 10), 15)
    for epoch in range(3):
        assert sorted(n for b in batches[5 * epoch :][:5] for n in b) == list(range(50))


@pytest.mark.parametrize("plan", PLANS)
def test_resuming_reads_one_window_however_late(plan):
    touched = set()

    class Spy(list):
        def __getitem__(self, index):
            touched.add(index)
            return super().__getitem__(index)

    loader = load(Epochs(DATA * 20), plan, 1)
    loader.consumed = 10**15
    next(loader)
    state = json.loads(json.dumps(loader.save()))
    cursor = state["cursor"]
    assert (state["step"], cursor["stop"], cursor["done"]) == (10**15, 10**15 + 16, 1)
    other = load(Epochs(Spy(DATA * 20)), plan, 1, workers=0)
    touched.clear()
    other.load(state)
    assert ids(other, 1) == ids(loader, 1)
    assert len(touched) == 16


def test_a_run_can_be_extended_from_its_last_short_window():
    def source(epochs):
        return Mix([Epochs(DATA[:10], epochs=epochs)], [1])

    short, longer = load(source(1), PLANS[0]), load(source(2), PLANS[0])
    seen = ids(short, 1)
    longer.load(short.save())
    assert sorted(n for batch in seen + ids(longer) for n in batch) == sorted([*range(10)] * 2)


@pytest.mark.parametrize(
    ("plan", "batch"),
    [(None, 4), (PLANS[0], 8), (PLANS[1], 4), (PLANS[2], 4), (Bucket("t", window=16, seed=1), 4)],
)
def test_a_state_from_another_plan_is_refused(plan, batch):
    with pytest.raises(ValueError, match="different order"):
        load(DATA, plan, batch).load(load(DATA, PLANS[0]).save())


def test_a_bad_cursor_is_refused_and_changes_nothing():
    loader = load(DATA, PLANS[0])
    next(loader)
    state = loader.save()
    sound = state["cursor"]
    for cursor in None, {"done": 1}, {**sound, "done": 4}, {**sound, "stop": 99}:
        with pytest.raises(ValueError, match=r"cursor|4 groups|ends after"):
            loader.load({**state, "cursor": cursor})
    assert loader.save() == state


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("plan", PLANS[1:])
def test_an_overlong_example_is_an_error_after_the_windows_before_it(plan, executor):
    data = examples([10] * 40 + [31] + [10] * 9)
    loader, seen = load(data, plan, executor=executor), []
    for _ in range(2):
        with pytest.raises(
            ValueError, match=r"step 40, key 't' has length 31.*(Window|split=True)"
        ):
            seen.extend(n for batch in loader for n in batch["id"].tolist())
    assert sorted(seen) == list(range(32))
    loader.consumed = loader.save()["cursor"]["stop"]
    assert sorted(n for batch in ids(loader) for n in batch) == [48, 49]
    cropped = load(Window(data, "t", 20), plan, executor=executor)
    assert sorted(n for batch in ids(cropped) for n in batch) == list(range(50))


@pytest.mark.parametrize("plan", PLANS[1:])
def test_a_transform_may_shorten_but_not_lengthen(plan):
    shorter = Transform(DATA, lambda point: {**point, "t": point["t"][:2]})
    assert ids(load(shorter, plan, workers=0)) == ids(load(DATA, plan))
    longer = Transform(
        DATA, lambda p: {**p, "t": np.append(p["t"], [0] * (p["id"] == 20) + [0])[1:]}
    )
    with pytest.raises(ValueError, match=r"must not lengthen"):
        list(load(longer, plan, workers=0))


def test_bucketing_by_a_key_that_a_transform_replaces():
    texts = [{"id": point["id"], "text": "a" * len(point["t"])} for point in DATA]
    source = Transform(texts, lambda p: {"id": p["id"], "t": np.zeros(2 * len(p["text"]))})
    assert ids(load(source, Bucket("text", window=16), workers=0)) == ids(load(DATA, PLANS[0]))


@pytest.mark.parametrize(
    ("plan", "first", "digest", "groups"),
    [
        (PLANS[0], [2, 39, 13], "d6a1cfaaaa992b95", "0c6565f2925f0d32"),
        (PLANS[1], [39, 13, 48], "bbbb3cb3c17af696", ""),
        (PLANS[2], [39, 13, 48, 8, 8, 6, 27, 14], "62865f00cd812143", "d1e47b4078de97e2"),
        (Bucket("t", seed=1), [18, 44, 5], "bb37a61dc2f9cd44", "dede74a19a09b989"),
        (Pack("t", 12, seed=1), [31, 18, 45, 32], "c00c132e47152909", "49b7dac1b28e150a"),
    ],
)
def test_golden_orders(plan, first, digest, groups):
    loader = load(Epochs(DATA * 200, seed=3), plan, 3)
    batches = ids(loader, 200)
    state = loader.save()
    assert state["cursor"].pop("digest") == groups
    text = json.dumps([batches, state])
    assert (batches[0], hashlib.sha256(text.encode()).hexdigest()[:16]) == (first, digest)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: Bucket(["t"]), TypeError, "one key"),
        (lambda: Bucket("t", budget=0), ValueError, "budget must be at least 1"),
        (lambda: Pack("t", 8, window=0), ValueError, "window must be at least 1"),
        (lambda: load(DATA.__getitem__, PLANS[0]), TypeError, "needs stored lengths"),
        (lambda: Bucket("t", budget=float("nan")), TypeError, "budget must be an integer"),
        (lambda: Pack("t", 8, split=1), TypeError, "split must be True or False"),
        (lambda: Pack("t", 8, fill={"u": 1}), ValueError, r"fill names \['u'\]"),
        (lambda: load(DATA, Pack("t", 8, fill={"t": 0.5})), ValueError, "key 't': Cannot pad"),
        (lambda: Loader(DATA, 2, drop_last=1), TypeError, "drop_last must be True or False"),
        (lambda: next(Loader([{"n": None}], 1, plan=Bucket("n"))), RuntimeError, "has no length"),
        (lambda: next(Loader([{"n": -1}], 1, plan=Bucket("n"))), RuntimeError, "step 0.*holds -1"),
        (lambda: next(Loader([{"n": np.nan}], 1, plan=Bucket("n"))), RuntimeError, "holds nan"),
        (lambda: next(Loader([{"t": {"a": 1}}], 1, plan=PLANS[0])), RuntimeError, "holds a dict"),
        (lambda: load(DATA, Pack("id", 8)), ValueError, "array or a list of numbers"),
        (lambda: load(DATA, Pack("t", 8, fill=0.5)), ValueError, "Cannot pad int64"),
        (lambda: load([{"t": np.ones(1, "f2")}], Pack("t", 8, fill=-1e9)), ValueError, "float16"),
        (lambda: Loader(Select(DATA, "id"), 2, plan=PLANS[2]), ValueError, r"Pack names \['t'\]"),
        (lambda: load([{"t": [1], "positions": 0}], PLANS[2]), ValueError, "Pack adds the keys"),
        (
            lambda: next(load([{"t": [1], "u": [1, 2]}], Pack(["t", "u"], 4))),
            ValueError,
            r"step 0, key 'u' has shape \(2,\), but Pack needs \(1,\)",
        ),
    ],
)
def test_bad_arguments(make, error, message):
    with pytest.raises(error, match=message):
        make()


@pytest.mark.parametrize("plan", [Bucket("t", budget=8), Pack("t", 4)])
def test_a_window_counts_above_a_transform_as_below_it(plan):
    above, below = Window(Transform(DATA, dict), "t", 4), Transform(Window(DATA, "t", 4), dict)
    assert ids(load(above, plan, workers=0)) == ids(load(below, plan, workers=0))


@pytest.mark.parametrize("plan", PLANS)
def test_a_run_can_be_shortened_to_where_it_is(plan):
    longer, short = load(Epochs(DATA, epochs=2), plan), load(Epochs(DATA, epochs=1), plan)
    longer.consumed = 50
    short.load(longer.save())
    assert ids(short) == []


def test_the_state_does_not_depend_on_the_class_of_a_key():
    def states(key):
        source = Window(DATA, key, 4)
        return [load(source, plan).save() for plan in (Bucket(key), Pack(key, 4))]

    assert states(np.str_("t")) == states("t")


@pytest.mark.parametrize("plan", PLANS)
def test_a_window_that_has_changed_is_not_resumed(plan):
    loader = load(DATA, plan, 2)
    other = load([{"id": 0, "t": np.arange(12)}, *DATA[1:]], plan, 2)
    other.load(loader.save())  # Nothing of the window is done, so nothing can repeat.
    next(loader)
    with pytest.raises(ValueError, match=r"other groups.*consumed = 0.*consumed = 16"):
        other.load(loader.save())
    assert sorted(n for batch in ids(other) for n in batch) == list(range(50))


@pytest.mark.parametrize("kind", [None, "int", "i64", "u64", "int?", "float"])
@pytest.mark.parametrize("budget", [None, 30])
def test_a_number_is_its_own_length(tmp_path, write, kind, budget):
    rows = [{"id": p["id"], "n": (float if kind == "float" else int)(len(p["t"]))} for p in DATA]
    source = granular.open(write(tmp_path / "d", {"id": "int", "n": kind}, rows)) if kind else rows
    loader = Loader(source, 4, plan=Bucket("n", budget=budget, window=16))
    assert ids(loader) == ids(load(DATA, Bucket("t", budget=budget, window=16)))


def test_a_budget_of_seconds_counts_fractions():
    rows = [{"id": n, "seconds": 0.25 if n % 2 else 0.75} for n in range(26)]
    batches = list(Loader(rows, 64, plan=Bucket("seconds", budget=2.5)))
    assert sorted(len(batch["id"]) for batch in batches) == [1, 3, 3, 3, 3, 3, 10]
    assert max(len(batch["id"]) * batch["seconds"].max() for batch in batches) == 2.5


@pytest.mark.parametrize("key", ["audio", "audio/samples"])
def test_a_budget_counts_a_sounds_samples(key):
    sounds = [{"id": p["id"], "audio": {"samples": p["t"], "rate": 8000}} for p in DATA]
    options = {"ragged": ["audio/samples"], "plan": Bucket(key, budget=30, window=16), "workers": 0}
    assert ids(Loader(sounds, 4, **options)) == ids(load(DATA, PLANS[1]))

    def slower(point):
        return {**point, "audio": {"samples": point["audio"]["samples"].repeat(2), "rate": 8000}}

    with pytest.raises(ValueError, match="must not lengthen"):
        list(Loader(Transform(sounds, slower), 4, **options))


@pytest.mark.parametrize("split", [False, True])
def test_each_key_may_have_its_own_fill(split):
    rows = [{"t": [1, 2], "labels": [3, 4], "weights": [0.5, 1.0]}]
    plan = Pack(["t", "labels", "weights"], 3, split=split, fill={"t": 9, "labels": -100})
    batch = next(Loader(rows, 1, plan=plan))
    assert [batch[key].tolist() for key in rows[0]] == [[[1, 2, 9]], [[3, 4, -100]], [[0.5, 1, 0]]]
