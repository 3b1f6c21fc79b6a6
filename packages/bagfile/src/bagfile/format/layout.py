"""Open a bag's files, tell its layout, and measure what it has committed."""

import bisect
import contextlib
import errno
from typing import Any, NamedTuple, Self

import numpy as np

from bagfile.errors import CorruptBagError
from bagfile.format import checksums
from bagfile.format.checksums import Hashes, Read, Slot
from bagfile.format.names import FOLDER_LOCK, BagFiles, Layout
from bagfile.format.recovery import Remains
from bagfile.format.view import RESTORE, SALVAGE, Stream, View
from bagfile.storage import AnyPath, file_size, open_file
from bagfile.storage.files import File


class RemoteLayout(NamedTuple):
    """What a look at a remote bag found, so that reading it needs no second look."""

    slot: Slot | None
    table: AnyPath
    table_at: int
    versions: tuple[Any, ...]  # Of the data, the table and the checksums.


def _open_together(files: BagFiles) -> dict[AnyPath, File | None]:
    """Open all the files that a remote bag may have in one round trip."""
    heads = {files.data: 0, files.sums: checksums.HEAD}
    if files.layout in (None, "idx"):
        heads |= {files.index: 0} if files.layout else {files.index: 0, files.limits: 0}
    heads.pop(None, None)
    found = files.storage.open_together(heads)
    # A bucket that may not be listed refuses what is missing. Checksums show if an index is.
    optional = not files.layout and isinstance(found.get(files.sums), File)
    for path, result in found.items():
        if isinstance(result, PermissionError) and (path is files.data or not optional):
            raise result
    return {path: each if isinstance(each, File) else None for path, each in found.items()}


