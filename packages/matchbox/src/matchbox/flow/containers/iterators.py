"""Streams: iterators that keep a position for each example, and compute items only on demand."""

import functools
import itertools
import operator
import weakref
from collections.abc import Callable, Generator, Iterator
from types import GeneratorType
from typing import Any

import numpy as np
import torch

from matchbox import upcalls
from matchbox.errors import disagreement, refusal
from matchbox.flow.effects import changes, unrewritten
from matchbox.flow.forks.running import CALL_WEIGHT, LISTED, forked
from matchbox.flow.per_group import active
from matchbox.flow.user_code import users_method
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.outside import journal, places
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, among, running
from matchbox.state.raising import attempt, catch, go_on, raise_in, survivors
from matchbox.state.speculation import forbid
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, unpack
from matchbox.values.columns import SEQUENCES
from matchbox.values.grouped import Grouped
from matchbox.values.lists import (
    Entries,
    LocalList,
    UnevenList,
    are_positions,
    entries_of,
    evened,
    from_lists,
    sequence,
)
from matchbox.values.number import Number

Pulled = tuple[Lanes, Any]
END = object()
# For each decorated call, the streams that have taken over an ordinary iterator, by its id.
_ADOPTED: "weakref.WeakKeyDictionary[Any, dict[int, SharedIterator]]" = weakref.WeakKeyDictionary()
_MODULE_FILE = torch.nn.modules.module.__file__


class Stream:
    """What a generator expression, `iter`, `zip`, `map` and their like give under `@batch`."""

    _kind: type = type(iter(()))  # The type that the user's code sees.

    def __init__(self) -> None:
        state = CALL.get()
        self._held, self._decorated, self._attempt = active(), state.decorated, state.speculation

    def _require(self, lanes: Lanes) -> None:
        """Before `lanes` advance it."""
        if self._attempt is not CALL.get().speculation:
            forbid("advances an iterator")
        self._held.require(lanes)

    def _copy(self) -> "Stream | None":
        """A stream with the same items to come, if reading those has no effect."""
        return None

    def _peek(self, lanes: Lanes) -> Any:
        """The items to come, as an iterable, if there is a way to tell without advancing."""
        copied = None if "pull" in vars(self) else self._copy()
        return copied and sequence(copied._drain(lanes), lanes)

    def _forked(self, start: Any = LISTED) -> list[Any] | None:
        """All the remaining items of the running examples, if a fork can make them."""
        return None

    def delays(self) -> dict[int, int]:
        """The bits of the examples that would meet the others' items after so many steps."""
        return {}

    def shown_as(self, kind: type) -> "Stream":
        self._kind = kind
        return self

    def pull(self, lanes: Lanes) -> Pulled:
        """Advance `lanes`. Gives those that have another item, and the item."""
        raise NotImplementedError

    def _each(self, lanes: Lanes) -> Iterator[Pulled]:
        """The remaining items of `lanes`, each computed when it is asked for."""
        while lanes and (entry := self.pull(lanes))[0]:
            yield entry
            lanes = survivors(entry[0])

    def _drain(self, lanes: Lanes) -> Entries:
        """All the remaining items of `lanes`, at once."""
        if lanes == active() and (items := self._forked()) is not None:
            return entries_of(items, lanes)
        return list(self._each(lanes))

    def __copy__(self) -> "Stream":
        if "pull" in vars(self) or not isinstance(self, _Indexed) or not (copied := self._copy()):
            raise refusal(
                "This iterator cannot be copied. Make a list of it, or use itertools.tee."
            )
        return copied

    def __iter__(self) -> "Stream":
        return self

    def __next__(self) -> Any:
        """For ordinary Python, which needs all examples to stop together."""
        lanes = ACTIVE.get()
        if lanes is None and self._decorated:  # It has outlived the decorated call.
            return upcalls.resume(self._held, next, self)
        part, item = self.pull(active())
        if go_on(active()) == part:
            return item
        if part:
            raise disagreement("The length of an iterator")
        raise StopIteration

    def close(self) -> None:
        """As for a generator: the running examples get no more items."""
        self._require(active())
        self.pull = functools.partial(_pull_unless, active(), self.pull)  # type: ignore[method-assign]
        for name in ("_each", "_drain", "_forked"):
            setattr(self, name, functools.partial(getattr(Stream, name), self))


