"""Reshapes, and views as another dtype. Rows move only if the dynamic dimensions change."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import normal_dim, store_as
from matchbox.masked.packing import flat_values, from_flat, like, numel
from matchbox.rules.operands.broadcasting import as_batch, sizes_of
from matchbox.rules.operands.sizes import host_bound
from matchbox.rules.table import UncoveredError, decline_if, rule, unwrap
from matchbox.values.layout import Size, same_size
from matchbox.values.number import Number

_INT = frozenset({int})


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
            sizes[dim] = host_bound(size)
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
    sizes = _inferred(sizes, old)
    (before, own), (after, wanted) = _outline(old), _outline(sizes)
    if before == after and all(map(same_size, own, wanted)):
        static = [size for size in sizes if isinstance(size, int)]
        axes = tuple([dim for dim, size in enumerate(sizes) if not isinstance(size, int)])
        return wrap(x._rows.reshape(layout.total, *static), layout, axes)
    if not same_size(numel(old), numel(sizes)):
        raise ValueError("The new shape has another number of elements.")
    return from_flat(flat_values(x), sizes, x._lanes)


def _inferred(sizes: list[Size], old: list[Size]) -> list[Size]:
    """`sizes` with -1 worked out from the old ones. It is static if the dynamic sizes cancel."""
    for dim, size in enumerate(sizes):
        if isinstance(size, int) and size < 0:
            known = sizes[:dim] + sizes[dim + 1 :]
            if size != -1 or not all(n > 0 if isinstance(n, int) else n.all() for n in known):
                raise ValueError("A size is negative, or -1 is ambiguous.")
            size = numel(old) // numel(known)
            if isinstance(size, int) or isinstance(numel(known), int) or (size != size[0]).any():
                sizes[dim] = size
            else:
                sizes[dim] = int(size[0])
    return sizes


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
    layout, rows = x._layout, x._rows
    if not x._axes and _INT.issuperset(map(type, given)) and layout.lanes.count and 0 not in given:
        return wrap(rows.reshape(layout.lanes.count, *given), layout)
    new = list(given)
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


@rule("view reshape", view=True)
def reshape(
    x: Tensor, /, *given: Any, shape: Any = None, size: Any = None, dtype: Any = None
) -> Any:
    given = unwrap(given or (shape if shape is not None else size if dtype is None else dtype,))
    x = x if type(x) is MaskedBatch else as_batch(x)
    if not given or type(given[0]) is not torch.dtype:
        out = _regrouped(x, given)
        return reshaped(x, sizes_for(x, given)) if out is None else out
    if given[0].itemsize != x.dtype.itemsize and (not x._rank or x._rank - 1 in x._axes):
        raise UncoveredError
    rows = x._rows.view(*given)
    return x if rows.dtype == x.dtype and not x.requires_grad else like(x, rows)


@rule("view_as reshape_as", view=True)
def reshape_as(x: Tensor, other: Tensor) -> MaskedBatch:
    return reshaped(as_batch(x), sizes_of(other))


@rule("flatten ravel", view=True)
def flatten(x: MaskedBatch, start_dim: int = 0, end_dim: int = -1) -> Any:
    sizes = x._sizes() or [1]
    start, end = normal_dim(start_dim, len(sizes)), normal_dim(end_dim, len(sizes)) + 1
    if start >= end:
        raise UncoveredError
    return reshaped(x, [*sizes[:start], numel(sizes[start:end]), *sizes[end:]])


@rule("unflatten", view=True)
def unflatten(x: Tensor, dim: int, sizes: Sequence[Any]) -> Any:
    x = as_batch(x)
    old = x._sizes()
    dim = normal_dim(dim, len(old))
    new = _inferred(sizes_for(x, sizes), [old[dim]])
    decline_if(not new or not same_size(numel(new), old[dim]))
    return reshaped(x, [*old[:dim], *new, *old[dim + 1 :]])


@rule("real imag view_as_real view_as_complex conj", view=True, with_op=True)
def complex_view(op: Any, x: MaskedBatch) -> Any:
    decline_if(op is torch.view_as_complex and (not x._rank or x._rank - 1 in x._axes))
    rows = op(x._rows.contiguous() if op is torch.view_as_complex else x._rows)
    return x if rows is x._rows else like(x, rows)


for _name in ("real", "imag"):
    rule(getattr(Tensor, _name).__get__, view=True)(partial(complex_view, getattr(torch, _name)))
