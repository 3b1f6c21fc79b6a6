"""Registration for rules that take any of PyTorch's spellings of a keyword."""

from collections.abc import Callable
from typing import Any

from matchbox.rules.table import R, Rule, rule

_NUMPY_NAMES = {"axis": "dim", "axis0": "dim0", "axis1": "dim1", "keepdims": "keepdim"}


def spelled(*ops: Any, view: bool = False, generic: bool = False) -> Callable[[R], R]:
    """Like `rule`, but `input=` arrives as the first argument and `axis=` as `dim=`."""

    def register(function: R) -> R:
        rule(*ops, view=view, generic=generic)(_respelling(function))
        return function

    return register


def _respelling(function: Rule) -> Rule:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not kwargs:
            return function(*args)
        if "input" in kwargs:
            args = (*args, kwargs.pop("input"))
        named = {_NUMPY_NAMES.get(name, name): value for name, value in kwargs.items()}
        return function(*args, **named) if len(named) == len(kwargs) else NotImplemented

    return call
