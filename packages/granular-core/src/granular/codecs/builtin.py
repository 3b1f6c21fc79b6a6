"""Granular's own codecs, which arrive through the same hook as a plugin's."""

from typing import Any

from granular.codecs import arraybatch, arrays, scalars, trees
from granular.codecs.codec import Codec, hookimpl


@hookimpl
def granular_codecs() -> list[Codec]:
    """Return the codecs that need nothing but NumPy and msgpack."""
    batched: list[tuple[str, Any, Any, Any]] = [
        ("bytes", scalars.encode_bytes, scalars.decode_bytes, scalars.decode_many_bytes),
        ("utf8", scalars.encode_utf8, scalars.decode_utf8, scalars.decode_many_utf8),
        ("int", scalars.encode_int, scalars.decode_int, scalars.decode_many_int),
        ("i64", scalars.encode_i64, scalars.decode_i64, scalars.decode_many_i64),
        ("u64", scalars.encode_u64, scalars.decode_u64, scalars.decode_many_u64),
        ("float", scalars.encode_float, scalars.decode_float, scalars.decode_many_float),
        ("bool", scalars.encode_bool, scalars.decode_bool, scalars.decode_many_bool),
    ]
    return [
        *(Codec(name, encode=e, decode=d, decode_many=many) for name, e, d, many in batched),
        Codec(
            "array",
            encode=arrays.encode_array,
            decode=arrays.decode_array,
            decode_many=arraybatch.decode_many_array,
            decode_part=arrays.decode_part_array,
        ),
        Codec("msgpack", encode=trees.encode_msgpack, decode=trees.decode_msgpack),
        Codec("tree", encode=trees.encode_tree, decode=trees.decode_tree),
    ]
