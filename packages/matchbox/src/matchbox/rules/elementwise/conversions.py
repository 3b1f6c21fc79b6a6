"""Ops that ask for the dtype or device, change them, or read values as Python numbers."""

from typing import Any

from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like
from matchbox.rules.elementwise.pointwise import unary
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.values.layout import Size
from matchbox.values.number import Number, as_size, number


@rule("to type_as type", with_op=True)
def convert(op: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(arg._rows if isinstance(arg, MaskedBatch) else arg for arg in args)
    if not isinstance(x, MaskedBatch):
        decline_if(varies(x))
        return op(x, *args, **kwargs)
    flag = next((at for at, arg in enumerate(args) if type(arg) is bool), len(args))
    non_blocking = kwargs.get("non_blocking") or any(args[flag : flag + 1])
    if non_blocking and x.is_cpu and not op(x._rows[:0], *args, **kwargs).is_cuda:
        # In a branch the rows are a temporary, which MPS would read after it is freed.
        kwargs |= dict(zip(("non_blocking", "copy"), args[flag:], strict=False))
        args, kwargs["non_blocking"] = args[:flag], False
    return unary(op, x, *args, **kwargs) if args or kwargs or op is Tensor.to else op(x._rows)


@rule("detach", view=True)
def detach(x: MaskedBatch, /) -> MaskedBatch:
    return like(x, x._rows.detach())


@rule("item")
def item(x: MaskedBatch, /) -> Any:
    if (x._layout.counts != 1).any():
        raise UncoveredError
    return number(x._rows.detach().reshape(x._lanes.count).tolist(), x._lanes)


def host_value(value: Any) -> Any:
    """A 0-d tensor's value, which PyTorch also reads where it wants a number."""
    if isinstance(value, Number) or not isinstance(value, Tensor):
        return value
    if value.dim() or value.requires_grad:
        raise TypeError("Only a 0-d tensor without a gradient stands for a number.")
    return item(value) if isinstance(value, MaskedBatch) else value.item()


def host_size(value: Any) -> Size:
    return as_size(host_value(value))


_PROPERTIES = (getattr(Tensor, name).__get__ for name in ("itemsize", "retains_grad", "is_mps"))


@rule("is_floating_point is_complex is_signed", *_PROPERTIES, with_op=True)
def property_of_rows(op: Any, input: MaskedBatch) -> Any:
    return op(input._rows)
