"""Keep the variables of examples that wait, without keeping their tensors alive.

A write must reach every live twin, or be refused. If waiting examples kept the old values of `h`
alive, each `h += ...` would pay for them, though no variable of the running ones holds those.
"""

import weakref
from typing import Any

from matchbox import private
from matchbox.masked import MaskedBatch, wrap
from matchbox.state.lanes import Lanes
from matchbox.values.grouped import Grouped


class _Stowed:
    """A batch if it outlives the wait, or else its rows, which waiting examples cannot change."""

    __slots__ = ("_contents", "_ref", "_strides", "_twins")

    def __init__(self, x: MaskedBatch) -> None:
        self._ref, self._twins = weakref.ref(x), x._twins
        self._contents = x._rows, x._layout, x._axes
        self._strides = x._recipe, x._permuted

    def fetch(self, lanes: Lanes, made: dict[int, MaskedBatch]) -> MaskedBatch:
        x = self._ref()
        if x is None:
            x = made.get(id(self._ref))  # Two variables that named one batch still do.
        if x is None:
            x = made[id(self._ref)] = wrap(*self._contents)
            x._twins, (x._recipe, x._permuted) = [], self._strides
            for family, bits, role in self._twins or ():
                if bits & lanes.bits:
                    family.admit(x, bits & lanes.bits, role)
        return x


class _StowedGroups(list[tuple[Lanes, Any]]):
    """The groups of a `Grouped`."""


def stow(state: tuple[Any, ...]) -> tuple[Any, ...]:
    return state and tuple(map(_stow, state))


def _stow(value: Any) -> Any:
    if type(value) is MaskedBatch and value._origin is None:
        return _Stowed(value)
    if type(value) is Grouped:
        return _StowedGroups((lanes, _stow(own)) for lanes, own in value._groups)
    return value


def fetch(state: tuple[Any, ...], lanes: Lanes) -> tuple[Any, ...]:
    """The state that `lanes` stowed."""
    if not state:
        return state
    made: dict[int, MaskedBatch] = {}
    with private.unobserved():
        return tuple([_fetch(value, lanes, made) for value in state])


def _fetch(value: Any, lanes: Lanes, made: dict[int, MaskedBatch]) -> Any:
    if type(value) is _StowedGroups:
        return Grouped([(part, _fetch(own, lanes, made)) for part, own in value])
    return value.fetch(lanes, made) if type(value) is _Stowed else value
