"""Remember which batches would share memory in a loop, since repacking copies it.

A *view* knows the op that made it from its parent, so a write to one can reach the other.
*Twins* are the same tensor for some examples only, as after `if c: y = x`. A write to one is
refused while the other is alive.
"""

import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.lanes import ACTIVE, Lanes
from matchbox.masked import MaskedBatch, wrap
from matchbox.values import PerExample, leaves, rebuild
from matchbox.varied import Parts


class Origin(NamedTuple):
    """A view is `func(parent, *args, **kwargs)`, or that result's item `item`."""

    parent: Tensor
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    item: int | None
    grad_enabled: bool


class Birth(NamedTuple):
    """A plain tensor that a decorated call made. A view has the op that made it."""

    ref: "weakref.ref[Tensor]"
    lanes: Lanes
    origin: Origin | None


class Plain:
    """What one call under `@batch` knows about the tensors, objects and variables that it made."""

    def __init__(self) -> None:
        self.born: dict[int, Birth] = {}  # By id, of live tensors, oldest first.
        self.cells: dict[int, tuple[Any, Lanes]] = {}  # Variables that inner scopes assign.
        self.objects: dict[int, tuple[Any, Lanes]] = {}  # Who made an instance or an array.
        self.storages: dict[int, Lanes] = {}  # Who made the memory.
        self.copied: dict[int, list[weakref.ref[MaskedBatch]]] = {}  # Batches that alias it.

    def made(self, value: Any) -> bool:
        """Whether this call made the tensor, so that in a loop each example would have its own."""
        return id(value) in self.born

    def record(self, tensor: Tensor, lanes: Lanes, origin: Origin | None = None) -> None:
        key, born = id(tensor), self.born
        born[key] = Birth(weakref.ref(tensor, lambda _: born.pop(key, None)), lanes, origin)


PLAIN: ContextVar[Plain | None] = ContextVar("matchbox.plain", default=None)


def note_object(value: Any) -> None:
    """Record that the running examples made this object, so that no others can see it."""
    state, lanes, key = PLAIN.get(), ACTIVE.get(), id(value)
    if state is not None and lanes is not None and lanes.count != lanes.total:
        objects = state.objects
        try:
            objects[key] = weakref.ref(value, lambda _: objects.pop(key, None)), lanes
        except TypeError:
            objects[key] = value, lanes  # It takes no weak reference, and its id must stay taken.


def note_arrays(result: Any, inputs: Any) -> None:
    """Record the NumPy arrays that an op made, other than views of its inputs."""
    for array in leaves(result):
        if isinstance(array, np.ndarray):
            memory = _memory(array)
            if not any(_memory(x) is memory for x in leaves(inputs)) and makers(memory) is None:
                note_object(memory)


def _memory(value: Any) -> Any:
    return value.base if isinstance(value, np.ndarray) and value.base is not None else value


def makers(value: Any) -> Lanes | None:
    """The examples that made an object, if only some did."""
    state = PLAIN.get()
    return state.objects.get(id(_memory(value)), (None, None))[1] if state else None


def _remember(refs: list[Any], batch: MaskedBatch) -> None:
    if len(refs).bit_count() == 1:  # At powers of two, so the cost stays linear.
        refs[:] = [ref for ref in refs if ref() is not None]
    refs.append(weakref.ref(batch))


def _borrow(batch: MaskedBatch, plain: Tensor) -> None:
    state = PLAIN.get()
    if state is not None:
        _remember(state.copied.setdefault(private.storage_id(plain), []), batch)


def link_view(
    view: MaskedBatch, func: Any, args: tuple[Any, ...], kwargs: Any, item: int | None = None
) -> None:
    adopt(view, Origin(args[0], func, args[1:], kwargs, item, torch.is_grad_enabled()))


def adopt(view: Any, origin: Any) -> None:
    view._origin, parent = origin, origin.parent
    if not isinstance(parent, MaskedBatch):
        _borrow(view, parent)
        return
    if parent._views is None:
        parent._views = []
    _remember(parent._views, view)


def step_aside(x: MaskedBatch) -> MaskedBatch:
    """A new batch that takes over the place of `x` among its views and its parent."""
    heir = wrap(x._rows, x._layout, x._axes)
    heir._twins, x._twins = x._twins, None
    if x._origin is not None:
        if siblings := getattr(x._origin.parent, "_views", None):
            siblings[:] = [ref for ref in siblings if ref() is not x]
        adopt(heir, x._origin)
    for view in [ref() for ref in x._views or ()]:
        if view is not None:
            adopt(view, view._origin._replace(parent=heir))
    x._origin = x._views = None
    return heir


def frozen(value: Any) -> Any:
    """A view's arguments as they are now, so that a later `i += 1` does not move `x[i]`."""
    if value is None or type(value) is int:
        return value
    if type(value) is MaskedBatch:
        return wrap(value._rows, value._layout, value._axes)
    if type(value) is Tensor and not value.dim():
        with private.unobserved():
            return value.clone()
    if isinstance(value, (tuple, list)) and not isinstance(value, PerExample):
        return rebuild(value, [frozen(item) for item in value])
    if type(value) is dict:
        return {key: frozen(item) for key, item in value.items()}
    if type(value) is slice:
        return slice(frozen(value.start), frozen(value.stop), frozen(value.step))
    return value


def root_of(x: Tensor) -> Tensor:
    while isinstance(x, MaskedBatch) and x._origin is not None:
        x = x._origin.parent
    return x


class Family:
    """Tensors that are one and the same for some examples, each with the bits of those."""

    def __init__(self, founder: Tensor, bits: int) -> None:
        self.members = [(weakref.ref(founder), bits)]
        self.plain = None if isinstance(founder, MaskedBatch) else self.members[0][0]

    def admit(self, batch: MaskedBatch, bits: int) -> None:
        if len(self.members).bit_count() == 1:
            self.members = [member for member in self.members if member[0]() is not None]
        self.members.append((weakref.ref(batch), bits))
        batch._twins.append((self, bits))
        if self.plain is not None and (plain := self.plain()) is not None:
            _borrow(batch, plain)


def link_array(array: Any, source: MaskedBatch, bits: int) -> None:
    """`source.numpy()` is a copy, so neither may be written to while it lives."""
    array.flags.writeable = False
    root = root_of(source)
    if isinstance(root, MaskedBatch):
        family = Family(root, bits)
        family.members.append((weakref.ref(array.base), bits))  # Its slices keep the base alive.
        root._twins = [*(root._twins or ()), (family, bits)]


def live_twins(x: Any, bits: int) -> Iterator[Tensor]:
    """The other tensors that are `x` for one of these examples."""
    for family, own in getattr(x, "_twins", None) or ():
        for ref, theirs in family.members if own & bits else ():
            if theirs & own & bits and (twin := ref()) is not None and twin is not x:
                yield twin


def link_twins(merged: MaskedBatch, parts: Parts) -> None:
    merged._twins = []
    for lanes, value in parts:
        root, left = root_of(value), lanes.bits
        for family, bits in getattr(root, "_twins", None) or ():
            if bits & left:
                family.admit(merged, bits & left)
                left &= ~bits
        if left:
            family = Family(root, left)
            family.admit(merged, left)
            if isinstance(root, MaskedBatch):
                root._twins = [*(root._twins or ()), (family, left)]
