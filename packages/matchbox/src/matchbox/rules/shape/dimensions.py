"""Ops that rearrange dimensions. Most only change which dimensions are marked dynamic."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import distinct_dims, make_static, normal_dim, reorder, row_dim, store_as
from matchbox.masked.packing import flat_values, from_flat, like, numel, shared
from matchbox.rules.operands.broadcasting import sizes_of
from matchbox.rules.spellings import spelled
from matchbox.rules.table import WIDE, unwrap
from matchbox.tracking import strides
from matchbox.values.base import lanes_for
from matchbox.values.layout import Size, same_size
from matchbox.values.number import Number, as_size


@lru_cache(1024)
def _permutation(axes: tuple[int, ...], dims: tuple[int, ...]) -> tuple[Any, Any, tuple[int, ...]]:
    """The new order of the rows' dimensions and of the dynamic ones, and where those end up."""
    if sorted(dims) != list(range(len(dims))):
        raise ValueError("The dimensions are not a permutation.")
    static = [1 + dim - sum(axis < dim for axis in axes) for dim in dims if dim not in axes]
    dynamic = [axes.index(dim) for dim in dims if dim in axes]
    return (
        static != sorted(static) and (0, *static),
        dynamic != sorted(dynamic) and dynamic,
        tuple(new for new, dim in enumerate(dims) if dim in axes),
    )


def _permuted(x: MaskedBatch, dims: Sequence[int]) -> MaskedBatch:
    static, dynamic, axes = _permutation(x._axes, tuple(dims))
    rows, layout = x._rows.permute(static) if static else x._rows, x._layout
    if dynamic:
        rows, layout = reorder(rows, layout, dynamic)
    return wrap(rows, layout, axes)


@spelled("permute", view=True)
def permute(x: MaskedBatch, *order: Any, dims: Any = None) -> Any:
    dims = [normal_dim(dim, x._rank) for dim in (unwrap(order) if dims is None else dims)]
    return _permuted(x, dims) if len(dims) == x._rank else NotImplemented


@spelled("transpose swapaxes swapdims", view=True)
def transpose(x: MaskedBatch, dim0: int, dim1: int) -> MaskedBatch:
    dims = list(range(x._rank))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return _permuted(x, dims)


@spelled("movedim moveaxis", view=True)
def movedim(x: MaskedBatch, source: Any, destination: Any) -> MaskedBatch:
    sources, targets = (distinct_dims(unwrap((dims,)), x._rank) for dims in (source, destination))
    dims = [dim for dim in range(x._rank) if dim not in sources]
    for target, dim in sorted(zip(targets, sources, strict=True)):
        dims.insert(target, dim)
    return _permuted(x, dims)


@spelled("t", Tensor.T.__get__, view=True)  # type: ignore[attr-defined]
def matrix_transpose(x: MaskedBatch) -> Any:
    return _permuted(x, range(x._rank)[::-1]) if x._rank <= 2 else NotImplemented


@spelled(Tensor.mT.__get__, view=True)  # type: ignore[attr-defined]
def last_two_transposed(x: MaskedBatch) -> MaskedBatch:
    return transpose(x, -2, -1)


@spelled("adjoint", Tensor.mH.__get__, view=True)  # type: ignore[attr-defined]
def adjoint(x: MaskedBatch) -> Any:
    return NotImplemented if x.is_complex() else transpose(x, -2, -1)


@spelled("contiguous", view=True)
def contiguous(x: MaskedBatch, *, memory_format: Any = torch.contiguous_format) -> Any:
    if memory_format is torch.preserve_format:
        return NotImplemented
    if memory_format is not torch.contiguous_format:
        torch.empty([0] * x._rank, memory_format=memory_format)  # Raises for the wrong rank.
    elif strides.is_contiguous(x):
        return x
    x = x._narrow(lanes_for(x))
    return like(x, x._rows.contiguous())


WIDE.add(Tensor.contiguous)  # A narrowed batch has forgotten what it is a view of.


@spelled("unsqueeze", view=True)
def unsqueeze(x: MaskedBatch, dim: int) -> MaskedBatch:
    dim = normal_dim(dim, x._rank + 1)
    axes = tuple([axis + (axis >= dim) for axis in x._axes])
    return wrap(x._rows.unsqueeze(row_dim(x, dim)), x._layout, axes)


