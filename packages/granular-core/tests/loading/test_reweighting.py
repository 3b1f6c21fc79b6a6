import collections
import copy
import itertools
import json
import random

import numpy as np
import pytest

import granular
from granular import Bucket, Loader, Pack, sources

SPEC = {"part": "int", "id": "int", "tokens": "array"}


def rows(part, count=40, longest=7):
    return [
        {
            "part": part,
            "id": i,
            "tokens": np.full(1 + (i * 5 + part) % longest, 1000 * part + i + 1),
        }
        for i in range(count)
    ]


PARTS = [rows(part, 30 + part) for part in range(4)]


def stream(part, **options):
    return sources.Epochs(PARTS[part], seed=part, **options)


def pairs(batch):
    return list(zip(batch["part"].tolist(), batch["id"].tolist(), strict=True)) if batch else []


def run(source, state=None, turns=1, batch=4, ranks=1, reweighted=False, **options):
    """Return what so many turns of all ranks deliver, and the state after them."""
    options = {"ragged": ["tokens"], "workers": 0, "num_shards": ranks} | options
    loaders = [Loader(source, batch, shard_id=rank, **options) for rank in range(ranks)]
    for loader in loaders if state else ():
        loader.load(state, reweighted=reweighted)
    seen = [pair for _ in range(turns) for each in loaders for pair in pairs(next(each, None))]
    states = [json.loads(json.dumps(loader.save())) for loader in loaders]
    assert all(other == states[0] for other in states)
    return seen, states[0]


def assert_each_source_went_on(seen, ordered=True):
    """Each source must have given the start of its own stream, no more and no less."""
    for part in {part for part, _ in seen}:
        ids = [id for own, id in seen if own == part]
        expected = [row["id"] for row in map(stream(part), range(len(ids)))]
        assert ids == expected if ordered else sorted(ids) == sorted(expected)


def random_mix(rng, parts, **options):
    """Mix the parts with random weights, in a random order and nesting."""
    inner = [stream(part, **options) for part in rng.sample(parts, len(parts))]
    if len(inner) > 2 and rng.random() < 0.6:
        nested = sources.Mix(inner[:2], [rng.random(), 0.3], seed=rng.randrange(3))
        nested = rng.choice([nested, sources.Interleave(inner[:2])])
        inner = [sources.Select(nested, list(SPEC)), *inner[2:]]
    weights = [rng.choice([0, 1, 2.5, 7]) for _ in inner[1:]]
    mixed = sources.Mix(inner, [1, *weights], seed=rng.randrange(3))
    return rng.choice([mixed, sources.Transform(mixed, dict)])


@pytest.mark.parametrize("seed", range(12))
def test_each_source_goes_on_through_reweightings_and_resumes(seed):
    rng, seen, state = random.Random(seed), [], None
    for parts in [0, 1], [0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3]:
        source = random_mix(rng, parts)
        for reweighted in True, False, True:
            shape = {"batch": rng.choice([1, 5, 90]), "ranks": rng.randint(1, 3)}
            more, state = run(source, state, rng.randint(0, 3), reweighted=reweighted, **shape)
            seen += more
    assert state["step"] == len(seen)
    assert_each_source_went_on(seen)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(
    "plan",
    [
        Bucket("tokens", window=24),
        Bucket("tokens", budget=12, window=24),
        Pack("tokens", 9, window=24),
    ],
    ids=["bucket", "budget", "pack"],
)
def test_a_plan_finishes_its_window_and_loses_nothing(plan, seed):
    rng, seen, state = random.Random(seed), [], None
    options = {"plan": plan, "batch": 1 if isinstance(plan, Pack) else 4}
    for parts in [0, 1], [0, 1], [0, 1, 2], [0, 1, 2, 3], [0, 1, 2, 3]:
        source = random_mix(rng, parts)
        for reweighted in True, False:
            turns, ranks = rng.randint(0, 3), rng.randint(1, 3)
            more, state = run(source, state, turns, ranks=ranks, reweighted=reweighted, **options)
            seen += more
    while state["cursor"]["done"]:
        more, state = run(source, state, **options)
        seen += more
    assert state["step"] == len(seen)
    assert_each_source_went_on(seen, ordered=False)


