"""Iterating over a list of uneven length where no rewritten `for` lets the examples leave.

Ordinary Python would run as many steps as the longest example has, so its counters, sums and
lists would be wrong for the others. Such an iterator therefore raises, unless `drive` reads it
through code that is certain to stop when it stops.
"""

import dis
import inspect
from collections.abc import Iterable, Iterator
from types import GeneratorType
from typing import Any

from matchbox.errors import refusal
from matchbox.lanes import ACTIVE, Lanes, running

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
                "function that has the decorator @matchbox.batch, or give a generator expression "
                "to matchbox.functional.stack. To look at each example, use .examples()."
            )
        if self.position == len(self.entries) or not lanes & self.entries[self.position][0]:
            raise StopIteration
        part, value = self.entries[self.position]
        self.position += 1
        ACTIVE.set(lanes & part)  # Fewer than `part` if zipped with a shorter list.
        return value


def drive(items: Iterable[Any]) -> tuple[Entries, Lanes] | None:
    """The items and all their examples, if `items` is made from an uneven list."""
    sources = list(_sources(items))
    if not sources:
        return None
    lanes = ACTIVE.get() or Lanes.all(sources[0].lanes.total)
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
        _, arguments, *strict = items.__reduce__()
        if not any(strict):  # That would have to raise for the examples that end early.
            for argument in arguments:
                yield from _sources(argument)
    elif _is_pure_expression(items):
        yield from _sources(inspect.getgeneratorlocals(items).get(".0"))


def _is_pure_expression(items: Any) -> bool:
    """Whether this is a generator expression with no `:=`, which could count its steps."""
    if not isinstance(items, GeneratorType) or items.gi_code.co_name != "<genexpr>":
        return False
    code = items.gi_code
    return not any(
        op.opname == "STORE_GLOBAL"
        or (op.opname == "STORE_DEREF" and op.argval in code.co_freevars)
        for op in dis.get_instructions(code)
    )
