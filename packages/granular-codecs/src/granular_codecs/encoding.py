"""Write JPEG and PNG files."""

import io
import numbers
import reprlib
import struct
import zlib
from typing import Any

import numpy as np

from granular_codecs.decoding import decode_image
from granular_codecs.pixels import JPEG_MAGIC, PNG_MAGIC, Pixels, to_pixels

_FILES = (bytes, bytearray, memoryview)
_MAX_JPEG_SIDE = 65500


def encode_jpg(value: Any, quality: int = 75) -> bytes:
    """Compress a uint8 grey or RGB image at `quality` (1 to 100), or keep a JPEG file as it is."""
    if not isinstance(quality, numbers.Integral) or not 1 <= quality <= 100:
        raise ValueError(f"JPEG quality must be an integer from 1 to 100, not {quality!r}.")
    if isinstance(value, _FILES):
        return _checked_file(bytes(value), "jpg", JPEG_MAGIC)
    pixels = _pixels(value)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (3,)):
        raise _refuse("jpg", "uint8 of shape (H, W) or (H, W, 3)", pixels)
    if max(pixels.shape) > _MAX_JPEG_SIDE:
        raise _refuse("jpg", f"at most {_MAX_JPEG_SIDE} pixels a side", pixels)
    return _save(pixels, "JPEG", quality=int(quality))


def encode_png(value: Any) -> bytes:
    """Compress a bool, uint8 or uint16 image without loss, or keep a PNG file as it is."""
    if isinstance(value, _FILES):
        return _checked_file(bytes(value), "png", PNG_MAGIC)
    pixels = _pixels(value)
    if pixels.dtype == np.bool_ and pixels.ndim == 2:
        return _save(pixels, "PNG")
    if pixels.dtype.str[1:] not in ("u1", "u2") or pixels.shape[2:] not in ((), (2,), (3,), (4,)):
        wanted = "uint8 or uint16 of shape (H, W) or (H, W, 2 to 4), or bool of shape (H, W)"
        raise _refuse("png", wanted, pixels)
    if pixels.itemsize == 1:
        return _save(pixels, "PNG")
    return _save(pixels.astype("<u2"), "PNG") if pixels.ndim == 2 else _save_deep_png(pixels)


def _refuse(name: str, wanted: str, pixels: Pixels) -> ValueError:
    others = "'png' or 'array'" if name == "jpg" else "'array'"
    return ValueError(
        f"The type {name!r} stores {wanted}, but got {pixels.dtype} of shape {pixels.shape}. "
        f"Convert the image, or use the type {others}."
    )


def _checked_file(file: bytes, name: str, magic: bytes) -> bytes:
    if not file.startswith(magic):
        raise ValueError(
            f"The type {name!r} takes bytes only if they are a {name} file, but these start with "
            f"{file[:8]!r}. To convert another format, pass PIL.Image.open(io.BytesIO(data))."
        )
    decode_image(file)  # A file that was cut short shows no sign of it in its header.
    return file


def _pixels(value: Any) -> Pixels:
    from PIL import Image

    if isinstance(value, Image.Image):
        pixels = to_pixels(value)
    elif hasattr(value, "__array__") and not isinstance(value, np.ma.MaskedArray):
        pixels = np.asarray(value)
    else:
        raise TypeError(
            "An image is an unmasked array, a CPU tensor, a Pillow image or the bytes of a file, "
            f"but got {type(value).__name__} {reprlib.repr(value)}."
        )
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise ValueError(
            f"An image has the shape (H, W) or (H, W, C) and at least one pixel, but got "
            f"{pixels.shape}. Reshape it, or use the type 'array'."
        )
    count = pixels.shape[0] * pixels.shape[1]
    if Image.MAX_IMAGE_PIXELS is not None and count > 2 * Image.MAX_IMAGE_PIXELS:
        raise ValueError(
            f"An image of {count} pixels would be refused on reading. Split it, or raise "
            "PIL.Image.MAX_IMAGE_PIXELS for writing and reading."
        )
    return pixels


def _save(pixels: Pixels, format: str, **options: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def _save_deep_png(pixels: Pixels) -> bytes:
    """Write several 16-bit channels, which Pillow cannot."""
    height, width, channels = pixels.shape
    rows = np.ascontiguousarray(pixels, ">u2").reshape(height, -1).view(np.uint8)
    # Each line starts with its filter. Number 2 stores the difference from the line above.
    lines = np.full((height, 1 + rows.shape[1]), 2, np.uint8)
    lines[:, 1:] = rows
    lines[1:, 1:] -= rows[:-1]
    colour_type = {2: 4, 3: 2, 4: 6}[channels]
    chunks = [
        b"IHDR" + struct.pack(">IIBBBBB", width, height, 16, colour_type, 0, 0, 0),
        b"IDAT" + zlib.compress(lines.data),
        b"IEND",
    ]
    return PNG_MAGIC + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
