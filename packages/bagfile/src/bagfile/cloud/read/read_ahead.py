"""Serve a parser's many small reads of one record with few requests."""

import collections

from bagfile.cloud.read.pages import GAP
from bagfile.errors import CorruptBagError
from bagfile.format.checksums import Read
from bagfile.storage.files import Buffer

_KEPT_SPANS, _MOST_AHEAD = 8, 4 << 20


class ReadAhead:
    """Fetches more than is asked for, and more again while the reads follow each other."""

    def __init__(self, fetch: Read, size: int) -> None:
        self._fetch, self._size, self._ahead = fetch, size, GAP
        self._spans: collections.deque[tuple[int, Buffer]] = collections.deque(maxlen=_KEPT_SPANS)

    def __call__(self, start: int, stop: int) -> Buffer:
        known: Buffer = b""
        follows = False
        for at, data in self._spans:
            if at <= start and stop <= at + len(data):
                return data[start - at : stop - at]
            if at <= start <= at + len(data):
                known, follows = data[start - at :], True
        self._ahead = min(2 * self._ahead, _MOST_AHEAD) if follows else GAP
        first = start + len(known)
        try:
            data = self._fetch(first, min(max(stop, first + self._ahead), self._size))
        except CorruptBagError:  # The damage may lie past what is needed.
            data = self._fetch(first, stop)
        data = b"".join([known, data]) if known else data
        self._spans.append((start, data))
        return data[: stop - start]
