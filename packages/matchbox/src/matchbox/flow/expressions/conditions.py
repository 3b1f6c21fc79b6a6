"""Which examples a condition holds for, and `and`, `or`, `not` and `a if test else b`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from matchbox import private, upcalls
from matchbox.errors import refusal
from matchbox.flow.containers.iterators import Mapped, stream
from matchbox.flow.containers.local import UnevenContainer
from matchbox.flow.effects import changes, modes
from matchbox.flow.per_group import active, by_group
from matchbox.flow.user_code import users_method
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.outside import journal, places
from matchbox.state.lanes import ACTIVE, Lanes, running
from matchbox.state.raising import attempt, go_on
from matchbox.values.base import PerExample, lanes_for, unpack
from matchbox.values.columns import ATOMS, BUILTIN
from matchbox.values.grouped import Grouped
from matchbox.values.lists import UnevenList
from matchbox.values.number import Number, number

Thunk = Callable[[], Any]


def _truth(value: Any) -> Any:
    """What decides a condition: the value itself, unless the user's class has a method for it."""
    if type(value) is bool or isinstance(value, Tensor):
        return value
    if type(value) is Grouped:
        if (flags := _truth_of_column(value)) is not None:
            return flags
        if all(mine is None or isinstance(mine, (int, str, Tensor)) for _, mine in value._groups):
            return value
        return by_group(value, lambda own: negate(negate(own)))
    if isinstance(value, UnevenContainer):
        return value._length()
    name = "__bool__" if hasattr(type(value), "__bool__") else "__len__"
    method = users_method(value, name)
    return upcalls.call(method, value) if method else changes.check_read(value)


def _truth_of_column(value: Grouped) -> Any:
    lanes = ACTIVE.get()
    own = value._column(lanes) if lanes and not changes.settled() else None
    if lanes is None or own is None:
        return None
    kinds = set(map(type, own))
    if any(hasattr(kind, "__bool__") or hasattr(kind, "__len__") for kind in kinds - BUILTIN):
        return None
    if not kinds.isdisjoint(journal.CONTAINERS):
        journal.read_columns(own, [places.WHOLE] * len(own), lanes)
    return number(list(map(bool, own)), lanes)


def _lanes_where(condition: Any, lanes: Lanes) -> Lanes:
    """The lanes for which a condition holds."""
    if isinstance(condition, Grouped):
        parts = []
        for part, value in condition._within(lanes):
            if type(value) is bool or value is None:
                parts.append(part if value else part.some(0))
                continue
            with running(part):
                parts.append(_lanes_where(value, part))
        return lanes & Lanes.union(parts)
    if isinstance(condition, UnevenList):
        return lanes.where(condition._lengths(lanes) > 0)
    if isinstance(condition, MaskedBatch):
        with private.unobserved():
            x = condition._narrow(lanes)
            if x._rows.numel() != lanes.count or (x._axes and (x._layout.counts != 1).any()):
                raise refusal(
                    "A condition must have one element for each example. Use .any() or .all()."
                )
            return lanes.where(private.to_numpy(x._rows.bool()).reshape(-1))
    if isinstance(condition, Number):
        numbers = unpack(condition, lanes)
        return lanes if all(numbers) else lanes.where(np.array(list(map(bool, numbers))))
    return lanes if condition else lanes.some(0)


def verdict(condition: Any) -> bool | Lanes:
    """A bool if the running examples agree on a condition, or else those for which it holds."""
    if type(condition) is bool or type(condition) is Lanes:  # The latter from `short_circuit`.
        return condition
    if type(condition) in ATOMS:
        return bool(condition)
    if not isinstance(condition := _truth(condition), PerExample):
        if type(condition) in journal.CONTAINERS:
            journal.read(condition)
        return bool(condition)
    lanes = lanes_for(condition)
    if type(taken := _as_verdict(_lanes_where(condition, lanes), lanes)) is Lanes:
        journal.split(lanes, condition)
    return taken


def _as_verdict(taken: Lanes, lanes: Lanes) -> bool | Lanes:
    """The verdict on `lanes`, if the condition holds for `taken`."""
    return taken if 0 < taken.count < lanes.count else taken.count > 0


def passing(condition: Any) -> Lanes:
    """The running examples for which a condition holds."""
    taken = verdict(condition)
    return taken if isinstance(taken, Lanes) else active() if taken else active().some(0)


def choose(condition: Any, then: Thunk, otherwise: Thunk) -> Any:
    """`then() if condition else otherwise()`."""
    taken = condition if type(condition) is bool else verdict(condition)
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
    """`left and right()`."""
    if type(left) is bool:
        return left and right()
    return choose(left, right, lambda: left)


def either(left: Any, right: Thunk) -> Any:
    """`left or right()`."""
    if type(left) is bool:
        return left or right()
    return choose(left, lambda: left, right)


def short_circuit(stop_at: bool, left: Any, right: Thunk) -> Any:
    """`or` if `stop_at` is true, else `and`, as the test of a statement. It gives a `verdict`."""
    taken = left if type(left) is bool else verdict(left)
    if isinstance(taken, bool):
        return stop_at if taken is stop_at else right()
    lanes, before = active(), modes.current()
    ran, also = attempt(lanes - taken if stop_at else taken, lambda: passing(right()))
    modes.require(before)
    also = also if ran.bits else ran
    return _as_verdict(Lanes.union([taken, also]) if stop_at else also, go_on(lanes))


def negate(value: Any) -> Any:
    """`not value`."""
    taken = value if type(value) is bool else verdict(value)
    if isinstance(taken, bool):
        return not taken
    lanes = lanes_for(value)
    flags = [not taken.bits >> lane & 1 for lane in lanes.ids.tolist()]
    return number(flags, lanes, lanes.cohort.split_by_sizes)


def test_generator(func: Any, generator: Any) -> Any:
    """A call of `any` or `all`, or of whatever has their name, with a generator expression."""
    if func is any or func is all:
        return any_or_all(func is any, generator, is_temporary=True)
    return upcalls.call(func, generator)


def any_or_all(stop_at: bool, iterable: Any, is_temporary: bool = False) -> Any:
    """`any` or `all`. An example reads no further than the item that settles its answer.

    Only if the iterable `is_temporary` can nothing tell how far that was.
    """
    lanes = left = active()
    items, settled = stream(iterable), 0
    # To test all of Python's own values at once costs less than stopping early saves.
    if is_temporary and isinstance(items, Mapped) and items._is_of_objects():
        packed = getattr(found := items._ahead(), "_packed", None)
        if packed is not None and (flags := packed.numbers()) is not None:
            return number([stop_at == (stop_at in map(bool, own)) for own in flags], lanes)
        items = items if found is None else stream(found)
    while left:
        left, item = items.pull(left)
        if left:
            left, true = attempt(left, passing, item)
            stopped = (true if stop_at else left - true) if left else left
            left, settled = left - stopped, settled | stopped.bits
    lanes = go_on(lanes)
    return number([bool(settled >> lane & 1) == stop_at for lane in lanes.ids.tolist()], lanes)