@pytest.mark.parametrize("seed", range(8))
def test_each_token_comes_once_when_documents_are_cut(seed):
    rng, tokens, state = random.Random(seed), [], None
    plan = Pack("tokens", 9, window=rng.choice([5, 16, 100]), split=True)
    parts = [sources.Select(stream(part, epochs=1), "tokens") for part in range(3)]
    # The last three run to their ends, so that every source is used up.
    random_weights = [[rng.random() + 0.1 for _ in range(count)] for count in (2, 2, 3)]
    for weights in [*random_weights, [1, 0, 0], [0, 1, 0], [0, 0, 1]]:
        source, ranks = sources.Mix(parts[: len(weights)], weights), rng.randint(1, 3)
        loaders = [Loader(source, 2, plan=plan, shard_id=r, num_shards=ranks) for r in range(ranks)]
        for loader in loaders:
            loader.load(state or {"step": 0}, reweighted=True)
        for _ in range(rng.randint(0, 2) if all(weights) else 100):
            batches = filter(None, [next(loader, None) for loader in loaders])
            tokens += [token for batch in batches for token in batch["tokens"].flat if token]
        state = loaders[0].save()
    assert sorted(tokens) == [t for part in PARTS[:3] for row in part for t in row["tokens"]]


def test_the_new_weights_apply_and_a_plain_resume_changes_nothing():
    def mix(*weights):
        return sources.Mix([stream(part) for part in range(len(weights))], weights)

    _, state = run(mix(9, 1), batch=1000)
    seen, _ = run(mix(0, 1, 3), state, 2, 1000, reweighted=True)
    assert collections.Counter(part for part, _ in seen) == {1: 500, 2: 1500}
    first, middle = run(mix(0, 1, 3), state, 1, 700, reweighted=True)
    assert first + run(mix(0, 1, 3), middle, 1, 650, 2)[0] == seen
    assert run(mix(9, 1), state, reweighted=True) == run(mix(9, 1), state)

    loader = Loader(mix(0, 1, 3), 4, ragged=["tokens"])
    _, unweighted = run(mix(0, 1, 3))
    loader.load(middle)
    assert pairs(next(copy.copy(loader))) == seen[700:704]
    loader.load(unweighted)
    assert pairs(next(loader)) == run(mix(0, 1, 3), unweighted)[0]


@pytest.mark.parametrize("plan", [None, Pack("tokens", 9, window=16)], ids=["plain", "pack"])
def test_passes_go_on_too(plan):
    def loader(*weights):
        mixed = sources.Mix([stream(0, epochs=1), stream(1)], weights)
        return Loader(mixed, 4, ragged=["tokens"], plan=plan)

    old, new, last = loader(1, 2), loader(3, 1), loader(3, 1)
    batches = [*old, *old, *itertools.islice(old, 2)]
    len(new)  # What it has counted must not outlive the order.
    new.load(old.save(), reweighted=True)
    rest = list(new)
    assert len(new) == 2 + len(rest)
    batches += [*rest, *new, *itertools.islice(new, 1)]
    last.load(new.save())
    seen = [pair for batch in [*batches, *last, *last] for pair in pairs(batch)]
    assert sum(part == 0 for part, _ in seen) == 6 * len(PARTS[0])
    assert_each_source_went_on(seen, ordered=not plan)


def test_a_source_that_has_run_out_can_be_set_to_zero():
    parts = [stream(0, epochs=1), stream(1, epochs=1)]
    seen, state = run(sources.Mix(parts, [5, 1]), batch=100)
    assert len(seen) < 61
    more, _ = run(sources.Mix(parts, [0, 1]), state, batch=100, reweighted=True)
    assert sorted(seen + more) == [(row["part"], row["id"]) for row in PARTS[0] + PARTS[1]]


@pytest.mark.parametrize("plan", [None, Bucket("tokens", window=8)], ids=["plain", "bucket"])
def test_a_second_source_can_join_a_run_that_had_one(plan):
    seen, state = run(stream(1), turns=3, plan=plan)
    more, _ = run(sources.Mix([stream(0), stream(1)], [1, 1]), state, 9, reweighted=True, plan=plan)
    assert_each_source_went_on(seen + more, ordered=not plan)


