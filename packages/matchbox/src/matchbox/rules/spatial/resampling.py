"""Adaptive pooling and interpolation, whose windows depend on each example's own sizes.

Both work on one dimension at a time: each position of the result reads a few *taps*.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.gathering import reread
from matchbox.masked.packing import shared
from matchbox.rules.operands.finite import finite
from matchbox.rules.reduce.reductions import mean
from matchbox.rules.spatial import weights as taps
from matchbox.rules.spatial.planes import (
    Planes,
    as_rows,
    check_planes,
    folded,
    is_regular,
    rehearse,
)
from matchbox.rules.spatial.pooling import call_cost, rank_of
from matchbox.rules.table import rule, varies
from matchbox.state.lanes import Ints
from matchbox.values.base import lanes_for
from matchbox.values.layout import Layout, Size, index_tensor
from matchbox.values.number import as_size


def _read(
    rows: Tensor, old: Layout, dim: int, size: Ints, find: Callable[..., Any]
) -> tuple[Tensor, Any, Layout]:
    """Resize one dimension: the rows of each position's taps, their weights, and the layout."""
    new = Layout.of(old.lanes, [*old.sizes[:dim], size, *old.sizes[dim + 1 :]])
    line = Layout.of(old.lanes, [size])
    own = line.owners[:, None]
    positions, weights = find(line.coords[0][:, None], old.sizes[dim][own], size[own])
    entries = line.starts[new.owners] + new.coords[dim]
    coords = [coord[:, None] for coord in new.coords]
    coords[dim] = positions[entries]
    sources = old.locate(new.owners[:, None], coords)
    return index_tensor(sources, rows.device), None if weights is None else weights[entries], new


def _gather(rows: Tensor, sources: Tensor) -> Tensor:
    return rows.index_select(0, sources.flatten()).view(*sources.shape, -1)


def _blend(planes: Planes, sizes: Sequence[Size], finders: Sequence[Any], dtype: Any) -> Any:
    rows, layout = planes.rows, planes.layout
    for dim in reversed(range(len(sizes))):
        sources, weights, layout = _read(rows, layout, dim, planes.each(sizes[dim]), finders[dim])
        if weights is None:
            rows = reread(rows, sources.flatten())
            continue
        rows = rows.to(torch.promote_types(dtype, torch.float32))
        read, unused = _gather(rows, sources), np.isnan(weights)[..., None]
        factors = index_tensor(np.nan_to_num(weights)[..., None], rows.device, rows.dtype)
        if unused.any():
            read = read.masked_fill(index_tensor(unused, rows.device), 0)
        rows = finite((read * factors).sum(1))
    return planes.batch(rows.to(dtype), sizes)


def _is_large(planes: Planes, sizes: Sequence[Size]) -> bool:
    """Whether a call for each plane is faster than taps, which take several passes."""
    positions = max(planes.layout.total, planes.layout_of(sizes).total)
    return 8 * positions >= call_cost(planes) * planes.layout.lanes.count


def _alone(planes: Planes, sizes: Sequence[Size], op: Callable[[Tensor, Any], Any]) -> Any:
    shapes = np.stack([planes.each(size) for size in sizes], 1).tolist()
    results = list(map(op, planes.split(), shapes))
    if isinstance(results[0], tuple):
        return tuple(planes.batch(as_rows(part), sizes) for part in zip(*results, strict=True))
    return planes.batch(as_rows(results), sizes)


def _sizes(asked: Any, x: MaskedBatch, rank: int) -> list[Size]:
    asked = asked if isinstance(asked, (tuple, list)) else [asked] * rank
    pairs = zip(asked, x._sizes()[-rank:], strict=True)
    sizes = [own if size is None else as_size(size) for size, own in pairs]
    if any(np.any(size < 1) for size in sizes):
        raise ValueError("The result is empty.")
    return sizes


def _is_fixed(x: MaskedBatch, sizes: Sequence[Size]) -> bool:
    return is_regular(x, len(sizes)) and all(isinstance(size, int) for size in sizes)


def _adaptive_sizes(op: Any, x: MaskedBatch, asked: Any) -> list[Size]:
    rank = rank_of(op)
    check_planes(x, rank)
    if not x.is_floating_point() or asked is None or (rank == 1 and _has_none(asked)):
        raise TypeError("The input must be floating-point, and the size a number.")
    return _sizes(asked, x, rank)


def _has_none(sizes: Any) -> bool:
    return isinstance(sizes, (tuple, list)) and any(size is None for size in sizes)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", generic=True)
