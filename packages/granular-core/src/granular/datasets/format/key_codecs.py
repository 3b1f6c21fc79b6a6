"""Find the codec that decodes a key's records, even an early release's, or say why none can."""

import functools
import math
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal

import msgpack
import numpy as np

from bagfile import Records
from granular import codecs
from granular.codecs import Codec, TypeName, find_decoder
from granular.codecs.registry import why_no_codec
from granular.codecs.type_names import RENAMED

Decoders = Mapping[str, Any] | None
"""From type name to a function that takes bytes. None leaves all records undecoded."""
Options = Mapping[str, Any] | None
"""From the name of an option for reading to its value."""

_WITH_ARGUMENTS = re.compile(r"(\w+)\((.*)\)")
_RAW = Codec("bytes", encode=bytes, decode=bytes, decode_many=Records.tolist)


def find_codec(
    key: str, type_name: str, decoders: Decoders, early: bool, options: Options = None
) -> Codec:
    """Return the codec for a bag. An `early` bag, from before Granular 0.20, has a leading zero."""
    if decoders is None:
        return _RAW
    item = TypeName(type_name).item
    if early:
        return find_old_decoder(key, item, decoders, options)
    return find_decoder(item, decoders, options)


def try_codec(key: str, type_name: str, decoders: Mapping[str, Any], early: bool) -> Codec | str:
    """Like `find_codec`, but return the reason if there is none."""
    try:
        return find_codec(key, type_name, decoders, early)
    except KeyError:
        return why_no_codec(TypeName(type_name).base)
    except ImportError as error:
        return str(error)


def missing_codec(key: str, type_name: str) -> str | None:
    """Say why no installed codec can decode a key of this type, or return None if one can."""
    reason = try_codec(key, type_name, codecs.decoders, early=False)
    if isinstance(reason, str) and isinstance(
        try_codec(key, type_name, codecs.decoders, True), str
    ):
        return reason
    return None


def find_old_decoder(
    key: str, type_name: str, table: Mapping[str, Any], options: Options = None
) -> Codec:
    """Return the codec for a bag whose table starts with a zero, as all did before 0.20."""
    arguments: list[str] = []
    if type_name not in table:
        if match := _WITH_ARGUMENTS.fullmatch(type_name):
            type_name, arguments = match[1], [word.strip() for word in match[2].split(",")]
        if type_name not in table:
            # Release 0.7.0 looked codecs up by key.
            by_key = key in table and table[key] is not codecs.decoders.get(key)
            type_name = key if by_key else RENAMED.get(type_name, type_name)
    codec = find_decoder(type_name, table, options)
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


def upgrader(key: str, type_name: str) -> Callable[[bytes], bytes] | None:
    """Return what gives an early record today's encoding, or None if it has that already."""
    early = try_codec(key, type_name, codecs.decoders, early=True)
    if isinstance(early, str) or early.name not in ("int", "array"):
        return None
    return lambda record: early.encode(early.decode(record))


def _only(codec: Codec, decode: Callable[[bytes], Any]) -> Codec:
    return replace(
        codec, decode=decode, decode_many=None, decode_part=None, measure=None, decode_slice=None
    )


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
