"""Append rows to several bags so that each row is committed in all of them or in none."""

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from bagfile.format.layout import OpenBag
from bagfile.format.names import BagFiles, Layout
from bagfile.records import Records
from bagfile.storage import AnyPath, file_size, remove_drafts, sync_folder
from bagfile.storage.concurrency import after_fork
from bagfile.storage.locks import FileLock
from bagfile.write import single_row
from bagfile.write.appender import Appender, Batch, Tip
from bagfile.write.local import LocalAppender
from bagfile.write.stream import StreamAppender

# Rows that were appended without a flush are written once they fill this much.
BUFFER_BYTES = 1 << 18
# A writer syncs after this much, which bounds what has to be checked after a crash.
SYNC_BYTES = 1 << 30


def _by_bag(rows: list[Any]) -> Sequence[Sequence[bytes]]:
    """Turn rows into each bag's new records."""
    if type(rows[0]) is bytes:
        return [rows]
    columns = zip(*rows, strict=True)
    return [[*itertools.chain(*each)] if type(each[0]) is list else each for each in columns]


def _refuse_leftovers(bag: OpenBag | None, records: int) -> None:
    """Refuse a bag in which another program has written more than `records` whole records."""
    if not bag or bag.layout != "idx":
        return
    # Part of an index entry shows that a write was cut off, but only for its own data.
    unindexed = bag.data.size > bag.nbytes and not bag.table.size % 8
    if unindexed or bag.records > records:
        raise ValueError(
            f"{bag.data.name} holds uncommitted data from record {records} on. If another program "
            "was killed while it wrote that, pass repair=True to drop it. Otherwise an .idx file "
            "is cut short: restore that from a copy."
        )


_open_writers: "weakref.WeakSet[GroupWriter]" = weakref.WeakSet()


def _disown() -> None:
    for writer in _open_writers:
        writer.room, writer.inherited, writer.mutex = -1, True, threading.RLock()


after_fork(_disown)


