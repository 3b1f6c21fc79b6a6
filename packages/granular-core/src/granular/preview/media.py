"""Tell which values a browser may show, and convert those that it cannot."""

from typing import Any

import numpy as np

from granular import codecs
from granular.codecs import ByteRange, StoredValue, TypeName, media_type


def media_kind(value: StoredValue) -> str | None:
    """Return "image", "audio" or "video" for a media type, and for `bytes` that hold a file."""
    if value.base == "bytes" and value.content:
        found = media_type(value.content.read(0, 16))
        return found and found.partition("/")[0]
    return TypeName(value.base).media


def convert_media(value: StoredValue, side: int | None = None) -> bytes:
    """Return a sound as a WAV file, and an image or a video's first frame as a PNG file.

    Rows and columns of a picture are left out until it fits `side`.
    """
    kind = media_kind(value)
    has_own_codec = value.base != "bytes" and value.base in codecs.decoders
    name = kind if kind and not has_own_codec else value.base  # The kinds are types too.
    codec = codecs.find_decoder(name, codecs.decoders)
    content = value.content or ByteRange.held(b"")
    if kind == "audio":
        sound = codec.decode(content.read())
        if sound["samples"].dtype == np.float64:  # Browsers play at most 32 bits.
            sound["samples"] = sound["samples"].astype(np.float32)
        return codecs.find_encoder("wav", codecs.encoders).encode(sound)
    if kind == "video" and codec.measure and codec.decode_slice:
        pixels = codec.decode_slice(content, codec.measure(content), slice(1))[0]
    else:
        pixels = codec.decode(content.read())
    step = -(-max(pixels.shape[:2]) // side) if side else 1
    pixels = pixels[::step, ::step]
    if value.base == "mask" and pixels.ndim == 2 and pixels.dtype.kind in "iu":
        pixels = _class_colours(pixels)
    if pixels.dtype not in (np.bool_, np.uint8, np.uint16):  # Spread their range over the greys.
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = np.interp(pixels, (pixels.min(), pixels.max()), (0, 255)).astype(np.uint8)
    return codecs.find_encoder("png", codecs.encoders).encode(pixels)


def _class_colours(numbers: Any) -> Any:
    """Return Pascal VOC's colours, in which a number's lowest bits are the channels' highest."""
    numbers, colours = numbers.astype(np.uint32), np.zeros((*numbers.shape, 3), np.uint8)
    for bit in range(24):
        colours[..., bit % 3] |= ((numbers >> bit & 1) << 7 - bit // 3).astype(np.uint8)
    return colours
