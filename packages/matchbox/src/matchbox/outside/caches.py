"""Tell a table that a module caches by length, such as rotary angles, from its state."""

import functools
import operator
from typing import Any

from torch import Tensor

from matchbox.outside.places import EVERYONE, WHOLE, Change
from matchbox.state.lanes import Lanes
from matchbox.tracking.provenance import is_from_sizes
from matchbox.values.base import PerExample, contents, differs, own_fields
from matchbox.values.grouped import Grouped
from matchbox.values.number import Number


def is_table(value: Any) -> bool:
    """Whether a value follows from sizes, and holds a tensor that is no scalar."""
    found = list(contents(value))
    inner = [own for x in found if isinstance(x, PerExample) for _, own in _groups(x)]
    holds = any(is_tensor(x) and x.dim() > 0 for x in found) or bool(inner and is_table(inner))
    return holds and is_from_sizes(found)


def _groups(value: PerExample) -> Any:
    return () if isinstance(value, Tensor) else getattr(value, "_groups", ())


def is_tensor(value: Any) -> bool:
    return isinstance(value, Tensor) and type(value) is not Number


def fillers_of(changes: list[Change]) -> int:
    tables = [change.writers for change in changes if is_table(change.latest)]
    return functools.reduce(operator.or_, tables, 0)


def among(owner: Any, changes: list[Change]) -> list[Change]:
    """The tables that differ by example and were looked up first, with what describes them."""
    uneven = [x for x in changes if x.follows_sizes and x.key != "training"]
    uneven = [x for x in uneven if differs(x.get(owner)) and is_from_sizes([*contents(x.latest)])]
    tables = [x for x in uneven if is_table(x.latest)]
    fillers = fillers_of(tables)

    def describes(change: Change) -> bool:
        if change.key is not WHOLE and change.is_sum():
            # A capacity grows in steps with its table. An offset or a count is state.
            in_step = not change.uneven and any(change.waves == x.waves for x in tables)
            return in_step or not change.early
        value = change.get(owner)
        if type(value) is not Number or not change.early:
            return True
        numbers = zip(value._lanes.ids.tolist(), value._numbers, strict=True)
        return all(fillers >> lane & 1 or own == change.old for lane, own in numbers)

    cache = [x for x in uneven if x in tables or (tables and describes(x))]
    # Examples that fill a table by turns may all arrive at one length.
    turns = [x.waves for x in tables if x.waves != {EVERYONE}]
    cache += [x for x in changes if x.waves in turns and type(x.get(owner)) is int]
    return cache if any(x.early and x.guarded for x in cache) else []


def may_describe(owner: Any, change: Change) -> bool:
    """Whether all examples changed a plain value that may go with the new table, as a dtype."""
    if change.key == "training" or change.is_undone(owner):
        return False
    return not differs(change.get(owner)) and not change.is_sum()


def resetters_of(owner: Any, cache: list[Change]) -> int:
    """Those that went back to an earlier table and a smaller length, as dynamic RoPE does."""
    lengths = [(x.old, x.get(owner)) for x in cache if type(x.get(owner)) in (Number, Grouped)]
    lengths = [(old, own) for old, new in lengths for own in new._unpack() if type(own) is int]
    shrunk = any(isinstance(old, (int, Tensor)) and own < old for old, own in lengths)
    return functools.reduce(operator.or_, (x.restorers for x in cache), 0) if shrunk else 0


def shortest(values: list[Any], bits: int) -> Lanes | None:
    """Of some examples, the one with the smallest tables."""
    found = next(x for x in contents(values) if isinstance(x, PerExample))

    def size(lane: Lanes) -> float:
        own = contents(own_fields(values, lane))
        return sum(x.numel() if type(x) is Tensor else x if type(x) is int else 0 for x in own)

    singles = found._lanes.everyone().singles()
    return min((lane for lane in singles if lane.bits & bits), key=size, default=None)
