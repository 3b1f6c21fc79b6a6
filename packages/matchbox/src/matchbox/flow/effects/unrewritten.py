"""Run Python that is not rewritten, such as a hook or a function without source.

Before it runs, the slots that it may read are given the running examples' own values. Afterwards,
what it has assigned is settled, so that it holds for those examples alone. See `changes`.
"""

from collections.abc import Callable, Iterable
from typing import Any

from matchbox.flow.effects import changes, slots
from matchbox.flow.effects.changes import PendingChanges
from matchbox.flow.effects.reachable import Reachable
from matchbox.flow.per_group import active, by_group
from matchbox.merge import UNSET
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.speculation import forbid
from matchbox.tracking import ownership
from matchbox.values.base import find, unpack
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number


def needs_watching() -> bool:
    """False if all examples are running, and no earlier change has told them apart."""
    lanes = ACTIVE.get()
    if lanes is None or lanes.count != lanes.total:
        return lanes is not None
    return changes.settled() is not None or CALL.get().speculation is not None


def call(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`run`, with the arguments of an ordinary call."""
    forbid("runs code that cannot be rewritten")
    return run(func, args, kwargs)


def run(
    func: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    roots: Iterable[Any] = (),
    stores: Iterable[str] = (),
    pending: PendingChanges | None = None,
    once: bool = False,
) -> Any:
    """Call `func`, and settle what it changes, or leave that in `pending`.

    `roots` are further things that it may use, and `stores` further attributes that it may assign.
    Unless `once`, it runs for each group of examples for which it would read different values.
    """
    lanes = ACTIVE.get()
    if lanes is None or ownership.current() is None:
        return func(*args, **kwargs)
    inert = args[0] if args and not any(x is args[0] for x in roots) else None
    reach = Reachable((func, *args, *kwargs.values(), *roots), inert)
    if not reach.codes:
        return func(*args, **kwargs)
    forbid("runs code that cannot be rewritten")

    def again(given: tuple[Any, ...], named: dict[str, Any]) -> Any:
        return run(func, given, named, roots=roots, stores=stores)

    reach.stores.update(stores)
    typed = not once and reach.has("tests_types")
    for value in (*args, *kwargs.values()) if typed else ():
        found = find(value) if isinstance(value, tuple) else value
        if isinstance(found, (Number, Grouped)):
            return _split_argument(again, args, kwargs, value, found)
    lent = []
    for holder, key in reach.slots(stored=False):
        value = slots.get(holder, key)
        if changes.is_of_batch(value, lanes):
            mine = _running_value(value, lanes, typed)
            if not once and type(mine) is Grouped:
                return by_group(mine, lambda _: again(args, kwargs))
            if mine is not value and type(mine) not in (Grouped, Number):
                lent.append((holder, key, value, mine))
    return _call_watched(lambda: func(*args, **kwargs), reach, lent, pending, once)


def _split_argument(again: Any, args: Any, kwargs: Any, value: Any, part: Any) -> Any:
    """Call for each group of `part`, which is an argument or lies in one. No other is copied."""

    def with_own(mine: Any) -> Any:
        named = {name: mine if x is value else x for name, x in kwargs.items()}
        return again(tuple(mine if x is value else x for x in args), named)

    return by_group(part, with_own, (value,))


def _running_value(value: Any, lanes: Lanes, typed: bool) -> Any:
    """A slot's value for the running examples. If `typed`, numbers are split into groups."""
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


def _call_watched(
    func: Callable[[], Any],
    reach: Reachable,
    lent: list[Any],
    given: PendingChanges | None,
    once: bool,
) -> Any:
    """Call `func` with the `lent` values in their slots, and then look at what has changed."""
    lanes = active()
    pending = given or PendingChanges(lanes)
    if known := changes.settled():
        # Code that only adds to a log does not read it.
        reads = reach.has("looks_up") or not reach.has("edits")
        for container in reach.containers if reads else ():
            changes.check_read(container, readers={changes.author(code) for code in reach.codes})
    if (known or lanes.count != lanes.total) and reach.has("edits"):
        for container in reach.containers:
            pending.note(container, reach.authors(), once)
    assignable = [*reach.slots(stored=True), *reach.every_slot()]
    before = {(id(x), key): (x, slots.get(x, key), UNSET, False) for x, key in assignable}
    for holder, key, value, mine in lent:
        before[id(holder), key] = holder, value, mine, True
        slots.put(holder, key, mine)
    try:
        with entered(pending=None):
            return func()
    finally:
        for holder, key in reach.every_slot():
            before.setdefault((id(holder), key), (holder, UNSET, UNSET, False))
        for (_, key), (holder, old, mine, was_lent) in before.items():
            now = slots.get(holder, key)
            if was_lent and now is mine:
                slots.put(holder, key, old)
            elif now is not old and (
                lanes == pending.lanes or (once and slots.makers(holder) is None)
            ):
                pending.remember(holder, key, old)
            elif now is not old:
                changes.settle(holder, key, old, lanes)
        if given is None:
            pending.close()
