"""Transforms of whole batches."""

import itertools
import os
import random
import sys

import numpy as np
import pytest

from granular.loader import Loader
from granular.sources import Epochs

POINTS = [{"x": x} for x in range(10)]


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


def test_a_batch_is_read_again_if_its_transform_made_a_generator():
    class Jitter:
        rng = None

        def __call__(self, batch):
            self.rng = self.rng or np.random.default_rng()
            batch["x"] += 1
            return batch

    source = [{"x": x} for x in range(4)]
    loader = Loader(source, 2, workers=0, batch_transform=Jitter())
    assert [batch["x"].tolist() for batch in loader] == [[1, 2], [3, 4]]
