"""Sums, products, means and variances."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic
from matchbox.masked.gathering import HALVES, take
from matchbox.masked.packing import like
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.reduce.segments import Segments, reduced
from matchbox.rules.shape.reshapes import flatten
from matchbox.rules.table import UncoveredError, decline_if, rule
from matchbox.values.layout import Layout


def _inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _wide(rows: Tensor) -> Tensor:
    """Half-precision values are added up in float32."""
    return rows.float() if rows.dtype in HALVES else rows


@rule("sum")
def total(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    segments = Segments(x, dim)
    if not segments.ragged:
        return segments.result(segments.rows.sum(segments.static, True, dtype=dtype), keepdim)
    dtype = dtype or x._rows.new_empty(0).sum().dtype  # Autocast has a say.
    return segments.result(segments.sum(_wide(segments.rows.to(dtype))).to(dtype), keepdim)


@rule("mean")
def mean(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    segments = Segments(x, dim)
    if not segments.ragged:
        return segments.result(segments.rows.mean(segments.static, True, dtype=dtype), keepdim)
    dtype = dtype or x.dtype
    if not _inexact(dtype):
        raise UncoveredError
    rows = segments.rows.to(torch.promote_types(dtype, torch.float32))
    return segments.result((segments.sum(rows) / segments.count).to(dtype), keepdim)


@rule("nansum")
def nansum(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    decline_if(x.is_complex())
    rows = x._rows.unsqueeze(-1).nansum(-1, dtype=dtype)
    return total(like(x, rows), dim, keepdim, dtype=rows.dtype)  # Autocast widens only `sum`.


@rule("nanmean")
def nanmean(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    decline_if(not x.is_floating_point() or not (dtype or x.dtype).is_floating_point)
    summed = nansum(x, dim, keepdim, dtype=dtype)
    return like(summed, summed._rows / total(like(x, ~x._rows.isnan()), dim, keepdim)._rows)


@rule("count_nonzero")
def count_nonzero(x: MaskedBatch, dim: Any = None) -> Any:
    return total(like(x, x._rows != 0), dim)


@rule("var std var_mean std_mean", with_op=True)
def variance(
    op: Any,
    x: MaskedBatch,
    dim: Any = None,
    unbiased: Any = None,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    if isinstance(dim, bool) and unbiased is None and not keepdim:
        dim, unbiased = None, dim
    decline_if(unbiased is not None and (correction is not None or not isinstance(unbiased, bool)))
    correction = int(unbiased is not False) if correction is None else correction
    decline_if(not isinstance(correction, (int, float)))
    segments = Segments(x, dim)
    if not segments.ragged or segments.even:
        rows = segments.reduce(lambda t, dims: op(t, dims, correction=correction, keepdim=True), 0)
        return segments.result(rows, keepdim)
    decline_if(not x.is_floating_point() or correction > 1)
    rows = _wide(require_finite(segments.rows))
    # Constant values have a deviation of exactly 0, which rounding in the mean would spoil.
    center = (segments.sum(rows) / segments.count).detach()
    center = center + segments.sum(rows - segments.spread(center)) / segments.count
    squares = segments.sum((rows - segments.spread(center)).square())
    out = squares / (segments.count.to(rows.dtype) - correction).clamp_min(0)
    if op.__name__.startswith("std"):
        flat = out == 0  # As in PyTorch, a deviation of zero has a gradient of zero.
        out = out.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)
    if op.__name__.endswith("mean"):
        middle = segments.sum(rows) / segments.count
        return segments.result((out.to(x.dtype), middle.to(x.dtype)), keepdim)
    return segments.result(out.to(x.dtype), keepdim)


@rule("prod")
def prod(x: MaskedBatch, *dim: Any, dtype: Any = None, **named: Any) -> Any:
    def along(dim: int, keepdim: bool = False) -> Any:
        out = reduced(x, [dim], keepdim, lambda t, dims: t.prod(dims[0], True, dtype=dtype), 1)
        return require_finite(out)  # One zero in any example changes the gradient formula of all.

    return along(*dim, **named) if dim or named else prod(flatten(x), 0, dtype=dtype)


@rule("logsumexp", torch.special.logsumexp)
def logsumexp(x: MaskedBatch, dim: Any, keepdim: bool = False) -> Any:
    decline_if(dim is None)
    x = x if _inexact(x.dtype) else like(x, x._rows.to(torch.get_default_dtype()))
    return reduced(x, dim, keepdim, lambda t, dims: t.logsumexp(dims, True), -torch.inf)


@rule("trace")
def trace(input: MaskedBatch) -> Any:
    dtype = input._rows.new_zeros((1,) * input.dim()).trace().dtype
    x = make_dynamic(input, (0, 1))
    diagonal = Layout.of(x._lanes, [np.minimum(*x._layout.sizes)])
    rows = take(x._rows, x._layout.locate(diagonal.owners, diagonal.coords * 2))
    return total(wrap(rows, diagonal, (0,)), dtype=dtype)
