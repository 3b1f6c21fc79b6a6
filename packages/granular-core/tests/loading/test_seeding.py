"""The seeds of transforms, and those of the global generators."""

import functools
import itertools
import multiprocessing
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from granular.loader import Loader
from granular.sources import (
    Concat,
    Epochs,
    Interleave,
    Mix,
    Sample,
    Subset,
    Transform,
    Truncate,
    Window,
)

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


def test_a_background_thread_never_seeds_the_global_generators():
    source = Transform(points(99), noisy)
    expected = take(Loader(source, 2, workers=0), 2)
    with ThreadPoolExecutor(1) as background:
        with pytest.raises(ValueError, match="only the main thread"):
            background.submit(take, Loader(source, 2, workers=0), 2).result()
        with background.submit(Loader, source, 2, workers=1).result() as loader:
            assert background.submit(take, loader, 2).result() == expected
        unseeded = Loader(source, 2, workers=0, seed_globals=False)
        assert len(background.submit(take, unseeded, 2).result()) == 2
        peeking = Loader(lambda step: {"x": hash(random.getstate())}, 2, workers=0)
        assert background.submit(take, peeking, 1).result() == [[hash(random.getstate())] * 2]


def test_stacked_transforms_draw_apart_unless_given_one_seed():
    def seeds(*given):
        source = Transform([[]] * 3, list)  # It takes no seed, and so does not count.
        for seed in given:
            source = Transform(source, lambda found, seed: [*found, seed], seed)
        return source(2)

    assert seeds(None) == [[0, 2]]
    assert seeds(None, 4, 4) == [[0, 2], [4, 2], [4, 2]]
    for given in itertools.product([None, 0, 4], repeat=4):
        drawn = [np.random.default_rng(seed).random() for seed in seeds(*given)]
        for i, j in itertools.combinations(range(4), 2):
            assert (drawn[i] == drawn[j]) == (given[i] is not None and given[i] == given[j])


EPISODES = [{"a": np.arange(10**4), "b": np.arange(10**4)}] * 2


def test_stacked_windows_draw_apart():
    source = Window(Window(Epochs(EPISODES), "a", 1), "b", 1)
    assert all(source(step)["a"] != source(step)["b"] for step in range(20))


@pytest.mark.parametrize(
    "wrap",
    [
        Epochs,
        Sample,
        lambda clips: Truncate(clips, 2),
        lambda clips: Epochs(Epochs(clips, epochs=2)),
        lambda clips: Epochs(Subset(Transform(clips, dict), [1])),
        lambda clips: Epochs(Concat([clips, clips])),
        lambda clips: Interleave([Epochs(clips), Epochs(clips)]),
    ],
)
def test_a_window_moves_inside_any_source_that_goes_round(wrap):
    source = wrap(Window(EPISODES, ["a", "b"], 1))
    starts = next(Loader(source, 24, workers=0))["a"].ravel().tolist()
    assert starts == [source(step)["a"][0] for step in range(24)]
    assert len(set(starts)) == 24


class Augment:
    def __init__(self):
        self.rng = None

    def __call__(self, point):
        self.rng = self.rng or np.random.default_rng(0)
        return {"x": self.rng.random()}


def by_default():
    return lambda point, rng=random.Random(0): {"x": rng.random()}  # noqa: B008


def calling(draw):
    return lambda point: {"x": draw()}


def of_torch():
    torch = pytest.importorskip("torch")
    rng = torch.Generator().manual_seed(0)
    return calling(lambda: torch.rand((), generator=rng, dtype=torch.float64).item())


HOLDERS = {
    "generator": lambda: calling(np.random.default_rng(0).random),
    "legacy": lambda: calling(np.random.RandomState(0).standard_normal),
    "python": lambda: calling(functools.partial(random.Random(0).gauss, 0, 1)),
    "global method": lambda: calling(random.random),
    "global function": lambda: calling(np.random.random),
    "default": by_default,
    "made on first use": Augment,
    "torch": of_torch,
}


@pytest.mark.parametrize("name", HOLDERS)
def test_a_generator_that_the_code_holds_follows_the_step(name):
    def draws(start, count, **options):
        with Loader(Transform(Epochs(points(3)), HOLDERS[name]()), 4, **options) as loader:
            loader.consumed = start
            return take(loader, count)

    expected = draws(0, 8, workers=0)
    assert len(np.unique(expected)) == 32
    assert draws(16, 4, workers=2) == expected[4:]
    assert draws(0, 4, workers=0, shard_id=1, num_shards=2) == expected[1::2]


def test_held_generators_are_seeded_for_batches():
    def draws(workers):
        rng = np.random.default_rng(0)
        options = {"batch_transform": lambda batch: {"x": rng.random(2)}, "seed_globals": False}
        return take(Loader(points(9), 1, workers=workers, **options), 9)

    assert draws(0) == draws(2) and len(np.unique(draws(0))) == 18


@pytest.mark.parametrize("name", ["generator", "legacy", "python", "made on first use"])
def test_each_new_loader_draws_new_numbers_also_after_a_restart(name):
    def script(epochs, state=None):
        fn, found, states = HOLDERS[name](), [], []
        for epoch in range(epochs):
            loader = Loader(Transform(points(4), fn), 2, workers=0)
            if state and not epoch:
                loader.load(state)
            else:
                found += take(loader, 1)
            states.append(loader.save())
            found += take(loader, 1)
        return found, states

    found, states = script(3)
    assert len(np.unique(found)) == 12 and script(3) == (found, states)
    assert script(2, states[1])[0] == found[3:]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_generator_that_is_made_late_follows_the_step(workers):
    class Rare(Augment):
        def __call__(self, point):
            return super().__call__(point) if point["x"] % 4 == 3 else {"x": 0.0}

    def draws(**options):
        return take(Loader(Transform(points(16), Rare()), 4, workers=workers, **options), 4)

    expected = draws()
    assert len(np.unique(expected)) == 5
    assert draws(shard_id=1, num_shards=2) == expected[1::2]


def test_held_generators_that_cannot_be_seeded_are_refused():
    rng = np.random.default_rng(0)
    rare = Transform(points(9), lambda point: {"x": rng.random() if point["x"] == 5 else 0.0})
    with pytest.raises(ValueError, match="Threads cannot seed"):
        take(Loader(rare, 2, executor="thread"), 9)
    with pytest.raises(RuntimeError, match="spawns"):
        Loader(lambda step: {"x": rng.spawn(1)[0].random()}, 2)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_workers_do_not_inherit_unseeded_globals():
    options = {"mp": multiprocessing.get_context("fork"), "workers": 1, "seed_globals": False}
    runs = [take(Loader(Transform(points(4), noisy), 4, **options), 1)[0] for _ in range(2)]
    assert len({row[2] for run in runs for row in run}) == 8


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
