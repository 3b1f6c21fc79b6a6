"""Iterating over a list of uneven length where no rewritten `for` lets the examples leave.

Ordinary Python would run as many steps as the longest example has, so its counters, sums and
lists would be wrong for the others. Such an iterator therefore raises, unless `drive` reads it
through code that is certain to stop when it stops.
"""

import contextlib
import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, GeneratorType
from typing import Any

from matchbox.errors import RUN_ALONE, is_library, refusal
from matchbox.state.lanes import ACTIVE, Lanes, running

Entries = list[tuple[Lanes, Any]]  # Values, each with the examples that have it.


class Uneven(Iterator[Any]):
    """While it is driven, each step leaves only the examples that get as far running."""

    def __init__(self, entries: Entries, lanes: Lanes) -> None:
        self.entries, self.lanes = entries, lanes
        self.position, self.driven = 0, False

    def __next__(self) -> Any:
        lanes = ACTIVE.get()
        if not self.driven or lanes is None:
            raise refusal(
                "The length of a list differs between examples, but ordinary Python would run all "
                "of them to the end of the longest. Write a for loop or a list comprehension in a "
                "function that has the decorator @matchbox.batch, or give "
                "matchbox.functional.stack a generator expression that assigns no outer variable. "
                f"{RUN_ALONE} To look at each example, use .examples()."
            )
        if self.position == len(self.entries) or not lanes & self.entries[self.position][0]:
            raise StopIteration
        part, value = self.entries[self.position]
        self.position += 1
        ACTIVE.set(lanes & part)  # Fewer than `part` if zipped with a shorter list.
        return value


def drive(items: Iterable[Any]) -> tuple[Entries, Lanes] | None:
    """The items and all their examples, if `items` is made from an uneven list."""
    if hasattr(type(items), "_drain") and (active := ACTIVE.get()):  # An iterator of `flow`.
        with running(active):
            entries = items._drain(active)  # type: ignore[attr-defined]
        return entries, active
    sources = list(_sources(items))
    if not sources:
        return None
    lanes = ACTIVE.get() or sources[0].lanes.everyone()
    try:
        for source in sources:
            source.lanes.require(lanes)
            source.driven = True
        with running(lanes):
            return [(ACTIVE.get() or lanes, item) for item in items], lanes
    finally:
        for source in sources:
            source.driven = False


def _sources(items: Any) -> Iterator[Uneven]:
    """The unread uneven iterators whose end is the end of `items`."""
    if isinstance(items, Uneven):
        if not items.position:
            yield items
    elif type(items) in (zip, map, enumerate):
        _, arguments, *strict = items.__reduce__()  # Strict would have to raise for some examples.
        if not any(strict) and not _keeps_count(arguments, set()):
            for argument in arguments:
                yield from _sources(argument)
    elif isinstance(items, GeneratorType) and items.gi_code.co_name == "<genexpr>":
        names = inspect.getgeneratorlocals(items)
        inner = list(_sources(names.get(".0")))  # What its first `for` reads.
        if inner and items.gi_frame is not None:
            used = [*names.values(), *map(items.gi_frame.f_globals.get, items.gi_code.co_names)]
            if not assigns_outside(items.gi_code) and not _keeps_count(used, set()):
                yield from inner


def _keeps_count(values: Iterable[Any], seen: set[Any]) -> bool:
    """Whether one of these is a function that, itself or through another, has `nonlocal` state."""
    for value in values:
        if type(value) is FunctionType and value not in seen:
            seen.add(value)
            code = value.__code__
            if not is_library(code.co_filename):
                used = [*map(value.__globals__.get, code.co_names), *closed_over(value)]
                if assigns_outside(code) or _keeps_count(used, seen):
                    return True
    return False


def closed_over(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It has no value yet.
            yield cell.cell_contents


@functools.lru_cache(maxsize=256)
def assigns_outside(code: CodeType) -> bool:
    """Whether code assigns a variable that outlives it, by `nonlocal`, `global` or `:=`."""
    return any(
        op.opname == "STORE_GLOBAL"
        or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars)
        for op in dis.get_instructions(code)
    )
