"""One array as a record: msgpack `[dtype, shape, data]`, with the data in C order."""

import functools
import math
import re
import reprlib
import sys
from typing import Any

import msgpack
import numpy as np
from numpy.typing import NDArray

# Text from a record reaches np.dtype only in this form: no objects, fields or empty items.
_PLAIN = re.compile(r"[<>|][biufcmMSUV][1-9]\d{0,9}(\[\d{0,9}[a-zA-Z]{1,2}\])?", re.ASCII)
_MAX_RANK = 64
_MAX_BYTES = 2**32 - 1  # The largest msgpack bin.
MAX_HEADER = 1024
_LARGE = 1 << 15  # From this many bytes, a copy costs more than the work to avoid it.


def _imported(module: str, name: str) -> Any:
    """Return a class for `isinstance`, or `()` if nobody has imported its module yet."""
    return getattr(sys.modules.get(module), name, ())


def as_array(value: Any) -> NDArray[Any]:
    """View an array, a NumPy scalar or a CPU tensor as a plain NumPy array."""
    if isinstance(value, _imported("numpy.ma", "MaskedArray")):
        raise TypeError("A masked array would lose its mask. Store its data and mask apart.")
    if isinstance(value, _imported("torch", "Tensor")):
        try:
            value = value.detach().resolve_conj().resolve_neg().numpy()
        except (TypeError, RuntimeError) as error:
            raise TypeError(
                f"Cannot store a {value.dtype} tensor on {value.device}: {error}. Make it a dense "
                "CPU tensor with a dtype that NumPy has, as in tensor.cpu().float()."
            ) from error
    if not hasattr(value, "__array__"):
        raise TypeError(
            f"Expected an array or a CPU tensor, but got {type(value).__name__} "
            f"{reprlib.repr(value)}. Give it a dtype with np.asarray(value, dtype)."
        )
    return np.asarray(value)


@functools.lru_cache(256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the text that a dtype is stored as, if that text reads back as the same dtype."""
    if not _PLAIN.fullmatch(dtype.str) or dtype.names is not None or np.dtype(dtype.str) != dtype:
        raise TypeError(
            f"Cannot store an array of dtype {dtype}. Convert it to numbers, booleans, dates or "
            "fixed-width strings; a structured array can go in a 'tree' as a dict of its fields."
        )
    return dtype.str


@functools.lru_cache(4096)
def header(dtype: np.dtype[Any], shape: tuple[int, ...]) -> bytes:
    """Return the bytes of a record that come before the data."""
    name = dtype_name(dtype)
    size = math.prod(shape) * dtype.itemsize
    if size > _MAX_BYTES:
        raise ValueError(f"An array must be under 4 GiB, but this one has {size} bytes. Split it.")
    # msgpack has no call for a bin's header alone: swap the empty bin's for the right one.
    tag, width = (b"\xc4", 1) if size < 1 << 8 else (b"\xc5", 2) if size < 1 << 16 else (b"\xc6", 4)
    start: bytes = msgpack.packb((name, shape, b""))[:-2]
    return start + tag + size.to_bytes(width, "big")


def encode_array(value: Any) -> bytes:
    """Store an array of any plain dtype and any strides, or a CPU tensor."""
    if type(value) is not np.ndarray:
        value = as_array(value)
    start = header(value.dtype, value.shape)
    if value.nbytes < _LARGE:
        data: bytes = value.tobytes()
        return start + data
    return b"".join((start, np.ascontiguousarray(value).reshape(-1).view(np.uint8).data))


class BadArrayError(ValueError):
    """A record, or a part of one, is not the array that it should be."""


def _damaged(fault: str) -> BadArrayError:
    return BadArrayError(
        f"Not a stored array: {fault}. It is damaged, or was written as another type."
    )


@functools.lru_cache(256)
def _dtype(name: Any) -> np.dtype[Any]:
    if not isinstance(name, str) or not _PLAIN.fullmatch(name):
        raise ValueError(f"{reprlib.repr(name)} is not a plain dtype")
    return np.dtype(name)


def _measure(name: Any, shape: Any) -> tuple[np.dtype[Any], int]:
    """Check a stored dtype and shape, and return the dtype and the size of the data."""
    dtype = _dtype(name)
    if not (
        type(shape) is tuple
        and len(shape) <= _MAX_RANK
        and all(type(size) is int and size >= 0 for size in shape)
    ):
        raise ValueError(f"{reprlib.repr(shape)} is not a shape")
    return dtype, math.prod(shape) * dtype.itemsize


def build_array(dtype_text: Any, shape: Any, data: Any) -> NDArray[Any]:
    """Make a writable array from a dtype's `str`, a tuple and bytes, or raise `ValueError`."""
    try:
        dtype, size = _measure(dtype_text, shape)
        if type(data) is not bytes:
            raise ValueError(f"its data is {type(data).__name__}, not bytes")
        if len(data) != size:
            raise ValueError(f"{dtype} of shape {shape} needs {size} bytes, but has {len(data)}")
        return np.ndarray(shape, dtype, data).copy()
    except (TypeError, ValueError) as error:
        raise _damaged(str(error)) from None


Layout = tuple[np.dtype[Any], tuple[int, ...], bytes]

# The last layout seen for each record size. Comparing a header is quicker than parsing it.
_layouts: dict[int, Layout] = {}


def parse_header(head: bytes | memoryview, record_size: int) -> Layout | None:
    """Return dtype, shape and header from a record's start, if it has the form that we write.

    Other writers may spell the header differently. Their arrays must be decoded whole.
    """
    unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=MAX_HEADER)
    unpacker.feed(head[:MAX_HEADER])
    try:
        unpacker.read_array_header()
        name, shape = unpacker.unpack(), unpacker.unpack()
        dtype, size = _measure(name, shape)
        start = header(dtype, shape)
    except (TypeError, ValueError, msgpack.UnpackException):
        return None
    sound = head[: len(start)] == start and record_size == len(start) + size
    return (dtype, shape, start) if sound else None


def read_header(record: bytes | memoryview) -> Layout | None:
    """Parse the header of a whole record, unless the last record of its size had the same."""
    layout = _layouts.get(len(record))
    if layout is not None and record[: len(layout[2])] == layout[2]:
        return layout
    if (layout := parse_header(record, len(record))) is None:
        return None
    try:
        np.ndarray(layout[1], layout[0], record, len(layout[2]))
    except (TypeError, ValueError):  # NumPy limits the rank, and the shape even of an empty array.
        return None
    if len(_layouts) >= 4096:
        _layouts.clear()
    _layouts[len(record)] = layout
    return layout


def decode_array(record: bytes) -> NDArray[Any]:
    """Read an array. It is writable, and shares no memory with the record."""
    if layout := read_header(record):
        dtype, shape, start = layout
        return np.ndarray(shape, dtype, record, len(start)).copy()
    try:
        name, shape, data = msgpack.unpackb(record, use_list=False, max_array_len=_MAX_RANK)
    except (TypeError, ValueError) as error:
        raise _damaged(f"it is not msgpack [dtype, shape, data] ({error!r})") from None
    return build_array(name, shape, data)


def decode_part_array(record: memoryview, index: Any) -> Any:
    """Read `array[index]`, and copy no more than that."""
    if layout := read_header(record):
        dtype, shape, start = layout
        return np.ndarray(shape, dtype, record, len(start))[index].copy()
    return decode_array(bytes(record))[index].copy()
