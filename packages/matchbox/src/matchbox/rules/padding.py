"""Rectangles for the ops that need them, in a few groups of examples of similar size."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.lanes import Ints, Lanes
from matchbox.layout import Layout, Size, index_tensor
from matchbox.masked import MaskedBatch, logical_order, stored_order, wrap
from matchbox.packing import split_sizes

# How many elements of padding cost as much as running one more group.
_GROUP_COST = {"cpu": 40_000}
_ACCELERATOR_GROUP_COST = 8_000_000


class Groups:
    """A split of the examples that keeps padding cheap.

    `sizes` are the dimensions whose product measures an example's work, in `unit`s of elements.
    """

    def __init__(self, lanes: Lanes, sizes: Sequence[Ints], unit: float, device: str) -> None:
        self.lanes = lanes
        self._maps: dict[Any, Any] = {}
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

    def _map(self, layout: Layout, device: torch.device) -> tuple[Any, ...]:
        """Each group's padded shape, each slot's row, whether it is padding, each row's slot."""
        if layout not in self._maps:
            shapes, rows, real = [], [], []
            for members in self.members:
                sizes = [size[members] for size in layout.sizes]
                # At least one slot, so that a reduction over nothing gives its neutral value.
                shape = (len(members), *(int(size.max(initial=1)) for size in sizes))
                owner, *coords = np.indices(shape, sparse=True)
                offset, inside = 0 * owner, np.ones(owner.shape, np.bool_)
                for size, coord in zip(sizes, coords, strict=True):
                    inside = inside & (coord < size[owner])
                    offset = offset * size[owner] + coord
                shapes.append(shape)
                rows.append((layout.starts[members][owner] + offset * inside).ravel())
                real.append(inside.ravel())
            row, inside = np.concatenate(rows), np.concatenate(real)
            slots = np.empty(layout.total, np.int64)
            slots[row[inside]] = inside.nonzero()[0]
            maps = (np.minimum(row, layout.total - 1), np.where(inside, row, layout.total), slots)
            self._maps[layout] = (shapes, *(index_tensor(m, device) for m in maps))
        return self._maps[layout]  # type: ignore[no-any-return]

    def pad(self, x: MaskedBatch, fill: Any) -> list[Tensor]:
        """Each group as `[examples, *padded example]`.

        With `fill=None` an example's first row is its padding, which saves a copy.
        """
        shapes, repeating, filling, _ = self._map(x._layout, x.device)
        rows, static = x._rows, x._rows.shape[1:]
        if not x._axes or (fill is None and len(rows)):
            rows = rows.index_select(0, repeating)
        else:
            rows = torch.cat([rows, rows.new_full((1, *static), fill or 0)]).index_select(
                0, filling
            )
        order = [0, *(1 + dim for dim in logical_order(x._axes, x.dim()))]
        pieces = rows.split_with_sizes([math.prod(shape) for shape in shapes])
        return [p.view(*s, *static).permute(order) for p, s in zip(pieces, shapes, strict=True)]

    def unpad(self, pieces: Sequence[Tensor], sizes: Sequence[Size]) -> MaskedBatch:
        """The inverse of `pad`, for examples of these sizes."""
        layout, axes, _ = split_sizes(sizes, self.lanes)
        order = [0, *(1 + dim for dim in stored_order(axes, len(sizes)))]
        rows = torch.cat([piece.permute(order).flatten(0, len(axes)) for piece in pieces])
        return wrap(rows.index_select(0, self._map(layout, rows.device)[3]), layout, axes)
