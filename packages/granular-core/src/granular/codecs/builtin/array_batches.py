"""Many array records at once, with their headers parsed and checked in NumPy.

For an unusual or damaged record, these functions return None. The caller then decodes the batch
one record at a time, which reads the unusual and names the damaged.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagfile import Ints, Records
from granular.codecs.builtin.arrays import Layout, read_header
from granular.codecs.builtin.arrays import header as make_header
from granular.ragged import Ragged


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


def encode_many_array(values: Any) -> Records | None:
    """Store the rows of an array or a `Ragged`, making each distinct header once."""
    if isinstance(values, np.ndarray) and values.ndim > 1:
        head = np.frombuffer(make_header(values.dtype, values.shape[1:]), np.uint8)
        data = np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)
        rows = np.hstack([np.broadcast_to(head, (len(values), len(head))), data])
        return Records.cut(rows, rows.shape[1])
    if not isinstance(values, Ragged) or values.values.nbytes > 2048 * len(values):
        return None  # Long rows are as quick one at a time, with fewer copies.
    if values.shapes.shape[1] != 1:
        return None
    lengths, which = np.unique(values.shapes[:, 0], return_inverse=True)
    heads = Records.of([make_header(values.dtype, (length,)) for length in lengths.tolist()])
    sizes = values.shapes[:, 0] * values.dtype.itemsize
    return Records.cut(values.values, sizes).behind(heads[which])


def decode_many_array(records: Records) -> NDArray[Any] | Ragged | None:
    """Read arrays of one shape as one array, and those of one dtype and rank as a `Ragged`."""
    if (first := _first_layout(records)) is None:
        return None
    dtype, shape, header = first
    if (data := records.after(header)) is not None:
        return np.ndarray((len(records), *shape), dtype, data)
    if len(shape) == 1 and (vectors := _vectors(records, dtype)) is not None:
        return vectors
    if (found := _locate(records, first)) is None:
        return None
    shapes, contents = found
    if (shapes == shapes[0]).all():
        return None  # One shape, but spelt in different ways by some other writer.
    return Ragged(contents.join().view(dtype), shapes)


def slice_many_array(records: Records, spans: Ints) -> NDArray[Any] | Ragged | None:
    """Read `array[start:stop]` of each, for a line of `spans`, and copy no more than that."""
    if (first := _first_layout(records)) is None or (found := _locate(records, first)) is None:
        return None
    dtype, (shapes, data) = first[0], found
    width = dtype.itemsize * shapes[:, 1:].prod(1)
    starts, stops = np.minimum(spans.T, shapes[:, 0])
    shapes[:, 0] = np.maximum(stops - starts, 0)
    parts = Records(data.buffer, data.starts + starts * width, shapes[:, 0] * width)
    values = parts.join().view(dtype)
    even = (shapes == shapes[0]).all()
    return values.reshape(len(shapes), *shapes[0]) if even else Ragged(values, shapes)


def _first_layout(records: Records) -> Layout | None:
    start, size = int(records.starts[0]), int(records.sizes[0])
    return read_header(records.buffer.data[start : start + size])


@functools.lru_cache(16)
def _vector_headers(dtype: np.dtype[Any], longest: int) -> tuple[NDArray[Any], NDArray[Any], Ints]:
    """Tabulate our header for a vector by the size of its record: 16 bytes, a mask, a length.

    The length is 0 for a size that no vector has.
    """
    sizes = longest * dtype.itemsize + 17
    headers, lengths = bytearray(16 * sizes), np.zeros(sizes, np.int64)
    for count in range(longest + 1):
        start = make_header.__wrapped__(dtype, (count,))  # These would flood its cache.
        if len(start) <= 16:
            size = len(start) + count * dtype.itemsize
            headers[16 * size : 16 * size + len(start)], lengths[size] = start, len(start)
    masks = (np.arange(16) < lengths[:, None]) * np.uint8(255)
    return np.frombuffer(headers, np.uint64).reshape(-1, 2), masks.view(np.uint64), lengths


def _vectors(records: Records, dtype: np.dtype[Any]) -> Ragged | None:
    """Read many short vectors, if each has the header that the size of its record implies."""
    longest = int(records.sizes.max()) // dtype.itemsize
    if len(records) < 1024 or longest > 4096 or dtype.itemsize > 8 or records.sizes.min() < 8:
        return None
    headers, masks, lengths = _vector_headers(dtype, 1 << longest.bit_length())
    skips = lengths.take(records.sizes)
    # Eight readable bytes follow each record.
    found = Records(records.buffer, records.starts, records.sizes + 8).head(16).view(np.uint64)
    found &= masks.take(records.sizes, 0)
    if not skips.all() or (found != headers.take(records.sizes, 0)).any():
        return None
    data = Records(records.buffer, records.starts + skips, records.sizes - skips)
    return Ragged(data.join().view(dtype), (data.sizes // dtype.itemsize)[:, None])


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


def _locate(records: Records, first: Layout) -> tuple[Ints, Records] | None:
    """Return the shapes and the data of arrays that all have the dtype and rank of the first."""
    dtype, rank = first[0], len(first[1])
    prefix = first[2][: len(dtype.str) + 3]
    # A rank of 16 or more is stored in another form.
    if not 0 < rank < 16 or records.sizes.min() < len(prefix):
        return None
    if not _all_start_with(records, prefix):
        return None
    rest = _after(records, len(prefix))  # Each dimension, the size of the data, and the data.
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
    return shapes, data


def first_dimensions(records: Records) -> Ints | None:
    """Return each array's first dimension, or None if one has none or an unusual header."""
    if records.sizes.min() < 8:
        return None
    # An array of three items, a dtype's name of three or four letters, then a shape.
    start = records.words().view(np.uint8).reshape(-1, 8)
    letters = start[:, 1].astype(np.int64) - 0xA0
    if (start[:, 0] != 0x93).any() or letters.min() < 3 or letters.max() > 4:
        return None
    ranks = start[np.arange(len(start)), 2 + letters]
    if ranks.min() < 0x91 or ranks.max() > 0x9F:
        return None
    found = _DIMENSION.read(records.skip(3 + letters))
    return found[0] if found else None
