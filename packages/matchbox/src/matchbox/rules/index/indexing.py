"""Reading and assigning by position, slice, tensor or mask, relative to the example's sizes."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.axes import normal_dim
from matchbox.masked.gathering import repeatable
from matchbox.masked.packing import like
from matchbox.rules.index import stepping
from matchbox.rules.index.keys import (
    INTEGERS,
    check_mask,
    coordinates,
    is_basic,
    is_mask,
    items_of,
    position,
    selected,
    sliced,
    to_size,
)
from matchbox.rules.index.scalars import at_scalars
from matchbox.rules.index.selections import WHOLE, Run, Selection, along, fitted
from matchbox.rules.operands.broadcasting import as_batch, same_shape, sizes_of
from matchbox.rules.operands.sizes import host_bound
from matchbox.rules.table import UncoveredError, decline_if, named, rule
from matchbox.state.lanes import Lanes
from matchbox.values.base import is_constant, lanes_for
from matchbox.values.layout import Layout, index_tensor
from matchbox.values.number import Number


def _by_key(x: Tensor, lanes: Lanes, key: Any) -> Selection:
    return selected(x, key, lanes)


def _by_position(x: Tensor, lanes: Lanes, dim: int, index: Any) -> Selection:
    dim = normal_dim(dim, x.dim())
    if type(index) is int:
        return selected(x, (*[WHOLE] * dim, index), lanes)
    return along(x, {dim: position(index, sizes_of(x)[dim], x.device)}, lanes)


def _by_run(x: Tensor, lanes: Lanes, dim: int, start: Any, length: Any) -> Selection:
    dim = normal_dim(dim, x.dim())
    size, start, length = sizes_of(x)[dim], host_bound(start), host_bound(length)
    start = to_size(start + size * (start < 0))
    if np.any((start < 0) | (length < 0) | (start + length > size)):
        raise IndexError("A run is out of range.")
    return along(x, {dim: Run(start, length)}, lanes)


# For each op that picks by position: what it picks, given `(x, lanes, *arguments)`.
LOCATORS: dict[Any, Callable[..., Selection]] = {}
LOCATORS[Tensor.__getitem__] = _by_key
LOCATORS |= dict.fromkeys(named("select"), _by_position) | dict.fromkeys(named("narrow"), _by_run)


def locate(op: Any, x: Tensor, lanes: Lanes, /, *args: Any, **kwargs: Any) -> Selection:
    """What an op of `LOCATORS` reads for `lanes`, among the rows of all the examples of `x`."""
    return among_all(LOCATORS[op], x, lanes, args, kwargs)


def among_all(
    find: Callable[..., Selection],
    x: Tensor,
    lanes: Lanes,
    args: Any,
    kwargs: Any,
    widen: bool = False,
) -> Selection:
    """`find(x, lanes, ...)`, though `x` may hold more examples than `lanes`.

    With `widen`, the selection is for all of them if it then needs no gather.
    """
    if find is _by_key and (direct := at_scalars(x, args[0], lanes)):
        return direct
    if not isinstance(x, MaskedBatch) or x._layout.lanes.are(lanes):
        selection = find(x, lanes, *args, **kwargs)
    else:
        layout, window = x._layout, x._layout.window(lanes)
        selection = find(wrap(x._rows.detach(), window, x._axes), lanes, *args, **kwargs)
        if not selection.indices:
            if widen and not kwargs and is_constant(args):
                with contextlib.suppress(IndexError):
                    whole = find(x, layout.lanes, *args)
                    if not whole.indices and not stepping.is_step(x, whole):
                        return whole
            own = window.index("rows", x._rows.device, lambda: layout.rows_of(lanes))
            return selection._replace(picked=(0,), indices=(own,), layout=layout.narrow(lanes))
    if selection.checked:
        return selection
    # These may be the user's own, who can change them before the backward pass.
    return selection._replace(indices=tuple(index.clone() for index in selection.indices))


@rule(*LOCATORS, with_op=True, view=True, wide=True)
def pick(op: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if type(x) is not MaskedBatch:
        decline_if(type(x) is Number)
        if op is Tensor.__getitem__:
            return getitem(x, *args)
        return LOCATORS[op](x, lanes_for((args, kwargs)), *args, **kwargs).read(x)
    lanes = lanes_for(x)
    widen = lanes.cohort.fork is x._layout.lanes.cohort.fork
    return read(x, among_all(LOCATORS[op], x, lanes, args, kwargs, widen), lanes)


def read(x: MaskedBatch, selection: Selection, lanes: Lanes) -> MaskedBatch:
    """A selection that `among_all` has made for these lanes."""
    held = x._layout.lanes
    if lanes.cohort.fork is not held.cohort.fork:  # Items read their owner's rows.
        return selection._replace(repeats=True).read(unused.lent(x._rows, held, lanes))
    if stepping.is_step(x, selection):
        return stepping.read(x, selection)
    if selection.layout.lanes.count < held.count:
        unused.watch(x._rows)
    return selection.read(x)


def window(x: MaskedBatch, key: tuple[Any, ...], lanes: Lanes) -> MaskedBatch | None:
    """`x[key]` for all the examples and a constant basic key, if no row moves. Not for a step."""
    held = x._layout.lanes
    if held.cohort.fork is not lanes.cohort.fork:
        return None
    if held is not lanes:
        held.require(lanes)
    rows, found = x._rows, _static_part(x, key) if x._axes else (key, ())
    if found is None:
        return None
    part = rows[WHOLE, *found[0]]
    return None if stepping.is_part(rows, part.numel()) else wrap(part, x._layout, found[1])


def _static_part(x: MaskedBatch, key: tuple[Any, ...]) -> tuple[Any, tuple[int, ...]] | None:
    """The key for a row, and the result's dynamic dimensions, if those are taken whole."""
    spare = x._rank - len(key) + key.count(None)
    if ... in key:
        at = key.index(...)
        key, spare = (*key[:at], *[WHOLE] * (spare + 1), *key[at + 1 :]), min(spare + 1, 0)
    if spare < 0 or ... in key:
        return None
    static, axes, dim, out = [], [], 0, 0
    for item in (*key, *[WHOLE] * spare):
        if item is None or dim not in x._axes:
            static.append(item)
        elif item == WHOLE:
            axes.append(out)
        else:
            return None
        dim, out = dim + (item is not None), out + (type(item) is not int)
    return static, tuple(axes)


