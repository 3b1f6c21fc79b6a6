"""Choose the stand-in that runs in place of a Python function, when rewritten code calls it.

That is the rewritten function for the user's code, and a handler or the function itself for a
library's. The choice is kept for each code object, so a call pays for none of the special cases.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable
from functools import partial
from types import CellType, FunctionType
from typing import Any

import torch
from torch import nn

from matchbox import upcalls
from matchbox.errors import is_library
from matchbox.flow.calls.foreign import call_python, is_foreign_function
from matchbox.flow.calls.generators import call_generator
from matchbox.flow.calls.tables import IN_PYTHON, home
from matchbox.state.call import CallState
from matchbox.state.lanes import ACTIVE

MakeStandIn = Callable[[Any], Callable[..., Any]]  # From a function to what runs in its place.

# By the id of the code, which is slow to hash. With None, the function runs as it is.
_CHOICES: dict[int, MakeStandIn | None] = {}
# `Sequential` is the one part of PyTorch whose job is to call the user's modules.
_SEQUENTIAL = nn.Sequential.forward


def stand_in(function: FunctionType) -> Callable[..., Any]:
    """What a call of `function` runs under `batch`."""
    make = _CHOICES.get(id(function.__code__), _choose_once)
    return function if make is None else make(function)


def kept_stand_in(function: FunctionType, state: CallState) -> Callable[..., Any]:
    """`stand_in`, which the running call keeps if the function is not one that code makes anew."""
    found = stand_in(function)
    if "<" not in function.__qualname__ and ACTIVE.get() is not None:
        state.scope.stand_ins[function, state.catcher is None] = found
    return found


def set_stand_in(make: MakeStandIn | None, *functions: Any) -> None:
    """Choose for these functions and all with their code. Unlike a handler, it adds no frame."""
    for function in functions:
        code = function.__code__
        _CHOICES[id(code)] = make
        weakref.finalize(code, _CHOICES.pop, id(code), None)


def _choose_once(function: FunctionType) -> Callable[..., Any]:
    set_stand_in(_choose(function), function)
    return stand_in(function)


def _choose(function: FunctionType) -> MakeStandIn | None:
    code = function.__code__
    if code.co_flags & inspect.CO_GENERATOR and not is_library(code.co_filename):
        return partial(partial, call_generator)
    if is_foreign_function(function):
        return partial(partial, call_python)
    if is_rewritable(function):
        return upcalls.rewritten
    for handler, when, takes_callable in IN_PYTHON.entries(function):
        if when is None or when(function):
            return partial(partial, handler) if takes_callable else lambda _: handler  # noqa: B023
    return None


def batched(target: Any) -> Callable[..., Any]:
    """`stand_in` for any callable."""
    return stand_in(target) if type(target) is FunctionType else partial(upcalls.call, target)


def is_rewritable(function: FunctionType) -> bool:
    if function is _SEQUENTIAL or not is_library(function.__code__.co_filename):
        return True
    # These branch on sizes and build shapes from them, in Python.
    return home(function).startswith("torch.distributions.")


def is_lazy(function: Any) -> bool:
    """Whether a function's body runs after its call has returned."""
    inner = inspect.unwrap(function)
    lazy = inspect.isgeneratorfunction(inner) or inspect.iscoroutinefunction(inner)
    return lazy or inspect.isasyncgenfunction(inner)


def rewrap(wrapper: FunctionType, inner: Any) -> FunctionType:
    """A copy of a library's wrapper, such as `torch.no_grad()`'s, around another function."""
    old, cells = wrapper.__dict__["__wrapped__"], list(wrapper.__closure__ or ())
    for index, cell in enumerate(cells):
        with contextlib.suppress(ValueError):  # The cell is empty.
            cells[index] = CellType(inner) if cell.cell_contents is old else cell
    code, defaults = wrapper.__code__, wrapper.__defaults__
    copy = FunctionType(code, wrapper.__globals__, None, defaults, tuple(cells))
    copy.__kwdefaults__ = wrapper.__kwdefaults__
    return copy


def _rewrapped(wrapper: Any) -> Any:
    """A context manager that is used as a decorator only calls what it wraps."""
    return wrapper if is_lazy(wrapper) else rewrap(wrapper, batched(wrapper.__wrapped__))


set_stand_in(_rewrapped, torch.enable_grad()(lambda: None), contextlib.ContextDecorator()(len))
set_stand_in(_rewrapped, torch.amp.autocast_mode.autocast_decorator(None, len))  # type: ignore[no-untyped-call]
