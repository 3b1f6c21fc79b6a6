"""Pad examples to rectangles, in a few groups of similar size so that little is wasted."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import split_sizes
from matchbox.rules.operands.reordering import Reordering
from matchbox.state.lanes import Ints, Lanes, lazy
from matchbox.values.layout import (
    Layout,
    Size,
    has_large_blocks,
    index_tensor,
    logical_order,
    spans,
    stored_order,
)

# How many elements of padding cost as much as running one more group.
_GROUP_COST = {"cpu": 30_000}
_ACCELERATOR_GROUP_COST = 8_000_000
_MOSTLY_ALONE = 1 / 3  # Groups for each example.


def group_by_size(boxes: Ints, weights: Ints, allowance: float, share: float = 0) -> list[Ints]:
    """Group the indices of boxes. Box `i` has the sizes `boxes[i]`, and counts `weights[i]` times.

    A group ends before padding it to one box wastes more than `allowance` and a `share` of it.
    """
    volumes = boxes.prod(1)
    order = np.argsort(-volumes, kind="stable")
    if weights.sum() * boxes.max(0, initial=0).prod() - weights @ volumes <= allowance:
        return [order]
    cuts: list[int] = []
    box, count, real = [0] * boxes.shape[1], 0, 0
    columns = (column[order].tolist() for column in (boxes, weights, weights * volumes))
    for index, (own, weight, volume) in enumerate(zip(*columns, strict=True)):
        box, count, real = list(map(max, box, own)), count + weight, real + volume
        if count * math.prod(box) - real > allowance + share * real:
            cuts.append(index)
            box, count, real = own, weight, volume
    return np.split(order, cuts)


def is_cheap(padding: int, device: torch.device) -> bool:
    """Whether so many elements of padding cost less than a second group."""
    return padding <= _GROUP_COST.get(device.type, _ACCELERATOR_GROUP_COST)


def cat_rows(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, without its copy of a single part."""
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def to_rectangles(layout: Layout, shapes: Ints, places: Ints, device: torch.device) -> Reordering:
    """From rows to the cells of rectangles of these shapes, each `[strips, *sizes]`.

    `places` has three arrays: each example's rectangle, its strip there, and its start in that.
    """
    rectangle, strip, start = places
    volumes, boxes = shapes.prod(1), shapes[rectangle, 1:]
    corners = (strip * boxes[:, 0] + start) * boxes[:, 1:].prod(1)
    corners += (volumes.cumsum() - volumes)[rectangle]
    if len(layout.sizes) > 1 and has_large_blocks(layout, device):
        return Reordering.of_blocks(layout, corners, boxes, int(volumes.sum()))
    # Whole lines stay together, so only the last step is as long as the rows.
    lines = Layout.of(layout.lanes, layout.sizes[:-1])
    offsets: Size = 0
    for dim, coord in enumerate(lines.coords, 1):
        offsets = (offsets + coord) * boxes[lines.owners, dim]
    cells = spans(corners[lines.owners] + offsets, layout.sizes[-1][lines.owners])
    return Reordering.into(cells, volumes.sum(), device)


@lru_cache(256)
def _orders(axes: tuple[int, ...], rank: int) -> list[tuple[int, ...]]:
    """The permutations of a rectangle from the stored order of dimensions, and back to it."""
    orders = logical_order(axes, rank), stored_order(axes, rank)
    return [(0, *(1 + dim for dim in order)) for order in orders]


class _Plan:
    """Where the rows of one layout lie in the groups' rectangles."""

    def __init__(self, groups: Sequence[Ints], layout: Layout, device: torch.device) -> None:
        self.groups, self.layout, self.device = groups, layout, device
        # At least one slot, so that a reduction over nothing gives its neutral value.
        self.shapes = [
            (len(members), *(int(size[members].max(initial=1)) for size in layout.sizes))
            for members in groups
        ]
        self.slots = [math.prod(shape) for shape in self.shapes]
        in_order = (np.diff(np.concatenate(groups)) == 1).all()
        # Then the rows are the rectangles already, one after another.
        self.ready = bool(in_order) and sum(self.slots) == layout.total

    @lazy
    def reordering(self) -> Reordering:
        if not self.layout.sizes:
            return Reordering.sorting(np.concatenate(self.groups), self.device)
        places = np.zeros((3, self.layout.lanes.count), np.int64)
        for index, members in enumerate(self.groups):
            places[0, members], places[1, members] = index, np.arange(len(members))
        return to_rectangles(self.layout, np.array(self.shapes), places, self.device)

    @lazy
    def masks(self) -> list[Tensor | None]:
        (size,) = self.layout.sizes
        masks = (
            np.arange(width) < size[members, None]
            for members, (_, width) in zip(self.groups, self.shapes, strict=True)
        )
        return [None if mask.all() else index_tensor(mask, self.device) for mask in masks]