def _twin(stream: Stream) -> Any:
    twin = object.__new__(type(stream))
    vars(twin).update(vars(stream))
    return twin


def _pull_unless(closed: Lanes, pull: Callable[[Lanes], Pulled], lanes: Lanes) -> Pulled:
    return pull(left) if (left := lanes - closed) else (left, None)


def _merge_items(parts: Entries, lanes: Lanes) -> Pulled:
    """The result of a `pull` for `lanes`, from those for several parts of them."""
    parts = [part for part in parts if part[0]]
    if len(parts) == 1:
        return parts[0]
    if not parts:
        return lanes.some(0), None
    return Lanes.union(part for part, _ in parts) & lanes, merge(parts)


class _Indexed(Stream):
    """Reads by position. Examples that are at the same position advance together."""

    def __init__(self) -> None:
        super().__init__()
        self._at = {0: self._held.bits}

    def _item(self, position: int, lanes: Lanes) -> Pulled:
        raise NotImplementedError

    def _copy(self) -> Stream | None:
        copied: _Indexed = _twin(self)
        copied._at = dict(self._at)
        return copied

    def pull(self, lanes: Lanes) -> Pulled:
        self._require(lanes)
        at = self._at
        if len(at) == 1 and at[position := next(iter(at))] == lanes.bits:  # All are in step.
            part, item = self._item(position, lanes)
            at.pop(position, None)
            if not part.bits:
                return part, None
            at[position + 1] = at.get(position + 1, 0) | part.bits
            return part, item
        asked = [(p, bits & lanes.bits) for p, bits in at.items() if bits & lanes.bits]
        parts = [
            self._item(p, lanes if bits == lanes.bits else lanes.some(bits)) for p, bits in asked
        ]
        for position, bits in asked:
            at[position] &= ~bits
            if not at[position]:
                del at[position]
        for (position, _), (part, _) in zip(asked, parts, strict=True):
            if part:
                at[position + 1] = at.get(position + 1, 0) | part.bits
        return _merge_items(parts, lanes)


class _ListIterator(_Indexed):
    """Over a list, which may change, or become uneven, while it is read."""

    def __init__(self, items: Any) -> None:
        super().__init__()
        self._items = items
        self._aligned: Entries | None = None
        self._edits = items._edits if isinstance(items, UnevenList) else None

    def _item(self, position: int, lanes: Lanes) -> Pulled:
        items = self._items
        if not isinstance(items, UnevenList):
            return (lanes, items[position]) if position < len(items) else (lanes - lanes, None)
        if items._edits != self._edits:
            lanes = lanes.where(items._lengths(lanes) > position)
            return attempt(lanes, items.__getitem__, position) if lanes else (lanes, None)
        if self._aligned is None:
            self._aligned = items._aligned(self._held)
        if position >= len(self._aligned):
            return lanes - lanes, None
        part, item = self._aligned[position]
        return lanes & part, item

    def _drain(self, lanes: Lanes) -> Entries:
        if not isinstance(self._items, UnevenList) or self._at.get(0, 0) & lanes.bits != lanes.bits:
            return super()._drain(lanes)
        self._require(lanes)
        self._at[0] &= ~lanes.bits
        return self._items._within(lanes)

    def _peek(self, lanes: Lanes) -> Any:
        self._require(lanes)
        is_new = (
            type(self) is not Reversed and self._at == {0: lanes.bits} and "pull" not in vars(self)
        )
        return self._items if is_new else super()._peek(lanes)