def test_datasets_are_matched_by_their_ids_and_workers_follow(tmp_path, write):
    readers = [granular.open(write(tmp_path / str(part), SPEC, rows(part))) for part in (0, 1, 2)]

    def mix(order, weights):
        mixed = sources.Mix([sources.Epochs(readers[part]) for part in order], weights)
        return sources.Transform(mixed, lambda row, seed: row | {"step": seed[1]})

    seen, state = run(mix([0, 1], [4, 1]), batch=30)
    with Loader(mix([2, 1, 0], [1, 1, 1]), 15, ragged=["tokens"], workers=1) as loader:
        next(loader)
        loader.load(state, reweighted=True)
        batch = next(loader)
    assert loader.executor == "process" and batch["step"].tolist() == list(range(30, 45))
    assert len({*seen, *pairs(batch)}) == 45
    with pytest.raises(ValueError, match="lacks source 1 of the saved mix"):
        run(mix([0, 2], [1, 1]), state, reweighted=True)


def test_what_cannot_go_on_is_refused():
    def mix(*weights, **options):
        return sources.Mix([stream(part, **options) for part in range(len(weights))], weights)

    _, state = run(mix(1, 2), batch=200)
    _, later = run(mix(2, 1), state, reweighted=True)
    for saved, source in (state, mix(2, 1)), (later, mix(1, 2)), (later, mix(2, 1, 1)):
        with pytest.raises(ValueError, match=r"loader.load\(state, reweighted=True\)"):
            run(source, saved)
    early = {key: value for key, value in state.items() if key != "mix"}
    reseeded = sources.Mix([stream(0), sources.Epochs(PARTS[1], seed=9)], [1, 1])
    for saved, source, message in [
        (state, mix(1), "give it the weight 0"),
        (state, reseeded, "lacks source 1"),
        (state, mix(1, 1, epochs=1), "ends after 30 steps"),
        (early, mix(2, 1), "with the old weights, and save it again"),
        (state | {"mix": "{}"}, mix(2, 1), "as it was"),
        (state | {"spread": [4, 2]}, mix(2, 1), "one more batch"),
    ]:
        with pytest.raises(ValueError, match=message):
            run(source, saved, reweighted=True)
    assert run(mix(1, 2), early, turns=0)[1] == state


def token_shares(source, batches=40):
    loader = Loader(source, 16, plan=Pack("tokens", 256, window=1000))
    tokens = np.concatenate([next(loader)["tokens"].ravel() for _ in range(batches)])
    return np.bincount(tokens[tokens > 0] // 1000) / (tokens > 0).sum()


def test_weights_by_length_are_shares_of_tokens(tmp_path, write):
    short = sources.Epochs(rows(0, 90, 3))
    long = sources.Epochs(granular.open(write(tmp_path / "d", SPEC, rows(1, 70, 61))))
    cropped = sources.Window(sources.Sample(rows(2, 50, 201)), "tokens", 16)
    mixed = sources.Mix([short, long, cropped], [5, 3, 2], by_length="tokens")
    assert token_shares(mixed) == pytest.approx([0.5, 0.3, 0.2], abs=0.01)
    nested = sources.Mix([sources.Mix([short, long], [9, 1]), cropped], [1, 3], by_length="tokens")
    assert token_shares(nested)[2] == pytest.approx(0.75, abs=0.01)


def test_the_mean_length_is_exact_for_an_epoch_and_sampled_from_all_of_a_long_one():
    def steps(first):
        mixed = sources.Mix([first, sources.Epochs([{"t": "a"}])], [1, 1], by_length="t")
        return mixed._turns.weights

    assert steps(sources.Epochs([{"t": "a"}] * 999 + [{"t": "a" * 1001}])) == [1, 2]
    assert steps(sources.Epochs([{"t": 0.25}, {"t": 0.75}])) == [2, 1]
    halves = [sources.Truncate([{"t": "a" * n}], 1) for n in (1, 7)]
    huge = sources.Concat([sources.Epochs(half, epochs=10**12) for half in halves])
    first, second = steps(huge)
    assert second / first == pytest.approx(4, rel=0.01)


def test_lengths_that_cannot_weigh_are_refused():
    sound = sources.Epochs([{"t": "a"}])
    for other, error, message in [
        (lambda step: {"t": "a"}, TypeError, "needs stored lengths"),
        (sources.Epochs([{"t": ""}]), ValueError, "Source 1 of this Mix has no 't'"),
        (sources.Epochs([{"t": np.nan}]), ValueError, "'t' is nan"),
        (sources.Epochs([{"u": "a"}]), KeyError, "in its source 1"),
    ]:
        with pytest.raises(error, match=message):
            sources.Mix([sound, other], [1, 1], by_length="t")
        assert sources.Mix([sound, other], [1, 0], by_length="t")(5) == {"t": "a"}
