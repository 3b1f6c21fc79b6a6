"""The table from op to rule.

A rule takes the op's arguments, narrowed to the running examples. It must not change them.
To decline, it raises; the fallback then gives the loop's answer, or the loop's error. So a rule
that calls another needs no check of the result.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any, TypeVar

import torch
from torch import Tensor

from matchbox import private
from matchbox.values.base import PerExample

Rule = Callable[..., Any]
R = TypeVar("R", bound=Rule)

RULES: dict[Any, Rule] = {}
COMPOSITES: dict[Any, Rule] = {}
VIEWS: set[Any] = set()
WIDE: set[Any] = set()
RESTRIDING: set[Any] = set()
DECLINING = (TypeError, ValueError, IndexError, AttributeError, RuntimeError)

_NUMPY_NAMES = {"axis": "dim", "axis0": "dim0", "axis1": "dim1", "keepdims": "keepdim"}


def named(names: str) -> Iterator[Any]:
    """Every spelling of the ops: as function, as method and in `torch.nn.functional`."""
    for name in names.split():
        spaces = (Tensor,) if name.startswith("__") else (torch, Tensor, torch.nn.functional)
        for space in spaces:
            op = private.own_function(name) if space is torch else getattr(space, name, None)
            if callable(op):
                yield op


def rule(
    *ops: Any,
    with_op: bool = False,
    view: bool = False,
    wide: bool = False,
    composite: bool = False,
    restrides: bool = False,
) -> Callable[[R], R]:
    """Register a rule for ops, or for strings of their names.

    Args:
        with_op: The rule takes the op before the op's arguments.
        view: The result shares memory with the first argument.
        wide: The first argument arrives with all the examples that it holds, running or not.
        composite: The rule takes the running lanes first, and its ops are dispatched as a user's.
        restrides: The loop's result may not be contiguous, even if the arguments are.
    """

    def register(function: R) -> R:
        respelling = _respelling(function)
        for entry in ops:
            for op in named(entry) if isinstance(entry, str) else [entry]:
                native = isinstance(op, (BuiltinFunctionType, MethodDescriptorType))
                own = respelling if native else function
                (COMPOSITES if composite else RULES)[op] = partial(own, op) if with_op else own
                if view:
                    VIEWS.add(op)
                if wide:
                    WIDE.add(op)
                if restrides:
                    RESTRIDING.add(op)
        return function

    return register


def _respelling(function: Rule) -> Rule:
    """Let a rule with a parameter `x` or `dim` take the other keywords of PyTorch's native ops.

    `input=` arrives as `x=`, and `axis=` as `dim=`. That costs a call, so other rules stay bare.
    """
    parameters = inspect.signature(function).parameters.values()
    keywords = {each.name for each in parameters if each.kind is not each.POSITIONAL_ONLY}
    if keywords.isdisjoint(("x", *_NUMPY_NAMES.values())):
        return function
    names = _NUMPY_NAMES | ({"input": "x"} if "x" in keywords else {})

    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        own = {names.get(name, name): value for name, value in kwargs.items()}
        if len(own) < len(kwargs):
            raise TypeError("A keyword is given under two names.")
        return function(*args, **own)

    return call


class UncoveredError(ValueError):
    """The arguments may be valid, but the rule has no batched form for them."""

    def __init__(self) -> None:
        super().__init__("It does not cover these arguments.")


def decline_if(uncovered: object) -> None:
    """Leave the op to the fallback. Rules that every layer runs spare this call, and raise."""
    if uncovered:
        raise UncoveredError


def varies(*values: Any) -> bool:
    """Whether one of these is itself a per-example value. Nests are not searched."""
    for value in values:  # noqa: SIM110 (A generator would cost a call for each value.)
        if isinstance(value, PerExample):
            return True
    return False


def unwrap(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Read both `f(1, 2)` and `f((1, 2))`."""
    return tuple(args[0]) if len(args) == 1 and isinstance(args[0], (tuple, list)) else args


def op_name(func: Any) -> str:
    name = getattr(func, "__name__", repr(func))
    owner = getattr(func, "__self__", None)
    if name in ("__get__", "__set__"):
        return str(getattr(owner, "__name__", name))
    return f"{owner.__name__}.{name}" if isinstance(owner, type) else name
