"""Extend a bag on a local disk so that a kill at any moment loses nothing committed.

Bytes that a reader may have mapped are never cut off or changed: such a file is copied, and
the copy takes its name.
"""

import contextlib
import errno
import itertools
import os
from collections.abc import Iterator

from bagfile.format import checksums
from bagfile.format.layout import OpenBag
from bagfile.format.names import BagFiles, Layout
from bagfile.storage import AnyPath, file_size, sync_folder, write_file
from bagfile.storage.files import Buffer
from bagfile.storage.filesystem import replacing
from bagfile.storage.outputs import LocalOutput
from bagfile.write.appender import STEP, Appender, Batch, Tip, chunks, pack


def _pieces(output: LocalOutput, size: int) -> Iterator[bytes]:
    return (output.read(at, min(at + STEP, size)) for at in range(0, size, STEP))


class LocalAppender(Appender):
    """Writes `k.bag` and `k.idx`, and seals them at the end if the layout has one file."""

    data: LocalOutput
    index: LocalOutput
    sums: LocalOutput | None = None

    def __init__(self, files: BagFiles, layout: Layout, like: AnyPath = None) -> None:
        super().__init__(files, layout)
        self._like = like

    def open(self, bag: OpenBag | None, records: int, with_sums: bool) -> Tip:
        if bag and not bag.slot:
            bag.view().check_order()
        sealed = bag and bag.layout != "idx"
        with contextlib.ExitStack() as stack:
            if bag and sealed:
                self._write_index(bag)
                copy = stack.enter_context(replacing(self.files.data))
                copy.writelines(chunks(bag.view().data, 0, bag.nbytes))
            else:
                self._open_outputs()
            self._open_sums(bag, with_sums)
            tip = self.resume(bag, records)
            if bag:
                bag.close()  # Windows cannot replace a file that is open.
        if sealed:
            self._open_outputs()
        if bag and self.sums:
            slots = bag.slots
            if [slot[:2] for slot in slots.values()] != [tip[:2]] * 2:
                # The earlier slot stays until all that this tip covers is on the disk.
                self.turn = 1 - min(slots, key=slots.__getitem__, default=1)
                self.sync(tip)
            self.write_slot(tip)
        return tip

    def _write_index(self, bag: OpenBag) -> None:
        """Copy the table of a sealed bag to its index."""
        if file_size(self.files.index):
            raise FileExistsError(
                f"Cannot append to {self.files.data}: its index would be {self.files.index}, "
                "which is another bag's. Rename one of them."
            )
        if not os.access(self.files.data, os.W_OK):  # A rename would not ask.
            raise PermissionError(errno.EACCES, "The bag is read-only", str(self.files.data))
        table = chunks(bag.view().table, 0, 8 * bag.records)
        write_file(self.files.index, table, like=self.files.data)
        sync_folder(self.files.index.parent)  # Without it, the copy of the data has no table.

    def _open_sums(self, bag: OpenBag | None, create: bool) -> None:
        path = self.files.sums
        if path is None or not (create or path.exists()):
            return
        if not path.exists():
            write_file(path, [checksums.empty_file()], sync=bool(bag), like=self.files.data)
        self.sums = LocalOutput(path)
        if not any(self.sums.read(0, checksums.HEADER)):  # It never reached the disk.
            self.sums.write(checksums.empty_file(), 0)

    def _open_outputs(self) -> None:
        # The index comes first: data without one would be read as a sealed bag.
        if like := self.files.data if self.files.data.exists() else self._like:
            for path in self.files.index, self.files.data:
                if not path.exists():
                    write_file(path, [], sync=False, like=like)
        self.index = LocalOutput(self.files.index)
        self.data = LocalOutput(self.files.data)
        self.data.lock()

    def has_leftovers(self, tip: Tip) -> bool:
        return self.data.size > tip.nbytes or self.index.size // 8 > tip.records

    def _leftovers_match(self, tip: Tip, data: Buffer, table: bytes) -> bool:
        """Tell whether writing these at the tip would change none of the leftovers."""
        entries = self.index.read(8 * tip.records, 8 * tip.records + len(table))
        return table.startswith(entries[: len(entries) // 8 * 8]) and bytes(data).startswith(
            self.data.read(tip.nbytes, tip.nbytes + len(data))
        )

    def drop_leftovers(self, tip: Tip, unless: Batch | None = None) -> None:
        # Dropping may copy the bag, which a full disk would refuse on every retry.
        if unless is not None and (
            not self.has_leftovers(tip) or self._leftovers_match(tip, *pack(tip, unless))
        ):
            return
        ahead = self.index.size // 8 > tip.records
        # A kill while unsealing leaves the old table, which readers may still have mapped.
        sealed = tip.records and self.data.size - tip.nbytes - 8 * tip.records in (0, 8)
        if ahead or sealed:
            try:
                for output, size in (self.index, 8 * tip.records), (self.data, tip.nbytes):
                    with replacing(output.path) as copy:
                        copy.writelines(_pieces(output, size))
                        output.close()
            finally:
                self.index.close()
                self.data.close()
                self._open_outputs()
        else:
            self.index.truncate(8 * tip.records)
            self.data.truncate(tip.nbytes)

    def finish(self, tip: Tip) -> None:
        if self.layout != "idx" and not self.has_leftovers(tip):
            at, zero = tip.nbytes, self.leading_zero
            for piece in itertools.chain([zero], _pieces(self.index, 8 * tip.records)):
                self.data.write(piece, at)
                at += len(piece)
            self.index.close()
            self.sync(tip, with_index=False)
            self.files.index.unlink()
        else:
            self.sync(tip)
