"""Find how much of a bag reached the disk before a loss of power.

What was written after the last sync may be missing or zeros, in any file and at any place.
"""

import bisect
from collections.abc import Iterator
from dataclasses import dataclass

from bagfile.format import checksums
from bagfile.format.checksums import BLOCK, DATA, TABLE, Slot, digest
from bagfile.storage.files import File

_STEP = 1 << 22
_SECTOR = 512
_ZEROS = bytes(8)


@dataclass(frozen=True)
class Remains:
    """The files of a bag in the `idx` layout."""

    data: File
    table: File
    sums: File

    def holds(self, slot: Slot) -> bool:
        """Tell whether the data and the table both end as a slot says."""
        whole = self.data.size >= slot.nbytes and self.table.size >= 8 * slot.records
        return whole and self._slot(slot.records, slot.nbytes) == slot

    def arrived(self, synced: Slot, latest: Slot) -> Slot:
        """Return a slot for the records before the first that was lost between these two."""
        nbytes = self._first_loss(DATA, synced.nbytes, latest.nbytes, latest.data_tail)
        entries = self._first_loss(TABLE, 8 * synced.records, 8 * latest.records, latest.table_tail)
        if (nbytes, entries) == (latest.nbytes, 8 * latest.records):
            return latest
        records = self.records_within(nbytes, synced.records, entries // 8)
        return self._slot(records, self.end(records))

    def first_zeros(self, latest: Slot, records: int) -> int | None:
        """Return where the data seems to be zeroed, among records that no slot covers.

        The slot for them may be what was lost, so only hashes of whole blocks can clear them.
        """
        stop = self.end(records)
        for at, block, _ in self._mismatches(DATA, latest.nbytes, stop, b""):
            for sector in range(at, min(at + BLOCK, stop), _SECTOR):
                low, high = max(sector, latest.nbytes), min(sector + _SECTOR, stop)
                zeros = low + len(block[low - at : high - at].rstrip(b"\0"))
                # Whole blocks with no hash may be another program's, and need a clearer sign.
                if high - zeros < (1 if at + BLOCK > stop else len(_ZEROS)):
                    continue
                # A sector that is out of date has zeros from where a flush began to its end.
                began = self.end(self.records_within(high - 1, latest.records, records))
                if zeros <= max(low, began):
                    return zeros
        return None

    def end(self, records: int) -> int:
        """Return how many bytes the first records fill, unchecked."""
        entry = self.table.read(8 * records - 8, 8 * records) if records else b""
        return int.from_bytes(entry, "little")

    def records_within(self, nbytes: int, least: int, most: int) -> int:
        """Count the records that end within `nbytes`."""
        return bisect.bisect_right(range(most + 1), nbytes, least + 1, key=self.end) - 1

    def _slot(self, records: int, nbytes: int) -> Slot:
        sizes = (self.data, nbytes), (self.table, 8 * records)
        return Slot(records, nbytes, *(digest(f.read(n - n % BLOCK, n)) for f, n in sizes))

    def _first_loss(self, stream: int, start: int, stop: int, tail: bytes) -> int:
        for at, block, stored in self._mismatches(stream, start, stop, tail):
            # A flipped bit amid sound blocks is damage, and no reason to drop what follows it.
            if (
                not start < at < stop - BLOCK
                or len(block) < BLOCK
                or _ZEROS in block
                or (stream == DATA and not block[-1])
                or not stored[7:].strip(b"\0")
            ):
                return max(at, start)
        return stop

    def _mismatches(
        self, stream: int, start: int, stop: int, tail: bytes
    ) -> Iterator[tuple[int, bytes, bytes]]:
        """Yield the offset, bytes and stored hash of each block in a range that fails its hash."""
        file = self.table if stream == TABLE else self.data
        for first in range(start - start % BLOCK, stop, _STEP) if start < stop else ():
            last = min(first + _STEP, stop)
            piece, ranges = file.read(first, last), (stream, first // BLOCK, last // BLOCK)
            hashes = b"".join(
                self.sums.read(low, high).ljust(high - low, b"\0")
                for low, high in checksums.hash_ranges(*ranges)
            )
            for number, at in enumerate(range(first, last, BLOCK)):
                block = piece[at - first : at - first + BLOCK]
                if digest(block) != (stored := hashes[8 * number : 8 * number + 8] or tail):
                    yield at, block, stored
