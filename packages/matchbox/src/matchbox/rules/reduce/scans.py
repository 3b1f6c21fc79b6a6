"""Ops that run along one dimension and keep the shape: softmax and the cumulative ops."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F

from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.reduce.segments import Segments
from matchbox.rules.table import decline_if, rule


@rule("softmax log_softmax", torch.special.softmax, torch.special.log_softmax, with_op=True)
def softmax(op: Any, x: MaskedBatch, dim: int, dtype: Any = None) -> Any:
    if dtype is not None and not x.is_floating_point():
        x = like(x, x._rows.to(dtype))
    return Segments(x, [dim]).scan(lambda t, dim: op(t, dim, dtype=dtype), -torch.inf)


@rule(F.softmax, F.softmin, F.log_softmax, with_op=True)
def functional_softmax(
    op: Any, x: MaskedBatch, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Any:
    if dim is None:
        message = f"Implicit dimension choice for {op.__name__} has been deprecated. Pass dim."
        warnings.warn(message, stacklevel=1)
        dim = 0 if x.dim() in (0, 1, 3) else 1
    x = like(x, -x._rows) if op is F.softmin else x
    return softmax(torch.log_softmax if op is F.log_softmax else torch.softmax, x, dim, dtype)


@rule("cumsum cumprod cummax cummin logcumsumexp", with_op=True)
def cumulative(op: Any, x: MaskedBatch, dim: int, **options: Any) -> Any:
    decline_if(not x.dim())
    # No real result depends on the padding behind it.
    out = Segments(x, [dim]).scan(lambda t, dim: op(t, dim, **options), 1)
    return require_finite(out) if op.__name__ == "cumprod" else out