def adaptive_avg_pool(op: Any, input: MaskedBatch, output_size: Any) -> Any:
    input = shared(input, lanes_for(input))
    sizes = _adaptive_sizes(op, input, output_size)
    rank = len(sizes)
    if _is_fixed(input, sizes):
        return folded(lambda x: op(x, sizes), input, rank)
    planes = Planes(input, rank)
    if _is_large(planes, sizes):
        return _alone(planes, sizes, op)
    dtype = op(input._rows.new_zeros([1] * input.dim()), [1] * rank).dtype
    if all(isinstance(size, int) and size == 1 for size in sizes):
        return mean(input, list(range(-rank, 0)), True, dtype=dtype)
    return _blend(planes, sizes, [taps.area] * rank, dtype)


@rule(*(f"adaptive_max_pool{n}d adaptive_max_pool{n}d_with_indices" for n in "123"), generic=True)
def adaptive_max_pool(op: Any, input: MaskedBatch, output_size: Any, **options: Any) -> Any:
    input = shared(input, lanes_for(input))
    sizes = _adaptive_sizes(op, input, output_size)
    rank, run = len(sizes), partial(op, **options)
    if varies(*options.values()):
        return NotImplemented
    if _is_fixed(input, sizes):
        return folded(lambda x: run(x, sizes), input, rank)
    planes = Planes(input, rank)
    if _is_large(planes, sizes):
        return _alone(planes, sizes, run)
    sample = run(input._rows.new_zeros([1] * input.dim()), [1] * rank)
    rows, layout = planes.rows.detach(), planes.layout
    chosen = torch.arange(len(rows), device=rows.device)[:, None].expand_as(rows)
    # The last dimension first, so that the first maximum or the last NaN wins, as in PyTorch.
    for dim in reversed(range(rank)):
        sources, _, layout = _read(rows, layout, dim, planes.each(sizes[dim]), taps.area)
        best, tap = F.adaptive_max_pool1d_with_indices(_gather(rows, sources).mT, [1])
        rows, chosen = best[..., 0], chosen.gather(0, sources.gather(1, tap[..., 0]))
    dtype = (sample[0] if isinstance(sample, tuple) else sample).dtype
    values = planes.batch(reread(planes.rows, chosen, torch.gather).to(dtype), sizes)
    if not isinstance(sample, tuple):
        return values
    starts = index_tensor(planes.layout.starts[layout.owners, None], rows.device)
    return values, planes.batch(chosen - starts, sizes)


@rule(F.interpolate)
def interpolate(
    input: MaskedBatch,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    input, rank = shared(input, lanes_for(input)), input.dim() - 2
    factors = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor] * rank
    if rank < 1 or varies(*factors, align_corners, recompute_scale_factor, antialias):
        return NotImplemented
    if _has_none(size) or (size is None) == (scale_factor is None):
        return NotImplemented
    check_planes(input, rank)
    if size is None:
        scaled = [np.floor(n * f) for n, f in zip(input._sizes()[2:], factors, strict=True)]
        sizes: list[Size] = [n.astype(np.int64) if n.ndim else int(n) for n in scaled]
    else:
        sizes = _sizes(size, input, rank)
    if any(np.any(n < 1) for n in sizes):
        return NotImplemented

    def run(x: Tensor, own: Any) -> Any:
        options = (mode, align_corners, recompute_scale_factor, antialias)
        if "nearest" in mode or antialias or not x.is_floating_point():
            x = x.clone(memory_format=torch.contiguous_format)  # Other kernels give other answers.
        return F.interpolate(x, None if size is None else own, scale_factor, *options)

    if _is_fixed(input, sizes):
        return folded(lambda x: run(x, sizes), input, rank)
    planes = Planes(input, rank)
    # For a result of width 1, PyTorch's antialiasing does not follow its own formula.
    irregular = not input.is_floating_point() or (antialias and np.any(sizes[-1] == 1))
    if irregular or _is_large(planes, sizes):
        return _alone(planes, sizes, run)
    dtype = rehearse(lambda x: run(x, [1] * rank), input, rank).dtype
    precision = np.float64 if dtype == torch.float64 else np.float32
    finders = [
        taps.finder(
            mode, None if recompute_scale_factor else f, align_corners, antialias, precision
        )
        for f in factors
    ]
    try:
        return _blend(planes, sizes, finders, dtype)
    except taps.UnclearError:
        return _alone(planes, sizes, run)
