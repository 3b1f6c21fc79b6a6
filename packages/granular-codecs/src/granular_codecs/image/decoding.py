"""Read image files: with simplejpeg where it gives Pillow's pixels, else with Pillow."""

import importlib
import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from bagfile import Records
from granular import Ragged
from granular.codecs import file_format
from granular_codecs.checks import unknown_format
from granular_codecs.image.pixels import (
    Pixels,
    check_pixels,
    is_upright,
    pillow_errors,
    to_pixels,
    upright,
)

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

Shape = tuple[int, ...]

# Markers of a JPEG's segments: the pixels, and those that cannot hold an orientation.
_SCAN = b"\xff\xda"
_OTHERS = frozenset([0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xE0, *range(0xE2, 0xF0), 0xFE])
_JPEG_START = b"\xff\xd8\xff"
# Pillow's reader for each format. Left to choose, it would run Ghostscript for EPS.
_READERS = {"jpg": "Jpeg", "png": "Png", "webp": "WebP"}
_MORE_READERS = {"gif": "Gif", "bmp": "Bmp", "tiff": "Tiff", "pnm": "Ppm"}
_NAMES, _ALL_NAMES = "JPEG, PNG or WebP", "JPEG, PNG, WebP, GIF, BMP, TIFF or PNM"
_BITS_TAG, _SIGN_TAG = 258, 339


def decode_image(record: bytes) -> Pixels:
    """Decode a JPEG, PNG or WebP file to a writable array of shape (H, W) or (H, W, C)."""
    record = bytes(record)
    shape = _plain_jpeg_shape(record, _plain_header(record))
    if shape is None:
        return _decode_with_pillow(record)
    out = np.empty(shape, np.uint8)
    _decode_into(out, record)
    return out


def decode_images(
    records: Records, decode: Callable[[bytes], Pixels] = decode_image
) -> Pixels | Ragged | list[Any]:
    """Decode images into one array, or a `Ragged`, or a list if their dtypes or ranks differ."""
    files = records.tolist()
    shapes = _plain_jpeg_shapes(files)
    if len(shapes) < len(files) or len(set(map(len, shapes))) > 1:
        return _collate([decode(file) for file in files])
    out: Pixels | Ragged
    if len(set(shapes)) == 1:
        out = np.empty((len(files), *shapes[0]), np.uint8)
    else:
        out = Ragged(np.empty(np.prod(shapes, 1).sum(), np.uint8), shapes)
    for row, file in zip(out, files, strict=True):
        _decode_into(row, file)
    return out


def decode_any(record: bytes) -> Pixels:
    """Decode a file as `decode_image` does, or a GIF, BMP, TIFF or PNM file."""
    record = bytes(record)
    name = file_format(record)
    if name in _READERS:
        return decode_image(record)
    if name not in _MORE_READERS:
        raise unknown_format(_ALL_NAMES, record)
    image = _open_with(_MORE_READERS[name], record, _ALL_NAMES)
    with pillow_errors(_ALL_NAMES):
        pixels = to_pixels(image) if _is_exact(image) else None
    if pixels is None:
        raise ValueError(
            f"Pillow would change the values of this {image.format} file, as it has no mode for "
            "their depth or sign. Convert it to PNG, or use the type 'bytes'."
        )
    # A PGM has at most 16 bits, which Pillow widens.
    dtype = "u2" if (name, image.mode) == ("pnm", "I") else pixels.dtype.newbyteorder("=")
    return pixels.astype(dtype, copy=False)


def decode_many_any(records: Records) -> Pixels | Ragged | list[Any]:
    return decode_images(records, decode_any)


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


def _collate(images: list[Pixels]) -> Pixels | Ragged | list[Any]:
    if len({(image.dtype, image.ndim) for image in images}) > 1:
        return images
    if len({image.shape for image in images}) > 1:
        return Ragged.fromlist(images)
    return np.stack(images)


