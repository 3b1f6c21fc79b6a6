"""Calls made by rewritten code, routed by the kind of thing that is called."""

import array
import collections
import enum
import functools
import random
import types
import warnings
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch
import torch.utils.checkpoint

from matchbox import private, upcalls
from matchbox.errors import from_user, refusal
from matchbox.flow import builtin, ledger, modes, ordinary
from matchbox.flow.arrays import call_numpy, is_numpy
from matchbox.flow.cached import CACHED, call_cached
from matchbox.flow.constructors import construct, is_plain_class
from matchbox.flow.containers import TRACKED, VIEWS, Forked, Local
from matchbox.flow.effects import MUTATORS
from matchbox.flow.expressions import choose, contains
from matchbox.flow.functions import convert, is_rewritable, register, through
from matchbox.flow.lists import edit
from matchbox.flow.native import call_native, call_torch, check_reads, only_stores
from matchbox.flow.objects import get_item, set_attribute, set_item
from matchbox.flow.paths import active
from matchbox.flow.per_group import by_group, call_by_group, in_books, owners, shared_change
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.outside import journal, seeds
from matchbox.state.call import CALL
from matchbox.state.lanes import running
from matchbox.values.base import PerExample, find, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number

_CONTAINERS = (list, dict, set, bytearray, collections.deque, np.ndarray, array.array)
_WATCHED = (random.Random, *_CONTAINERS)
_UNUSUAL = frozenset({type(UNSET), Grouped, Number, np.ndarray, *journal.CONTAINERS})
_TORCH_OPS = frozenset({torch.add.__module__, torch.nn.functional.linear.__module__})
_SCALARS = frozenset({Number, bool, int, float, str, type(None), torch.dtype, torch.device})
_MODULE_CALL = torch.nn.Module.__call__


