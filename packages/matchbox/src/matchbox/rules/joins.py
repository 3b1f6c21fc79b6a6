"""Taking tensors apart along a dimension, and putting them together."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.lanes import Lanes
from matchbox.layout import Layout, same_size, spans
from matchbox.masked import MaskedBatch, wrap
from matchbox.number import Number
from matchbox.packing import like, make_dynamic, normal_dim, reorder, row_dim, shared, take
from matchbox.rules.shapes import unsqueeze, without
from matchbox.rules.table import rule
from matchbox.sequence import Steps
from matchbox.values import find, lanes_for


@rule("unbind", view=True)
def unbind(x: MaskedBatch, dim: int = 0) -> Any:
    dim = normal_dim(dim, x.dim())
    if dim not in x._axes:
        return tuple(without(x, rows, [dim]) for rows in x._rows.unbind(row_dim(x, dim)))
    which = x._axes.index(dim)
    lengths, positions = x._layout.sizes[which], x._layout.coords[which]
    others = [size for i, size in enumerate(x._layout.sizes) if i != which]
    axes = tuple(axis - (axis > dim) for axis in x._axes if axis != dim)
    # One gather into time order and one split, so the backward pass is one join and one scatter.
    counts = np.bincount(positions, minlength=lengths.max(initial=0)).tolist()
    pieces = take(x._rows, positions.argsort(kind="stable")).split_with_sizes(counts)
    ends = {0, *lengths.tolist()}
    entries = []
    for step, rows in enumerate(pieces):
        if step in ends:
            alive = lengths > step
            layout = Layout.of(x._lanes.where(alive), [size[alive] for size in others])
        entries.append((layout.lanes, wrap(rows, layout, axes)))
    if all(lanes is x._lanes for lanes, _ in entries):
        return tuple(step for _, step in entries)
    return Steps(entries, x._lanes)._as(tuple)


@rule("chunk split", view=True, generic=True)
def split(op: Any, x: MaskedBatch, parts: Any, dim: int = 0) -> Any:
    dim = normal_dim(dim, x.dim())
    if dim in x._axes or find(parts) is not None:
        return NotImplemented
    return tuple(like(x, rows) for rows in op(x._rows, parts, row_dim(x, dim)))


def _conform(batches: list[MaskedBatch], also: Sequence[int] = ()) -> list[MaskedBatch]:
    """Store batches of one rank with the same dynamic dimensions."""
    if len({x.dim() for x in batches}) != 1:
        raise ValueError("The ranks differ.")
    axes = sorted({*also, *(axis for x in batches for axis in x._axes)})
    return [make_dynamic(x, axes) for x in batches]


def _batch(x: Tensor, lanes: Lanes) -> MaskedBatch:
    if isinstance(x, Number) or not isinstance(x, Tensor):
        raise TypeError("An item is not a tensor of one rank and dtype for all examples.")
    return shared(x, lanes)._narrow(lanes)


@rule(torch.cat, torch.concat, torch.concatenate)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lanes = lanes_for(tensors)
    entries = tensors._entries if isinstance(tensors, Steps) else [(lanes, x) for x in tensors]
    batches = [_batch(x, part) for part, x in entries]
    dim = normal_dim(dim, batches[0].dim())
    if isinstance(tensors, Steps) or any(dim in x._axes for x in batches):
        return _join(_conform(batches, [dim]), dim, lanes)
    first, *rest = batches = _conform(batches)
    if not all(x._layout.matches(first._layout) for x in rest):
        return NotImplemented
    return like(first, torch.cat([x._rows for x in batches], row_dim(first, dim)))


@rule(torch.stack)
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    lanes = lanes_for(tensors)
    if not isinstance(tensors, Steps):
        return cat([unsqueeze(_batch(x, lanes), dim) for x in tensors], dim)
    batches = [_batch(x, part) for part, x in tensors._entries]
    if any(x._axes for x in batches):
        return cat(Steps([(x._lanes, unsqueeze(x, dim)) for x in batches], lanes), dim)
    # The usual end of a recurrent loop: each step has one row for each example still running.
    owners = np.concatenate([x._lanes.ids for x in batches])
    lengths = np.bincount(owners, minlength=lanes.total)[lanes.ids]
    if not lengths.all():
        return NotImplemented
    rows = take(torch.cat([x._rows for x in batches]), owners.argsort(kind="stable"))
    return wrap(rows, Layout.of(lanes, [lengths]), (normal_dim(dim, rows.dim()),))


def _join(batches: list[MaskedBatch], dim: int, lanes: Lanes) -> Any:
    """Concatenate along a dynamic dimension. A batch may hold only some of `lanes`."""
    axes = batches[0]._axes
    which = axes.index(dim)
    order = [which, *(i for i in range(len(axes)) if i != which)]
    # With `dim` stored first, joining examples is joining their rows.
    parts = [reorder(x._rows, x._layout, order) for x in batches]
    sizes = np.zeros((len(axes), lanes.total), np.int64)
    seen = np.zeros(lanes.total, np.bool_)
    for _, layout in parts:
        ids = layout.lanes.ids
        sizes[0, ids] += layout.sizes[0]
        for known, size in zip(sizes[1:], layout.sizes[1:], strict=True):
            if not same_size(known[ids][seen[ids]], size[seen[ids]]):
                return NotImplemented
            known[ids] = size
        seen[ids] = True
    if not seen[lanes.ids].all():
        return NotImplemented
    counts = np.concatenate([layout.counts for _, layout in parts])
    blocks = np.concatenate([layout.lanes.ids for _, layout in parts]).argsort(kind="stable")
    index = spans((counts.cumsum() - counts)[blocks], counts[blocks])
    rows = take(torch.cat([rows for rows, _ in parts]), index)
    layout = Layout.of(lanes, [size[lanes.ids] for size in sizes])
    return wrap(*reorder(rows, layout, np.argsort(order).tolist()), axes)
