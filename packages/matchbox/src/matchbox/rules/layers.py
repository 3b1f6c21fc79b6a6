"""Layers that treat each position alone. They never see padding."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.packing import like, make_static
from matchbox.rules.table import per_example, rule


def _with_static_end(x: MaskedBatch, count: int) -> MaskedBatch:
    rank = x.dim()
    if rank < count:
        raise ValueError("The input has too few dimensions.")
    for dim in range(rank - count, rank):
        x = make_static(x, dim)
    return x


@rule(F.linear)
def linear(input: MaskedBatch, weight: Tensor, bias: Tensor | None = None) -> Any:
    if per_example(weight, bias) or (bias is not None and bias.dim() > 1):
        return NotImplemented
    x = _with_static_end(input, 1)
    rows = F.linear(x._rows.flatten(0, -2), weight, bias)  # [total, ..., in] -> [total, ..., out]
    return like(x, rows.view(*x._rows.shape[:-1], *rows.shape[1:]))


@rule(F.embedding)
def embedding(input: MaskedBatch, weight: Tensor, **options: Any) -> Any:
    # Both options depend on which other ids are in the same call.
    if per_example(weight) or options["max_norm"] is not None or options["scale_grad_by_freq"]:
        return NotImplemented
    return like(input, F.embedding(input._rows, weight, **options))


@rule(F.one_hot)
def one_hot(x: MaskedBatch, num_classes: int = -1) -> Any:
    if per_example(num_classes) or num_classes < 0:
        return NotImplemented
    return like(x, F.one_hot(x._rows, num_classes))


@rule(F.dropout)
def dropout(x: MaskedBatch, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if per_example(p, training):
        return NotImplemented
    rows = F.dropout(x._rows, p, training)
    return x if rows is x._rows else like(x, rows)
