"""Leaving out damaged datapoints."""

import numpy as np
import pytest

import granular
from granular.loader import Bucket, Loader, Pack
from granular.sources import Transform

EXECUTORS = ["inline", "thread", "process"]
POINTS = [{"x": x} for x in range(10)]


@pytest.fixture
def damaged(tmp_path, write):
    """A reader, and the ids that single reads can still get."""
    points = [{"id": n, "x": np.full(2000 + 50 * (n % 7), n)} for n in range(40)]
    path = write(tmp_path / "data", {"id": "int", "x": "array"}, points)
    with open(path / "x.bag", "r+b") as file:
        for offset in 10, 200_000, 215_000, 500_000:
            file.seek(offset)
            file.write(b"\xfe\xfe")
    with granular.open(path) as reader:
        sound = []
        for index in range(40):
            try:
                sound.append(reader[index]["id"])
            except granular.CorruptBagError:
                continue
        assert 0 not in sound
        assert 30 < len(sound) < 38
        yield reader, sound


@pytest.mark.parametrize("executor", EXECUTORS)
def test_damaged_records_are_skipped_and_counted(damaged, executor, caplog):
    reader, sound = damaged
    skipped = 0
    for rank in 0, 1:
        options = {"shard_id": rank, "num_shards": 2, "executor": executor, "workers": 1}
        loader = Loader(reader, 3, ragged=["x"], skip_damaged=True, **options)
        for start, batch in zip(range(3 * rank, 42, 6), loader, strict=True):
            due = range(start, min(start + 3, 40))
            assert batch["id"].tolist() == [row[0] for row in batch["x"]]
            assert batch["id"].tolist() == [n for n in due if n in sound]
            skipped += sum(n not in sound for n in due)
            assert len(caplog.records) == skipped
        assert loader.stats()["skipped"] == sum(
            n not in sound for n in range(40) if n // 3 % 2 == rank
        )
    assert "step 0" in caplog.text
    assert "x.bag" in caplog.text


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("plan", [None, Bucket("x", window=2)])
def test_looking_for_sound_examples_changes_no_batch_or_state(damaged, plan, executor):
    reader, sound = damaged
    lost = sorted(set(range(40)) - set(sound))
    source = granular.sources.Subset(reader, [sound[0], *lost, sound[1], *lost])
    options = {"ragged": ["x"], "plan": plan, "executor": executor, "skip_damaged": True}
    plain, looking = (Loader(source, 1, **options) for _ in range(2))
    steps = [(batch["id"].tolist(), plain.save()) for batch in plain]
    for number, (ids, state) in enumerate(steps, 1):
        assert next(looking)["id"].tolist() == ids
        assert looking.has_examples_left() == any(later for later, _ in steps[number:])
        assert looking.save() == state
    assert looking.stats()["skipped"] == 2 * len(lost)


@pytest.mark.parametrize("plan", [Bucket("x", budget=9000), Pack("x", 7000)])
def test_damaged_records_are_skipped_under_a_plan(damaged, plan):
    reader, sound = damaged
    loader = Loader(reader, 4, ragged=["x"], plan=plan, skip_damaged=True)
    batches = list(loader)
    assert sorted(n for batch in batches for n in batch["id"].tolist()) == sound
    assert loader.stats()["skipped"] == 40 - len(sound)
    for batch in batches:
        if isinstance(plan, Pack):
            firsts = (batch["positions"] == 0) & (batch["segment_ids"] > 0)
            assert batch["x"][firsts].tolist() == batch["id"].tolist()
            assert firsts.sum(1).tolist() == batch["segment_counts"].tolist()


def test_a_rank_refuses_to_plan_around_damage_that_others_may_not_have(damaged):
    options = {"ragged": ["x"], "plan": Bucket("x"), "skip_damaged": True}
    with pytest.raises(RuntimeError, match=r"length of step 0.*x\.bag.*consumed = 40"):
        next(Loader(damaged[0], 4, shard_id=1, num_shards=2, **options))


def test_only_damage_is_skipped_and_only_on_request(damaged):
    with pytest.raises(RuntimeError, match="step 0: CorruptBagError"):
        Loader(damaged[0], 3, ragged=["x"])
    source = Transform(POINTS, lambda point: {"x": int("x" if point["x"] == 1 else 0)})
    with pytest.raises(RuntimeError, match="step 1: ValueError"):
        next(Loader(source, 3, workers=0, skip_damaged=True))
    with pytest.raises(RuntimeError, match="CorruptBagError"):
        Loader(lambda step: damaged[0][0], 3, skip_damaged=True)