class _ColumnIterator(_ListIterator):
    """Over a list, tuple or string that each example has its own of."""

    def _item(self, position: int, lanes: Lanes) -> Pulled:
        lanes, lengths = attempt(lanes, upcalls.call, len, self._items)
        lanes = lanes.where(np.array(unpack(lengths, lanes)) > position)
        return (
            attempt(lanes, upcalls.call, operator.getitem, self._items, position)
            if lanes
            else (lanes, None)
        )


class Reversed(_ListIterator):
    """If the lists were built in lockstep, positions count from the end of the longest."""

    def __init__(self, items: list[Any]) -> None:
        super().__init__(items)
        self._length, lanes = upcalls.call(len, items), self._held
        if not isinstance(items, UnevenList):
            return
        if items._is_by_example() or not are_positions(entries := items._within(lanes)):
            self._aligned = items._aligned(lanes, reverse=True)
            return
        self._aligned, self._length = entries[::-1], len(entries)
        bits = [0, *(part.bits for part, _ in self._aligned), lanes.bits]
        starts = enumerate(itertools.pairwise(bits))
        self._at = {at: now & ~before for at, (before, now) in starts if now != before}

    def delays(self) -> dict[int, int]:
        return dict(self._at)

    def _item(self, position: int, lanes: Lanes) -> Pulled:
        items = self._items
        if self._aligned is not None and getattr(items, "_edits", None) == self._edits:
            return super()._item(position, lanes)
        index = attempt(lanes, operator.sub, self._length, position + 1)[1]
        if not isinstance(items, UnevenList):
            return (lanes, items[index]) if 0 <= index < len(items) else (lanes - lanes, None)
        wanted = np.array(unpack(index, lanes))
        lanes = lanes.where((wanted >= 0) & (wanted < items._lengths(lanes)))
        return attempt(lanes, items.__getitem__, index) if lanes else (lanes, None)

    def _drain(self, lanes: Lanes) -> Entries:
        is_whole = self._aligned is not None and self._items._edits == self._edits
        if not is_whole or len(self._at) < 2:
            return Stream._drain(self, lanes)
        self._require(lanes)
        entries, bits = [], 0
        for position, (part, item) in enumerate(self._aligned or ()):
            bits |= self._at.get(position, 0) & lanes.bits
            entries += [(part & lanes.some(bits), item)] if part.bits & bits else []
        self._at = {at: left for at, own in self._at.items() if (left := own & ~lanes.bits)}
        return entries


class Counting(_Indexed):
    """`itertools.count`, whose start may differ between examples."""

    def __init__(self, start: Any) -> None:
        super().__init__()
        self._start = start

    def _item(self, position: int, lanes: Lanes) -> Pulled:
        return attempt(lanes, operator.add, self._start, position)


class SharedIterator(_Indexed):
    """One ordinary iterator for all. If `repeatable`, items are kept for examples that lag."""

    def __init__(self, source: Iterator[Any], repeatable: bool = True) -> None:
        super().__init__()
        self._source, self._repeatable = source, repeatable
        self._kind = type(source)
        self._kept: dict[int, Any] = {}

    def _item(self, position: int, lanes: Lanes) -> Pulled:
        if position not in self._kept:
            if len(self._at) == 1:
                self._kept.clear()
            # It cannot go on for some examples after it has raised.
            with running(lanes):
                self._kept[position] = self._step()
        elif not self._repeatable:
            raise refusal(
                "The examples advance this generator at different times, but it has side effects, "
                "which happen only once. Make it a function that returns a list."
            )
        item = self._kept[position]
        return (lanes - lanes if item is END else lanes), item

    def _copy(self) -> None:
        return None

    def _step(self) -> Any:
        source = self._source
        # A walk over a module's parameters changes nothing, and to find that out would take long.
        may_change = type(source) is GeneratorType and source.gi_code.co_filename != _MODULE_FILE
        if may_change and unrewritten.needs_watching():
            return unrewritten.run(next, (source, END), {}, once=True)
        return next(self._source, END)

    def _as_generator(self) -> Any:
        if list(self._at.values()) != [active().bits] or max(self._at) in self._kept:
            raise refusal(
                "Only some examples send to this generator, but all of them share it. "
                "Keep its state in an object instead."
            )
        return self._source

    def send(self, value: Any) -> Any:
        return self._as_generator().send(value)

    def throw(self, *error: Any) -> Any:
        return self._as_generator().throw(*error)

    def close(self) -> None:
        if active() == self._held and isinstance(self._source, Generator):
            self._source.close()
        super().close()


