"""Ops that ask for the dtype or device, change them, or read values as Python numbers."""

from typing import Any

import numpy as np
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like
from matchbox.rules.elementwise.pointwise import unary
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.state.call import CALL
from matchbox.state.lanes import Lanes
from matchbox.values.layout import Size
from matchbox.values.lists import LocalList, UnevenList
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


@rule("tolist")
def tolist(x: MaskedBatch, /) -> Any:
    decline_if(not x._lanes)
    host = like(x, x._rows.detach().cpu())
    own = [example.tolist() for example in host._unpack()] if x._axes else host._rows.tolist()
    return _nested(own, x._lanes, x._rank)


def _nested(own: list[Any], lanes: Lanes, depth: int) -> Any:
    """From each lane's nested lists, one nest with a per-example number at each position."""
    if not depth:
        return number(own, lanes)
    entries, part, ends = [], lanes, set(map(len, own))
    for at in range(max(ends)):
        if at in ends:
            part = part.where(np.array([len(items) > at for items in own]))
            own = [items for items in own if len(items) > at]
        entries.append((part, _nested([items[at] for items in own], part, depth - 1)))
    if len(ends) > 1:
        return UnevenList(entries, lanes)
    items = [value for _, value in entries]
    if not CALL.get().decorated:
        return items
    local = LocalList(items)
    local._held = lanes  # Only these examples have it, so it stays even when they all append.
    return local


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
