"""Euclidean distances between large sets of points, written straight into the packed rows."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.values.layout import Layout

FEW_POINTS = 25  # Up to here PyTorch subtracts. Its matrix product misses a distance of zero.
_SPARSE = 16  # A pair costs about as much by itself as this many do in a product.


class _Distances(torch.autograd.Function):
    """From `[points, width]` twice, a distance for each row of a layout with two sizes."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, layout: Layout) -> Tensor:
        # NumPy asks for huge pages. Touching small ones takes longer than the distances do.
        out = torch.from_numpy(np.empty(layout.total, f"f{a.element_size()}"))
        heights, widths = layout.lists
        left = torch.cat([a * -2, _squares(a), a.new_ones(len(a), 1)], 1)
        right = torch.cat([b, b.new_ones(len(b), 1), _squares(b)], 1)
        sides = zip(
            left.split_with_sizes(heights), right.mT.split_with_sizes(widths, 1), strict=True
        )
        for block, (one, two) in zip(_blocks(out, layout), sides, strict=True):
            if max(block.shape) > FEW_POINTS:
                torch.mm(one, two, out=block).clamp_min_(0).sqrt_()
            else:
                block.copy_(torch.cdist(one[:, :-2] / -2, two[:-2].mT))
        ctx.layout = layout
        ctx.save_for_backward(a, b, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (a, b, out), layout = ctx.saved_tensors, ctx.layout
        # After `min` or `topk`, only the nearest neighbours have a gradient.
        if private.is_readable(grad) and not torch.is_grad_enabled():
            used = grad.numpy() != 0
            if np.count_nonzero(used) * _SPARSE < layout.total:
                return *_by_pairs(a, b, out, grad, np.flatnonzero(used), layout), None
        ratios = _blocks(_ratio(grad, out), layout)
        sides = [x.split_with_sizes(sizes) for x, sizes in zip((a, b), layout.lists, strict=True)]
        pulls = [
            (one * ratio.sum(1, True) - ratio @ two, two * ratio.sum(0)[:, None] - ratio.mT @ one)
            for ratio, one, two in zip(ratios, *sides, strict=True)
        ]
        return *map(torch.cat, zip(*pulls, strict=True)), None


def _squares(points: Tensor) -> Tensor:
    return points.square().sum(1, keepdim=True)


def _blocks(rows: Tensor, layout: Layout) -> list[Tensor]:
    pieces = zip(rows.split_with_sizes(layout.counts.tolist()), *layout.lists, strict=True)
    return [piece.view(height, width) for piece, height, width in pieces]


def _ratio(grad: Tensor, distances: Tensor) -> Tensor:
    return (grad / distances).masked_fill_(distances == 0, 0)


def _by_pairs(
    a: Tensor, b: Tensor, out: Tensor, grad: Tensor, rows: Any, layout: Layout
) -> tuple[Tensor, Tensor]:
    owners = (layout.starts + layout.counts).searchsorted(rows, "right")
    positions = np.divmod(rows - layout.starts[owners], layout.sizes[1][owners])
    i, j = (
        torch.from_numpy(position + (size.cumsum() - size)[owners])
        for position, size in zip(positions, layout.sizes, strict=True)
    )
    index = torch.from_numpy(rows)
    pull = (a[i] - b[j]) * _ratio(grad[index], out[index])[:, None]
    return torch.zeros_like(a).index_add_(0, i, pull), torch.zeros_like(b).index_add_(0, j, -pull)


euclidean = private.direct_apply(_Distances)
