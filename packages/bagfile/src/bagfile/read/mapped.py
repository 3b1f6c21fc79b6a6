"""Read bags that are mapped or copied into memory, a batch at a time."""

import contextlib
import itertools
import math
import mmap
import threading
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from bagfile.errors import CorruptBagError
from bagfile.format.checksums import BLOCK, Read, read_from
from bagfile.format.layout import OpenBag
from bagfile.format.view import GROUP, Stream, View, check_size
from bagfile.read.arena import ALIGN, Arena, CannotMapError, aligned
from bagfile.read.bags import Bags
from bagfile.read.snapshot import Bag
from bagfile.records import GRID_WIDTH, Ints, Records, words_at
from bagfile.storage.concurrency import after_fork
from bagfile.storage.files import File
from bagfile.storage.filesystem import may_go_stale

# Data is checked in spans of 64 KiB, about what one page fault brings in, and tables in groups
# of 512 entries. A flag says that one is sound; in any other, records are checked one by one.
SPAN_BITS = ALIGN.bit_length() - 1
GROUP_BITS = GROUP.bit_length() - 1

_placing = threading.Lock()


def _reset_lock() -> None:
    global _placing
    _placing = threading.Lock()


after_fork(_reset_lock)


class Placed(NamedTuple):
    """A bag that is in the arena."""

    view: View
    ends: memoryview
    data_at: int
    group_at: int


def _starts(sizes: list[int], first: int = 0) -> list[int]:
    return list(itertools.accumulate(sizes, initial=first))


def _likely_width(bags: Sequence[Bag]) -> int:
    """Return the one size that all records could have, or 0."""
    width, rest = divmod(sum(bag.nbytes for bag in bags), sum(bag.records for bag in bags) or 1)
    return 0 if rest else width


def _hold(file: File, copy: bool) -> Read:
    """Keep a checksum file at hand, mapping it only if it is large."""
    if file.size > 4 * ALIGN:
        with contextlib.suppress(MemoryError, CannotMapError):
            arena = Arena(aligned(file.size), 1, writable=copy)
            return read_from(arena.bytes.data[slice(*arena.place(0, file, 0, file.size, copy))])
    return read_from(file.read(0, file.size))


