"""Lists whose length differs between examples."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from matchbox import private
from matchbox.errors import disagreement, mark_partial, refusal
from matchbox.iteration import Entries as Entries
from matchbox.iteration import Uneven
from matchbox.lanes import ACTIVE, Ints, Lanes
from matchbox.number import Number, from_size
from matchbox.raising import abandon, go_on
from matchbox.values import PerExample, PerExampleTensor, lanes_for, unpack
from matchbox.varied import Parts, Varied


class _Unreadable(PerExampleTensor):
    """All that C code finds in a `Steps`: it makes PyTorch dispatch, and is useless otherwise."""

    @property
    def _lanes(self) -> Lanes:
        raise disagreement("The length of a list")

    def _narrow(self, lanes: Lanes) -> Any:
        raise disagreement("The length of a list")


class Steps(PerExample, list[Any]):
    """What `x.unbind(1)` returns, and what a list becomes when only some examples append.

    Each entry is a value and the lanes that have it. An example's own list is the entries
    that it is part of, in order.
    """

    merge: Callable[[Parts], Any]  # Set by `matchbox.merge`, which needs this class.
    _kind: type = list  # What each example has: `unbind` gives tuples.

    def __init__(self, entries: Entries, lanes: Lanes) -> None:
        self._become(entries, lanes)

    def _become(self, entries: Entries, lanes: Lanes) -> None:
        self._entries, self._held = entries, lanes
        self._edits = 0
        marker = private.placeholder(_Unreadable, torch.float32)
        list.__setitem__(self, slice(None), [marker] * (list.__len__(self) + 1))

    def _as(self, kind: type) -> "Steps":
        self._kind = kind
        return self

    @property
    def _lanes(self) -> Lanes:
        return self._held

    def _within(self, lanes: Lanes) -> Entries:
        self._held.require(lanes)
        return [(lanes & part, value) for part, value in self._entries if part.bits & lanes.bits]

    def _narrow(self, lanes: Lanes) -> "Steps":
        return self if lanes == self._held else Steps(self._within(lanes), lanes)._as(self._kind)

    def _unpack(self) -> list[Any]:
        lists: dict[int, list[Any]] = {lane: [] for lane in self._held.ids.tolist()}
        for lanes, value in self._entries:
            for lane, item in zip(lanes.ids.tolist(), unpack(value, lanes), strict=True):
                lists[lane].append(item)
        return list(map(self._kind, lists.values()))

    def _lengths(self, lanes: Lanes) -> Ints:
        ids = [part.ids for part, _ in self._within(lanes)]
        return np.bincount(np.concatenate([lanes.ids, *ids]))[lanes.ids] - 1

    def _length(self) -> Any:
        lanes = lanes_for(self)
        return from_size(self._lengths(lanes), lanes)

    def _aligned(self, lanes: Lanes, reverse: bool = False) -> Entries:
        """One entry for each position, holding the examples that are long enough."""
        entries = self._within(lanes)[:: -1 if reverse else 1]
        bits = [part.bits for part, _ in entries]
        if not any(later & ~earlier for earlier, later in zip(bits, bits[1:], strict=False)):  # noqa: RUF007
            return entries
        slots: list[Entries] = []
        seen = np.zeros(lanes.total, np.int64)
        for part, value in entries:
            positions = seen[part.ids]
            for position in np.unique(positions).tolist():
                if position == len(slots):
                    slots.append([])
                slots[position].append((part.where(positions == position), value))
            seen[part.ids] += 1
        return [(Lanes.union(part for part, _ in slot), Steps.merge(slot)) for slot in slots]

    def _places(self, lanes: Lanes) -> Iterator[tuple[Lanes, Ints, Any]]:
        """Each entry's lanes, its position in their lists, and its value."""
        seen = np.zeros(lanes.total, np.int64)
        for part, value in self._entries:
            part = lanes & part
            yield part, seen[part.ids], value
            seen[part.ids] += 1

    def _locate(self, index: Any, lanes: Lanes) -> list[Lanes]:
        """For each entry, the lanes whose item `index` it is."""
        lengths = self._lengths(lanes)
        if isinstance(index, PerExample):
            wanted = np.array([i.__index__() for i in unpack(index, lanes)])
        else:
            wanted = np.full(lanes.count, index.__index__())
        wanted = np.where(wanted < 0, wanted + lengths, wanted)
        if (bad := (wanted < 0) | (wanted >= lengths)).any():
            error = IndexError("list index out of range")
            if not abandon(error, lanes.where(bad)):
                error.add_note(f"For example {lanes.ids[bad][0]}.")
                if not bad.all():
                    mark_partial(error)
                raise error
            wanted, lanes = wanted[~bad], go_on(lanes)
        places = self._places(lanes)
        return [part.where(at == wanted[lanes.positions(part)]) for part, at, _ in places]

    def __getitem__(self, index: Any) -> Any:
        lanes = lanes_for(self)
        if not isinstance(index, slice):
            found = zip(self._locate(index, lanes), self._entries, strict=True)
            return Steps.merge([(part, value) for part, (_, value) in found if part])
        lengths = self._lengths(lanes).tolist()
        bounds = [s.indices(n) for s, n in zip(unpack(index, lanes), lengths, strict=True)]
        start, stop, _ = np.array(bounds).T
        step = 1 if index.step is None else int(index.step)
        entries = []
        for part, at, value in self._places(lanes):
            own = lanes.positions(part)
            ahead, left = (at - start[own]) * step, (stop[own] - at) * step
            if kept := part.where((ahead >= 0) & (left > 0) & ((at - start[own]) % step == 0)):
                entries.append((kept, value))
        return Steps(entries[:: 1 if step > 0 else -1], lanes)._as(self._kind)

    def _edit(self) -> Lanes:
        lanes = lanes_for(self)
        self._held.require(lanes)
        self._edits += 1
        return lanes

    def __setitem__(self, index: Any, item: Any) -> None:
        if isinstance(index, slice):
            raise _unsupported("Assigning to a slice of")
        entries = []
        found = self._locate(index, self._edit())
        for hit, (part, value) in zip(found, self._entries, strict=True):
            entries += [entry for entry in ((part - hit, value), (hit, item)) if entry[0]]
        self._entries = entries

    def pop(self, index: Any = -1) -> Any:
        found = list(zip(self._locate(index, self._edit()), self._entries, strict=True))
        self._entries = [(part - hit, value) for hit, (part, value) in found if part - hit]
        return Steps.merge([(hit, value) for hit, (_, value) in found if hit])

    def append(self, item: Any) -> None:
        self._entries.append((self._edit(), item))

    def extend(self, items: Iterable[Any]) -> None:
        self._entries += entries_of(items, self._edit())

    def insert(self, index: Any, item: Any) -> None:
        lanes = self._edit()
        self._rewrite([*self[:index]._entries, (lanes, item), *self[index:]._entries], lanes)

    def reverse(self) -> None:
        lanes = self._edit()
        self._rewrite(self._within(lanes)[::-1], lanes)

    def _rewrite(self, entries: Entries, lanes: Lanes) -> None:
        """Replace the lists of `lanes`."""
        self._entries = self._within(self._held - lanes) + entries

    def copy(self) -> "Steps":
        lanes = lanes_for(self)
        return Steps(self._within(lanes), lanes)

    def __iadd__(self, items: Iterable[Any]) -> "Steps":  # type: ignore[misc]
        if self._kind is tuple:
            return self + items
        self.extend(items)
        return self

    def __add__(self, items: Any) -> "Steps":
        lanes = lanes_for(self)
        return Steps(self._within(lanes) + entries_of(items, lanes), lanes)._as(self._kind)

    def __radd__(self, items: Any) -> "Steps":
        lanes = lanes_for(self)
        return Steps(entries_of(items, lanes) + self._within(lanes), lanes)._as(self._kind)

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
        entries = self._aligned(lanes, reverse)
        if all(part.count == lanes.count for part, _ in entries):
            return iter([value for _, value in entries])
        return Uneven(entries, lanes)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return Steps, (self._entries.copy(), self._held)

    def __repr__(self) -> str:
        return f"PerExample(lists of lengths {self._lengths(self._held).tolist()})"


