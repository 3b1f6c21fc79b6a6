"""Calls made by rewritten code, and the scope that the outermost one runs in."""

import array
import collections
import enum
import functools
import heapq
import inspect
import json
import queue
import random
import types
import warnings
from collections.abc import Callable, Iterator, MutableMapping, MutableSequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint
from torch import nn

from matchbox import aliases, private
from matchbox.errors import from_user, is_library, refusal
from matchbox.flow import builtin, text
from matchbox.flow.apart import by_group, for_each, own, owners, shared_change
from matchbox.flow.arrays import call_numpy, is_numpy
from matchbox.flow.cached import CACHED, call_cached
from matchbox.flow.constructors import construct, is_plain_class
from matchbox.flow.containers import TRACKED, VIEWS, Forked, Local, View, localize
from matchbox.flow.forking import make
from matchbox.flow.generators import MUTATORS, call_generator, call_itertools
from matchbox.flow.lists import edit
from matchbox.flow.objects import set_attribute
from matchbox.flow.paths import active
from matchbox.flow.streams import Mapped, Stream, is_followed, listed, stream
from matchbox.lanes import RESUME, Lanes, deferred, running
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.number import Number
from matchbox.rules.mode import PerExampleMode
from matchbox.sequence import LocalList, Steps
from matchbox.values import Engine, PerExample, find, leaves
from matchbox.varied import Varied

Convert = Callable[[types.FunctionType], Callable[..., Any]]

# Gives the batched form of a user's function. The rewriter supplies it.
_CONVERT: ContextVar[Convert] = ContextVar("matchbox.convert")
_CONTAINERS = (list, dict, set, bytearray, collections.deque, np.ndarray, array.array)
# These are written in Python, but in a library, so their methods are not rewritten.
_LIBRARY_CONTAINERS = (
    MutableMapping,
    MutableSequence,
    queue.Queue,
    nn.ModuleList,
    nn.ModuleDict,
    nn.Sequential,
    ExitStack,
)
_EDITS = MUTATORS | {"put", "put_nowait", "get_nowait", "enter_context", "callback", "push"}
_CHANGE_THEIR_ARGUMENT = {next, *builtin.EDITORS}
_MAKERS = {array.array, bytearray, types.SimpleNamespace}
_IN_PYTHON: frozenset[Any] = frozenset({torch.is_tensor, heapq.nlargest, heapq.nsmallest})
_FROM_KEYS = (dict.fromkeys, collections.OrderedDict.fromkeys)
_WATCHED = (random.Random, *_CONTAINERS)
_UNUSUAL = frozenset({type(UNSET), Varied, Number})
_TORCH_OPS = frozenset({torch.add.__module__, torch.nn.functional.linear.__module__})
_CHECKPOINT = torch.utils.checkpoint.checkpoint
_SINGLE_DISPATCH = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_MODULE_CALL = torch.nn.Module.__call__


@contextmanager
def scope(lanes: Lanes, convert: Convert) -> Iterator[None]:
    """Run per-example code on `lanes`."""
    plain, converter = aliases.PLAIN.set(aliases.Plain()), _CONVERT.set(convert)
    resume = RESUME.set(functools.partial(_resume, convert))
    try:
        with running(lanes), PerExampleMode():
            yield
    finally:
        aliases.PLAIN.reset(plain)
        _CONVERT.reset(converter)
        RESUME.reset(resume)


