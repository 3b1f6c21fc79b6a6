"""Code that Python runs with no call in sight: properties, `+`, `+=`, and `with`."""

import functools
import operator
from collections.abc import Callable, MutableSequence, MutableSet
from types import FunctionType
from typing import Any

import numpy as np
import torch

from matchbox import upcalls
from matchbox.dispatch import arithmetic
from matchbox.errors import is_library, is_partial, refusal
from matchbox.flow import ledger, ordinary
from matchbox.flow.containers import TRACKED
from matchbox.flow.paths import active
from matchbox.flow.per_group import (
    bookkeeping,
    by_group,
    in_books,
    owners,
    shared_change,
    users_method,
)
from matchbox.flow.reach import special_methods
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET
from matchbox.outside import journal
from matchbox.state.lanes import running
from matchbox.state.raising import attempt, go_on, survivors
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, find
from matchbox.values.grouped import OPERATORS, Grouped
from matchbox.values.number import Number, Shape

_SIMPLE = frozenset({MaskedBatch, Number, int, float})
_OPERANDS = _SIMPLE | {bool, torch.Tensor, torch.nn.Parameter}
UPDATES = [getattr(operator, f"i{name}") for name in OPERATORS]


def _is_followed(target: Any) -> bool:
    """False if all examples are running, and share the object. Its code then runs as it is."""
    if ordinary.is_needed() or ownership.makers(target) is not None:
        return True
    held = target if isinstance(target, tuple) else getattr(target, "__dict__", {}).values()
    return any(isinstance(x, PerExample) for x in held)


def accessor(target: Any, name: str, kind: str) -> FunctionType | None:
    """The `fget` or `fset` of the user's property, if it is to be rewritten."""
    found = getattr(type(target), name, None)
    function = getattr(found, kind) if type(found) is property else None
    if type(function) is not FunctionType or is_library(function.__code__.co_filename):
        return None
    return function if kind == "fget" or _is_followed(target) else None  # A getter may draw.


def attribute(target: Any, name: str) -> Any:
    """`target.name`."""
    if type(target) not in _SIMPLE:
        journal.read(target, name)
    if type(target) is Grouped:
        if any(_is_computed(mine, name) for _, mine in target._groups):
            return by_group(lambda mine: attribute(mine, name), (target,), target)
    elif type(target) not in _SIMPLE and _is_computed(target, name):
        return _computed(target, name)
    return getattr(target, name)


def _is_computed(target: Any, name: str) -> bool:
    """Whether a property or another descriptor in Python gives the attribute."""
    found = getattr(type(target), name, None)
    return found is not None and (
        type(found) is property or type(getattr(type(found), "__get__", None)) is FunctionType
    )


def _computed(target: Any, name: str) -> Any:
    found = getattr(type(target), name)
    if type(found) is functools.cached_property and _is_followed(target):
        return _cached(target, name, found.func)
    if getter := accessor(target, name, "fget"):
        try:
            return (bookkeeping if _is_followed(target) else upcalls.call)(getter, target)
        except AttributeError as error:
            if is_partial(error) or not hasattr(type(target), "__getattr__"):
                raise
            return target.__getattr__(name)
    if isinstance(target, torch.Tensor) or not ordinary.is_needed():
        return getattr(target, name)
    return ordinary.run(getattr, (target, name), {}, roots=[getattr(found, "fget", found)])


def _cached(target: Any, name: str, getter: Any) -> Any:
    """A `cached_property`, which is computed for the examples that lack it."""
    lanes, old = active(), vars(target).get(name, UNSET)
    lacking = lanes - old._lanes if ledger.is_current(old, lanes) else lanes.some(0)
    if lacking := lanes if old is UNSET else lacking:
        part, value = attempt(lacking, bookkeeping, getter, target)
        if part:
            vars(target)[name] = value
            ledger.settle(target, name, old, part)
        go_on(lanes)
    return vars(target)[name]


def storer(target: Any, name: str, store: Any) -> Any:
    """`store`, watched if it leads to the user's `__setattr__`, setter or descriptor."""
    if not ordinary.is_needed():
        return store
    found = getattr(type(target), name, None)
    code = [found.fset if type(found) is property else users_method(found, "__set__")]
    code += [users_method(target, "__setattr__")] if store is setattr else []
    if not any(code):
        return store
    return lambda *args: ordinary.run(store, args, {}, roots=code, stores=[name], once=True)


