"""`cat`, `stack` and their relatives."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import conform, normal_dim, row_dim
from matchbox.masked.gathering import take
from matchbox.masked.packing import like, shared
from matchbox.rules.shape.dimensions import at_least, unsqueeze
from matchbox.rules.table import UncoveredError, decline_if, rule
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.base import lanes_for
from matchbox.values.layout import Layout, index_tensor, same_size
from matchbox.values.lists import UnevenList


def _batches(tensors: Sequence[Tensor], lanes: Lanes) -> list[MaskedBatch]:
    """The items as batches. One of an `UnevenList` holds only the examples that have it."""
    entries = tensors._entries if isinstance(tensors, UnevenList) else [(lanes, x) for x in tensors]
    return [shared(x, part)._narrow(part) for part, x in entries]


@rule(torch.cat, torch.concat, torch.concatenate)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    if not isinstance(tensors, UnevenList) and len(tensors) == 2 and _is_start(*tensors):
        x: Any = tensors[1]
        normal_dim(dim, x._rank)
        return like(x, x._rows.clone(memory_format=torch.contiguous_format))
    lanes = lanes_for(tensors)
    return _cat(_batches(tensors, lanes), dim, lanes)


def _is_start(first: Any, x: Any) -> bool:
    """Whether a batch is added to `torch.tensor([])`, with which a cache starts."""
    if type(first) is not Tensor or type(x) is not MaskedBatch or first.shape != (0,):
        return False
    return first.dtype == x.dtype and first.device == x.device and not first.requires_grad


def _cat(batches: list[MaskedBatch], dim: int, lanes: Lanes) -> Any:
    rank = max(x._rank for x in batches)
    dim = normal_dim(dim, rank)
    # An item of shape (0,) joins any rank, and counts only towards the dtype.
    empty = [x._rows.flatten() for x in batches if x._rank == 1 < rank and not x._rows.numel()]
    if empty:
        batches = [x for x in batches if x._rank != 1 or x._rows.numel()]
    if any(dim in x._axes or x._layout.lanes.count != lanes.count for x in batches):
        first, *_ = batches = conform(batches, [dim])
        layouts, device = tuple(x._layout for x in batches), first._rows.device
        which = first._axes.index(dim)

        def plan() -> tuple[Layout, Tensor]:
            layout, index = _joined(layouts, which, lanes)
            return layout, index_tensor(index, device)

        layout, index = first._layout.memo(("cat", layouts, which, lanes, device), plan)
        rows = torch.cat([x._rows for x in batches] + empty)
        return wrap(rows.index_select(0, index), layout, first._axes)
    first, *rest = batches = conform(batches)
    if not all(x._layout.matches(first._layout) for x in rest):
        raise UncoveredError
    return like(first, torch.cat([x._rows for x in batches] + empty, row_dim(first, dim)))


def _joined(parts: Sequence[Layout], which: int, lanes: Lanes) -> tuple[Layout, Ints]:
    """The layout of parts joined along a dynamic dimension, and where its rows come from."""
    sizes = np.zeros((len(parts[0].sizes), lanes.count), np.int64)
    seen = np.zeros(lanes.count, np.bool_)
    places = []
    for part in parts:
        own = lanes.positions(part.lanes)
        coords = list(part.coords)
        coords[which] = coords[which] + sizes[which, own][part.owners]
        places.append((own[part.owners], *coords))
        for dim, size in enumerate(part.sizes):
            if dim == which:
                sizes[dim, own] += size
            elif same_size(sizes[dim, own][seen[own]], size[seen[own]]):
                sizes[dim, own] = size
            else:
                raise ValueError("The sizes differ in another dimension.")
        seen[own] = True
    if not seen.all():
        raise ValueError("An example has nothing to join.")
    layout = Layout.of(lanes, list(sizes))
    owners, *coords = map(np.concatenate, zip(*places, strict=True))
    index = np.empty(layout.total, np.int64)
    index[layout.locate(owners, coords)] = np.arange(layout.total)
    return layout, index


@rule(torch.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lanes = lanes_for(tensors)
    packed = tensors._packed if isinstance(tensors, UnevenList) else None
    if packed and type(x := packed.value) is MaskedBatch and not x._axes and packed.counts.all():
        axes = (normal_dim(dim, x._rank + 1),)
        return wrap(packed.in_order(), Layout.of(lanes, [packed.counts]), axes)
    first, *_ = batches = _batches(tensors, lanes)
    dim = normal_dim(dim, first._rank + 1)
    if any(x._rank != first._rank for x in batches):
        raise UncoveredError
    if not isinstance(tensors, UnevenList):
        first, *rest = batches = conform(batches)
        if not all(x._layout.matches(first._layout) for x in rest):
            raise UncoveredError
        rows = torch.stack([x._rows for x in batches], row_dim(first, dim))
        return wrap(rows, first._layout, tuple(axis + (axis >= dim) for axis in first._axes))
    if any(x._axes for x in batches):
        return _cat([unsqueeze(x, dim) for x in batches], dim, lanes)
    # The usual end of a recurrent loop: each step has one row for each example still running.
    owners = np.concatenate([x._lanes.ids for x in batches])
    lengths = np.bincount(owners, minlength=lanes.total)[lanes.ids]
    if not lengths.all():
        raise UncoveredError
    rows = take(torch.cat([x._rows for x in batches]), owners.argsort(kind="stable"))
    return wrap(rows, Layout.of(lanes, [lengths]), (dim,))


@rule(torch.hstack, torch.vstack, torch.row_stack, torch.dstack, torch.column_stack, with_op=True)
def stack_by_name(op: Any, tensors: Sequence[Tensor]) -> Any:
    lanes, name = lanes_for(tensors), op.__name__
    batches = _batches(tensors, lanes)
    if name == "column_stack":
        batches = [unsqueeze(at_least(x, 1), 1) if x._rank < 2 else x for x in batches]
    rank, dim = {"hstack": (1, 1), "column_stack": (2, 1), "dstack": (3, 2)}.get(name, (2, 0))
    batches = [at_least(x, rank) for x in batches]
    decline_if(isinstance(tensors, UnevenList) and len({x._rank for x in batches}) > 1)
    return _cat(batches, min(dim, batches[0]._rank - 1), lanes)
