"""Codec functions to bind to type names of your own.

>>> from functools import partial
>>> encoders = {"u16": partial(encode_int, size=2, signed=False)}
>>> decoders = {"u16": partial(decode_int, size=2, signed=False)}
"""

from collections.abc import Callable
from typing import Any

from granular.codecs import decoders, encoders
from granular.codecs.builtin.arrays import decode_array, encode_array
from granular.codecs.builtin.scalars import decode_int, encode_int
from granular.codecs.builtin.trees import decode_tree, encode_tree
from granular.codecs.registry import CodecFunctions

__all__ = [
    "decode_array",
    "decode_image",
    "decode_int",
    "decode_tree",
    "decode_video",
    "decoders",
    "encode_array",
    "encode_image",
    "encode_int",
    "encode_tree",
    "encode_video",
    "encoders",
]


def encode_image(value: Any, quality: int = 100, format: str = "jpg") -> bytes:
    """Encode an image as 'jpg' or 'webp' at `quality` (1 to 100), or as 'png', without loss."""
    name = {"jpg": "jpg", "jpeg": "jpg", "png": "png", "webp": "webp"}.get(format.lower())
    if name is None:
        raise ValueError(f"Cannot encode an image as {format!r}. Use 'jpg', 'png' or 'webp'.")
    # Not `encoders`, where the caller may have put this very function.
    encode: Callable[..., bytes] = CodecFunctions("encode")[name]
    return encode(value) if name == "png" else encode(value, quality=quality)


def decode_image(record: bytes) -> Any:
    """Decode a JPEG, PNG or WebP file to an array of shape (H, W) or (H, W, C)."""
    return CodecFunctions("decode")["jpg"](record)


def encode_video(
    array: Any, fps: float = 20, format: str = "mp4", codec: str | None = None
) -> bytes:
    """Encode uint8 frames of shape (T, H, W, 3) as 'mp4' ('h264', 'vp9' or 'mpeg4') or 'webm'.

    The codec may also come third, in place of the format, as it does from Granular 0.22 on.
    """
    if format not in ("mp4", "webm"):
        if codec is not None:
            raise ValueError(f"Cannot encode a video as {format!r}. Use 'mp4' or 'webm'.")
        format, codec = "mp4", format
    if format == "webm" and codec not in (None, "vp9", "libvpx-vp9"):
        raise ValueError(f"A WebM's codec must be 'vp9', not {codec!r}. Use the format 'mp4'.")
    encode: Callable[..., bytes] = CodecFunctions("encode")[format]
    if format == "webm" or codec is None:
        return encode(array, fps=fps)
    return encode(array, fps=fps, codec=codec)


def decode_video(buffer: bytes, *_: Any) -> Any:
    """Decode an MP4 or WebM file to uint8 frames of shape (T, H, W, 3).

    Further arguments, which Granular 0.6 takes from a type's name, are not needed for that.
    """
    return CodecFunctions("decode")["mp4"](buffer)
