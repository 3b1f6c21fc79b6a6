"""Generators that a call seeds, or that it moves where no mode can see.

After a seed, every example of a loop draws the same numbers.
"""

import ctypes
import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from matchbox import private
from matchbox.state.lanes import diverged
from matchbox.tracking import ownership

FOREIGN = (random.Random, np.random.RandomState, np.random.Generator)
NUMPY_DEFAULT = np.random.random_sample.__self__  # type: ignore[attr-defined]
_TWISTER = 624 * 4 + 4  # The bytes of MT19937's key and position.


def shared() -> tuple[Any, ...]:
    """The generators behind the functions of `random` and `numpy.random`."""
    return random.seed.__self__, NUMPY_DEFAULT  # type: ignore[attr-defined]


def pytorchs() -> tuple[torch.Generator, ...]:
    return torch.default_generator, *torch.cuda.default_generators


def save(generator: Any) -> Any:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator.state
    if isinstance(generator, np.random.RandomState):
        return generator.get_state(legacy=False)
    return generator.getstate() if isinstance(generator, random.Random) else generator.get_state()


def load(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif isinstance(generator, random.Random):
        generator.setstate(state)
    else:
        generator.set_state(state)


def _state(generator: Any) -> Any:
    """A value that is equal for equal states."""
    if isinstance(generator, random.Random):
        return generator.getstate()
    if isinstance(generator, torch.Generator):
        with private.unobserved():
            return generator.get_state().numpy().tobytes()
    return pickle.dumps(save(generator))


def _memory(generator: Any) -> Any:
    """`_state` in a tenth of the time, but without a normal number that is kept for later."""
    if type(generator) is random.Random:
        return ctypes.string_at(id(generator) + object.__basicsize__, _TWISTER)
    bits = np.random.get_bit_generator() if generator is NUMPY_DEFAULT else None  # type: ignore[attr-defined]
    if type(bits) is np.random.MT19937:
        return ctypes.string_at(bits.ctypes.state_address, _TWISTER)
    return _state(generator)


class Witness:
    """Counts the draws of an undecorated module and of those that it calls."""

    def __init__(self, generators: Iterable[Any], exact: bool) -> None:
        self._read = _state if exact else _memory
        self._states = {generator: self._read(generator) for generator in generators}
        self.seen = 0  # Those of PyTorch, on plain tensors.
        self.unseen = 0  # How often it has found that Python or NumPy drew.
        self.mixed = False  # Whether what was only drawn has met the examples' own values.

    def look(self, more: Iterable[Any] = (), excused: bool = False) -> int:
        """Count, unless the draws since the last look were each example's own. Add generators."""
        now = {generator: self._read(generator) for generator in self._states}
        self.unseen += not excused and now != self._states
        self._states = now | {own: self._read(own) for own in more} if more else now
        return self.unseen


def note(generator: Any) -> None:
    """Record that all examples have brought a generator into the state that it is in."""
    if (scope := ownership.current()) is not None:
        scope.seeded[generator] = _state(generator)


def is_seeded(generator: Any) -> bool:
    """Whether all examples are running, and nothing has moved the generator since `note`."""
    scope = ownership.current()
    known = scope.seeded.get(generator) if scope and scope.seeded else None
    return known is not None and not diverged() and known == _state(generator)


def draw(generator: Any, run: Callable[[], Any]) -> Any:
    """Draw once for all examples."""
    result = run()
    note(generator)
    return result


def forget() -> None:
    if (scope := ownership.current()) is not None:
        scope.seeded.clear()
