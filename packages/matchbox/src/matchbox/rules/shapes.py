"""Ops that rearrange dimensions. Most only change which dimensions are marked dynamic."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.layout import Size, same_size
from matchbox.masked import MaskedBatch, wrap
from matchbox.number import as_size
from matchbox.packing import (
    flat_values,
    from_flat,
    like,
    make_static,
    normal_dim,
    numel,
    reorder,
    row_dim,
    shared,
)
from matchbox.rules.elementwise import expanded, sizes_of
from matchbox.rules.table import rule, unwrap
from matchbox.values import lanes_for


@rule("permute", view=True)
def permute(x: MaskedBatch, *order: Any, dims: Any = None) -> MaskedBatch:
    rank = x.dim()
    dims = [normal_dim(dim, rank) for dim in (unwrap(order) if dims is None else dims)]
    if sorted(dims) != list(range(rank)):
        raise ValueError("The dimensions are not a permutation.")
    static = [row_dim(x, dim) for dim in dims if dim not in x._axes]
    rows = x._rows if static == sorted(static) else x._rows.permute(0, *static)
    rows, layout = reorder(rows, x._layout, [x._axes.index(d) for d in dims if d in x._axes])
    return wrap(rows, layout, tuple(new for new, dim in enumerate(dims) if dim in x._axes))


@rule("transpose swapaxes swapdims", view=True)
def transpose(x: MaskedBatch, dim0: int, dim1: int) -> MaskedBatch:
    dims = list(range(x.dim()))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return permute(x, dims)


@rule("movedim moveaxis", view=True)
def movedim(x: MaskedBatch, source: int, destination: int) -> MaskedBatch:
    dims = list(range(x.dim()))
    dims.insert(normal_dim(destination, x.dim()), dims.pop(source))
    return permute(x, dims)


@rule("t", Tensor.T.__get__, view=True)  # type: ignore[attr-defined]
def matrix_transpose(x: MaskedBatch) -> Any:
    return transpose(x, 0, 1) if x.dim() == 2 else NotImplemented


@rule(Tensor.mT.__get__, view=True)  # type: ignore[attr-defined]
def last_two_transposed(x: MaskedBatch) -> MaskedBatch:
    return transpose(x, -2, -1)


@rule("contiguous", view=True)
def contiguous(x: MaskedBatch) -> MaskedBatch:
    return like(x, x._rows.contiguous())


@rule("unsqueeze", view=True)
def unsqueeze(x: MaskedBatch, dim: int) -> MaskedBatch:
    dim = normal_dim(dim, x.dim() + 1)
    axes = tuple(axis + (axis >= dim) for axis in x._axes)
    return wrap(x._rows.unsqueeze(row_dim(x, dim)), x._layout, axes)


def without(x: MaskedBatch, rows: Tensor, dims: Sequence[int]) -> MaskedBatch:
    """A batch like `x`, from rows that have lost the static dimensions `dims`."""
    return wrap(rows, x._layout, tuple(a - sum(dim < a for dim in dims) for a in x._axes))


@rule("squeeze", view=True)
def squeeze(x: MaskedBatch, dim: Any = None) -> MaskedBatch:
    sizes = x._sizes()
    asked = range(len(sizes)) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = [normal_dim(d, len(sizes)) for d in asked]
    dims = [d for d in dims if np.any(sizes[d] == 1)]
    for d in dims:
        x = make_static(x, d)  # Raises if only some examples would lose the dimension.
    return without(x, x._rows.squeeze([row_dim(x, d) for d in dims]), dims)


def _outline(sizes: Sequence[Size]) -> list[Size]:
    """The dynamic sizes, with the product of the static ones before, between and after them."""
    outline: list[Size] = [1]
    for size in sizes:
        if isinstance(size, int):
            outline[-1] *= size
        else:
            outline += [size, 1]
    return outline


def reshaped(x: MaskedBatch, sizes: list[Size]) -> MaskedBatch:
    old = x._sizes()
    if any(size < -1 if isinstance(size, int) else size.min(initial=0) < 0 for size in sizes):
        raise ValueError("A size is negative.")
    if free := [dim for dim, size in enumerate(sizes) if isinstance(size, int) and size == -1]:
        (dim,) = free
        sizes[dim] = _infer(old, sizes[:dim] + sizes[dim + 1 :])
    before, after = _outline(old), _outline(sizes)
    if len(before) == len(after) and all(map(same_size, before, after)):
        static = [size for size in sizes if isinstance(size, int)]
        axes = tuple(dim for dim, size in enumerate(sizes) if not isinstance(size, int))
        if all(
            isinstance(a, int) == isinstance(b, int) for a, b in zip(before, after, strict=True)
        ):
            return wrap(x._rows.reshape(x._layout.total, *static), x._layout, axes)
    if not same_size(numel(old), numel(sizes)):
        raise ValueError("The new shape has another number of elements.")
    return from_flat(flat_values(x), sizes, x._lanes)


def _infer(old: list[Size], known: list[Size]) -> Size:
    """The size that -1 stands for. It is static if the dynamic sizes cancel."""
    total, part = numel(old), numel(known)
    if np.any(part == 0):
        raise ValueError("The size -1 is ambiguous.")
    size = total // part
    if isinstance(size, int) or isinstance(part, int) or (size != size[0]).any():
        return size
    return int(size[0])


@rule("view reshape", view=True)
def reshape(x: Tensor, *sizes: Any, shape: Any = None) -> MaskedBatch:
    sizes = unwrap(sizes) if shape is None else shape
    return reshaped(shared(x, lanes_for(x)), [as_size(size) for size in sizes])


@rule("view_as reshape_as", view=True)
def reshape_as(x: MaskedBatch, other: Tensor) -> MaskedBatch:
    return reshaped(x, sizes_of(other))


@rule("flatten ravel", view=True)
def flatten(x: MaskedBatch, start_dim: int = 0, end_dim: int = -1) -> Any:
    sizes = x._sizes() or [1]
    start, end = normal_dim(start_dim, len(sizes)), normal_dim(end_dim, len(sizes)) + 1
    if start >= end:
        return NotImplemented
    return reshaped(x, [*sizes[:start], numel(sizes[start:end]), *sizes[end:]])


@rule("unflatten", view=True)
def unflatten(x: MaskedBatch, dim: int, sizes: Sequence[Any]) -> Any:
    old = x._sizes()
    dim = normal_dim(dim, len(old))
    new = [as_size(size) for size in sizes]
    for index, size in enumerate(new):
        if isinstance(size, int) and size == -1:
            new[index] = _infer([old[dim]], new[:index] + new[index + 1 :])
    if not new or not same_size(numel(new), old[dim]):
        return NotImplemented
    return reshaped(x, [*old[:dim], *new, *old[dim + 1 :]])


@rule("expand broadcast_to", view=True)
def expand(x: Tensor, *shape: Any) -> MaskedBatch:
    sizes, old = [as_size(size) for size in unwrap(shape)], sizes_of(x)
    for dim in range(-len(sizes), 0):
        if isinstance(sizes[dim], int) and sizes[dim] == -1:
            sizes[dim] = old[dim]
    return expanded(x, sizes, lanes_for(x))


@rule("expand_as", view=True)
def expand_as(x: Tensor, other: Tensor) -> MaskedBatch:
    return expanded(x, sizes_of(other), lanes_for(x))
