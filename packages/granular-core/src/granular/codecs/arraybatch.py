"""Many array records at once, with their headers parsed and checked in NumPy.

Whatever is unusual or unsound is declined, and so left to the decoder of single records.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagfile import Records
from granular.codecs.arrays import read_header
from granular.ragged import Ragged

Ints = NDArray[np.int64]


class _Field:
    """Reads one msgpack item, a tag byte and a big-endian number, from each of many records."""

    def __init__(self, widths: dict[int, int]) -> None:
        """Take the size of the number after each tag; 0 means that the tag is the number."""
        self.length = np.full(256, 2**40, np.int64)  # Other tags overrun any record.
        self.shift = np.zeros(256, np.int64)
        self.mask = np.zeros(256, np.int64)
        for tag, width in widths.items():
            self.length[tag] = 1 + width
            self.shift[tag] = 56 - 8 * width
            self.mask[tag] = 256 ** max(width, 1) - 1

    def read(self, records: Records) -> tuple[Ints, Records] | None:
        """Return the numbers and the rest of the records, or None if one lacks such an item."""
        words = records.words()
        tags = words.view(np.uint8)[::8].astype(np.intp)
        lengths = self.length.take(tags)
        sizes = records.sizes - lengths
        if sizes.min() < 0:
            return None
        numbers = words.view(">i8").astype(np.int64)
        numbers >>= self.shift.take(tags)
        numbers &= self.mask.take(tags)
        return numbers, Records(records.buffer, records.starts + lengths, sizes)


_DIMENSION = _Field(dict.fromkeys(range(0x80), 0) | {0xCC: 1, 0xCD: 2, 0xCE: 4})
_BIN_SIZE = _Field({0xC4: 1, 0xC5: 2, 0xC6: 4})


def decode_many_array(records: Records) -> NDArray[Any] | Ragged | None:
    """Read arrays of one shape as one array, and those of one dtype and rank as a `Ragged`."""
    start, size = int(records.starts[0]), int(records.sizes[0])
    first = read_header(records.buffer.data[start : start + size])
    if first is None:
        return None
    dtype, shape, header = first
    if records.width() == size and (data := _even(records, header, size)) is not None:
        return np.ndarray((len(records), *shape), dtype, data)
    prefix = header[: len(dtype.str) + 3]
    # A rank of 16 or more is stored in another form.
    if not 0 < len(shape) < 16 or records.sizes.min() < len(prefix):
        return None
    if not _all_start_with(records, prefix):
        return None
    return _uneven(_after(records, len(prefix)), dtype, len(shape))


def _even(records: Records, header: bytes, size: int) -> NDArray[np.uint8] | None:
    """Return the data of records of one size, if all have this header."""
    skip = len(header)
    if not skip < size <= 512:
        data = _after(records, skip).head(size - skip)
        return data if _all_start_with(records, header) else None
    # Finding a small record in memory costs more than copying it. So visit each once, and split
    # it while it is in the processor's cache.
    data = np.empty(len(records), f"V{size - skip}")
    step = (256 << 10) // size
    for start in range(0, len(records), step):
        rows = records[start : start + step].head(size)
        if np.ndarray(len(rows), f"V{skip}", rows, 0, size).tobytes() != header * len(rows):
            return None
        data[start : start + step] = np.ndarray(len(rows), data.dtype, rows, skip, size)
    return data.view(np.uint8)


def _after(records: Records, count: int) -> Records:
    """Skip bytes that every record is known to have."""
    return Records(records.buffer, records.starts + count, records.sizes - count)


def _all_start_with(records: Records, prefix: bytes) -> bool:
    """Compare 8 bytes at a time. No record may be shorter than the prefix."""
    for offset in range(0, len(prefix), 8):
        part = prefix[offset : offset + 8]
        words = (_after(records, offset) if offset else records).words()
        if len(part) < 8:
            words &= np.uint64(256 ** len(part) - 1)
        if (words != np.uint64(int.from_bytes(part, "little"))).any():
            return False
    return True


def _uneven(rest: Records, dtype: np.dtype[Any], rank: int) -> Ragged | None:
    """Read what follows the dtype and rank: each dimension, the size of the data, the data."""
    shapes = np.empty((len(rest), rank), np.int64)
    # In floats a product cannot wrap around, and is exact for any size that a bin can have.
    needed = np.full(len(rest), float(dtype.itemsize))
    for axis in range(rank):
        if (field := _DIMENSION.read(rest)) is None:
            return None
        shapes[:, axis], rest = field
        needed *= field[0]
    if (field := _BIN_SIZE.read(rest)) is None:
        return None
    sizes, data = field
    if (sizes != data.sizes).any() or (sizes != needed).any():
        return None
    # NumPy refuses an empty array too, if its other dimensions multiply to too much.
    if rank > 1 and np.maximum(shapes[sizes == 0], 1.0).prod(1).max(initial=0) > 2**31:
        return None
    if (shapes == shapes[0]).all():
        return None  # One shape, but spelt in different ways by some other writer.
    return Ragged(data.join().view(dtype), shapes)
