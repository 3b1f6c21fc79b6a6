"""Lay images of different sizes out on a few rectangular canvases, for a sliding window."""

import heapq
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from matchbox.rules.operands.size_groups import group_by_size, to_rectangles
from matchbox.rules.spatial.images import Images, as_images, as_rows
from matchbox.state.lanes import Ints
from matchbox.values.layout import Size

Resize = Callable[[Sequence[Size]], list[Size]]  # From an op's input sizes to its output sizes.
_TOLERATED = 0.06  # The share of padding that a larger call makes up for.


class Pitch(NamedTuple):
    """The room that each image needs in a strip, as `steps` of a length in input and output."""

    steps: Ints
    before: int
    after: int


def _deal(lengths: Ints) -> tuple[Ints, Ints]:
    """Deal images into strips of nearly one length: the strip of each, and where it starts.

    A kernel shares several strips out among its threads better than it does a single one.
    """
    order, total = np.argsort(-lengths).tolist(), int(lengths.sum())
    own, strips, starts = lengths.tolist(), np.empty_like(lengths), np.empty_like(lengths)
    for count in (16, 8, 4, 2, 1):
        limit = (1 + _TOLERATED) * total / count
        if own[order[0]] > limit:
            continue
        ends = [(0, strip) for strip in range(count)]
        for image in order:
            end, strip = ends[0]
            strips[image], starts[image] = strip, end
            heapq.heapreplace(ends, (end + own[image], strip))
        if max(ends)[0] <= limit:
            break
    return strips, starts


class _Canvases:
    """Canvases of shape `[strips, channels, *sizes]`, on which images are padded at the far ends.

    Each image has a strip to itself or, given a `pitch`, they lie end to end along their first
    dimension. `allowance` is the number of cells that cost as much as one more canvas.
    """

    def __init__(
        self, images: Images, resize: Resize, allowance: float, pitch: Pitch | None
    ) -> None:
        sizes, device = np.stack(images.layout.sizes, 1), images.rows.device
        if pitch is None:
            groups = group_by_size(sizes, np.ones(len(sizes), np.int64), allowance, _TOLERATED)
        else:
            sizes[:, 0] = pitch.steps * pitch.before
            groups = group_by_size(sizes[:, 1:], sizes[:, 0], allowance, _TOLERATED)
        places = np.zeros((3, len(sizes)), np.int64)
        self.shapes = []
        for index, members in enumerate(groups):
            own = sizes[members]
            strips, starts = (np.arange(len(own)), 0) if pitch is None else _deal(own[:, 0])
            places[0, members], places[1, members], places[2, members] = index, strips, starts
            own[:, 0] += starts
            self.shapes.append([int(strips.max()) + 1, *own.max(0).tolist()])
        self.inward = to_rectangles(images.layout, np.array(self.shapes), places, device)
        if pitch is not None:
            places[2] = places[2] // pitch.before * pitch.after
        results = np.array([[shape[0], *resize(shape[1:])] for shape in self.shapes])
        output = images.layout_of(resize(images.sizes))
        self.outward = to_rectangles(output, results, places, device).inverse

    def pad(self, images: Images, fill: float) -> list[Tensor]:
        cells = self.inward(images.rows, fill)
        if len(self.shapes) == 1:  # The gradient of a split is a copy.
            return [as_images(cells, self.shapes[0])]
        pieces = cells.split_with_sizes([math.prod(shape) for shape in self.shapes])
        return list(map(as_images, pieces, self.shapes))

    def unpad(self, results: Sequence[Tensor]) -> Tensor:
        return self.outward(as_rows(results))


def lay_out(
    images: Images,
    window: Any,
    resize: Resize,
    allowance: float,
    fill: float = 0,
    pitch: Pitch | None = None,
) -> tuple[list[Tensor], Callable[[Sequence[Tensor]], Tensor]]:
    """The canvases to run an op on, and the function that turns its results into rows.

    `window` stands for `resize` and `pitch` in the cache.
    """
    key = ("canvases", window, round(math.log2(allowance)), images.rows.device)
    canvases = images.layout.keep(key, lambda: _Canvases(images, resize, allowance, pitch))
    return canvases.pad(images, fill), canvases.unpad
