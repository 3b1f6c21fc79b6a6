"""The table from op to rule.

A rule takes the op's arguments, narrowed to the running examples. It must not change them.
To decline, it returns `NotImplemented` or raises; the fallback then gives the loop's answer,
or the loop's error.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from matchbox.values.base import PerExample

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[Any, Rule] = {}
COMPOSITES: dict[Any, Rule] = {}  # These take the lanes first, and are made of other ops.
VIEWS: set[Any] = set()  # Ops whose result shares memory with their first argument.
WIDE: set[Any] = set()  # Their rules take the first argument with all the examples that it holds.
DECLINING = (TypeError, ValueError, IndexError, AttributeError, RuntimeError)


def named(names: str) -> Iterator[Any]:
    """Every spelling of the ops: as function, as method and in `torch.nn.functional`."""
    for name in names.split():
        spaces = (Tensor,) if name.startswith("__") else (torch, Tensor, torch.nn.functional)
        for space in spaces:
            if callable(op := getattr(space, name, None)):
                yield op


def rule(*ops: Any, view: bool = False, generic: bool = False) -> Callable[[R], R]:
    """Register a rule for ops or names of ops. A generic rule takes the op as first argument."""

    def register(function: R) -> R:
        for entry in ops:
            for op in named(entry) if isinstance(entry, str) else [entry]:
                RULES[op] = partial(function, op) if generic else function
                if view:
                    VIEWS.add(op)
        return function

    return register


def varies(*values: Any) -> bool:
    """Whether one of these is itself a per-example value. Nests are not searched."""
    return any(isinstance(value, PerExample) for value in values)


def unwrap(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Read both `f(1, 2)` and `f((1, 2))`."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else args


def op_name(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    owner = getattr(func, "__self__", None)
    if name in ("__get__", "__set__"):
        return str(getattr(owner, "__name__", name))
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else name
