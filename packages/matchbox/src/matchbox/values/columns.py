"""Python's values as *columns*: one plain list, with an item for each example.

An attribute, an item or an operator then costs one pass of C code. Whatever is unusual here is
declined, and runs once for each group, which also gives each example its own exception.
"""

import operator
from collections.abc import Callable
from types import FunctionType, MethodDescriptorType
from typing import Any

from torch import Tensor

from matchbox import upcalls
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.values.base import PerExample, unpack
from matchbox.values.grouped import OPERATORS, Grouped
from matchbox.values.lists import LocalList
from matchbox.values.number import DTYPES, Number, is_host

DECLINED: Any = object()  # Returned in place of a result, to leave the work to more general code.
ATOMS = frozenset({*DTYPES, str, bytes, type(None)})
# Python's own operators on these run none of the user's code.
SEQUENCES = frozenset({str, tuple, list, LocalList, range})
BUILTIN = ATOMS | SEQUENCES | {slice, dict, set, frozenset}
_LISTS = {list, LocalList}
_NAMES = [*OPERATORS, "eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"]
_OPS = frozenset(getattr(operator, f"__{name}__") for name in _NAMES) - {operator.mod}


def column(value: Any, lanes: Lanes) -> list[Any] | None:
    """Each lane's value, for reading. A tuple, list or slice is built anew if its items differ."""
    kind = type(value)
    if kind is Number:
        return value._numbers if value._held is lanes else unpack(value, lanes)
    if kind is Grouped:
        return value._column(lanes)  # type: ignore[no-any-return]
    if kind in ATOMS:
        return [value] * lanes.count
    if issubclass(kind, (PerExample, Tensor)):
        return None
    is_list = kind is list or kind is LocalList
    items = (value.start, value.stop, value.step) if kind is slice else value
    if not (is_list or kind in (tuple, slice)) or {Number, Grouped}.isdisjoint(map(type, items)):
        return [value] * lanes.count
    own = [column(x, lanes) if type(x) in (Number, Grouped) else [x] * lanes.count for x in items]
    if None in own:
        return None
    rows = zip(*own, strict=True)
    return (
        [slice(*row) for row in rows]
        if kind is slice
        else list(map(list, rows) if is_list else rows)
    )


def results(func: Callable[..., Any], args: Any, lanes: Lanes, kinds: Any = BUILTIN) -> Any:
    """`func` of each lane's arguments as a list, or `DECLINED`. It must have no effect.

    The arguments' types must be among `kinds`, or with None be any that a column can hold.
    """
    columns, seen = [], []
    for arg in args:
        own = column(arg, lanes)
        if own is None:
            return DECLINED
        found = set(map(type, own))
        if not (is_host(found) if kinds is None else found <= kinds):
            return DECLINED
        columns.append(own)
        seen.append(found)
    if func is operator.add and all(own <= _LISTS for own in seen):
        func = list.__add__  # Without the detour through `LocalList`.
    try:
        return list(map(func, *columns))
    except Exception:
        return DECLINED


def own_lists(values: list[Any]) -> list[Any]:
    """Take over the lists among these, which are new. Each is one lane's, so none has `_held`."""
    taken = []
    for x in values:
        if type(x) is list:
            own = list.__new__(LocalList)
            list.extend(own, x)
            x = own
        elif type(x) is LocalList:
            x._held = None
        taken.append(x)
    return taken


def apply(func: Callable[..., Any], args: Any, kinds: Any = BUILTIN) -> Any:
    """`results` for the running examples, as one value. A list among them must be a new one."""
    lanes = ACTIVE.get()
    if lanes is None or (found := results(func, args, lanes, kinds)) is DECLINED:
        return DECLINED
    made = set(map(type, found))
    if not made.isdisjoint((dict, set)):
        return DECLINED  # The general way makes containers that know their examples.
    if not made.isdisjoint((list, LocalList)):
        found = own_lists(found)
    sizes = func is len or all(
        x._from_sizes if type(x) is Number else type(x) in ATOMS for x in args
    )
    return upcalls.merge_column(found, lanes, sizes)


def operate(func: Any, args: Any) -> Any:
    """An operator, or the look-up of a method that Python is about to call."""
    if func in _OPS:
        return apply(func, args)
    lanes = ACTIVE.get()
    owners = column(args[0], lanes) if func is getattr and lanes else None
    if lanes and owners:
        members = [getattr(kind, args[1], None) for kind in set(map(type, owners))]
        if all(type(member) in (FunctionType, MethodDescriptorType) for member in members):
            methods = results(operator.attrgetter(args[1]), args[:1], lanes, None)
            return methods if methods is DECLINED else upcalls.merge_column(methods, lanes)
    return DECLINED
