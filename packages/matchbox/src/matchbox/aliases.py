"""Remember which batches would share memory in a loop, since repacking copies it.

A *view* knows the op that made it from its parent, so a write to one can reach the other.
*Twins* are the same tensor for some examples only, as after `if c: y = x`. A write to one is
refused while the other is alive.
"""

import weakref
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matchbox import private
from matchbox.lanes import Lanes
from matchbox.masked import MaskedBatch
from matchbox.varied import Parts


class Origin(NamedTuple):
    """A view is `func(parent, *args, **kwargs)`, or that result's item `item`."""

    parent: Tensor
    func: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    item: int | None
    grad_enabled: bool


class Plain:
    """What one call under `@batch` knows about plain tensors."""

    def __init__(self) -> None:
        self.born: dict[int, tuple[weakref.ref[Tensor], Lanes]] = {}  # By id.
        self.storages: dict[int, Lanes] = {}  # Who made the memory.
        self.copied: dict[int, list[weakref.ref[MaskedBatch]]] = {}  # Batches that alias it.


PLAIN: ContextVar[Plain | None] = ContextVar("matchbox.plain", default=None)


def _remember(refs: list[Any], batch: MaskedBatch) -> None:
    if len(refs) % 256 == 255:
        refs[:] = [ref for ref in refs if ref() is not None]
    refs.append(weakref.ref(batch))


def _borrow(batch: MaskedBatch, plain: Tensor) -> None:
    state = PLAIN.get()
    if state is not None:
        _remember(state.copied.setdefault(private.storage_id(plain), []), batch)


def link_view(
    view: MaskedBatch, func: Any, args: tuple[Any, ...], kwargs: Any, item: int | None = None
) -> None:
    parent = args[0]
    view._origin = Origin(parent, func, args[1:], kwargs, item, torch.is_grad_enabled())
    if not isinstance(parent, MaskedBatch):
        _borrow(view, parent)
        return
    if parent._views is None:
        parent._views = []
    _remember(parent._views, view)


def root_of(x: Tensor) -> Tensor:
    while isinstance(x, MaskedBatch) and x._origin is not None:
        x = x._origin.parent
    return x


def live_twins(x: MaskedBatch, bits: int) -> list[tuple[Tensor, int]]:
    twins = ((ref(), shared & bits) for ref, shared in x._twins or ())
    return [(twin, shared) for twin, shared in twins if twin is not None and shared]


def link_twins(merged: MaskedBatch, parts: Parts) -> None:
    merged._twins = []
    for lanes, value in parts:
        root = root_of(value)
        twins = [(root, lanes.bits)]
        if isinstance(root, MaskedBatch) and root._twins:
            twins += live_twins(root, lanes.bits)
        for twin, bits in twins:
            if twin is merged:
                continue
            merged._twins.append((weakref.ref(twin), bits))
            if isinstance(twin, MaskedBatch):
                alive = [pair for pair in twin._twins or () if pair[0]() is not None]
                twin._twins = [*alive, (weakref.ref(merged), bits)]
            else:
                _borrow(merged, twin)
