"""Give a codec one record to seek in, and remember the headers that it has parsed."""

import collections
import contextlib
from collections.abc import Callable

from bagfile.lowlevel import check_size
from granular.codecs import ByteRange, Header

# The memory for one key's headers in each process, and about what the smallest takes.
CACHE_BYTES, _ENTRY_BYTES = 64 << 20, 512


class Content(ByteRange):
    """A stored record, which notes a fault of the storage.

    A media library may hide an error that its read callback raises, and return too few samples.
    """

    def __init__(self, size: int, fetch: Callable[[int, int], bytes | memoryview], name: object):
        super().__init__(size, fetch)
        self.name = name
        self.fault: BaseException | None = None

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        try:
            check_size((self.size if stop is None else min(stop, self.size)) - start, self.name)
            return super().read(start, stop)
        except BaseException as error:
            self.fault = self.fault or error
            raise


class Headers:
    """The headers that were used last. It takes no lock, which a fork could inherit as held."""

    def __init__(self) -> None:
        self._kept: collections.OrderedDict[tuple[int, int], Header] = collections.OrderedDict()
        self._nbytes = 0

    def get(self, place: tuple[int, int]) -> Header | None:
        """Return the header of a shard's record, if it is known."""
        with contextlib.suppress(KeyError):
            self._kept.move_to_end(place)
            return self._kept[place]
        return None

    def add(self, place: tuple[int, int], header: Header) -> None:
        cost = header.nbytes + _ENTRY_BYTES
        if self._kept.setdefault(place, header) is header:
            self._nbytes += cost
        with contextlib.suppress(KeyError):
            while self._nbytes > CACHE_BYTES and len(self._kept) > 1:
                freed = self._kept.popitem(last=False)[1].nbytes + _ENTRY_BYTES
                self._nbytes -= freed