def call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`func(*args, **kwargs)`, as each running example would do it."""
    if CALL.get().scope is None:  # A container has outlived the call that made it.
        return func(*args, **kwargs)
    values = (func, *args, *kwargs.values())
    usual = _UNUSUAL.isdisjoint(map(type, values))
    for value in () if usual else values:
        if value is UNSET:
            UNSET.fail()
        if type(value) is Grouped and (value is func or not _takes_groups(func)):
            return call_by_group(value, values, kwargs)
    kind = type(func)
    if kind.__call__ is _MODULE_CALL:
        usual = type(getattr(func, "training", None)) is bool and not private.has_hooks(func)
        if (
            not usual
            or private.is_table_holder(func)
            or type(forward := func.forward) is not MethodType
        ):
            return call_module(func, *args, **kwargs)
        func, kind = forward, MethodType  # The arguments need no second look.
    if kind is MethodType:
        if type(func.__func__) is FunctionType and not isinstance(func.__self__, _WATCHED):
            return convert(func.__func__)(func.__self__, *args, **kwargs)
    elif kind is FunctionType:
        return convert(func)(*args, **kwargs)
    elif kind is types.BuiltinFunctionType and (
        issubclass(type(func.__self__), torch.Tensor) or func.__module__ in _TORCH_OPS
    ):
        return func(*args, **kwargs) if usual else call_torch(func, args, kwargs)
    return _call_other(func, args, kwargs)


def _takes_groups(func: Any) -> bool:
    """Whether `func` is better called once than for each group of an argument."""
    if only_stores(func) or func is map or func is zip or func is enumerate:
        return True
    function = getattr(func, "__func__", func) if type(func) is MethodType else func
    if type(function) is not FunctionType:
        return False
    # In a recursion over each example's own tree, the examples then go down together.
    inner = getattr(function, "__wrapped__", function)  # It may have the decorator.
    code = getattr(inner, "__code__", function.__code__)
    recursive = code.co_name in code.co_names or code.co_name in code.co_freevars
    if not recursive or "super" in code.co_names or type(inner) is not FunctionType:
        return False
    return is_rewritable(inner) and type(upcalls.rewritten(inner)) is FunctionType


def _call_other(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    owner = getattr(func, "__self__", None)
    if (
        type(owner) in (LocalList, UnevenList) and func.__name__ == "append"
    ):  # The usual one in a loop.
        return owner.append(*args, **kwargs)  # type: ignore[union-attr]
    if func is warnings.warn:
        named = dict(zip(("message", "category", "stacklevel", "source"), args, strict=False))
        return from_user(func, **named, **kwargs)
    if isinstance(func, CACHED):
        return call_cached(call, func, args, kwargs)
    if isinstance(func, MethodType) and isinstance(func.__func__, CACHED):
        return call_cached(call, func.__func__, (func.__self__, *args), kwargs)
    if isinstance(func, functools.partial):
        return call(func.func, *func.args, *args, **{**func.keywords, **kwargs})
    unbound = isinstance(func, types.MethodDescriptorType) and args  # list.append(items, x)
    if unbound and (type(args[0]) in (str, *_CONTAINERS) or isinstance(args[0], TRACKED)):
        return call(getattr(args[0], func.__name__), *args[1:], **kwargs)
    if func is object.__setattr__:
        return set_attribute(*args, store=func)  # type: ignore[misc]
    if isinstance(func, types.MethodWrapperType) and func.__name__ == "__setattr__":
        return set_attribute(owner, *args, store=lambda _, *rest: func(*rest))  # type: ignore[misc]
    if any(func is maker for maker in modes.MAKERS):
        return modes.make_generator(func, *args, **kwargs)
    if func is np.random.seed or (
        isinstance(owner, modes.GENERATORS) and func.__name__ in modes.SETTERS
    ):
        return modes.seed(func, *args, **kwargs)
    if is_numpy(func):
        check_reads(func, args)
        return call_numpy(func, *args, **kwargs)
    if isinstance(owner, random.Random) and func.__name__ != "getstate":
        if seeds.is_seeded(owner) and find((args, kwargs)) is None and func.__name__ != "shuffle":
            return seeds.draw(owner, lambda: func(*args, **kwargs))
        return _draw(func, args, kwargs)
    if isinstance(owner, TRACKED):
        if type(func) is not MethodType and isinstance(owner, PerExample):
            return getattr(owner, func.__name__)(*args, **kwargs)  # It has just become uneven.
        if isinstance(owner, Local) and func.__name__ in VIEWS:
            return VIEWS[func.__name__](owner)
    elif type(owner) is dict and func.__name__ == "__setitem__":
        return set_item(owner, *args)
    elif isinstance(owner, dict) and _is_look_up(func, args):
        return _look_up(owner, func.__name__ == "setdefault", *args)
    elif isinstance(owner, _CONTAINERS) and func.__name__ in MUTATORS:
        absorbs = func.__name__.endswith("update") and any(isinstance(x, Forked) for x in args)
        if absorbs or owners(owner):
            raise shared_change(f"call {func.__name__}() on", owner)
        if isinstance(owner, journal.CONTAINERS):
            journal.edit(owner, func.__name__, (args, kwargs))
        if type(owner) is list and func.__name__ in ("sort", "extend"):
            return _change_shared_list(owner, func.__name__, args, kwargs)
    elif isinstance(owner, journal.CONTAINERS):
        journal.read(owner)
    if isinstance(func, type) and func in builtin.ALWAYS:
        return call_native(func, *args, **kwargs)
    if isinstance(func, MethodType) and isinstance(func.__func__, FunctionType):
        return convert(func.__func__)(owner, *args, **kwargs)
    if isinstance(func, type) and is_plain_class(func):
        return construct(func, args, kwargs)
    if isinstance(func, enum.EnumType) and args and type(args[0]) is Number:
        return by_group(func, args, args[0])
    if isinstance(func, (type, types.BuiltinFunctionType)):
        return call_native(func, *args, **kwargs)
    method = getattr(type(func), "__call__", None)  # noqa: B004
    if isinstance(method, FunctionType):
        return convert(method)(func, *args, **kwargs)
    return func(*args, **kwargs)


def _is_look_up(func: Any, args: tuple[Any, ...]) -> bool:
    native = type(func) is types.BuiltinFunctionType
    return native and func.__name__ in ("get", "setdefault") and 0 < len(args) < 3


def _look_up(mapping: dict[Any, Any], adds: bool, key: Any, default: Any = None) -> Any:
    """`get` or `setdefault` of a dict from outside, in which some examples may lack a key."""

    def missing() -> Any:
        if adds:
            set_item(mapping, key, default)
        return default

    return choose(contains(mapping, key), lambda: get_item(mapping, key), missing)


def _change_shared_list(items: list[Any], name: str, args: tuple[Any, ...], kwargs: Any) -> None:
    """A list from outside can take a change that leaves all examples the same length."""
    changed = LocalList(items)
    getattr(changed, name)(*args, **kwargs)
    items[:] = list(iter(changed))


def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    flag = getattr(module, "training", None)  # Frozen TorchScript has none.
    if type(flag) is Number and type(flag._here()) is Number:  # After `eval()` in a branch.
        return by_group(lambda _: call_module(module, *args, **kwargs), (flag,), flag)
    if not private.has_hooks(module):
        return _forward(module, *args, **kwargs)
    forward = functools.partial(_forward, module)
    if not ordinary.is_needed():
        return private.call_with_hooks(module, forward, _call_hook, args, kwargs)
    if (hooks := private.shared_hooks()) is not None:
        return ordinary.run(_MODULE_CALL, (module, *args), kwargs, roots=[module, *hooks])
    books = ledger.Books(active())  # What one hook changes, another may change back.
    try:
        run = functools.partial(in_books, books)
        return private.call_with_hooks(module, forward, run, args, kwargs)
    finally:
        books.close()


def _call_hook(hook: Any, /, *args: Any) -> Any:
    """Rewritten, since it may draw. But not for each group, since it may add to a log."""
    return hook(*args) if Grouped in map(type, args) else call(hook, *args)


def _forward(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """A module that only serves a table runs again if some examples have reset that table."""
    record = journal.current() if private.is_table_holder(module) else None
    if record is None:
        return call(module.forward, *args, **kwargs)
    before = _stamps(args, kwargs)
    result = call(module.forward, *args, **kwargs)
    if id(module) in record.resets and None not in before and before == _stamps(args, kwargs):
        with running(None), private.unobserved():
            again = record.reset_tables(module)
        return call(module.forward, *args, **kwargs) if again else result
    return result


def _stamps(*given: Any) -> list[int | None]:
    """For each argument, what a write to it would change. None if there is no telling."""
    with private.unobserved():
        return [
            id(x._rows)
            if type(x) is MaskedBatch
            else private.version(x)
            if type(x) is torch.Tensor
            else None
            for x in leaves(given)
            if type(x) not in _SCALARS
        ]


def _call_back(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """A method of PyTorch's that calls the user's modules or functions as ordinary Python."""
    if not ordinary.is_needed():
        return function(*args, **kwargs)
    return ordinary.run(function, args, kwargs, roots=[*args[0].modules()])


def _draw(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Python's random draws, one for each example."""
    if func.__name__ == "shuffle" and args and isinstance(args[0], (LocalList, UnevenList)):
        return edit(args[0], func)
    if func.__name__ == "shuffle":
        raise refusal("Examples cannot each shuffle one list in place. Use random.sample.")
    parts = []
    for lane in active().singles():
        with running(lane):
            mine = [x._here() if isinstance(x, Number) else x for x in args]
            parts.append((lane, func(*mine, **kwargs)))
    return merge(parts)


_STACKS = (torch.nn.Transformer, torch.nn.TransformerEncoder, torch.nn.TransformerDecoder)
register(through(_call_back), torch.nn.Module.apply, *(stack.forward for stack in _STACKS))
register(lambda _: call_module, _MODULE_CALL)  # For the `__call__` of a subclass.
