"""Run a piece of Python once for each example, or once for each group with the same value."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from matchbox import upcalls
from matchbox.diagnostics import report
from matchbox.dispatch.fallback import per_group
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.outside import journal
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, among
from matchbox.state.raising import attempt, go_on, in_parts
from matchbox.state.speculation import forbid
from matchbox.values.base import PerExample, lanes_for, substitute
from matchbox.values.grouped import Grouped, partition
from matchbox.values.lists import Entries, UnevenList
from matchbox.values.number import Number


def active() -> Lanes:
    """The running examples. Raises outside a decorated call."""
    lanes = ACTIVE.get()
    if lanes is None:
        raise refusal("This code was made under @matchbox.batch, and must run under it.")
    return lanes


def for_each(func: Callable[[], Any], lanes: Lanes | None = None) -> Any:
    """Call `func` with each example running alone, so that Python finds one value everywhere."""
    lanes = lanes or active()
    report.record_split(lanes.count)
    return merge(in_parts([(lane, func) for lane in lanes.singles()], lanes))


def running_lane() -> int:
    """Which example is running alone."""
    return active().bits.bit_length() - 1


def own(value: Any) -> Any:
    """The one running example's version of nested containers, to read. Tensors stay batches."""
    if isinstance(value, deque) and not isinstance(value, PerExample):
        return deque(map(own, value), value.maxlen)
    return substitute(value, _own)


def _own(value: Any) -> Any:
    if isinstance(value, MaskedBatch):
        return value
    if isinstance(value, Number):
        return value._here()
    if isinstance(value, UnevenList):
        return value._build([own(item) for item in value])
    return own(value._within(active())[0][1])


def by_group(value: Any, func: Any, args: tuple[Any, ...] | None = None) -> Any:
    """`func(own)` once for each distinct value that the examples have in `value`, merged.

    With `args`, it is `func(*args)`, with that value in place of `value` wherever it lies in them.
    """
    lanes = lanes_for(value)
    grouped = value
    if not isinstance(value, Grouped):
        numbers = value.item() if isinstance(value, MaskedBatch) else value
        values = numbers.examples() if isinstance(numbers, PerExample) else [numbers] * lanes.count
        grouped = Grouped(partition(values, lanes))
    if (speculation := CALL.get().speculation) is not None and speculation.uniform:
        forbid("does something different for each item")
    journal.split(lanes, value)
    given = substitute(args or (value,), lambda leaf: grouped if leaf is value else leaf)
    return per_group(lambda own: func(*own), given, grouped, lanes)


def call_by_group(value: Any, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Make a call once for each group of `value`, which is `func` or one of the arguments."""

    def run(mine: Any) -> Any:
        # Only at the top level, so a list that holds `value` is passed itself and not a copy.
        given = [mine if x is value else x for x in (func, *args)]
        return upcalls.call(*given, **{k: mine if x is value else x for k, x in kwargs.items()})

    return by_group(value, run)


def except_for(entries: Entries, lanes: Lanes) -> Entries:
    """The entries, with the examples in `lanes` taken out."""
    return [
        (part - lanes if part.bits & lanes.bits else part, value)
        for part, value in entries
        if part.bits & ~lanes.bits
    ]


def fold(combine: Callable[[Any, Any], Any], items: Iterable[tuple[Lanes, Any]], start: Any) -> Any:
    """`functools.reduce`, where each item is that of some examples."""
    lanes = active()
    totals = [(lanes, start)]
    for part, item in items:
        part, total = attempt(part, combine, merge(among(totals, part)), item)
        totals = [*except_for(totals, part), (part, total)]
    return merge(among(totals, go_on(lanes)))
