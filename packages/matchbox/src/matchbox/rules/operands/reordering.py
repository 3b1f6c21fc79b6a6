"""Move rows to new places. No row is used twice, so the gradient is a gather too.

The gradient of `index_select` scatters and adds, which is slower, and not repeatable on CUDA.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.state.lanes import Ints
from matchbox.values.layout import Layout, index_tensor

_SMALL = 2**14  # Elements. Below that, Python in the backward pass costs more than a scatter.


class _Gather(NamedTuple):
    """New row `i` is old row `sources[i]`, except at `holes`."""

    sources: Tensor
    holes: Tensor | None = None

    def __call__(self, rows: Tensor, fill: Any) -> Tensor:
        if not rows.size(0):  # Not even a row for the holes to read.
            return rows.new_full((self.sources.size(0), *rows.shape[1:]), fill)
        rows = rows.index_select(0, self.sources)
        return rows if self.holes is None else rows.index_fill_(0, self.holes, fill)


class _Copies(NamedTuple):
    """Each example's rows are a box among the old rows, and one among the `count` new rows."""

    sizes: list[list[int]]
    sources: list[tuple[list[int], int]]  # The strides and the offset of each box, in rows.
    targets: list[tuple[list[int], int]]
    total: int
    has_holes: bool

    def __call__(self, rows: Tensor, fill: Any) -> Tensor:
        rows, static = rows.contiguous(), rows.shape[1:]
        shape, width, first = (self.total, *static), static.numel(), rows.storage_offset()
        out = rows.new_full(shape, fill) if self.has_holes else rows.new_empty(shape)

        def box(x: Tensor, sizes: list[int], strides: list[int], start: int, shift: int) -> Tensor:
            steps = [stride * width for stride in strides]
            return x.as_strided((*sizes, width), (*steps, 1), shift + start * width)

        for sizes, source, target in zip(self.sizes, self.sources, self.targets, strict=True):
            box(out, sizes, *target, 0).copy_(box(rows, sizes, *source, int(first)))
        return out


def _places(corners: Ints, boxes: Ints) -> list[tuple[list[int], int]]:
    strides = np.ones_like(boxes)
    strides[:, :-1] = boxes[:, :0:-1].cumprod(1)[:, ::-1]
    return list(zip(strides.tolist(), corners.tolist(), strict=True))


class Reordering:
    """A move of rows and the one that undoes it."""

    def __init__(self, there: _Gather | _Copies, back: _Gather | _Copies) -> None:
        self.there, self.back = there, back

    @classmethod
    def into(cls, slots: Ints, count: int, device: torch.device) -> "Reordering":
        """Row `i` goes to `slots[i]` of `count` new rows. The other new rows are holes."""
        sources = np.full(count, -1)
        sources[slots] = np.arange(len(slots))
        holes = None
        if len(slots) < count:
            empty = (sources < 0).nonzero()[0]
            sources[empty], holes = 0, index_tensor(empty, device)
        there = _Gather(index_tensor(sources, device), holes)
        return cls(there, _Gather(index_tensor(slots, device)))

    @classmethod
    def of_blocks(cls, layout: Layout, corners: Ints, boxes: Ints, count: int) -> "Reordering":
        """Example `i` goes to row `corners[i]` of `count`, where the sizes are `boxes[i]`."""
        sizes = np.stack(layout.sizes, 1)
        packed, padded = _places(layout.starts, sizes), _places(corners, boxes)
        there = _Copies(sizes.tolist(), packed, padded, count, count > layout.total)
        return cls(there, _Copies(there.sizes, padded, packed, layout.total, False))

    @classmethod
    def sorting(cls, order: Ints, device: torch.device) -> "Reordering":
        """New row `i` is old row `order[i]`."""
        return cls.into(order, len(order), device).inverse

    @classmethod
    def on_device(cls, order: Tensor) -> "Reordering":
        """`sorting`, for an order that the host does not know."""
        places = torch.arange(len(order), device=order.device)
        return cls(_Gather(order), _Gather(torch.empty_like(order).scatter_(0, order, places)))

    @property
    def inverse(self) -> "Reordering":
        return Reordering(self.back, self.there)

    def __call__(self, rows: Tensor, fill: Any = 0) -> Tensor:
        if not (rows.requires_grad and torch.is_grad_enabled()) or private.is_transforming():
            return self.there(rows, fill)
        return _apply(rows, self, fill)

    def for_one_pass(self, rows: Tensor, fill: Any = 0) -> Tensor:
        """The same beside a kernel, whose graph a backward pass frees in any case."""
        there, back = self.there, self.back
        is_small = 0 < rows.numel() < _SMALL and rows.is_cpu
        if not (is_small and isinstance(there, _Gather) and isinstance(back, _Gather)):
            return self(rows, fill)
        if there.holes is None:
            return rows.index_select(0, there.sources)
        out = rows.new_full((there.sources.size(0), *rows.shape[1:]), fill)
        return out.index_copy_(0, back.sources, rows)


class _Reorder(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Reordering, fill: Any) -> Tensor:
        ctx.order = order
        return order.there(rows, fill)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return ctx.order.inverse(gradient), None, None


_apply = private.direct_apply(_Reorder)
