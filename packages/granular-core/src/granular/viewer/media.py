"""Tell which values a browser may show, and convert those that it cannot."""

import re

import numpy as np

from granular import codecs
from granular.codecs import TypeName
from granular.datasets import ByteRange, StoredValue

OPAQUE = "application/octet-stream"

# Stored bytes are served as one of these or as OPAQUE, so never as anything that runs scripts.
_SIGNATURES = {
    rb"\xff\xd8\xff": "image/jpeg",
    rb"\x89PNG\r\n": "image/png",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    rb"BM....\0\0\0\0": "image/bmp",
    rb"II\*\0\x08\0\0\0|MM\0\*\0\0\0\x08": "image/tiff",
    rb"....ftypavi[fs]": "image/avif",
    rb"RIFF....WAVE": "audio/wav",
    rb"fLaC": "audio/flac",
    rb"OggS\0": "audio/ogg",
    rb"ID3[\x02-\x04]\0": "audio/mpeg",
    rb"....ftypM4A ": "audio/mp4",
    rb"....ftyp": "video/mp4",
    rb"\x1a\x45\xdf\xa3": "video/webm",
}


def media_type(content: ByteRange) -> str:
    """Name the format of a file from its first bytes."""
    head = content.read(0, 16)
    found = (name for start, name in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(found, OPAQUE)


def kind_of(value: StoredValue) -> str | None:
    """Return "image", "audio" or "video" for a media type, and for `bytes` that hold a file."""
    if value.base == "bytes" and value.content:
        return TypeName(media_type(value.content).partition("/")[0]).media
    return TypeName(value.base).media


def convert(kind: str, value: StoredValue, side: int | None = None) -> bytes:
    """Return a sound as a WAV file, and an image or a video's first frame as a PNG file.

    Rows and columns of a picture are left out until it fits `side`.
    """
    name = value.base if value.base in codecs.decoders and TypeName(value.base).media else kind
    codec = codecs.find_decoder(name, codecs.decoders)
    record = value.content.read(0, value.content.size) if value.content else b""
    if kind == "audio":
        sound = codec.decode(record)
        if sound["samples"].dtype == np.float64:  # Browsers play at most 32 bits.
            sound["samples"] = sound["samples"].astype(np.float32)
        return codecs.find_encoder("wav", codecs.encoders).encode(sound)
    if kind == "video" and codec.decode_part:
        pixels = codec.decode_part(memoryview(record), slice(1))[0]
    else:
        pixels = codec.decode(record)
    step = -(-max(pixels.shape[:2]) // side) if side else 1
    pixels = pixels[::step, ::step]
    if pixels.dtype not in (np.bool_, np.uint8, np.uint16):  # Spread their range over the greys.
        pixels = np.nan_to_num(pixels.astype(np.float64), posinf=0, neginf=0)
        pixels = np.interp(pixels, (pixels.min(), pixels.max()), (0, 255)).astype(np.uint8)
    return codecs.find_encoder("png", codecs.encoders).encode(pixels)
