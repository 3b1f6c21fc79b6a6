"""Lists whose length differs between examples."""

import contextlib
import itertools
import operator
from collections import Counter
from collections.abc import Iterable, Iterator
from copy import deepcopy
from typing import Any, Protocol

import numpy as np
import torch

from matchbox import private, upcalls
from matchbox.errors import disagreement, mark_partial
from matchbox.state.lanes import ACTIVE, Ints, Lanes, among
from matchbox.state.raising import abandon, go_on
from matchbox.state.speculation import require_own
from matchbox.values.base import (
    SHOWN_CLASS,
    PerExample,
    PerExampleTensor,
    is_constant,
    lanes_for,
    unpack,
)
from matchbox.values.grouped import Grouped
from matchbox.values.number import DTYPES, Number, number
from matchbox.values.uneven_iteration import Entries as Entries
from matchbox.values.uneven_iteration import Uneven

Lists = dict[int, list[Any]]  # By lane. An item may hold other lanes too.


class _Unreadable(PerExampleTensor):
    """All that C code finds in an `UnevenList`. It only makes PyTorch dispatch."""

    @property
    def _lanes(self) -> Lanes:
        raise disagreement("The length of a list")

    def _narrow(self, lanes: Lanes) -> Any:
        raise disagreement("The length of a list")


def unreadable() -> Any:
    return private.placeholder(_Unreadable, torch.float32)


_LOOK_BACK = 256


class Packed(Protocol):
    """The items of lists as a fork has made them: all in one value, with a lane for each."""

    value: Any
    counts: Ints  # The length of each example's list.

    def entries(self) -> Entries: ...

    def numbers(self) -> list[list[Any]] | None:
        """Each example's list, if the items are Python's numbers."""

    def as_items(self, lanes: Lanes, most: int) -> Any:
        """The plan of a fork over the items as they lie, or None."""

    def in_order(self) -> Any:
        """The rows of a batch, ordered by example and then by position."""