def _plain_jpeg_shapes(files: list[bytes]) -> list[Shape]:
    """Return the shapes of the files before the first that is no plain JPEG."""
    shapes: list[Shape] = []
    header = b""
    for file in files:
        # One encoder gives images of one size the same header, so there is no need to parse it.
        if header and file.startswith(header):
            shapes.append(shapes[-1])
            continue
        header = _plain_header(file)
        if (shape := _plain_jpeg_shape(file, header)) is None:
            break
        shapes.append(shape)
    return shapes


def _plain_jpeg_shape(file: bytes, plain_header: bytes) -> Shape | None:
    """Return the shape of an upright, grey or colour JPEG, or None."""
    import simplejpeg

    if not file.startswith(_JPEG_START):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(file)
    except (ValueError, KeyError):  # It raises KeyError for a rare subsampling.
        return None
    check_pixels(height, width)
    if not plain_header and not is_upright(_open(file)):
        return None
    return {"Gray": (height, width), "YCbCr": (height, width, 3)}.get(colours)


def _plain_header(file: bytes) -> bytes:
    """Return all that is ahead of a JPEG's pixels, or nothing if that has EXIF, XMP or oddities.

    Only those can turn the image, and asking Pillow is slow.
    """
    at = 2
    while at + 4 <= len(file) and file[at] == 0xFF and file[at + 1] in _OTHERS:
        at += 2 + (file[at + 2] << 8 | file[at + 3])
    if file[at : at + 2] != _SCAN:
        return b""
    return file[: at + 2 + int.from_bytes(file[at + 2 : at + 4])]


def _decode_into(out: Pixels, file: bytes) -> None:
    import simplejpeg

    colours = "RGB" if out.ndim == 3 else "GRAY"
    try:
        simplejpeg.decode_jpeg(file, colours, fastdct=False, fastupsample=False, buffer=out)
    except ValueError:
        # It also refuses harmless flaws, such as stray bytes between segments.
        out[...] = _decode_with_pillow(file)


def _open(file: bytes) -> "ImageFile":
    """Open a file under our limit on pixels. `Image.open` would add Pillow's."""
    name = file_format(file)
    if name not in _READERS:
        raise unknown_format(_NAMES, file)
    # Pillow allocates the canvas of an animation as it opens it.
    if name == "png" and file[12:16] == b"IHDR":
        check_pixels(int.from_bytes(file[20:24]), int.from_bytes(file[16:20]))
    if name == "webp" and file[12:16] == b"VP8X":
        check_pixels(*(1 + int.from_bytes(file[at : at + 3], "little") for at in (27, 24)))
    return _open_with(_READERS[name], file, _NAMES)


def _open_with(reader: str, file: bytes, wanted: str) -> "ImageFile":
    plugin = importlib.import_module(f"PIL.{reader}ImagePlugin")
    with pillow_errors(wanted):
        image: ImageFile = getattr(plugin, f"{reader}ImageFile")(io.BytesIO(file))
    check_pixels(image.height, image.width)
    return image


def _decode_with_pillow(file: bytes) -> Pixels:
    image = _open(file)
    with pillow_errors(_NAMES):
        layout = image.tile[0].args if image.format == "PNG" and image.tile else None
        if layout in ("LA;16B", "RGB;16B", "RGBA;16B"):
            return _decode_deep_png(file, str(layout))
        return to_pixels(image)


def _decode_deep_png(file: bytes, layout: str) -> Pixels:
    """Read several 16-bit channels, of which Pillow by itself keeps only the high bytes."""

    def unpack(layout: str) -> "ImageFile":
        image = _open(file)
        image.tile = [tile._replace(args=layout) for tile in image.tile]
        return image

    if layout == "LA;16B":
        image = unpack("RGBA")  # The four bytes of each pixel, untouched.
        return upright(np.asarray(image).view(">u2").astype(np.uint16), image)
    # Read as little-endian, the bytes that it keeps are the low ones.
    image, low = unpack(layout), unpack(layout.replace("16B", "16L"))
    return upright(np.asarray(image).astype(np.uint16) << 8 | np.asarray(low), image)
