"""Modules that meet a batch in code which is not rewritten.

Such a module may look across the examples, so it is not simply run as if it had the decorator.
It is watched, so that it draws for each example and leaves nothing behind for the next batch.
"""

import functools
import inspect
import random
import weakref
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType
from typing import Any

import numpy as np
from torch import nn

from matchbox import births, callers, entry, journal, private, tracebacks
from matchbox.arguments import Opaque, first_batch
from matchbox.errors import is_library, refusal
from matchbox.flow.apart import blend, owners
from matchbox.flow.calls import call_module
from matchbox.lanes import Lanes
from matchbox.rules.mode import Receiver, UndecoratedMode
from matchbox.values import PerExample, differs, find

_OPAQUE = Opaque()
_GENERATORS = (random.Random, np.random.RandomState, np.random.Generator)
_SEEDING = {"random", "manual_seed", "Generator", "default_rng"}
_DRAWS_UNSEEN: "weakref.WeakKeyDictionary[type, bool]" = weakref.WeakKeyDictionary()


def route(call: Callable[..., Any], module: nn.Module, args: Any, kwargs: Any) -> Any:
    """What runs in place of `call(module, *args, **kwargs)`, outside a decorated call."""
    forward = getattr(module.forward, "__func__", module.forward)
    if entry.target_of(forward) is not None or (
        _is_pytorchs(forward) and not private.has_hooks(module)
    ):
        return call
    found = first_batch([*args, *kwargs.values()], _OPAQUE)
    if found is None or not found._lanes:
        return call
    if type(module) not in _DRAWS_UNSEEN:
        _DRAWS_UNSEEN[type(module)] = _draws_unseen(module)
    if _DRAWS_UNSEEN[type(module)]:
        return entry.wrap(call_module)
    return functools.partial(_watch, call, found._lanes.everyone())


def _is_pytorchs(function: Any) -> bool:
    own = type(function) is FunctionType and not hasattr(function, "__wrapped__")
    return own and is_library(function.__code__.co_filename)


@private.never_compiled
def _watch(call: Any, lanes: Lanes, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    given = [*args, *kwargs.values()]
    cohorts = {lanes.cohort, *(x._lanes.cohort for x in given if isinstance(x, PerExample))}
    receiver, state = Receiver(module, lanes, cohorts), births.PLAIN.get()
    if state is not None and private.mode_is_on(UndecoratedMode):
        outer, state.receiver = state.receiver, receiver
        try:
            return entry.hosted(call, lanes, (module, *args), kwargs)
        finally:
            state.receiver = outer
    state = births.Plain()
    state.receiver, token = receiver, births.PLAIN.set(state)
    try:
        with UndecoratedMode():
            return entry.hosted(call, lanes, (module, *args), kwargs)
    except BaseException as error:
        if not isinstance(error, RecursionError):
            tracebacks.hide_frames(error)
        raise
    finally:
        state.receiver = None
        births.PLAIN.reset(token)


def _draws_unseen(module: nn.Module) -> bool:
    """Whether a module seeds, or draws with Python or NumPy. Only rewritten code shows that."""
    waiting: list[Any] = [module.forward]
    seen = set()
    while waiting:
        function = inspect.unwrap(waiting.pop())
        function = getattr(function, "__func__", function)
        if type(function) is not FunctionType or function in seen:
            continue
        seen.add(function)
        if is_library(function.__code__.co_filename):
            continue
        for name in _names(function.__code__):
            member = inspect.getattr_static(module, name, None)
            outer = function.__globals__.get(name)
            makers = (member, outer, getattr(outer, "__self__", None))
            if name in _SEEDING or any(isinstance(x, _GENERATORS) for x in makers):
                return True
            if isinstance(member, (FunctionType, staticmethod, classmethod)):
                waiting.append(member)
            if type(outer) is FunctionType and outer.__module__ == function.__module__:
                waiting.append(outer)
    return False


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        yield from _names(inner) if isinstance(inner, CodeType) else ()


@private.never_compiled
def assign(
    store: Callable[[Any], None], module: nn.Module, name: str, value: Any, persistent: bool | None
) -> None:
    """`store(value)`, which sets an attribute or a buffer of a module."""
    if journal.is_paused():
        return store(value)
    if journal.current() is None:
        if find(value) is not None:
            _check_outside(module, name, persistent)
        return store(value)
    if callers.have_read(name, module):
        journal.read(module, name)
    journal.write(module, name, value, setattr)
    if others := owners(module):
        value = blend(others, journal.held(module, name, setattr), value)
    with journal.paused():
        return store(value)


def _check_outside(module: nn.Module, name: str, persistent: bool | None) -> None:
    """With no call to end, what cannot be kept is refused at once."""
    if fault := journal.module_fault(module, name, persistent):
        raise refusal(fault)
    if not differs(getattr(module, name, None)) and callers.have_read(name, module):
        raise refusal(journal.carry_fault(module, name))
