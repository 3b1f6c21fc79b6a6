"""Moving packed rows about: the few primitives that rules and merges are built from."""

import math
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, make_static
from matchbox.state.call import CALL
from matchbox.state.lanes import Lanes
from matchbox.values.base import PerExample
from matchbox.values.layout import Layout, Size


def like(x: MaskedBatch, rows: Tensor) -> MaskedBatch:
    return wrap(rows, x._layout, x._axes)


def narrowed(x: MaskedBatch, lanes: Lanes) -> MaskedBatch:
    """`x._narrow(lanes)` for a rule, whose result must not be a view. Ops share one gather."""
    return x if x._layout.lanes.are(lanes) else x._with_rows(*narrowed_rows(x, lanes))


def narrowed_rows(x: MaskedBatch, lanes: Lanes) -> tuple[Tensor, Layout]:
    """The rows and layout of `narrowed`."""
    recent, rows = CALL.get().narrowed, x._rows
    if x._layout.lanes.are(lanes):
        return rows, x._layout
    if recent is None or rows.is_inference():
        return x._gather(lanes)
    if recent.lanes is not lanes:
        recent.reset(lanes)
    state = private.version(rows), torch.is_grad_enabled() and rows.requires_grad
    key = id(rows), x._layout, x._axes
    source, then, part = recent.rows.get(key, (None, None, None))
    if then != state or source() is not rows:
        part = x._gather(lanes)
        if not part[0].is_inference():
            recent.rows[key] = weakref.ref(rows), state, part
    return part  # type: ignore[no-any-return]


def shared(tensor: Tensor, lanes: Lanes) -> MaskedBatch:
    """A tensor as a batch; a plain one becomes every example's value, without a copy."""
    if isinstance(tensor, MaskedBatch):
        return tensor
    if isinstance(tensor, PerExample):
        raise TypeError("A per-example number is not a tensor.")
    return wrap(tensor.expand(lanes.count, *tensor.shape), Layout.of(lanes))


def split_sizes(sizes: Sequence[Size], lanes: Lanes) -> tuple[Layout, tuple[int, ...], list[int]]:
    """The layout, dynamic axes and static sizes of examples with these sizes."""
    axes = tuple(dim for dim, size in enumerate(sizes) if not isinstance(size, int))
    dynamic = [size for size in sizes if not isinstance(size, int)]
    if any((size < 0).any() for size in dynamic):
        raise ValueError("A size is negative.")
    return Layout.of(lanes, dynamic), axes, [size for size in sizes if isinstance(size, int)]


def _interleaved(sizes: Sequence[Size]) -> list[int]:
    """Static dimensions that precede a dynamic one, so that rows are not in C order."""
    last = max((dim for dim, size in enumerate(sizes) if not isinstance(size, int)), default=0)
    return [dim for dim, size in enumerate(sizes[:last]) if isinstance(size, int) and size != 1]


def flat_values(x: MaskedBatch) -> Tensor:
    """Each example's elements in C order, one example after another."""
    return make_dynamic(x, _interleaved(x._sizes()))._rows.reshape(-1)


def flat_layout(x: MaskedBatch) -> Layout:
    """The layout of `flat_values`."""
    return Layout.of(x._lanes, [x._layout.counts * math.prod(x._rows.shape[1:])])


def from_flat(values: Tensor, sizes: Sequence[Size], lanes: Lanes) -> MaskedBatch:
    """The inverse of `flat_values`, for examples of any sizes."""
    moved = _interleaved(sizes)
    stored = [np.full(lanes.count, s) if dim in moved else s for dim, s in enumerate(sizes)]
    layout, axes, static = split_sizes(stored, lanes)
    x = wrap(values.view(layout.total, *static), layout, axes)
    for dim in reversed(moved):
        x = make_static(x, dim)
    return x


def numel(sizes: Sequence[Size]) -> Size:
    return math.prod(sizes)
