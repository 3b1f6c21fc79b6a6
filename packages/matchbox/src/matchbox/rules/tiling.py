"""Lay planes of different sizes out on a few rectangular canvases, for a sliding window."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from matchbox.lanes import Ints
from matchbox.layout import Layout, Size, index_tensor, spans
from matchbox.rules.planes import Planes, as_planes, as_rows

Resize = Callable[[Sequence[Size]], list[Size]]  # From an op's input sizes to its output sizes.


class Strip(NamedTuple):
    """How far apart planes must start along their first dimension, if they share a canvas."""

    before: Ints
    after: Ints


class _Gather(NamedTuple):
    sources: Tensor
    holes: Tensor  # The results that have no source.


class _Move(torch.autograd.Function):
    """A gather that uses no row twice. Its gradient is a gather too, not a slow `index_add`."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, there: _Gather, back: _Gather, fill: float) -> Tensor:
        ctx.gathers = back, there
        out = rows.contiguous().index_select(0, there.sources)
        return out.index_fill_(0, there.holes, fill) if len(there.holes) else out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return _move(grad, *ctx.gathers, 0), None, None, None


_move: Callable[[Tensor, _Gather, _Gather, float], Tensor] = _Move.apply


def _groups(boxes: Ints, weights: Ints, allowance: float) -> list[Ints]:
    """Sort planes by box, and cut when padding them to one box wastes more than `allowance`."""
    order = np.argsort(-boxes.prod(1), kind="stable")
    cuts: list[int] = []
    box, count, real = [0] * boxes.shape[1], 0, 0
    pairs = zip(boxes[order].tolist(), weights[order].tolist(), strict=True)
    for index, (own, weight) in enumerate(pairs):
        box, count = list(map(max, box, own)), count + weight
        real += weight * math.prod(own)
        if count * math.prod(box) - real > allowance:
            cuts.append(index)
            box, count, real = own, weight, weight * math.prod(own)
    return np.split(order, cuts)


def _gathers(
    layout: Layout,
    groups: list[Ints],
    shapes: list[list[int]],
    pitch: Ints | None,
    device: torch.device,
) -> tuple[_Gather, _Gather]:
    """From rows to the cells of all canvases, and back."""
    starts = np.empty(layout.lanes.count, np.int64)
    boxes = np.empty((layout.lanes.count, len(layout.sizes)), np.int64)
    total = 0
    for members, shape in zip(groups, shapes, strict=True):
        heights = np.full(len(members), shape[1]) if pitch is None else pitch[members]
        starts[members] = total + (heights.cumsum() - heights) * math.prod(shape[2:])
        boxes[members] = shape[1:]
        total += math.prod(shape)
    # Whole lines stay together, so only the last step is as long as the rows.
    lines = Layout.of(layout.lanes, layout.sizes[:-1])
    offsets: Size = 0
    for dim, coord in enumerate(lines.coords, 1):
        offsets = (offsets + coord) * boxes[lines.owners, dim]
    cells = spans(starts[lines.owners] + offsets, layout.sizes[-1][lines.owners])
    sources = np.full(total, -1)
    sources[cells] = np.arange(len(cells))
    holes = (sources < 0).nonzero()[0]
    sources[holes] = 0
    there = _Gather(index_tensor(sources, device), index_tensor(holes, device))
    return there, _Gather(index_tensor(cells, device), there.holes[:0])


class Tiling:
    """Canvases on which each plane is padded at its far ends.

    Planes are stacked in the canvas's batch dimension or, given a `strip`, laid end to end.
    `allowance` is the number of cells that cost as much as one more canvas.
    """

    def __init__(
        self, planes: Planes, resize: Resize, allowance: float, strip: Strip | None
    ) -> None:
        sizes, device = np.stack(planes.layout.sizes, 1), planes.rows.device
        if strip is None:
            groups = _groups(sizes, np.ones(len(sizes), np.int64), allowance)
        else:
            groups = _groups(sizes[:, 1:], strip.before, allowance)
        self.shapes = [[len(members), *sizes[members].max(0).tolist()] for members in groups]
        for shape, members in zip(self.shapes, groups, strict=True):
            if strip is not None:
                shape[:2] = 1, int(strip.before[members].sum())
        results = [[shape[0], *map(int, resize(shape[1:]))] for shape in self.shapes]
        before, after = strip or (None, None)
        output = planes.layout_of(resize(planes.sizes))
        self.inward = _gathers(planes.layout, groups, self.shapes, before, device)
        self.outward = _gathers(output, groups, results, after, device)[::-1]

    def pad(self, planes: Planes, fill: float) -> list[Tensor]:
        cells = _move(planes.rows, *self.inward, fill)
        if len(self.shapes) == 1:  # The gradient of a split is a copy.
            return [as_planes(cells, self.shapes[0])]
        pieces = cells.split_with_sizes([math.prod(shape) for shape in self.shapes])
        return list(map(as_planes, pieces, self.shapes))

    def unpad(self, results: Sequence[Tensor]) -> Tensor:
        return _move(as_rows(results), *self.outward, 0)


def tile(
    planes: Planes,
    window: Any,
    resize: Resize,
    allowance: float,
    fill: float = 0,
    strip: Strip | None = None,
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tensor]]:
    """The canvases to run an op on, and the function that turns its results into rows.

    `window` stands for `resize` and `strip` in the cache.
    """
    layout = planes.layout
    if layout.total >= allowance * layout.lanes.count or layout.lanes.count == 1:
        return planes.split(), as_rows  # Large planes are fastest where they lie.
    key = ("tiling", window, round(math.log2(allowance)), planes.rows.device)
    tiling = layout.cache.get(key)
    if tiling is None:
        tiling = layout.cache[key] = Tiling(planes, resize, allowance, strip)
    return tiling.pad(planes, fill), tiling.unpad
