"""Read bags that cannot be mapped, by asking their files for ranges."""

import errno
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from bagfile.format.checksums import Read, read_from
from bagfile.format.layout import OpenBag
from bagfile.format.view import Stream, View
from bagfile.read.bags import Bags
from bagfile.read.snapshot import Bag
from bagfile.records import Ints, Records, join_padded
from bagfile.storage.concurrency import after_fork

MAX_IDLE_BAGS = 24
T = TypeVar("T")


class _IdleBags:
    """The open bags of this process that no thread is reading, oldest first."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        # Reentrant, because a finalizer can run inside any allocation.
        self._lock = threading.RLock()
        self._bags: dict[OpenBag, tuple[object, int]] = {}

    def lend(self, key: tuple[object, int], bag: Bag, work: Callable[[OpenBag], T]) -> T:
        """Call `work` with open files that no other thread has, so no file position is shared."""
        with self._lock:
            files = next((files for files, at in self._bags.copy().items() if at == key), None)
            if files:
                del self._bags[files]
        files = files or bag.open()
        try:
            result = work(files)
        except BaseException:
            files.close()
            raise
        with self._lock:
            self._bags[files] = key
            self._close(list(self._bags)[: max(len(self._bags) - MAX_IDLE_BAGS, 0)])
        return result

    def release(self, owner: object) -> None:
        with self._lock:
            self._close([files for files, key in self._bags.copy().items() if key[0] is owner])

    def _close(self, bags: list[OpenBag]) -> None:
        for files in bags:
            if self._bags.pop(files, None):
                files.close()


_idle = _IdleBags()
after_fork(_idle.forget)


class OpenBags:
    """The files of several bags, which are opened as they are needed."""

    def __init__(self, bags: Sequence[Bag]) -> None:
        self._bags, self._token = bags, object()
        weakref.finalize(self, _idle.release, self._token)

    def use(self, number: int, work: Callable[[OpenBag], T]) -> T:
        """Call `work` with a bag's files, and again with new ones if NFS has lost those."""
        try:
            return _idle.lend((self._token, number), self._bags[number], work)
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        _idle.release(self._token)
        return _idle.lend((self._token, number), self._bags[number], work)


class RangedBags(Bags):
    """Several bags, of which consecutive records are fetched in one read."""

    def __init__(self, bags: Sequence[Bag], cache_index: bool) -> None:
        self.bags = bags
        self._cache_index = cache_index
        self._cached: dict[int, View | None] = {}
        self._files = OpenBags(bags)

    def _view(self, number: int, files: OpenBag) -> View:
        bag = self.bags[number]
        if number not in self._cached:
            table = sums = None
            if self._cache_index:
                table = read_from(files.read_table(0, 8 * files.records))
                sums = read_from(files.sums.read(0, files.sums.size) if files.sums else b"")
            first = bag.view(files, table=table, sums=sums)
            self._cached[number] = first if self._cache_index else None
        # The files may be other open copies each time.
        view = self._cached[number] or files.view()
        data = Stream(view.data.name, view.data.part, files.data.read, view.data.hashes)
        return View(data, view.table, bag.records, bag.nbytes)

    def _read(self, bag: int, first: int, stop: int) -> tuple[Ints, memoryview]:
        return self._files.use(bag, lambda files: self._view(bag, files).read(first, stop))

    def read(self, bag: int, record: int) -> bytes:
        return self._read(bag, record, record + 1)[1].tobytes()

    def parts(self, bags: Ints, records: Ints) -> list[tuple[int, Read]]:
        return list(map(self._part, bags.tolist(), records.tolist()))

    def _part(self, bag: int, record: int) -> tuple[int, Read]:
        def use(work: Callable[[View], T]) -> T:
            return self._files.use(bag, lambda files: work(self._view(bag, files)))

        at, end = use(lambda view: view.bounds(record, record + 1)).tolist()
        return end - at, lambda start, stop: use(lambda view: view.data.read(at + start, at + stop))

    def take(self, bags: Ints | int, records: Ints) -> Records:
        owners = np.broadcast_to(bags, records.shape)
        starts, sizes = np.empty((2, len(records)), np.int64)
        parts: list[bytes | memoryview] = []
        fetched = 0
        order = np.lexsort((records, owners))
        breaks = (np.diff(owners[order]) != 0) | (np.diff(records[order]) > 1)
        for run in np.split(order, np.flatnonzero(breaks) + 1) if len(order) else ():
            bag, first, last = int(owners[run[0]]), int(records[run[0]]), int(records[run[-1]])
            bounds, data = self._read(bag, first, last + 1)
            place = records[run] - first
            starts[run] = bounds[place] - bounds[0] + fetched
            sizes[run] = bounds[place + 1] - bounds[place]
            parts.append(data)
            fetched += len(data)
        return Records(join_padded(parts), starts, sizes)
