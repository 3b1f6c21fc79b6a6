"""Questions about a tensor that need no look at its examples."""

from typing import Any

from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.rules.table import op_name, rule

_PROPERTIES = (getattr(Tensor, name).__get__ for name in ("itemsize", "retains_grad", "is_mps"))


@rule("is_floating_point is_complex is_signed", *_PROPERTIES, generic=True)
def as_the_rows(op: Any, input: MaskedBatch) -> Any:
    return op(input._rows)


@rule("dim numel", generic=True)
def as_the_method(op: Any, input: MaskedBatch) -> Any:
    """Other spellings of what a batch answers itself, such as `ndimension` and `torch.numel`."""
    return getattr(MaskedBatch, op_name(op))(input)
