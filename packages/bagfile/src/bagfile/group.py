"""Append rows to several bags so that each row is committed in all of them or in none."""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from bagfile.appender import Appender, StreamAppender, Tip, pack
from bagfile.errors import CorruptBagError
from bagfile.files import file_size, is_local, remove_drafts, sync_folder
from bagfile.layout import BagFiles, Layout, OpenBag
from bagfile.local import LocalAppender
from bagfile.outputs import Lock

# Rows that were appended without a flush are written once they fill this much.
BUFFER_BYTES = 1 << 20

# Turns rows into each bag's new records, given each bag's committed end.
Split = Callable[[list[Any], list[Tip]], Sequence[Sequence[bytes]]]


class GroupWriter:
    """The write protocol: all data, then all indexes, then all checksum slots.

    Args:
        files: The bags. They share one lock.
        layout: The layout to leave them in. None keeps that of a bag that exists.
        split: Turns the rows that were appended into records.
        aligned: Whether each row has one record in each bag, so that the shortest gives the
            length. If not, the last bag has one record a row, and is committed last.
        must_exist: Refuse to create a bag.
        checksums: Give a bag that has no checksum file one.
        repair: Drop leftovers of a write that another program did not finish.
    """

    def __init__(
        self,
        files: Sequence[BagFiles],
        layout: Layout | None,
        split: Split,
        *,
        aligned: bool = True,
        must_exist: bool = False,
        checksums: bool = True,
        repair: bool = False,
    ) -> None:
        self.rows: list[Any] = []
        self.pending_bytes = 0
        self.closed = False
        self.mutex = threading.RLock()
        self._split = split
        self._aligned = aligned
        self._pid = os.getpid()
        self._bags: list[Appender] = []
        # Whether bytes may lie past the tips: from our own failed write, or from someone else's.
        self._torn = self._foreign = False
        local = is_local(files[0].data) and is_local(files[0].index)
        self._folder = files[0].data.parent if local else None
        self._lock = Lock(files[0].lock) if local else None
        try:
            with contextlib.ExitStack() as stack:
                found = [self._inspect(each, must_exist, stack) for each in files]
                self._open(files, found, layout, checksums, repair)
        except BaseException:
            self._release(finished=False)
            raise

    def _inspect(
        self, files: BagFiles, must_exist: bool, stack: contextlib.ExitStack
    ) -> OpenBag | None:
        """Open a bag as it is. Return None if there is none yet."""
        if self._lock and not self._lock.marked:
            files = replace(files, lock=None)  # The lock file is ours, not a dead writer's.
        if must_exist:
            return stack.enter_context(OpenBag(files))
        indexed = files.index is not None and files.index.exists()
        if not file_size(files.data) and not (indexed and file_size(files.index)):
            if self._lock:  # Checksums outlive a sealed bag that was deleted to start again.
                files.sums.unlink(missing_ok=True)
            return None
        try:
            return stack.enter_context(OpenBag(files))
        except FileNotFoundError:
            raise FileExistsError(
                f"{files.index} belongs to {files.data}, which is missing. Put that back, or "
                "delete the .idx and .sum files too to start again."
            ) from None
        except CorruptBagError:
            if indexed or not self._lock or file_size(files.sums):
                raise
            self._foreign = True  # Perhaps a first write that never reached its index.
            return None

    def _open(
        self,
        files: Sequence[BagFiles],
        found: list[OpenBag | None],
        layout: Layout | None,
        checksums: bool,
        repair: bool,
    ) -> None:
        counts = [bag.records if bag else 0 for bag in found]
        if self._aligned:
            counts = [min(counts)] * len(counts)
        if self._lock and self._folder:
            unsealed = [bag for bag in found if bag and bag.layout == "idx"]
            # Part of an index entry proves a write was cut off, as a dead writer's mark does.
            if not (self._lock.marked or any(bag.table.size % 8 for bag in unsealed)):
                self._foreign |= any(bag.data.size > bag.nbytes for bag in unsealed)
                self._foreign |= counts != [bag.records if bag else 0 for bag in found]
            self._foreign &= not repair
            if not self._foreign:
                self._lock.mark()
            paths = [path for each in files for path in (each.data, each.index, each.sums)]
            remove_drafts(self._folder, (path.name for path in paths))
        self.tips: list[Tip] = []
        for each, bag, count in zip(files, found, counts, strict=True):
            kind = LocalAppender if self._lock else StreamAppender
            kept = bag.layout if bag and (not layout or bag.layout == "tail-zero") else None
            appender = kind(each, kept or layout or "idx")
            self._bags.append(appender)
            self.tips.append(appender.open(bag, count, checksums))
        if not self._foreign:
            self._drop_leftovers()

    def __len__(self) -> int:
        return self.tips[-1].records + len(self.rows)

    @property
    def size(self) -> int:
        """The bytes of the records and their tables, with those not yet flushed."""
        zeros = sum(bag.layout == "tail-zero" for bag in self._bags)
        return self.pending_bytes + 8 * zeros + sum(t.nbytes + 8 * t.records for t in self.tips)

    def check_open(self) -> None:
        """Raise unless this process may write."""
        if self.closed:
            raise ValueError("This writer is closed.")
        if self._pid != os.getpid():
            raise ValueError("A writer cannot be used after a fork. Open one in this process.")

    def append(self, row: Any, nbytes: int, flush: bool) -> int:
        """Add a row and return its index. If a write fails, the row is not added."""
        with self.mutex:
            self.check_open()
            index = len(self)
            self.rows.append(row)
            self.pending_bytes += nbytes
            # A column that is ahead is compared at once, so that the error names the datapoint.
            if flush or self.pending_bytes > BUFFER_BYTES or (self._foreign and self._bags[1:]):
                try:
                    self._commit()
                except Exception as error:
                    if self.tips[-1].records > index:
                        error.add_note(f"Record {index} was stored all the same.")
                    else:
                        del self.rows[index - self.tips[-1].records]
                        self.pending_bytes -= nbytes
                    raise
            return index

    def flush(self, sync: bool = False) -> None:
        """Commit the rows, so that they survive this process and, with `sync`, the machine."""
        with self.mutex:
            self.check_open()
            self._commit()
            if sync:
                for bag in self._bags:
                    bag.sync()
                sync_folder(self._folder)

    def _commit(self) -> None:
        rows, bags, tips = self.rows[:], self._bags, self.tips
        if not rows:
            return
        packed = list(map(pack, tips, self._split(rows, tips)))
        had_leftovers = self._torn or self._foreign
        if had_leftovers:
            self._meet_leftovers(packed)
        self._torn = True
        moved = [bag.write_data(tip, *new) for bag, tip, new in zip(bags, tips, packed)]  # noqa: B905
        order: Sequence[int] = range(len(bags))
        if self._aligned and len(bags) > 1:
            # Undoing a committed entry copies that bag, so never let the largest get ahead.
            order = sorted(order, key=[tip.nbytes for tip in moved].__getitem__)
        for at in order:
            bags[at].index.write(packed[at][1], 8 * tips[at].records)
        # No call comes between these lines, so Ctrl-C cannot either.
        written = slice(len(rows))
        self.tips, self.pending_bytes, self._torn = moved, 0, had_leftovers
        del self.rows[written]
        for bag, tip in zip(bags, moved):  # noqa: B905
            bag.write_slot(tip)
        if had_leftovers and not self._with_leftovers():
            self._torn = self._foreign = False
            if self._lock:
                self._lock.mark()

    def _with_leftovers(self) -> list[tuple[int, LocalAppender]]:
        return [
            (at, bag)
            for at, bag in enumerate(self._bags)
            if isinstance(bag, LocalAppender) and bag.has_leftovers(self.tips[at])
        ]

    def _meet_leftovers(self, packed: list[tuple[bytes, bytes]]) -> None:
        """Reuse leftovers that equal what comes next. Drop others if ours, or else refuse."""
        for at, bag in self._with_leftovers():
            if bag.leftovers_match(self.tips[at], *packed[at]):
                continue
            if self._foreign:
                raise ValueError(
                    f"Record mismatch: {bag.files.data} holds data from another program's "
                    f"unfinished write, from record {self.tips[at].records} on, and what you "
                    "appended does not match it. Append the same values again, or open the "
                    "writer with repair=True to drop that data."
                )
            bag.drop_leftovers(self.tips[at])

    def _drop_leftovers(self) -> None:
        for bag, tip in zip(self._bags, self.tips, strict=True):
            if isinstance(bag, LocalAppender):
                bag.drop_leftovers(tip)

    def close(self) -> None:
        """Commit, sync and seal. The files are let go even if that fails."""
        if self._pid != os.getpid():
            return
        with self.mutex:
            if self.closed:
                return
            self.closed, finished = True, False
            try:
                try:
                    self._commit()
                finally:
                    self.rows.clear()
                    self.pending_bytes = 0
                    if self._torn and not self._foreign:
                        self._drop_leftovers()
                    for bag, tip in zip(self._bags, self.tips, strict=True):
                        bag.finish(tip)
                    sync_folder(self._folder)
                    finished = True
            finally:
                self._release(finished)

    def _release(self, finished: bool) -> None:
        with contextlib.ExitStack() as stack:
            if self._lock:
                stack.callback(self._lock.release, finished)
            for bag in self._bags:
                stack.callback(bag.close)