def operate(op: Any, left: Any, right: Any) -> Any:
    """`left * right` and its like."""
    if type(left) in _OPERANDS and type(right) in _OPERANDS:
        return arithmetic.operate(op, left, right)
    return _apply(op, left, right)


def unary(op: Any, value: Any) -> Any:
    return op(value) if type(value) in _OPERANDS else _apply(op, value)


def _apply(op: Any, *operands: Any) -> Any:
    for value in operands:
        kinds = [type(own) for _, own in value._groups] if type(value) is Grouped else [type(value)]
        if any(map(special_methods, kinds)):
            break
        ledger.read(value)
    else:
        return op(*operands)
    if type(value) is not Grouped:
        return ordinary.watched(op, *operands)
    return by_group(
        lambda own: _apply(op, *(own if x is value else x for x in operands)), (value,), value
    )


def add(left: Any, right: Any) -> Any:
    """`left + right`. On either side, a `torch.Size` would refuse sizes that differ."""
    if type(left) in _OPERANDS and type(right) in _OPERANDS:
        return arithmetic.operate(operator.add, left, right)
    if type(left) is torch.Size and find(right) is not None:
        return Shape(left) + right
    if type(right) is torch.Size and find(left) is not None:
        return left + Shape(right)
    return _apply(operator.add, left, right)


def update(op: Any, left: Any, right: Any) -> Any:
    """`left += right` and its like, which may change `left` in place."""
    if type(left) is Grouped:
        return by_group(lambda mine: update(op, mine, right), (left,), left)
    if op is operator.iadd and type(left) in (tuple, torch.Size):
        return add(left, right)
    if method := users_method(left, f"__{op.__name__}__"):
        result = upcalls.call(method, left, right)
        if result is not NotImplemented:
            return result
    mutable = isinstance(left, (MutableSequence, MutableSet, dict, np.ndarray))
    if mutable and not isinstance(left, TRACKED):
        if owners(left):
            raise shared_change("change", left)
        if op is operator.iadd and isinstance(left, list):
            upcalls.call(left.extend, right)  # Python would let our lists' `__radd__` make a copy.
            return left
        return op(left, right)
    return operate(op, left, right)


class _Augmented:
    """Stands for the left side of `+=` and its like."""

    def __init__(self, value: Any) -> None:
        self.value = value


def _updater(op: Any) -> Callable[..., Any]:
    return lambda self, right: update(op, self.value, right)


for _op in UPDATES:
    setattr(_Augmented, f"__{_op.__name__}__", _updater(_op))


def augment(value: Any) -> Any:
    return value if type(value) in _SIMPLE else _Augmented(value)


class Manager:
    """Stands for a context manager. It exits for all that entered, even those that jumped."""

    def __init__(self, manager: Any) -> None:
        if type(manager) is Grouped and type(manager := manager._here()) is Grouped:
            raise refusal(
                "The context manager differs between examples. Put a with statement in each "
                "branch of an if statement instead."
            )
        if not hasattr(type(manager), "__enter__") or not hasattr(type(manager), "__exit__"):
            raise TypeError(f"{type(manager).__name__!r} object is not a context manager")
        self._manager, self._books = manager, ledger.Books(active())

    def _run(self, name: str, *args: Any) -> Any:
        manager = self._manager
        method = getattr(manager, name)
        if users_method(manager, name) and _is_followed(manager):
            return in_books(self._books, method, *args)
        if not ordinary.is_needed():
            return method(*args)
        roots = [getattr(manager, "__dict__", {}).get("gen")]  # Of a `contextmanager`.
        return ordinary.run(method, args, {}, roots=roots, books=self._books, once=True)

    def __enter__(self) -> Any:
        try:
            return self._run("__enter__")
        except BaseException:
            self._books.close()
            raise

    def __exit__(self, *error: Any) -> Any:
        lanes = survivors(self._books.lanes) or active()
        with running(lanes):  # Those that have jumped cannot be sent to a handler any more.
            try:
                return self._run("__exit__", *error)
            finally:
                self._books.close()
