"""Generators that a call seeds. In a loop, every example then draws the same numbers."""

import pickle
from collections.abc import Callable
from typing import Any

import torch

from matchbox import births, private
from matchbox.lanes import diverged


def _state(generator: Any) -> bytes:
    if not isinstance(generator, torch.Generator):
        return pickle.dumps(generator)
    with private.unobserved():
        return generator.get_state().numpy().tobytes()


def note(generator: Any) -> None:
    """Record that all examples have brought a generator into the state that it is in."""
    if (state := births.PLAIN.get()) is not None:
        state.seeded[generator] = _state(generator)


def is_seeded(generator: Any) -> bool:
    """Whether all examples are running, and nothing has moved the generator since `note`."""
    state = births.PLAIN.get()
    known = state.seeded.get(generator) if state and state.seeded else None
    return known is not None and not diverged() and known == _state(generator)


def draw(generator: Any, run: Callable[[], Any]) -> Any:
    """Draw once for all examples."""
    result = run()
    note(generator)
    return result


def forget() -> None:
    if (state := births.PLAIN.get()) is not None:
        state.seeded.clear()
