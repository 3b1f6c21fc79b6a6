"""A batch of records, as spans of one buffer."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Bytes = NDArray[np.uint8]

# Up to this size, it pays to keep equal records at multiples of their size.
GRID_WIDTH = 512


def windows(buffer: Bytes, dtype: Any) -> NDArray[Any]:
    """View `buffer` as overlapping items, so that item `i` starts at byte `i`.

    Index the result with `[]`: `take` would first copy all of it.
    """
    count = max(len(buffer) - np.dtype(dtype).itemsize + 1, 0)
    return np.ndarray((count,), dtype, buffer, 0, (1,))


def words_at(buffer: Bytes, offsets: Ints) -> NDArray[np.uint64]:
    """Read 8 bytes at each offset, little-endian."""
    if len(offsets) < 256 or (len(buffer) | buffer.ctypes.data) % 8:
        words: NDArray[np.uint64] = windows(buffer, "<u8")[offsets]
        return words
    # NumPy gathers aligned words several times as fast, so splice each from two of those.
    aligned, places = buffer.view("<u8"), offsets >> 3
    words, shifts = aligned.take(places), (offsets & 7).view(np.uint64)
    if shifts.any():
        shifts <<= np.uint64(3)
        words >>= shifts
        words |= aligned[1:].take(places, mode="clip") << (np.uint64(64) - shifts)
    return words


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
        view = self.buffer.data.toreadonly()
        return (view[start:stop] for start, stop in self._spans())

    def _spans(self) -> Iterator[tuple[int, int]]:
        return zip(self.starts.tolist(), (self.starts + self.sizes).tolist(), strict=True)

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
        return words_at(self.buffer, self.starts)

    def head(self, width: int) -> Bytes:
        """Copy the first `width` bytes of each record into a `(len, width)` array."""
        if not len(self) or not width:
            return np.empty((len(self), width), np.uint8)
        if self.sizes.min() < width:
            raise ValueError(f"A record has fewer than {width} bytes.")
        if width >= 1 << 20:  # A NumPy item cannot reach 2 GiB, and a loop costs nothing here.
            return np.stack([self.buffer[start : start + width] for start in self.starts.tolist()])
        rows: Bytes = self._items(width).view(np.uint8)
        return rows.reshape(len(self), width)

    def _items(self, width: int) -> NDArray[np.void]:
        """Copy the first `width` bytes of each record as one item."""
        if len(self) >= 256 and width <= GRID_WIDTH:
            # Records of one size lie on a grid, where `take` is nearly twice as fast as `[]`.
            origin, places = int(self.starts[0]) % width, self.starts // width
            if (places * width + origin == self.starts).all():
                count = (len(self.buffer) - origin) // width
                return np.ndarray(count, f"V{width}", self.buffer, origin).take(places)
        items: NDArray[np.void] = windows(self.buffer, f"V{width}")[self.starts]
        return items

    def join(self) -> Bytes:
        """Copy all the records, end to end, into one writable array."""
        width = self.width()
        if width is not None:
            return self.head(width).reshape(-1)
        # Grouping has a fixed cost and copies twice, so it pays for many small records.
        if len(self) >= 1024 and self.sizes.max() < 1 << 20 and self.sizes.mean() < 1536:
            return self._join_in_groups()
        view = self.buffer.data
        return np.frombuffer(bytearray().join([view[a:b] for a, b in self._spans()]), np.uint8)

    def _join_in_groups(self) -> Bytes:
        """Copy records of `w` to `2w - 1` bytes together, as their first and last `w` bytes.

        The two parts overlap and cover the record, and no byte outside it is touched.
        """
        ends = np.cumsum(self.sizes)
        out = np.empty(ends[-1], np.uint8)
        bit_lengths = np.frexp(self.sizes)[1].astype(np.uint8)
        order = bit_lengths.argsort(kind="stable")
        starts, sizes, ends = self.starts[order], self.sizes[order], ends[order]
        stops, begins = starts + sizes, ends - sizes
        edges = np.bincount(bit_lengths).cumsum().tolist()
        for power, (a, b) in enumerate(pairwise(edges)):
            if a < b:
                width = 1 << power
                item = np.dtype((np.void, width))
                source, target = windows(self.buffer, item), windows(out, item)
                target[begins[a:b]] = source[starts[a:b]]
                target[ends[a:b] - width] = source[stops[a:b] - width]
        return out

    def tolist(self) -> list[bytes]:
        """Copy each record into a `bytes` object."""
        width = self.width()
        if width and width <= 1024:
            rows: list[bytes] = self._items(width).tolist()
            return rows
        view = self.buffer.data
        return [view[a:b].tobytes() for a, b in self._spans()]
