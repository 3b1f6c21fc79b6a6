"""Read all of a bag in order, in bounded memory, and go on past damage."""

import contextlib
import errno
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from bagfile.errors import CorruptBagError, LimitError
from bagfile.format import checksums
from bagfile.format.checksums import BLOCK
from bagfile.format.names import BagFiles
from bagfile.format.view import GROUP, View, check_size
from bagfile.read.snapshot import Bag
from bagfile.records import Ints, Records, join_padded
from bagfile.storage import open_file

T = TypeVar("T")


class Fault(NamedTuple):
    """What is wrong, and in which file."""

    file: str
    reason: str


def _attempt(files: BagFiles, work: Callable[..., T], *args: object) -> T | Fault:
    """Return the result, or the damage that prevents it. A refusal or an outage still raises."""
    try:
        return work(*args)
    except (CorruptBagError, LimitError) as error:
        names = [str(path) for path in (files.sums, files.index, files.data)]
        file = next((name for name in names if name in str(error)[: len(name) + 16]), names[-1])
        return Fault(file, str(error))
    except OSError as error:
        file = str(error.filename or files.data)
        if isinstance(error, FileNotFoundError):
            return Fault(file, f"{file} is missing.")
        if error.errno not in (errno.EIO, errno.EISDIR):
            raise
        return Fault(file, f"{file} cannot be read: {error.strerror}.")


@dataclass(frozen=True)
class Audit:
    """What a bag's files say about it, before its records are read.

    Attributes:
        bag: The records that can still be located, if any.
        fault: Why a strict reader would refuse the bag.
        promised: How many records its checksums say that it has, or None without them.
        surplus: The bytes of data that follow its last record.
    """

    bag: Bag | None
    fault: Fault | None
    promised: int | None
    surplus: int

    @property
    def records(self) -> int:
        """The number of records that can be located."""
        return self.bag.records if self.bag else 0


def _promised(files: BagFiles) -> int | None:
    if (file := open_file(files.sums)) is None:
        return None
    with contextlib.closing(file):
        return checksums.parse_slot(file.read(0, checksums.HEADER), file.name).records


def _measure(files: BagFiles, strict: bool) -> tuple[Bag, int]:
    bag = Bag.measure(files, strict)
    with bag.open() as opened:
        if opened.table_is_a_guess:
            opened.view().check_order()
        return bag, opened.data.size - opened.nbytes if opened.layout == "idx" else 0


def audit(files: BagFiles) -> Audit:
    """Look at a bag's files, and find as much of it as is left."""
    promised, fault = _attempt(files, _promised, files), None
    if isinstance(promised, Fault):
        promised, fault, files = None, promised, replace(files, sums=None)
    for strict in (True, False):
        found = _attempt(files, _measure, files, strict)
        if not isinstance(found, Fault):
            return Audit(found[0], fault, promised, found[1])
        fault = fault or found
    return Audit(None, fault, promised, 0)


# Records `first` to `stop`, or what damaged them.
Piece = tuple[int, int, Records | Fault]


def scan(bag: Bag, first: int, stop: int, budget: int) -> Iterator[Piece]:
    """Yield some records in pieces of about `budget` bytes. No file stays open between pieces."""
    while first < stop:
        with bag.open() as opened:
            view = replace(opened.view(), records=bag.records, nbytes=bag.nbytes)
            # Do not read much more of the table than this piece will need.
            most = min(max(budget * bag.records // bag.size, 1), 128 * GROUP)
            pieces = _next_pieces(bag.files, view, first, min(stop, first + most), budget)
        yield from pieces
        first = pieces[-1][1]


def _next_pieces(files: BagFiles, view: View, first: int, stop: int, budget: int) -> list[Piece]:
    bounds = _attempt(files, view.bounds, first, stop)
    if isinstance(bounds, Fault):
        # Go a block of the table at a time. A block's first record starts in the one before.
        stop = min(stop, first + (-first % GROUP or 1))
        bounds = _attempt(files, view.bounds, first, stop)
        if isinstance(bounds, Fault):
            return [(first, stop, bounds)]
    bounds = bounds[: max(int(np.searchsorted(bounds, bounds[0] + budget, "right")), 2)]
    count = len(bounds) - 1
    if fault := _attempt(files, check_size, int(np.diff(bounds).max()), view.data.name):
        if count > 1:
            return _next_pieces(files, view, first, first + count // 2, budget)
        return [(first, first + 1, fault)]
    records = _attempt(files, _read, view, bounds)
    if not isinstance(records, Fault):
        return [(first, first + count, records)]
    # Try each block alone, so that only the records which touch a bad one are lost.
    faults: list[Fault | None] = [None] * count
    for start in range(int(bounds[0]) // BLOCK * BLOCK, int(bounds[-1]), BLOCK):
        block = _attempt(files, view.data.read, start, min(start + BLOCK, view.nbytes))
        if isinstance(block, Fault):
            low = int(np.searchsorted(bounds[1:], start, "right"))
            high = int(np.searchsorted(bounds[:-1], start + BLOCK))
            faults[low:high] = [block] * (high - low)
    pieces: list[Piece] = []
    low = 0
    for fault, run in itertools.groupby(faults):
        high = low + len(list(run))
        if fault is None:
            records = _attempt(files, _read, view, bounds[low : high + 1])
        pieces.append((first + low, first + high, fault or records))
        low = high
    return pieces


def _read(view: View, bounds: Ints) -> Records:
    data = view.data.read(int(bounds[0]), int(bounds[-1]))
    return Records(join_padded([data]), bounds[:-1] - bounds[0], np.diff(bounds))
