"""Broadcasting as a view. Along a static dimension nothing is copied."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from matchbox import upcalls
from matchbox.masked import MaskedBatch, wrap
from matchbox.rules.operands.broadcasting import broadcast_sizes, expanded, same_shape, sizes_of
from matchbox.rules.shape.reshapes import sizes_for
from matchbox.rules.table import rule, unwrap
from matchbox.state.lanes import Lanes
from matchbox.values.base import lanes_for
from matchbox.values.layout import Size, same_size
from matchbox.values.number import Number, as_size, from_size


def _stretched(x: Tensor, sizes: list[Size]) -> MaskedBatch:
    if isinstance(x, MaskedBatch) and (extra := len(sizes) - x._rank) >= 0:
        axes = tuple([axis + extra for axis in x._axes])
        static = [size for dim, size in enumerate(sizes) if dim not in axes]
        own = map(same_size, [sizes[axis] for axis in axes], x._layout.sizes)
        if all(own) and all(isinstance(size, int) and size >= 0 for size in static):
            rows = x._rows[(slice(None), *[None] * extra)] if extra else x._rows
            return wrap(rows.expand(-1, *static), x._layout, axes)  # type: ignore[arg-type]
    if isinstance(x, Number) or any(isinstance(size, int) and size < 0 for size in sizes):
        raise ValueError("A size is negative.")
    return expanded(x, sizes, lanes_for(x))


@rule("expand broadcast_to", view=True)
def expand(x: Tensor, /, *shape: Any, size: Any = None) -> MaskedBatch:
    sizes, old = sizes_for(x, unwrap(shape) if size is None else size), sizes_of(x)
    for dim in range(-len(sizes), 0):
        if isinstance(sizes[dim], int) and sizes[dim] == -1:
            sizes[dim] = old[dim]
    return _stretched(x, sizes)


@rule("expand_as", view=True)
def expand_as(x: Tensor, other: Tensor) -> MaskedBatch:
    return _stretched(x, sizes_of(other))


def _shape(x: Any) -> list[Size]:
    if not isinstance(x, Tensor) or isinstance(x, Number):
        raise TypeError("An argument is not a tensor.")
    return [as_size(size) for size in x.shape]


def _view(x: Tensor, sizes: Sequence[Size], lanes: Lanes) -> Any:
    if same_shape(_shape(x), sizes):
        return x
    return upcalls.dispatch(Tensor.expand, (x, [from_size(size, lanes) for size in sizes]), {})


# Each result of these two is a view of its own argument. An ordinary rule may get copies of the
# arguments, so these call other ops instead, and the dispatcher links the views.
@rule(torch.broadcast_tensors, composite=True)
def broadcast_tensors(lanes: Lanes, *tensors: Tensor) -> Any:
    sizes = broadcast_sizes([_shape(x) for x in tensors])
    return tuple(_view(x, sizes, lanes) for x in tensors)


@rule(torch.meshgrid, composite=True)
def meshgrid(lanes: Lanes, *given: Any, indexing: str | None = None) -> Any:
    tensors = unwrap(given)
    lengths = [length for (length,) in map(_shape, tensors)]
    if indexing not in (None, "ij", "xy") or len({(x.dtype, x.device) for x in tensors}) != 1:
        raise ValueError("The arguments do not make a grid.")
    dims = list(range(len(tensors)))
    if indexing == "xy":
        dims[:2] = dims[1::-1]
    keys = [tuple(slice(None) if dim == own else None for dim in range(len(dims))) for own in dims]
    sizes = [lengths[dim] for dim in dims]
    return tuple(_view(x[key], sizes, lanes) for x, key in zip(tensors, keys, strict=True))
