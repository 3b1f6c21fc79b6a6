"""Run a piece of Python once for each example, or once for each group with the same value."""

from collections import deque
from collections.abc import Callable
from typing import Any

from matchbox import upcalls
from matchbox.dispatch.fallback import per_group
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.outside import journal
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import in_parts
from matchbox.values.base import PerExample, lanes_for, substitute
from matchbox.values.grouped import Grouped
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
        grouped = Grouped.of(list(zip(lanes.singles(), values, strict=True)))
        if not isinstance(grouped, Grouped):
            grouped = Grouped([(lanes, grouped)])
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


def among(entries: Entries, lanes: Lanes) -> Entries:
    """The entries, cut down to the examples in `lanes`."""
    return [(part & lanes, value) for part, value in entries if part.bits & lanes.bits]


def except_for(entries: Entries, lanes: Lanes) -> Entries:
    """The entries, with the examples in `lanes` taken out."""
    return [
        (part - lanes if part.bits & lanes.bits else part, value)
        for part, value in entries
        if part.bits & ~lanes.bits
    ]
