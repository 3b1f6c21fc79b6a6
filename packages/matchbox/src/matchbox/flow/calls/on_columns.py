"""Calls that have no effect and are given plain Python values: one pass over their columns."""

import math
import operator
from itertools import chain
from types import BuiltinMethodType, MethodType, ModuleType
from typing import Any

import torch
from torch import nn

from matchbox import upcalls
from matchbox.errors import refusal
from matchbox.flow.calls import arrays
from matchbox.flow.calls.functions import is_rewritable
from matchbox.flow.containers.iterators import to_list
from matchbox.flow.effects import changes
from matchbox.flow.expressions.subscripts import get_item, look_up
from matchbox.flow.per_group import active, call_by_group
from matchbox.merge import merge_column
from matchbox.outside import journal, places
from matchbox.tracking import ownership
from matchbox.values import columns
from matchbox.values.columns import ATOMS, DECLINED
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList
from matchbox.values.number import Number

# These look no further than the values that they are given.
_ON_ATOMS = {ord, chr, int, float, bool, str, abs, round, divmod, pow, min, max, repr}
_ON_ATOMS |= {function for function in vars(math).values() if callable(function)}
_LOOKED_UP = ATOMS | {Number, Grouped}
_READ_A_LIST = (torch.tensor, torch.as_tensor, torch.stack, torch.cat)
_AGGREGATES = (sum, min, max, sorted, any, all)
_NOT_OPAQUE = {"builtins", "torch", "numpy", "matchbox", "random", "itertools", "struct", "re"}
_LISTS = {list, tuple, LocalList}
_TEXT = ATOMS | {tuple}  # As for `startswith`.


def call_split(value: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call in which `value`, which is `func` or an argument, differs between examples."""
    if type(value) is Grouped and value._is_column and type(own := value._here()) is not Grouped:
        given = [own if x is value else x for x in (func, *args)]  # As after a test of its type.
        return upcalls.call(
            *given, **{name: own if x is value else x for name, x in kwargs.items()}
        )
    if value is func and (result := _call_method(func, args, kwargs)) is not DECLINED:
        return result
    if not kwargs and (result := _on_columns(func, args)) is not DECLINED:
        return result
    is_read = args and value is args[0] and any(func is op for op in _READ_A_LIST)
    is_read = is_read or (
        len(args) == 1 and value is args[0] and any(func is op for op in _AGGREGATES)
    )
    if is_read and set(map(type, columns.column(value, active()) or [None])) <= _LISTS:
        return upcalls.call(func, to_list(value), *args[1:], **kwargs)
    owner = func.__self__ if issubclass(type(func), BuiltinMethodType) else None
    if is_opaque(owner) and (made := ownership.makers(owner)) is not None and made.count > 1:
        raise refusal(
            f"The examples made one {type(owner).__name__} together, and call {func.__name__}() "
            "on it with different values. Make it in a function that gets those values."
        )
    result = arrays.as_batch(func, args, kwargs)
    return call_by_group(value, func, args, kwargs) if result is DECLINED else result


def is_opaque(value: Any) -> bool:
    """Whether this may be an object with a state that only C code knows, as a hash or a file is."""
    kind: Any = type(value)
    is_identity = kind.__hash__ is object.__hash__ and value is not None and kind is not ModuleType
    return is_identity and kind.__module__.lstrip("_").partition(".")[0] not in _NOT_OPAQUE


def _on_columns(func: Any, args: tuple[Any, ...]) -> Any:
    if changes.settled():  # Only some examples may see what is in a container.
        return DECLINED
    if func is len and len(args) == 1:
        rows = columns.column(args[0], lanes := active()) or []
        journal.read_columns(rows, [places.WHOLE] * len(rows), lanes)
        return columns.apply(func, args)
    if func is operator.getitem and len(args) == 2:
        return get_item(*args)
    if func is isinstance and len(args) == 2 and _are_plain_classes(args[1]):
        return columns.apply(lambda value: isinstance(value, args[1]), args[:1], None)
    if func is type and len(args) == 1:  # Our own containers must show as Python's.
        return columns.apply(lambda value: getattr(type(value), "_kind", type(value)), args, None)
    lanes = active()
    if len(args) == 1 and any(func is op for op in _AGGREGATES):
        rows = columns.column(args[0], lanes) or [None]
        is_plain = columns.SEQUENCES.issuperset(map(type, rows))
        if not is_plain or not ATOMS.issuperset(map(type, chain.from_iterable(rows))):
            return DECLINED
        journal.read_columns(rows, [places.WHOLE] * len(rows), lanes)
        return columns.apply(func, args)
    if type(func) in (type, BuiltinMethodType) and func in _ON_ATOMS:
        return columns.apply(func, args, ATOMS)
    methods = columns.column(func, lanes) if type(func) in (Grouped, BuiltinMethodType) else None
    if methods is None or set(map(type, methods)) != {BuiltinMethodType}:
        return DECLINED
    kinds = {(type(method.__self__), method.__name__) for method in methods}
    if all(owner is str and not name.startswith("format") for owner, name in kinds):
        return columns.apply(operator.call, (func, *args), _TEXT | {BuiltinMethodType})
    if kinds == {(dict, "get")} and 0 < len(args) < 3:
        given = [columns.column(x, lanes) if type(x) in _LOOKED_UP else None for x in args]
        if None not in given and ATOMS.issuperset(map(type, given[0] or ())):
            return look_up(dict.get, [[method.__self__ for method in methods], *given])  # type: ignore[list-item]
    return DECLINED


def _are_plain_classes(kinds: Any) -> bool:
    return type(kinds) is type or (type(kinds) is tuple and all(map(_are_plain_classes, kinds)))


def _call_method(methods: Grouped, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Each example calls a method of its own object. Those of one class go in together."""
    lanes = active()
    bound = methods._column(lanes) if type(methods) is Grouped else None
    if bound is None or set(map(type, bound)) != {MethodType}:
        return DECLINED
    owners, functions = [x.__self__ for x in bound], [x.__func__ for x in bound]
    if any(issubclass(kind, (nn.Module, type, tuple)) for kind in set(map(type, owners))):
        return DECLINED
    if not all(hasattr(own, "__code__") and is_rewritable(own) for own in set(functions)):
        return DECLINED
    owner = merge_column(owners, lanes)
    return upcalls.call(merge_column(functions, lanes), owner, *args, **kwargs)
