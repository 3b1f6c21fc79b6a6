"""Ops that read an example's elements in a fixed pattern: flipped, shifted or repeated."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import distinct_dims, make_dynamic, normal_dim, row_dim, store_as
from matchbox.masked.packing import like
from matchbox.rules.index.indexing import getitem
from matchbox.rules.index.keys import INTEGERS
from matchbox.rules.index.positions import aranges
from matchbox.rules.index.selections import WHOLE, Index, Run, along
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.rearrange.joins import cat
from matchbox.rules.shape.dimensions import movedim, transpose, unsqueeze
from matchbox.rules.shape.reshapes import flatten, reshaped
from matchbox.rules.table import decline_if, rule, unwrap
from matchbox.values.layout import Layout, Size, index_tensor, same_size
from matchbox.values.number import Number, as_size


def _copy_along(x: MaskedBatch, runs: dict[int, Run]) -> MaskedBatch:
    """A copy of `x` at these positions."""
    selection = along(x, runs, x._lanes)
    out = selection.read(x)
    return out if selection.indices else like(out, out._rows.clone())


@rule("flip")
def flip(x: MaskedBatch, *given: Any, dims: Any = None) -> MaskedBatch:
    dims, sizes = distinct_dims(unwrap(given) if dims is None else dims, x.dim()), x._sizes()
    runs = {dim: Run(sizes[dim] - 1, sizes[dim], -1) for dim in dims if dim in x._axes}
    if static := [row_dim(x, dim) for dim in dims if dim not in runs]:
        x = like(x, x._rows.flip(static))
    return x if static and not runs else _copy_along(x, runs)


@rule("flipud fliplr", with_op=True)
def flip_one(op: Any, x: MaskedBatch) -> MaskedBatch:
    return flip(x, int(op.__name__ == "fliplr"))


@rule("rot90")
def rot90(x: MaskedBatch, k: int = 1, dims: Sequence[int] = (0, 1)) -> Any:
    first, second = distinct_dims(dims, x.dim())
    decline_if(type(k) is not int)
    out = flip(x, [[], [second], [first, second], [first]][k % 4])
    return transpose(out, first, second) if k % 2 else out


def _several(value: Any) -> Sequence[Any]:
    return value if isinstance(value, (tuple, list)) else [value]


@rule("roll")
def roll(x: Tensor, shifts: Any, dims: Any = ()) -> MaskedBatch:
    x = as_batch(x)
    sizes, axes = x._sizes(), x._axes
    if not _several(dims):
        return reshaped(roll(flatten(x), shifts, 0), sizes)
    totals: dict[int, Size] = {}
    for shift, dim in zip(_several(shifts), _several(dims), strict=True):
        dim = normal_dim(dim, len(sizes))
        totals[dim] = totals.get(dim, 0) + as_size(shift)
    runs = {}
    for dim, shift in totals.items():
        if isinstance(shift, int) and dim not in axes:
            x = like(x, x._rows.roll(shift, row_dim(x, dim)))
        else:
            runs[dim] = Run(-shift, sizes[dim], cyclic=True)
    return store_as(_copy_along(x, runs), axes) if runs else x


@rule("repeat")
def repeat(x: Tensor, *given: Any, repeats: Any = None) -> Any:
    x = as_batch(x)
    counts = [as_size(count) for count in (unwrap(given) if repeats is None else repeats)]
    decline_if(len(counts) < x.dim())
    while x.dim() < len(counts):
        x = unsqueeze(x, 0)
    runs, static = {}, []
    for dim, (size, count) in enumerate(zip(x._sizes(), counts, strict=True)):
        decline_if(np.any(count < 0))
        if isinstance(size, int) and isinstance(count, int):
            static.append(count)
            continue
        static += [1] * isinstance(size, int)
        if not isinstance(count, int) or count != 1:
            runs[dim] = Run(0, size * count, cyclic=True)
    if not runs or set(static) - {1}:
        x = like(x, x._rows.repeat(1, *static))
    return _copy_along(x, runs) if runs else x


@rule("tile")
def tile(x: Tensor, *given: Any, dims: Any = None) -> Any:
    counts = unwrap(given) if dims is None else dims
    return repeat(x, [*[1] * (x.dim() - len(counts)), *counts])


@rule("repeat_interleave")
def repeat_interleave(
    x: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: Any = None
) -> Any:
    if output_size is not None:
        out = repeat_interleave(x, repeats, dim)
        decline_if(not same_size(out._sizes()[dim or 0], as_size(output_size)))
        return out
    x = as_batch(x)
    if repeats is None:
        (size,) = x._sizes()
        index = _repeated(x, size)
        return like(index, index._rows.to(x.dtype))
    x, dim = (flatten(x), 0) if dim is None else (x, normal_dim(dim, x.dim()))
    size = x._sizes()[dim]
    if isinstance(repeats, Tensor) and not isinstance(repeats, Number):
        index = _repeated(as_batch(repeats), size)
        decline_if(repeats.device != x.device)
        return along(x, {dim: Index(index, trusted=True)}, x._lanes).read(x)
    count = as_size(repeats)
    if isinstance(size, int) and isinstance(count, int):
        return like(x, x._rows.repeat_interleave(count, row_dim(x, dim)))
    decline_if(np.any(count < 0))
    return _copy_along(x, {dim: Run(0, size * count, each=count)})


def _repeated(repeats: MaskedBatch, size: Size) -> MaskedBatch:
    """Each position below `size`, as often as `repeats` says. That is read from its device."""
    if repeats.dim() > 1 or repeats.dtype not in INTEGERS:
        raise TypeError("The repeats must be a vector of integers.")
    lanes = repeats._lanes
    given, own = make_dynamic(flatten(repeats), [0]), Layout.of(lanes, [np.full(lanes.count, size)])
    layout = given._layout
    if ((layout.counts != 1) & (layout.counts != size)).any():
        raise ValueError("There must be one repeat, or one for each position.")
    counts = given._rows.cpu().numpy()
    if (counts < 0).any():
        raise ValueError("A repeat is negative.")
    counts = counts[layout.locate(own.owners, [own.coords[0] * (layout.counts != 1)[own.owners]])]
    totals = np.bincount(own.owners, counts, lanes.count).astype(np.int64)
    rows = index_tensor(np.repeat(own.coords[0], counts), repeats.device)
    return wrap(rows, Layout.of(lanes, [totals]), (0,))


@rule(Tensor.unfold, view=True)
def unfold(x: MaskedBatch, dimension: int, size: int, step: int) -> Any:
    dim = normal_dim(dimension, x.dim())
    decline_if(type(size) is not int or type(step) is not int or step < 1 or size < 0)
    if dim not in x._axes:
        return like(x, x._rows.unfold(row_dim(x, dim), size, step))
    length = x._sizes()[dim]
    decline_if(np.any(length < size))
    windows = aranges((length - size) // step + 1, x._lanes, x.device)
    index = like(windows, windows._rows[:, None] * step + torch.arange(size, device=x.device))
    return movedim(along(x, {dim: Index(index, trusted=True)}, x._lanes).read(x), dim + 1, -1)


@rule("diff")
def diff(x: Tensor, n: int = 1, dim: int = -1, prepend: Any = None, append: Any = None) -> Any:
    dim = normal_dim(dim, x.dim())
    decline_if(type(n) is not int or n < 1)
    parts = [part for part in (prepend, x, append) if part is not None]
    decline_if(any(part.dim() != x.dim() for part in parts))
    out: Any = cat(parts, dim) if len(parts) > 1 else x
    if dim not in out._axes:
        return like(out, out._rows.diff(n, row_dim(out, dim)))
    subtract = torch.logical_xor if out.dtype == torch.bool else torch.sub
    for _ in range(n):
        later, earlier = (getitem(out, (*[WHOLE] * dim, s)) for s in (slice(1, None), slice(-1)))
        out = like(later, subtract(later._rows, earlier._rows))
    return out
