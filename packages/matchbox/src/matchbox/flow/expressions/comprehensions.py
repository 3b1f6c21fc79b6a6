"""Comprehensions and generator expressions. The rewriter turns `[a for x in b if c]` into

list_comprehension(
    b, lambda b: [element(lambda: a) for x in for_clause(lambda: b) if if_clause(lambda: c)], 1
)
"""

from collections.abc import Callable, Iterator
from types import CellType, GeneratorType
from typing import Any

from matchbox.errors import mark_partial
from matchbox.flow.containers.iterators import (
    Chained,
    Mapped,
    Stream,
    list_of_entries,
    needs_stream,
    positions,
    stream,
)
from matchbox.flow.expressions.conditions import Thunk, passing
from matchbox.flow.expressions.unpacking import unpack_for
from matchbox.flow.forks.running import forked
from matchbox.flow.per_group import active, except_for
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import attempt, survivors
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Entries, evened


def for_clause(iterable: Thunk, shape: Any = None) -> Iterator[Any]:
    """The `for` of a comprehension: sets the running examples for each item."""
    lanes = active()
    left, source = attempt(lanes, iterable)
    if left and type(source) is tuple and len(source) == 1:  # The item of a generator or a fork.
        if (entry := attempt(left, unpack_for, source[0], shape) if shape else (left, source[0]))[
            0
        ]:
            ACTIVE.set(entry[0])
            yield entry[1]
    elif left and shape is None and (isinstance(source, list) or not needs_stream(source)):
        for part, item in positions(source, left):
            if part := survivors(part):
                ACTIVE.set(part)
                yield item
                ACTIVE.set(survivors(left) or left)
    elif left:
        left, items = attempt(left, stream, source)
        if shape is not None:
            items = Mapped(items, lambda item: unpack_for(item, shape))
        while left := survivors(left):
            ACTIVE.set(left)
            left, item = items.pull(left)
            if left:
                ACTIVE.set(left)
                yield item
    ACTIVE.set(lanes)


def if_clause(condition: Thunk) -> bool:
    """The `if` of a comprehension. The enclosing `for_clause` undoes the narrowing."""
    left, taken = attempt(active(), lambda: passing(condition()))
    if left and taken:
        ACTIVE.set(taken)
    return bool(left and taken)


def element(element: Thunk) -> tuple[Lanes, Any]:
    """An item of a comprehension, with the examples that have it."""
    return (active(), element()) if CALL.get().catcher is None else attempt(active(), element)


def _run(comprehension: Callable[..., Entries], *args: Any) -> Entries:
    lanes = active()
    try:
        return [entry for entry in comprehension(*args) if entry[0]]
    except Exception as error:
        if active() != lanes:
            mark_partial(error)
        raise
    finally:
        ACTIVE.set(lanes)


def list_comprehension(iterable: Any, run: Callable[[Any], Entries], weight: int) -> list[Any]:
    """`run` takes the first iterable. `weight` is about how many ops it has for an item."""
    if (lists := forked(iterable, lambda item: [_run(run, (item,))], run, weight)) is not None:
        if isinstance(iterable, Stream):
            iterable.close()
        return evened(lists[0], active())
    return list_of_entries(_run(run, iterable), active())


def generator_expression(
    iterable: Any, step: Callable[[Any], Entries], nested: bool, weight: int
) -> Stream:
    """`step` makes the entries for one item. They are generators in turn if `nested`."""
    items = Mapped(
        stream(iterable),
        lambda item: _run(step, item),
        True,
        None if nested else step,
        weight,
    )
    items._has_own_source = not hasattr(type(iterable), "__next__")
    return (Chained(items) if nested else items).shown_as(GeneratorType)


class CapturedVariables:
    """Assigns the variables of a comprehension that closures read, as `self[lambda: name] = x`.

    A step sees its own item. Afterwards, each example sees the last item that it had.
    """

    def __init__(self) -> None:
        self._cells: dict[int, tuple[CellType, Entries]] = {}

    def __setitem__(self, variable: Any, item: Any) -> None:
        cell, lanes = variable.__closure__[0], active()
        _, groups = self._cells.setdefault(id(cell), (cell, []))
        groups[:] = except_for(groups, lanes)
        groups += item._within(lanes) if type(item) is Grouped else [(lanes, item)]
        cell.cell_contents = item

    def after(self, entries: Entries) -> Entries:
        for cell, groups in self._cells.values():
            if len(groups) > 1:  # Not merged, since most closures are dead by now.
                cell.cell_contents = Grouped(groups.copy())
        return entries
