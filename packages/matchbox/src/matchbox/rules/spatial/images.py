"""The one form in which convolution, pooling and resampling see a batch.

An *image* has `rank` spatial dimensions, so it may also be a signal or a volume.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, store_as
from matchbox.masked.packing import like, split_sizes
from matchbox.rules.operands.size_groups import cat_rows
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.layout import Layout, Size

# The number of elements that cost as much as one more call.
_CALL_COST = {"cpu": 8_000}
_ACCELERATOR_CALL_COST = 8_000_000


def ends_static(x: MaskedBatch, rank: int) -> bool:
    """Whether the last `rank` dimensions are static."""
    return not x._axes or x._axes[-1] < x.dim() - rank


def run_on_rows(op: Callable[[Tensor], Any], x: MaskedBatch, rank: int) -> Any:
    """Run `op` on examples whose spatial sizes are static, with the rows as its batch dimension."""
    lead = x._rows.shape[:-rank]
    channels = lead[-1] if len(lead) > 1 else 1
    result = op(x._rows.reshape(-1, channels, *x._rows.shape[-rank:]))

    def unfolded(out: Tensor) -> MaskedBatch:
        shape = lead if out.size(1) == channels else (*lead[:-1], out.size(1))
        return like(x, out.reshape(*shape, *out.shape[2:]))

    return tuple(map(unfolded, result)) if isinstance(result, tuple) else unfolded(result)


class Images:
    """A batch as `rows` of shape `[positions, channels]`, and the `layout` of its images.

    An example is one image unless it has a batch dimension of its own, or a dynamic number of
    channels.
    """

    def __init__(self, x: MaskedBatch, rank: int) -> None:
        sizes, lead = x._sizes(), x.dim() - rank
        self.lanes = x._lanes
        self.lead, self.sizes = sizes[:lead], sizes[lead:]
        self.has_channels = isinstance(sizes[lead - 1], int)
        self.outer = [
            dim
            for dim, size in enumerate(sizes[: lead - self.has_channels])
            if not isinstance(size, int) or size != 1
        ]
        x = make_dynamic(x, [*self.outer, *range(lead, x.dim())])
        self.rows = x._rows.flatten(1) if x._rows.dim() > 1 else x._rows[:, None]
        self.repeats = math.prod(x._layout.sizes[:-rank])
        self.layout = self.layout_of(self.sizes)

    def mean_size(self) -> float:
        return self.layout.total / self.layout.lanes.count

    def call_cost(self) -> float:
        """The number of positions that cost as much as one more call of a cheap kernel."""
        return _CALL_COST.get(self.rows.device.type, _ACCELERATOR_CALL_COST) / self.rows.size(1)

    def each(self, size: Size) -> Ints:
        """A size for each image."""
        own = np.full(self.lanes.count, size) if isinstance(size, int) else size
        return np.repeat(own, self.repeats) if self.outer else own

    def layout_of(self, sizes: Sequence[Size]) -> Layout:
        own = [self.each(size) for size in sizes]
        return Layout.of(Lanes.all(len(own[0])) if self.outer else self.lanes, own)

    def batch(self, rows: Tensor, sizes: Sequence[Size]) -> MaskedBatch:
        """The batch whose images have these rows and sizes."""
        lead = [*self.lead[:-1], rows.size(1)] if self.has_channels else self.lead
        full = [*lead, *sizes]
        stored = [
            np.full(self.lanes.count, size)
            if isinstance(size, int) and (dim in self.outer or dim >= len(lead))
            else size
            for dim, size in enumerate(full)
        ]
        layout, axes, static = split_sizes(stored, self.lanes)
        dynamic = [dim for dim, size in enumerate(full) if not isinstance(size, int)]
        return store_as(wrap(rows.reshape(layout.total, *static), layout, axes), dynamic)

    def split(self) -> list[Tensor]:
        """A view of each image, of shape `[1, channels, *sizes]` with the channels last."""
        pieces = self.rows.contiguous().split_with_sizes(self.layout.counts.tolist())
        shapes = np.stack(self.layout.sizes, 1).tolist()
        return [as_images(piece, (1, *shape)) for piece, shape in zip(pieces, shapes, strict=True)]


def as_images(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(*shape, rows.size(1)).movedim(-1, 1)


def as_rows(pieces: Sequence[Tensor]) -> Tensor:
    return cat_rows([piece.movedim(1, -1).reshape(-1, piece.size(1)) for piece in pieces])
