"""Run Python that is not rewritten, such as a hook or a function without source.

It finds the running examples' own values in the attributes and variables that it reads, and what
it assigns is theirs alone.
"""

from collections.abc import Callable, Iterable
from typing import Any

from matchbox.flow import ledger
from matchbox.flow.ledger import Books
from matchbox.flow.paths import active
from matchbox.flow.per_group import by_group
from matchbox.flow.reach import Reach
from matchbox.merge import UNSET
from matchbox.state.call import entered
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking import ownership
from matchbox.values.base import find, unpack
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number


def is_needed() -> bool:
    """False if all examples are running, and no earlier change has told them apart."""
    lanes = ACTIVE.get()
    return lanes is not None and (lanes.count != lanes.total or ledger.ledger() is not None)


def watched(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`func(*args, **kwargs)`."""
    return run(func, args, kwargs)


def run(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    roots: Iterable[Any] = (),
    stores: Iterable[str] = (),
    books: Books | None = None,
    once: bool = False,
) -> Any:
    """Call `func`, which may lead to `roots` too. What it changes is settled with `books`, or now.

    Unless `once`, it runs for each group of examples that would have it read different values.
    """
    lanes = ACTIVE.get()
    if lanes is None or ownership.current() is None:
        return func(*args, **kwargs)
    inert = args[0] if args and not any(x is args[0] for x in roots) else None
    reach = Reach((func, *args, *kwargs.values(), *roots), inert)
    if not reach.codes:
        return func(*args, **kwargs)

    def again(given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return run(func, given, named, roots=roots, stores=stores)

    reach.stores.update(stores)
    typed = not once and reach.has("tests_types")
    for value in (*args, *kwargs.values()) if typed else ():
        if isinstance(
            found := find(value) if isinstance(value, tuple) else value, (Number, Grouped)
        ):
            return _split(again, args, kwargs, value, found)
    lent = []
    for holder, key in reach.slots(stored=False):
        value = ledger.get(holder, key)
        if ledger.is_current(value, lanes):
            mine = _as_here(value, lanes, typed)
            if not once and type(mine) is Grouped:
                return by_group(lambda _: again(args, kwargs), (mine,), mine)
            if mine is not value and type(mine) not in (Grouped, Number):
                lent.append((holder, key, value, mine))
    return _call(lambda: func(*args, **kwargs), reach, lent, books, once)


def _split(again: Any, args: Any, kwargs: Any, value: Any, part: Any) -> Any:
    """Call for each group of `part`, which is an argument or lies in one. No other is copied."""

    def with_own(mine: Any) -> Any:
        named = {name: mine if x is value else x for name, x in kwargs.items()}
        return again(tuple(mine if x is value else x for x in args), named)

    return by_group(with_own, (value,), part)


def _as_here(value: Any, lanes: Lanes, typed: bool) -> Any:
    """What the running examples have in a slot, which may be nothing for some."""
    if not (having := lanes & value._lanes):
        return UNSET
    if having != lanes:
        return Grouped([(having, True), (lanes - having, False)])
    if type(value) is Grouped:
        groups = value._within(lanes)
        value = groups[0][1] if len(groups) == 1 else Grouped(groups)
    if type(value) is not Number:
        return value
    numbers = zip(lanes.singles(), unpack(value, lanes), strict=True) if typed else None
    return Grouped.of(list(numbers)) if numbers else value._narrow(lanes)


def _call(
    call: Callable[[], Any], reach: Reach, lent: list[Any], given: Books | None, once: bool
) -> Any:
    lanes = active()
    books = given or Books(lanes)
    if known := ledger.ledger():
        # Code that only adds to a log does not read it.
        reads = reach.has("looks_up") or not reach.has("edits")
        for container in reach.containers if reads else ():
            ledger.read(container, readers={ledger.author(code) for code in reach.codes})
    if (known or lanes.count != lanes.total) and reach.has("edits"):
        for container in reach.containers:
            books.note(container, reach.authors(), once)
    slots = [*reach.slots(stored=True), *reach.every_slot()]
    before = {(id(x), key): (x, ledger.get(x, key), UNSET, False) for x, key in slots}
    for holder, key, value, mine in lent:
        before[id(holder), key] = holder, value, mine, True
        ledger.put(holder, key, mine)
    try:
        with entered(books=None):
            return call()
    finally:
        for holder, key in reach.every_slot():
            before.setdefault((id(holder), key), (holder, UNSET, UNSET, False))
        for (_, key), (holder, old, mine, was_lent) in before.items():
            now = ledger.get(holder, key)
            if was_lent and now is mine:
                ledger.put(holder, key, old)
            elif now is not old and (
                lanes == books.lanes or (once and ledger.makers(holder) is None)
            ):
                books.remember(holder, key, old)
            elif now is not old:
                ledger.settle(holder, key, old, lanes)
        if given is None:
            books.close()