def getitem(x: Tensor, key: Any) -> Any:
    """`x[key]` for another rule."""
    if isinstance(x, MaskedBatch):
        return selected(x, key, x._layout.lanes).read(x)
    if isinstance(key, MaskedBatch) and key.dtype in INTEGERS:
        return like(key, repeatable(x)[key._rows].to(x.dtype))
    lanes = lanes_for(key)
    return (at_scalars(x, key, lanes) or selected(x, key, lanes)).read(x)


def as_source(value: Any, x: Tensor) -> Tensor:
    """What is written to `x`, as a tensor. A number must fit the dtype of `x`."""
    if not isinstance(value, Tensor):
        return torch.scalar_tensor(value, dtype=x.dtype, device=x.device)
    if not isinstance(value, Number):
        return value
    numbers = np.array(value._numbers)
    finite = numbers[np.isfinite(numbers)] if x.is_floating_point() else numbers
    for extreme in (finite.min(initial=0), finite.max(initial=0)):
        torch.scalar_tensor(extreme.item(), dtype=x.dtype)  # Raises if it overflows.
    return wrap(index_tensor(numbers, x.device).to(x.dtype), Layout.of(value._lanes))


@rule(Tensor.__setitem__)
def assign(x: MaskedBatch, key: Any, value: Any) -> Any:
    """What `x` is after `x[key] = value`."""
    value = as_source(value, x)
    if not is_basic(key):
        if value.dtype != x.dtype or (value.device != x.device and value.dim()):
            raise UncoveredError
        if (filled := _fill_masked(x, items_of(key, x.dim(), x._lanes), value)) is not None:
            return filled
    return selected(x, key, x._lanes).written(x, value)


def _fill_masked(x: MaskedBatch, items: list[Any], value: Tensor) -> MaskedBatch | None:
    """Assign through one mask without counting its entries, if they all get the same value."""
    masks = [at for at, item in enumerate(items) if is_mask(item)]
    others = [item for item in items if not is_mask(item)]
    if len(masks) != 1 or not all(type(i) is int or type(i) is slice for i in others):
        return None
    (at,), mask = masks, items[masks[0]]
    after = sum(type(item) is slice for item in items[at:])
    if value.dim() > after or mask.device != x.device:
        return None
    selection = selected(x, (*items[:at], *[WHOLE] * mask.dim(), *items[at + 1 :]), x._lanes)
    old, sizes = selection.read(x), selection.sizes
    check_mask(mask, sizes[len(sizes) - after - mask.dim() :])
    mask = mask if mask.dim() else as_batch(mask)
    if after:
        mask = selected(mask, (..., *[None] * after), x._lanes).read(mask)
    flags, new = (fitted(t, sizes, old._layout, old._axes) for t in (mask, value))
    new = like(old, torch.where(flags, new.to(x.device), old._rows))
    return selection.written(x, new) if selection.basic or selection.indices else new


@rule("index_put")
def index_put(
    x: Tensor, indices: Sequence[Tensor], values: Tensor, accumulate: bool = False
) -> Any:
    x = as_batch(x)
    are_tensors = all(isinstance(t, Tensor) and type(t) is not Number for t in (*indices, values))
    decline_if(not indices or not are_tensors or values.dtype != x.dtype)
    selection = selected(x, tuple(indices), x._lanes)
    decline_if(values.dim() > len(selection.sizes) or (accumulate and not selection.indices))
    return selection.written(x, values, accumulate)


def _replace(x: Tensor, src: Tensor, dim: int, entry: Any) -> Any:
    x = as_batch(x)
    selection = along(x, {dim: entry}, x._lanes)
    decline_if(not same_shape(sizes_of(src), selection.sizes))
    return selection.written(x, as_batch(src))


@rule("slice_scatter")
def slice_scatter(
    x: Tensor, src: Tensor, dim: int = 0, start: Any = None, end: Any = None, step: Any = 1
) -> Any:
    dim = normal_dim(dim, x.dim())
    return _replace(x, src, dim, sliced(slice(start, end, step), sizes_of(x)[dim]))


@rule("select_scatter")
def select_scatter(x: Tensor, src: Tensor, dim: int, index: Any) -> Any:
    dim = normal_dim(dim, x.dim())
    return _replace(x, src, dim, position(index, sizes_of(x)[dim], x.device))


@rule("nonzero argwhere")
def nonzero(x: MaskedBatch, *, as_tuple: bool = False) -> Any:
    found: list[Any] = coordinates(x, x._rows.device)
    if as_tuple:
        return tuple(found)
    return like(found[0], torch.stack([index._rows for index in found], 1)[:, : x.dim()])