class SeparateIterators(Stream):
    """An ordinary iterator for each example, which is advanced with that example running alone."""

    def __init__(self, make: Callable[[], Iterator[Any]]) -> None:
        super().__init__()
        self._sources = dict(attempt(lane, make) for lane in self._held.singles())
        self._kind = type(self._sources[go_on(self._held).singles()[0]])

    def pull(self, lanes: Lanes) -> Pulled:
        self._require(lanes)
        parts = [
            attempt(lane, self._advance, next, self._sources[lane], END) for lane in lanes.singles()
        ]
        return _merge_items([part for part in parts if part[1] is not END], lanes)

    def _advance(self, func: Any, *args: Any) -> Any:
        return func(*args)


class UserIterator(Stream):
    """The user's iterator, made in this call. Its attributes hold each example's position."""

    def __init__(self, source: Iterator[Any]) -> None:
        super().__init__()
        self._source, self._kind = source, type(source)

    def pull(self, lanes: Lanes) -> Pulled:
        step = self._source.__next__
        part, pulled = attempt(lanes, catch, StopIteration, lanes, upcalls.call, step)
        return pulled if part else (part, None)


class _GroupedIterator(Stream):
    """Over an iterable that differs between groups of examples."""

    def __init__(self, grouped: Grouped) -> None:
        super().__init__()
        self._groups = [attempt(part, stream, value) for part, value in grouped._within(self._held)]
        go_on(self._held)

    def pull(self, lanes: Lanes) -> Pulled:
        self._require(lanes)
        return _merge_items([own.pull(part) for part, own in among(self._groups, lanes)], lanes)

    def _drain(self, lanes: Lanes) -> Entries:
        return [entry for part, own in among(self._groups, lanes) for entry in own._drain(part)]


class Mapped(Stream):
    """`func` of each item. If `sifts`, `func` gives `[(lanes, result)]`, or `[]` to drop it."""

    _has_own_source = False

    def __init__(
        self,
        source: Stream,
        func: Callable[[Any], Any],
        sifts: bool = False,
        code: Any = None,
        weight: int = CALL_WEIGHT,
    ) -> None:
        """`code` is the user's function that does the work, if it may fork. See `forked`."""
        super().__init__()
        self._source, self._func, self._sifts, self._code = source, func, sifts, code
        self._weight = weight

    def _is_of_objects(self) -> bool:
        """Whether it calls nothing, and is alone in reading each example's own sequence."""
        is_light = self._has_own_source and self._weight < CALL_WEIGHT
        items = getattr(self._source, "_items", None) if is_light else None
        return type(items) is Grouped or (type(items) is UnevenList and items._is_by_example())

    def _forked(self, start: Any = LISTED) -> list[Any] | None:
        if (items := self._ahead(start, is_lazy=start is not LISTED)) is not None:
            self._source.close()
        return items

    def _ahead(self, start: Any = LISTED, is_lazy: bool = True) -> list[Any] | None:
        """`_forked`, but without advancing."""

        def body(item: Any) -> list[Entries]:
            return [self._func(item) if self._sifts else [(active(), self._func(item))]]

        if self._code is None:
            return None
        self._require(active())
        lists = forked(self._source, body, self._code, self._weight, [start], is_lazy=is_lazy)
        return lists and lists[0]

    def _apply(self, part: Lanes, item: Any) -> Entries:
        part, result = attempt(part, self._func, item)
        return [] if not part else result if self._sifts else [(part, result)]

    def pull(self, lanes: Lanes) -> Pulled:
        found: Entries = []
        left = lanes
        while left:
            left, item = self._source.pull(left)
            for entry in self._apply(left, item) if left else ():
                found.append(entry)
                left -= entry[0]
            left = survivors(left)
        return _merge_items(found, lanes)

    def _each(self, lanes: Lanes) -> Iterator[Pulled]:
        while lanes:
            lanes, item = self._source.pull(lanes)
            yield from self._apply(lanes, item) if lanes else ()
            lanes = survivors(lanes)


