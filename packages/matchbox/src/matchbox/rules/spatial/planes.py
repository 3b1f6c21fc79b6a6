"""The one form in which convolution, pooling and resampling see a batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, store_as
from matchbox.masked.packing import like, split_sizes
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.layout import Layout, Size


def per_dim(value: Any, rank: int) -> tuple[int, ...]:
    """An argument such as `stride`, with one int for each spatial dimension."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank) or any(type(v) is not int for v in values):
        raise TypeError(f"Expected one int or {rank}, the same for all examples.")
    return values * (rank // len(values))


def check_planes(x: MaskedBatch, rank: int) -> None:
    if x.dim() - rank not in (1, 2):
        raise ValueError(f"The input must have {rank + 1} or {rank + 2} dimensions.")
    if not x._rows.numel() or not x._layout.counts.all():
        raise ValueError("An example is empty.")


def is_regular(x: MaskedBatch, rank: int) -> bool:
    """Whether the last `rank` dimensions are static."""
    return not x._axes or x._axes[-1] < x.dim() - rank


def folded(op: Callable[[Tensor], Any], x: MaskedBatch, rank: int) -> Any:
    """Run `op` on regular examples, with the rows as its batch dimension."""
    lead = x._rows.shape[:-rank]
    channels = lead[-1] if len(lead) > 1 else 1
    result = op(x._rows.reshape(-1, channels, *x._rows.shape[-rank:]))

    def unfolded(out: Tensor) -> MaskedBatch:
        shape = lead if out.size(1) == channels else (*lead[:-1], out.size(1))
        return like(x, out.reshape(*shape, *out.shape[2:]))

    return tuple(map(unfolded, result)) if isinstance(result, tuple) else unfolded(result)


def rehearse(op: Callable[[Tensor], Any], x: MaskedBatch, rank: int) -> Any:
    """Run `op` on one channel of the smallest sizes, for PyTorch's own checks and dtype."""
    sizes = [int(np.min(size)) for size in x._sizes()[-rank:]]
    return op(x._rows.new_zeros([1] * (x.dim() - rank) + sizes))


class Planes:
    """A batch as `rows` of shape `[positions, channels]`, and the `layout` of its planes.

    A plane is one signal, image or volume. An example has one unless it has a batch
    dimension of its own, or a dynamic number of channels.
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

    def each(self, size: Size) -> Ints:
        """A size for each plane."""
        own = np.full(self.lanes.count, size) if isinstance(size, int) else size
        return np.repeat(own, self.repeats) if self.outer else own

    def layout_of(self, sizes: Sequence[Size]) -> Layout:
        own = [self.each(size) for size in sizes]
        return Layout.of(Lanes.all(len(own[0])) if self.outer else self.lanes, own)

    def batch(self, rows: Tensor, sizes: Sequence[Size]) -> MaskedBatch:
        """The batch whose planes have these rows and sizes."""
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
        """A view of each plane, of shape `[1, channels, *sizes]` with the channels last."""
        pieces = self.rows.contiguous().split_with_sizes(self.layout.counts.tolist())
        shapes = np.stack(self.layout.sizes, 1).tolist()
        return [as_planes(piece, (1, *shape)) for piece, shape in zip(pieces, shapes, strict=True)]


def as_planes(rows: Tensor, shape: Sequence[int]) -> Tensor:
    return rows.view(*shape, rows.size(1)).movedim(-1, 1)


def as_rows(pieces: Sequence[Tensor]) -> Tensor:
    rows = [piece.movedim(1, -1).reshape(-1, piece.size(1)) for piece in pieces]
    return torch.cat(rows) if len(rows) > 1 else rows[0]