def _resume(convert: Convert, lanes: Lanes, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    inside = aliases.PLAIN.get() is not None and private.mode_is_on(PerExampleMode)
    with running(lanes) if inside else scope(lanes, convert):
        return func(*args, **kwargs)


def call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`func(*args, **kwargs)`, as each running example would do it."""
    if aliases.PLAIN.get() is None:  # A container has outlived the call that made it.
        return func(*args, **kwargs)
    values = (func, *args, *kwargs.values())
    ordinary = _UNUSUAL.isdisjoint(map(type, values))
    for value in () if ordinary else values:
        if value is UNSET:
            UNSET.fail()
        if type(value) is Varied and (value is func or not _takes_groups(func)):
            return _call_by_group(value, values, kwargs)
    kind = type(func)
    if kind is types.MethodType and type(func.__func__) is types.FunctionType:
        if not isinstance(func.__self__, _WATCHED):
            return _call_function(func.__func__, (func.__self__, *args), kwargs)
    elif kind is types.FunctionType:
        return _call_function(func, args, kwargs)
    elif kind is types.BuiltinFunctionType and (
        issubclass(type(func.__self__), torch.Tensor) or func.__module__ in _TORCH_OPS
    ):
        return func(*args, **kwargs) if ordinary else _call_torch(func, args, kwargs)
    elif kind.__call__ is _MODULE_CALL:
        return _call_module(func, args, kwargs)
    return _call_other(func, args, kwargs)


def _call_by_group(old: Any, values: tuple[Any, ...], names: dict[str, Any]) -> Any:
    """A call for each group of `old`. A list that holds `old` is passed itself, and not a copy."""

    def run(new: Any) -> Any:
        func, *given = [new if value is old else value for value in values]
        count = len(given) - len(names)
        return call(func, *given[:count], **dict(zip(names, given[count:], strict=True)))

    return by_group(run, (old,), old)


def _takes_groups(func: Any) -> bool:
    """Whether `func` is better called once than for each group of an argument."""
    if _only_stores(func) or func is map or func is zip or func is enumerate:
        return True
    function = getattr(func, "__func__", func) if type(func) is types.MethodType else func
    if type(function) is not types.FunctionType:
        return False
    # In a recursion over each example's own tree, the examples then go down together.
    inner = getattr(function, "__wrapped__", function)  # It may have the decorator.
    code = getattr(inner, "__code__", function.__code__)
    recursive = code.co_name in code.co_names or code.co_name in code.co_freevars
    if not recursive or "super" in code.co_names or type(inner) is not types.FunctionType:
        return False
    return _CONVERT.get()(inner) is not inner


def _call_function(func: types.FunctionType, args: tuple[Any, ...], kwargs: Any) -> Any:
    if func is _MODULE_CALL:  # From the `__call__` of a subclass.
        return _call_module(args[0], args[1:], kwargs)
    if func is _CHECKPOINT and args:
        return func(deferred(functools.partial(call, args[0]), active()), *args[1:], **kwargs)
    if func in _IN_PYTHON:
        return _call_native(func, args, kwargs)
    if (func.__module__ or "").startswith("numpy") and is_numpy(func):
        return call_numpy(func, args, kwargs)
    if func.__module__ == "statistics" or func is json.dumps:  # These need real numbers.
        return text.render(
            func, *(listed(x) if isinstance(x, Stream) else x for x in args), **kwargs
        )
    code = func.__code__
    if code is _SINGLE_DISPATCH and args:
        return call(call(func.__dict__["dispatch"], call(type, args[0])), *args, **kwargs)
    if (
        args
        and (func.__name__ in _EDITS or func is queue.Queue.get)
        and is_library(code.co_filename)
    ):
        _check_edit(args[0], func.__name__)
    if code.co_flags & inspect.CO_GENERATOR and not is_library(code.co_filename):
        return call_generator(func, args, kwargs)
    return _CONVERT.get()(func)(*args, **kwargs)


def _check_edit(target: Any, name: str) -> None:
    if (
        isinstance(target, _LIBRARY_CONTAINERS)
        and not isinstance(target, TRACKED)
        and owners(target)
    ):
        raise shared_change(f"call {name}() on", target)


def _call_other(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if func is warnings.warn:
        named = dict(zip(("message", "category", "stacklevel", "source"), args, strict=False))
        return from_user(func, **named, **kwargs)
    if isinstance(func, CACHED):
        return call_cached(call, func, args, kwargs)
    if isinstance(func, types.MethodType) and isinstance(func.__func__, CACHED):
        return call_cached(call, func.__func__, (func.__self__, *args), kwargs)
    if isinstance(func, functools.partial):
        return call(func.func, *func.args, *args, **{**func.keywords, **kwargs})
    unbound = isinstance(func, types.MethodDescriptorType) and args  # list.append(items, x)
    if unbound and (type(args[0]) in (str, *_CONTAINERS) or isinstance(args[0], TRACKED)):
        return call(getattr(args[0], func.__name__), *args[1:], **kwargs)
    owner = getattr(func, "__self__", None)
    if func is object.__setattr__:
        return set_attribute(*args, store=func)  # type: ignore[misc]
    if isinstance(func, types.MethodWrapperType) and func.__name__ == "__setattr__":
        return set_attribute(owner, *args, store=lambda _, *rest: func(*rest))  # type: ignore[misc]
    if is_numpy(func):
        return call_numpy(func, args, kwargs)
    if isinstance(owner, random.Random) and func.__name__ not in ("seed", "getstate", "setstate"):
        return _draw(func, args, kwargs)
    if isinstance(owner, TRACKED):
        if type(func) is not types.MethodType and isinstance(owner, PerExample):
            return getattr(owner, func.__name__)(*args, **kwargs)  # It has just become uneven.
        if isinstance(owner, Local) and func.__name__ in VIEWS:
            return VIEWS[func.__name__](owner)
    elif isinstance(owner, _CONTAINERS) and func.__name__ in MUTATORS:
        if owners(owner) or any(
            isinstance(x, Forked) for x in args if func.__name__[-6:] == "update"
        ):
            raise shared_change(f"call {func.__name__}() on", owner)
        if type(owner) is list and func.__name__ in ("sort", "extend"):
            return _change_shared_list(owner, func.__name__, args, kwargs)
    if isinstance(func, type) and func in builtin.ALWAYS:
        return _call_native(func, args, kwargs)
    if isinstance(func, types.MethodType) and isinstance(func.__func__, types.FunctionType):
        return _call_function(func.__func__, (owner, *args), kwargs)
    if isinstance(func, type) and is_plain_class(func):
        return construct(func, args, kwargs)
    if isinstance(func, enum.EnumType) and args and type(args[0]) is Number:
        return by_group(func, args, args[0])
    if isinstance(func, (type, types.BuiltinFunctionType)):
        return _call_native(func, args, kwargs)
    method = getattr(type(func), "__call__", None)  # noqa: B004
    if isinstance(method, types.FunctionType):
        return _call_function(method, (func, *args), kwargs)
    return func(*args, **kwargs)


def _change_shared_list(items: list[Any], name: str, args: tuple[Any, ...], kwargs: Any) -> None:
    """A list from outside can take a change that leaves all examples the same length."""
    changed = LocalList(items)
    getattr(changed, name)(*args, **kwargs)
    items[:] = list(iter(changed))


def _call_module(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not private.has_hooks(module):
        return call(module.forward, *args, **kwargs)
    return private.call_with_hooks(module, functools.partial(call, module.forward), args, kwargs)


def _call_torch(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for value in (*args, *kwargs.values()):
        # PyTorch takes a tensor in place of an int or a float, but not of a flag.
        if type(value) is Number and type(value._numbers[0]) is bool:
            return by_group(lambda a, k: _call_torch(func, a, k), (args, kwargs), value)
    return func(*args, **kwargs)


def _call_native(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    result = builtin.run(func, args, kwargs)
    if result is not NotImplemented:
        return result
    if func in _CHANGE_THEIR_ARGUMENT and args and owners(args[0]):
        raise shared_change(f"call {func.__name__}() on", args[0])
    module = getattr(func, "__module__", None) or ""
    if func is torch.Tensor or type(func) is type(torch.LongTensor):
        for value in leaves([arg for arg in args if not isinstance(arg, Steps)]):
            if isinstance(value, Number):  # These read the numbers in a list directly.
                return by_group(lambda *own: call(func, *own, **kwargs), args, value)
    if module.startswith("torch"):
        return _call_torch(func, args, kwargs)
    if _only_stores(func) or func is print:
        return func(*args, **kwargs)
    if func in _FROM_KEYS and args and is_followed(args[0]):
        value = args[1] if args[1:] else None
        pairs = Mapped(stream(args[0]), lambda key: (key, value))
        return make(func.__self__, pairs)
    if module == "itertools" and isinstance(func, type):
        return call_itertools(func, args, kwargs)
    owner = getattr(func, "__self__", None)
    if isinstance(owner, (str, bytes)):
        args = (listed(*args),) if func.__name__ == "join" else args
        return text.render(lambda *a, **k: localize(func(*a, **k)), *args, **kwargs)
    if module in ("math", "builtins", "") or not isinstance(func, type):
        # Such code needs real numbers, so it runs once for each distinct one.
        for value in args:
            if isinstance(value, Number) or (module == "math" and isinstance(value, MaskedBatch)):
                return _call_by_group(value, (func, *args, *kwargs.values()), kwargs)
        if module in ("math", "_bisect") or func is frozenset or _searches(owner, func):
            return _call_reader(func, owner, args, kwargs)
    result = func(*args, **kwargs)
    if func in _FROM_KEYS:
        return localize(result)
    if func in _MAKERS:
        aliases.note_object(result)
    return result


def _call_reader(func: Any, owner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call C code that looks at the values inside its arguments, or inside its list."""
    given = [listed(x) if isinstance(x, (Stream, View)) else x for x in args]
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


def _only_stores(func: Any) -> bool:
    """Whether `func` keeps its arguments without looking at them."""
    if not isinstance(func, (types.BuiltinFunctionType, types.MethodType)):
        return False
    return isinstance(func.__self__, list) and func.__name__ == "append"


def _draw(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Python's random draws, one for each example."""
    if func.__name__ == "shuffle" and args and isinstance(args[0], (LocalList, Steps)):
        return edit(args[0], func)
    if func.__name__ == "shuffle":
        raise refusal("Examples cannot each shuffle one list in place. Use random.sample.")
    parts = []
    for lane in active().singles():
        with running(lane):
            mine = [x._here() if isinstance(x, Number) else x for x in args]
            parts.append((lane, func(*mine, **kwargs)))
    return merge(parts)


Engine.call = staticmethod(call)
