"""`drop_last`, and the few shapes that `jax.jit` needs."""

import itertools
import json
import random
import subprocess
import sys

import numpy as np
import pytest

from granular import Bucket, Loader, Pack
from granular.sources import Epochs

DATA = [{"id": n, "t": np.full(1 + (7 * n + 3) % 29, n)} for n in range(53)]


def load(source, batch, plan=None, **options):
    return Loader(source, batch, ragged=["t"], plan=plan, drop_last=True, **options)


def ids(loader, count=None):
    return [batch["id"].tolist() for batch in itertools.islice(loader, count)]


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("count", [0, 3, 48, 53])
@pytest.mark.parametrize("ranks", [1, 3])
def test_a_pass_ends_with_its_last_full_step(count, ranks, executor):
    data = Epochs(DATA[:count], shuffle=False, epochs=1)
    for rank in range(ranks):
        loader = load(data, 4, shard_id=rank, num_shards=ranks, executor=executor)
        loader.spread_last_batches()
        expected = np.arange(count - count % (4 * ranks)).reshape(-1, ranks, 4)[:, rank].tolist()
        assert ids(loader) == ids(loader) == expected
        assert len(loader) == len(expected) and loader.at_end


@pytest.mark.parametrize("plan", [None, Bucket("t"), Bucket("t", window=16)])
def test_each_pass_drops_other_examples(plan):
    loader = load(Epochs(DATA, epochs=1), 8, plan)
    passes = [{n for batch in ids(loader) for n in batch} for _ in range(6)]
    assert {len(seen) for seen in passes} == {48}
    assert set.union(*passes) == set(range(53))


@pytest.mark.parametrize("count", [3, 53])
def test_an_endless_bucket_has_full_batches_and_drops_nothing(count):
    batches = ids(load(Epochs(DATA[:count]), 8, Bucket("t")), count)
    assert {len(batch) for batch in batches} == {8}
    assert np.bincount(np.ravel(batches)).tolist() == [8] * count


@pytest.mark.parametrize("seed", range(40))
def test_resumed_ranks_give_the_start_of_one_ranks_stream(seed):
    rng = random.Random(seed)
    source = Epochs(DATA[: rng.randint(1, 53)], epochs=rng.randint(1, 3))
    window, batch = rng.choice([1, 10, 8192]), rng.choice([1, 4, 7])
    plan = [
        None,
        Bucket("t", window=window),
        Bucket("t", budget=60, window=window),
        Pack("t", 32, window=window),
        Pack("t", 16, split=True, window=window),
    ][seed % 5]
    stream = list(load(source, batch, plan))
    if seed % 5 != 2:
        assert all(len(each["t"]) == batch for each in stream)
    seen, state, done = [], None, False
    while not done:
        ranks = rng.randint(1, 3)
        loaders = [
            load(source, batch, plan, shard_id=rank, num_shards=ranks, executor=executor)
            for rank, executor in enumerate(["thread", "inline", "inline"][:ranks])
        ]
        for loader in loaders if state else ():
            loader.load(json.loads(state))
        turns = rng.randint(1, 6)
        for turn in zip(*(ids(loader, turns) for loader in loaders), strict=True):
            seen += turn
        (state,) = {json.dumps(loader.save()) for loader in loaders}
        (done,) = {loader.at_end for loader in loaders}
        assert {len(loader) for loader in loaders} == {len(stream) // ranks}
    assert seen == ids(stream, len(seen))
    assert len(stream) - len(seen) < ranks


def test_a_bucket_with_drop_last_is_another_order():
    state = Loader(DATA, 4, ragged=["t"], plan=Bucket("t")).save()
    with pytest.raises(ValueError, match="different order"):
        load(DATA, 4, Bucket("t")).load(state)


@pytest.mark.parametrize(
    ("plan", "pad", "shapes"),
    [
        (None, {"length": 32}, [(8, 32)]),
        (Bucket("t", window=32), {"multiple": 16}, [(8, 16), (8, 32)]),
        (Pack("t", 16, split=True, window=20), None, [(8, 16)]),
    ],
)
def test_jax_traces_few_shapes(plan, pad, shapes):
    jax = pytest.importorskip("jax")
    traced = []

    @jax.jit
    def total(tokens):
        traced.append(tokens.shape)
        return tokens.sum()

    for batch in load(Epochs(DATA, epochs=3), 8, plan):
        tokens = batch["t"].padded(**pad) if pad else batch["t"]
        assert total(tokens) == tokens.sum()
    assert sorted(traced) == shapes


def test_jax_computes_beside_worker_processes():
    pytest.importorskip("jax")
    script = """
import sys
import jax
import numpy as np
import granular

total = jax.jit(lambda batch: batch["t"].sum())
total({"t": np.ones(1)})  # Starts JAX's threads, after which a fork could hang, and warns.

def pad(batch):
    return {"t": batch["t"].padded(length=50), "jax": "jax" in sys.modules}

data = [{"t": np.ones(n, int)} for n in range(50)]
with granular.Loader(data, 8, 2, 2, ragged=["t"], batch_transform=pad, drop_last=True) as loader:
    batches = [(int(total(batch)), batch["jax"]) for batch in loader]
print(loader.executor, sum(n for n, _ in batches), any(imported for _, imported in batches))
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.split() == ["process", str(sum(range(48))), "False"], done.stderr
    assert "fork" not in done.stderr
