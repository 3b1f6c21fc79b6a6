"""Run an op that works on the last dimensions of its operands, and batches over the others.

Those last dimensions are an operand's *core*, such as the matrix of `linalg.inv`. If the cores have
the same sizes in all examples, the rows are one more dimension to batch over.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import store_as
from matchbox.masked.packing import split_sizes
from matchbox.rules.operands.broadcasting import broadcast_sizes, rows_in, sizes_of
from matchbox.rules.table import decline_if
from matchbox.values.base import lanes_for, rebuild
from matchbox.values.number import Number


def on_cores(op: Callable[..., Any], operands: Sequence[Tensor], rank: int) -> Any:
    """`op(*operands)`, for cores of this rank. The dimensions before them are broadcast."""
    decline_if(any(isinstance(x, Number) or x.dim() < rank for x in operands))
    operands = [_with_static_core(x, rank) for x in operands]
    lead = broadcast_sizes([sizes_of(x)[: x.dim() - rank] for x in operands])
    decline_if(not all(np.all(size) for size in lead))  # Some kernels treat no cores otherwise.
    layout, axes, static = split_sizes(lead, lanes_for(operands))

    def spread(x: Tensor) -> Tensor:
        rows = rows_in(x, layout, axes, len(lead) + rank)
        rows = rows.expand(layout.total, *static, *rows.shape[rows.dim() - rank :])
        return wrap(rows, layout, axes)._rows  # Labelled, so that unused results can be masked.

    rows = list(map(spread, operands))
    result = op(*rows)
    if not isinstance(result, tuple):
        return wrap(result, layout, axes)
    # An example that uses only the eigenvalues would send zeros through the formula for the
    # eigenvectors, which may divide by zero. So each result gets a node of its own.
    items = list(result)
    for at in [at for at, item in enumerate(items) if item.requires_grad][1:]:
        items[at] = op(*rows)[at]
    decline_if(any(item.shape[: 1 + len(static)] != (layout.total, *static) for item in items))
    return rebuild(result, [wrap(item, layout, axes) for item in items])


def _with_static_core(x: Tensor, rank: int) -> Tensor:
    if not isinstance(x, MaskedBatch):
        return x
    return store_as(x, [axis for axis in x._axes if axis < x.dim() - rank])
