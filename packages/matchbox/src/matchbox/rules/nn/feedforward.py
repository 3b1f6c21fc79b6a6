"""Linear layers, and activations that are not elementwise. They never see padding."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import make_static, normal_dim, row_dim, store_as
from matchbox.masked.packing import like, narrowed
from matchbox.rules.linalg.products import matmul
from matchbox.rules.nn.projections import may_gain, project, projection
from matchbox.rules.operands.broadcasting import as_batch, broadcast, same_shape, sizes_of
from matchbox.rules.shape.dimensions import transpose
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.values.base import lanes_for


def probe(x: Tensor | None, *shape: int) -> Any:
    """A small tensor like `x`, on which an op checks dtypes and shows that of its result."""
    return None if x is None else torch.ones(shape, dtype=x.dtype, device=x.device)


def channels_second(x: MaskedBatch) -> Tensor:
    """The rows as `[anything, channels, *the rest]`. Dimension 1 of `x` must be static."""
    return x._rows.flatten(0, row_dim(x, 1) - 1)


def _with_static_end(x: MaskedBatch) -> MaskedBatch:
    if not x.dim():
        raise ValueError("The input has no dimension for features.")
    return make_static(x, x.dim() - 1)


@rule(F.linear, wide=True)
def _linear(input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    if type(input) is MaskedBatch:
        lanes, record = lanes_for(input), may_gain(input, weight) and projection(weight, bias)
        if record and input._rank and input._rank - 1 not in input._axes:
            return project(input, lanes, record)
        input = narrowed(input, lanes)
    return linear(input, weight, bias)


def linear(input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    if varies(weight, bias):
        return _own_linear(input, weight, bias)
    if bias is not None and bias.dim() > 1:
        raise UncoveredError
    x = _with_static_end(input)
    if x._rows.is_contiguous():  # PyTorch then flattens them itself, with fewer calls.
        return like(x, F.linear(x._rows, weight, bias))
    rows = F.linear(x._rows.flatten(0, -2), weight, bias)  # [total, ..., in] -> [total, ..., out]
    return like(x, rows.view(*x._rows.shape[:-1], *rows.shape[1:]))


def _own_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if weight.dim() != 2 or not (bias is None or same_shape(sizes_of(bias), sizes_of(weight)[:1])):
        raise UncoveredError
    dtype = F.linear(probe(x, 1, 1), probe(weight, 1, 1), probe(bias, 1)).dtype
    out = matmul(x, transpose(weight, 0, 1) if isinstance(weight, MaskedBatch) else weight.mT)
    if bias is None:
        return out
    return broadcast(lambda product, offset: (product + offset).to(dtype), (out, bias), {})


@rule("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    decline_if(varies(weight, bias) or not same_shape(sizes_of(input1)[:-1], sizes_of(input2)[:-1]))
    a = _with_static_end(as_batch(input1))
    b = store_as(as_batch(input2), a._axes)
    return like(a, F.bilinear(a._rows, b._rows, weight, bias))


@rule("prelu")
def prelu(input: MaskedBatch, weight: Tensor) -> Any:
    decline_if(varies(weight))
    if weight.numel() == 1:
        return like(input, F.prelu(input._rows, weight))
    decline_if(input.dim() < 2)
    x = make_static(input, 1)
    return like(x, F.prelu(channels_second(x), weight).reshape(x._rows.shape))


@rule(F.glu)
def glu(x: MaskedBatch, dim: int = -1) -> Any:
    dim = normal_dim(dim, x.dim())
    decline_if(dim in x._axes)
    return like(x, F.glu(x._rows, row_dim(x, dim)))
