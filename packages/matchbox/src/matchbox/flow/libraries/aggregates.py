"""`sum`, `max`, `any` and their like. Each uses an item before it asks for the next one."""

import functools
import heapq
import itertools
import math
import operator
from functools import partial
from typing import Any

from matchbox import upcalls
from matchbox.flow.calls.native import call_native
from matchbox.flow.calls.tables import IN_C, IN_PYTHON
from matchbox.flow.containers import list_methods
from matchbox.flow.containers.iterators import SharedIterator, Stream, needs_stream, stream
from matchbox.flow.expressions.conditions import any_or_all, choose, passing
from matchbox.flow.expressions.operators import add
from matchbox.flow.per_group import active, except_for, fold, for_each, own
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.state.lanes import Lanes, among
from matchbox.state.raising import attempt, go_on, raise_in
from matchbox.values.base import find
from matchbox.values.lists import Entries, UnevenList
from matchbox.values.number import DTYPES, Number, compute


@IN_C.instead_of(sum)
def _sum(iterable: Any, /, start: Any = 0) -> Any:
    """`sum`."""
    if isinstance(iterable, Stream) and (terms := iterable._forked(start)) is not None:
        return _sum(terms, start)
    if not needs_stream(iterable) or (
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
    return fold(add, items, sum(numbers, start))


@IN_C.instead_of(math.prod)
def _product(iterable: Any, /, *, start: Any = 1) -> Any:
    return fold(operator.mul, stream(iterable)._each(active()), start)


@IN_C.instead_of(functools.reduce)
def _reduce(func: Any, iterable: Any, initial: Any = UNSET) -> Any:
    items, lanes = stream(iterable), active()
    if initial is UNSET:
        part, initial = items.pull(lanes)
        if empty := go_on(lanes) - part:
            raise_in(empty, TypeError("reduce() of empty iterable with no initial value"))
            go_on(lanes)
    return fold(functools.partial(upcalls.call, func), items._each(active()), initial)


@IN_C.function(min, max)
def _extreme(pick: Any, *args: Any, **options: Any) -> Any:
    """`min` or `max`."""
    if len(args) > 1 and not options and all(type(x) in (int, float, Number) for x in args):
        return pick(args) if find(args) is None else compute(pick, *args)
    op = operator.gt if pick is max else operator.lt
    if len(args) == 2 and not options and MaskedBatch in map(type, args):
        first, second = args
        return choose(op(second, first), lambda: second, lambda: first)
    if len(args) != 1 or not hasattr(type(args[0]), "__next__"):
        return list_methods.extreme(pick, *args, **options)
    lanes, key, best = active(), options.pop("key", None), Entries()
    for part, item in (stream if needs_stream(args[0]) else SharedIterator)(args[0])._each(lanes):
        part, rank = (part, item) if key is None else attempt(part, upcalls.call, key, item)
        if rivals := [(held, pair[0]) for held, pair in among(best, part)]:
            asked = Lanes.union(held for held, _ in rivals) & part
            ran, winners = attempt(asked, _beats, op, rank, merge(rivals))
            part -= asked - winners if ran else asked
        best = [*except_for(best, part), (part, (rank, item))]
    found = [(part, pair[1]) for part, pair in best]
    if empty := go_on(lanes) - Lanes.union(part for part, _ in found):
        found.append(attempt(empty, lambda: pick((), **options)))
    return merge(among(found, go_on(lanes)))


def _beats(op: Any, new: Any, old: Any) -> Lanes:
    if all(type(x) in (Number, *DTYPES) or list_methods.is_scalar(x) for x in (new, old)):
        return passing(op(new, old))
    return passing(for_each(lambda: bool(op(own(new), own(old)))))


@IN_C.function(heapq.nlargest, heapq.nsmallest)
def _first_ranked(func: Any, /, n: Any, iterable: Any, key: Any = None) -> Any:
    items = list_methods.sort(iterable, key=key, reverse=func is heapq.nlargest)
    return upcalls.call(operator.getitem, items, slice(_extreme(max, n, 0)))


IN_PYTHON.function(heapq.nlargest, heapq.nsmallest)(call_native)  # They read as C code does.
IN_C.instead_of(sorted)(list_methods.sort)
IN_C.instead_of(any)(partial(any_or_all, True))
IN_C.instead_of(all)(partial(any_or_all, False))