class Chained(Stream):
    """The items of each iterable that `source` gives."""

    def __init__(self, source: Stream) -> None:
        super().__init__()
        self._source = Mapped(source, stream)
        self._current: list[tuple[Lanes, Stream]] = []

    def pull(self, lanes: Lanes) -> Pulled:
        found: Entries = []
        left = lanes
        while left:
            current = []
            for part, inner in self._current:
                if asked := part & left:
                    found.append(inner.pull(asked))
                    part, left = part - (asked - found[-1][0]), left - found[-1][0]
                if part:
                    current.append((part, inner))
            self._current = current
            if left := survivors(left):
                left, inner = self._source.pull(left)
                self._current += inner._within(left) if type(inner) is Grouped else [(left, inner)]
        return _merge_items(found, lanes)

    def _each(self, lanes: Lanes) -> Iterator[Pulled]:
        if self._current:
            yield from super()._each(lanes)
            return
        for part, inner in self._source._each(lanes):
            yield from inner._each(part)


class Zipped(Stream):
    def __init__(self, *iterables: Any, strict: bool = False) -> None:
        super().__init__()
        self._sources, self._strict = list(map(stream, iterables)), strict
        # Another name for a source would show whether it has been advanced.
        self._has_own_sources = not any(
            hasattr(type(x), "__next__") for x in iterables if type(x) is not Counting
        )

    def _copy(self) -> Stream | None:
        sources = [source._copy() for source in self._sources]
        if not self._has_own_sources or self._strict or None in sources:
            return None
        copied = _twin(self)
        copied._sources = sources
        return copied  # type: ignore[no-any-return]

    def delays(self) -> dict[int, int]:
        first, *rest = [source.delays() for source in self._sources] or [{}]
        return first if all(own == first for own in rest) else {}

    def pull(self, lanes: Lanes) -> Pulled:
        row: list[Any] = []
        left, ended = lanes, lanes - lanes
        for source in self._sources:
            part, item = source.pull(left) if left else (left, None)
            if self._strict and not row:
                ended = survivors(left - part)
            elif self._strict:
                longer = source.pull(ended)[0] if ended else ended
                if uneven := survivors(Lanes.union([left - part, longer])):
                    raise_in(uneven, ValueError("zip() has arguments of different lengths"))
                    ended -= longer
            left = part
            row.append(item)
        return (left if row else ended), tuple(row)


def stream(iterable: Any) -> Stream:
    """`iter(iterable)`."""
    if isinstance(iterable, Stream):
        return iterable
    if isinstance(changes.check_read(iterable), MaskedBatch):
        iterable = iterable.unbind(0)
    if isinstance(iterable, (UnevenList, LocalList)) or type(iterable) in (list, tuple):
        return _ListIterator(iterable)
    if type(iterable) is range:
        return _ListIterator(iterable).shown_as(type(iter(range(0))))
    if isinstance(iterable, Grouped):
        return (_GroupedIterator if _sequences(iterable) is None else _ColumnIterator)(iterable)
    if hasattr(type(iterable), "_stream"):
        return iterable._stream()  # type: ignore[no-any-return]
    method = users_method(iterable, "__iter__")
    if method and (_is_local_iterator(iterable) or not hasattr(iterable, "__next__")):
        source = upcalls.call(method, iterable)
        return UserIterator(source) if _is_local_iterator(source) else stream(source)
    source = iter(iterable)
    if source is not iterable:
        return SharedIterator(source)
    forbid("advances an iterator")
    return _ADOPTED.setdefault(ownership.current(), {}).setdefault(
        id(source), SharedIterator(source)
    )


