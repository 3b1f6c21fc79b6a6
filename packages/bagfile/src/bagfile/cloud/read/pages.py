"""Keep the pages of tables, checksums and small records in memory, within a budget."""

import collections
import functools
import threading
from collections.abc import Iterable, Iterator

from bagfile.cloud.client.operations import Version
from bagfile.cloud.client.scheduler import Attempt, Shared
from bagfile.cloud.path import StorePath
from bagfile.format.checksums import BLOCK, Read
from bagfile.settings import network
from bagfile.storage.concurrency import after_fork
from bagfile.storage.files import Buffer, require_version

# Fetching a gap of this size costs less than another request.
GAP = 32 << 10
# While there is memory to spare, pages are fetched this many at a time.
EXTENT = 32
_PAGE_COST = BLOCK + 256  # With Python's objects.


def merge(spans: Iterable[tuple[int, int]], gap: int, most: int) -> Iterator[tuple[int, int]]:
    """Join sorted spans that are at most `gap` apart, until they reach the size `most`."""
    first = last = None
    for start, stop in spans:
        if first is not None and last is not None:
            if start - last <= gap and (last - first < most or stop <= last):
                last = max(last, stop)
                continue
            yield first, last
        first, last = start, stop
    if first is not None and last is not None:
        yield first, last


class ObjectView:
    """An object from the offset `at` on. The first version that is seen is the only one read."""

    __slots__ = ("at", "owner", "path", "version")

    def __init__(self, owner: object, path: StorePath, at: int, version: Version | None) -> None:
        self.owner, self.path, self.at, self.version = owner, path, at, version

    def attempt(self, start: int, stop: int) -> memoryview:
        """Make one attempt at a range."""
        data, found = self.path.try_range(self.at + start, self.at + stop, self.version)
        require_version(self.path, self.version, found)
        self.version = self.version or found
        return memoryview(data)


class _Pages:
    """This process's pages, with those that were used longest ago first."""

    def __init__(self) -> None:
        self._pages: collections.OrderedDict[tuple[ObjectView, int], bytes] = (
            collections.OrderedDict()
        )
        self.after_fork()

    def after_fork(self) -> None:
        self._lock = threading.RLock()  # A finalizer can run inside any allocation.
        self._closed: list[object] = []

    def has_room(self) -> bool:
        return len(self._pages) * _PAGE_COST < 0.9 * network.table_bytes

    def find(self, keys: Iterable[tuple[ObjectView, int]]) -> dict[tuple[ObjectView, int], bytes]:
        with self._lock:
            found = {key: page for key in keys if (page := self._pages.get(key)) is not None}
            for key in found:
                self._pages.move_to_end(key)
        return found

    def add(self, pages: dict[tuple[ObjectView, int], bytes]) -> None:
        most = network.table_bytes // _PAGE_COST
        with self._lock:
            if closed := {self._closed.pop() for _ in self._closed[:]}:
                for key in [key for key in self._pages if key[0].owner in closed]:
                    del self._pages[key]
            self._pages.update(pages)
            while len(self._pages) > most:
                self._pages.popitem(last=False)

    def release(self, owner: object) -> None:
        """Drop an owner's pages before any others are added."""
        self._closed.append(owner)


pages = _Pages()
after_fork(pages.after_fork)


class PageSet:
    """The pages that one read needs. They stay, whatever is evicted meanwhile.

    Args:
        keep: Whether the process keeps them for later reads.
        ahead: Whether all pages of their kind could be kept, so that neighbours are worth fetching.
    """

    def __init__(self, keep: bool, ahead: bool) -> None:
        self._keep, self._ahead = keep, keep and ahead
        self._pages: dict[tuple[ObjectView, int], bytes] = {}
        self._wanted: set[tuple[ObjectView, int]] = set()

    def want(self, part: ObjectView, start: int, stop: int) -> None:
        """Note a range, for `attempts`."""
        self._wanted.update((part, page) for page in range(start // BLOCK, -(-stop // BLOCK)))

    def attempts(self) -> list[Attempt]:
        """Return the requests for what is wanted and not at hand. Give their results to `add`."""
        wanted, self._wanted = self._wanted - self._pages.keys(), set()
        self._pages |= (found := pages.find(wanted))
        missing = collections.defaultdict(set)
        size = EXTENT if self._ahead and len(found) < len(wanted) and pages.has_room() else 1
        for part, page in wanted - found.keys():
            missing[part].add((page - page % size, page - page % size + size))
        return [
            Shared((part, span), functools.partial(self._attempt, part, *span, self._keep))
            for part, spans in missing.items()
            for span in merge(sorted(spans), GAP // BLOCK // 4, 1024)
        ]

    @staticmethod
    def _attempt(
        part: ObjectView, first: int, stop: int, keep: bool
    ) -> dict[tuple[ObjectView, int], bytes]:
        keys = [(part, page) for page in range(first, stop)]
        if len(found := pages.find(keys)) == len(keys):  # Another thread was quicker.
            return found
        data = part.attempt(first * BLOCK, stop * BLOCK)
        count = len(data) // BLOCK + 1  # An empty page marks the object's end.
        found = {key: bytes(data[at * BLOCK :][:BLOCK]) for at, key in enumerate(keys[:count])}
        if keep:  # Nearly half of a checksum file is places that are not in use.
            unused = bytes(BLOCK) if part.path.name.endswith(".sum") else None
            pages.add({key: page for key, page in found.items() if page != unused})
        return found

    def add(self, results: Iterable[dict[tuple[ObjectView, int], bytes]]) -> None:
        """Take in what the `attempts` gave."""
        for found in results:
            self._pages |= found

    def reader(self, part: ObjectView) -> Read:
        """Return a function that gives the ranges which were wanted, short where the object is."""

        def read(start: int, stop: int) -> Buffer:
            first, skip = divmod(start, BLOCK)
            found = [self._pages.get((part, page), b"") for page in range(first, -(-stop // BLOCK))]
            return b"".join(found)[skip : skip + stop - start]

        return read
