"""A batch of records, as spans of one buffer."""

from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]


def windows(buffer: Bytes, dtype: Any) -> NDArray[Any]:
    """View `buffer` as overlapping items, so that item `i` starts at byte `i`.

    Index the result with `[]`: `take` would first copy all of it.
    """
    count = max(len(buffer) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray((count,), dtype, buffer, 0, (1,))


class Records:
    """Many records that have been located and checked, but not yet copied.

    Record `i` is `buffer[starts[i] : starts[i] + sizes[i]]`. At least 8 readable bytes follow
    each record. The methods copy out of the buffer with as little work per record as they can.
    """

    __slots__ = ("buffer", "sizes", "starts")

    def __init__(self, buffer: Bytes, starts: Ints, sizes: Ints) -> None:
        self.buffer = buffer
        self.starts = starts
        self.sizes = sizes

    @classmethod
    def of(cls, records: Sequence[bytes | memoryview]) -> Self:
        """Gather separate records into one buffer."""
        sizes = np.fromiter(map(len, records), np.int64, len(records))
        buffer = np.frombuffer(b"".join([*records, bytes(8)]), np.uint8)
        return cls(buffer, np.cumsum(sizes) - sizes, sizes)

    def __len__(self) -> int:
        return len(self.starts)

    def __iter__(self) -> Iterator[memoryview]:
        """Yield a read-only view of each record."""
        view = self.buffer.data
        spans = zip(self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)
        return (view[start:stop] for start, stop in spans)

    def __getitem__(self, which: slice | NDArray[Any]) -> "Records":
        """Select some of the records."""
        return Records(self.buffer, self.starts[which], self.sizes[which])

    def skip(self, count: int | Ints) -> "Records":
        """Drop the first `count` bytes of each record: one number, or one for each."""
        sizes = self.sizes - count
        if len(sizes) and (sizes.min() < 0 or np.min(count) < 0):
            raise ValueError("Cannot skip more bytes than a record has, or fewer than none.")
        return Records(self.buffer, self.starts + count, sizes)

    def width(self) -> int | None:
        """Return the size that all the records share, or None if there is no such size."""
        if len(self.sizes) and (self.sizes == self.sizes[0]).all():
            return int(self.sizes[0])
        return None

    def words(self) -> NDArray[np.uint64]:
        """Read 8 bytes at each record's start, little-endian. Mask those past its end yourself."""
        words: NDArray[np.uint64] = windows(self.buffer, "<u8")[self.starts]
        return words

    def head(self, width: int) -> Bytes:
        """Copy the first `width` bytes of each record into a `(len, width)` array."""
        if not len(self) or not width:
            return np.empty((len(self), width), np.uint8)
        if self.sizes.min() < width:
            raise ValueError(f"A record has fewer than {width} bytes.")
        rows: Bytes = windows(self.buffer, f"V{width}")[self.starts].view(np.uint8)
        return rows.reshape(len(self), width)

    def join(self) -> Bytes:
        """Copy all the records, end to end, into one writable array."""
        width = self.width()
        if width is not None:
            return self.head(width).reshape(-1)
        return np.frombuffer(bytearray().join(list(self)), np.uint8)

    def tolist(self) -> list[bytes]:
        """Copy each record into a `bytes` object."""
        width = self.width()
        if width and width <= 1024:
            rows: list[bytes] = windows(self.buffer, f"V{width}")[self.starts].tolist()
            return rows
        return [view.tobytes() for view in self]
