"""A short way to the selection of `x[t]` or `x[:, i, j]`, where each index is one integer.

A loop has another such key at each step, and often other lanes, so no cache would serve.
"""

from typing import Any

import numpy as np
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.rules.index.keys import INTEGERS
from matchbox.rules.index.selections import WHOLE, Selection
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.layout import Layout, index_tensor
from matchbox.values.number import Number


def at_scalars(x: Any, key: Any, lanes: Lanes) -> Selection | None:
    """What `lanes` read among all the rows of `x`, or None if the key is of another kind."""
    items, is_batch = key if type(key) is tuple else (key,), type(x) is MaskedBatch
    rows, axes, sizes = (x._rows, x._axes, x._sizes()) if is_batch else (x, (), list(x.shape))
    if len(items) > len(sizes) or (axes and axes[-1] >= len(items)):
        return None
    basic: list[Any] = [WHOLE] * is_batch
    picked, indices, kept = [0] * is_batch, list[Tensor](), list[Any]()
    along, checked, device = list[Any](), True, rows.device
    for dim, item in enumerate(items):
        kind, size = type(item), sizes[dim]
        if kind is slice and dim not in axes and item.start is item.stop is item.step is None:
            basic.append(WHOLE)
            kept.append(size)
            continue
        if kind is Number and type(item._numbers[0]) is int:
            item = np.array(item._numbers, np.int64)
        elif kind is MaskedBatch and not item._rank:
            item = item._rows
            if item.dtype not in INTEGERS or item.device != device:
                return None
        elif kind is not int:
            return None
        if dim in axes:
            if kind is not Number and not rows.is_cpu:  # There, it is cached or checked in place.
                return None
            along.append(item.numpy() if kind is MaskedBatch else item)
        elif kind is int:
            basic.append(_within(item, size, size))
        else:
            picked.append(len(picked) + len(kept))
            basic.append(WHOLE)
            if kind is MaskedBatch:  # The user may change it before the backward pass.
                checked, item = False, item.clone()
            indices.append(
                index_tensor(_within(item, size, size), device) if kind is Number else item
            )
    if not along and not indices:
        return None
    layout = Layout.of(lanes)
    if axes:
        starts, extents = layout.memo(("extents", x._layout), lambda: _extents(x, lanes))
        offset = _within(along[0], *extents[0])
        for position, (size, least) in zip(along[1:], extents[1:], strict=True):
            offset = offset * size + _within(position, size, least)
        indices.insert(0, index_tensor(starts + offset, device))
    elif is_batch:
        own = x._layout
        make = lambda: index_tensor(own.lanes.positions(lanes), device)  # noqa: E731
        indices.insert(0, layout.memo(("rows", own, device), make))
    while basic and basic[-1] is WHOLE:
        basic.pop()
    chosen, sizes = (tuple(picked), tuple(indices)), kept + sizes[len(items) :]
    return Selection(tuple(basic), *chosen, (), checked, layout, (), sizes, not is_batch)


def _extents(x: MaskedBatch, lanes: Lanes) -> tuple[Ints, list[tuple[Ints, int]]]:
    """Where the rows of each lane start, and each dynamic dimension's sizes with their least."""
    layout = x._layout
    positions = layout.lanes.positions(lanes)
    sizes = [size[positions] for size in layout.sizes]
    return layout.starts[positions], [(size, min(size.tolist(), default=0)) for size in sizes]


def _within(index: Any, size: Any, least: int) -> Any:
    """The index, counted from the start. `least` is the least of the sizes."""
    if type(index) is int:
        if -least <= index < least:
            return index if index >= 0 else index + size
    elif not np.count_nonzero(index.astype(np.uint64) >= least):  # A negative one is then huge.
        return index
    elif ((-size <= index) & (index < size)).all():
        return index + size * (index < 0)
    raise IndexError("An index is out of range.")
