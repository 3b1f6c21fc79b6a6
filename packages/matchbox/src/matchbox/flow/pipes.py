"""Streams that are made from other streams: mapping, filtering, chaining and zipping."""

from collections.abc import Callable, Iterator
from typing import Any

from matchbox.flow.streams import Pulled, Stream, gathered, stream
from matchbox.state.lanes import Lanes
from matchbox.state.raising import attempt, raise_in, survivors
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Entries


class Mapped(Stream):
    """`func` of each item. If `sifts`, it gives an entry for the examples that keep the item."""

    def __init__(self, source: Stream, func: Callable[[Any], Any], sifts: bool = False) -> None:
        super().__init__()
        self._source, self._func, self._sifts = source, func, sifts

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
        return gathered(found, lanes)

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
                current += [(part, inner)] if part else []
            self._current = current
            if left := survivors(left):
                left, inner = self._source.pull(left)
                self._current += inner._within(left) if type(inner) is Grouped else [(left, inner)]
        return gathered(found, lanes)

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
