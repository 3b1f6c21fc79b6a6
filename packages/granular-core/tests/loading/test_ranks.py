"""Shares, epochs and the last batches. Real process groups are in the root's tests/trainers."""

import json

import numpy as np
import pytest

from granular import Bucket, Loader, Pack
from granular.sources import Epochs

PLANS = {
    "none": None,
    "bucket": Bucket("x", window=6),
    "budget": Bucket("x", budget=9, window=7),
    "pack": Pack("x", 5, window=7),
}


def source(count, epochs=1):
    return Epochs([{"id": i, "x": np.ones(1 + i % 3)} for i in range(count)], epochs=epochs)


def make(count=10, plan=None, **options):
    ragged = () if isinstance(plan, Pack) else ["x"]
    return Loader(source(count), 3, ragged=ragged, plan=plan, **options)


def ids(loader):
    return [batch["id"].tolist() for batch in loader]


def spread(count, plan, rank, ranks, **options):
    loader = make(count, plan, shard_id=rank, num_shards=ranks, **options)
    assert loader.spread_last_batches()
    return loader


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
@pytest.mark.parametrize("ranks", [2, 3])
def test_spreading_leaves_no_rank_without_examples_and_resumes_anywhere(plan, ranks):
    for count in range(ranks, 24):
        seen, states = [], []
        for rank in range(ranks):
            loader = spread(count, plan, rank, ranks)
            steps = [(batch["id"].tolist(), loader.save()) for batch in loader]
            assert len(steps) == len(make(count, plan, shard_id=rank, num_shards=ranks))
            seen.append([batch for batch, _ in steps])
            states.append([state for _, state in steps])
        assert sorted(i for own in seen for batch in own for i in batch) == list(range(count))
        last = [len(batch) for own in seen for batch in own[-2:]]
        assert all(last) or max(last) == 1
        assert states == [states[0]] * ranks
        for rank in range(ranks):
            for done, state in enumerate(states[0], 1):
                resumed = spread(count, plan, rank, ranks)
                resumed.load(json.loads(json.dumps(state)))
                assert resumed.save() == state
                assert ids(resumed) == seen[rank][done:]


def test_spreading_changes_only_an_end_with_an_empty_batch():
    for count, sizes in {10: [[3, 3], [3, 1]], 9: [[3, 2], [3, 1]], 7: [[3, 1], [2, 1]]}.items():
        for executor in ("inline", "thread"):
            ranks = [spread(count, None, rank, 2, executor=executor) for rank in (0, 1)]
            assert [[len(batch) for batch in ids(loader)] for loader in ranks] == sizes
    assert not make().spread_last_batches()


def test_a_state_within_a_spread_end_needs_the_same_ranks():
    loader = spread(7, None, 0, 2)
    next(loader)
    state, alone = loader.save(), make(7)
    with pytest.raises(ValueError, match="spread over 2 ranks"):
        alone.load(state)
    del state["spread"]
    alone.load(state)
    assert ids(alone) == ids(make(7))


@pytest.mark.parametrize("plan", PLANS.values(), ids=PLANS)
def test_set_epoch_starts_a_pass_but_keeps_a_loaded_place(plan):
    loader = make(20, plan)
    passes = [ids(loader) for _ in range(3)]
    for epoch in (2, 2, 0, 1):
        loader.set_epoch(epoch)
        assert not loader.at_end and ids(loader) == passes[epoch] and loader.at_end
    loader.set_epoch(1)
    next(loader)
    state = loader.save()
    loader.set_epoch(1)
    assert ids(loader) == passes[1]
    for epoch, expected in {1: passes[1][1:], 2: passes[2]}.items():
        loader.load(state)
        loader.set_epoch(epoch)
        assert ids(loader) == expected


def test_an_endless_loader_has_no_epochs():
    loader = Loader(source(10, None), 3, ragged=["x"])
    next(loader)
    loader.set_epoch(5)
    assert loader.consumed == 3 and not loader.at_end


def test_before_there_is_a_group_the_launcher_gives_the_share(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    early = make(shard_id="auto")
    assert ids(make(shard_id="auto")) == ids(make())
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert ids(early) == ids(make(shard_id=1, num_shards=2))
    assert len(make()) == 4


def test_bad_shares():
    with pytest.raises(ValueError, match="Leave out num_shards=2"):
        make(shard_id="auto", num_shards=2)
    with pytest.raises(TypeError, match='integer or "auto"'):
        make(shard_id="rank")
