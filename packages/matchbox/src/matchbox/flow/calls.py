"""Calls made by rewritten code, and the scope that the outermost one runs in."""

import bisect
import collections
import functools
import heapq
import operator
import random
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from matchbox import aliases, private
from matchbox.errors import refusal
from matchbox.flow import builtin
from matchbox.flow.arrays import call_numpy, is_numpy
from matchbox.flow.objects import LocalDict, by_group, owners, shared_change
from matchbox.flow.statements import active
from matchbox.lanes import RESUME, Lanes, deferred, running
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.number import Number
from matchbox.rules.mode import PerExampleMode
from matchbox.sequence import LocalList, Steps
from matchbox.values import leaves
from matchbox.varied import Varied

Convert = Callable[[types.FunctionType], Callable[..., Any]]

# Gives the batched form of a user's function. The rewriter supplies it.
_CONVERT: ContextVar[Convert] = ContextVar("matchbox.convert")
_CONTAINERS = (list, dict, set, bytearray, collections.deque, np.ndarray)
_MUTATORS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove discard clear add
    update setdefault sort reverse rotate fill subtract move_to_end difference_update
    intersection_update symmetric_difference_update __setitem__ __delitem__""".split()  # noqa: SIM905
)
_EXACT = {*_CONTAINERS, LocalList, LocalDict, Steps}
_CHANGE_THEIR_ARGUMENT = {next, setattr, delattr, operator.setitem, operator.delitem}
_CHANGE_THEIR_ARGUMENT |= {heapq.heappush, heapq.heappop, heapq.heapify, heapq.heapreplace}
_CHANGE_THEIR_ARGUMENT |= {heapq.heappushpop, bisect.insort_left, bisect.insort_right}
_MAKERS = {set, bytearray, collections.deque, collections.defaultdict, types.SimpleNamespace}
_WATCHED = (random.Random, *_CONTAINERS)
_UNUSUAL = frozenset({type(UNSET), Varied, Number})
_TORCH_OPS = frozenset({torch.add.__module__, torch.nn.functional.linear.__module__})
_CHECKPOINT = torch.utils.checkpoint.checkpoint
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
    if aliases.PLAIN.get() is None:  # A generator expression has outlived the call that made it.
        return func(*args, **kwargs)
    values = (func, *args, *kwargs.values())
    ordinary = _UNUSUAL.isdisjoint(map(type, values))
    for value in () if ordinary else values:
        if value is UNSET:
            UNSET.fail()
        if type(value) is Varied and not _only_stores(func):
            return by_group(lambda f, a, k: call(f, *a, **k), (func, args, kwargs), value)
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


def _call_function(func: types.FunctionType, args: tuple[Any, ...], kwargs: Any) -> Any:
    if func is _MODULE_CALL:  # From the `__call__` of a subclass.
        return _call_module(args[0], args[1:], kwargs)
    if func is _CHECKPOINT and args:
        return func(deferred(functools.partial(call, args[0]), active()), *args[1:], **kwargs)
    if func is torch.is_tensor:
        return _call_native(func, args, kwargs)
    if (func.__module__ or "").startswith("numpy") and is_numpy(func):
        return call_numpy(func, args, kwargs)
    return _CONVERT.get()(func)(*args, **kwargs)


def _call_other(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if isinstance(func, functools.partial):
        return call(func.func, *func.args, *args, **{**func.keywords, **kwargs})
    if isinstance(func, types.MethodDescriptorType) and args and type(args[0]) in _EXACT:
        return call(getattr(args[0], func.__name__), *args[1:], **kwargs)  # list.append(items, x)
    owner = getattr(func, "__self__", None)
    if is_numpy(func):
        return call_numpy(func, args, kwargs)
    if isinstance(owner, random.Random) and func.__name__ not in ("seed", "getstate", "setstate"):
        return _draw(func, args, kwargs)
    if isinstance(owner, _CONTAINERS) and not isinstance(owner, (LocalList, Steps)):  # noqa: SIM102
        if func.__name__ in _MUTATORS and owners(owner):
            raise shared_change(f"call {func.__name__}() on", owner)
    if isinstance(func, types.MethodType) and isinstance(func.__func__, types.FunctionType):
        return _call_function(func.__func__, (owner, *args), kwargs)
    if isinstance(func, type) and _has_python_constructor(func):
        return _construct(func, args, kwargs)
    if isinstance(func, (type, types.BuiltinFunctionType)):
        return _call_native(func, args, kwargs)
    method = getattr(type(func), "__call__", None)  # noqa: B004
    if isinstance(method, types.FunctionType):
        return _call_function(method, (func, *args), kwargs)
    return func(*args, **kwargs)


def _has_python_constructor(cls: Any) -> bool:
    return type(cls).__call__ is type.__call__ and type(cls.__init__) is types.FunctionType


def _construct(cls: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    instance = cls.__new__(cls, *args, **kwargs)
    if isinstance(instance, cls):
        if cls.__new__ is object.__new__:  # Another `__new__` may hand out a shared instance.
            aliases.note_object(instance)
        call(instance.__init__, *args, **kwargs)
    return instance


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
    if func is dict:
        return LocalDict(dict(*args, **kwargs))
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
    if module in ("math", "builtins", "") or not isinstance(func, type):
        # Such code needs real numbers, so it runs once for each distinct one.
        for value in args:
            if isinstance(value, Number) or (module == "math" and isinstance(value, MaskedBatch)):
                return by_group(lambda *own: call(func, *own, **kwargs), args, value)
    result = func(*args, **kwargs)
    if func in _MAKERS:
        aliases.note_object(result)
    return result


def _only_stores(func: Any) -> bool:
    """Whether `func` keeps its arguments without looking at them."""
    if not isinstance(func, (types.BuiltinFunctionType, types.MethodType)):
        return False
    stores = isinstance(func.__self__, list) and func.__name__ == "append"
    return stores or func is setattr


def _draw(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Python's random draws, one for each example."""
    if func.__name__ == "shuffle":
        raise refusal("Examples cannot each shuffle one list in place. Use random.sample.")
    parts = []
    for lane in active().singles():
        with running(lane):
            own = [x._here() if isinstance(x, Number) else x for x in args]
            parts.append((lane, func(*own, **kwargs)))
    return merge(parts)


def _same_array(a: Any, b: Any) -> bool:
    if not type(a) is type(b) is np.ndarray or not b.flags.writeable:
        return False
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def export(value: Any) -> Any:
    """A result as the caller should see it: plain containers, with the examples inside them."""
    if value is UNSET:
        UNSET.fail()
    if isinstance(value, Varied):
        groups = value._groups
        if len(groups) == groups[0][0].total and all(
            _same_array(groups[0][1], x) for _, x in groups
        ):
            return groups[0][1]  # Each example had its own only in case it wrote to it.
        return merge([(lanes, export(own)) for lanes, own in groups], copy=True)
    if type(value) is LocalList:
        return [export(item) for item in value]
    if type(value) is LocalDict:
        return {key: export(item) for key, item in value.items()}
    if type(value) is tuple:
        return tuple(export(item) for item in value)
    return value
