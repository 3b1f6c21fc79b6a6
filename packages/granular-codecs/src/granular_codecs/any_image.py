"""The type `image`: a file of any supported format, unchanged."""

import importlib
import io
import re
from typing import TYPE_CHECKING, Any

from granular import Ragged
from granular_codecs.checks import FILES, unreadable
from granular_codecs.image_decoding import decode_image, decode_images
from granular_codecs.image_encoding import encode_png
from granular_codecs.pixels import Pixels, check_pixels, format_of, pillow_errors, to_pixels

if TYPE_CHECKING:
    from bagfile import Records

_NAMES = "JPEG, PNG, WebP, GIF, BMP, TIFF or PNM"
# Pillow's reader for each start of a file. Left to choose, it would run Ghostscript for EPS.
_READERS = {"Gif": rb"GIF8[79]a", "Bmp": rb"BM", "Tiff": rb"II[*+]\0|MM\0[*+]", "Ppm": rb"P[1-6]\s"}
_BITS_TAG, _SIGN_TAG = 258, 339


def encode(value: Any) -> bytes:
    """Keep an image file as it is, or compress pixels without loss, as `png` does."""
    if not isinstance(value, FILES):
        return encode_png(value)
    file = bytes(value)
    decode(file)
    return file


def decode(record: bytes) -> Pixels:
    """Decode an image file to a writable array of shape (H, W) or (H, W, C)."""
    record = bytes(record)
    if format_of(record):
        return decode_image(record)
    name = next((name for name, start in _READERS.items() if re.match(start, record)), None)
    if name is None:
        raise unreadable(_NAMES, f"it starts with {record[:12]!r}")
    reader = getattr(importlib.import_module(f"PIL.{name}ImagePlugin"), f"{name}ImageFile")
    with pillow_errors(_NAMES):
        image = reader(io.BytesIO(record))
        check_pixels(image.height, image.width)
        pixels = to_pixels(image) if _is_exact(image) else None
    if pixels is None:
        raise ValueError(
            f"Pillow would change the values of this {image.format} file, as it has no mode for "
            "their depth or sign. Convert it to PNG, or use the type 'bytes'."
        )
    # A PGM has at most 16 bits, which Pillow widens.
    dtype = "u2" if (name, image.mode) == ("Ppm", "I") else pixels.dtype.newbyteorder("=")
    return pixels.astype(dtype, copy=False)


def decode_many(records: "Records") -> Pixels | Ragged | list[Any]:
    """Decode images into one array, or a `Ragged`, or a list if their dtypes or ranks differ."""
    return decode_images(records, decode)


def _is_exact(image: Any) -> bool:
    """Tell whether Pillow's mode for an image that is not loaded yet holds the file's values."""
    if image.format == "PPM":
        arguments = image.tile[0].args
        return image.mode != "RGB" or isinstance(arguments, str) or arguments[-1] <= 255
    if image.format != "TIFF":
        return True
    bits, signed = max(image.tag_v2.get(_BITS_TAG, [1])), 2 in image.tag_v2.get(_SIGN_TAG, [])
    if image.mode == "I":
        return signed
    return not signed and (bits <= 8 or image.mode == "F" or image.mode.startswith("I;16"))
