"""Commit one row to several local bags with as little Python as can be.

A flush for each datapoint is the default, and there the calls through the layers cost more than
the writes. This makes the same writes in the same order as `GroupWriter._commit`. As they name
their offsets, that method can simply repeat them whenever anything here goes wrong.
"""

import os
from collections.abc import Sequence

from bagfile.format.checksums import BLOCK, DATA, SLOT_OFFSETS, TABLE, pack_slot
from bagfile.write.appender import ENTRY, Tip
from bagfile.write.local import LocalAppender

AVAILABLE = hasattr(os, "pwrite")
_new = tuple.__new__


def commit_row(
    bags: list[LocalAppender], tips: list[Tip], row: Sequence[bytes]
) -> list[Tip] | None:
    """Write a record and its entry to each bag. Return the new tips, or None after a failure."""
    write, moved, entries = os.pwrite, [], []
    largest = at = 0
    try:
        for bag in bags:
            count, nbytes, data_tail, table_tail = tips[at]
            record = row[at]
            at += 1
            end = nbytes + len(record)
            entry = ENTRY.pack(end)
            if nbytes + write(bag.data.descriptor, record, nbytes) != end:
                return None
            if sums := bag.sums:
                if len(data_tail) + len(record) < BLOCK:
                    data_tail += record
                else:
                    data_tail = bag.hash(sums, DATA, nbytes, data_tail, record)
                    bag.data.sync_ahead(end)
                if len(table_tail) + 8 < BLOCK:
                    table_tail += entry
                else:
                    table_tail = bag.hash(sums, TABLE, 8 * count, table_tail, entry)
            moved.append(_new(Tip, (count + 1, end, data_tail, table_tail)))
            if end > largest:
                largest = end
                entries.append((bag.index.descriptor, entry))
            else:
                entries.insert(0, (bag.index.descriptor, entry))
        for descriptor, entry in entries:
            if write(descriptor, entry, 8 * count) != 8:
                return None
    except OSError:
        return None
    return moved


def write_slots(bags: list[LocalAppender], tips: list[Tip]) -> None:
    """Record the tips. The row is stored already, so a failure is left for `close` to report."""
    for at, bag in enumerate(bags):
        if sums := bag.sums:
            try:
                os.pwrite(sums.descriptor, pack_slot(*tips[at]), SLOT_OFFSETS[bag.turn])
            except OSError:
                return
