"""Moving packed rows about: the few primitives that rules and merges are built from."""

import math
import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.lanes import NARROWED, Ints, Lanes
from matchbox.layout import Layout, Size, index_tensor
from matchbox.masked import MaskedBatch, wrap
from matchbox.values import PerExample

HALVES = (torch.float16, torch.bfloat16)


def like(x: MaskedBatch, rows: Tensor) -> MaskedBatch:
    return wrap(rows, x._layout, x._axes)


def narrowed(x: MaskedBatch, lanes: Lanes) -> MaskedBatch:
    """`x._narrow(lanes)` for a rule, whose result must not be a view. Ops share one gather."""
    return x if x._layout.lanes.are(lanes) else x._with_rows(*narrowed_rows(x, lanes))


def narrowed_rows(x: MaskedBatch, lanes: Lanes) -> tuple[Tensor, Layout]:
    """The rows and layout of `narrowed`."""
    recent, rows = NARROWED.get(), x._rows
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


def normal_dim(dim: int, rank: int) -> int:
    if type(dim) is not int or not -rank <= dim < rank:
        raise IndexError(f"Dimension {dim} is out of range for rank {rank}.")
    return dim % rank


def distinct_dims(dims: Iterable[int], rank: int) -> list[int]:
    dims = [normal_dim(dim, rank) for dim in dims]
    if len(set(dims)) != len(dims):
        raise ValueError("A dimension is named twice.")
    return dims


def row_dim(x: MaskedBatch, dim: int) -> int:
    """Where a static dimension of the example lies in the rows."""
    return 1 + dim - bisect_left(x._axes, dim)


def split_sizes(sizes: Sequence[Size], lanes: Lanes) -> tuple[Layout, tuple[int, ...], list[int]]:
    """The layout, dynamic axes and static sizes of examples with these sizes."""
    axes = tuple(dim for dim, size in enumerate(sizes) if not isinstance(size, int))
    dynamic = [size for size in sizes if not isinstance(size, int)]
    if any((size < 0).any() for size in dynamic):
        raise ValueError("A size is negative.")
    return Layout.of(lanes, dynamic), axes, [size for size in sizes if isinstance(size, int)]


def take(rows: Tensor, index: Ints) -> Tensor:
    return rows.index_select(0, index_tensor(index, rows.device))


def repeatable(rows: Tensor) -> Tensor:
    """The rows in a dtype in which a gather may read one many times.

    The gradient of a gather rounds after each addition, so in bfloat16 a sum of ones stops at 256.
    The loop has a `sum` in its place, which adds in float32.
    """
    narrow = rows.dtype in HALVES and rows.requires_grad and torch.is_grad_enabled()
    return rows.float() if narrow else rows


def reread(rows: Tensor, index: Tensor, read: Callable[..., Tensor] = torch.index_select) -> Tensor:
    """`read(rows, 0, index)`, for an index that may name a row many times."""
    wide = repeatable(rows)
    return read(rows, 0, index) if wide is rows else read(wide, 0, index).to(rows.dtype)


def reorder(rows: Tensor, layout: Layout, order: Sequence[int]) -> tuple[Tensor, Layout]:
    """Permute the dynamic dimensions."""
    if list(order) == sorted(order):
        return rows, layout

    def plan() -> tuple[Layout, Tensor | None]:
        out = Layout.of(layout.lanes, [layout.sizes[i] for i in order])
        moved = [i for i in order if layout.ranges[i][1] > 1]
        if moved == sorted(moved):
            return out, None
        index = layout.locate(out.owners, [out.coords[i] for i in np.argsort(order)])
        return out, index_tensor(index, rows.device)

    out, index = layout.memo(("reorder", rows.device, *order), plan)
    return rows if index is None else rows.index_select(0, index), out


def make_dynamic(x: MaskedBatch, dims: Sequence[int]) -> MaskedBatch:
    """The same examples, stored with `dims` among the dynamic dimensions."""
    for dim in dims:
        if dim in x._axes:
            continue
        rows = x._rows.movedim(row_dim(x, dim), 1)
        size = np.full(x._lanes.count, rows.size(1), np.int64)
        axes = (*x._axes, dim)
        layout = Layout.of(x._lanes, (*x._layout.sizes, size))
        order = sorted(range(len(axes)), key=axes.__getitem__)
        x = wrap(*reorder(rows.flatten(0, 1), layout, order), tuple(sorted(axes)))
    return x


def make_static(x: MaskedBatch, dim: int) -> MaskedBatch:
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
    return wrap(rows.movedim(1, row_dim(x, dim)), layout, tuple(x._axes[i] for i in others))


def store_as(x: MaskedBatch, axes: Sequence[int]) -> MaskedBatch:
    """The same examples, stored with exactly these dynamic dimensions."""
    for axis in reversed(x._axes):  # The last one becomes static without a gather.
        if axis not in axes:
            x = make_static(x, axis)
    return make_dynamic(x, axes)


def conform(batches: Sequence[MaskedBatch], also: Sequence[int] = ()) -> list[MaskedBatch]:
    """Store batches of one rank with the same dynamic dimensions, `also` among them."""
    if len({x._rank for x in batches}) != 1:
        raise ValueError("The ranks differ.")
    axes = sorted({*also, *(axis for x in batches for axis in x._axes)})
    return [make_dynamic(x, axes) for x in batches]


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