class GroupWriter:
    """The write protocol: all data, then all indexes, then all checksum slots.

    A row has an item for each bag: a record or, if not `aligned`, maybe a list of records. The
    rows of a lone bag may instead be its records themselves.

    Args:
        files: The bags. They share one lock.
        layout: The layout to leave them in. None keeps that of a bag that exists.
        aligned: Whether each row has one record in each bag, so that the shortest gives the
            length. If not, the last bag has one record a row, and is committed last.
        must_exist: Refuse to create a bag.
        checksums: Give a bag that has no checksum file one.
        repair: Drop what another program, or a loss of power, left half written. Else refuse it.
        length: Given once the bags are locked, the number of rows to keep if not `aligned`.
        like: A local file whose permissions new bags get.
    """

    def __init__(
        self,
        files: Sequence[BagFiles],
        layout: Layout | None,
        *,
        aligned: bool = True,
        must_exist: bool = False,
        checksums: bool = True,
        repair: bool = False,
        length: Callable[[], int] | None = None,
        like: AnyPath = None,
    ) -> None:
        self.rows: list[Any] = []
        # How many more bytes may wait in `rows`. Below zero once no more may be added.
        self.room = BUFFER_BYTES
        self.closed = self.inherited = False
        self._finalizer: weakref.finalize[..., object] | None = None
        self.mutex = threading.RLock()
        self._like = like
        self._unsynced = 0
        self._aligned = aligned
        self._bags: list[Appender] = []
        self._torn = False  # Whether a failed write may have left bytes past the tips.
        local = files[0].storage.local_path(files[0].data)
        self._folder = local.parent if local else None
        self._lock = FileLock(files[0].lock) if local else None
        try:
            with contextlib.ExitStack() as stack:
                found = [self._inspect(each, must_exist, not repair, stack) for each in files]
                for bag in found:
                    if bag and not repair:
                        bag.require_arrived()
                counts = [bag.records if bag else 0 for bag in found]
                if aligned:
                    counts = [min(counts)] * len(counts)
                elif length:
                    counts[-1] = length()
                self._claim_leftovers(files, found, counts, repair)
                self._open(files, found, counts, layout, checksums)
        except BaseException:
            self._release(finished=False)
            raise
        _open_writers.add(self)

    def close_with(self, owner: object) -> None:
        """Close when `owner` is freed or the process exits, if that has not happened before."""
        self._finalizer = weakref.finalize(owner, self.close)

    def _inspect(
        self, files: BagFiles, must_exist: bool, strict: bool, stack: contextlib.ExitStack
    ) -> OpenBag | None:
        """Open a bag as it is. Return None if there is none yet."""
        if must_exist:
            return stack.enter_context(OpenBag(files, strict))
        indexed = files.index is not None and files.index.exists()
        if not file_size(files.data) and not (indexed and file_size(files.index)):
            if self._lock:  # Checksums outlive a sealed bag that was deleted to start again.
                files.sums.unlink(missing_ok=True)
            return None
        try:
            return stack.enter_context(OpenBag(files, strict))
        except FileNotFoundError:
            raise FileExistsError(
                f"{files.index} belongs to {files.data}, which is missing. Put that back, or "
                "delete the .idx and .sum files too to start again."
            ) from None

    def _claim_leftovers(
        self,
        files: Sequence[BagFiles],
        found: list[OpenBag | None],
        counts: list[int],
        repair: bool,
    ) -> None:
        """Make sure that what lies past the last whole row is ours to drop, and mark the lock."""
        if not self._lock:
            return
        if not (self._lock.marked or repair):
            for bag, count in zip(found, counts, strict=True):
                _refuse_leftovers(bag, count)
        for each, bag in zip(files, found, strict=True):
            if bag and bag.layout != "idx" and not file_size(each.index):
                each.index.unlink(missing_ok=True)  # Beside our mark, a stray one would count.
        self._lock.mark()
        paths = [path for each in files for path in (each.data, each.index, each.sums)]
        remove_drafts(self._folder, (path.name for path in paths))

    def _open(
        self,
        files: Sequence[BagFiles],
        found: list[OpenBag | None],
        counts: list[int],
        layout: Layout | None,
        checksums: bool,
    ) -> None:
        self.tips: list[Tip] = []
        for each, bag, count in zip(files, found, counts, strict=True):
            kept = bag.layout if bag and (not layout or bag.layout == "tail-zero") else None
            wanted = kept or layout or "idx"
            appender = (
                LocalAppender(each, wanted, self._like)
                if self._lock
                else StreamAppender(each, wanted)
            )
            self._bags.append(appender)
            self.tips.append(appender.open(bag, count, checksums))
        self.committed = counts[-1]
        local = [bag for bag in self._bags if isinstance(bag, LocalAppender)]
        self._single_row_bags = local if self._aligned and single_row.AVAILABLE else []
        self._drop_leftovers()

    def __len__(self) -> int:
        return self.committed + len(self.rows)

    @property
    def size(self) -> int:
        """The bytes of the records and their tables, with those not yet flushed."""
        zeros = sum(len(bag.leading_zero) for bag in self._bags)
        waiting = BUFFER_BYTES - self.room if self.rows else 0
        return waiting + zeros + sum(t.nbytes + 8 * t.records for t in self.tips)

    def check_open(self) -> None:
        """Raise unless this process may write."""
        if self.closed:
            raise ValueError("This writer is closed.")
        if self.inherited:
            raise ValueError("A writer cannot be used after a fork. Open one in this process.")

    def append(self, row: Any, nbytes: int, flush: bool) -> int:
        """Add a row and return its index. If a write fails, the row is not added."""
        with self.mutex:
            if self.closed or self.inherited:
                self.check_open()
            if self._unsynced > SYNC_BYTES:
                self._sync()
            index = self.committed + len(self.rows)
            alone = flush and not (self.rows or self._torn)
            if alone and self._single_row_bags and type(row) is not bytes:
                self._torn = True
                if moved := single_row.commit_row(self._single_row_bags, self.tips, row):
                    self.tips, self.committed, self._torn = moved, index + 1, False
                    self._unsynced += nbytes
                    single_row.write_slots(self._single_row_bags, moved)
                    return index
            self.rows.append(row)
            self.room -= nbytes
            if flush or self.room < 0:
                try:
                    self._commit()
                except Exception:
                    del self.rows[index - self.committed]
                    self.room += nbytes
                    raise
            return index

    def append_batch(self, columns: Sequence[Records]) -> int:
        """Commit rows, given each bag's records, and return the index of the first.

        If a write fails, none is added.
        """
        with self.mutex:
            self.flush(sync=self._unsynced > SYNC_BYTES)
            index = self.committed
            if len(columns[-1]):
                self._unsynced += sum(int(each.sizes.sum()) + 8 * len(each) for each in columns)
                self._commit_columns(columns, 0)
            return index

    def flush(self, sync: bool = False) -> None:
        """Commit the rows, so that they survive this process and, with `sync`, the machine."""
        with self.mutex:
            self.check_open()
            self._commit()
            if sync:
                self._sync()

    def _sync(self) -> None:
        for bag, tip in zip(self._bags, self.tips, strict=True):
            bag.sync(tip)
        if self._lock:
            self._lock.sync()
        sync_folder(self._folder)
        self._unsynced = 0

    def _commit(self) -> None:
        if rows := self.rows[:]:
            self._commit_columns(_by_bag(rows), len(rows))

    def _commit_columns(self, columns: Sequence[Batch], waiting: int) -> None:
        """Commit each bag's new records, which are those of so many `waiting` rows."""
        was_torn, self._torn = self._torn, True
        moved = self._write(columns, was_torn)
        # No call comes between these lines, so Ctrl-C cannot either.
        self.tips, self.committed, self._torn = moved, moved[-1][0], was_torn
        self._unsynced += BUFFER_BYTES - self.room
        self.room = BUFFER_BYTES
        del self.rows[:waiting]
        try:
            for bag, tip in zip(self._bags, moved, strict=True):
                bag.write_slot(tip)
            if was_torn:
                self._torn = any(bag.has_leftovers(moved[at]) for at, bag in enumerate(self._bags))
        except OSError:
            pass  # The rows are stored. The next flush writes a slot again, and `close` reports.

    def _write(self, columns: Sequence[Batch], torn: bool) -> list[Tip]:
        """Write the data and then the indexes, and return the new tips."""
        bags, tips = self._bags, self.tips
        if torn:
            for bag, tip, records in zip(bags, tips, columns, strict=True):
                bag.drop_leftovers(tip, unless=records)
        written = [bag.write_data(tips[at], columns[at]) for at, bag in enumerate(bags)]
        order = list(range(len(bags)))
        if self._aligned:
            # Undoing a committed entry copies that bag, so never let the largest get ahead.
            order.sort(key=lambda at: written[at][0].nbytes)
        for at in order:
            bags[at].index.write(written[at][1], 8 * tips[at].records)
        return [tip for tip, _ in written]

    def _drop_leftovers(self) -> None:
        for bag, tip in zip(self._bags, self.tips, strict=True):
            bag.drop_leftovers(tip)

    def close(self) -> None:
        """Commit, sync and seal. The files are let go even if that fails."""
        if self.inherited:
            return
        with self.mutex:
            if self.closed:
                return
            self.closed, finished = True, False
            if self._finalizer:
                self._finalizer.detach()
            try:
                try:
                    self._commit()
                finally:
                    self.rows.clear()
                    self.room = -1
                    if self._torn:
                        self._drop_leftovers()
                    for bag, tip in zip(self._bags, self.tips, strict=True):
                        bag.finish(tip)
                    sync_folder(self._folder)
                    for bag, tip in zip(self._bags, self.tips, strict=True):
                        bag.write_slot(tip)  # Only now is the last sync's slot of no more use.
                    finished = True
            finally:
                self._release(finished)

    def _release(self, finished: bool) -> None:
        with contextlib.ExitStack() as stack:
            if self._lock:
                stack.callback(self._lock.release, finished)
            for bag in self._bags:
                stack.callback(bag.close)
