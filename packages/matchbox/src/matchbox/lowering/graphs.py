"""The terms in which one example's graph is kept. A size in it is a formula of the lengths."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matchbox import private
from matchbox.state.lanes import lazy

Length = int | str  # A size, or the Python expression that gives each example's own.
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


class Uncompiled(Exception):
    """The call must run uncompiled. The message completes "because"."""


class Lasting(Uncompiled):
    """No guard remembers this, and to find it out again would take a capture or a whole run."""


class Formula(str):
    """Among arguments, a number that follows from the lengths."""

    __slots__ = ()


def is_symbolic(value: Any) -> bool:
    return isinstance(value, SYMBOLIC) and isinstance(private.expression(value), str)


def settled(value: Any) -> Any:
    """A symbolic number as a constant or a `Formula`. Anything else stays as it is."""
    if not isinstance(value, SYMBOLIC):
        return value
    found = private.expression(value)
    return Formula(found) if isinstance(found, str) else found


def mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A nest of a graph's arguments or results, in plain containers, with each leaf changed."""
    if isinstance(value, (tuple, list)):
        items = [mapped(item, change) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, dict):
        return {key: mapped(item, change) for key, item in value.items()}
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), change))
    return change(value)


class Var:
    """One state of a tensor. It `varies` unless all examples share it.

    Read its sizes only once the whole graph is traced, since a later op may fix a length.
    """

    def __init__(self, fake: Tensor, varies: bool) -> None:
        self.fake, self.varies = fake, varies
        self.dtype, self.device, self.rank = fake.dtype, fake.device, fake.dim()
        self.storage = private.storage_id(fake)

    @lazy
    def shape(self) -> list[Length]:
        return [settled(size) for size in self.fake.shape]

    @lazy
    def axes(self) -> tuple[int, ...]:
        return tuple(dim for dim, size in enumerate(self.shape) if isinstance(size, str))

    @lazy
    def lengths(self) -> tuple[str, ...]:
        return tuple(size for size in self.shape if isinstance(size, str))

    @lazy
    def strides(self) -> list[Length] | None:
        """None if the tensor is contiguous."""
        if private.is_surely_contiguous(self.fake):
            return None
        return [settled(step) for step in self.fake.stride()]


class Step(NamedTuple):
    """One of ATen's ops, with all its positional arguments."""

    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    out: Any


class Call:
    """One op as the user wrote it. Either its steps are lowered, or it runs by its eager rule."""

    def __init__(self, function: Any, where: str, grad: bool, autocasts: tuple[Any, ...]) -> None:
        self.function, self.where = function, where
        self.grad, self.autocasts = grad, autocasts  # The modes that it runs in.
        self.args: Any = ()
        self.kwargs: Any = {}
        self.reads: list[Var] = []
        self.steps: list[Step] = []
        self.results: list[Var | None] = []  # For each leaf of what it returns, if that is new.
        self.writes: dict[Var, Var] = {}  # The state of each changed argument, before and after.

    @property
    def made(self) -> list[Var]:
        return [*filter(None, self.results), *self.writes.values()]


class Graph(NamedTuple):
    inputs: list[Var | None]  # None stands for a length.
    calls: list[Call]
    outputs: list[Any]
    draws: bool
