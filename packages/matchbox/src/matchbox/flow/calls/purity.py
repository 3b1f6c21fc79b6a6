"""Which callables may run during an attempt. See `matchbox.state.speculation`.

The user's functions may, since their rewritten code guards each change. So may PyTorch's ops, whose
writes the dispatcher guards. Of the rest, only those that are listed here are known to be harmless.
"""

import functools
import itertools
import math
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from types import BuiltinFunctionType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from matchbox import private
from matchbox.flow.bytecode import MUTATORS
from matchbox.flow.calls.classes import is_plain_class
from matchbox.flow.calls.functions import is_rewritable
from matchbox.flow.calls.tables import home
from matchbox.flow.containers.iterators import Stream
from matchbox.state.speculation import forbid
from matchbox.values.grouped import Grouped

_HARMLESS = {abs, all, any, bool, callable, chr, dict, divmod, enumerate, filter, float, format}
_HARMLESS |= {frozenset, getattr, hasattr, int, isinstance, issubclass, iter, len, list, map, max}
_HARMLESS |= {min, next, ord, pow, range, repr, reversed, round, set, setattr, slice, sorted, str}
_HARMLESS |= {sum, tuple, type, zip, Counter, OrderedDict, defaultdict, deque, itertools.chain}
_HARMLESS |= {functools.reduce, operator.getitem, operator.add, operator.mul, operator.index}
_HARMLESS |= {torch.Size, torch.Tensor, torch.device, torch.finfo, torch.iinfo}
_HARMLESS |= {torch.no_grad, torch.enable_grad, torch.LongTensor, torch.FloatTensor}
_HARMLESS |= {torch.autograd.Variable}
_HARMLESS |= {function for function in vars(math).values() if callable(function)}
_READ_ONLY = (str, bytes, int, float, tuple, range, frozenset, list, dict, set, deque)
_OPS_IN_C = {"torch", *(f"torch._C._{name}" for name in ("nn", "linalg", "special", "fft"))}
_OPS = ("nn.functional", "functional", "_tensor", "_jit_internal", "nn.utils.rnn", "overrides")
_HOMES = (*(f"torch.{name}." for name in (*_OPS, "utils._contextlib")), "matchbox.")
_NOT_OPS = {"requires_grad_", "retain_grad", "fromlist", "share_memory_", "close", "send", "throw"}


def require_pure(func: Any, args: tuple[Any, ...]) -> None:
    if not _is_pure(func):
        forbid(f"calls {getattr(func, '__name__', type(func).__name__)}, which may have an effect")
    if type(func) in (BuiltinFunctionType, type):
        for x in args:
            if hasattr(type(x), "__next__") and not isinstance(x, Stream):
                forbid("advances an iterator")


def _is_pure(func: Any) -> bool:
    kind = type(func)
    if kind is MethodType:
        func, kind = func.__func__, type(func.__func__)
    if kind is FunctionType:
        return _is_pure_function(func)
    if kind is BuiltinFunctionType:
        owner, name = func.__self__, func.__name__
        if issubclass(type(owner), Tensor):
            return True
        if isinstance(owner, _READ_ONLY):
            return name not in MUTATORS
        return func in _HARMLESS or (func.__module__ in _OPS_IN_C and "set_" not in name)
    if issubclass(kind, nn.Module):
        return not private.has_hooks(func) and _is_pure(func.forward)
    if issubclass(kind, type):
        is_record = issubclass(func, tuple) and hasattr(func, "_make")
        if func in _HARMLESS or is_record or issubclass(func, BaseException):
            return True
        made = is_plain_class(func) and func.__new__ is object.__new__
        return made and (func.__init__ is object.__init__ or _is_pure(func.__init__))
    if kind in (Grouped, functools.partial):  # Each leads to another call.
        return True
    method = getattr(kind, "__call__", None)  # noqa: B004
    return type(method) is FunctionType and is_rewritable(method)


def _is_pure_function(function: FunctionType) -> bool:
    if is_rewritable(function):
        return True
    name, module = function.__code__.co_name, home(function)
    is_layer = name == "forward" and module.startswith("torch.nn.modules.")
    return (
        is_layer
        or function is torch.is_tensor
        or (module.startswith(_HOMES) and name not in _NOT_OPS)
    )
