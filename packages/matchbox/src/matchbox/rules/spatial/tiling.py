"""Lay planes of different sizes out on a few rectangular canvases, for a sliding window."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from matchbox.rules.operands.rectangles import by_size, placing
from matchbox.rules.spatial.planes import Planes, as_planes, as_rows
from matchbox.state.lanes import Ints
from matchbox.values.layout import Size

Resize = Callable[[Sequence[Size]], list[Size]]  # From an op's input sizes to its output sizes.
_TOLERATED = 0.06  # The share of padding that a larger call makes up for.


class Pitch(NamedTuple):
    """The room that each plane needs in a strip, as `steps` of a length in input and output."""

    steps: Ints
    before: int
    after: int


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
            groups = by_size(sizes, np.ones(len(sizes), np.int64), allowance, _TOLERATED)
        else:
            sizes[:, 0] = pitch.steps * pitch.before
            groups = by_size(sizes[:, 1:], sizes[:, 0], allowance, _TOLERATED)
        places = np.zeros((3, len(sizes)), np.int64)
        self.shapes = []
        for index, members in enumerate(groups):
            own = sizes[members]
            strips, starts = (np.arange(len(own)), 0) if pitch is None else _deal(own[:, 0])
            places[0, members], places[1, members], places[2, members] = index, strips, starts
            own[:, 0] += starts
            self.shapes.append([int(strips.max()) + 1, *own.max(0).tolist()])
        self.inward = placing(planes.layout, np.array(self.shapes), places, device)
        if pitch is not None:
            places[2] = places[2] // pitch.before * pitch.after
        results = np.array([[shape[0], *resize(shape[1:])] for shape in self.shapes])
        output = planes.layout_of(resize(planes.sizes))
        self.outward = placing(output, results, places, device).inverse

    def pad(self, planes: Planes, fill: float) -> list[Tensor]:
        cells = self.inward(planes.rows, fill)
        if len(self.shapes) == 1:  # The gradient of a split is a copy.
            return [as_planes(cells, self.shapes[0])]
        pieces = cells.split_with_sizes([math.prod(shape) for shape in self.shapes])
        return list(map(as_planes, pieces, self.shapes))

    def unpad(self, results: Sequence[Tensor]) -> Tensor:
        return self.outward(as_rows(results))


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
    tiling = planes.layout.keep(key, lambda: Tiling(planes, resize, allowance, pitch))
    return tiling.pad(planes, fill), tiling.unpad
