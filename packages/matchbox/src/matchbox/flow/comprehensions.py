"""Comprehensions, generator expressions, and stars in displays, calls and assignments."""

from collections.abc import Callable, Iterator
from types import GeneratorType
from typing import Any

from matchbox import upcalls
from matchbox.errors import mark_partial
from matchbox.flow.expressions import Thunk, passing
from matchbox.flow.paths import active, positions
from matchbox.flow.per_group import by_group
from matchbox.flow.pipes import Chained, Mapped, Zipped
from matchbox.flow.streams import Stream, collected, is_followed, listed, stream
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import attempt, go_on, raise_in, survivors
from matchbox.values.lists import Entries, LocalList, UnevenList, entries_of
from matchbox.values.number import Number


def clause(iterable: Thunk, shape: Any = None) -> Iterator[Any]:
    """The `for` of a comprehension: sets the running examples for each item."""
    lanes = active()
    left, source = attempt(lanes, iterable)
    if left and shape is None and (isinstance(source, list) or not is_followed(source)):
        for part, item in positions(source, left):
            if part := survivors(part):
                ACTIVE.set(part)
                yield item
                ACTIVE.set(survivors(left) or left)
    elif left:
        left, items = attempt(left, stream, source)
        if shape is not None:
            items = Mapped(items, lambda item: spread(item, shape))
        while left := survivors(left):
            ACTIVE.set(left)
            left, item = items.pull(left)
            if left:
                ACTIVE.set(left)
                yield item
    ACTIVE.set(lanes)


def keep(condition: Thunk) -> bool:
    """The `if` of a comprehension. The enclosing `clause` undoes the narrowing."""
    left, taken = attempt(active(), lambda: passing(condition()))
    if left and taken:
        ACTIVE.set(taken)
    return bool(left and taken)


def tag(element: Thunk) -> tuple[Lanes, Any]:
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


def collect(comprehension: Callable[[], Entries]) -> list[Any]:
    return collected(_run(comprehension), active())


def generate(iterable: Any, step: Callable[[Any], Entries], nested: bool) -> Stream:
    items = Mapped(stream(iterable), lambda item: _run(step, item), sifts=True)
    result = Chained(items) if nested else items
    result._kind = GeneratorType
    return result


def as_tuple(items: list[Any]) -> Any:
    """A list that nothing else refers to, as a tuple."""
    if not isinstance(items, UnevenList):
        return tuple(items)
    return items._as(tuple) if isinstance(items._length(), Number) else tuple(iter(items))


def joined(kind: str, *parts: Any) -> Any:
    """`[*a, b]` or `(*a, b)`."""
    if UnevenList not in map(type, parts):
        items = [item for part in parts for item in part]
        return tuple(items) if kind == "tuple" else LocalList(items)
    lanes = active()
    result = collected([entry for part in parts for entry in entries_of(part, lanes)], lanes)
    return as_tuple(result) if kind == "tuple" else result


def apply(func: Any, args: Any, /, **kwargs: Any) -> Any:
    """`func(*args)`, once for each number of arguments."""
    if type(args) is tuple:
        return upcalls.call(func, *args, **kwargs)
    count = args._length()
    return by_group(lambda _: upcalls.call(func, *iter(args), **kwargs), (count,), count)


def spread(value: Any, shape: Any) -> Any:
    """What an assignment unpacks. `shape` has the target's nesting, and "*" for a starred name."""
    if shape is None or (not any(shape) and (type(value) is tuple or not is_followed(value))):
        return value
    starred = "*" in shape
    if isinstance(value, Iterator) and not starred:  # Python reads one item more, and no further.
        value = Mapped(Zipped(range(len(shape) + 1), value), lambda pair: pair[1])
    items = listed(value)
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
        listed(items[at : at + 1 - len(shape) or None])
        if at == star
        else spread(items[at if at < star else at - len(shape)], inner)
        for at, inner in enumerate(shape)
    ]
