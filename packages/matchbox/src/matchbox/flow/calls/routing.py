"""`call`, through which every call in rewritten code goes. The usual ones need no table."""

import array
import functools
import random
import sys
from collections import deque
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private, upcalls
from matchbox.dispatch import direct
from matchbox.flow.calls.classes import construct, is_plain_class
from matchbox.flow.calls.foreign import leads_to_foreign_code
from matchbox.flow.calls.functions import is_rewritable, kept_stand_in, stand_in
from matchbox.flow.calls.modules import call_module
from matchbox.flow.calls.native import call_native, call_torch, call_unknown, only_stores
from matchbox.flow.calls.on_columns import call_split
from matchbox.flow.calls.purity import require_pure
from matchbox.flow.calls.tables import FIRST, IN_C
from matchbox.flow.containers.local import LocalDict
from matchbox.flow.effects import changes, unrewritten
from matchbox.flow.forks import effects
from matchbox.flow.per_group import active
from matchbox.flow.user_code import Facts, is_installed, users_method
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET
from matchbox.outside import journal
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE
from matchbox.values import columns
from matchbox.values.columns import DECLINED
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number

# Even the Python methods of these types are looked up in `FIRST`.
_STATEFUL = (random.Random, list, dict, set, bytearray, deque, np.ndarray, array.array)
_IS_STATEFUL = Facts(lambda kind: issubclass(kind, _STATEFUL))
_INSPECTORS = frozenset({isinstance, getattr, hasattr, len, id})
# Arguments of these types need a look before the call.
_UNUSUAL = frozenset({type(UNSET), Grouped, Number, np.ndarray, *journal.CONTAINERS})
_TORCH_OPS = frozenset({torch.add.__module__, torch.nn.functional.linear.__module__})
_KNOWN = {"torch", "matchbox", "numpy", "math", "collections", "itertools", "random", "heapq", "re"}
_MODULE_CALL = torch.nn.Module.__call__


def call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`func(*args, **kwargs)`, as each running example would do it."""
    state = CALL.get()
    if state.scope is None:  # A container has outlived the call that made it.
        return func(*args, **kwargs)
    if state.speculation is not None:
        require_pure(func, args)
    kind = type(func)
    usual = kind not in _UNUSUAL
    for value in (*args, *kwargs.values()) if kwargs else args:
        if type(value) in _UNUSUAL:
            usual = False
    for value in () if usual else (func, *args, *kwargs.values()):
        if value is UNSET:
            UNSET.fail()
        if type(value) is Grouped and (value is func or not _takes_groups(func, value)):
            return call_split(value, func, args, kwargs)
    if kind is BuiltinFunctionType:
        owner = type(func.__self__)
        if owner is MaskedBatch or func.__module__ in _TORCH_OPS or issubclass(owner, Tensor):
            if not usual and not _is_parsable(args, kwargs):
                return call_torch(func, *args, **kwargs)
            result = direct.call(func, args, kwargs)
            return func(*args, **kwargs) if result is None else result
        if usual and not kwargs and state.scope.settled is None:
            if func in _INSPECTORS:
                return _inspect(func, args)
            if owner is LocalDict and func.__name__ == "get" and args and type(args[0]) is str:
                return func(*args)
        return _call_other(func, args, kwargs)
    if kind is not FunctionType:
        if kind is not MethodType and kind.__call__ is _MODULE_CALL:
            usual = state.compiler is None and private.only_runs_forward(func)
            if not usual or type(forward := func.forward) is not MethodType:
                return call_module(func, *args, **kwargs)
            func, kind = forward, MethodType  # The arguments need no second look.
        is_python = kind is MethodType and type(func.__func__) is FunctionType
        if not is_python or _IS_STATEFUL[type(func.__self__)]:
            return _call_other(func, args, kwargs)
        func, args = func.__func__, (func.__self__, *args)
    run = state.scope.stand_ins.get((func, state.catcher is None))
    if run is None or ACTIVE.get() is None:
        run = kept_stand_in(func, state)
    return run(*args, **kwargs)


def _is_parsable(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the only unusual arguments of an op are sizes or other numbers."""
    for value in (*args, *kwargs.values()) if kwargs else args:
        kind = type(value)
        if kind in _UNUSUAL and (kind is not Number or type(value._numbers[0]) is bool):
            return False
    return not changes.settled()


