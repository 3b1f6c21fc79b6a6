"""Calls of functions and classes that are written in C, and so read values directly."""

import sys
from collections import deque
from functools import partial
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

from matchbox import upcalls
from matchbox.flow.bytecode import MUTATORS
from matchbox.flow.calls.classes import makes_new_objects
from matchbox.flow.calls.on_columns import call_split, is_opaque
from matchbox.flow.calls.tables import IN_C
from matchbox.flow.containers.iterators import Stream, to_list
from matchbox.flow.containers.local import DictView, localize
from matchbox.flow.containers.tensor_keys import with_unified_keys
from matchbox.flow.effects import changes, unrewritten
from matchbox.flow.effects.sharing import bystanders, shared_change
from matchbox.flow.per_group import by_group, for_each, own
from matchbox.flow.user_code import special_methods
from matchbox.outside import journal
from matchbox.tracking import ownership
from matchbox.values.base import find
from matchbox.values.columns import DECLINED
from matchbox.values.number import Number

KEY_METHODS = {
    "get",
    "pop",
    "setdefault",
    "add",
    "discard",
    "remove",
    "__getitem__",
    "__contains__",
}


def call_native(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record what the call reads, then try its handlers."""
    if func is not isinstance:
        _note_reads(args)
    if changes.settled() is not None and func not in (isinstance, type, id, print):
        check_reads(func, args)
    result = IN_C.run(func, args, kwargs)
    return call_unknown(func, args, kwargs) if result is DECLINED else result


def call_unknown(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call C code that has no handler. It needs real numbers, and may call the user's code."""
    is_class = isinstance(func, type)
    for value in args:
        if isinstance(value, Number) and (not is_class or func.__module__ == "builtins"):
            return call_split(value, func, args, kwargs)
    if unrewritten.needs_watching():
        calls_back = any(type(x) is FunctionType or special_methods(type(x)) for x in args)
        if calls_back or (is_class and special_methods(func) is not None):
            return unrewritten.run(func, args, kwargs, roots=[type(func).__call__])
    result = func(*args, **kwargs)
    fresh = object()
    is_new = is_class and makes_new_objects(func) and isinstance(result, (list, dict, set, deque))
    if is_new or (is_opaque(result) and sys.getrefcount(result) == sys.getrefcount(fresh)):
        ownership.note_object(result)
    return result


def call_on_contents(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call C code that looks at the values inside its arguments, or inside its own container."""
    for value in args:
        if isinstance(value, Number):
            return call_split(value, func, args, kwargs)
    owner = getattr(func, "__self__", None)
    given = [to_list(x) if isinstance(x, (Stream, DictView)) else x for x in args]
    if isinstance(owner, (set, frozenset)) or func is frozenset:
        result = with_unified_keys(partial(upcalls.call, func), owner or frozenset(), given)
        if result is not NotImplemented:
            return result
    read = 1 if isinstance(owner, dict) else len(given)  # A default is only handed back.
    searched = list(owner) if isinstance(owner, (list, tuple, deque)) and given else None
    fresh = localize if isinstance(owner, set) or func.__name__ == "copy" else lambda x: x
    if find((given[:read], kwargs, searched)) is None:
        return fresh(func(*given, **kwargs))
    return for_each(lambda: fresh(func(*own(given[:read]), *given[read:], **own(kwargs))))


@IN_C.module("torch")
def call_torch(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call PyTorch's C code with arguments that its parser may not take."""
    _note_reads(args)
    for value in (*args, *kwargs.values()):
        changes.check_read(value)
        # PyTorch takes a tensor in place of an int or a float, but not of a flag.
        if type(value) is Number and type(value._numbers[0]) is bool:
            return by_group(value, lambda a, k: call_torch(func, *a, **k), (args, kwargs))
    return func(*args, **kwargs)


def _note_reads(args: tuple[Any, ...]) -> None:
    """Tell the journal that the containers among these arguments are read."""
    for value in args:
        if type(value) in journal.CONTAINERS:
            journal.read(value)


def check_reads(func: Any, args: tuple[Any, ...]) -> None:
    """`changes.check_read` for every container that a function in C looks at."""
    owner, name = getattr(func, "__self__", None), getattr(func, "__name__", "")
    if name in KEY_METHODS and args:
        changes.check_read(owner, args[0])
    elif name not in MUTATORS or name.startswith("pop"):
        changes.check_read(owner)
    for value in () if only_stores(func) else args:
        changes.check_read(value)


def check_unshared(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A handler that only refuses to change the first argument for some of those who see it."""
    if args and bystanders(args[0]):
        raise shared_change(f"call {func.__name__}() on", args[0])
    return DECLINED


def only_stores(func: Any) -> bool:
    """Whether `func` keeps its arguments without looking at them."""
    if not isinstance(func, (BuiltinFunctionType, MethodType)):
        return False
    return isinstance(func.__self__, list) and func.__name__ == "append"
