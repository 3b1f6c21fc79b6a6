"""Packing that cuts documents. The oracle is the source, read one step at a time."""

import itertools
import json
import random
import warnings

import numpy as np
import pytest

import granular
from granular import Bucket, Loader, Pack
from granular.sources import Epochs, Mix, Select, Transform, Window

KEYS = ["t", "labels", "xy"]
FILL = {"t": -1, "labels": -100}


def documents(lengths, first=0):
    """A token is 1000 times its document's id, plus its place."""
    tokens = {n: 1000 * n + np.arange(size) for n, size in enumerate(lengths, first)}
    return [
        {"id": n, "t": t, "labels": (t + 1).tolist(), "xy": np.stack([t, -t], 1)}
        for n, t in tokens.items()
    ]


SPEC = {"id": "int", "t": "array", "labels": "int[]", "xy": "array"}


def noisy(point, seed):
    return {**point, "t": point["t"] + 10**6 * np.random.default_rng(seed).integers(1, 1000)}


def pieces(batch, length):
    """Check all keys of a batch against each other, and return each segment's id and tokens."""
    found, ids = [], iter(batch["id"].tolist())
    assert batch["t"].shape == (len(batch["segment_counts"]), length)
    for row, count in enumerate(batch["segment_counts"]):
        segments, tokens = batch["segment_ids"][row], batch["t"][row]
        parts = [tokens[segments == number] for number in range(1, count + 1)]
        stored, pad = np.concatenate(parts) % 10**6, length - sum(map(len, parts))
        assert tokens.tolist() == np.concatenate(parts).tolist() + [-1] * pad
        assert batch["labels"][row].tolist() == (stored + 1).tolist() + [-100] * pad
        assert batch["xy"][row].tolist() == [[t, -t] for t in stored] + [[0, 0]] * pad
        assert (
            batch["positions"][row].tolist()
            == [n for p in parts for n in range(len(p))] + [0] * pad
        )
        assert not segments[length - pad :].any()
        for part in parts:
            found.append((next(ids), part.tolist()))
            assert (np.diff(part) == 1).all() and (part % 10**6 // 1000 == found[-1][0]).all()
    assert next(ids, None) is None
    return found


def random_source(rng, folder, write):
    def data(first):
        lengths = [rng.choice([0, 1, 4, 8, rng.randrange(9), rng.randrange(90)]) for _ in range(24)]
        rows = documents(lengths[: rng.randint(1, 24)], first)
        if rng.random() < 0.3:
            return rows
        return granular.open(write(folder / str(first), SPEC, rows, shardlen=10))

    source = Epochs(data(0), seed=rng.randrange(9), epochs=rng.randint(1, 3))
    if rng.random() < 0.4:
        source = Mix([source, Epochs(data(100))], [2, 1])
    for wrap in rng.sample(
        [
            lambda s: Transform(s, noisy),
            lambda s: Window(s, KEYS, 30),
            lambda s: Select(s, [*SPEC]),
        ],
        rng.randrange(3),
    ):
        source = wrap(source)
    return source


@pytest.mark.parametrize("seed", range(45))
def test_each_token_comes_once_across_ranks_workers_and_resumes(seed, tmp_path, write):
    rng = random.Random(seed)
    source, length = random_source(rng, tmp_path, write), rng.choice([4, 8, 19, 40, 200])
    plan = Pack(KEYS, length, split=True, fill=FILL, window=rng.choice([1, 3, 7, 8192]))
    rows, found, state, done = [], [], None, False
    while not done:
        ranks, batch = rng.randint(1, 3), rng.choice([1, 2, 5])
        executors = [rng.choice(["inline", "thread"]) for _ in range(ranks)]
        if state is None and seed % 15 == 0:
            executors[0] = "process"
        loaders = [
            Loader(source, batch, 2, 2, plan=plan, shard_id=rank, num_shards=ranks, executor=each)
            for rank, each in enumerate(executors)
        ]
        for loader in loaders if state else ():
            loader.load(json.loads(state))
        turns = rng.randint(1, 3 + 100 // length)
        for turn in zip(*(itertools.islice(loader, turns) for loader in loaders), strict=True):
            for each in turn:
                found += pieces(each, length)
                rows += each["t"].tolist()
        (state,) = {json.dumps(loader.save()) for loader in loaders}
        (done,) = {loader.at_end for loader in loaders}
        for loader in loaders:
            loader.close()

    points = list(source)
    assert sorted(t for _, part in found for t in part) == sorted(t for p in points for t in p["t"])
    empty = sorted(point["id"] for point in points if not len(point["t"]))
    assert sorted(number for number, part in found if not part) == empty
    assert all(-1 not in row for row in rows[:-1])
    alone = Loader(source, 1, plan=plan, workers=0)
    assert rows == [batch["t"][0].tolist() for batch in alone]
    assert len(alone) == len(rows)


@pytest.mark.parametrize("seed", range(10))
def test_spreading_the_last_batches_keeps_each_token(seed, tmp_path, write):
    rng = random.Random(seed)
    source, found = random_source(rng, tmp_path, write), []
    for rank in range(4):
        plan = Pack(KEYS, 19, split=True, fill=FILL, window=5)
        loader = Loader(source, 2, plan=plan, shard_id=rank, num_shards=4, workers=0)
        loader.spread_last_batches()
        found += [t for batch in loader for _, part in pieces(batch, 19) for t in part]
    assert sorted(found) == sorted(t for point in source for t in point["t"])


def test_an_endless_source_gives_only_full_rows():
    loader = Loader(Epochs(documents([3, 2])), 2, plan=Pack("t", 64, split=True), ragged=KEYS)
    assert all(batch["segment_ids"].all() for batch in itertools.islice(loader, 5))


def test_an_endless_source_without_tokens_does_not_hang():
    source = Epochs([{"t": np.zeros(0, int)}] * 5000)
    assert not next(Loader(source, 1, plan=Pack("t", 8, split=True)))["segment_ids"].any()


@pytest.mark.parametrize("length", [127, 128, 32767, 32768, 70_000])
def test_positions_reach_the_end_of_a_long_row(length):
    batch = next(Loader([{"t": np.ones(length + 2)}], 2, plan=Pack("t", length, split=True)))
    assert batch["positions"].dtype == batch["segment_ids"].dtype == np.int64
    assert batch["positions"].tolist() == [list(range(length)), [0, 1] + [0] * (length - 2)]


@pytest.mark.parametrize("turns", range(1, 7))
def test_a_run_can_be_extended_at_any_row(turns):
    data, plan = documents([7, 9, 5]), Pack(KEYS, 4, split=True, fill=FILL)
    short, longer = (Loader(Epochs(data, epochs=n), 1, plan=plan) for n in (1, 2))
    batches = list(itertools.islice(short, turns))
    longer.load(short.save())
    tokens = [t for batch in [*batches, *longer] for _, part in pieces(batch, 4) for t in part]
    assert sorted(tokens) == sorted(t for point in data * 2 for t in point["t"])


def test_a_batch_transform_gets_whole_batches():
    data, plan = documents([7, 9, 5]), Pack(KEYS, 4, split=True, fill=FILL)
    loader = Loader(
        data, 2, plan=plan, workers=0, batch_transform=lambda b: {"p": b["positions"] + 1}
    )
    expected = [(batch["positions"] + 1).tolist() for batch in Loader(data, 2, plan=plan)]
    assert [batch["p"].tolist() for batch in loader] == expected


@pytest.mark.parametrize("transform", [None, dict])
def test_the_segments_can_be_left_out(transform):
    data = Select(documents([7, 9, 5]), "t")
    plan = Pack("t", 4, split=True, segments=False)
    loader = Loader(data, 2, plan=plan, workers=0, batch_transform=transform)
    expected = [{"t": b["t"].tolist()} for b in Loader(data, 2, plan=Pack("t", 4, split=True))]
    assert [{key: rows.tolist() for key, rows in batch.items()} for batch in loader] == expected
    assert loader.spec == {"t": (np.int64, (4,))}


def test_a_transform_may_shorten_a_document():
    source = Transform(documents([30, 3]), lambda point: {"t": point["t"][:10] + 1})
    loader = Loader(source, 2, plan=Pack("t", 8, split=True), workers=0)
    tokens = np.concatenate([batch["t"][batch["segment_ids"] > 0] for batch in loader])
    assert sorted(tokens) == [*range(1, 11), 1001, 1002, 1003]


def test_a_transform_that_lengthens_is_refused():
    source = Transform(documents([8, 8]), lambda point: {"t": np.append(point["t"], 0)})
    with pytest.raises(ValueError, match=r"key 't' has length 9.*must not lengthen"):
        list(Loader(source, 2, plan=Pack("t", 8, split=True), workers=0))


@pytest.mark.parametrize("stored", [False, True])
def test_keys_of_unlike_length_are_refused(stored, tmp_path, write):
    rows = [{"t": np.arange(8), "u": np.arange(8 + n)} for n in range(2)]
    data = (
        granular.open(write(tmp_path / "d", {"t": "array", "u": "array"}, rows)) if stored else rows
    )
    with pytest.raises(
        ValueError, match=r"step 1, key 'u' has shape \(9,\), but Pack needs \(8,\)"
    ):
        list(Loader(data, 2, plan=Pack(["t", "u"], 4, split=True)))


def test_a_state_is_refused_if_the_plan_or_a_carried_length_has_changed():
    def loader(lengths, split=True):
        return Loader(documents(lengths), 1, plan=Pack(KEYS, 8, split=split, window=2))

    first = loader([5, 5, 5, 5])
    next(first)
    state = first.save()
    assert (state["step"], state["cursor"]["done"], state["cursor"]["carry"]) == (2, 0, [1, 3])
    with pytest.raises(ValueError, match="different order"):
        loader([5, 5, 5, 5], split=False).load(state)
    with pytest.raises(ValueError, match="lengths have changed"):
        loader([5, 6, 5, 5]).load(state)


def test_damage_in_a_long_sequence_costs_only_the_pieces_that_it_touches(tmp_path, write):
    path = write(tmp_path / "d", {"t": "i64[]"}, [{"t": list(range(1, 20_001))}])
    with (path / "t.bag").open("r+b") as file:
        file.seek(80_000)
        file.write(b"\xff" * 8)
    with granular.open(path) as reader:
        # Step 0 is read whole, to learn the spec.
        source = granular.sources.Concat([[{"t": [0]}], reader])
        loader = Loader(source, 4, plan=Pack("t", 500, split=True), skip_damaged=True)
        tokens = np.concatenate([batch["t"][batch["t"] > 0] for batch in loader])
    assert len(set(tokens)) == len(tokens) == 20_000 - 500 * loader.stats()["skipped"]
    assert 1 <= loader.stats()["skipped"] <= 3


def test_golden_rows():
    source = Epochs([{"t": 100 * n + np.arange(n % 7)} for n in range(20)], seed=3)
    loader = Loader(source, 3, plan=Pack("t", 4, split=True, window=6, seed=1))
    rows = [next(loader)["t"].tolist() for _ in range(3)][-1]
    assert rows == [[601, 602, 603, 604], [605, 100, 1100, 1101], [1102, 1103, 1500, 1300]]
    assert loader.save() == {
        "step": 12,
        "seed": 3,
        "fingerprint": "0053da17fb6a5703",
        "cursor": {"stop": 18, "done": 1, "digest": "76130bff1e1ed805", "carry": [1, 2]},
    }


@pytest.mark.parametrize("plan", [Pack("t", 4, split=True, window=3), Bucket("t", window=3)])
def test_a_distributed_checkpoint_restores_the_carry(plan, tmp_path):
    checkpoint = pytest.importorskip("torch.distributed.checkpoint")
    rows = [{"t": 10 * n + np.arange(3 + n % 4)} for n in range(7)]
    first, second = (
        Loader(Epochs(rows), 2, workers=0, ragged=["t"], plan=plan, drop_last=True)
        for _ in range(2)
    )
    while not first.save()["cursor"]["carry"][0]:
        next(first)
    with warnings.catch_warnings(action="ignore"):  # That there is no process group.
        checkpoint.save({"loader": first}, checkpoint_id=tmp_path)
        checkpoint.load({"loader": second}, checkpoint_id=tmp_path)
    assert second.save() == first.save()
