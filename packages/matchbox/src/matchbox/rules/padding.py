"""Rectangles for the ops that need them, in a few groups of examples of similar size."""

import math
from collections.abc import Sequence
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from matchbox.lanes import Ints, Lanes
from matchbox.layout import Layout, Size, index_tensor
from matchbox.masked import MaskedBatch, logical_order, stored_order, wrap
from matchbox.packing import split_sizes

# How many elements of padding cost as much as running one more group.
_GROUP_COST = {"cpu": 30_000}
_ACCELERATOR_GROUP_COST = 8_000_000


class Move(NamedTuple):
    """New row `i` is old row `sources[i]`, except at `holes`. No old row is used twice."""

    sources: Tensor
    holes: Tensor | None = None

    def __call__(self, rows: Tensor, fill: Any) -> Tensor:
        rows = rows.index_select(0, self.sources)
        return rows if self.holes is None else rows.index_fill_(0, self.holes, fill)


class _Moved(torch.autograd.Function):
    """The gradient is the opposite move: a gather, where `index_select` would scatter and add."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, moves: Any, fill: Any) -> Tensor:
        ctx.moves = moves
        return moves.there(rows, fill)  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return move(gradient, ctx.moves.back, ctx.moves.there), None, None


def move(rows: Tensor, there: Move, back: Move, fill: Any = 0) -> Tensor:
    if not (rows.requires_grad and torch.is_grad_enabled()):
        return there(rows, fill)
    return _Moved.apply(rows, SimpleNamespace(there=there, back=back), fill)  # type: ignore[no-any-return,no-untyped-call]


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

    @cached_property
    def moves(self) -> tuple[Move, Move]:
        """Into the rectangles and out of them. A hole's source is its example's first row."""
        layout, rows, real = self.layout, [], []
        for members, shape in zip(self.groups, self.shapes, strict=True):
            owner, *coords = np.indices(shape, sparse=True)
            offset, inside = 0 * owner, np.ones(owner.shape, np.bool_)
            for size, coord in zip(layout.sizes, coords, strict=True):
                own = size[members][owner]
                offset, inside = offset * own + coord, inside & (coord < own)
            rows.append((layout.starts[members][owner] + offset * inside).ravel())
            real.append(inside.ravel())
        row, inside = np.concatenate(rows), np.concatenate(real)
        slots = np.empty(layout.total, np.int64)
        slots[row[inside]] = inside.nonzero()[0]
        holes = None if inside.all() else index_tensor((~inside).nonzero()[0], self.device)
        sources = index_tensor(np.minimum(row, layout.total - 1), self.device)
        return Move(sources, holes), Move(index_tensor(slots, self.device))

    @cached_property
    def masks(self) -> list[Tensor | None]:
        (size,) = self.layout.sizes
        masks = (
            np.arange(width) < size[members, None]
            for members, (_, width) in zip(self.groups, self.shapes, strict=True)
        )
        return [None if mask.all() else index_tensor(mask, self.device) for mask in masks]


class Groups:
    """A split of the examples that keeps padding cheap.

    `sizes` are the dimensions whose product measures an example's work, in `unit`s of elements.
    """

    def __init__(self, lanes: Lanes, sizes: Sequence[Ints], unit: float, device: str) -> None:
        self.lanes = lanes
        self._plans: dict[Layout, _Plan] = {}
        allowance = _GROUP_COST.get(device, _ACCELERATOR_GROUP_COST) / max(unit, 1)
        table = np.stack(list(sizes), 1) if sizes else np.ones((lanes.count, 1), np.int64)
        order = np.argsort(-table.prod(1), kind="stable")
        cuts: list[int] = []
        box, count, real = [0] * table.shape[1], 0, 0
        for index, own in enumerate(table[order].tolist()):
            box, count, real = list(map(max, box, own)), count + 1, real + math.prod(own)
            if count * math.prod(box) - real > allowance:
                cuts.append(index)
                box, count, real = own, 1, math.prod(own)
        self.members: list[Ints] = np.split(order, cuts)

    @classmethod
    def of(cls, lanes: Lanes, sizes: Sequence[Size], unit: float, device: Any) -> "Groups":
        """The groups for these sizes. Layers that see the same sizes share the index maps."""
        dynamic = [size for size in sizes if not isinstance(size, int)]
        unit *= math.prod(size for size in sizes if isinstance(size, int))
        cache, key = Layout.of(lanes, dynamic).cache, ("groups", unit, device)
        if key not in cache:
            cache[key] = cls(lanes, dynamic, unit, device.type)
        return cache[key]  # type: ignore[no-any-return]

    def _plan(self, layout: Layout, device: torch.device) -> _Plan:
        if layout not in self._plans:
            self._plans[layout] = _Plan(self.members, layout, device)
        return self._plans[layout]

    def pad(self, x: Tensor, fill: Any) -> list[Tensor]:
        """Each group as `[examples, *padded example]`, which may share memory with `x`.

        With `fill=None` an example's first row is its padding. A plain tensor is not repeated:
        it gets a first dimension of 1.
        """
        if not isinstance(x, MaskedBatch):
            return [x.unsqueeze(0)] * len(self.members)
        plan, rows, static = self._plan(x._layout, x.device), x._rows, x._rows.shape[1:]
        if not len(rows):
            filler = rows.new_full((sum(plan.slots), *static), fill or 0)
            rows = torch.cat([rows, filler])  # It stays in the graph.
        elif not plan.ready:
            there, back = plan.moves
            repeat = fill is None and there.holes is not None
            rows = rows.index_select(0, there.sources) if repeat else move(rows, there, back, fill)
        order = [0, *(1 + dim for dim in logical_order(x._axes, x.dim()))]
        pieces = rows.split_with_sizes(plan.slots) if len(plan.slots) > 1 else [rows]
        return [
            piece.view(*shape, *static).permute(order)
            for piece, shape in zip(pieces, plan.shapes, strict=True)
        ]

    def real(self, size: Size, device: torch.device) -> Sequence[Tensor | None]:
        """For each group, `[examples, padded size]`: false at padding. None if it has none."""
        if isinstance(size, int):
            return [None] * len(self.members)
        return self._plan(Layout.of(self.lanes, [size]), device).masks

    def unpad(self, pieces: Sequence[Tensor], sizes: Sequence[Size]) -> MaskedBatch:
        """The inverse of `pad`, for examples of these sizes."""
        layout, axes, _ = split_sizes(sizes, self.lanes)
        order = [0, *(1 + dim for dim in stored_order(axes, len(sizes)))]
        flat = [piece.permute(order).flatten(0, len(axes)) for piece in pieces]
        rows = torch.cat(flat) if len(flat) > 1 else flat[0]
        plan = self._plan(layout, rows.device)
        if len(rows) != sum(plan.slots):
            raise ValueError("The pieces do not have the padded shapes of these sizes.")
        if not layout.total:
            rows = rows[:0]
        elif not plan.ready:
            rows = move(rows, *reversed(plan.moves))
        return wrap(rows, layout, axes)
