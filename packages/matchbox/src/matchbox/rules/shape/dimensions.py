"""Ops that count, reorder, add or drop dimensions. Most only change which are marked dynamic."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import distinct_dims, make_static, normal_dim, reorder, row_dim
from matchbox.masked.packing import like
from matchbox.rules.table import UncoveredError, decline_if, op_name, rule, unwrap
from matchbox.tracking import strides
from matchbox.values.base import lanes_for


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


@rule("permute", view=True)
def permute(x: MaskedBatch, *order: Any, dims: Any = None) -> Any:
    dims = [normal_dim(dim, x._rank) for dim in (unwrap(order) if dims is None else dims)]
    if len(dims) != x._rank:
        raise UncoveredError
    return _permuted(x, dims)


@rule("transpose swapaxes swapdims", view=True)
def transpose(x: MaskedBatch, dim0: int, dim1: int) -> MaskedBatch:
    if len(x._axes) < 2 and type(dim0) is type(dim1) is int:
        kernel, dims, axes = _transposition(x._axes, x._rank, dim0, dim1)
        return wrap(x._rows if kernel is None else kernel(x._rows, *dims), x._layout, axes)
    return _permuted(x, _swapped(x._rank, dim0, dim1))


def _swapped(rank: int, dim0: int, dim1: int) -> tuple[int, ...]:
    dims = list(range(rank))
    dims[dim0], dims[dim1] = dims[dim1], dims[dim0]
    return tuple(dims)


@lru_cache(1024)
def _transposition(axes: tuple[int, ...], rank: int, dim0: int, dim1: int) -> tuple[Any, Any, Any]:
    """The op on the rows, if one is needed, its arguments and the new dynamic dimensions."""
    static, _, axes = _permutation(axes, _swapped(rank, dim0, dim1))
    moved = [dim for dim, old in enumerate(static or ()) if dim != old]
    if len(moved) == 2:
        return Tensor.transpose, moved, axes
    return Tensor.permute if static else None, static, axes


@rule("movedim moveaxis", view=True)
def movedim(x: MaskedBatch, source: Any, destination: Any) -> MaskedBatch:
    sources, targets = (distinct_dims(unwrap((dims,)), x._rank) for dims in (source, destination))
    dims = [dim for dim in range(x._rank) if dim not in sources]
    for target, dim in sorted(zip(targets, sources, strict=True)):
        dims.insert(target, dim)
    return _permuted(x, dims)


@rule("t", Tensor.T.__get__, view=True)  # type: ignore[attr-defined]
def matrix_transpose(x: MaskedBatch) -> Any:
    decline_if(x._rank > 2)
    return _permuted(x, range(x._rank)[::-1])


@rule(Tensor.mT.__get__, view=True)  # type: ignore[attr-defined]
def last_two_transposed(x: MaskedBatch) -> MaskedBatch:
    return transpose(x, -2, -1)


@rule("adjoint", Tensor.mH.__get__, view=True)  # type: ignore[attr-defined]
def adjoint(x: MaskedBatch) -> Any:
    decline_if(x.is_complex())
    return transpose(x, -2, -1)


# It is wide because a narrowed batch has forgotten what it is a view of.
@rule("contiguous", view=True, wide=True)
def contiguous(x: MaskedBatch, /, *, memory_format: Any = torch.contiguous_format) -> Any:
    if memory_format is torch.preserve_format:
        raise UncoveredError
    if memory_format is not torch.contiguous_format:
        torch.empty([0] * x._rank, memory_format=memory_format)  # Raises for the wrong rank.
    elif strides.is_contiguous(x):
        return x
    x = x._narrow(lanes_for(x))
    return like(x, x._rows.contiguous())


@rule("unsqueeze", view=True)
def unsqueeze(x: MaskedBatch, dim: int) -> MaskedBatch:
    dim = normal_dim(dim, x._rank + 1)
    axes = tuple([axis + (axis >= dim) for axis in x._axes])
    return wrap(x._rows.unsqueeze(row_dim(x, dim)), x._layout, axes)


def without(x: MaskedBatch, rows: Tensor, dims: Sequence[int]) -> MaskedBatch:
    """A batch like `x`, from rows that have lost the static dimensions `dims`."""
    return wrap(rows, x._layout, tuple(a - sum(dim < a for dim in dims) for a in x._axes))


@rule("squeeze", view=True)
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


@rule("atleast_1d atleast_2d atleast_3d", view=True, with_op=True)
def atleast(op: Any, x: MaskedBatch) -> MaskedBatch:
    return at_least(x, int(op.__name__[-2]))


@rule("dim numel", with_op=True)
def count(op: Any, input: MaskedBatch) -> Any:
    """Other spellings of what a batch answers itself, such as `ndimension` and `torch.numel`."""
    return getattr(MaskedBatch, op_name(op))(input)
