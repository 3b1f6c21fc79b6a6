"""`sum`, `max` and their like. Each takes in an item before it asks for the next."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable
from typing import Any

from matchbox import upcalls
from matchbox.flow import implicit, lists
from matchbox.flow.expressions import choose, passing
from matchbox.flow.paths import active
from matchbox.flow.per_group import for_each, own
from matchbox.flow.streams import Pulled, Shared, is_followed, stream
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.state.lanes import Lanes
from matchbox.state.raising import attempt, go_on, raise_in
from matchbox.values.base import find
from matchbox.values.lists import Entries, UnevenList
from matchbox.values.number import DTYPES, Number, compute


def _among(entries: Entries, lanes: Lanes) -> Entries:
    return [(part & lanes, value) for part, value in entries if part.bits & lanes.bits]


def _replaced(entries: Entries, lanes: Lanes, value: Any) -> Entries:
    rest = [(part - lanes, old) for part, old in entries if part.bits & ~lanes.bits]
    return [*rest, (lanes, value)]


def _fold(combine: Callable[[Any, Any], Any], items: Iterable[Pulled], start: Any) -> Any:
    lanes = active()
    totals = [(lanes, start)]
    for part, item in items:
        totals = _replaced(totals, *attempt(part, combine, merge(_among(totals, part)), item))
    return merge(_among(totals, go_on(lanes)))


def total(iterable: Any, /, start: Any = 0) -> Any:
    """`sum`."""
    if not is_followed(iterable) or (
        isinstance(iterable, list) and type(iterable) is not UnevenList
    ):
        return sum(iterable, start)
    lanes, numbers = active(), list[Any]()
    items = stream(iterable)._each(lanes)
    for part, item in items:
        if type(item) not in DTYPES or part != lanes:
            items = itertools.chain([(part, item)], items)
            break
        numbers.append(item)  # Python's own `sum` rounds less than `+` does.
    return _fold(implicit.add, items, sum(numbers, start))


def product(iterable: Any, /, *, start: Any = 1) -> Any:
    return _fold(operator.mul, stream(iterable)._each(active()), start)


def reduce(func: Any, iterable: Any, initial: Any = UNSET) -> Any:
    items, lanes = stream(iterable), active()
    if initial is UNSET:
        part, initial = items.pull(lanes)
        if empty := go_on(lanes) - part:
            raise_in(empty, TypeError("reduce() of empty iterable with no initial value"))
            go_on(lanes)
    return _fold(functools.partial(upcalls.call, func), items._each(active()), initial)


def extreme(pick: Any, *args: Any, **options: Any) -> Any:
    """`min` or `max`."""
    if len(args) > 1 and not options and all(type(x) in (int, float, Number) for x in args):
        return pick(args) if find(args) is None else compute(pick, *args)
    op = operator.gt if pick is max else operator.lt
    if len(args) == 2 and not options and MaskedBatch in map(type, args):
        first, second = args
        return choose(op(second, first), lambda: second, lambda: first)
    if len(args) != 1 or not hasattr(type(args[0]), "__next__"):
        return lists.extreme(pick, *args, **options)
    lanes, key, best = active(), options.pop("key", None), Entries()
    for part, item in (stream if is_followed(args[0]) else Shared)(args[0])._each(lanes):
        part, rank = (part, item) if key is None else attempt(part, upcalls.call, key, item)
        if rivals := [(held, pair[0]) for held, pair in _among(best, part)]:
            asked = Lanes.union(held for held, _ in rivals) & part
            ran, winners = attempt(asked, _beats, op, rank, merge(rivals))
            part -= asked - winners if ran else asked
        best = _replaced(best, part, (rank, item))
    found = [(part, pair[1]) for part, pair in best]
    if empty := go_on(lanes) - Lanes.union(part for part, _ in found):
        found.append(attempt(empty, lambda: pick((), **options)))
    return merge(_among(found, go_on(lanes)))


def _beats(op: Any, new: Any, old: Any) -> Lanes:
    if all(type(x) in (Number, *DTYPES) or lists.is_scalar(x) for x in (new, old)):
        return passing(op(new, old))
    return passing(for_each(lambda: bool(op(own(new), own(old)))))


def ranked(reverse: bool, n: Any, iterable: Any, key: Any = None) -> Any:
    """`heapq.nlargest` or `nsmallest`."""
    items = lists.sort(iterable, key=key, reverse=reverse)
    return upcalls.call(operator.getitem, items, slice(extreme(max, n, 0)))