class UnevenList(PerExample, list[Any]):
    """What `x.unbind(1)` returns, and what a list becomes when only some examples append.

    Each entry is a value and the lanes that have it. An example's own list is the entries
    that it is part of, in order. Ops want the entries, and indexing wants those lists, so each
    form is made from the other on demand. `list_methods` adds those that compare items.
    """

    __class__ = SHOWN_CLASS
    _kind: type = list  # What each example has: `unbind` gives tuples.

    _held: Lanes
    _packed: Packed | None = None  # A third form, which lasts until an item is looked at.

    def __init__(self, entries: Entries, lanes: Lanes) -> None:
        self._become(entries, lanes)

    def _become(self, entries: Entries, lanes: Lanes) -> None:
        self._log: Entries | None = entries
        self._own: Lists | None = None
        self._held, self._edits = lanes, 0
        list.__setitem__(self, slice(None), [unreadable()] * (list.__len__(self) + 1))

    @property
    def _entries(self) -> Entries:
        if self._packed is not None:
            self._log, self._packed = self._packed.entries(), None
        if self._log is None:
            self._log = regroup(self._own or {}, self._held)
        return self._log

    def _lists(self, lanes: Lanes) -> Lists:
        """The lists of at least `lanes`."""
        self._held.require(lanes)
        if self._own is None:
            entries = self._entries  # This may give an attempt up.
            self._own = {lane: [] for lane in self._held.ids.tolist()}
            for part, value in entries:
                for lane in part.ids.tolist():
                    self._own[lane].append(value)
        if lanes.cohort.fork is not self._held.cohort.fork:
            owners = lanes.owners(self._held).tolist()
            return dict(zip(lanes.ids.tolist(), map(self._own.__getitem__, owners), strict=True))
        return self._own

    def _is_by_example(self) -> bool:
        """Whether each example's own list is the only form so far."""
        return self._log is None and self._packed is None

    def _as(self, kind: type) -> "UnevenList":
        self._kind = kind
        return self

    @property
    def _lanes(self) -> Lanes:
        return self._held

    def _within(self, lanes: Lanes) -> Entries:
        self._held.require(lanes)
        return among(self._entries, lanes)

    def _narrow(self, lanes: Lanes) -> "UnevenList":
        return (
            self
            if self._held.are(lanes)
            else UnevenList(self._within(lanes), lanes)._as(self._kind)
        )

    def _unpack(self) -> list[Any]:
        if self._is_by_example():
            own = list(map(self._lists(self._held).__getitem__, self._held.ids.tolist()))
            if set(map(type, itertools.chain.from_iterable(own))) <= {str, *DTYPES}:
                return list(map(self._build, own))
        lists: dict[int, list[Any]] = {lane: [] for lane in self._held.ids.tolist()}
        for lanes, value in self._entries:
            own = value._own(lanes) if type(value) is Number else unpack(value, lanes)
            for lane, item in zip(lanes.ids.tolist(), own, strict=True):
                lists[lane].append(item)
        return list(map(self._build, lists.values()))

    def _build(self, items: list[Any]) -> Any:
        """One example's items, in the type that it would have."""
        if self._kind is not range:
            return self._kind(items)
        step = items[1] - items[0] if items[1:] else 1
        return range(items[0], items[-1] + step, step) if items else range(0)

    def _lengths(self, lanes: Lanes) -> Ints:
        if self._packed is not None:
            return self._packed.counts[self._held.positions(lanes)]
        lists = self._lists(lanes)
        return np.array([len(lists[lane]) for lane in lanes.ids.tolist()], np.int64)

    def _length(self) -> Any:
        lanes = lanes_for(self)
        return number(self._lengths(lanes).tolist(), lanes, True)

    def _aligned(self, lanes: Lanes, reverse: bool = False) -> Entries:
        """One entry for each position, holding the examples that are long enough."""
        order, from_sizes = -1 if reverse else 1, False
        if not self._is_by_example():
            if are_positions(entries := self._within(lanes)[::order]):
                return entries
            from_sizes = lanes.cohort.split_by_sizes
        lists = self._lists(lanes)
        return by_position([lists[i][::order] for i in lanes.ids.tolist()], lanes, from_sizes)

    def _locate(self, index: Any) -> tuple[Lanes, list[tuple[int, list[Any], int]]]:
        """The examples that have an item `index`, and for each its lane, list and position."""
        lanes = lanes_for(self)
        lists = self._lists(lanes)
        wanted = unpack(index, lanes) if isinstance(index, PerExample) else [index] * lanes.count
        ids = lanes.ids.tolist()
        places = [(i, lists[i], operator.index(at)) for i, at in zip(ids, wanted, strict=True)]
        bad = [not -len(own) <= at < len(own) for _, own, at in places]
        if any(bad):
            error = IndexError("list index out of range")
            if not abandon(error, lanes.where(np.array(bad))):
                error.add_note(f"For example {ids[bad.index(True)]}.")
                if not all(bad):
                    mark_partial(error)
                raise error
            return go_on(lanes), list(itertools.compress(places, map(operator.not_, bad)))
        return lanes, places

    def _last(self, lanes: Lanes) -> Entries:
        """Each example's last item, if a few entries have them all. That needs no list for each."""
        found, left, log = [], lanes.bits, self._log
        if log and lanes.cohort is self._held.cohort:
            for part, value in itertools.islice(reversed(log), _LOOK_BACK):
                if bits := part.bits & left:
                    found.append((lanes if bits == lanes.bits else lanes.some(bits), value))
                    if not (left := left & ~bits):
                        return found
        return []

    def __getitem__(self, index: Any) -> Any:
        if type(index) is int:  # The usual case, without the search for examples that raise.
            lanes = lanes_for(self)
            if index == -1 and (last := self._last(lanes)):
                return upcalls.merge(last)
            lists = self._lists(lanes)
            with contextlib.suppress(IndexError):
                items = [lists[lane][index] for lane in lanes.ids.tolist()]
                return _picked(items, lanes)
        if not isinstance(index, slice):
            lanes, places = self._locate(index)
            return _picked([own[at] for _, own, at in places], lanes)
        lanes = lanes_for(self)
        if is_constant(index) and index == slice(None, None, -1) and not self._is_by_example():
            return UnevenList(self._within(lanes)[::-1], lanes)._as(self._kind)
        slices = [index] * lanes.count if is_constant(index) else unpack(index, lanes)
        lists, pairs = self._lists(lanes), zip(lanes.ids.tolist(), slices, strict=True)
        return from_lists({lane: lists[lane][own] for lane, own in pairs}, lanes)._as(self._kind)

    def _edit(self) -> Lanes:
        if self._kind is not list:
            raise TypeError(f"A {self._kind.__name__} cannot be changed.")
        require_own(self._held, self)
        lanes = lanes_for(self)
        self._held.require(lanes)
        self._edits += 1
        return lanes

    def _assign(self, index: Any, item: Any) -> None:
        self._edit()
        for _, own, at in self._locate(index)[1]:
            own[at] = item
        self._log = None

    def pop(self, index: Any = -1) -> Any:
        self._edit()
        lanes, places = self._locate(index)
        self._log = None
        return _picked([own.pop(at) for _, own, at in places], lanes)

    def _add(self, lanes: Lanes, item: Any) -> None:
        if self._log is not None or self._packed is not None:
            self._entries.append((lanes, item))
        if self._own is not None:
            for lane in lanes.ids.tolist():
                self._own[lane].append(item)

    def append(self, item: Any) -> None:
        self._add(self._edit(), item)

    def extend(self, items: Iterable[Any]) -> None:
        for lanes, item in entries_of(items, self._edit()):
            self._add(lanes, item)

    def copy(self) -> "UnevenList":
        lanes = lanes_for(self)
        return UnevenList(self._within(lanes), lanes)

    def __deepcopy__(self, memo: dict[int, Any]) -> "UnevenList":
        lanes = ACTIVE.get() or self._held
        entries = [(part, deepcopy(item, memo)) for part, item in self._within(lanes)]
        return UnevenList(entries, lanes)._as(self._kind)

    def __copy__(self) -> "UnevenList":
        return self.copy()._as(self._kind)

    def __iadd__(self, items: Iterable[Any]) -> "UnevenList":  # type: ignore[misc]
        if self._kind is tuple:
            return self + items
        self.extend(items)
        return self

    def __add__(self, items: Any) -> "UnevenList":
        lanes = lanes_for(self)
        return UnevenList(self._within(lanes) + entries_of(items, lanes), lanes)._as(self._kind)

    def __radd__(self, items: Any) -> "UnevenList":
        lanes = lanes_for(self)
        return UnevenList(entries_of(items, lanes) + self._within(lanes), lanes)._as(self._kind)

    def __len__(self) -> int:
        length = self._length()
        if isinstance(length, Number):
            raise disagreement("The length of a list")
        return int(length)

    def __bool__(self) -> bool:
        return bool(self._length())

    def __iter__(self) -> Iterator[Any]:
        return self._iterate(reverse=False)

    def __reversed__(self) -> Iterator[Any]:
        return self._iterate(reverse=True)

    def _iterate(self, reverse: bool) -> Iterator[Any]:
        lanes = lanes_for(self)
        if lanes.count == 1:
            own = self._lists(lanes)[lanes.bits.bit_length() - 1]
            return reversed(own) if reverse else iter(own)
        entries = self._aligned(lanes, reverse)
        if all(part.count == lanes.count for part, _ in entries):
            return iter([value for _, value in entries])
        return Uneven(entries, lanes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return UnevenList, (self._entries.copy(), self._held), {"_kind": self._kind}

    def __repr__(self) -> str:
        return f"PerExample(lists of lengths {self._lengths(self._held).tolist()})"


def are_positions(entries: Entries) -> bool:
    """Whether each entry has one position in all its lists, since no example skips one."""
    bits = [part.bits for part, _ in entries]
    return not any(later & ~earlier for earlier, later in itertools.pairwise(bits))


def _picked(items: list[Any], lanes: Lanes) -> Any:
    return upcalls.merge_column(items, lanes, lanes.cohort.split_by_sizes)


def grouped(items: Iterable[tuple[int, Any]], lanes: Lanes) -> Entries:
    """From an item for each of some lanes, an entry for each distinct object."""
    found: dict[int, list[Any]] = {}
    for lane, item in items:
        found.setdefault(id(item), [0, item])[0] |= 1 << lane
    return [(lanes.some(bits) & lanes, item) for bits, item in found.values()]


def regroup(lists: Lists, lanes: Lanes) -> Entries:
    """Few entries for these lists. An item waits, if it can, for all the lists that hold it."""
    left = Counter(map(id, itertools.chain.from_iterable(lists.values())))
    if len(left) > 8 and 2 * len(left) > left.total():  # Most items are one example's own.
        return by_position([lists[lane] for lane in lanes.ids.tolist()], lanes)
    rests = {lane: own[::-1] for lane, own in lists.items() if own}
    entries = []
    while rests:
        heads = grouped([(lane, rest[-1]) for lane, rest in rests.items()], lanes)
        for part, item in [head for head in heads if head[0].count == left[id(head[1])]] or heads:
            entries.append((part, item))
            left[id(item)] -= part.count
            for lane in part.ids.tolist():
                rests[lane].pop()
                if not rests[lane]:
                    del rests[lane]
    return entries


def by_position(rows: list[Any], lanes: Lanes, from_sizes: bool = False) -> Entries:
    """From a sequence for each lane, an entry for each position."""
    entries: Entries = []
    ends = set(map(len, rows))
    for at in range(max(ends, default=0)):
        if at in ends:
            lanes = lanes.where(np.array([len(row) > at for row in rows]))
            rows = [row for row in rows if len(row) > at]
        entries.append((lanes, upcalls.merge_column([row[at] for row in rows], lanes, from_sizes)))
    return entries


def evened(items: list[Any], lanes: Lanes) -> list[Any]:
    """A fork's list as an ordinary one if all examples have as many items, as in lockstep."""
    packed = items._packed if type(items) is UnevenList else None
    if lanes.cohort.fork is not None:  # It is evened when it leaves that fork.
        return items
    is_even = packed is not None and (packed.counts == packed.counts[0]).all()
    return sequence(entries_of(items, lanes), lanes) if is_even else items


def from_packed(packed: Packed, lanes: Lanes) -> UnevenList:
    """Lists that stay packed for now, since many are only stacked or added up."""
    items = UnevenList([], lanes)
    items._log, items._packed = None, packed
    return items


def from_lists(lists: Lists, lanes: Lanes) -> UnevenList:
    steps = UnevenList([], lanes)
    steps._log, steps._own = None, lists
    return steps


def entries_of(items: Any, lanes: Lanes) -> Entries:
    if isinstance(items, UnevenList):
        return items._within(lanes)
    if isinstance(items, Grouped):
        return [e for part, value in items._within(lanes) for e in entries_of(value, part)]
    if hasattr(type(items), "_drain"):  # The iterators and containers of `flow`.
        return items._drain(lanes)  # type: ignore[no-any-return]
    if isinstance(items, PerExampleTensor):
        return entries_of(items.unbind(0), lanes)
    return [(lanes, item) for item in items]


def sequence(entries: Entries, lanes: Lanes) -> list[Any]:
    """A list of the entries: an ordinary one if every example has them all."""
    if all(part.count == lanes.count for part, _ in entries):
        return LocalList(value for _, value in entries)
    return UnevenList(entries, lanes)


class LocalList(list[Any]):
    """A list made under `@batch`. It becomes uneven if only some of its examples change it."""

    _kind = list
    _held: Lanes | None = None

    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self._held = ACTIVE.get()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, PerExample) or not isinstance(other, list):
            return NotImplemented
        return LocalList([*self, *other])

    def __radd__(self, other: Any) -> Any:
        return LocalList([*other, *self]) if type(other) is list else NotImplemented

    def copy(self) -> "LocalList":
        return LocalList(self)

    __copy__ = copy

    def __deepcopy__(self, memo: dict[int, Any]) -> "LocalList":
        result = memo[id(self)] = LocalList()
        list.extend(result, [deepcopy(item, memo) for item in self])
        return result
