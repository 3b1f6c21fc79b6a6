"""The dimensions of a batch, and changing which of them are stored as dynamic."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from matchbox.masked.storage import Batch, PackedRows
from matchbox.values.layout import Layout, has_large_blocks, index_tensor


def normal_dim(dim: int, rank: int) -> int:
    if type(dim) is not int or not -rank <= dim < rank:
        raise IndexError(f"Dimension {dim} is out of range for rank {rank}.")
    return dim % rank


def distinct_dims(dims: Iterable[int], rank: int) -> list[int]:
    dims = [normal_dim(dim, rank) for dim in dims]
    if len(set(dims)) != len(dims):
        raise ValueError("A dimension is named twice.")
    return dims


def row_dim(x: PackedRows, dim: int) -> int:
    """Where a static dimension of the example lies in the rows."""
    return 1 + dim - bisect_left(x._axes, dim)


def reorder(rows: Tensor, layout: Layout, order: Sequence[int]) -> tuple[Tensor, Layout]:
    """Permute the dynamic dimensions."""
    if list(order) == sorted(order):
        return rows, layout

    long = [i for i in order if layout.ranges[i][1] > 1]
    if long != sorted(long) and has_large_blocks(layout, rows.device):
        blocks = zip(rows.split_with_sizes(layout.counts.tolist()), *layout.lists, strict=True)
        static, dims = rows.shape[1:], [*order, len(order)]
        moved = [x.reshape(*sizes, static.numel()).permute(dims).flatten() for x, *sizes in blocks]
        out = Layout.of(layout.lanes, [layout.sizes[i] for i in order])
        return torch.cat(moved).view(rows.shape), out

    def plan() -> tuple[Layout, Tensor | None]:
        out = Layout.of(layout.lanes, [layout.sizes[i] for i in order])
        if long == sorted(long):
            return out, None
        index = layout.locate(out.owners, [out.coords[i] for i in np.argsort(order)])
        return out, index_tensor(index, rows.device)

    out, index = layout.memo(("reorder", rows.device, *order), plan)
    return rows if index is None else rows.index_select(0, index), out


def make_dynamic(x: Batch, dims: Sequence[int]) -> Batch:
    """The same examples, stored with `dims` among the dynamic dimensions."""
    for dim in dims:
        if dim in x._axes:
            continue
        rows = x._rows.movedim(row_dim(x, dim), 1)
        size = np.full(x._lanes.count, rows.size(1), np.int64)
        axes = (*x._axes, dim)
        layout = Layout.of(x._lanes, (*x._layout.sizes, size))
        order = sorted(range(len(axes)), key=axes.__getitem__)
        x = x._wrap(*reorder(rows.flatten(0, 1), layout, order), tuple(sorted(axes)))
    return x


def make_static(x: Batch, dim: int) -> Batch:
    """The same examples, stored with `dim` static. Its sizes must be equal."""
    if dim not in x._axes:
        return x
    which = x._axes.index(dim)
    size, greatest = x._layout.ranges[which]
    if size != greatest:
        raise ValueError(f"The size of dimension {dim} differs between examples.")
    others = [i for i in range(len(x._axes)) if i != which]
    rows, layout = reorder(x._rows, x._layout, [*others, which])
    layout = Layout.of(x._lanes, layout.sizes[:-1])
    rows = rows.unflatten(0, (layout.total, size))  # type: ignore[no-untyped-call]
    return x._wrap(rows.movedim(1, row_dim(x, dim)), layout, tuple(x._axes[i] for i in others))


def store_as(x: Batch, axes: Sequence[int]) -> Batch:
    """The same examples, stored with exactly these dynamic dimensions."""
    for axis in reversed(x._axes):  # The last one becomes static without a gather.
        if axis not in axes:
            x = make_static(x, axis)
    return make_dynamic(x, axes)


def conform(batches: Sequence[Batch], also: Sequence[int] = ()) -> list[Batch]:
    """Store batches of one rank with the same dynamic dimensions, `also` among them."""
    if len({x._rank for x in batches}) != 1:
        raise ValueError("The ranks differ.")
    axes = sorted({*also, *(axis for x in batches for axis in x._axes)})
    return [make_dynamic(x, axes) for x in batches]
