"""Seeding of Python's, NumPy's and torch's global generators from the position in a stream."""

import contextlib
import os
import random
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from granular.loading.order import derive, hashed

_lock = threading.RLock()  # Two loaders on two threads would reseed each other's datapoints.


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


def _torch_generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


class Seeder:
    """Makes what a function draws from the global generators depend on the step alone."""

    def __init__(self, seed: int, purpose: str = "globals") -> None:
        # All three are Mersenne Twisters, and would draw the same numbers from one seed.
        self.keys = [derive(purpose, name, seed) for name in ("python", "numpy", "torch")]

    def seed(self, step: int) -> None:
        """Put the generators in the state that belongs to a step."""
        python, numpy, torch = self.keys
        random.seed(hashed(python, step))
        # Two words: with one, a stream would repeat itself within 100,000 steps.
        np.random.seed(divmod(hashed(numpy, step), 2**32))
        if (generator := _torch_generator()) is not None:
            generator.manual_seed(hashed(torch, step))

    def run(self, step: int, fn: Callable[[bool], Any]) -> Any:
        """Return `fn(False)` under the step's seeds, or `fn(True)` if that has to be redone."""
        had_torch = "torch" in sys.modules
        self.seed(step)
        value = fn(False)
        if not had_torch and "torch" in sys.modules:  # Imported too late to be seeded.
            self.seed(step)
            value = fn(True)
        return value


@contextlib.contextmanager
def restoring() -> Iterator[None]:
    """Leave the global generators as they were found."""
    with _lock:
        generator = _torch_generator()
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        torch = None if generator is None else generator.get_state()
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
            if generator is not None:
                generator.set_state(torch)


def draws_from_globals(fn: Callable[[], object]) -> bool:
    """Say whether calling `fn` moves any of the global generators."""

    def peek() -> tuple[object, ...]:
        with restoring():
            generator = _torch_generator()
            torch = None if generator is None else generator.get_state().tolist()
            return random.getstate(), np.random.standard_normal(2).tolist(), torch

    with restoring():
        before = peek()
        fn()
        return peek() != before
