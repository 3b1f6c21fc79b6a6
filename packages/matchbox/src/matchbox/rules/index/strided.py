"""`stride` and `as_strided`, from the strides that the loop's tensors would have.

An example has no memory of its own, so `as_strided` may reach only the elements of its argument.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.packing import from_flat, narrowed
from matchbox.rules.index.selections import Index, along
from matchbox.rules.operands.sizes import host_bound
from matchbox.rules.table import decline_if, rule
from matchbox.state.lanes import Ints, Lanes
from matchbox.tracking import strides
from matchbox.values.base import lanes_for
from matchbox.values.layout import Layout, Size, index_tensor
from matchbox.values.number import from_size


def _strides(x: MaskedBatch, lanes: Lanes) -> Ints:
    """A column for each example."""
    ask: Any = strides.ask
    found = ask(Tensor.stride, [x], lanes)
    decline_if(None in found or not x.dim() or not lanes)
    return np.array(found, np.int64).T


def _table(sizes: Sequence[Size], lanes: Lanes) -> Ints:
    return np.array([np.full(lanes.count, size) for size in sizes], np.int64)


# They are wide because a narrowed batch has forgotten what it is a view of.
@rule(Tensor.stride, wide=True)
def stride(x: MaskedBatch, /, dim: int | None = None) -> Any:
    lanes = lanes_for(x)
    own = tuple(from_size(steps, lanes) for steps in _strides(x, lanes))
    return own if dim is None else own[dim]


@rule("as_strided", view=True, wide=True)
def as_strided(x: MaskedBatch, size: Any, stride: Any, storage_offset: Any = None) -> Any:
    decline_if(type(x) is not MaskedBatch or storage_offset is not None or len(size) != len(stride))
    lanes = lanes_for(x)
    old_steps, x = _strides(x, lanes), narrowed(x, lanes)
    sizes = [host_bound(each) for each in size]
    old, new = _table(x._sizes(), lanes), _table(sizes, lanes)
    steps = _table([host_bound(each) for each in stride], lanes)
    decline_if(not sizes or (new < 1).any() or (steps < 0).any() or _overlaps(old, old_steps))
    while _keeps_last(old, old_steps, new, steps):  # Then it needs no index.
        old, old_steps, new, steps = old[:-1], old_steps[:-1], new[:-1], steps[:-1]
    out = Layout.of(lanes, list(new))
    offsets = sum(own * step[out.owners] for own, step in zip(out.coords, steps, strict=True))
    indices = {
        dim: Index(from_flat(index_tensor(own, x.device), sizes[: len(new)], lanes), trusted=True)
        for dim, own in enumerate(_positions(offsets, out.owners, old, old_steps))
    }
    return along(x, indices, lanes).read(x)


def _keeps_last(old: Ints, old_steps: Ints, new: Ints, steps: Ints) -> bool:
    """Whether the last dimension stays as it is, and every other stride spans whole lines of it."""
    if min(len(old), len(new)) < 2 or (old[-1] != new[-1]).any():
        return False
    others = np.concatenate([(old_steps * (old > 1))[:-1], (steps * (new > 1))[:-1]])
    return bool(
        (steps[-1] == old_steps[-1]).all()
        and not (others % np.maximum(old[-1] * steps[-1], 1)).any()
    )


def _overlaps(sizes: Ints, steps: Ints) -> bool:
    """Whether two elements may share their memory, as after `expand`, or there are none."""
    order = steps.argsort(0, kind="stable")
    sizes, steps = np.take_along_axis(sizes, order, 0), np.take_along_axis(steps, order, 0)
    reach = (sizes - 1) * steps
    return bool((sizes < 1).any() or ((steps <= reach.cumsum(0) - reach) & (sizes > 1)).any())


def _positions(offsets: Any, owners: Ints, sizes: Ints, steps: Ints) -> Ints:
    """For each dimension, the position of the element at each offset in its owner's memory."""
    found, places = np.zeros((len(sizes), len(owners)), np.int64), np.arange(len(owners))
    for dims in (-steps).argsort(0):  # The longest stride first.
        size, step = (table[dims[owners], owners] for table in (sizes, steps))
        found[dims[owners], places] = own = np.minimum(offsets // np.maximum(step, 1), size - 1)
        offsets = offsets - own * step
    decline_if(offsets.any())
    return found
