"""Seeding of the generators that the user's code draws from, by the position in a stream."""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from granular.introspection import first_use, generators
from granular.introspection.reachable import Reach
from granular.sources.order import derive, hashed

SEARCHES = 8  # For so many leaves, the first datapoint is followed by a search for new generators.

_lock = threading.RLock()  # Two loaders on two threads would reseed each other's datapoints.


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def on_main_thread() -> bool:
    """Say whether the global generators are the caller's to seed."""
    return threading.current_thread() is threading.main_thread()


def digest(generator: Any) -> int:
    """Hash a generator's state, without moving it."""

    def plain(state: Any) -> Any:
        if isinstance(state, dict):
            return [plain(part) for part in state.values()]
        return state.tolist() if hasattr(state, "tolist") else state

    return derive(plain(generators.get_state(generator)))


class Seeder:
    """Makes what some code draws depend on the step alone.

    That covers the generators that it holds, which each worker, rank and resumed run would
    otherwise start from one state, and with `seeds_globals` the global ones.
    """

    def __init__(
        self, seed: int, code: list[Any], seeds_globals: bool, purpose: str = "globals"
    ) -> None:
        # All three are Mersenne Twisters, and would draw the same numbers from one seed.
        self.keys = [derive(purpose, name, seed) for name in ("python", "numpy", "torch")]
        self.code, self.seeds_globals = code, seeds_globals
        self.held: list[tuple[Any, int]] = []  # Each generator, with its key.
        self._searched: set[int] = set()  # The ids of the leaves that have had their search.
        self._slots: list[tuple[dict[str, Any], str]] = []  # Where a generator may yet appear.
        self._saved = 0  # How many generators were there from the start, in every process.
        self._find_generators()

    def move_on(self) -> None:
        """Move the held generators, so that the next loader takes other keys from them."""
        self._saved = self._saved or len(self.held)
        with _lock:
            for generator, key in self.held:
                generators.seed(generator, derive("next loader", key))

    def save(self) -> list[str]:
        """Return the keys of the held generators, which depend on the loaders before this one."""
        return [f"{key:016x}" for _, key in self.held[: self._saved]]

    def load(self, keys: list[str]) -> bool:
        """Take over saved keys, and say whether they are new."""
        if keys == self.save() or len(keys) != self._saved:
            return False
        pairs = zip(self.held, keys, strict=False)
        self.held[: len(keys)] = [(generator, int(key, 16)) for (generator, _), key in pairs]
        self.move_on()
        return True

    def seed(self, step: int) -> None:
        """Put the generators in the state that belongs to a step."""
        if self.seeds_globals:
            python, numpy, torch = self.keys
            random.seed(hashed(python, step))
            # Two words: with one, a stream would repeat itself within 100,000 steps.
            np.random.seed(divmod(hashed(numpy, step), 2**32))
            generator = getattr(sys.modules.get("torch"), "default_generator", None)
            if generator is not None:
                generator.manual_seed(hashed(torch, step))
        for generator, key in self.held:
            generators.seed(generator, hashed(key, step))

    def run(self, step: int, fn: Callable[[bool], Any], leaf: object = None) -> Any:
        """Return `fn(False)` under the step's seeds.

        If that call makes a new generator or imports torch, it has drawn unseeded numbers. The
        result is then that of a second call, `fn(True)`.
        """
        had_torch = "torch" in sys.modules
        search = id(leaf) not in self._searched and len(self._searched) < SEARCHES
        if search:
            objects = self._find_generators()
            spawned = generators.count_spawned(objects)
        self.seed(step)
        value = fn(False)
        again = self.seeds_globals and not had_torch and "torch" in sys.modules
        if search:
            if generators.count_spawned(objects) != spawned:
                raise ValueError(
                    "It spawns from a generator or SeedSequence that it holds, so each worker "
                    "would repeat the same numbers. Use the seed that Transform passes."
                )
            self._searched.add(id(leaf))
        if search or (self._slots and any(at.get(name) is not None for at, name in self._slots)):
            known = len(self.held)
            self._find_generators()
            again = again or len(self.held) > known
        if again:  # A generator came too late to be seeded.
            self.seed(step)
            value = fn(True)
        return value

    def _find_generators(self) -> list[Any]:
        """Add new generators to `held`, and return all that the code can reach."""
        reach = Reach(self.code)
        objects, known = [*reach.objects.values()], {id(x) for x, _ in self.held}
        self._slots = first_use.generator_slots(reach)
        if new := [x for x in generators.among(objects) if id(x) not in known]:
            # In a worker, a module's generator may be a second copy of one that has a key.
            keys = {digest(generator): key for generator, key in self.held}
            states = zip(new, map(digest, new), strict=True)
            self.held = self.held + [(x, keys.get(s, derive(self.keys[0], s))) for x, s in states]
        return objects

    def __getstate__(self) -> dict[str, Any]:
        # A worker's imports make generators of their own.
        return vars(self) | {"_searched": set(), "_slots": []}


def restoring(seeder: Seeder | None) -> contextlib.AbstractContextManager[None]:
    """Leave the generators that a seeder seeds, if there is one, as they were found."""
    if seeder is None:
        return contextlib.nullcontext()
    found = [*generators.global_ones().values()] if seeder.seeds_globals else []
    found += [generator for generator, _ in seeder.held]
    return _restoring(found) if found else contextlib.nullcontext()


@contextlib.contextmanager
def _restoring(found: Iterable[Any]) -> Iterator[None]:
    with _lock:
        states = [(generator, generators.get_state(generator)) for generator in found]
        try:
            yield
        finally:
            for generator, state in states:
                generators.set_state(generator, state)


def draws_from_globals(fn: Callable[[], object]) -> bool:
    """Say whether calling `fn` moves any of the global generators."""
    shared = generators.global_ones().values()

    def moves() -> bool:
        before = [*map(digest, shared)]
        fn()
        return [*map(digest, shared)] != before

    if not on_main_thread():
        return all(moves() for _ in range(3))  # It may have been another thread that drew.
    with _restoring(shared):
        return moves()
