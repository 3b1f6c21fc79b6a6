"""Distances and similarities. Where they pad, zeros add nothing to a norm or a product."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import wrap
from matchbox.masked.axes import normal_dim, row_dim
from matchbox.masked.packing import split_sizes
from matchbox.rules.linalg.contraction import fit_labels, from_end
from matchbox.rules.operands.broadcasting import broadcast, broadcast_sizes, expanded, sizes_of
from matchbox.rules.operands.finite import finite
from matchbox.rules.operands.rectangles import Groups
from matchbox.rules.table import rule, varies
from matchbox.values.base import lanes_for
from matchbox.values.layout import same_size

_AUTOMATIC = "use_mm_for_euclid_dist_if_necessary"
_FEW_POINTS = 25  # Up to here PyTorch subtracts. Its matrix product misses a distance of zero.


@rule(torch.cdist)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _AUTOMATIC) -> Any:
    if varies(p) or not same_size(sizes_of(x1)[-1], sizes_of(x2)[-1]):
        return NotImplemented
    lanes = lanes_for((x1, x2))
    left, right = [*from_end(x1.dim() - 2), "i", "c"], [*from_end(x2.dim() - 2), "j", "c"]
    (a, b), sizes = fit_labels([(x1, left), (x2, right)], lanes)
    out = [sizes[label] for label in (*from_end(max(a.dim(), b.dim()) - 2), "i", "j")]
    groups = Groups.of(lanes, [*out, sizes["c"]], 1 / 4, a.device)
    few = np.broadcast_to(np.maximum(out[-2], out[-1]) <= _FEW_POINTS, lanes.count)
    pieces = []
    for members, *pair in zip(groups.members, groups.pad(a, 0), groups.pad(b, 0), strict=True):
        exact = compute_mode == _AUTOMATIC and few[members].any()
        one, two = (x[(slice(None), *[None] * (len(out) + 1 - x.dim()))] for x in map(finite, pair))
        pieces.append(
            torch.cdist(one, two, p, "donot_use_mm_for_euclid_dist" if exact else compute_mode)
        )
    return groups.unpad(pieces, out)


def _along(measure: Callable[..., Tensor], tensors: list[Tensor], dim: int, keepdim: bool) -> Any:
    """`measure(*tensors, dim)` on the broadcast tensors. It must take no notice of zeros."""
    lanes, sizes = lanes_for(tensors), broadcast_sizes([sizes_of(x) for x in tensors])
    dim, batches = normal_dim(dim, len(sizes)), [expanded(x, sizes, lanes) for x in tensors]
    out = [*sizes[:dim], *[1] * keepdim, *sizes[dim + 1 :]]
    if isinstance(sizes[dim], int):
        rows = measure(*(x._rows for x in batches), row_dim(batches[0], dim))
        return wrap(rows, *split_sizes(out, lanes)[:2])
    groups = Groups.of(lanes, sizes, 1, batches[0].device)
    columns = zip(*(groups.pad(x, 0) for x in batches), strict=True)
    return groups.unpad([measure(*pieces, dim + 1) for pieces in columns], out)


@rule("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    # Without `eps`, a vector of padding would be divided by zero.
    if varies(eps) or eps <= 0 or not x1.dim() or not x2.dim():
        return NotImplemented
    return _along(lambda a, b, d: torch.cosine_similarity(a, b, d, eps), [x1, x2], dim, False)


@rule("pairwise_distance")
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    if varies(p, eps, keepdim) or not x1.dim() or not x2.dim():
        return NotImplemented
    gap = broadcast(lambda a, b: a - b + eps, (x1, x2), {})
    length = gap._sizes()[-1]
    if not isinstance(length, int) and (p < 0 or not length.all()):
        return NotImplemented
    return _along(lambda x, d: torch.norm(x, p, d, keepdim), [gap], -1, keepdim)
