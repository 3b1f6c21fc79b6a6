"""Expressions with control flow in them: `and`, `or`, conditionals and comprehensions."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from matchbox import aliases
from matchbox.errors import refusal
from matchbox.flow.statements import active, positions, takers
from matchbox.lanes import ACTIVE, Lanes, running
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.number import Number, compute, number
from matchbox.raising import in_parts
from matchbox.rules.fallback import per_group
from matchbox.sequence import sequence
from matchbox.values import PerExample, find, lanes_for, unpack
from matchbox.varied import Varied

Thunk = Callable[[], Any]


def choose(condition: Any, then: Thunk, otherwise: Thunk) -> Any:
    """`then() if condition else otherwise()`."""
    if not isinstance(condition, PerExample):
        return then() if condition else otherwise()
    lanes = lanes_for(condition)
    taken = takers(condition, lanes)
    if taken.count in (0, lanes.count):
        return then() if taken else otherwise()
    return merge(in_parts([(taken, then), (lanes - taken, otherwise)], lanes))


def both(left: Any, right: Thunk) -> Any:
    return choose(left, right, lambda: left)


def either(left: Any, right: Thunk) -> Any:
    return choose(left, lambda: left, right)


def negate(value: Any) -> Any:
    if not isinstance(value, PerExample):
        return not value
    lanes = lanes_for(value)
    return number(np.isin(lanes.ids, takers(value, lanes).ids, invert=True).tolist(), lanes)


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
    "Is": operator.is_,
    "IsNot": operator.is_not,
    "In": lambda item, container: item in container,
    "NotIn": lambda item, container: item not in container,
}


def compare(left: Any, name: str, right: Any, rest: Callable[[Any], Any] | None = None) -> Any:
    """One link of a comparison. `rest` takes `right`, and does the later links of a chain."""
    result = _compare(left, name, right)
    return result if rest is None else both(result, lambda: rest(right))


def _compare(left: Any, name: str, right: Any) -> Any:
    op = _COMPARISONS[name]
    for side in (left, right):
        if side is UNSET:
            UNSET.fail()
        if isinstance(side, Varied):
            pair = (left, right)
            return per_group(lambda p: _compare(p[0], name, p[1]), pair, side, lanes_for(side))
    if name in ("Is", "IsNot"):
        numbers = isinstance(left, Number) or isinstance(right, Number)
        if numbers and not isinstance(left, MaskedBatch) and not isinstance(right, MaskedBatch):
            return compute(op, left, right)
        for one, other in ((left, right), (right, left)):
            if isinstance(one, MaskedBatch) and isinstance(other, Tensor):
                twins = aliases.live_twins(one, lanes_for(one).bits)
                if one is not other and any(twin is aliases.root_of(other) for twin in twins):
                    raise refusal(
                        "These tensors may be the same object for only some examples. "
                        "Set a flag in the branch that assigns one, and test that."
                    )
    elif name in ("In", "NotIn") or (
        isinstance(left, (tuple, list)) and find((left, right)) is not None
    ):
        # Python would ask the elements for one truth value.
        found = find((left, right))
        if found is not None:
            lanes = lanes_for(found)
            return number(list(map(op, unpack(left, lanes), unpack(right, lanes))), lanes)
    return op(left, right)


def each(iterable: Any) -> Iterator[Any]:
    """The `for` of a comprehension: sets the running examples for each item."""
    lanes = active()
    for part, item in positions(iterable, lanes):
        ACTIVE.set(part)
        yield item
        ACTIVE.set(lanes)


def keep(condition: Any) -> bool:
    """The `if` of a comprehension. The enclosing `each` undoes the narrowing."""
    taken = takers(condition, active())
    if taken:
        ACTIVE.set(taken)
    return bool(taken)


def tag(item: Any) -> tuple[Lanes, Any]:
    return active(), item


def collect(comprehension: Callable[[], list[tuple[Lanes, Any]]]) -> list[Any]:
    lanes = active()
    with running(lanes):
        entries = comprehension()
    return sequence(entries, lanes)
