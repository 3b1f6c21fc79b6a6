"""The seeds of transforms, and those of the global generators."""

import itertools
import random
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from granular.loader import Loader
from granular.sources import Epochs, Interleave, Mix, Transform

EXECUTORS = ["inline", "thread", "process"]


def points(count, start=0):
    return [{"x": x} for x in range(start, start + count)]


def take(loader, count):
    return [batch["x"].tolist() for batch in itertools.islice(loader, count)]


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


@pytest.mark.parametrize("executor", EXECUTORS)
def test_branches_get_distinct_seeds(executor):
    a, b, c = (Transform(points(400), lambda _, seed: {"x": str(seed)}) for _ in range(3))
    source = Mix([a, Interleave([b, Epochs(c)])], [1, 1])
    with Loader(source, 10, executor=executor, workers=1) as loader:
        seeds = [x for batch in itertools.islice(loader, 30) for x in batch["x"]]
    assert seeds == [source(step)["x"] for step in range(300)]
    assert len(set(seeds)) == 300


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


def test_torch_is_seeded_even_if_the_source_imports_it():
    torch = pytest.importorskip("torch")

    def source(step):
        import torch

        return {"x": torch.rand(2)}

    state = torch.get_rng_state()
    inline = next(Loader(source, 4, workers=0))["x"]
    assert torch.equal(torch.get_rng_state(), state)
    assert inline.dtype == np.float32 and len(np.unique(inline)) == 8
    with Loader(source, 4, workers=1) as loader:
        assert np.array_equal(next(loader)["x"], inline)
