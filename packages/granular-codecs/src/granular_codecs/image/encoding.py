"""Write JPEG, PNG and WebP files."""

import io
import struct
import zlib
from typing import Any

import numpy as np

from bagfile import LimitError
from granular_codecs.checks import FILES, as_array, check_integer, checked_file
from granular_codecs.image.decoding import decode_any, decode_image
from granular_codecs.image.pixels import Pixels, check_pixels, to_pixels

_MAX_JPEG_SIDE = 65500
_MAX_WEBP_SIDE = 16383
_CONVERT = "To convert another format, pass PIL.Image.open(io.BytesIO(data))."


def check_jpg(quality: int = 75) -> None:
    check_integer("JPEG quality", quality, 1, 100)


def check_png(level: int = 6) -> None:
    check_integer("The PNG level", level, 0, 9)


def check_webp(quality: int | None = None, lossless: bool = False) -> None:
    if not isinstance(lossless, bool):
        raise ValueError(f"The option lossless must be True or False, not {lossless!r}.")
    if quality is not None:
        check_integer("WebP quality", quality, 1, 100)
        if lossless:
            raise ValueError("A lossless WebP has no quality. Leave one of the two options out.")


def encode_jpg(value: Any, quality: int = 75) -> bytes:
    """Compress a uint8 grey or RGB image at `quality` (1 to 100), or keep a JPEG file as it is."""
    check_jpg(quality)
    if isinstance(value, FILES):
        return checked_file(value, decode_image, "jpg", _CONVERT)
    pixels = _pixels(value)
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((), (3,)):
        raise _refuse("jpg", "uint8 of shape (H, W) or (H, W, 3)", pixels)
    if max(pixels.shape) > _MAX_JPEG_SIDE:
        raise _refuse("jpg", f"at most {_MAX_JPEG_SIDE} pixels a side", pixels)
    return _save(pixels, "JPEG", quality=int(quality))


def encode_png(value: Any, level: int = 6) -> bytes:
    """Compress a bool, uint8 or uint16 image without loss, or keep a PNG file as it is."""
    check_png(level)
    if isinstance(value, FILES):
        return checked_file(value, decode_image, "png", _CONVERT)
    pixels = _pixels(value)
    if pixels.dtype == np.bool_ and pixels.ndim == 2:
        return _save(pixels, "PNG", compress_level=int(level))
    if pixels.dtype.str[1:] not in ("u1", "u2") or pixels.shape[2:] not in ((), (2,), (3,), (4,)):
        wanted = "uint8 or uint16 of shape (H, W) or (H, W, 2 to 4), or bool of shape (H, W)"
        raise _refuse("png", wanted, pixels)
    if pixels.itemsize == 2 and pixels.ndim == 3:
        return _save_deep_png(pixels, int(level))
    pixels = pixels.astype(pixels.dtype.newbyteorder("<"), copy=False)
    return _save(pixels, "PNG", compress_level=int(level))


def encode_webp(value: Any, quality: int | None = None, lossless: bool = False) -> bytes:
    """Compress uint8 RGB or RGBA (quality 80 by default), or keep a WebP file as it is."""
    from PIL import Image

    check_webp(quality, lossless)
    if isinstance(value, FILES):
        return checked_file(value, decode_image, "webp", _CONVERT)
    pixels = _pixels(value)
    # WebP has no grey: it would read back with three channels.
    if pixels.dtype != np.uint8 or pixels.shape[2:] not in ((3,), (4,)):
        raise _refuse("webp", "uint8 of shape (H, W, 3) or (H, W, 4)", pixels)
    height, width, channels = pixels.shape
    if max(height, width) > _MAX_WEBP_SIDE:
        raise _refuse("webp", f"at most {_MAX_WEBP_SIDE} pixels a side", pixels)
    if Image.MAX_IMAGE_PIXELS is not None and height * width > 2 * Image.MAX_IMAGE_PIXELS:
        raise LimitError(
            f"Pillow would refuse to read a WebP of {height * width:,} pixels. Split it, or raise "
            "PIL.Image.MAX_IMAGE_PIXELS for writing and reading."
        )
    # Without `exact`, the colour of transparent pixels is thrown away.
    file = _save(pixels, "WEBP", quality=int(quality or 80), lossless=lossless, exact=True)
    return _declare_alpha(file, height, width) if channels == 4 else file


def encode_any(value: Any) -> bytes:
    """Keep an image file as it is, or compress pixels without loss, as `png` does."""
    return checked_file(value, decode_any) if isinstance(value, FILES) else encode_png(value)


def encode_mask(value: Any) -> bytes:
    """Store a mask as `image` would, but keep the numbers of a Pillow image with a palette."""
    from PIL import Image

    if isinstance(value, Image.Image):
        check_pixels(value.height, value.width)
        value = to_pixels(value, indexed=True)
    dtype = np.asarray(value).dtype if hasattr(value, "__array__") else np.dtype(np.uint8)
    if dtype.str[1:] not in ("b1", "u1", "u2"):
        raise ValueError(
            f"The type 'mask' stores bool, uint8 or uint16, but got {dtype}. Convert it, as in "
            "mask.astype(np.uint8), or use the type 'array'."
        )
    return encode_any(value)


def _declare_alpha(file: bytes, height: int, width: int) -> bytes:
    """Keep the fourth channel of an opaque image, which libwebp marks as having three."""
    if file[12:16] == b"VP8L":
        return file[:24] + bytes([file[24] | 0x10]) + file[25:]
    if file[12:16] == b"VP8X":
        return file[:20] + bytes([file[20] | 0x10]) + file[21:]
    canvas = b"".join((side - 1).to_bytes(3, "little") for side in (width, height))
    content = b"WEBPVP8X" + struct.pack("<II", 10, 0x10) + canvas + file[12:]
    return b"RIFF" + struct.pack("<I", len(content)) + content


def _refuse(name: str, wanted: str, pixels: Pixels) -> ValueError:
    others = "'array'" if name == "png" else "'png' or 'array'"
    return ValueError(
        f"The type {name!r} stores {wanted}, but got {pixels.dtype} of shape {pixels.shape}. "
        f"Convert the image, or use the type {others}."
    )


def _pixels(value: Any) -> Pixels:
    from PIL import Image

    if isinstance(value, Image.Image):
        check_pixels(value.height, value.width)
        value = to_pixels(value)
    pixels = as_array(
        value, "An image is an unmasked array, a CPU tensor, a Pillow image or the bytes of a file"
    )
    if pixels.ndim not in (2, 3) or not pixels.size:
        raise ValueError(
            f"An image has the shape (H, W) or (H, W, C) and at least one pixel, but got "
            f"{pixels.shape}. Reshape it, or use the type 'array'."
        )
    check_pixels(*pixels.shape[:2])
    return pixels


def _save(pixels: Pixels, format: str, **options: Any) -> bytes:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format, **options)
    return file.getvalue()


def _save_deep_png(pixels: Pixels, level: int) -> bytes:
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
        b"IDAT" + zlib.compress(lines.data, level),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )
