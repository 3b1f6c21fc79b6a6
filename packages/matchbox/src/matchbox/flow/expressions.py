"""Expressions with control flow in them: `and`, `or`, conditionals and comparisons."""

import functools
import operator
from collections import deque
from collections.abc import Callable, ValuesView
from typing import Any

from torch import Tensor

from matchbox import upcalls
from matchbox.dispatch import arithmetic
from matchbox.flow import ledger, modes
from matchbox.flow.containers import Forked, View
from matchbox.flow.implicit import operate
from matchbox.flow.keys import as_key, with_keys
from matchbox.flow.objects import is_present
from matchbox.flow.paths import active, takers
from matchbox.flow.per_group import by_group, for_each, own, users_method
from matchbox.flow.pipes import Mapped
from matchbox.flow.streams import Stream, stream
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.mutation.copies import identical, may_be_identical
from matchbox.outside import journal
from matchbox.state.lanes import Lanes
from matchbox.state.raising import attempt, go_on
from matchbox.tracking import identity
from matchbox.values.base import PerExample, differs, find, lanes_for, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.lists import UnevenList
from matchbox.values.number import Number, compute, number

Thunk = Callable[[], Any]


def truth(value: Any) -> Any:
    """What decides a condition: the value itself, unless the user's class has a method for it."""
    if type(value) is bool or isinstance(value, Tensor):
        return value
    if type(value) is Grouped:
        if all(mine is None or isinstance(mine, (int, str, Tensor)) for _, mine in value._groups):
            return value
        return by_group(lambda own: negate(negate(own)), (value,), value)
    if isinstance(value, Forked):
        return value._length()
    name = "__bool__" if hasattr(type(value), "__bool__") else "__len__"
    method = users_method(value, name)
    return upcalls.call(method, value) if method else ledger.read(value)


def verdict(condition: Any) -> bool | Lanes:
    """A bool if the running examples agree on a condition, or else those for which it holds."""
    if type(condition) is bool or type(condition) is Lanes:  # The latter from `short_circuit`.
        return condition
    if not isinstance(condition := truth(condition), PerExample):
        if type(condition) in journal.CONTAINERS:
            journal.read(condition)
        return bool(condition)
    lanes = lanes_for(condition)
    if type(taken := _among(takers(condition, lanes), lanes)) is Lanes:
        journal.split(lanes, condition)
    return taken


def _among(taken: Lanes, lanes: Lanes) -> bool | Lanes:
    return taken if 0 < taken.count < lanes.count else taken.count > 0


def passing(condition: Any) -> Lanes:
    """The running examples for which a condition holds."""
    taken = verdict(condition)
    return taken if isinstance(taken, Lanes) else active() if taken else active().some(0)


def choose(condition: Any, then: Thunk, otherwise: Thunk) -> Any:
    """`then() if condition else otherwise()`."""
    taken = verdict(condition)
    if isinstance(taken, bool):
        return then() if taken else otherwise()
    lanes, before = lanes_for(condition), modes.current()
    by_sizes, results = lanes.cohort.split_by_sizes, []
    for part, arm in (taken, then), (lanes - taken, otherwise):  # `in_parts` costs a frame.
        results.append(attempt(part, arm))
        modes.require(before)
        lanes.cohort.split_by_sizes = by_sizes
    go_on(lanes)
    return merge([result for result in results if result[0]])


def both(left: Any, right: Thunk) -> Any:
    return choose(left, right, lambda: left)


def either(left: Any, right: Thunk) -> Any:
    return choose(left, lambda: left, right)


def short_circuit(stop_at: bool, left: Any, right: Thunk) -> Any:
    """`or` (which stops at True) or `and`, for `verdict` alone to read. Nothing is merged."""
    taken = verdict(left)
    if isinstance(taken, bool):
        return stop_at if taken is stop_at else right()
    lanes, before = active(), modes.current()
    ran, also = attempt(lanes - taken if stop_at else taken, lambda: passing(right()))
    modes.require(before)
    also = also if ran.bits else ran
    return _among(Lanes.union([taken, also]) if stop_at else also, go_on(lanes))


def negate(value: Any) -> Any:
    taken = verdict(value)
    if isinstance(taken, bool):
        return not taken
    lanes = lanes_for(value)
    flags = [not taken.bits >> lane & 1 for lane in lanes.ids.tolist()]
    return number(flags, lanes, lanes.cohort.split_by_sizes)


_COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "Eq": operator.eq,
    "NotEq": operator.ne,
    "Lt": operator.lt,
    "LtE": operator.le,
    "Gt": operator.gt,
    "GtE": operator.ge,
}
_PLAIN_OPERANDS = frozenset({MaskedBatch, Tensor, Number, int, float, bool, str})


def compare(left: Any, name: str, right: Any, rest: Callable[[Any], Any] | None = None) -> Any:
    """One link of a comparison. `rest` takes `right`, and does the later links of a chain."""
    op = _COMPARISONS.get(name)
    if op and type(left) in _PLAIN_OPERANDS and type(right) in _PLAIN_OPERANDS:
        result = arithmetic.operate(op, left, right)
    else:
        result = _compare(left, name, right)
    return result if rest is None else both(result, lambda: rest(right))


def _compare(left: Any, name: str, right: Any) -> Any:
    for side in (left, right):
        if side is UNSET:
            UNSET.fail()
        if isinstance(side, Grouped):
            if side is left:
                return by_group(lambda own: _compare(own, name, right), (side,), side)
            return by_group(lambda own: _compare(left, name, own), (side,), side)
    if name in ("In", "NotIn"):
        found = contains(right, left)
        return found if name == "In" else negate(found)
    if name in ("Is", "IsNot"):
        return _identical(operator.is_ if name == "Is" else operator.is_not, left, right)
    op = _COMPARISONS[name]
    if (
        result := with_keys(lambda own: _compare(left, name, own), left, [right])
    ) is not NotImplemented:
        return result
    if isinstance(left, (tuple, list, dict, set, deque, View)):
        if _differs(left) or _differs(right):  # Python would ask the items for one truth value.
            return for_each(lambda: op(own(left), own(right)))
    elif _has_generated(left, op) and differs((left, right)):
        return for_each(lambda: op(left, right))
    elif method := users_method(left, f"__{op.__name__}__"):
        # Otherwise the right side may have the first say.
        result = upcalls.call(method, left, right) if type(left) is type(right) else NotImplemented
        if result is not NotImplemented:
            return result
    return operate(op, left, right)


def _identical(op: Callable[[Any, Any], bool], left: Any, right: Any) -> Any:
    """`is` or `is not`."""
    if type(left) is MaskedBatch and right is None and left._lanes.total == active().total:
        left._lanes.require(active())  # An attribute that only some examples have.
    numbers = isinstance(left, Number) or isinstance(right, Number)
    if numbers and not isinstance(left, MaskedBatch) and not isinstance(right, MaskedBatch):
        return compute(op, left, right)
    if left is not right and may_be_identical(left, right):
        lanes = lanes_for((left, right))
        return number([op(same, True) for same in identical(left, right, lanes)], lanes)
    if isinstance(left, (Tensor, tuple)) and isinstance(right, (Tensor, tuple)):
        if (bits := identity.same(left, right)) <= 0:
            return op(bits, -1)
        lanes = active()
        return number([op(bits >> lane & 1, 1) for lane in lanes.ids.tolist()], lanes)
    return op(left, right)


def _has_generated(value: Any, op: Any) -> bool:
    """Whether a dataclass compares its fields for this operator, as ordinary Python."""
    is_data = hasattr(type(value), "__dataclass_fields__")
    return is_data and not users_method(value, f"__{op.__name__}__")


def _differs(value: Any) -> bool:
    if isinstance(value, View):
        value = value._mapping
    return (
        find(list(value) if isinstance(value, deque) and find(value) is None else value) is not None
    )


def contains(container: Any, item: Any) -> Any:
    if method := users_method(container, "__contains__"):
        return negate(negate(upcalls.call(method, container, item)))
    item = as_key(ledger.read(container, item), item)
    if isinstance(container, Forked):
        return container.__contains__(item)  # type: ignore[operator]
    if isinstance(container, (dict, set, frozenset)):
        for leaf in leaves(item):
            if isinstance(leaf, (Number, Grouped)):
                return by_group(lambda own: contains(container, own), (item,), leaf)
        if isinstance(item, UnevenList):
            return for_each(lambda: own(item) in container)
        if not isinstance(container, dict):
            return item in container
        journal.read(container, item)
        return item in container and is_present(dict.get(container, item))
    if isinstance(container, Stream) or _holds_tensors(container, item):
        tests = Mapped(stream(container), functools.partial(_matches, item))
        return settle(True, tests)
    if _differs(container) or _differs(item):
        return for_each(lambda: own(item) in own(container))
    return item in container


def _matches(item: Any, x: Any) -> Any:
    same = x is item or (not isinstance(x, Number) and _compare(x, "Is", item))
    return either(same, lambda: _compare(x, "Eq", item))


def _holds_tensors(container: Any, item: Any) -> bool:
    """Whether a search is of or for batches, so that a kernel for each position beats a loop."""
    if not isinstance(container, (list, tuple, ValuesView)):
        return False
    values = container._entries if isinstance(container, UnevenList) else container
    return isinstance(container, ValuesView) or MaskedBatch in map(type, leaves((item, values)))


def settle(stop_at: bool, iterable: Any) -> Any:
    """`any` or `all`. An example reads no further than the item that settles its answer."""
    lanes = left = active()
    items, settled = stream(iterable), 0
    while left:
        left, item = items.pull(left)
        if left:
            left, true = attempt(left, passing, item)
            stopped = (true if stop_at else left - true) if left else left
            left, settled = left - stopped, settled | stopped.bits
    lanes = go_on(lanes)
    return number([bool(settled >> lane & 1) == stop_at for lane in lanes.ids.tolist()], lanes)
