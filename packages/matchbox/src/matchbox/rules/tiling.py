"""Lay planes of different sizes out on a few rectangular canvases, for a sliding window."""

import heapq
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
_TOLERATED = 0.06  # The share of padding that a larger call makes up for.


class Pitch(NamedTuple):
    """The room that each plane needs in a strip, as `steps` of a length in input and output."""

    steps: Ints
    before: int
    after: int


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
        back, there = ctx.gathers
        return _move(grad, back, there, 0), None, None, None


_move: Callable[[Tensor, _Gather, _Gather, float], Tensor] = _Move.apply


def _groups(boxes: Ints, weights: Ints, allowance: float) -> list[Ints]:
    """Sort planes by box, and cut when padding them to one box wastes more than a call costs."""
    order = np.argsort(-boxes.prod(1), kind="stable")
    cuts: list[int] = []
    box, count, real = [0] * boxes.shape[1], 0, 0
    pairs = zip(boxes[order].tolist(), weights[order].tolist(), strict=True)
    for index, (own, weight) in enumerate(pairs):
        box, count = list(map(max, box, own)), count + weight
        real += weight * math.prod(own)
        if count * math.prod(box) - real > allowance + _TOLERATED * real:
            cuts.append(index)
            box, count, real = own, weight, weight * math.prod(own)
    return np.split(order, cuts)


def _deal(lengths: Ints) -> tuple[Ints, Ints]:
    """Deal planes into strips of nearly one length: the strip of each, and where it starts.

    A kernel shares several strips out among its threads better than it does a single one.
    """
    order, total = np.argsort(-lengths).tolist(), int(lengths.sum())
    own, strips, starts = lengths.tolist(), np.empty_like(lengths), np.empty_like(lengths)
    for count in (16, 8, 4, 2, 1):
        limit = (1 + _TOLERATED) * total / count
        if own[order[0]] > limit:
            continue
        ends = [(0, strip) for strip in range(count)]
        for plane in order:
            end, strip = ends[0]
            strips[plane], starts[plane] = strip, end
            heapq.heapreplace(ends, (end + own[plane], strip))
        if max(ends)[0] <= limit:
            break
    return strips, starts


def _gathers(
    layout: Layout, shapes: Ints, places: Ints, device: torch.device
) -> tuple[_Gather, _Gather]:
    """From rows to the cells of all canvases, and back.

    `places` has three arrays: each plane's canvas, its strip there, and its start in the strip.
    """
    canvas, strip, start = places
    volumes, boxes = shapes.prod(1), shapes[canvas, 1:]
    corners = (strip * boxes[:, 0] + start) * boxes[:, 1:].prod(1)
    corners += (volumes.cumsum() - volumes)[canvas]
    # Whole lines stay together, so only the last step is as long as the rows.
    lines = Layout.of(layout.lanes, layout.sizes[:-1])
    offsets: Size = 0
    for dim, coord in enumerate(lines.coords, 1):
        offsets = (offsets + coord) * boxes[lines.owners, dim]
    cells = spans(corners[lines.owners] + offsets, layout.sizes[-1][lines.owners])
    sources = np.full(volumes.sum(), -1)
    sources[cells] = np.arange(len(cells))
    holes = (sources < 0).nonzero()[0]
    sources[holes] = 0
    there = _Gather(index_tensor(sources, device), index_tensor(holes, device))
    return there, _Gather(index_tensor(cells, device), there.holes[:0])


class Tiling:
    """Canvases of shape `[strips, channels, *sizes]`, on which planes are padded at the far ends.

    Each plane has a strip to itself or, given a `pitch`, they lie end to end along their first
    dimension. `allowance` is the number of cells that cost as much as one more canvas.
    """

    def __init__(
        self, planes: Planes, resize: Resize, allowance: float, pitch: Pitch | None
    ) -> None:
        sizes, device = np.stack(planes.layout.sizes, 1), planes.rows.device
        if pitch is None:
            groups = _groups(sizes, np.ones(len(sizes), np.int64), allowance)
        else:
            sizes[:, 0] = pitch.steps * pitch.before
            groups = _groups(sizes[:, 1:], sizes[:, 0], allowance)
        places = np.zeros((3, len(sizes)), np.int64)
        self.shapes = []
        for index, members in enumerate(groups):
            own = sizes[members]
            strips, starts = (np.arange(len(own)), 0) if pitch is None else _deal(own[:, 0])
            places[0, members], places[1, members], places[2, members] = index, strips, starts
            own[:, 0] += starts
            self.shapes.append([int(strips.max()) + 1, *own.max(0).tolist()])
        self.inward = _gathers(planes.layout, np.array(self.shapes), places, device)
        if pitch is not None:
            places[2] = places[2] // pitch.before * pitch.after
        results = np.array([[shape[0], *resize(shape[1:])] for shape in self.shapes])
        output = planes.layout_of(resize(planes.sizes))
        self.outward = _gathers(output, results, places, device)[::-1]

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
    pitch: Pitch | None = None,
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tensor]]:
    """The canvases to run an op on, and the function that turns its results into rows.

    `window` stands for `resize` and `pitch` in the cache.
    """
    key = ("tiling", window, round(math.log2(allowance)), planes.rows.device)
    tiling = planes.layout.cache.get(key)
    if tiling is None:
        tiling = planes.layout.cache[key] = Tiling(planes, resize, allowance, pitch)
    return tiling.pad(planes, fill), tiling.unpad
