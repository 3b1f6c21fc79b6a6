"""Granular's own codecs, which need nothing but NumPy and msgpack."""

from granular.codecs.builtin import array_batches, arrays, scalars, trees
from granular.codecs.codec import Codec

_CODECS = [
    *scalars.CODECS,
    Codec(
        "array",
        encode=arrays.encode_array,
        decode=arrays.decode_array,
        encode_many=array_batches.encode_many_array,
        decode_many=array_batches.decode_many_array,
        decode_part=arrays.decode_part_array,
    ),
    Codec("msgpack", encode=trees.encode_msgpack, decode=trees.decode_msgpack),
    Codec("tree", encode=trees.encode_tree, decode=trees.decode_tree),
]

BUILTIN = {codec.name: codec for codec in _CODECS}
"""The codecs of granular-core by name, whatever a plugin or a program puts in their place."""
