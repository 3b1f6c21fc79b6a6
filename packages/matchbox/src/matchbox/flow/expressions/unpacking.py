"""Stars in displays and calls, and assignments to several targets."""

from collections.abc import Iterator
from typing import Any

from matchbox import upcalls
from matchbox.flow.containers.iterators import (
    Mapped,
    Zipped,
    as_tuple,
    list_of_entries,
    needs_stream,
    to_list,
)
from matchbox.flow.per_group import active, by_group
from matchbox.merge import merge_column
from matchbox.state.lanes import ACTIVE
from matchbox.state.raising import go_on, raise_in
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList, entries_of
from matchbox.values.number import TUPLES


def items_of(iterable: Any) -> Any:
    """What a star reads."""
    return iterable if type(iterable) in TUPLES else to_list(iterable)


def starred(iterable: Any) -> Any:
    """`(*iterable,)`."""
    return iterable if type(iterable) is tuple else join_starred("tuple", items_of(iterable))


def join_starred(kind: str, *parts: Any) -> Any:
    """`[*a, b]` or `(*a, b)`."""
    if UnevenList not in map(type, parts):
        items = [item for part in parts for item in part]
        return tuple(items) if kind == "tuple" else LocalList(items)
    lanes = active()
    result = list_of_entries([entry for part in parts for entry in entries_of(part, lanes)], lanes)
    return as_tuple(result) if kind == "tuple" else result


def call_starred(func: Any, args: Any, /, **kwargs: Any) -> Any:
    """`func(*args)`, once for each number of arguments."""
    if type(args) is tuple:
        return upcalls.call(func, *args, **kwargs)
    count = args._length()
    return by_group(count, lambda _: upcalls.call(func, *iter(args), **kwargs))


def unpack_for(value: Any, shape: Any) -> Any:
    """What an assignment unpacks. `shape` has the target's nesting.

    In it, a name is None, "*" if it is starred, and 0 if nothing reads it.
    """
    if type(value) in TUPLES and shape and not any(shape):
        return value
    if type(value) is Grouped and shape and "*" not in shape and (lanes := ACTIVE.get()):
        rows = value._column(lanes)
        if rows and set(map(type, rows)) == {tuple} and set(map(len, rows)) == {len(shape)}:
            fields = zip(shape, zip(*rows, strict=True), strict=True)
            return [
                None if x == 0 else unpack_for(merge_column(list(own), lanes), x)
                for x, own in fields
            ]
    if (
        shape is None
        or shape == 0
        or (not any(shape) and (type(value) is tuple or not needs_stream(value)))
    ):
        return value
    starred = "*" in shape
    if isinstance(value, Iterator) and not starred:  # Python reads one item more, and no further.
        value = Mapped(Zipped(range(len(shape) + 1), value), lambda pair: pair[1])
    items = to_list(value)
    if isinstance(items, UnevenList):
        lanes, least = active(), len(shape) - starred
        lengths = items._lengths(lanes)
        for wrong, what in ((lengths < least, "not enough"), (lengths > least, "too many")):
            if wrong.any() and not (starred and what == "too many"):
                raise_in(lanes.where(wrong), ValueError(f"{what} values to unpack"))
        go_on(lanes)
    elif len(items) < len(shape) - starred or (len(items) > len(shape) and not starred):
        raise ValueError(f"{'too many' if items[len(shape) :] else 'not enough'} values to unpack")
    star = shape.index("*") if starred else len(shape)
    return [
        to_list(items[at : at + 1 - len(shape) or None])
        if at == star
        else unpack_for(items[at if at < star else at - len(shape)], inner)
        for at, inner in enumerate(shape)
    ]
