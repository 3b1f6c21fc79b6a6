"""Questions about a tensor that need no look at its examples."""

from typing import Any

from torch import Tensor

from matchbox import strides
from matchbox.masked import MaskedBatch
from matchbox.number import number
from matchbox.rules.copies import known
from matchbox.rules.table import WIDE, op_name, rule
from matchbox.values import lanes_for

_PROPERTIES = (getattr(Tensor, name).__get__ for name in ("itemsize", "retains_grad", "is_mps"))


@rule("is_floating_point is_complex is_signed", *_PROPERTIES, generic=True)
def as_the_rows(op: Any, input: MaskedBatch) -> Any:
    return op(input._rows)


@rule("dim numel", generic=True)
def as_the_method(op: Any, input: MaskedBatch) -> Any:
    """Other spellings of what a batch answers itself, such as `ndimension` and `torch.numel`."""
    return getattr(MaskedBatch, op_name(op))(input)


@rule("is_contiguous")
def is_contiguous(x: MaskedBatch, **options: Any) -> Any:
    if not options and strides.is_contiguous(x):
        return True
    lanes = lanes_for(x)
    return number(known(strides.ask(lambda x: x.is_contiguous(**options), [x], lanes)), lanes)


WIDE.add(Tensor.is_contiguous)
