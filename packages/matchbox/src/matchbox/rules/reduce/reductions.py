"""Sums, and the reductions that are made of them or have a neutral value to pad with."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic
from matchbox.masked.gathering import HALVES, take
from matchbox.masked.packing import like, shared
from matchbox.rules.elementwise.pointwise import item
from matchbox.rules.operands.broadcasting import broadcast, same_shape, sizes_of, stretch
from matchbox.rules.operands.finite import finite
from matchbox.rules.reduce.segments import Lines, dims_of
from matchbox.rules.shape.dimensions import flatten
from matchbox.rules.spellings import spelled
from matchbox.rules.table import rule, varies
from matchbox.state.lanes import running
from matchbox.values.base import lanes_for
from matchbox.values.layout import Layout
from matchbox.values.number import Number, number


def _inexact(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex


def _wide(rows: Tensor) -> Tensor:
    """Half-precision values are added up in float32."""
    return rows.float() if rows.dtype in HALVES else rows


@spelled("sum")
def total(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    lines = Lines(x, dims_of(x, dim))
    if not lines.ragged:
        return lines.result(lines.rows.sum(lines.static, True, dtype=dtype), keepdim)
    dtype = dtype or x._rows.new_empty(0).sum().dtype  # Autocast has a say.
    return lines.result(lines.sum(_wide(lines.rows.to(dtype))).to(dtype), keepdim)


@spelled("mean")
def mean(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    lines = Lines(x, dims_of(x, dim))
    if not lines.ragged:
        return lines.result(lines.rows.mean(lines.static, True, dtype=dtype), keepdim)
    dtype = dtype or x.dtype
    if not _inexact(dtype):
        return NotImplemented
    rows = lines.rows.to(torch.promote_types(dtype, torch.float32))
    return lines.result((lines.sum(rows) / lines.count).to(dtype), keepdim)


@spelled("nansum")
def nansum(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if x.is_complex():
        return NotImplemented
    rows = x._rows.unsqueeze(-1).nansum(-1, dtype=dtype)
    return total(like(x, rows), dim, keepdim, dtype=rows.dtype)  # Autocast widens only `sum`.


@spelled("nanmean")
def nanmean(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    if not x.is_floating_point() or not (dtype or x.dtype).is_floating_point:
        return NotImplemented
    summed = nansum(x, dim, keepdim, dtype=dtype)
    return like(summed, summed._rows / total(like(x, ~x._rows.isnan()), dim, keepdim)._rows)


@spelled("count_nonzero")
def count_nonzero(x: MaskedBatch, dim: Any = None) -> Any:
    return total(like(x, x._rows != 0), dim)


@spelled("var std var_mean std_mean", generic=True)
def spread(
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
    if unbiased is not None and (correction is not None or not isinstance(unbiased, bool)):
        return NotImplemented
    correction = int(unbiased is not False) if correction is None else correction
    if not isinstance(correction, (int, float)):
        return NotImplemented
    lines = Lines(x, dims_of(x, dim))
    if not lines.ragged or lines.even:
        rows = lines.reduce(lambda t, dims: op(t, dims, correction=correction, keepdim=True), 0)
        return lines.result(rows, keepdim)
    if not x.is_floating_point() or correction > 1:
        return NotImplemented
    rows = _wide(finite(lines.rows))
    # Constant values have a deviation of exactly 0, which rounding in the mean would spoil.
    center = (lines.sum(rows) / lines.count).detach()
    center = center + lines.sum(rows - lines.spread(center)) / lines.count
    squares = lines.sum((rows - lines.spread(center)).square())
    out = squares / (lines.count.to(rows.dtype) - correction).clamp_min(0)
    if op.__name__.startswith("std"):
        flat = out == 0  # As in PyTorch, a deviation of zero has a gradient of zero.
        out = out.masked_fill(flat, 1).sqrt().masked_fill(flat, 0)
    if op.__name__.endswith("mean"):
        middle = lines.sum(rows) / lines.count
        return lines.result((out.to(x.dtype), middle.to(x.dtype)), keepdim)
    return lines.result(out.to(x.dtype), keepdim)


@spelled("any all", generic=True)
def truth(op: Any, x: MaskedBatch, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None and x._rank == 2 and private.is_detecting_causality():
        return x._rows.all()  # One hint for all examples. Without it the mask gives the same.
    lines = Lines(x, dims_of(x, dim))
    rows = lines.reduce(lambda t, dims: op(t, dims, True), op.__name__ == "all")
    return lines.result(rows, keepdim)


@spelled("prod")
def prod(x: MaskedBatch, *dim: Any, dtype: Any = None, **named: Any) -> Any:
    def along(dim: int, keepdim: bool = False) -> Any:
        lines = Lines(x, dims_of(x, [dim]))
        rows = lines.reduce(lambda t, dims: t.prod(dims[0], True, dtype=dtype), 1)
        # One zero in any example changes the formula for the gradient of all.
        return lines.result(finite(rows), keepdim)

    return along(*dim, **named) if dim or named else prod(flatten(x), 0, dtype=dtype)


@spelled("logsumexp", torch.special.logsumexp)
def logsumexp(x: MaskedBatch, dim: Any, keepdim: bool = False) -> Any:
    if dim is None:
        return NotImplemented
    x = x if _inexact(x.dtype) else like(x, x._rows.to(torch.get_default_dtype()))
    lines = Lines(x, dims_of(x, dim))
    return lines.result(lines.reduce(lambda t, dims: t.logsumexp(dims, True), -torch.inf), keepdim)


@spelled(torch.linalg.vector_norm)
def vector_norm(
    x: MaskedBatch, ord: Any = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    if not isinstance(ord, (int, float)):
        return NotImplemented
    lines, keys = Lines(x, dims_of(x, dim)), None
    if ord < 0 or ord == torch.inf:
        lines.require_elements()
    if ord < 0 and lines.ragged:
        keys = lines.lengths  # Only infinity is neutral here, and it could tie with a real one.
    rows = lines.reduce(
        lambda t, dims: torch.linalg.vector_norm(t, ord, dims, True, dtype=dtype), 0, keys
    )
    return lines.result(rows, keepdim)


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


@spelled(torch.linalg.matrix_norm)
def matrix_norm(
    x: MaskedBatch, ord: Any = "fro", dim: Any = (-2, -1), keepdim: bool = False, **options: Any
) -> Any:
    if not isinstance(ord, str) or ord != "fro" or len(dim) != 2:
        return NotImplemented
    return vector_norm(x, 2, dim, keepdim, **options)


@spelled(torch.linalg.norm)
def linalg_norm(
    x: MaskedBatch, ord: Any = None, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    dims = dims_of(x, dim)
    if ord is None and (dim is None or len(dims) <= 2):
        return vector_norm(x, 2, dim, keepdim, **options)
    return (vector_norm if len(dims) == 1 else matrix_norm)(x, ord, dims, keepdim, **options)


@rule("dist")
def dist(input: Tensor, other: Tensor, p: Any = 2) -> Any:
    if input.dtype != other.dtype or Number in (type(input), type(other)):
        return NotImplemented
    return vector_norm(broadcast(torch.sub, (input, other), {}), p)


@rule(F.normalize)
def normalize(
    x: MaskedBatch, p: Any = 2.0, dim: Any = 1, eps: Any = 1e-12, out: None = None
) -> Any:
    length = norm(x, p, dim, True)
    if length is NotImplemented or isinstance(eps, Tensor):
        return NotImplemented
    return broadcast(torch.div, (x, like(length, length._rows.clamp_min(eps))), {})


@rule("trace")
def trace(input: MaskedBatch) -> Any:
    dtype = input._rows.new_zeros((1,) * input.dim()).trace().dtype
    x = make_dynamic(input, (0, 1))
    diagonal = Layout.of(x._lanes, [np.minimum(*x._layout.sizes)])
    rows = take(x._rows, x._layout.locate(diagonal.owners, diagonal.coords * 2))
    return total(wrap(rows, diagonal, (0,)), dtype=dtype)


@rule("bincount")
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    lanes = lanes_for((input, weights))
    if input.dim() != 1 or input.dtype != torch.int64 or type(minlength) is not int:
        return NotImplemented
    x = make_dynamic(shared(input, lanes), [0])
    if weights is not None:
        if not same_shape(sizes_of(weights), x._sizes()) or not x._layout.counts.all():
            return NotImplemented
        weights = make_dynamic(shared(weights, lanes), [0])._rows
    values, sizes = x._rows.cpu().numpy(), np.full(lanes.count, minlength)
    if min(values.min(initial=0), minlength) < 0:
        return NotImplemented
    np.maximum.at(sizes, x._layout.owners, values + 1)
    layout = Layout.of(lanes, [sizes])
    bins = torch.from_numpy(layout.starts[x._layout.owners] + values).to(x.device)
    return wrap(bins.bincount(weights, layout.total), layout, (0,))


@rule("equal")
def equal(input: Tensor, other: Tensor) -> Any:
    lanes, one, two = lanes_for((input, other)), sizes_of(input), sizes_of(other)
    if input.dtype != other.dtype or Number in (type(input), type(other)):
        return NotImplemented
    same = np.full(lanes.count, len(one) == len(two))
    for a, b in zip(one, two, strict=False):
        same &= a == b
    if part := lanes.where(same):
        with running(part):
            pair = [shared(x, lanes)._narrow(part) for x in (input, other)]
            same[same] = truth(torch.all, stretch(torch.eq, pair, boxes=True))._rows.tolist()
    return number(same.tolist(), lanes)


@rule("allclose")
def allclose(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    if input.dtype != other.dtype or varies(*args, *kwargs.values()):
        return NotImplemented
    close = stretch(lambda a, b: a.isclose(b, *args, **kwargs), (input, other), boxes=True)
    return item(truth(torch.all, close))


@rule("is_nonzero")
def is_nonzero(input: MaskedBatch) -> Any:
    return item(like(input, input._rows != 0))
