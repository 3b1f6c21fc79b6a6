"""Layers that treat each position alone. They never see padding."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, make_static, row_dim, store_as
from matchbox.masked.packing import like, shared, split_sizes
from matchbox.rules.linalg.products import matmul
from matchbox.rules.operands.broadcasting import broadcast, same_shape, sizes_of
from matchbox.rules.shape.dimensions import transpose
from matchbox.rules.table import rule, varies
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


@rule(F.linear)
def linear(input: Any, weight: Tensor, bias: Tensor | None = None) -> Any:
    if varies(weight, bias):
        return _own_linear(input, weight, bias)
    if bias is not None and bias.dim() > 1:
        return NotImplemented
    x = _with_static_end(input)
    if x._rows.is_contiguous():  # PyTorch then flattens them itself, with fewer calls.
        return like(x, F.linear(x._rows, weight, bias))
    rows = F.linear(x._rows.flatten(0, -2), weight, bias)  # [total, ..., in] -> [total, ..., out]
    return like(x, rows.view(*x._rows.shape[:-1], *rows.shape[1:]))


def _own_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
    if weight.dim() != 2 or not (bias is None or same_shape(sizes_of(bias), sizes_of(weight)[:1])):
        return NotImplemented
    dtype = F.linear(probe(x, 1, 1), probe(weight, 1, 1), probe(bias, 1)).dtype
    out = matmul(x, transpose(weight, 0, 1) if isinstance(weight, MaskedBatch) else weight.mT)
    if out is NotImplemented or bias is None:
        return out
    return broadcast(lambda product, offset: (product + offset).to(dtype), (out, bias), {})


@rule("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if varies(weight, bias) or not same_shape(sizes_of(input1)[:-1], sizes_of(input2)[:-1]):
        return NotImplemented
    lanes = lanes_for((input1, input2))
    a = _with_static_end(shared(input1, lanes))
    b = store_as(shared(input2, lanes), a._axes)
    return like(a, F.bilinear(a._rows, b._rows, weight, bias))


@rule("prelu")
def prelu(input: MaskedBatch, weight: Tensor) -> Any:
    if varies(weight):
        return NotImplemented
    if weight.numel() == 1:
        return like(input, F.prelu(input._rows, weight))
    if input.dim() < 2:
        return NotImplemented
    x = make_static(input, 1)
    return like(x, F.prelu(channels_second(x), weight).reshape(x._rows.shape))


def _frequencies(ids: MaskedBatch, limit: int) -> Tensor:
    """How often each id occurs in its own example."""
    owners = ids._layout.owner_index(ids.device)
    keys = (ids._rows + limit * owners.view(-1, *[1] * (ids._rows.dim() - 1))).contiguous()
    ordered = keys.flatten().sort().values
    return torch.searchsorted(ordered, keys, right=True) - torch.searchsorted(ordered, keys)


@rule(F.embedding)
def embedding(
    input: MaskedBatch, weight: Tensor, *, scale_grad_by_freq: bool = False, **options: Any
) -> Any:
    if varies(weight, scale_grad_by_freq, *options.values()):
        return NotImplemented
    if scale_grad_by_freq and options.get("sparse"):
        return NotImplemented
    rows = F.embedding(input._rows, weight, **options)
    if scale_grad_by_freq and rows.requires_grad:
        counts = _frequencies(input, len(weight))[..., None]
        rows.register_hook(lambda grad: grad / counts)  # type: ignore[no-untyped-call]
        rows = rows.clone()  # The result's own gradient is not scaled.
    return like(input, rows)


@rule(F.embedding_bag)
def embedding_bag(
    input: MaskedBatch,
    weight: Tensor,
    *,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    **options: Any,
) -> Any:
    if varies(weight, *options.values()) or options.get("scale_grad_by_freq"):
        return NotImplemented
    bags, length = input._sizes()
    if offsets is not None or not np.all(length):
        return NotImplemented
    ids, shares = make_dynamic(input, (0, 1)), per_sample_weights
    if shares is not None:
        if not same_shape(sizes_of(shares), (bags, length)):
            return NotImplemented
        shares = make_dynamic(shared(shares, ids._lanes), (0, 1))._rows
    layout = ids._layout
    lengths = np.repeat(layout.sizes[1], layout.sizes[0])
    starts = layout.index("bags", ids.device, lambda: lengths.cumsum() - lengths).to(ids.dtype)
    options["include_last_offset"] = False
    rows = F.embedding_bag(ids._rows, weight, starts, per_sample_weights=shares, **options)
    out, axes, static = split_sizes([bags, rows.size(1)], ids._lanes)
    return wrap(rows.view(out.total, *static), out, axes)


@rule(F.one_hot)
def one_hot(x: MaskedBatch, num_classes: int = -1) -> Any:
    if varies(num_classes) or num_classes < 0:
        return NotImplemented
    return like(x, F.one_hot(x._rows, num_classes))
