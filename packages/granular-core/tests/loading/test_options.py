"""The loader's length, its statistics, batch transforms and the skipping of damage."""

import dataclasses
import itertools
import os
import random
import sys
import time

import numpy as np
import pytest

import granular
from granular.loader import Bucket, Loader, Pack
from granular.sources import Epochs, Transform, Window

EXECUTORS = ["inline", "thread", "process"]
POINTS = [{"x": x} for x in range(10)]


@pytest.mark.parametrize(("count", "batch", "shards"), [(0, 2, 1), (10, 5, 1), (10, 3, 3)])
def test_len_counts_the_batches_of_a_pass(count, batch, shards):
    loader = Loader(POINTS[:count], batch, shard_id=shards - 1, num_shards=shards)
    assert loader
    assert len(loader) == len(list(loader)) == len(loader) == -(-count // (batch * shards))


def test_an_endless_loader_has_no_length_but_is_true():
    loader = Loader(Epochs(POINTS), 2)
    assert loader
    with pytest.raises(TypeError, match="epochs="):
        len(loader)


def test_use_as_a_torch_dataset_is_refused_with_advice():
    # A DataLoader takes the length of its dataset, and then indexes it.
    for use in lambda: len(Loader(Epochs(POINTS), 2)), lambda: Loader(POINTS, 2)[0]:
        with pytest.raises(TypeError, match="in place of torch's DataLoader"):
            use()


@pytest.mark.parametrize("executor", ["inline", "thread"])
@pytest.mark.parametrize("slow", ["read", "transform", "batch"])
def test_stats_say_where_time_goes(executor, slow):
    def stage(name):
        return lambda value: time.sleep(0.005 * (name == slow)) or value

    source = Transform(lambda step: stage("read")({"x": step}), stage("transform"))
    with Loader(source, 1, batch_transform=stage("batch"), executor=executor) as loader:
        assert not any(loader.stats().values())
        list(itertools.islice(loader, 8))
        stats = loader.stats()
    assert (stats["batches"], stats["skipped"], stats["plan_seconds"]) == (8, 0, 0)
    assert bool(stats["workers"]) == (executor == "thread")
    # A sleep is never shorter than asked for, so these hold on any machine.
    assert stats["read_seconds" if slow == "read" else "transform_seconds"] >= 8 * 0.004
    if executor == "inline":
        assert stats["startup_seconds"] >= 0.004
        assert stats["startup_seconds"] + stats["wait_seconds"] >= 8 * 0.004
        assert 0 < stats["wait_share"] <= 1


def test_batches_that_are_ready_are_no_wait():
    loader = Loader(POINTS, 10)
    next(loader)
    assert loader.stats()["wait_share"] == loader.stats()["wait_seconds"] == 0


def test_a_batch_transform_runs_seeded_in_the_workers():
    def noisy(batch, seed):
        batch["x"] *= 2
        return {**batch, "seed": seed, "noise": random.random(), "pid": os.getpid()}

    def run(**options):
        source = Epochs(POINTS, shuffle=False, seed=5, epochs=1)
        batches = list(Loader(source, 4, batch_transform=noisy, **options))
        return [(b["x"].tolist(), b["seed"], b["noise"]) for b in batches], batches[0]["pid"]

    before = random.getstate()
    (inline, _), (auto, pid) = run(workers=0), run(workers=1)
    assert random.getstate() == before
    assert pid != os.getpid()
    assert inline == auto
    assert [row[:2] for row in inline] == [
        ([0, 2, 4, 6], [5, 0, 0, 1]),
        ([8, 10, 12, 14], [5, 4, 0, 1]),
        ([16, 18], [5, 8, 0, 1]),
    ]
    assert len({noise for *_, noise in inline}) == 3
    second, _ = run(workers=0, shard_id=1, num_shards=2)
    assert second[0] == inline[1]
    assert second[1][:2] == ([], [5, 10, 0, 1])
    with pytest.raises(ValueError, match="global random generator"):
        run(executor="thread")


def test_a_batch_transform_that_imports_torch_is_not_applied_twice(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("")  # Only its arrival matters.
    monkeypatch.syspath_prepend(tmp_path)

    def double(batch):
        __import__("torch")
        batch["x"] *= 2
        return {**batch, "file": sys.modules["torch"].__file__}

    with Loader(POINTS, 3, workers=1, batch_transform=double) as loader:
        batch = next(loader)
    assert (batch["x"].tolist(), batch["file"]) == ([0, 2, 4], str(tmp_path / "torch.py"))


def test_a_failing_batch_transform_comes_after_the_sound_batches():
    loader = Loader(POINTS, 2, workers=0, batch_transform=lambda b: {"y": 6 // int(6 - b["x"][0])})
    assert [batch["y"] for batch in itertools.islice(loader, 3)] == [1, 1, 3]
    with pytest.raises(RuntimeError, match=r"batch_transform .* step 6: ZeroDivisionError"):
        next(loader)
    with pytest.raises(RuntimeError, match="must return a dict, but returned NoneType"):
        next(Loader(POINTS, 2, workers=0, batch_transform=lambda batch: None))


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


@dataclasses.dataclass
class Box:
    items: list


def held_rows():
    return [
        {"a": np.full(4, n), "d": {"b": [np.zeros(2)]}, "box": Box([n]), "words": [["w"]]}
        for n in range(3)
    ]


def spoil(point):
    point["a"] += 1
    point["d"]["b"][0] += 1
    point["words"][0].append("more")
    return point


def spoil_boxes(point):
    point["box"].items.append(0)
    return spoil(point)


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: Transform(Epochs(rows), spoil_boxes),
        lambda rows: Transform(Window(Epochs(rows), "a", 2), spoil_boxes),
        lambda rows: Transform(Epochs(lambda index: rows[index], 3), spoil),
        lambda rows: Transform(Transform(Epochs(range(3)), rows.__getitem__), spoil),
    ],
)
def test_a_transform_in_place_leaves_the_list_alone(make):
    rows = held_rows()
    batch = next(Loader(make(rows), 9, workers=0))
    assert sorted(batch["a"][:, 0]) == [1, 1, 1, 2, 2, 2, 3, 3, 3]
    assert repr(rows) == repr(held_rows())


def test_an_array_too_large_to_copy_cannot_be_changed():
    rows = [{"a": np.zeros(17 << 20, np.uint8)}]
    assert Transform(rows, lambda point: point["a"][:2].tolist())(0) == [0, 0]
    with pytest.raises(ValueError, match="read-only"):
        Transform(rows, lambda point: point["a"].fill(1))(0)
    assert rows[0]["a"].flags.writeable


def test_a_batch_transform_may_work_in_place_and_reuse_its_output():
    rows, buffer = held_rows(), np.zeros(1, np.int64)

    def transform(batch):
        batch["box"][0].items.append(0)
        buffer[:] = batch["a"][:, 0]
        return {"a": buffer[:]}

    source = Epochs(rows, shuffle=False, epochs=4)
    batches = list(Loader(source, 1, workers=0, batch_transform=transform))
    assert [batch["a"][0] for batch in batches] == [0, 1, 2] * 4
    assert repr(rows) == repr(held_rows())


def test_only_damage_is_skipped_and_only_on_request(damaged):
    with pytest.raises(RuntimeError, match="step 0: CorruptBagError"):
        Loader(damaged[0], 3, ragged=["x"])
    source = Transform(POINTS, lambda point: {"x": int("x" if point["x"] == 1 else 0)})
    with pytest.raises(RuntimeError, match="step 1: ValueError"):
        next(Loader(source, 3, workers=0, skip_damaged=True))
    with pytest.raises(RuntimeError, match="CorruptBagError"):
        Loader(lambda step: damaged[0][0], 3, skip_damaged=True)


@pytest.mark.parametrize("name", ["plan", "batch_transform", "skip_damaged"])
def test_bad_arguments(name):
    with pytest.raises(TypeError, match=f"{name} must be"):
        Loader(POINTS, 2, **{name: "yes"})
