"""Nested lists and dicts: `msgpack`, and `tree`, which also holds arrays."""

import reprlib
from collections.abc import Callable
from typing import Any

import msgpack
import numpy as np

from bagfile import LimitError, limits
from granular.codecs.builtin import arrays

_LEAVES = frozenset([str, int, float, bool, bytes, type(None)])
# msgpack allocates a list as soon as it reads the length. Longer ones are checked first.
_TRUSTED_LENGTH = 4096
# This depth always passes, so that small records need not look the limit up.
_SHALLOW = 32
# msgpack's parser stops at this depth.
_STACK = 1024
_NOT_CONTAINERS = bytes(set(range(256)) - {*range(0x80, 0xA0), *range(0xDC, 0xE0)})


def _too_deep(depth: int) -> LimitError:
    return LimitError(
        f"A value's lists and dicts are nested past the limit nesting of {depth}. If the data is "
        "sound, raise granular.limits.nesting, or set GRANULAR_MAX_NESTING."
    )


def _check_nesting(record: bytes) -> None:
    """Refuse a record that is nested past the limit, without building any of it."""
    # Each level needs a byte that starts a list or dict. In a short record, count those.
    most = len(record.translate(None, _NOT_CONTAINERS)) if len(record) < 4096 else len(record)
    if most <= _SHALLOW or most <= (depth := max(limits.nesting, _SHALLOW)) or depth >= _STACK:
        return
    # msgpack has no setting for depth, so use up the levels that it would allow beyond ours.
    unpacker = msgpack.Unpacker(
        max_buffer_size=len(record) + _STACK, read_size=len(record) + _STACK
    )
    unpacker.feed(b"\x91" * (_STACK - depth))
    unpacker.feed(record)
    try:
        unpacker.skip()
    except msgpack.StackError:
        raise _too_deep(depth) from None
    except (ValueError, msgpack.UnpackException):
        pass  # Damage, which decoding will describe.


def _is_number(value: Any) -> bool:
    """Tell whether this is a NumPy scalar that a Python number holds exactly."""
    return isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8


def _convert(value: Any) -> Any:
    """Convert or refuse a value that msgpack does not know."""
    if _is_number(value):
        return value.item()
    if isinstance(value, int):
        raise OverflowError(
            f"msgpack holds integers from -2**63 to 2**64 - 1, but got one of "
            f"{value.bit_length()} bits. Give it a key of the type 'int'."
        )
    remedy = "Use the type 'tree' for arrays" if hasattr(value, "__array__") else "Convert it"
    raise TypeError(
        f"Cannot store {type(value).__name__} {reprlib.repr(value)}: msgpack holds None, "
        f"booleans, numbers, strings, bytes, lists and dicts. {remedy}."
    )


def _key(value: Any) -> Any:
    return tuple(map(_key, value)) if isinstance(value, list) else value


def _dict(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    return {_key(key): value for key, value in pairs}


def _unpack(record: bytes, list_hook: Callable[[list[Any]], Any] | None) -> Any:
    if len(record) > _SHALLOW:
        _check_nesting(bytes(record))
    try:
        return msgpack.unpackb(
            record, strict_map_key=False, list_hook=list_hook, max_array_len=_TRUSTED_LENGTH
        )
    except (TypeError, ValueError):
        pass  # A tuple as a key, a long list, or damage.
    try:
        unpacker = msgpack.Unpacker(max_buffer_size=len(record))
        unpacker.feed(record)
        unpacker.skip()  # Builds nothing, and fails unless every promised item is there.
        return msgpack.unpackb(
            record, strict_map_key=False, list_hook=list_hook, object_pairs_hook=_dict
        )
    except (TypeError, ValueError, RecursionError, msgpack.UnpackException) as error:
        if isinstance(error, arrays.BadArrayError):
            raise
        raise ValueError(
            f"Not a msgpack value ({type(error).__name__}: {error}). "
            "It is damaged, or was written as another type."
        ) from None


def _bottomless() -> LimitError:
    return LimitError(
        "The value contains itself, or is nested more deeply than msgpack can hold, whatever "
        "granular.limits.nesting is. Flatten it."
    )


def encode_msgpack(value: Any) -> bytes:
    """Store nested lists and dicts of plain values."""
    # msgpack writes one level deeper than it reads, so an outer list uses that level up.
    try:
        record: bytes = msgpack.packb([value], default=_convert)[1:]
    except ValueError as error:
        if "recursion" not in str(error):
            raise
        raise _bottomless() from None
    if len(record) > _SHALLOW:
        _check_nesting(record)
    return record


def decode_msgpack(record: bytes) -> Any:
    """Read nested lists and dicts. Tuples return as lists, except as keys."""
    return _unpack(record, None)


def _is_array(items: list[Any]) -> bool:
    return (
        len(items) == 4
        and isinstance(items[0], str)
        and items[0] == "_"
        and isinstance(items[1], str)
        and isinstance(items[2], list)
        and isinstance(items[3], (bytes, bytearray, memoryview))
    )


def _lower(value: Any) -> Any:
    """Replace each array with the list that stands for it."""
    if type(value) in _LEAVES:
        return value
    if isinstance(value, dict):
        for key in value:
            if isinstance(key, tuple):
                _lower(key)
        return {key: _lower(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)) and not isinstance(value, msgpack.ExtType):
        items = [_lower(item) for item in value]
        if _is_array(items):
            raise ValueError(
                f"A tree cannot hold {reprlib.repr(value)}: a list of '_', a string, a list and "
                "bytes would read back as an array. Change it, or use the type 'msgpack'."
            )
        return items
    if isinstance(value, (str, bytes)) or _is_number(value) or not hasattr(value, "__array__"):
        return value
    array = arrays.as_array(value)
    return ["_", arrays.dtype_name(array.dtype), array.shape, array.tobytes()]


def _lift(items: list[Any]) -> Any:
    return arrays.build_array(items[1], tuple(items[2]), items[3]) if _is_array(items) else items


def encode_tree(value: Any) -> bytes:
    """Store nested lists and dicts of plain values, arrays and CPU tensors."""
    try:
        return encode_msgpack(_lower(value))
    except RecursionError:
        raise _bottomless() from None


def decode_tree(record: bytes) -> Any:
    """Read nested lists and dicts with writable arrays. Tuples return as lists, except as keys."""
    return _unpack(record, _lift)
