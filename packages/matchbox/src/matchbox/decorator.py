"""`@matchbox.batch`."""

import dataclasses
import functools
import inspect
import os
import weakref
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any, TypeVar

import torch

from matchbox import aliases, flow
from matchbox.errors import BatchError, is_library, refusal
from matchbox.lanes import ACTIVE, CATCHER
from matchbox.rewrite import Unsupported, rewritten, source_of
from matchbox.values import PerExample, find, lanes_for, leaves

T = TypeVar("T", bound=Callable[..., Any])

_WRAPPERS: "weakref.WeakSet[Any]" = weakref.WeakSet()
# `Sequential` is the one part of PyTorch whose job is to call the user's modules.
_SEQUENTIAL = torch.nn.Sequential.forward
# These branch on sizes and build shapes from them, in Python.
_DISTRIBUTIONS = os.path.dirname(torch.distributions.__file__) + os.sep


def batch(target: T) -> T:
    """Let each example take its own path through the `if`, `for` and `while` of `target`.

    `target` is a function, a method, or a class, whose methods are then all decorated. The
    functions and modules that it calls need no decorator. Given no batch, it runs unchanged.

    >>> @batch
    ... def last_positive(x):
    ...     found = x.new_zeros(1)
    ...     for step in x.unbind(1):
    ...         if step > 0:
    ...             found = step
    ...     return found
    """
    if isinstance(target, type):
        for name, member in list(vars(target).items()):
            if _is_batchable(name, getattr(member, "__func__", member)):
                setattr(target, name, batch(member))
        return target
    if isinstance(target, (staticmethod, classmethod)):
        return type(target)(batch(target.__func__))
    if not isinstance(target, FunctionType):
        raise TypeError(
            f"@matchbox.batch takes a function, a method's definition or a class, not a "
            f"{type(target).__name__}. Call that from a function that has the decorator."
        )
    if target in _WRAPPERS:
        return target
    return _batched(target)  # type: ignore[return-value]


def _batched(target: FunctionType) -> Callable[..., Any]:
    if not is_library(target.__code__.co_filename):
        _required(rewritten, target)
    elif hasattr(target, "__wrapped__"):
        target = _batched_inside(target)

    @functools.wraps(target)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if aliases.PLAIN.get() is not None and ACTIVE.get() is not None:
            return _convert(target)(*args, **kwargs)
        found = _first_batch((args, kwargs))
        if found is None:
            return target(*args, **kwargs)
        lanes = lanes_for(found)
        if not lanes:
            raise refusal(
                f"{target.__qualname__} was given an empty batch, so there is no path to follow. "
                "Skip batches whose batch_size is 0."
            )
        with flow.scope(lanes, _convert):
            return flow.export(_convert(target)(*args, **kwargs))

    _WRAPPERS.add(wrapper)
    return wrapper


def source(function: Callable[..., Any]) -> str:
    """Return the code that `batch` runs in place of a function, for reading."""
    function = inspect.unwrap(getattr(function, "__func__", function))
    if not isinstance(function, FunctionType):
        raise TypeError(f"source takes a function or a method, not a {type(function).__name__}.")
    return _required(source_of, function)  # type: ignore[no-any-return]


def _batched_inside(wrapper: FunctionType) -> Any:
    """A copy of a library's wrapper, such as `torch.no_grad()`'s, around a batched function."""
    inner = wrapper.__dict__["__wrapped__"]
    cells = [
        CellType(batch(inner)) if cell.cell_contents is inner else cell
        for cell in wrapper.__closure__ or ()
    ]
    code, defaults = wrapper.__code__, wrapper.__defaults__
    copy = FunctionType(code, wrapper.__globals__, None, defaults, tuple(cells))
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    return functools.update_wrapper(copy, wrapper)


def _is_batchable(name: str, member: Any) -> bool:
    if not isinstance(member, FunctionType) or (name.startswith("__") and name != "__call__"):
        return False
    inner = inspect.unwrap(member)
    lazy = inspect.isgeneratorfunction(inner) or inspect.iscoroutinefunction(inner)
    return not lazy and not inspect.isasyncgenfunction(inner)


def _required(make: Callable[[FunctionType], Any], function: FunctionType) -> Any:
    try:
        return make(function)
    except Unsupported as error:
        raise BatchError(f"{function.__code__.co_filename}:{error.line}: {error}") from None


def _first_batch(value: Any) -> PerExample | None:
    for leaf in leaves(value):
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            leaf = find([getattr(leaf, field.name, None) for field in dataclasses.fields(leaf)])
        if isinstance(leaf, PerExample):
            return leaf
    return None


def _convert(function: FunctionType) -> Callable[..., Any]:
    """The batched form of a function that is called under `batch`."""
    filename = function.__code__.co_filename
    if is_library(filename) and not (
        function is _SEQUENTIAL or filename.startswith(_DISTRIBUTIONS)
    ):
        return function
    try:
        return rewritten(function, CATCHER.get() is not None)
    except Unsupported:
        return function  # As plain Python, it raises if it needs one value and meets several.
