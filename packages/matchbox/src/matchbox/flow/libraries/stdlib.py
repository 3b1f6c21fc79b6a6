"""The modules of the standard library that need only a handler or two."""

import contextlib
import contextvars
import copy
import enum
import json
import logging
import warnings
from types import FunctionType
from typing import Any

from matchbox.diagnostics import tracebacks
from matchbox.errors import from_user
from matchbox.flow.calls.classes import makes_new_objects
from matchbox.flow.calls.native import call_on_contents
from matchbox.flow.calls.on_columns import call_split
from matchbox.flow.calls.tables import FIRST, IN_C, IN_PYTHON
from matchbox.flow.containers.iterators import Stream, to_list
from matchbox.flow.expressions.strings import render
from matchbox.flow.per_group import by_group
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import diverged, leave_call
from matchbox.tracking import ownership
from matchbox.values.base import leaves
from matchbox.values.columns import DECLINED
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number

# With these, asyncio copies the context for code that runs after the call has ended.
_SCHEDULERS = {"create_task", "ensure_future", "gather", "call_soon", "call_later", "call_at"}
_LOGGERS = (logging, logging.Logger, logging.LoggerAdapter)
_LEVELS = ("debug", "info", "warning", "error", "exception", "critical", "log")


@IN_C.module("math.")
def _math(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    for value in args:
        if isinstance(value, (Number, MaskedBatch)):
            return call_split(value, func, args, kwargs)
    return call_on_contents(func, *args, **kwargs)


@IN_PYTHON.function(json.dumps)
@IN_PYTHON.module("statistics.")
def _on_real_numbers(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    given = (to_list(x) if isinstance(x, Stream) else x for x in args)
    return render(function, *given, **kwargs)


@IN_PYTHON.function(contextlib.contextmanager(lambda: iter([None])))
def _make_manager(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """Its generator is not rewritten, so each group with the same settings gets one of its own."""
    for value in leaves((args, kwargs)):
        if type(value) is Grouped:
            return by_group(value, lambda a, k: _make_manager(function, *a, **k), (args, kwargs))
    return function(*args, **kwargs)


@IN_PYTHON.function(copy.deepcopy)
def _deep_copy(function: FunctionType, /, x: Any, memo: Any = None, *rest: Any) -> Any:
    """What is copied in a branch belongs to its examples, so they may change it."""
    if memo is not None or not diverged():
        return function(x, memo, *rest)
    made: dict[Any, Any] = {}
    result = function(x, made)
    for own in made.values():
        if makes_new_objects(type(own)) and not hasattr(type(own), "__deepcopy__"):
            ownership.note_object(own)
    made.pop(id(made), []).clear()  # It keeps the originals alive.
    return result


@FIRST.instance(enum.EnumType)
def _enum_member(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return by_group(args[0], kind, args) if args and type(args[0]) is Number else DECLINED


@IN_PYTHON.module("asyncio.", when=lambda function: function.__code__.co_name in _SCHEDULERS)
def _outside_the_call(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    context = contextvars.copy_context()
    context.run(leave_call)
    return context.run(function, *args, **kwargs)


@IN_PYTHON.module("", when=lambda function: function.__code__.co_qualname == "set_trace")
def _set_trace(function: FunctionType, /, **options: Any) -> None:
    tracebacks.set_trace(**options)


@FIRST.function(warnings.warn)
def _warn(warn: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A warning, like a log record, names the user's line and none of ours."""
    named = dict(zip(("message", "category", "stacklevel", "source"), args, strict=False))
    return from_user(warn, **named, **kwargs)


IN_PYTHON.function(*(getattr(logger, level) for logger in _LOGGERS for level in _LEVELS))(from_user)
