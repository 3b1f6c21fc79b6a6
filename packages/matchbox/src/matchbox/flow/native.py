"""Calls of functions and classes that are written in C, and so read values directly."""

import array
import collections
import types
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from matchbox import upcalls
from matchbox.flow import builtin, ledger, ordinary, text
from matchbox.flow.containers import View, localize
from matchbox.flow.effects import MUTATORS
from matchbox.flow.forking import make
from matchbox.flow.generators import call_itertools
from matchbox.flow.keys import HASHED, as_key, with_keys
from matchbox.flow.per_group import by_group, call_by_group, for_each, own, owners, shared_change
from matchbox.flow.pipes import Mapped
from matchbox.flow.reach import special_methods
from matchbox.flow.streams import Stream, is_followed, listed, stream
from matchbox.masked import MaskedBatch
from matchbox.outside import journal
from matchbox.tracking import ownership
from matchbox.values.base import find, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.lists import UnevenList
from matchbox.values.number import Number

_CHANGE_THEIR_ARGUMENT = {next, *builtin.EDITORS}
_BY_KEY = {"get", "pop", "setdefault", "add", "discard", "remove", "__getitem__", "__contains__"}
_MAKERS = {array.array, bytearray, types.SimpleNamespace}
_FROM_KEYS = (dict.fromkeys, collections.OrderedDict.fromkeys)


def call_torch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _note_reads(args)
    for value in (*args, *kwargs.values()):
        ledger.read(value)
        # PyTorch takes a tensor in place of an int or a float, but not of a flag.
        if type(value) is Number and type(value._numbers[0]) is bool:
            return by_group(lambda a, k: call_torch(func, a, k), (args, kwargs), value)
    return func(*args, **kwargs)


def call_native(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    if func is not isinstance:
        _note_reads(args)
    if ledger.ledger() is not None and func not in (isinstance, type, id, print):
        check_reads(func, args)
    result = builtin.run(func, args, kwargs)
    if result is not NotImplemented:
        return result
    if func in _CHANGE_THEIR_ARGUMENT and args and owners(args[0]):
        raise shared_change(f"call {func.__name__}() on", args[0])
    module = getattr(func, "__module__", None) or ""
    if func is torch.Tensor or type(func) is type(torch.LongTensor):
        for value in leaves([arg for arg in args if not isinstance(arg, UnevenList)]):
            if isinstance(value, Number):  # These read the numbers in a list directly.
                return by_group(lambda *own: upcalls.call(func, *own, **kwargs), args, value)
        if not any(isinstance(x, (torch.Tensor, np.ndarray)) for x in args):
            return ownership.note_tensor(call_torch(func, args, kwargs))  # No mode sees these.
    if module.startswith("torch"):
        return call_torch(func, args, kwargs)
    if only_stores(func) or func is print:
        return func(*args, **kwargs)
    if func in _FROM_KEYS and args and is_followed(args[0]):
        value = args[1] if args[1:] else None
        pairs = Mapped(stream(args[0]), lambda key: (key, value))
        return make(func.__self__, pairs)
    if module == "itertools" and isinstance(func, type):
        return call_itertools(func, args, kwargs)
    owner = getattr(func, "__self__", None)
    if args and isinstance(owner, HASHED) and func.__name__ in _BY_KEY:
        if type(key := as_key(owner, args[0])) is Grouped:
            return upcalls.call(func, key, *args[1:])
        args = key, *args[1:]
    if isinstance(owner, (str, bytes)):
        args = (listed(*args),) if func.__name__ == "join" else args
        return text.render(lambda *a, **k: localize(func(*a, **k)), *args, **kwargs)
    if module in ("math", "builtins", "") or not isinstance(func, type):
        # Such code needs real numbers, so it runs once for each distinct one.
        for value in args:
            if isinstance(value, Number) or (module == "math" and isinstance(value, MaskedBatch)):
                return call_by_group(value, (func, *args, *kwargs.values()), kwargs)
        if module in ("math", "_bisect") or func is frozenset or _searches(owner, func):
            return _call_reader(func, owner, args, kwargs)
    calls_back = any(type(x) is types.FunctionType or special_methods(type(x)) for x in args)
    if ordinary.is_needed() and (
        calls_back or (isinstance(func, type) and special_methods(func) is not None)
    ):
        return ordinary.run(func, args, kwargs, roots=[type(func).__call__])
    result = func(*args, **kwargs)
    if func in _FROM_KEYS:
        return localize(result)
    if func in _MAKERS:
        ownership.note_object(result)
    return result


def _note_reads(args: tuple[Any, ...]) -> None:
    for value in args:
        if type(value) in journal.CONTAINERS:
            journal.read(value)


def check_reads(func: Any, args: tuple[Any, ...]) -> None:
    """`ledger.read` for all that a function in C looks at."""
    owner, name = getattr(func, "__self__", None), getattr(func, "__name__", "")
    if name in _BY_KEY and args:
        ledger.read(owner, args[0])
    elif name not in MUTATORS or name.startswith("pop"):
        ledger.read(owner)
    for value in () if only_stores(func) else args:
        ledger.read(value)


def _call_reader(func: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call C code that looks at the values inside its arguments, or inside its list."""
    given = [listed(x) if isinstance(x, (Stream, View)) else x for x in args]
    if isinstance(owner, (set, frozenset)) or func is frozenset:
        result = with_keys(lambda *mine: upcalls.call(func, *mine), owner or frozenset(), given)
        if result is not NotImplemented:
            return result
    read = 1 if isinstance(owner, dict) else len(given)  # A default is only handed back.
    searched = (
        list(owner) if isinstance(owner, (list, tuple, collections.deque)) and given else None
    )
    fresh = localize if isinstance(owner, set) or func.__name__ == "copy" else lambda x: x
    if find((given[:read], kwargs, searched)) is None:
        return fresh(func(*given, **kwargs))
    return for_each(lambda: fresh(func(*own(given[:read]), *given[read:], **own(kwargs))))


def _searches(owner: Any, func: Any) -> bool:
    """Whether `func` is a method that compares or hashes its argument, and changes nothing."""
    holds = isinstance(owner, (list, tuple, dict, set, frozenset, range, collections.deque))
    return holds and func.__name__ not in MUTATORS


def only_stores(func: Any) -> bool:
    """Whether `func` keeps its arguments without looking at them."""
    if not isinstance(func, (types.BuiltinFunctionType, types.MethodType)):
        return False
    return isinstance(func.__self__, list) and func.__name__ == "append"