class MappedBags(Bags):
    """Several bags in one arena. Each is mapped or copied there when it is first read.

    Once one turns out not to be mappable, all are read from what `otherwise` makes of them.
    """

    in_memory = True

    def __init__(
        self,
        bags: Sequence[Bag],
        copy: bool,
        otherwise: Callable[[Sequence[Bag]], Bags] | None = None,
    ) -> None:
        self.bags = bags
        self._otherwise = otherwise
        self._instead: Bags | None = None
        self._copy = copy
        # The size of every record, until a checked part of a table says otherwise.
        self._width = width = _likely_width(bags)
        # Space the bags so that such records all lie on one grid.
        pitch = math.lcm(width, ALIGN) if 0 < width <= GRID_WIDTH else ALIGN
        data_at = _starts([bag.nbytes + -bag.nbytes % pitch for bag in bags])
        # The spare room before the first table keeps "the entry before" inside the arena.
        self._table_room = _starts(
            [aligned(8 * bag.records) + ALIGN for bag in bags], data_at[-1] + ALIGN
        )
        self._arena = self._reserve(self._table_room[-1])
        self.memory = self._arena.memory
        self._data_at = np.array(data_at)
        self._table_at = np.zeros(len(bags), np.int64)
        self._entries = self._arena.bytes[: self._table_room[-1] & -8].view("<i8")
        self._tables_aligned = True
        self._group_at = np.array(_starts([-(-bag.records // GROUP) for bag in bags]))
        # Private, lazily zeroed pages: untouched flags cost nothing, and a fork gets its own.
        self.spans = mmap.mmap(-1, (data_at[-1] >> SPAN_BITS) + 1, access=mmap.ACCESS_COPY)
        self.groups = mmap.mmap(-1, int(self._group_at[-1]) + 1, access=mmap.ACCESS_COPY)
        self.spans[-1] = self.groups[-1] = 1
        self._span_flags = np.frombuffer(self.spans, np.bool_)
        self._group_flags = np.frombuffer(self.groups, np.bool_)
        for bag, (start, stop) in zip(bags, itertools.pairwise(data_at), strict=True):
            self._span_flags[aligned(start + bag.nbytes) >> SPAN_BITS : stop >> SPAN_BITS] = True
        self._all_spans = self._all_groups = False
        self._placed: list[Placed | None] = [None] * len(bags)

    def _reserve(self, size: int) -> Arena:
        return Arena(size, 2 * len(self.bags), writable=self._copy)

    @property
    def sound(self) -> bool:
        """Whether every block has been checked and passed."""
        return self._all_groups and self._all_spans

    def load(self) -> None:
        for number in range(len(self.bags)) if self._copy else ():
            self.place(number)

    def place(self, number: int) -> Placed:
        """Return a bag, after laying it into the arena if this is its first use."""
        if placed := self._placed[number]:
            return placed
        bag = self.bags[number]
        with _placing, bag.open() as files:
            if placed := self._placed[number]:
                return placed
            # A bag that has grown has hashes for whole blocks, so include the rest of ours.
            data_size = min(bag.nbytes + -bag.nbytes % BLOCK, files.nbytes)
            table_size = 8 * min(bag.records + -bag.records % GROUP, files.records)
            data_at, room = int(self._data_at[number]), self._table_room[number]
            data, table = slice(data_at, data_at + data_size), slice(room, room + table_size)
            view, table_at = self._lay(number, files, data, table)
            ends = self._arena.bytes.data[table_at : table_at + 8 * bag.records].cast("Q")
            self._table_at[number] = table_at
            self._tables_aligned &= table_at % 8 == 0
            placed = self._placed[number] = Placed(view, ends, data_at, int(self._group_at[number]))
            return placed

    def _lay(self, number: int, files: OpenBag, data: slice, table: slice) -> tuple[View, int]:
        """Fill two rooms of the arena. Return a view of them, and where the table starts."""
        arena, copy, start = self._arena, self._copy, files.table_at
        if not copy and may_go_stale(files.data.descriptor):
            raise CannotMapError(f"{files.data.name} is not safe to map.")
        data = slice(*arena.place(data.start, files.data, 0, data.stop - data.start, copy))
        stop = start + table.stop - table.start
        table = slice(*arena.place(table.start, files.table, start, stop, copy))
        memory, sums = arena.bytes.data, _hold(files.sums, copy) if files.sums else None
        view = self.bags[number].view(
            files, read_from(memory[data]), read_from(memory[table]), sums
        )
        return view, table.start

    def read(self, bag: int, record: int) -> bytes:
        if not (placed := self._placed[bag]):
            if self._instead:
                return self._instead.read(bag, record)
            return super().read(bag, record)
        _, ends, data_at, group_at = placed
        if self.groups[group_at + (record >> GROUP_BITS)]:
            start, stop = data_at + (ends[record - 1] if record else 0), data_at + ends[record]
            if self.spans.find(b"\0", start >> SPAN_BITS, (stop >> SPAN_BITS) + 1) < 0:
                return self.memory[start:stop]
        return super().read(bag, record)

    def parts(self, bags: Ints, records: Ints) -> list[tuple[int, Read]]:
        if self._instead:
            return self._instead.parts(bags, records)
        try:
            return list(map(self._part, bags.tolist(), records.tolist()))
        except CannotMapError:
            if not self._otherwise:
                raise
            self._instead = self._otherwise(self.bags)
            return self._instead.parts(bags, records)

    def _part(self, bag: int, record: int) -> tuple[int, Read]:
        at, end = self.place(bag).view.bounds(record, record + 1).tolist()
        data = self._data(bag)
        return end - at, lambda start, stop: data.read(at + start, at + stop)

    def _data(self, bag: int) -> Stream:
        return self.place(bag).view.data

    def take(self, bags: Ints | int, records: Ints) -> Records:
        if not self._all_groups:
            if self._instead:
                return self._instead.take(bags, records)
            groups = self._group_at[bags] + (records >> GROUP_BITS)
            if not self._group_flags[groups].all():
                try:
                    self._check_groups(groups, bags, records)
                except CannotMapError:
                    if not self._otherwise:
                        raise
                    self._instead = self._otherwise(self.bags)
                    return self._instead.take(bags, records)
        starts, sizes = self._bounds(bags, records)
        starts += self._data_at[bags]
        if not self._all_spans:
            return self._checked(starts, sizes, bags, records)
        return Records(self._arena.bytes, starts, sizes)

    def _checked(self, starts: Ints, sizes: Ints, bags: Ints | int, records: Ints) -> Records:
        """Return the records at these places of the arena, of which some may not be checked yet."""
        self._check_spans(starts, sizes, bags, records)
        return Records(self._arena.bytes, starts, sizes)

    def _bounds(self, bags: Ints | int, records: Ints) -> tuple[Ints, Ints]:
        """Return the start in its bag and the size of records whose entries have been checked."""
        if self._all_groups and (width := self._width):
            return records * width, np.full(len(records), width, np.int64)
        if self._tables_aligned:
            places = records + ((self._table_at[bags] >> 3) - 1)
            starts, ends = self._entries.take(places), self._entries[1:].take(places)
        else:
            entries = self._table_at[bags] + (records << 3)
            starts = words_at(self._arena.bytes, entries - 8).view(np.int64)
            ends = words_at(self._arena.bytes, entries).view(np.int64)
        starts *= records > 0
        ends -= starts
        return starts, ends

    def _check_groups(self, groups: Ints, bags: Ints | int, records: Ints) -> None:
        # Not np.unique, whose import of numpy.ma would delay a process's first read.
        new = np.array(sorted(set(groups[~self._group_flags[groups]].tolist())), np.int64)
        owners = np.searchsorted(self._group_at, new, "right") - 1
        for group, owner in zip(new.tolist(), owners.tolist(), strict=True):
            view, _, _, group_at = self.place(owner)
            first = (group - group_at) * GROUP
            with contextlib.suppress(CorruptBagError):
                bounds = view.bounds(first, min(first + GROUP, view.records))
                if self._width and (bounds[1:] - bounds[:-1] != self._width).any():
                    self._width = 0
                self.groups[group] = 1
        self._check_singly(~self._group_flags[groups], bags, records)
        self._all_groups = self.groups.find(b"\0") < 0

    def _check_spans(self, starts: Ints, sizes: Ints, bags: Ints | int, records: Ints) -> None:
        first, last = starts >> SPAN_BITS, (starts + sizes - 1) >> SPAN_BITS
        doubtful = self._doubtful(first, last, sizes)
        if not doubtful.any():
            return
        largest = int(sizes.argmax())
        owner = bags if isinstance(bags, int) else bags[largest]
        check_size(int(sizes[largest]), self.bags[owner].files.data)
        wanted = {*first[doubtful].tolist(), *last[doubtful].tolist()}
        for long in np.flatnonzero(doubtful & (sizes > ALIGN)):
            wanted.update(range(first[long], last[long]))
        new = np.array(sorted(span for span in wanted if not self.spans[span]), np.int64)
        owners = np.searchsorted(self._data_at, new << SPAN_BITS, "right") - 1
        for span, owner in zip(new.tolist(), owners.tolist(), strict=True):
            view, _, data_at, _ = self.place(owner)
            start = (span << SPAN_BITS) - data_at
            with contextlib.suppress(CorruptBagError):
                view.data.read(start, min(start + ALIGN, view.nbytes))
                self.spans[span] = 1
        self._check_singly(self._doubtful(first, last, sizes), bags, records)
        self._all_spans = self.spans.find(b"\0") < 0

    def _doubtful(self, first: Ints, last: Ints, sizes: Ints) -> np.typing.NDArray[np.bool_]:
        """Mark the records that touch a span which is not known to be sound."""
        doubtful = ~(self._span_flags[first] & self._span_flags[last]) & (sizes > 0)
        for long in np.flatnonzero(sizes > ALIGN).tolist():
            doubtful[long] = self.spans.find(b"\0", first[long], last[long] + 1) >= 0
        return doubtful

    def _check_singly(
        self, which: np.typing.NDArray[np.bool_], bags: Ints | int, records: Ints
    ) -> None:
        """Raise for a record that damage reaches; those merely near it pass."""
        for at in np.flatnonzero(which).tolist():
            bag, record = bags if isinstance(bags, int) else int(bags[at]), int(records[at])
            self.place(bag).view.read(record, record + 1)