class OpenBag:
    """A bag's open files, and what they held at one moment. One thread at a time may use it.

    A writer extends the data, then the table, then the checksums, so they are measured in the
    opposite order. Unless `strict`, files that are cut short give the records that are left,
    and so do files that lost what was not synced. Finding that takes a `scan`, so a later look
    at the bag can be given its result instead: `recovered`, the slot before the loss.
    """

    layout: Layout
    records: int
    nbytes: int
    data: File
    table: File
    table_at = 0

    def __init__(
        self, files: BagFiles, strict: bool = True, scan: bool = True, recovered: Slot | None = None
    ) -> None:
        self._files, self._scan, self.recovered = files, scan, recovered
        # A writer that seals or repairs the bag can swap files between two of our looks.
        for tries_left in (2, 1, 0):
            self._open = contextlib.ExitStack()
            try:
                self._measure(strict)
                return
            except BaseException as error:
                self.close()
                if not (tries_left and isinstance(error, CorruptBagError)):
                    raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._open.close()

    def _optional(self, source: AnyPath | bytes | None) -> File | None:
        file = (
            self._opened[source] if self._opened and source in self._opened else open_file(source)
        )
        if file:
            self._open.callback(file.close)
        return file

    def _measure(self, strict: bool) -> None:
        files = self._files
        self._opened = _open_together(files) if files.storage.remote else {}
        self.sums = self._optional(files.sums)
        self.slots: dict[int, Slot] = {}
        if self.sums:
            header = self.sums.read(0, checksums.HEADER)
            if not strict and not any(header):  # The file was never synced.
                header = checksums.empty_file()
            self.slots = checksums.parse_slots(header, self.sums.name)
        self.slot = max(self.slots.values(), default=None)
        may_have_index = files.layout in (None, "idx")
        index = self._optional(files.index) if may_have_index else None
        self.data = self._required(files.data)
        if may_have_index and not index:
            if index := self._optional(files.index):
                self.data = self._required(files.data)  # A writer has just unsealed the bag.
            else:
                index = self._optional(files.limits)
        if files.layout == "idx" and not index:
            index = self._required(files.index)
        if index and not self._is_stray(index):
            self._measure_index(index, strict)
        else:
            if index:
                index.close()  # A writer removes it, which Windows refuses while it is open.
            self._measure_tail(strict)

    def _required(self, source: AnyPath | bytes | None) -> File:
        file = self._optional(source)
        if file is None:
            raise FileNotFoundError(errno.ENOENT, "A file of the bag is missing", str(source))
        return file

    def _is_stray(self, index: File) -> bool:
        """Tell whether this index stands beside a sealed bag that it does not belong to."""
        if not self.data.size or self._files.layout == "idx":
            return False
        if index.size:  # It may be that of another bag with the same stem.
            if self.data.name.endswith(".bag") or not (tail := self._find_tail()):
                return False
            return _entry(index, max(index.size // 8 * 8 - 8, 0)) not in (self.data.size, tail[0])
        # Granular 0.24 leaves an empty one. So does our writer, until its first commit.
        if file_size(self._files.lock):
            return False
        return self.slot.records > 0 if self.slot else self._find_tail() is not None

    def _measure_index(self, index: File, strict: bool) -> None:
        self.layout, self.table, entries = "idx", index, index.size // 8
        if self.sums and self.sums.descriptor is not None and entries > 0:
            self.sums.measure()  # A writer may have added hashes since it was opened.
        if not strict and self._drop_lost():
            return

        def end(records: int) -> int:
            return _entry(index, 8 * records - 8) if records > 0 else 0

        self.records, self.nbytes = checked = self.slot[:2] if self.slot else (0, 0)
        fault = None
        if entries > self.records:
            # Nothing vouches for the last entry, yet a writer would cut the data off there.
            last = end(entries)
            # A zero may be the last of many, as a loss of power can leave.
            earlier = [entries - 1] if last else [1 << bit for bit in range(entries.bit_length())]
            if last < max(self.nbytes, *map(end, earlier)):
                fault = f"{index.name} is damaged: its last entries are out of order"
            self.records, self.nbytes = entries, last
        for file, size in (index, 8 * self.records), (self.data, self.nbytes):
            if file.size < size:
                fault = (
                    f"{file.name} should have {size} bytes for {self.records} records, but it has "
                    f"{file.size}"
                )
        if fault and strict:
            raise CorruptBagError(f"{fault}. {RESTORE} {SALVAGE}")
        if fault:
            known = range(min(checked[0], entries) + 1)
            self.records = bisect.bisect_right(known, self.data.size, key=end) - 1
            self.records += _count_in_order(index, self.records, end(self.records), self.data.size)
            self.nbytes = end(self.records)
        # A folder's bags depend on each other, so only all of them together can drop records.
        if not strict or getattr(self._files.lock, "name", None) != FOLDER_LOCK:
            self._drop_zeroed(strict)
        if not strict:
            self._trust_whole_blocks(always=fault is not None)

    def _drop_lost(self) -> bool:
        """Stop before the first record since the last sync that is lost. Tell if we did."""
        if not (self.sums and self.slot):
            return False
        remains, synced = Remains(self.data, self.table, self.sums), min(self.slots.values())
        if self._scan and synced != self.slot and remains.holds(synced):
            arrived = remains.arrived(synced, self.slot)
            self.recovered = None if arrived == self.slot else arrived
        if not (self.recovered and remains.holds(self.recovered)):
            return False
        self.slot = self.recovered
        self.records, self.nbytes = self.slot[:2]
        return True

    def _drop_zeroed(self, strict: bool) -> None:
        """Leave out records that our writer committed after its last slot, if they seem lost."""
        if not (self.sums and self.slot and self.records > self.slot.records):
            return
        if not file_size(self._files.lock):
            return  # Another program added them.
        remains, (records, nbytes) = Remains(self.data, self.table, self.sums), self.slot[:2]
        # Zeroed entries are out of order, or else seem to be empty records at the very start.
        if remains.end(records + 1):
            records += _count_in_order(self.table, records, nbytes, self.nbytes)
        if records < self.records:
            if strict and self.nbytes:
                raise self._lost(remains.end(records))
            self.records, self.nbytes = records, remains.end(records)
        if self._scan and (at := remains.first_zeros(self.slot, self.records)) is not None:
            # Zeros in the last block may be a flush that a kill kept from returning.
            if strict and at < self.nbytes - self.nbytes % checksums.BLOCK:
                raise self._lost(at)
            self.records = remains.records_within(at, self.slot.records, self.records)
            self.nbytes = remains.end(self.records)

    def require_arrived(self) -> None:
        """Check all that was not synced, before a writer that was not told to repair goes on."""
        if self.layout == "idx":
            if self._drop_lost():
                raise self._lost(self.nbytes)
            self._drop_zeroed(strict=True)

    def _lost(self, at: int) -> CorruptBagError:
        message = (
            f"{self.data.name} is damaged: its records from byte {at} on were never synced, and "
            f"not all of them reached the disk. {RESTORE} {SALVAGE}"
        )
        if not self.recovered:
            message += f" If another program added them after a kill, delete {self._files.lock}."
        return CorruptBagError(message)

    def _trust_whole_blocks(self, always: bool) -> None:
        """Give up the hashes that are lost, or whose blocks are only partly there."""
        if self.slot and self.sums:
            left = checksums.whole_blocks(self.slot, self.records, self.nbytes, self.sums.size)
            lost = max(self.slot.nbytes - left.nbytes, 8 * (self.slot.records - left.records))
            if always or lost >= checksums.BLOCK:
                self.slot = left

    def _find_tail(self) -> tuple[int, int] | None:
        """Return the offset and the number of entries of a table at the end of the data."""
        size = self.data.size
        if size < 8:
            return None if size else (0, 0)
        nbytes = _entry(self.data, size - 8)
        if nbytes > size - 8 or (size - nbytes) % 8 or _entry(self.data, nbytes) > nbytes:
            return None
        return nbytes, (size - nbytes) // 8

    def _measure_tail(self, strict: bool) -> None:
        data, slot = self.data, self.slot
        extra = data.size - slot.nbytes - 8 * slot.records if slot else None
        if slot and extra in (0, 8):
            # The checksums locate the table, so one damaged entry does not hide all of it.
            zero, self.nbytes, self.records = extra == 8, slot.nbytes, slot.records
        elif slot and not strict and 8 <= data.size - slot.nbytes < 8 * slot.records:
            zero = _entry(data, slot.nbytes) == 0
            self.layout = "tail-zero" if zero else "tail"
            self.table, self.table_at = data, slot.nbytes + 8 * zero
            self.records = (data.size - self.table_at) // 8
            self.nbytes = min(_entry(data, self.table_at + 8 * self.records - 8), slot.nbytes)
            self._trust_whole_blocks(always=True)
            return
        elif (tail := self._find_tail()) and (
            not slot or (tail[0] >= slot.nbytes and tail[1] > slot.records)
        ):
            self.nbytes, entries = tail
            zero = entries > 0 and self._files.layout != "tail" and _entry(data, self.nbytes) == 0
            if self._files.layout == "tail-zero" and not zero:
                raise CorruptBagError(f"The table of {data.name} does not start with a zero.")
            self.records = entries - zero
        else:
            wanted = f" ({data.size - extra} with its table)" if extra else ""
            raise CorruptBagError(
                f"{data.name} has {data.size} bytes{wanted}, with no table of records at their "
                "end and no index file beside it: it is cut short, lacks its .idx file, or is "
                f"not a bag. {RESTORE}"
            )
        self.layout = "tail-zero" if zero else "tail"
        self.table, self.table_at = data, self.nbytes + 8 * zero

    @property
    def table_is_a_guess(self) -> bool:
        """Whether only the file's last bytes say where the table is."""
        return self.layout != "idx" and not self.slot

    def seen(self) -> RemoteLayout:
        """Describe a remote bag."""
        versions = self.data.version, self.table.version, self.sums.version if self.sums else None
        return RemoteLayout(self.slot, self.table.path, self.table_at, versions)

    def read_data(self, start: int, stop: int) -> bytes:
        """Return unchecked bytes of the data."""
        return self.data.read(start, stop)

    def read_table(self, start: int, stop: int) -> bytes:
        """Return unchecked bytes of the table."""
        return self.table.read(self.table_at + start, self.table_at + stop)

    def end_of(self, records: int) -> int:
        """Return how many bytes the first `records` records fill."""
        if records == self.records:
            return self.nbytes
        return int(self.view().bounds(records - 1, records)[1]) if records else 0

    def view(
        self, data: Read | None = None, table: Read | None = None, sums: Read | None = None
    ) -> View:
        """Return checked access to the files, or to the copies of them that are given."""
        hashes = [
            Hashes(self.sums.name, sums or self.sums.read, self.slot, stream)
            if self.sums and self.slot
            else None
            for stream in (checksums.DATA, checksums.TABLE)
        ]
        return View(
            Stream(self.data.name, "data", data or self.data.read, hashes[0]),
            Stream(self.table.name, "table", table or self.read_table, hashes[1]),
            self.records,
            self.nbytes,
        )


def _entry(file: File, offset: int) -> int:
    return int.from_bytes(file.read(offset, offset + 8), "little")


def _count_in_order(index: File, first: int, end: int, limit: int) -> int:
    """Count the entries from `first` on that rise from `end` without passing `limit`."""
    for start in range(8 * first, index.size // 8 * 8, 1 << 20):
        piece = index.read(start, start + (1 << 20))
        ends = np.frombuffer(end.to_bytes(8, "little") + piece, "<u8", len(piece) // 8 + 1)
        if len(bad := np.flatnonzero((ends[1:] < ends[:-1]) | (ends[1:] > limit))):
            return start // 8 - first + int(bad[0])
        end = int(ends[-1])
    return index.size // 8 - first
