"""Read JPEG, PNG and WebP: with simplejpeg where it gives Pillow's pixels, else with Pillow."""

import io
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from granular import Ragged
from granular_codecs.checks import unreadable
from granular_codecs.pixels import (
    JPEG_MAGIC,
    Pixels,
    check_pixels,
    format_of,
    is_upright,
    pillow_errors,
    to_pixels,
    upright,
)

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

    from bagfile import Records

Shape = tuple[int, ...]

# Markers of a JPEG's segments: the pixels, and those that cannot hold an orientation.
_SCAN = b"\xff\xda"
_OTHERS = frozenset([0xC0, 0xC1, 0xC2, 0xC4, 0xDB, 0xDD, 0xE0, *range(0xE2, 0xF0), 0xFE])
_NAMES = "JPEG, PNG or WebP"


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
    records: "Records", decode: Callable[[bytes], Pixels] = decode_image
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

    if not file.startswith(JPEG_MAGIC):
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
    from PIL import JpegImagePlugin, PngImagePlugin, WebPImagePlugin

    # Pillow allocates the canvas of an animation as it opens it.
    name = format_of(file)
    if name == "png" and file[12:16] == b"IHDR":
        check_pixels(int.from_bytes(file[20:24]), int.from_bytes(file[16:20]))
    if name == "webp" and file[12:16] == b"VP8X":
        check_pixels(*(1 + int.from_bytes(file[at : at + 3], "little") for at in (27, 24)))
    if name is None:
        raise unreadable(_NAMES, f"it starts with {file[:12]!r}")
    kind: Any = {
        "jpg": JpegImagePlugin.JpegImageFile,
        "png": PngImagePlugin.PngImageFile,
        "webp": WebPImagePlugin.WebPImageFile,
    }[name]
    with pillow_errors(_NAMES):
        image: ImageFile = kind(io.BytesIO(file))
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
