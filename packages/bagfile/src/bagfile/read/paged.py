"""Read local bags that cannot all be mapped, by copying the parts that are read into an arena.

A part that is there is then read exactly as fast as a mapped one. `Records` point into the arena,
so no part ever leaves it: once the copies fill their room, other records come from their files.
"""

import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from bagfile.errors import CorruptBagError
from bagfile.format.checksums import BLOCK, Read, read_from
from bagfile.format.layout import OpenBag
from bagfile.format.view import Stream, View, check_size
from bagfile.read.arena import ALIGN, Arena, CannotMapError
from bagfile.read.mapped import SPAN_BITS, MappedBags
from bagfile.read.ranged import MAX_IDLE_BAGS, OpenBags
from bagfile.read.snapshot import Bag
from bagfile.records import Ints, Records, join_padded
from bagfile.storage import local_path
from bagfile.storage.files import File
from bagfile.storage.filesystem import may_go_stale

# The copies of data that a process keeps, apart from small files. Tables are always kept.
MAX_COPIED = 1 << 30
# A file of this size is not worth a mapping.
_SMALL = 1 << 14


class _Copied:
    """Counts the bytes that one reader has copied, and those of all that are alive."""

    total = own = 0

    def add(self, size: int) -> None:
        self.own += size
        _Copied.total += size

    def __del__(self) -> None:
        type(self).total -= self.own


def _identity(descriptor: int) -> tuple[int, int, int]:
    found = os.fstat(descriptor)
    return found.st_ino, found.st_size, found.st_mtime_ns


def _shortcut(file: File, offset: int, otherwise: Read) -> Read:
    """Read a file without opening and measuring its whole bag, for as long as it is unchanged."""
    if file.descriptor is None:
        return otherwise
    name, identity = file.name, _identity(file.descriptor)

    def read(start: int, stop: int) -> bytes | memoryview:
        with contextlib.suppress(OSError):
            descriptor = os.open(name, os.O_RDONLY)
            try:
                found = os.pread(descriptor, stop - start, offset + start)
                if len(found) == stop - start and _identity(descriptor) == identity:
                    return found
            finally:
                os.close(descriptor)
        return otherwise(start, stop)

    return read


def _read_sums(bag: OpenBag, start: int, stop: int) -> bytes:
    return bag.sums.read(start, stop) if bag.sums else b""


class PagedBags(MappedBags):
    """Maps large files while mappings last, copies small ones, and copies the rest in parts."""

    def __init__(self, bags: Sequence[Bag]) -> None:
        super().__init__(bags, copy=False)
        self._files, self._copied = OpenBags(bags), _Copied()
        self._nbytes = sum(bag.nbytes for bag in bags)
        # The data of the bags that are copied in parts, read past the arena.
        self._direct: dict[int, Stream] = {}
        self._in_parts = np.zeros(len(bags), np.bool_)

    def _reserve(self, size: int) -> Arena:
        return Arena(size, 0, writable=True)

    def _lay(self, number: int, files: OpenBag, data: slice, table: slice) -> tuple[View, int]:
        # The functions made here must not refer to `self`, which would then be freed late.
        opened, copied, arena = self._files, self._copied, self._arena
        many = len(self.bags) > MAX_IDLE_BAGS and local_path(files.data.path)

        def direct(file: File, offset: int, fetch: Callable[[OpenBag, int, int], bytes]) -> Read:
            def read(start: int, stop: int) -> bytes:
                return opened.use(number, lambda bag: fetch(bag, start, stop))

            return _shortcut(file, offset, read) if many else read

        def lay(file: File, offset: int, room: slice, fetch: Read) -> tuple[int, Read, bool]:
            size = room.stop - room.start
            small = size <= _SMALL
            if small or not (file.descriptor is None or may_go_stale(file.descriptor)):
                with contextlib.suppress(CannotMapError):
                    at, end = arena.place(room.start, file, offset, offset + size, small)
                    return at, read_from(arena.bytes.data[at:end]), True

            def copy(start: int, stop: int) -> bytes | memoryview:
                found = fetch(start, min(stop, size))
                arena.memory[room.start + start : room.start + start + len(found)] = found
                copied.add(len(found) * (room is data))
                return found

            return room.start, copy, False

        fetch_table = direct(files.table, files.table_at, OpenBag.read_table)
        table_at, read_table, _ = lay(files.table, files.table_at, table, fetch_table)
        fetch_data = direct(files.data, 0, OpenBag.read_data)
        _, read_data, whole = lay(files.data, 0, data, fetch_data)
        sums = files.sums
        held = sums.read(0, sums.size) if sums and sums.size <= _SMALL else b""
        read_sums = direct(sums, 0, _read_sums) if sums and not held else read_from(held)
        view = self.bags[number].view(files, read_data, read_table, read_sums)
        if not whole:
            self._direct[number] = replace(view.data, fetch=fetch_data)
            self._in_parts[number] = True
        return view, table_at

    def _data(self, bag: int) -> Stream:
        return self._direct.get(bag) or super()._data(bag)

    def _checked(self, starts: Ints, sizes: Ints, bags: Ints | int, records: Ints) -> Records:
        absent = self._in_parts[bags] & self._doubtful(
            starts >> SPAN_BITS, (starts + sizes - 1) >> SPAN_BITS, sizes
        )
        wanted = int(sizes[absent].sum()) + ALIGN * int(absent.sum())
        # Large keys leave a quarter of the room to small ones, which gain the most from it.
        room = MAX_COPIED if self._nbytes <= MAX_COPIED // 4 else MAX_COPIED * 3 // 4
        if not wanted or min(wanted, self._nbytes - self._copied.own) <= room - _Copied.total:
            return super()._checked(starts, sizes, bags, records)
        owners, here = np.broadcast_to(bags, records.shape), ~absent
        parts = [
            super()._checked(starts[here], sizes[here], owners[here], records[here]).join().data
        ]
        places, filled = np.empty_like(starts), len(parts[0])
        places[here] = np.cumsum(sizes[here]) - sizes[here]
        rows = np.flatnonzero(absent)
        rows = rows[np.argsort(starts[rows])]
        lows = starts[rows] - self._data_at[owners[rows]]
        highs = lows + sizes[rows]
        check_size(int(sizes.max()), self.bags[owners[sizes.argmax()]].files.data)
        # Records that are no further apart than a block are read together.
        apart = (np.diff(owners[rows]) != 0) | (lows[1:] - highs[:-1] >= BLOCK)
        firsts = np.flatnonzero(np.concatenate([[True], apart]))
        counts = np.diff(firsts, append=len(rows))
        runs = owners[rows[firsts]], lows[firsts], highs[firsts + counts - 1]
        try:
            spans = zip(*(each.tolist() for each in runs), strict=True)
            parts += [self._direct[bag].read(low, high) for bag, low, high in spans]
        except CorruptBagError:
            self._check_singly(absent, bags, records)  # This names the record.
            raise
        lengths = runs[2] - runs[1]
        places[rows] = lows + np.repeat(filled + np.cumsum(lengths) - runs[2], counts)
        return Records(join_padded(parts), places, sizes)