def without(x: MaskedBatch, rows: Tensor, dims: Sequence[int]) -> MaskedBatch:
    """A batch like `x`, from rows that have lost the static dimensions `dims`."""
    return wrap(rows, x._layout, tuple(a - sum(dim < a for dim in dims) for a in x._axes))


@spelled("squeeze", view=True)
def squeeze(x: MaskedBatch, dim: Any = None, *more: int) -> MaskedBatch:
    sizes, dim = x._sizes(), (dim, *more) if more else dim
    asked = range(len(sizes)) if dim is None else [dim] if isinstance(dim, int) else dim
    dims = distinct_dims(asked, len(sizes))
    dims = [d for d in dims if (np.any(sizes[d] == 1) if d in x._axes else sizes[d] == 1)]
    for d in dims:
        x = make_static(x, d)  # Raises if only some examples would lose the dimension.
    return without(x, x._rows.squeeze([row_dim(x, d) for d in dims]), dims)


def at_least(x: MaskedBatch, rank: int) -> MaskedBatch:
    while x._rank < rank:
        x = unsqueeze(x, 2 if x._rank == 2 else 0)
    return x


@spelled("atleast_1d atleast_2d atleast_3d", view=True, generic=True)
def atleast(op: Any, x: MaskedBatch) -> MaskedBatch:
    return at_least(x, int(op.__name__[-2]))


def sizes_for(x: Tensor, given: Sequence[Any]) -> list[Size]:
    """Sizes as the user gave them. One that `x` has is its own array, so `is` can compare it."""
    sizes = list(given)
    for dim, size in enumerate(sizes):
        if type(size) is int:
            continue
        known = x._layout.lists if isinstance(x, MaskedBatch) else []
        if type(size) is Number and size._numbers in known and type(size._numbers[0]) is int:
            sizes[dim] = x._layout.sizes[known.index(size._numbers)]  # type: ignore[attr-defined]
        else:
            sizes[dim] = as_size(size)
    return sizes


def _outline(sizes: Sequence[Size]) -> tuple[list[int], list[Size]]:
    """The products of the static sizes before, between and after the dynamic ones, and those."""
    static, dynamic = [1], []
    for size in sizes:
        if isinstance(size, int):
            static[-1] *= size
        else:
            static.append(1)
            dynamic.append(size)
    return static, dynamic  # type: ignore[return-value]


def reshaped(x: MaskedBatch, sizes: list[Size]) -> MaskedBatch:
    # Where all examples agree on a size, the user holds it as a plain number.
    uneven = [a for a, (low, high) in zip(x._axes, x._layout.ranges, strict=True) if low < high]
    if sum(not isinstance(size, int) for size in sizes) <= len(uneven) < len(x._axes):
        x = store_as(x, uneven)
    old, layout = x._sizes(), x._layout
    for dim, size in enumerate(sizes):
        if isinstance(size, int) and size < 0:
            sizes[dim] = _infer(old, size, sizes[:dim] + sizes[dim + 1 :])
    (before, own), (after, wanted) = _outline(old), _outline(sizes)
    if before == after and all(map(same_size, own, wanted)):
        static = [size for size in sizes if isinstance(size, int)]
        axes = tuple([dim for dim, size in enumerate(sizes) if not isinstance(size, int)])
        return wrap(x._rows.reshape(layout.total, *static), layout, axes)
    if not same_size(numel(old), numel(sizes)):
        raise ValueError("The new shape has another number of elements.")
    return from_flat(flat_values(x), sizes, x._lanes)


def _infer(old: list[Size], given: int, known: list[Size]) -> Size:
    """The size that -1 stands for. It is static if the dynamic sizes cancel."""
    if given != -1 or not all(size > 0 if isinstance(size, int) else size.all() for size in known):
        raise ValueError("A size is negative, or -1 is ambiguous.")
    size = numel(old) // numel(known)
    if isinstance(size, int) or isinstance(numel(known), int) or (size != size[0]).any():
        return size
    return int(size[0])