def entries_of(items: Any, lanes: Lanes) -> Entries:
    if isinstance(items, Steps):
        return items._within(lanes)
    if isinstance(items, Varied):
        return [e for part, value in items._within(lanes) for e in entries_of(value, part)]
    return [(lanes, item) for item in items]


def sequence(entries: Entries, lanes: Lanes) -> list[Any]:
    """A list of the entries: an ordinary one if every example has them all."""
    if all(part.count == lanes.count for part, _ in entries):
        return LocalList(value for _, value in entries)
    return Steps(entries, lanes)


def _unsupported(action: str) -> Exception:
    return refusal(
        f"{action} a list that differs between examples is not supported. Use append, extend, "
        "insert, pop, reverse, indexing, slicing and for loops, or work on its torch.stack."
    )


class LocalList(list[Any]):
    """A list made under `@batch`. It becomes `Steps` if only some of its examples change it."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        super().__init__(items)
        self._held = ACTIVE.get()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, (list(self),)

    def __add__(self, other: Any) -> Any:
        if isinstance(other, PerExample) or not isinstance(other, list):
            return NotImplemented
        return LocalList([*self, *other])

    def __mul__(self, count: Any) -> Any:
        return NotImplemented if isinstance(count, PerExample) else LocalList(list(self) * count)

    def copy(self) -> "LocalList":
        return LocalList(self)


def _mutator(name: str) -> Callable[..., Any]:
    # Whether the first argument decides the list's length or which item changes.
    decides = name != "append"

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if isinstance(self, Steps):  # It changed while the arguments were being computed.
            return getattr(self, name)(*args, **kwargs)
        lanes = ACTIVE.get()
        if lanes is not None and self._held is not None:
            if self._held.total != lanes.total:  # It was made in a call on another batch.
                self._held = Lanes.all(lanes.total)
            uneven = decides and args and isinstance(args[0], (Steps, Number, Varied))
            if uneven or lanes != self._held:
                entries = [(self._held, item) for item in self]
                self.__class__ = Steps
                self._become(entries, self._held)
                return getattr(self, name)(*args, **kwargs)
        return getattr(list, name)(self, *args, **kwargs)

    method.__name__ = name
    return method


def _refuser(name: str) -> Callable[..., Any]:
    def method(self: Steps, *args: Any, **kwargs: Any) -> Any:
        raise _unsupported(f"Calling {name} on")

    return method


_REARRANGE = ("remove", "clear", "sort", "__delitem__", "__imul__")
_INSPECT = ("index", "count", "__contains__", "__mul__", "__rmul__", "__eq__", "__ne__")
for _name in (
    "append",
    "extend",
    "insert",
    "pop",
    "reverse",
    "__setitem__",
    "__iadd__",
    *_REARRANGE,
):
    setattr(LocalList, _name, _mutator(_name))
for _name in (*_REARRANGE, *_INSPECT, "__lt__", "__le__", "__gt__", "__ge__"):
    setattr(Steps, _name, _refuser(_name))
