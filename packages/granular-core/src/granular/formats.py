"""Codec functions to bind to type names of your own.

>>> from functools import partial
>>> encoders = {"u16": partial(encode_int, size=2, signed=False)}
>>> decoders = {"u16": partial(decode_int, size=2, signed=False)}
"""

from collections.abc import Callable
from typing import Any

from granular.codecs import decoders, encoders
from granular.codecs.arrays import decode_array, encode_array
from granular.codecs.scalars import decode_int, encode_int
from granular.codecs.tables import Table
from granular.codecs.trees import decode_tree, encode_tree

__all__ = [
    "decode_array",
    "decode_image",
    "decode_int",
    "decode_tree",
    "decoders",
    "encode_array",
    "encode_image",
    "encode_int",
    "encode_tree",
    "encoders",
]


def encode_image(value: Any, quality: int = 100, format: str = "jpg") -> bytes:
    """Encode an image as 'jpg' at `quality` (1 to 100) or as 'png', which is always lossless."""
    name = {"jpg": "jpg", "jpeg": "jpg", "png": "png"}.get(format.lower())
    if name is None:
        raise ValueError(f"Cannot encode an image as {format!r}. Use 'jpg' or 'png'.")
    # Not `encoders`, where the caller may have put this very function.
    encode: Callable[..., bytes] = Table("encode")[name]
    return encode(value, quality=quality) if name == "jpg" else encode(value)


def decode_image(record: bytes) -> Any:
    """Decode a JPEG or PNG file to an array of shape (H, W) or (H, W, C)."""
    return Table("decode")["jpg"](record)
