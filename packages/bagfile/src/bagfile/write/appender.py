"""The steps that extend one bag, whatever its files are written through."""

import abc
import contextlib
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bagfile.format import checksums
from bagfile.format.checksums import BLOCK, DATA, TABLE
from bagfile.format.layout import OpenBag
from bagfile.format.names import BagFiles, Layout
from bagfile.format.view import Stream
from bagfile.records import Records
from bagfile.storage.files import Buffer
from bagfile.storage.outputs import Output

STEP = 1 << 22
ENTRY = struct.Struct("<Q")
# The records that one write adds to a bag.
Batch = Sequence[bytes] | Records


class Tip(NamedTuple):
    """The committed end of a bag, with the partial blocks that the next hashes will cover."""

    records: int = 0
    nbytes: int = 0
    data_tail: bytes = b""
    table_tail: bytes = b""


def pack(tip: Tip, records: Batch) -> tuple[Buffer, bytes]:
    """Return the data and the table entries that add `records` at `tip`."""
    if isinstance(records, Records):
        joined, table = records.end_to_end(), records.sizes.cumsum()
        if len(table) and (table[-1] != len(joined) or records.sizes.min() < 0):
            raise ValueError("Some of the Records lie outside their buffer. Check their sizes.")
        return joined.data, (table + tip.nbytes).astype("<u8").tobytes()
    data = b"".join(records)
    if len(records) == 1:
        return data, ENTRY.pack(tip.nbytes + len(data))
    if len(records) < 64:
        ends = itertools.accumulate(map(len, records), initial=tip.nbytes)
        return data, struct.pack(f"<{len(records) + 1}Q", *ends)[8:]
    sizes = np.fromiter(map(len, records), np.int64, len(records))
    return data, (sizes.cumsum() + tip.nbytes).astype("<u8").tobytes()


def chunks(stream: Stream, start: int, stop: int) -> Iterator[memoryview]:
    """Read a long range in checked pieces."""
    return (stream.read(at, min(at + STEP, stop)) for at in range(start, stop, STEP))


class Appender(abc.ABC):
    """One bag's outputs. `layout` is the one that `finish` leaves it in."""

    data: Output
    index: Output
    sums: Output | None = None

    def __init__(self, files: BagFiles, layout: Layout) -> None:
        self.files = files
        self.layout = layout
        self.turn = 0  # The slot that flushes write. The other has the last sync.
        self._starts_empty = False

    @abc.abstractmethod
    def open(self, bag: OpenBag | None, records: int, with_sums: bool) -> Tip:
        """Open the outputs, to continue after the first `records` records of `bag`."""

    def has_leftovers(self, tip: Tip) -> bool:
        """Tell whether an unfinished write left data or entries after the tip that could go."""
        return False

    def drop_leftovers(self, tip: Tip, unless: Batch | None = None) -> None:  # noqa: B027
        """Remove everything after the tip, `unless` writing these records would only repeat it."""

    def write_data(self, tip: Tip, records: Batch) -> tuple[Tip, bytes]:
        """Write all that precedes the commit. Return the next tip and the table entries."""
        count, nbytes, data_tail, table_tail = tip
        data, table = pack(tip, records)
        self.data.write(data, nbytes)
        if not count:
            self._starts_empty = table[:8] == bytes(8)
        if self.sums:
            data_tail = self.hash(self.sums, DATA, nbytes, data_tail, data)
            table_tail = self.hash(self.sums, TABLE, 8 * count, table_tail, table)
        return Tip(count + len(records), nbytes + len(data), data_tail, table_tail), table

    def write_slot(self, tip: Tip) -> None:
        """Record a tip that the index has committed."""
        if self.sums:
            self.sums.write(checksums.pack_slot(*tip), checksums.SLOT_OFFSETS[self.turn])

    @staticmethod
    def hash(sums: Output, stream: int, size: int, tail: bytes, more: Buffer) -> bytes:
        """Store the hashes of the blocks that `more` completes, and return the new tail."""
        room = BLOCK - len(tail)
        if len(more) < room:
            return tail + more
        if len(more) < room + BLOCK:  # One block, as when each record is flushed.
            offset = checksums.hash_offset(stream, size // BLOCK)
            sums.write(checksums.digest(tail + more[:room]), offset)
            return bytes(more[room:])
        rest = memoryview(more)[room:]
        hashes = checksums.hash_blocks(tail + more[:room]) + checksums.hash_blocks(rest)
        first = size // BLOCK
        for start, stop in checksums.hash_ranges(stream, first, first + len(hashes) // 8):
            sums.write(hashes[: stop - start], start)
            hashes = hashes[stop - start :]
        return rest[len(rest) - len(rest) % BLOCK :].tobytes()

    def resume(self, bag: OpenBag | None, records: int) -> Tip:
        """Return the tip after a bag's first records, hashing those that had no checksums."""
        if bag is None:
            return Tip()
        view, nbytes, tails = bag.view(), bag.end_of(records), [b"", b""]
        self._starts_empty = records > 0 and bag.read_table(0, 8) == bytes(8)
        for number, stream, size in (DATA, view.data, nbytes), (TABLE, view.table, 8 * records):
            if self.sums:
                done = min(stream.hashes.size, size) // BLOCK * BLOCK if stream.hashes else 0
                for chunk in chunks(stream, done, size):
                    tails[number] = self.hash(self.sums, number, done, tails[number], chunk)
                    done += len(chunk)
        return Tip(records, nbytes, *tails)

    @property
    def leading_zero(self) -> bytes:
        """The zero that will start the sealed table, where it needs one.

        Readers drop a first entry of zero, so an empty first record needs one before it.
        """
        needed = self.layout == "tail-zero" or (self.layout == "tail" and self._starts_empty)
        return bytes(8 * needed)

    def sync(self, tip: Tip, with_index: bool = True) -> None:
        """Make the records up to a tip durable, and keep its slot until the next sync."""
        self.write_slot(tip)
        for output in self.data, self.index if with_index else None, self.sums:
            if output:
                output.sync()
        self.turn ^= 1

    def close(self) -> None:
        """Let go of the files, whatever state they are in."""
        with contextlib.ExitStack() as stack:
            for name in "sums", "index", "data":
                if output := getattr(self, name, None):
                    stack.callback(output.close)

    @abc.abstractmethod
    def finish(self, tip: Tip) -> None:
        """Leave the bag durable and in its final layout."""