@lru_cache(1024)
def _regrouping(axes: tuple[int, ...], static: tuple[int, ...], new: tuple[Any, ...]) -> Any:
    """The static sizes and axes after a reshape that keeps the dynamic dimensions, or `None`.

    `None` in `new` stands for the next of them. The answer holds for any lengths but 0.
    """
    if len(axes) == 1 and None not in new:
        new = tuple(None if size == -1 else size for size in new)
    known = [size for size in new if size is not None and size != -1]
    if new.count(None) != len(axes) or new.count(-1) > 1 or min(known, default=1) < 1:
        return None
    new = tuple(math.prod(static) // math.prod(known) if size == -1 else size for size in new)
    old: list[Any] = list(static)
    for axis in axes:
        old.insert(axis, None)
    if _outline(old)[0] != _outline(new)[0]:
        return None
    return [s for s in new if s is not None], tuple(d for d, s in enumerate(new) if s is None)


def _regrouped(x: MaskedBatch, given: Sequence[Any]) -> MaskedBatch | None:
    """The reshapes that every layer makes, such as splitting heads, with little host time."""
    layout, rows, new = x._layout, x._rows, list(given)
    lists = iter(layout.lists)
    for dim, size in enumerate(given):
        if type(size) is Number and size._numbers == next(lists, None):
            if type(size._numbers[0]) is not int:
                return None
            new[dim] = None
        elif type(size) is not int:
            return None
    plan = _regrouping(x._axes, rows.shape[1:], tuple(new))
    if plan is None or (-1 in new and None in new and any(low == 0 for low, _ in layout.ranges)):
        return None
    return wrap(rows.reshape(layout.total, *plan[0]), layout, plan[1])


@spelled("view reshape", view=True)
def reshape(x: Tensor, *given: Any, shape: Any = None, size: Any = None, dtype: Any = None) -> Any:
    given = unwrap(given or (shape if shape is not None else size if dtype is None else dtype,))
    x = x if isinstance(x, MaskedBatch) else shared(x, lanes_for(x))
    if not given or type(given[0]) is not torch.dtype:
        out = _regrouped(x, given)
        return reshaped(x, sizes_for(x, given)) if out is None else out
    if given[0].itemsize != x.dtype.itemsize and (not x._rank or x._rank - 1 in x._axes):
        return NotImplemented
    rows = x._rows.view(*given)
    return x if rows.dtype == x.dtype and not x.requires_grad else like(x, rows)


@spelled("view_as reshape_as", view=True)
def reshape_as(x: Tensor, other: Tensor) -> MaskedBatch:
    return reshaped(shared(x, lanes_for(x)), sizes_of(other))


@spelled("flatten ravel", view=True)
def flatten(x: MaskedBatch, start_dim: int = 0, end_dim: int = -1) -> Any:
    sizes = x._sizes() or [1]
    start, end = normal_dim(start_dim, len(sizes)), normal_dim(end_dim, len(sizes)) + 1
    if start >= end:
        return NotImplemented
    return reshaped(x, [*sizes[:start], numel(sizes[start:end]), *sizes[end:]])


@spelled("unflatten", view=True)
def unflatten(x: Tensor, dim: int, sizes: Sequence[Any]) -> Any:
    x = shared(x, lanes_for(x))
    old = x._sizes()
    dim = normal_dim(dim, len(old))
    new = sizes_for(x, sizes)
    for index, size in enumerate(new):
        if isinstance(size, int) and size < 0:
            new[index] = _infer([old[dim]], size, new[:index] + new[index + 1 :])
    if not new or not same_size(numel(new), old[dim]):
        return NotImplemented
    return reshaped(x, [*old[:dim], *new, *old[dim + 1 :]])


@spelled("real imag view_as_real view_as_complex conj", view=True, generic=True)
def complex_view(op: Any, x: MaskedBatch) -> Any:
    if op is torch.view_as_complex and (not x._rank or x._rank - 1 in x._axes):
        return NotImplemented
    rows = op(x._rows.contiguous() if op is torch.view_as_complex else x._rows)
    return x if rows is x._rows else like(x, rows)


for _name in ("real", "imag"):
    spelled(getattr(Tensor, _name).__get__, view=True)(partial(complex_view, getattr(torch, _name)))
