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
    first = read_header(next(iter(records[:1])))
    if first is None:
        return None
    dtype, shape, header = first
    width = records.width()
    if width is not None and _all_start_with(records, header):
        data = records.skip(len(header)).head(width - len(header))
        return np.ndarray((len(records), *shape), dtype, data)
    if not 0 < len(shape) < 16:  # A larger rank is stored in another form.
        return None
    return _uneven(records, dtype, len(shape), header[: len(dtype.str) + 3])


def _all_start_with(records: Records, prefix: bytes) -> bool:
    if records.sizes.min() < len(prefix):
        return False
    return records.head(len(prefix)).tobytes() == prefix * len(records)


def _uneven(records: Records, dtype: np.dtype[Any], rank: int, prefix: bytes) -> Ragged | None:
    """Read records that should all begin with `prefix`, which holds dtype and rank."""
    if not _all_start_with(records, prefix):
        return None
    rest = records.skip(len(prefix))
    shapes = np.empty((len(records), rank), np.int64)
    # In floats a product cannot wrap around, and is exact for any size that a bin can have.
    needed = np.full(len(records), float(dtype.itemsize))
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
