"""Adaptive pooling and interpolation, whose windows depend on each example's own sizes.

Both work on one dimension at a time. `taps.py` says which positions each new one is made of.
"""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.gathering import reread
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.reduce.segments import joined
from matchbox.rules.reduce.sums import mean
from matchbox.rules.spatial import taps
from matchbox.rules.spatial.checks import check_images, checked_rank, trial_run
from matchbox.rules.spatial.images import Images, as_rows, ends_static, run_on_rows
from matchbox.rules.table import decline_if, rule, varies
from matchbox.state.lanes import Ints
from matchbox.values.layout import Layout, Size, index_tensor
from matchbox.values.number import as_size


class _Taps(NamedTuple):
    """For each position of `layout`, the rows that it reads."""

    layout: Layout
    sources: Tensor
    weights: Tensor | None = None
    unused: Tensor | None = None


def _taps_of(rows: Tensor, old: Layout, dim: int, size: Ints, find: Callable[..., Any]) -> _Taps:
    """Resize one dimension."""
    new = Layout.of(old.lanes, [*old.sizes[:dim], size, *old.sizes[dim + 1 :]])
    device, dtype = rows.device, torch.promote_types(rows.dtype, torch.float32)

    def plan() -> _Taps:
        line = Layout.of(old.lanes, [size])
        own = line.owners[:, None]
        positions, weights = find(line.coords[0][:, None], old.sizes[dim][own], size[own])
        entries = line.starts[new.owners] + new.coords[dim]
        coords = [coord[:, None] for coord in new.coords]
        coords[dim] = positions[entries]
        sources = index_tensor(old.locate(new.owners[:, None], coords), device)
        if weights is None:
            return _Taps(new, sources)
        unused = np.isnan(weights := weights[entries, :, None])
        factors = index_tensor(np.nan_to_num(weights), device, dtype)
        return _Taps(new, sources, factors, index_tensor(unused, device) if unused.any() else None)

    return old.memo(("taps", new, dim, find, device, dtype), plan)


def _gather(rows: Tensor, sources: Tensor) -> Tensor:
    return rows.index_select(0, sources.flatten()).view(*sources.shape, -1)


def _blend(images: Images, sizes: Sequence[Size], finders: Sequence[Any], dtype: Any) -> Any:
    rows, layout = images.rows, images.layout
    for dim in reversed(range(len(sizes))):
        size = images.each(sizes[dim])
        layout, sources, weights, unused = _taps_of(rows, layout, dim, size, finders[dim])
        if weights is None:
            rows = reread(rows, sources.flatten())
            continue
        rows = rows.to(torch.promote_types(dtype, torch.float32))
        read = _gather(rows, sources)
        read = read if unused is None else read.masked_fill(unused, 0)
        rows = require_finite((read * weights.to(rows.dtype)).sum(1))
    return images.batch(rows.to(dtype), sizes)


def _resample(
    x: MaskedBatch,
    sizes: Sequence[Size],
    op: Callable[[Tensor, Any], Any],
    by_taps: Callable[[Images], Any] | None,
) -> Any:
    """`op(image, its sizes)` for each image: in one call, by taps, or in a call for each."""
    rank = len(sizes)
    if ends_static(x, rank) and all(isinstance(size, int) for size in sizes):
        return run_on_rows(lambda rows: op(rows, sizes), x, rank)
    images = Images(x, rank)
    # Taps take several passes, so they are faster only for small images.
    positions = max(images.layout.total, images.layout_of(sizes).total)
    if by_taps and 8 * positions < images.call_cost() * images.layout.lanes.count:
        with contextlib.suppress(taps.UnclearError):
            return by_taps(images)
    shapes = np.stack([images.each(size) for size in sizes], 1).tolist()
    results = list(map(op, images.split(), shapes))
    return joined(results, lambda parts: images.batch(as_rows(parts), sizes))


def _sizes(asked: Any, x: MaskedBatch, rank: int) -> list[Size]:
    asked = asked if isinstance(asked, (tuple, list)) else [asked] * rank
    pairs = zip(asked, x._sizes()[-rank:], strict=True)
    sizes = [own if size is None else as_size(size) for size, own in pairs]
    if any(np.any(size < 1) for size in sizes):
        raise ValueError("The result is empty.")
    return sizes


