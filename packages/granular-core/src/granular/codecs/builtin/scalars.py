"""Bytes, text, numbers and booleans."""

import operator
import reprlib
import struct
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from bagfile import Records
from bagfile.lowlevel import as_records
from granular.codecs.codec import Codec

_FLOAT = struct.Struct("<d")
# Looking `int.from_bytes` up takes as long as calling it.
_from_bytes = int.from_bytes


def _refuse(name: str, wanted: str, value: Any) -> TypeError:
    return TypeError(
        f"The type {name!r} stores {wanted}, but got {type(value).__name__} "
        f"{reprlib.repr(value)}. Convert the value, or give the key another type."
    )


def _wrong_size(name: str, size: int, record: bytes) -> ValueError:
    return ValueError(
        f"A record of the type {name!r} has {size} byte{'s' * (size > 1)}, but this one has "
        f"{len(record)}. It is damaged, or was written as another type."
    )


def _item(value: Any) -> Any:
    """Unwrap a NumPy scalar, or an array or tensor of rank 0."""
    if getattr(value, "ndim", None) != 0 or hasattr(value, "mask"):
        return value
    # Dates would unwrap to integers. A torch dtype has no kind.
    return value.item() if getattr(value.dtype, "kind", "f") in "biuf" else value


def _words(records: Records, dtype: str) -> NDArray[Any] | None:
    """Read records of 8 bytes each as one array."""
    if records.width() != 8:
        return None
    return records.words().view(f"<{dtype}").astype(dtype, copy=False)


def _column(values: Any, kind: type, dtype: str) -> NDArray[Any] | None:
    """Return an array, or a list of one Python type, as a dtype that holds it exactly."""
    if isinstance(values, list):
        return np.array(values, dtype) if set(map(type, values)) == {kind} else None
    if not isinstance(values, np.ndarray) or values.ndim != 1:
        return None
    alike = values.dtype.kind in {int: "iu", float: "f", bool: "b"}[kind]
    return values.astype(dtype) if alike and np.can_cast(values.dtype, dtype) else None


@dataclass(frozen=True)
class _FixedWidth:
    """The `encode_many` of a type whose records are the items of an array."""

    kind: type
    dtype: str

    def __call__(self, values: Any) -> Records | None:
        if self.dtype == "<u8" and isinstance(values, list) and min(values) < 0:
            return None  # NumPy 1 would wrap it around.
        if (column := _column(values, self.kind, self.dtype)) is None:
            return None
        if self.kind is bool:  # Its bytes can be other than 0 and 1.
            column = column.view(np.uint8) > 0
        return Records.cut(column, column.itemsize)


def encode_bytes(value: Any) -> bytes:
    if not isinstance(value, (bytes, bytearray, memoryview)):
        raise _refuse("bytes", "bytes, a bytearray or a memoryview", value)
    return bytes(value)


def encode_many_bytes(values: Any) -> Records | None:
    return as_records(values) if isinstance(values, list) else None


def decode_bytes(record: bytes) -> bytes:
    return bytes(record)


def encode_utf8(value: Any) -> bytes:
    if not isinstance(value, str):
        raise _refuse("utf8", "a str", value)
    return value.encode()


def encode_many_utf8(values: Any) -> Records:
    return Records.of([*map(str.encode, values)])


def decode_utf8(record: bytes) -> str:
    return str(record, "utf-8")


def decode_many_utf8(records: Records) -> list[str]:
    return list(map(bytes.decode, records.tolist()))


def _integer(name: str, value: Any) -> int:
    # Torch would also turn a one-element tensor of any rank into an index.
    if not getattr(value, "ndim", 0) and not hasattr(value, "mask"):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise _refuse(name, "an integer", value)


def encode_int(
    value: Any,
    size: int | None = None,
    signed: bool = True,
    endian: Literal["little", "big"] = "little",
) -> bytes:
    """Store any integer in `size` bytes, or by default in the fewest that hold it."""
    if type(value) is not int:
        value = _integer("int", value)
    if size is None:
        size = ((~value if value < 0 else value).bit_length() + signed + 7) >> 3 or 1
    try:
        record: bytes = value.to_bytes(size, endian, signed=signed)
    except OverflowError:
        raise OverflowError(
            f"{value} does not fit in {size} {'signed' if signed else 'unsigned'} "
            f"byte{'s' * (size != 1)}. The type 'int' stores any integer."
        ) from None
    return record


