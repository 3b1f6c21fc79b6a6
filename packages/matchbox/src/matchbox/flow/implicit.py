"""Code that Python runs with no call in sight: properties, `+`, `+=`, and `with`."""

import operator
from collections.abc import Callable, MutableSequence, MutableSet
from contextlib import contextmanager
from types import FunctionType
from typing import Any

import numpy as np
import torch

from matchbox import births, journal
from matchbox.errors import is_library, is_partial, refusal
from matchbox.flow.apart import bookkeeping, by_group, confined, owners, shared_change, users_method
from matchbox.flow.containers import TRACKED
from matchbox.flow.paths import active
from matchbox.lanes import running
from matchbox.masked import MaskedBatch
from matchbox.number import Number, Shape
from matchbox.raising import survivors
from matchbox.values import Engine, PerExample, find
from matchbox.varied import OPERATORS, Varied

_SIMPLE = frozenset({MaskedBatch, Number, int, float})
_FROM_GENERATOR: Any = type(contextmanager(lambda: iter(()))())
UPDATES = [getattr(operator, f"i{name}") for name in OPERATORS]


def _is_per_example(target: Any) -> bool:
    """False for an object from outside that is alike for all examples. Its code runs as it is,
    since it may keep a cache or a clock that must serve later batches too.
    """
    held = target if isinstance(target, tuple) else getattr(target, "__dict__", {}).values()
    return any(isinstance(x, PerExample) for x in held) or births.makers(target) is not None


def accessor(target: Any, name: str, kind: str) -> FunctionType | None:
    """The `fget` or `fset` of the user's property, if it is to be rewritten."""
    found = getattr(type(target), name, None)
    function = getattr(found, kind) if type(found) is property else None
    if type(function) is not FunctionType or is_library(function.__code__.co_filename):
        return None
    return function if _is_per_example(target) else None


def attribute(target: Any, name: str) -> Any:
    """`target.name`."""
    if type(target) not in _SIMPLE:
        journal.read(target, name)
    if type(target) is Varied:
        if any(accessor(mine, name, "fget") for _, mine in target._groups):
            return by_group(lambda mine: attribute(mine, name), (target,), target)
    elif type(target) not in _SIMPLE and (getter := accessor(target, name, "fget")):
        try:
            return bookkeeping(getter, target)
        except AttributeError as error:
            if is_partial(error) or not hasattr(type(target), "__getattr__"):
                raise
            return target.__getattr__(name)
    return getattr(target, name)


def add(left: Any, right: Any) -> Any:
    """`left + right`. On either side, a `torch.Size` would refuse sizes that differ."""
    if type(left) is torch.Size and find(right) is not None:
        return Shape(left) + right
    if type(right) is torch.Size and find(left) is not None:
        return left + Shape(right)
    return left + right


def update(op: Any, left: Any, right: Any) -> Any:
    """`left += right` and its like, which may change `left` in place."""
    if type(left) is Varied:
        return by_group(lambda mine: update(op, mine, right), (left,), left)
    if op is operator.iadd and type(left) in (tuple, torch.Size):
        return add(left, right)
    if method := users_method(left, f"__{op.__name__}__"):
        result = Engine.call(method, left, right)
        if result is not NotImplemented:
            return result
    mutable = isinstance(left, (MutableSequence, MutableSet, dict, np.ndarray))
    if mutable and not isinstance(left, TRACKED):
        if owners(left):
            raise shared_change("change", left)
        if op is operator.iadd and isinstance(left, list):
            Engine.call(left.extend, right)  # Python would let our lists' `__radd__` make a copy.
            return left
    return op(left, right)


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
        if type(manager) is Varied and type(manager := manager._here()) is Varied:
            raise refusal(
                "The context manager differs between examples. Put a with statement in each "
                "branch of an if statement instead."
            )
        if not hasattr(type(manager), "__enter__") or not hasattr(type(manager), "__exit__"):
            raise TypeError(f"{type(manager).__name__!r} object is not a context manager")
        self._manager, self._lanes = manager, active()

    def _run(self, name: str, *args: Any) -> Any:
        manager = self._manager
        if users_method(manager, name) and _is_per_example(manager):
            return bookkeeping(getattr(manager, name), *args)
        with confined(manager.gen if type(manager) is _FROM_GENERATOR else None):
            return getattr(manager, name)(*args)

    def __enter__(self) -> Any:
        return self._run("__enter__")

    def __exit__(self, *error: Any) -> Any:
        lanes = survivors(self._lanes) or active()
        with running(lanes):  # Those that have jumped cannot be sent to a handler any more.
            return self._run("__exit__", *error)
