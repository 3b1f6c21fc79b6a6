"""Reductions to a truth value."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like, shared
from matchbox.rules.elementwise.conversions import item
from matchbox.rules.elementwise.pointwise import nary
from matchbox.rules.operands.broadcasting import sizes_of, stretch
from matchbox.rules.reduce.segments import reduced
from matchbox.rules.table import decline_if, rule, varies
from matchbox.state.lanes import running
from matchbox.values.base import lanes_for
from matchbox.values.number import Number, number


@rule("any all", with_op=True)
def any_or_all(op: Any, x: MaskedBatch, dim: Any = None, keepdim: bool = False) -> Any:
    # A transformer asks `(mask == causal).all()` for a hint, and needs one answer for the batch.
    # Where the hint is false, it applies the mask itself, with the same result.
    if op is Tensor.all and dim is None and x._rank == 2 and private.is_detecting_causality():
        return x._rows.all()
    return reduced(x, dim, keepdim, lambda t, dims: op(t, dims, True), op.__name__ == "all")


@rule(*private.CHECKS, with_op=True)
def check(op: Any, x: MaskedBatch, /) -> Any:
    decline_if(x.dtype != torch.bool)
    return any_or_all(private.CHECKS[op], x)


@rule("equal")
def equal(input: Tensor, other: Tensor) -> Any:
    lanes, one, two = lanes_for((input, other)), sizes_of(input), sizes_of(other)
    decline_if(input.dtype != other.dtype or Number in (type(input), type(other)))
    same = np.full(lanes.count, len(one) == len(two))
    for a, b in zip(one, two, strict=False):
        same &= a == b
    if part := lanes.where(same):
        with running(part):
            pair = [shared(x, lanes)._narrow(part) for x in (input, other)]
            equals = stretch(torch.eq, pair, any_rank=True)
            same[same] = any_or_all(torch.all, equals)._rows.tolist()
    return number(same.tolist(), lanes)


@rule("allclose")
def allclose(input: Tensor, other: Tensor, *args: Any, **kwargs: Any) -> Any:
    decline_if(input.dtype != other.dtype or varies(*args, *kwargs.values()))
    close = stretch(lambda a, b: a.isclose(b, *args, **kwargs), (input, other), any_rank=True)
    return item(any_or_all(torch.all, close))


@rule(Tensor.__contains__)
def contains(x: Tensor, element: Any, /) -> Any:
    decline_if(not isinstance(element, (Tensor, int, float)) or isinstance(x, Number))
    return item(any_or_all(torch.any, nary(torch.eq, x, element)))


@rule("is_nonzero")
def is_nonzero(input: MaskedBatch) -> Any:
    return item(like(input, input._rows != 0))