def _sequences(value: Grouped) -> list[Any] | None:
    """The running examples' own lists, tuples or strings."""
    rows = value._column(active())
    return rows if rows is not None and SEQUENCES.issuperset(map(type, rows)) else None


def _is_local_iterator(iterator: Any) -> bool:
    return ownership.makers(iterator) is not None and users_method(iterator, "__next__") is not None


def needs_stream(value: Any) -> bool:
    """Whether the examples may get different items from this iterable, now or later."""
    if isinstance(value, (PerExample, Stream, LocalList)) or hasattr(type(value), "_stream"):
        return True
    if hasattr(type(value), "__next__"):
        forbid("advances an iterator")
        return id(value) in _ADOPTED.get(ownership.current() or Stream, ()) or _is_local_iterator(
            value
        )
    return users_method(changes.check_read(value), "__iter__") is not None


def to_list(iterable: Any) -> list[Any]:
    """`list(iterable)`."""
    if type(iterable) in (list, tuple, LocalList) or not needs_stream(iterable):
        return LocalList(changes.check_read(iterable))
    lanes = active()
    if type(iterable) is Grouped and (rows := _sequences(iterable)) is not None:
        journal.read_columns(rows, [places.WHOLE] * len(rows), lanes)
        return from_lists(dict(zip(lanes.ids.tolist(), map(list, rows), strict=True)), lanes)
    if type(iterable) is UnevenList and iterable._is_by_example():
        lists = iterable._lists(lanes)
        return from_lists({lane: lists[lane].copy() for lane in lanes.ids.tolist()}, lanes)
    if isinstance(iterable, Stream) and (items := iterable._forked()) is not None:
        return evened(items, lanes)
    source = iterable if hasattr(type(iterable), "_drain") else stream(iterable)
    return list_of_entries(source._drain(lanes), lanes)


def list_of_entries(entries: Entries, lanes: Lanes) -> list[Any]:
    """A list of the entries, for those of `lanes` that raised no error."""
    left = go_on(lanes)
    return sequence(entries if left is lanes else among(entries, left), left)


def as_tuple(items: list[Any]) -> Any:
    """A list that nothing else refers to, as a tuple."""
    if not isinstance(items, UnevenList):
        return tuple(items)
    return items._as(tuple) if isinstance(items._length(), Number) else tuple(iter(items))


def positions(iterable: Any, lanes: Lanes) -> Iterator[tuple[Lanes, Any]]:
    """The items of a loop, each with the lanes that get as far."""
    if isinstance(iterable, MaskedBatch):
        iterable = iterable.unbind(0)
    if isinstance(iterable, Grouped):
        entries = []
        for part, value in iterable._within(lanes):
            with running(part):
                entries += list(positions(value, part))
        iterable = UnevenList(entries, lanes)
    if not isinstance(iterable, (UnevenList, LocalList)):
        journal.read(iterable)
        return ((lanes, item) for item in changes.check_read(iterable))
    return _list_positions(iterable, lanes)


def _list_positions(items: Any, lanes: Lanes) -> Iterator[tuple[Lanes, Any]]:
    """Goes by index, since the loop's body may change the list, or make it uneven."""
    index, edits, entries = 0, None, []
    while not isinstance(items, UnevenList):
        if index >= len(items):
            return
        yield lanes, items[index]
        index += 1
    while True:
        if items._edits != edits:
            edits, entries = items._edits, items._aligned(lanes)
        if index >= len(entries):
            return
        yield entries[index]
        index += 1
