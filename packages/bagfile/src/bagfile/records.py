"""A batch of records, as spans of one buffer."""

import io
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
"""The type of an array of indices or offsets."""
Bytes = NDArray[np.uint8]

# Up to this size, it pays to keep equal records at multiples of their size.
GRID_WIDTH = 512
# Copies that take two steps go this many bytes at a time, to stay in the processor's cache.
CACHE_BYTES = 256 << 10


def join_padded(parts: Sequence[bytes | memoryview]) -> Bytes:
    """Join parts into a buffer for `Records`, with the 8 spare bytes that those need."""
    return np.frombuffer(b"".join([*parts, bytes(8)]), np.uint8)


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
    """A batch of records in one buffer, whose checksums have already been verified.

    Record `i` is `buffer[starts[i] : starts[i] + sizes[i]]`. At least 8 readable bytes follow each
    record. The methods run little or no Python for each record, which makes them useful for a
    codec's `decode_many`.
    """

    __slots__ = ("buffer", "sizes", "starts")

    def __init__(self, buffer: Bytes, starts: Ints, sizes: Ints) -> None:
        self.buffer = buffer
        self.starts = starts
        self.sizes = sizes

    @classmethod
    def of(cls, records: Sequence[bytes | memoryview]) -> Self:
        """Make a `Records` by copying separate byte strings into one buffer."""
        if len(records) < 1024:
            sizes = np.fromiter(map(len, records), np.int64, len(records))
            return cls(join_padded(records), np.cumsum(sizes) - sizes, sizes)
        # `bytes.join` is slow for many parts, and this measures them in the same pass.
        file = io.BytesIO()
        sizes = np.fromiter(map(file.write, records), np.int64, len(records))
        file.write(bytes(8))
        return cls(np.frombuffer(file.getvalue(), np.uint8), np.cumsum(sizes) - sizes, sizes)

    @classmethod
    def cut(cls, data: NDArray[Any], sizes: int | Ints) -> Self:
        """Make records by cutting up a copy of an array's bytes, in C order.

        `sizes` has the size of each record, or is one size for all of them.
        """
        buffer = np.empty(data.nbytes + 8, np.uint8)
        np.ndarray(data.shape, data.dtype, buffer)[...], buffer[-8:] = data, 0
        if isinstance(sizes, int):
            sizes = np.full(data.nbytes // sizes, sizes, np.int64)
        if sizes.sum() != data.nbytes or sizes.min(initial=0) < 0:
            raise ValueError(f"The sizes must be 0 or more, and add up to {data.nbytes} bytes.")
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
        """Return the records without their first `count` bytes. `count` may differ by record."""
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
        """Return the first 8 bytes of each record as a little-endian integer.

        For a shorter record, the integer includes bytes past its end, which you must mask out.
        """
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
        return next(self._blocks(width, len(self)))

    def _blocks(self, width: int, step: int) -> Iterator[NDArray[np.void]]:
        """Do the same for `step` records at a time. None may be shorter than `width`."""
        if len(self) >= 256 and width <= GRID_WIDTH:
            # Records of one size lie on a grid, where `take` is nearly twice as fast as `[]`.
            origin, places = int(self.starts[0]) % width, self.starts // width
            if (places * width + origin == self.starts).all():
                count = (len(self.buffer) - origin) // width
                grid = np.ndarray(count, f"V{width}", self.buffer, origin)
                return (grid.take(places[at : at + step]) for at in range(0, len(self), step))
        items = windows(self.buffer, f"V{width}")
        return (items[self.starts[at : at + step]] for at in range(0, len(self), step))

    def after(self, prefix: bytes) -> Bytes | None:
        """Copy what follows `prefix` in each record into a `(len, width)` array.

        Returns None unless there are records, all of one size and all with that prefix.
        """
        size, skip = self.width(), len(prefix)
        if size is None or size < skip:
            return None
        if not 0 < skip < size <= GRID_WIDTH:
            same = self.head(skip).tobytes() == prefix * len(self)
            return self.skip(skip).head(size - skip) if same else None
        # Finding a small record in memory costs more than copying it. So visit each once, and
        # split it while it is in the processor's cache.
        out, step = np.empty(len(self), f"V{size - skip}"), CACHE_BYTES // size
        for number, rows in enumerate(self._blocks(size, step)):
            for at in range(0, skip, 8):  # NumPy has quick loops for items of 8 bytes, and of 1.
                part = prefix[at : at + 8]
                found = np.ndarray(len(rows), f"V{len(part)}", rows, at, size)
                if found.tobytes() != part * len(rows):
                    return None
            out[number * step :][:step] = np.ndarray(len(rows), out.dtype, rows, skip, size)
        return out.view(np.uint8).reshape(len(self), -1)

    def behind(self, heads: "Records") -> "Records":
        """Return a copy of the records, with record `i` of `heads` put before record `i`."""
        buffer = np.concatenate([heads.buffer, self.end_to_end(), np.zeros(8, np.uint8)])
        starts = np.cumsum(self.sizes) - self.sizes + len(heads.buffer)
        starts, sizes = np.stack([heads.starts, starts], 1), np.stack([heads.sizes, self.sizes], 1)
        pieces = Records(buffer, starts.ravel(), sizes.ravel())
        return Records.cut(pieces.join(), heads.sizes + self.sizes)

    def end_to_end(self) -> Bytes:
        """Like `join`, but return a view of the buffer if the records are already adjacent."""
        ends = self.starts + self.sizes
        if len(ends) and (ends[:-1] == self.starts[1:]).all():
            return self.buffer[self.starts[0] : ends[-1]]
        return self.join()

    def join(self) -> Bytes:
        """Copy all the records, end to end, into one writable array."""
        width = self.width()
        if width is not None:
            return self.head(width).reshape(-1)
        # Pieces have a fixed cost and are copied twice, so they pay for many small records.
        if len(self) >= 256 and (mean := int(self.sizes.mean())) < 1536:
            return self._join_in_pieces(min(max(mean, 1), 640))  # Wider ones run over too far.
        view = self.buffer.data
        return np.frombuffer(bytearray().join([view[a:b] for a, b in self._spans()]), np.uint8)

    def _join_in_pieces(self, width: int) -> Bytes:
        """Copy each record as whole pieces of `width` bytes, which NumPy can move in one call.

        A record's last piece runs over, and later pieces overwrite the excess: of assignments
        to one place through an index array, the last remains.
        """
        ends = np.cumsum(self.sizes)
        begins, counts = ends - self.sizes, (self.sizes + (width - 1)) // width
        out = np.empty(ends[-1] + width, np.uint8)
        owners = np.repeat(np.arange(len(self)), counts)
        targets = (begins - (np.cumsum(counts) - counts) * width).take(owners)
        targets += np.arange(0, len(owners) * width, width)
        sources = (self.starts - begins).take(owners)
        sources += targets
        source, target = windows(self.buffer, f"V{width}"), windows(out, f"V{width}")
        late = np.flatnonzero(sources >= len(source))  # These would run past the buffer.
        sources[late] = 0
        step = CACHE_BYTES // width
        for at in range(0, len(sources), step):
            target[targets[at : at + step]] = source[sources[at : at + step]]
        for row in owners[late].tolist():
            out[begins[row] : ends[row]] = self.buffer[self.starts[row] :][: self.sizes[row]]
        return out[:-width]

    def tolist(self) -> list[bytes]:
        """Copy each record into a `bytes` object."""
        width = self.width()
        if width and width <= 1024:
            rows: list[bytes] = self._items(width).tolist()
            return rows
        view = self.buffer.data
        return [view[a:b].tobytes() for a, b in self._spans()]
