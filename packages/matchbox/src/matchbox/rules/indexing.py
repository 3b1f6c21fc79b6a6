"""Slices, positions and look-ups, each relative to the example's own sizes."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.layout import Size, index_tensor
from matchbox.masked import MaskedBatch, wrap
from matchbox.number import Number, as_size
from matchbox.packing import like, normal_dim, row_dim, shared, split_sizes, take
from matchbox.rules.elementwise import broadcast, expanded
from matchbox.rules.shapes import unsqueeze, without
from matchbox.rules.table import rule
from matchbox.rules.writes import positions_in, scatter
from matchbox.values import lanes_for


def strided(x: MaskedBatch, dim: int, start: Size, count: Size | None, step: int = 1) -> Any:
    """`count` positions along `dim`, or with `None` just `start`, dropping the dimension."""
    static = dim not in x._axes
    if static and isinstance(start, int) and step > 0:
        if count is None:
            return without(x, x._rows.select(row_dim(x, dim), start), [dim])
        if isinstance(count, int):
            cut = slice(start, start + count * step, step)
            return like(x, x._rows[(slice(None),) * row_dim(x, dim) + (cut,)])
    sizes = x._sizes()
    if count is None:
        del sizes[dim]
    else:
        sizes[dim] = np.full(x._lanes.count, count)
    layout, axes, _ = split_sizes(sizes, x._lanes)
    owners = layout.owners
    kept = [axis + (count is None and axis >= dim) for axis in axes]
    coords: dict[int, Any] = dict(zip(kept, layout.coords, strict=True))
    coords[dim] = coords.get(dim, 0) * step + np.broadcast_to(start, x._lanes.count)[owners]
    index = x._layout.locate(owners, [coords[axis] for axis in x._axes])
    if not static:
        return wrap(take(x._rows, index), layout, axes)
    rows = x._rows.movedim(row_dim(x, dim), 1)
    return wrap(rows[tuple(index_tensor(i, x.device) for i in (index, coords[dim]))], layout, axes)


def _position(index: Any) -> Size:
    if isinstance(index, Tensor) and not isinstance(index, Number):
        if index.dim() or index.dtype not in (torch.int64, torch.int32):
            raise TypeError("Indexing by this tensor has no rule.")
        if isinstance(index, MaskedBatch):
            return index._rows.cpu().numpy().astype(np.int64)
        return int(index)
    return as_size(index)


def _tidy(size: Any) -> Size:
    return size if np.ndim(size) else int(size)


@rule("select", view=True)
def select(x: Tensor, dim: int, index: Any) -> Any:
    x = shared(x, lanes_for(x))
    dim = normal_dim(dim, x.dim())
    size, index = x._sizes()[dim], _position(index)
    if np.any(index < -size) or np.any(index >= size):
        raise IndexError("An index is out of range.")
    return strided(x, dim, _tidy(index + size * (index < 0)), None)


def _slice(x: MaskedBatch, dim: int, cut: slice) -> Any:
    step = 1 if cut.step is None else as_size(cut.step)
    if not isinstance(step, int) or step < 1:
        raise ValueError("The step must be one positive number.")
    if cut.start is None and cut.stop is None and step == 1:
        return x
    size = x._sizes()[dim]

    def bound(given: Any, default: Size) -> Size:
        if given is None:
            return default
        given = _position(given)
        return _tidy(np.minimum(np.maximum(given + size * (given < 0), 0), size))

    start, stop = bound(cut.start, 0), bound(cut.stop, size)
    return strided(x, dim, start, _tidy(np.maximum(-((start - stop) // step), 0)), step)


def is_basic(key: Any) -> bool:
    """Whether indexing with this key gives a view."""
    items = key if isinstance(key, tuple) else (key,)
    return not any(isinstance(k, list) or (isinstance(k, Tensor) and k.dim()) for k in items)


@rule(Tensor.__getitem__, view=True)
def getitem(x: Tensor, key: Any) -> Any:
    if isinstance(key, MaskedBatch) and not isinstance(x, MaskedBatch) and key.dim():
        return (
            like(key, x[key._rows]) if key.dtype in (torch.int64, torch.int32) else NotImplemented
        )
    out = shared(x, lanes_for(x))
    items = key if isinstance(key, tuple) else (key,)
    spare = out.dim() - sum(item is not None and item is not ... for item in items)
    if spare < 0 or sum(item is ... for item in items) > 1:
        return NotImplemented
    dim = 0
    for item in items:
        if item is ...:
            dim += spare
        elif item is None:
            out, dim = unsqueeze(out, dim), dim + 1
        elif isinstance(item, slice):
            out, dim = _slice(out, dim, item), dim + 1
        else:
            out = select(out, dim, item)
    return like(out, out._rows) if out is x else out


@rule(Tensor.__setitem__)
def assign(x: MaskedBatch, key: Any, value: Any) -> Any:
    """What `x` is after `x[key] = value`."""
    if isinstance(value, Number) or not is_basic(key):
        return NotImplemented
    positions = getitem(positions_in(x), key)
    if not isinstance(value, Tensor):
        value = torch.full((), value, dtype=x.dtype, device=x.device)
    while value.dim() > positions.dim():  # Assignment ignores extra leading ones.
        positions = unsqueeze(positions, 0)
    new = expanded(value, positions._sizes(), x._lanes)
    return scatter(x, positions, like(new, new._rows.to(x.dtype)))


@rule("narrow", view=True)
def narrow(x: Tensor, dim: int, start: Any, length: Any) -> Any:
    x = shared(x, lanes_for(x))
    dim = normal_dim(dim, x.dim())
    size, start, length = x._sizes()[dim], _position(start), as_size(length)
    start = start + size * (start < 0)
    if np.any(start < 0) or np.any(length < 0) or np.any(start + length > size):
        return NotImplemented
    return strided(x, dim, start, length)


@rule("flip")
def flip(x: MaskedBatch, *given: Any, dims: Any = None) -> Any:
    dims = dims if dims is not None else given if isinstance(given[0], int) else given[0]
    dims = [normal_dim(dim, x.dim()) for dim in dims]
    if len(set(dims)) != len(dims):
        return NotImplemented
    x = like(x, x._rows.flip([row_dim(x, dim) for dim in dims if dim not in x._axes]))
    for dim in set(dims) & set(x._axes):
        x = strided(x, dim, x._sizes()[dim] - 1, x._sizes()[dim], -1)
    return x


@rule("gather")
def gather(x: MaskedBatch, dim: int, index: MaskedBatch) -> Any:
    dim = normal_dim(dim, x.dim())
    if dim in x._axes or x._axes != index._axes or not x._layout.matches(index._layout):
        return NotImplemented
    return like(x, x._rows.gather(row_dim(x, dim), index._rows))


@rule("tril triu", generic=True)
def triangle(op: Any, x: MaskedBatch, diagonal: int = 0) -> Any:
    def positions(size: Size) -> Tensor:
        if isinstance(size, int):
            return torch.arange(size, device=x.device)
        layout, axes, _ = split_sizes([size], x._lanes)
        return wrap(index_tensor(layout.coords[0], x.device), layout, axes)

    down, across = (shared(positions(size), x._lanes) for size in x._sizes()[-2:])
    if type(diagonal) is not int:
        return NotImplemented
    outside = torch.gt if op.__name__ == "tril" else torch.lt
    return broadcast(
        lambda x, i, j: x.masked_fill(outside(j - i, diagonal), 0),
        (x, unsqueeze(down, 1), across),
        {},
        first=2,
    )
