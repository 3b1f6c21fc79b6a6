"""Unary, binary and in-place operators, which may run the user's special methods."""

import operator
from collections.abc import Callable, MutableSequence, MutableSet
from typing import Any

import numpy as np
import torch

from matchbox import upcalls
from matchbox.dispatch import direct, plans
from matchbox.flow.containers.local import TRACKED
from matchbox.flow.effects import changes, unrewritten
from matchbox.flow.effects.sharing import bystanders, shared_change
from matchbox.flow.per_group import by_group
from matchbox.flow.user_code import special_methods, users_method
from matchbox.masked import MaskedBatch
from matchbox.values import columns
from matchbox.values.base import find
from matchbox.values.grouped import OPERATORS, Grouped
from matchbox.values.number import Number, Shape

SIMPLE = frozenset({MaskedBatch, Number, int, float})
_OPERANDS = SIMPLE | {bool, torch.Tensor, torch.nn.Parameter}
_FROZEN = columns.ATOMS | {tuple}
IN_PLACE_OPERATORS = [getattr(operator, f"i{name}") for name in OPERATORS]


def operate(op: Any, left: Any, right: Any) -> Any:
    """`left * right` and its like."""
    if type(left) in _OPERANDS and type(right) in _OPERANDS:
        return plans.operate(op, left, right)
    return _apply(op, left, right)


def unary(op: Any, value: Any) -> Any:
    if op is operator.neg and type(value) is MaskedBatch:
        result = direct.call(value.neg, (), {})
        return value.neg() if result is None else result
    return op(value) if type(value) in _OPERANDS else _apply(op, value)


def _apply(op: Any, *operands: Any) -> Any:
    """An operator on operands that may have the user's special methods."""
    differ = Grouped in map(type, operands) and not changes.settled()
    if differ and (result := columns.operate(op, operands)) is not columns.DECLINED:
        return result
    for value in operands:
        kinds = [type(own) for _, own in value._groups] if type(value) is Grouped else [type(value)]
        if any(map(special_methods, kinds)):
            break
        changes.check_read(value)
    else:
        return op(*operands)
    if type(value) is not Grouped:
        return unrewritten.call(op, *operands)
    return by_group(value, lambda own: _apply(op, *(own if x is value else x for x in operands)))


def add(left: Any, right: Any) -> Any:
    """`left + right`. On either side, a `torch.Size` would refuse sizes that differ."""
    if type(left) in _OPERANDS and type(right) in _OPERANDS:
        return plans.operate(operator.add, left, right)
    if type(left) is torch.Size and find(right) is not None:
        return Shape(left) + right
    if type(right) is torch.Size and find(left) is not None:
        return left + Shape(right)
    return _apply(operator.add, left, right)


def in_place(op: Any, left: Any, right: Any) -> Any:
    """`left += right` and its like, which may change `left` in place."""
    if type(left) is Grouped:
        if (
            op is not operator.imod
            and (result := columns.apply(op, (left, right), _FROZEN)) is not columns.DECLINED
        ):
            return result
        return by_group(left, lambda mine: in_place(op, mine, right))
    if op is operator.iadd and type(left) in (tuple, torch.Size):
        return add(left, right)
    if method := users_method(left, f"__{op.__name__}__"):
        result = upcalls.call(method, left, right)
        if result is not NotImplemented:
            return result
    mutable = isinstance(left, (MutableSequence, MutableSet, dict, np.ndarray))
    if mutable and not isinstance(left, TRACKED):
        if bystanders(left):
            raise shared_change("change", left)
        if isinstance(left, np.ndarray) and type(right) in (Number, Grouped):
            # NumPy would leave it to the number, which makes a new array.
            return by_group(right, lambda own: in_place(op, left, own))
        if op is operator.iadd and isinstance(left, list):
            upcalls.call(left.extend, right)  # Python would let our lists' `__radd__` make a copy.
            return left
        return op(left, right)
    return operate(op, left, right)


class _InPlaceTarget:
    """Stands for the left side of `+=` and its like."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _updater(op: Any) -> Callable[..., Any]:
    return lambda self, right: in_place(op, self.value, right)


for _op in IN_PLACE_OPERATORS:
    setattr(_InPlaceTarget, f"__{_op.__name__}__", _updater(_op))


def augment(value: Any) -> Any:
    """The left side of `+=` and its like, wrapped so that Python's operator calls `in_place`."""
    return value if type(value) in SIMPLE else _InPlaceTarget(value)