def _adaptive_arguments(op: Any, x: Tensor, asked: Any) -> tuple[MaskedBatch, int, list[Size]]:
    x = as_batch(x)
    rank = checked_rank(op, x)
    if not x.is_floating_point() or asked is None or (rank == 1 and _has_none(asked)):
        raise TypeError("The input must be floating-point, and the size a number.")
    return x, rank, _sizes(asked, x, rank)


def _has_none(sizes: Any) -> bool:
    return isinstance(sizes, (tuple, list)) and any(size is None for size in sizes)


@rule("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", with_op=True)
def adaptive_avg_pool(op: Any, input: MaskedBatch, output_size: Any) -> Any:
    input, rank, sizes = _adaptive_arguments(op, input, output_size)

    def by_taps(images: Images) -> Any:
        dtype = op(input._rows.new_zeros([1] * input.dim()), [1] * rank).dtype
        if all(isinstance(size, int) and size == 1 for size in sizes):
            return mean(input, list(range(-rank, 0)), True, dtype=dtype)
        return _blend(images, sizes, [taps.area] * rank, dtype)

    return _resample(input, sizes, op, by_taps)


@rule(*(f"adaptive_max_pool{n}d adaptive_max_pool{n}d_with_indices" for n in "123"), with_op=True)
def adaptive_max_pool(op: Any, input: MaskedBatch, output_size: Any, **options: Any) -> Any:
    input, _, sizes = _adaptive_arguments(op, input, output_size)
    decline_if(varies(*options.values()))
    run = partial(op, **options)
    return _resample(input, sizes, run, partial(_max_of_taps, run, sizes))


def _max_of_taps(op: Any, sizes: Sequence[Size], images: Images) -> Any:
    rank = len(sizes)
    sample = op(images.rows.new_zeros([1] * (len(images.lead) + rank)), [1] * rank)
    rows, layout = images.rows.detach(), images.layout
    chosen = torch.arange(len(rows), device=rows.device)[:, None].expand_as(rows)
    # The last dimension first, so that the first maximum or the last NaN wins, as in PyTorch.
    for dim in reversed(range(rank)):
        layout, sources, *_ = _taps_of(rows, layout, dim, images.each(sizes[dim]), taps.area)
        best, tap = F.adaptive_max_pool1d_with_indices(_gather(rows, sources).mT, [1])
        rows, chosen = best[..., 0], chosen.gather(0, sources.gather(1, tap[..., 0]))
    dtype = (sample[0] if isinstance(sample, tuple) else sample).dtype
    values = images.batch(reread(images.rows, chosen, torch.gather).to(dtype), sizes)
    if not isinstance(sample, tuple):
        return values
    starts = index_tensor(images.layout.starts[layout.owners, None], rows.device)
    return values, images.batch(chosen - starts, sizes)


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
    input, rank = as_batch(input), input.dim() - 2
    factors = scale_factor if isinstance(scale_factor, (tuple, list)) else [scale_factor] * rank
    decline_if(rank < 1 or varies(*factors, align_corners, recompute_scale_factor, antialias))
    decline_if(_has_none(size) or (size is None) == (scale_factor is None))
    check_images(input, rank)
    if size is None:
        scaled = [np.floor(n * f) for n, f in zip(input._sizes()[2:], factors, strict=True)]
        sizes: list[Size] = [n.astype(np.int64) if n.ndim else int(n) for n in scaled]
    else:
        sizes = _sizes(size, input, rank)
    decline_if(any(np.any(n < 1) for n in sizes))

    def run(x: Tensor, own: Any) -> Any:
        options = (mode, align_corners, recompute_scale_factor, antialias)
        if "nearest" in mode or antialias or not x.is_floating_point():
            x = x.clone(memory_format=torch.contiguous_format)  # Other kernels give other answers.
        return F.interpolate(x, None if size is None else own, scale_factor, *options)

    def by_taps(images: Images) -> Any:
        dtype = trial_run(lambda x: run(x, [1] * rank), input, rank).dtype
        precision = np.float64 if dtype == torch.float64 else np.float32
        given = [None] * rank if recompute_scale_factor else factors
        finders = [taps.finder(mode, f, align_corners, antialias, precision) for f in given]
        return _blend(images, sizes, finders, dtype)

    # For a result of width 1, PyTorch's antialiasing does not follow its own formula.
    irregular = not input.is_floating_point() or (antialias and np.any(sizes[-1] == 1))
    return _resample(input, sizes, run, None if irregular else by_taps)
