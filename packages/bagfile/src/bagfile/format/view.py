"""Reads of a bag's data and table that are right or raise. Every reader rests on these."""

from dataclasses import dataclass

import numpy as np

from bagfile.errors import CorruptBagError
from bagfile.format.checksums import BLOCK, Hashes, Read, digest
from bagfile.records import Ints
from bagfile.settings import limits

# The number of table entries in a block.
GROUP = BLOCK // 8
RESTORE = "Restore the bag and its side files from a copy."
SALVAGE = (
    "Or keep what is left, as after a loss of power: read with strict=False, or write with "
    "repair=True."
)


def check_size(size: int, name: object) -> None:
    """Refuse a record that is past the limit. Short ones skip looking the limit up."""
    if size > 1 << 16:
        limits.check("record_bytes", size, f"The size of a record of {name}")


@dataclass(frozen=True, slots=True)
class Stream:
    """A bag's data or its table, with the hashes of as much of it as has any."""

    name: object
    part: str
    fetch: Read
    hashes: Hashes | None

    def read(self, start: int, stop: int) -> memoryview:
        """Return a range in one fetch, after checking each block that it touches."""
        if start >= stop:
            return memoryview(b"")
        hashes = self.hashes if self.hashes and start < self.hashes.size else None
        first, last = start, stop
        if hashes:
            first, last = start - start % BLOCK, max(stop, min(stop + -stop % BLOCK, hashes.size))
        data = memoryview(self.fetch(first, last))
        if len(data) < last - first:
            raise CorruptBagError(
                f"{self.name} is cut short: its {self.part} should reach byte {last}. {RESTORE}"
            )
        if hashes and (at := hashes.first_damage(first, data[: hashes.size - first])) is not None:
            raise CorruptBagError(
                f"{self.name} is damaged: the block at byte {at} of its {self.part} does not match "
                f"its checksum in {hashes.name}. {RESTORE} If the bag was replaced on purpose, "
                "delete the checksum file."
            )
        return data[start - first : stop - first]

    def fingerprint(self, size: int) -> str:
        """Hash the last block of the first `size` bytes, to tell them from other bytes later."""
        start = max(size - 1, 0) // BLOCK * BLOCK
        stored = size and self.hashes and self.hashes.stored(start, size)
        return (stored or digest(self.fetch(start, size))).hex()


@dataclass(frozen=True, slots=True)
class View:
    """The first `records` records of a bag, which fill `nbytes` bytes."""

    data: Stream
    table: Stream
    records: int
    nbytes: int

    def bounds(self, first: int, stop: int) -> Ints:
        """Return where record `first` starts, then where each record before `stop` ends."""
        # Order is checked over whole blocks: the entry that looks sane may be the wrong one.
        low = max(first - 1, 0) // GROUP * GROUP
        high = min(stop + -stop % GROUP, self.records)
        ends = np.zeros(high - low + 1, np.uint64)
        ends[1:] = np.frombuffer(self.table.read(8 * low, 8 * high), "<u8")
        if ends[-1] > self.nbytes or (ends[1:] < ends[:-1]).any():
            raise CorruptBagError(
                f"{self.table.name} is damaged: the ends of records {low} to {high - 1} are out "
                f"of order, or lie past the {self.nbytes} bytes of data. {RESTORE}"
            )
        return ends[first - low : stop - low + 1].view(np.int64)

    def check_order(self) -> None:
        """Check the order of the whole table or, past 4 MiB, of 64 even samples of it.

        A sealed bag that is cut inside its table seems to have one that starts in its data.
        Each block may then be in order, while all point at the wrong records.
        """
        end, piece = 0, 16 * GROUP
        for first in range(0, self.records, max(piece, self.records // 64)):
            bounds = self.bounds(first, min(first + piece, self.records))
            if bounds[0] < end:
                raise CorruptBagError(
                    f"{self.table.name} is damaged or cut short: its table falls before record "
                    f"{first}. {RESTORE}"
                )
            end = bounds[-1]

    def read(self, first: int, stop: int) -> tuple[Ints, memoryview]:
        """Return the bounds and the bytes of some consecutive records."""
        try:
            bounds = self.bounds(first, stop)
            check_size(int(np.diff(bounds).max()), self.data.name)
            return bounds, self.data.read(int(bounds[0]), int(bounds[-1]))
        except CorruptBagError as error:
            which = f"record {first}" if stop == first + 1 else f"records {first} to {stop - 1}"
            raise CorruptBagError(f"Cannot read {which}: {error}") from None
