"""Tensors of positions: making them, checking them, and turning them into rows."""

import contextlib
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import like, numel
from matchbox.rules.index.messages import Edges
from matchbox.state.lanes import Lanes
from matchbox.tracking import ownership
from matchbox.values.layout import Layout, Size, recall, size_key

_MANY, _MOST_KEPT = 1024, 4


def aranges(length: Size, lanes: Lanes, device: torch.device, start: Size = 0) -> MaskedBatch:
    """Each example's `arange(start, start + length)`."""
    layout = Layout.of(lanes, [np.full(lanes.count, length)])
    key = ("aranges", size_key(start))
    rows = layout.index(key, device, lambda: layout.coords[0] + each_row(start, layout))
    return wrap(rows, layout, (0,))


def each_row(size: Size, layout: Layout) -> Size:
    """Each example's number, once for each of its rows, on the host."""
    return size if isinstance(size, int) else np.repeat(size, layout.counts)


def per_row(size: Size, layout: Layout, rows: Tensor) -> Any:
    """`each_row` on the device of these rows, shaped to broadcast against them."""
    if isinstance(size, int):
        return size
    column = layout.index(("each", size.tobytes()), rows.device, lambda: each_row(size, layout))
    return column.view(layout.total, *[1] * (rows.dim() - 1)) if rows.dim() > 1 else column


def in_range(index: MaskedBatch, size: Size, negative: bool, beyond: int) -> MaskedBatch:
    """Positions from 0 to each example's size.

    Any other must not reach a neighbour's rows. Off the CPU, looking would mean waiting, so it
    becomes `beyond`, which the kernel rejects.
    """
    rows = index._rows.long()
    bound = per_row(size, index._layout, rows)
    if rows.is_cpu and _all_below(rows.numpy(), bound if type(bound) is int else bound.numpy()):
        return index if rows is index._rows else like(index, rows)
    if negative:
        rows = torch.where(rows < 0, rows + bound, rows)
    bad = (rows < 0).logical_or_(rows >= bound)
    if not rows.is_cpu:
        rows = rows.masked_fill(bad, beyond)
    elif bad.any():
        raise IndexError("An index is out of range.")
    return like(index, rows)


def _all_below(positions: Any, bound: Any) -> bool:
    """One pass, since a negative number is huge when it is read as unsigned."""
    limit = bound if type(bound) is int else bound.view(np.uint64)
    return not np.count_nonzero(positions.view(np.uint64) >= limit)


def rows_along(source: Layout, index: MaskedBatch, negative: bool) -> Tensor:
    """The rows at these positions of a layout's only dynamic dimension.

    A graph's layers use the same edges many times, so the call keeps its latest results.
    """
    given, scope = index._rows, ownership.current()

    def locate() -> Tensor:
        rows = in_range(index, source.sizes[0], negative, source.total)._rows
        return rows + per_row(source.starts, index._layout, rows)  # type: ignore[no-any-return]

    is_vector = _MANY <= given.size(0) == given.numel()
    if scope is None or not is_vector or given.is_inference() or torch.is_inference_mode_enabled():
        return locate()
    if negative and given.is_cpu:  # Usually none is, and then all ops share one result.
        with contextlib.suppress(IndexError):
            return rows_along(source, index, False)
    memory = private.storage_id(given), given.storage_offset(), given.stride(0), given.dtype
    key = *memory, private.version(given), index._layout, source, negative

    def keep() -> tuple[Tensor, Tensor]:
        Edges(rows := locate(), source.total).mark(rows)
        return given, rows  # While it holds the index, no other tensor can get that id.

    _, rows = recall(scope.positions, key, keep, _MOST_KEPT)
    return rows.view(given.shape)


def row_index(x: MaskedBatch, out: Layout, base: Tensor, given: dict[int, Tensor]) -> Tensor:
    """The rows of `x` that lie the `given` number of positions from `base`, by dimension."""
    for dim, positions in given.items():
        stride = numel(x._layout.sizes[x._axes.index(dim) + 1 :])
        if not isinstance(stride, int):
            positions = positions * per_row(stride, out, positions)
        base = positions + base.view(*base.shape, *[1] * (positions.dim() - base.dim()))
    # A kernel may narrow its indices to 32 bits, where a large one could come back into range.
    return base if base.is_cpu or len(x._axes) == 1 else base.clamp(max=x._layout.total)
