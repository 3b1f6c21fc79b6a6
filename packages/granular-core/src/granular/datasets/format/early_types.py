"""The encodings of early Granular releases. Datasets written since never come through here."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import msgpack
import numpy as np

from bagfile import Records
from granular.codecs import Codec, decoders, find_decoder

_RENAMED = {"jpeg": "jpg", "arraytree": "tree"}
_WITH_ARGUMENTS = re.compile(r"(\w+)\((.*)\)")


def find_old_decoder(key: str, type_name: str, table: Mapping[str, Any]) -> Codec:
    """Return the codec for a bag whose table starts with a zero, as all did before 0.20."""
    arguments: list[str] = []
    if type_name not in table:
        if match := _WITH_ARGUMENTS.fullmatch(type_name):
            type_name, arguments = match[1], [word.strip() for word in match[2].split(",")]
        if type_name not in table:
            # Release 0.7.0 looked codecs up by key.
            by_key = key in table and table[key] is not decoders.get(key)
            type_name = key if by_key else _RENAMED.get(type_name, type_name)
    codec = find_decoder(type_name, table)
    if not codec.installed:
        return _only(codec, lambda record: codec.decode(record, *arguments))  # type: ignore[call-arg,unused-ignore]
    if codec.name == "int":
        order: Literal["big", "little"] = "big" if "big" in arguments else "little"
        return _only(codec, functools.partial(int.from_bytes, byteorder=order))
    if codec.name == "array" and arguments:
        return _only(codec, lambda record: _array(record, arguments[0], map(int, arguments[1:])))
    if codec.name == "array":
        return replace(
            codec,
            decode=functools.partial(_any_array, codec),
            decode_many=functools.partial(_current_arrays, codec),
            decode_part=lambda record, index: _any_array(codec, bytes(record))[index],
        )
    return codec


def _only(codec: Codec, decode: Callable[[bytes], Any]) -> Codec:
    return replace(codec, decode=decode, decode_many=None, decode_part=None)


def _array(data: bytes, dtype_name: str, sizes: Any) -> Any:
    if not re.fullmatch(r"[<>|=]?\w+(\[\w+\])?", dtype_name):
        raise ValueError(f"{dtype_name!r} is not a plain dtype.")
    dtype, shape = np.dtype(dtype_name), tuple(sizes)
    if dtype.hasobject or math.prod(shape) * dtype.itemsize != len(data):
        raise ValueError(f"{len(data)} bytes are not a plain {dtype} array of shape {shape}.")
    return np.frombuffer(data, dtype).reshape(shape).copy()


def _any_array(codec: Codec, record: bytes) -> Any:
    """Releases 0.7.0 and 0.8.0 put the length of a `[dtype, shape]` header first."""
    if record[:1] == b"\x93" and b"\xa0" <= record[1:2] <= b"\xbf":
        return codec.decode(record)
    stop = 4 + int.from_bytes(record[:4], "little")
    try:
        return _array(record[stop:], *msgpack.unpackb(record[4:stop]))
    except (TypeError, OverflowError) as error:
        raise ValueError(f"Not a stored array: {error}") from None


def _current_arrays(codec: Codec, records: Records) -> Any:
    current = records.sizes.min() >= 2 and (records.words() & np.uint64(0xE0FF) == 0xA093).all()
    return codec.decode_many(records) if current and codec.decode_many else None