def encode_many_int(values: Any) -> Records | None:
    """Store integers that fit int64, each in the fewest bytes."""
    if (column := _column(values, int, "<i8")) is None:
        return None
    limits = 1 << np.arange(7, 63, 8, dtype=np.int64)
    sizes = limits.searchsorted(column ^ (column >> 63), "right").astype(np.int64) + 1
    kept = np.arange(8) < sizes[:, None]
    return Records.cut(column.view(np.uint8).reshape(-1, 8)[kept], sizes)


def decode_int(
    record: bytes,
    size: int | None = None,
    signed: bool = True,
    endian: Literal["little", "big"] = "little",
) -> int:
    """Read an integer, which must have `size` bytes if that is given."""
    if size is not None and len(record) != size:
        raise _wrong_size("int", size, record)
    return _from_bytes(record, endian, signed=signed)


def decode_many_int(records: Records) -> NDArray[np.int64] | None:
    """Read integers as int64, and decline if one may not fit."""
    spare = 8 - records.sizes
    if spare.min() < 0:
        return None
    # Shifting up drops the bytes after the record, and shifting back extends its sign.
    spare <<= 3
    values = records.words().view("<i8").astype(np.int64, copy=False)
    values <<= spare
    values >>= spare
    return values


def encode_i64(value: Any) -> bytes:
    """Store an integer in 8 bytes, signed."""
    return encode_int(value if type(value) is int else _integer("i64", value), 8)


def decode_i64(record: bytes) -> int:
    if len(record) != 8:
        raise _wrong_size("i64", 8, record)
    return _from_bytes(record, "little", signed=True)


def decode_many_i64(records: Records) -> NDArray[np.int64] | None:
    return _words(records, "i8")


def encode_u64(value: Any) -> bytes:
    """Store an integer in 8 bytes, unsigned."""
    return encode_int(value if type(value) is int else _integer("u64", value), 8, False)


def decode_u64(record: bytes) -> int:
    if len(record) != 8:
        raise _wrong_size("u64", 8, record)
    return _from_bytes(record, "little")


def decode_many_u64(records: Records) -> NDArray[np.uint64] | None:
    return _words(records, "u8")


def encode_float(value: Any) -> bytes:
    """Store a number as a little-endian double, if that holds it exactly."""
    if not isinstance(value, float):
        number = _item(value)
        if not isinstance(number, (int, float)):
            raise _refuse("float", "a float of up to 64 bits", value)
        value = float(number)
        if isinstance(number, int) and value != number:
            raise ValueError(f"A float cannot hold {number} exactly. Use the type 'int'.")
    return _FLOAT.pack(value)


def decode_float(record: bytes) -> float:
    if len(record) != 8:
        raise _wrong_size("float", 8, record)
    value: float = _FLOAT.unpack(record)[0]
    return value


def decode_many_float(records: Records) -> NDArray[np.float64] | None:
    return _words(records, "f8")


def encode_bool(value: Any) -> bytes:
    """Store True or False as one byte, 1 or 0."""
    flag = _item(value)
    if not isinstance(flag, int) or flag not in (0, 1):
        raise _refuse("bool", "True or False", value)
    return b"\x01" if flag else b"\x00"


def decode_bool(record: bytes) -> bool:
    if len(record) != 1:
        raise _wrong_size("bool", 1, record)
    if record[0] > 1:
        raise ValueError(
            f"A record of the type 'bool' is 0 or 1, but this one is {record[0]}. "
            "It is damaged, or was written as another type."
        )
    return record[0] == 1


def decode_many_bool(records: Records) -> NDArray[np.bool_] | None:
    if records.width() != 1:
        return None
    flags = records.buffer[records.starts]
    return flags.view(np.bool_) if flags.max() <= 1 else None


def _codec(name: str, encode: Any, decode: Any, encode_many: Any, decode_many: Any) -> Codec:
    return Codec(
        name, encode=encode, decode=decode, encode_many=encode_many, decode_many=decode_many
    )


CODECS = [
    _codec("bytes", encode_bytes, decode_bytes, encode_many_bytes, Records.tolist),
    _codec("utf8", encode_utf8, decode_utf8, encode_many_utf8, decode_many_utf8),
    _codec("int", encode_int, decode_int, encode_many_int, decode_many_int),
    _codec("i64", encode_i64, decode_i64, _FixedWidth(int, "<i8"), decode_many_i64),
    _codec("u64", encode_u64, decode_u64, _FixedWidth(int, "<u8"), decode_many_u64),
    _codec("float", encode_float, decode_float, _FixedWidth(float, "<f8"), decode_many_float),
    _codec("bool", encode_bool, decode_bool, _FixedWidth(bool, "?"), decode_many_bool),
]
