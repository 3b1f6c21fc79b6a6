"""Norms, distances and similarities. Zeros of padding add nothing to a norm or a product."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import normal_dim, row_dim, store_as
from matchbox.masked.packing import like, split_sizes
from matchbox.rules.linalg.contraction import fit_labels, from_end
from matchbox.rules.linalg.distances import FEW_POINTS, euclidean
from matchbox.rules.operands.broadcasting import (
    as_batch,
    broadcast,
    broadcast_sizes,
    expanded,
    sizes_of,
)
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.operands.size_groups import SizeGroups
from matchbox.rules.reduce.segments import Segments, dims_of
from matchbox.rules.table import decline_if, rule, varies
from matchbox.values.base import lanes_for
from matchbox.values.layout import has_large_blocks, same_size
from matchbox.values.number import Number

_AUTOMATIC = "use_mm_for_euclid_dist_if_necessary"
_SUBTRACTING = "donot_use_mm_for_euclid_dist"


@rule(torch.linalg.vector_norm)
def vector_norm(
    x: MaskedBatch, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    decline_if(not isinstance(ord, (int, float)))
    segments = Segments(x, dim)
    if ord < 0 or ord == torch.inf:
        segments.require_elements()
    fill = None if ord < 0 else 0  # Only infinity is neutral then, and could tie with a real one.
    measure = partial(torch.linalg.vector_norm, keepdim=True, dtype=dtype)
    rows = segments.reduce(lambda t, dims: measure(t, ord, dims), fill)
    return segments.result(rows, keepdim)


@rule(torch.norm, Tensor.norm)
def norm(
    input: MaskedBatch,
    p: Any = "fro",
    dim: Any = None,
    keepdim: bool = False,
    out: None = None,
    dtype: Any = None,
) -> Any:
    frobenius = p == "fro" and (not isinstance(dim, (tuple, list)) or len(dim) <= 2)
    return vector_norm(input, 2 if frobenius or p is None else p, dim, keepdim, dtype=dtype)


@rule(torch.linalg.matrix_norm)
def matrix_norm(
    x: MaskedBatch, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, **options: Any
) -> Any:
    decline_if(not isinstance(ord, str) or ord != "fro" or len(dim) != 2)
    return vector_norm(x, 2, dim, keepdim, **options)


@rule(torch.linalg.norm)
def linalg_norm(
    x: MaskedBatch, ord: Any = None, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    dims = dims_of(x, dim)
    if ord is None and (dim is None or len(dims) <= 2):
        return vector_norm(x, 2, dim, keepdim, **options)
    return (vector_norm if len(dims) == 1 else matrix_norm)(x, ord, dims, keepdim, **options)


@rule("dist")
def dist(input: Tensor, other: Tensor, p: Any = 2) -> Any:
    decline_if(input.dtype != other.dtype or Number in (type(input), type(other)))
    return vector_norm(broadcast(torch.sub, (input, other), {}), p)


@rule(F.normalize)
def normalize(
    x: MaskedBatch, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: None = None
) -> Any:
    decline_if(isinstance(eps, Tensor))
    length = norm(x, p, dim, True)
    return broadcast(torch.div, (x, like(length, length._rows.clamp_min(eps))), {})


@rule(torch.cdist)
def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str = _AUTOMATIC) -> Any:
    decline_if(varies(p) or not same_size(sizes_of(x1)[-1], sizes_of(x2)[-1]))
    lanes = lanes_for((x1, x2))
    left, right = [*from_end(x1.dim() - 2), "i", "c"], [*from_end(x2.dim() - 2), "j", "c"]
    (a, b), sizes = fit_labels([(x1, left), (x2, right)])
    out = [sizes[label] for label in (*from_end(max(a.dim(), b.dim()) - 2), "i", "j")]
    layout, axes, static = split_sizes(out, lanes)
    is_usual = p == 2 and compute_mode == _AUTOMATIC and isinstance(sizes["c"], int)
    if is_usual and axes == (len(out) - 2, len(out) - 1) and set(static) <= {1}:
        is_wide = a.dtype == b.dtype and a.dtype in (torch.float32, torch.float64)
        if is_wide and has_large_blocks(layout, a.device) and not autocasting("cpu"):
            points = (store_as(as_batch(x), [x.dim() - 2])._rows.flatten(1) for x in (a, b))
            rows = euclidean(*map(require_finite, points), layout)
            return wrap(rows.view(-1, *static), layout, axes)
    groups = SizeGroups.of(lanes, [*out, sizes["c"]], 1 / 4, a.device)
    few = np.broadcast_to(np.maximum(out[-2], out[-1]) <= FEW_POINTS, lanes.count)
    pieces = []
    for members, *pair in zip(groups.members, groups.pad(a, 0), groups.pad(b, 0), strict=True):
        exact = compute_mode == _AUTOMATIC and few[members].any()
        one, two = (require_finite(x)[:, *[None] * (len(out) + 1 - x.dim())] for x in pair)
        pieces.append(torch.cdist(one, two, p, _SUBTRACTING if exact else compute_mode))
    return groups.unpad(pieces, out)


def _along(measure: Callable[..., Tensor], tensors: list[Tensor], dim: int, keepdim: bool) -> Any:
    """`measure(*tensors, dim)` on the broadcast tensors. It must take no notice of zeros."""
    lanes, sizes = lanes_for(tensors), broadcast_sizes([sizes_of(x) for x in tensors])
    dim, batches = normal_dim(dim, len(sizes)), [expanded(x, sizes, lanes) for x in tensors]
    out = [*sizes[:dim], *[1] * keepdim, *sizes[dim + 1 :]]
    if isinstance(sizes[dim], int):
        rows = measure(*(x._rows for x in batches), row_dim(batches[0], dim))
        return wrap(rows, *split_sizes(out, lanes)[:2])
    groups = SizeGroups.of(lanes, sizes, 1, batches[0].device)
    columns = zip(*(groups.pad(x, 0) for x in batches), strict=True)
    return groups.unpad([measure(*pieces, dim + 1) for pieces in columns], out)


@rule("cosine_similarity")
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    # Without `eps`, a vector of padding would be divided by zero.
    decline_if(varies(eps) or eps <= 0 or not x1.dim() or not x2.dim())
    return _along(lambda a, b, d: torch.cosine_similarity(a, b, d, eps), [x1, x2], dim, False)


@rule("pairwise_distance")
def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Any:
    decline_if(varies(p, eps, keepdim) or not x1.dim() or not x2.dim())
    gap = broadcast(lambda a, b: a - b + eps, (x1, x2), {})
    length = gap._sizes()[-1]
    decline_if(not isinstance(length, int) and (p < 0 or not length.all()))
    return _along(lambda x, d: torch.norm(x, p, d, keepdim), [gap], -1, keepdim)