class SizeGroups:
    """A split of the examples that keeps padding cheap.

    `sizes` are the dimensions whose product measures an example's work, in `unit`s of elements.
    """

    def __init__(self, lanes: Lanes, sizes: Sequence[Ints], unit: float, device: str) -> None:
        self.lanes = lanes
        self._plans: dict[tuple[Layout, torch.device], _Plan] = {}
        self._unpadded: Any = (None,)
        allowance = _GROUP_COST.get(device, _ACCELERATOR_GROUP_COST) / max(unit, 1)
        table = np.stack(list(sizes), 1) if sizes else np.ones((lanes.count, 1), np.int64)
        self.members = group_by_size(table, np.ones(lanes.count, np.int64), allowance)
        if len(self.members) > max(2, lanes.count * _MOSTLY_ALONE):
            # Alone and in their own order, the examples need no padding and no row has to move.
            self.members = list(np.arange(lanes.count)[:, None])

    @classmethod
    def of(cls, lanes: Lanes, sizes: Sequence[Size], unit: float, device: Any) -> "SizeGroups":
        """The groups for these sizes. Layers that see the same sizes share the index maps."""
        dynamic = [size for size in sizes if not isinstance(size, int)]
        unit *= math.prod(size for size in sizes if isinstance(size, int))
        layout = Layout.of(lanes, dynamic)
        return layout.keep(("groups", unit, device), lambda: cls(lanes, dynamic, unit, device.type))

    def _plan(self, layout: Layout, device: torch.device) -> _Plan:
        if (layout, device) not in self._plans:
            self._plans[layout, device] = _Plan(self.members, layout, device)
        return self._plans[layout, device]

    def pad(self, x: Tensor, fill: Any) -> list[Tensor]:
        """Each group as `[examples, *padded example]`, which may share memory with `x`.

        A plain tensor is not repeated: it gets a first dimension of 1.
        """
        if not isinstance(x, MaskedBatch):
            return [x.unsqueeze(0)] * len(self.members)
        rows = x._rows
        plan, (_, *static) = self._plan(x._layout, rows.device), rows.shape
        rows, order = (
            rows if plan.ready else plan.reordering.for_one_pass(rows, fill),
            _orders(x._axes, x._rank)[0],
        )
        if len(plan.slots) == 1:
            return [rows.view(*plan.shapes[0], *static).permute(order)]
        pairs = zip(rows.split_with_sizes(plan.slots), plan.shapes, strict=True)
        return [piece.view(*shape, *static).permute(order) for piece, shape in pairs]

    def real_positions(self, size: Size, device: torch.device) -> Sequence[Tensor | None]:
        """For each group, `[examples, padded size]`: false at padding. None if it has none."""
        if isinstance(size, int):
            return [None] * len(self.members)
        return self._plan(Layout.of(self.lanes, [size]), device).masks

    def unpad(self, pieces: Sequence[Tensor], sizes: Sequence[Size]) -> MaskedBatch:
        """The inverse of `pad`, for examples of these sizes."""
        if self._unpadded[0] is not sizes:  # Layers that share a plan also share that list.
            self._unpadded = sizes, *split_sizes(sizes, self.lanes)[:2]
        _, layout, axes = self._unpadded
        order = _orders(axes, len(sizes))[1]
        rows = cat_rows([piece.permute(order).flatten(0, len(axes)) for piece in pieces])
        plan = self._plan(layout, rows.device)
        if rows.size(0) != sum(plan.slots):
            raise ValueError("The pieces do not have the padded shapes of these sizes.")
        return wrap(
            rows if plan.ready else plan.reordering.inverse.for_one_pass(rows), layout, axes
        )