def _inspect(func: Any, args: tuple[Any, ...]) -> Any:
    """Call one of `_INSPECTORS`, which library code does all the time."""
    result = IN_C.handler_of(func)(*args)
    if result is not DECLINED:
        return result
    return call_unknown(func, args, {}) if unrewritten.needs_watching() else func(*args)


def _takes_groups(func: Any, value: Grouped) -> bool:
    """Whether `func` is better called once than for each group of an argument."""
    if only_stores(func) or func is map or func is zip or func is enumerate:
        return True
    if hasattr(type(getattr(func, "__func__", func)), "_takes_groups"):
        return True
    if func is list or func is tuple:
        return columns.SEQUENCES.issuperset(map(type, value._column(active()) or [None]))
    if type(func).__call__ is _MODULE_CALL and not private.has_hooks(func):
        func = func.forward
    elif type(func) is functools.partial:
        return _takes_groups(func.func, value)
    elif not isinstance(func, (type, torch.nn.Module)) and (
        method := users_method(func, "__call__")
    ):
        func = method
    function = getattr(func, "__func__", func) if type(func) is MethodType else func
    if type(function) is not FunctionType:
        return False
    inner = getattr(function, "__wrapped__", function)  # It may have the decorator.
    if type(inner) is not FunctionType or "super" in (code := inner.__code__).co_names:
        return False
    if leads_to_foreign_code(inner) and np.ndarray in map(type, value._values or ()):
        return False
    # In a recursion over each example's own tree, the examples go down together in any case.
    recursive = code.co_name in code.co_names or code.co_name in code.co_freevars
    if not recursive and not (_is_data(value) and not _names_a_library(inner)):
        return False
    return is_rewritable(inner) and type(upcalls.rewritten(inner)) is FunctionType


def _names_a_library(function: FunctionType, deep: bool = True) -> bool:
    """Whether a function may make an object that each example needs its own of, such as a hash."""
    code = function.__code__
    for name in code.co_names:
        found = function.__globals__.get(name)
        init = vars(found).get("__init__") if isinstance(found, type) and deep else None
        if type(init) is FunctionType and is_rewritable(init) and _names_a_library(init, False):
            return True
        if isinstance(found, (type, BuiltinFunctionType)):
            found = sys.modules.get(found.__module__ or "")
        elif found is None and name in code.co_varnames and name in sys.stdlib_module_names:
            return True  # It is imported there.
        if type(found) is ModuleType and not _is_known(found):
            return True
    return not {"open", "bytearray"}.isdisjoint(code.co_names)


def _is_known(module: ModuleType) -> bool:
    """Whether it is the user's, or one whose objects keep the examples apart."""
    name, file = module.__name__.partition(".")[0], getattr(module, "__file__", None)
    return name in _KNOWN or (
        not is_installed(file) if file else name not in sys.stdlib_module_names
    )


def _is_data(value: Grouped) -> bool:
    """Whether these are strings, trees and the like, and not tensors, modules or managers."""
    own = value._column(active()) if not active() - value._lanes else None
    bases = {base for kind in set(map(type, own or ())) for base in kind.__mro__[:-1]}
    return own is not None and not any(
        {"__call__", "__enter__"} & vars(base).keys() for base in bases
    )


def _call_other(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Call anything but a Python function, a usual method or module, or an op of PyTorch's."""
    owner: Any = getattr(func, "__self__", None)
    if type(owner) in (LocalList, UnevenList) and func.__name__ == "append":  # Usual in a loop.
        is_noted = len(args) == 1 and not kwargs and effects.append(owner, args[0])
        return None if is_noted else owner.append(*args, **kwargs)
    if func in IN_C:
        return call_native(func, *args, **kwargs)
    if (result := FIRST.run(func, args, kwargs)) is not DECLINED:
        return result
    if isinstance(func, MethodType) and isinstance(func.__func__, FunctionType):
        return stand_in(func.__func__)(owner, *args, **kwargs)
    if isinstance(func, type) and is_plain_class(func):
        return construct(func, args, kwargs)
    if isinstance(func, (type, BuiltinFunctionType)):
        return call_native(func, *args, **kwargs)
    method = getattr(type(func), "__call__", None)  # noqa: B004
    if isinstance(method, FunctionType):
        return stand_in(method)(func, *args, **kwargs)
    return func(*args, **kwargs)
