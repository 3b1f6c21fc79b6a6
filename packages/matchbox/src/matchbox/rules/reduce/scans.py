"""Ops that run along one dimension and keep the shape: softmax and the cumulative ops."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import normal_dim, row_dim
from matchbox.masked.packing import like
from matchbox.rules.operands.finite import finite
from matchbox.rules.reduce.segments import Lines, dims_of
from matchbox.rules.spellings import spelled
from matchbox.rules.table import rule


@spelled("softmax log_softmax", torch.special.softmax, torch.special.log_softmax, generic=True)
def softmax(op: Any, x: MaskedBatch, dim: int, dtype: Any = None) -> Any:
    if dtype is not None and not x.is_floating_point():
        x = like(x, x._rows.to(dtype))
    return Lines(x, dims_of(x, [dim])).scan(lambda t, dim: op(t, dim, dtype=dtype), -torch.inf)


@rule(F.softmax, F.softmin, F.log_softmax, generic=True)
def functional_softmax(
    op: Any, x: MaskedBatch, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Any:
    if dim is None:
        message = f"Implicit dimension choice for {op.__name__} has been deprecated. Pass dim."
        warnings.warn(message, stacklevel=1)
        dim = 0 if x.dim() in (0, 1, 3) else 1
    x = like(x, -x._rows) if op is F.softmin else x
    return softmax(torch.log_softmax if op is F.log_softmax else torch.softmax, x, dim, dtype)


@spelled("cumsum cumprod cummax cummin logcumsumexp", generic=True)
def cumulative(op: Any, x: MaskedBatch, dim: int, **options: Any) -> Any:
    if not x.dim():
        return NotImplemented
    # No real result depends on the padding behind it.
    out = Lines(x, dims_of(x, [dim])).scan(lambda t, dim: op(t, dim, **options), 1)
    return finite(out) if op.__name__ == "cumprod" else out


@rule(F.glu)
def glu(x: MaskedBatch, dim: int = -1) -> Any:
    dim = normal_dim(dim, x.dim())
    return NotImplemented if dim in x._axes else like(x, F.glu(x._rows, row_dim(x, dim)))
