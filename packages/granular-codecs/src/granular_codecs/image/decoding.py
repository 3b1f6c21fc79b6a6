"""Read image files: with simplejpeg where it gives Pillow's pixels, else with Pillow."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from bagfile import Records
from granular import Ragged
from granular.codecs import file_format
from granular_codecs.image import jpeg
from granular_codecs.image.headers import ALL_NAMES, NAMES, READERS, open_image
from granular_codecs.image.pixels import (
    Pixels,
    check_pixels,
    orientation,
    pillow_errors,
    to_pixels,
    turned,
)

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

Shape = tuple[int, ...]

_BITS_TAG, _SIGN_TAG = 258, 339


def decode_image(record: bytes, indexed: bool = False) -> Pixels:
    """Decode a JPEG, PNG or WebP file to a writable array of shape (H, W) or (H, W, C)."""
    record = bytes(record)
    shape = _plain_jpeg_shape(record, jpeg.plain_header(record))
    if shape is None:
        return _decode_with_pillow(record, indexed)
    out = np.empty(shape, np.uint8)
    _decode_into(out, record)
    return out


def decode_images(
    records: Records, decode: Callable[[bytes], Pixels], rgb: bool
) -> Pixels | Ragged | list[Any]:
    """Decode images into one array, or a `Ragged`, or a list if their dtypes or ranks differ.

    `rgb` says that `decode` widens grey to RGB.
    """
    files = records.tolist()
    shapes = _plain_jpeg_shapes(files)
    if rgb:
        shapes = [(*shape[:2], 3) for shape in shapes]
    if len(shapes) < len(files) or len(set(map(len, shapes))) > 1:
        return collate([decode(file) for file in files])
    out: Pixels | Ragged
    if len(set(shapes)) == 1:
        out = np.empty((len(files), *shapes[0]), np.uint8)
    else:
        out = Ragged(np.empty(np.prod(shapes, 1).sum(), np.uint8), shapes)
    for row, file in zip(out, files, strict=True):
        _decode_into(row, file)
    return out


def decode_any(record: bytes, indexed: bool = False) -> Pixels:
    """Decode a file as `decode_image` does, or a GIF, BMP, TIFF or PNM file."""
    record = bytes(record)
    name = file_format(record)
    if name in READERS:
        return decode_image(record, indexed)
    image = open_image(record, any_format=True)
    with pillow_errors(ALL_NAMES):
        pixels = to_pixels(image, indexed) if _is_exact(image) else None
    if pixels is None:
        raise ValueError(
            f"Pillow would change the values of this {image.format} file, as it has no mode for "
            "their depth or sign. Convert it to PNG, or use the type 'bytes'."
        )
    # A PGM has at most 16 bits, which Pillow widens.
    dtype = "u2" if (name, image.mode) == ("pnm", "I") else pixels.dtype.newbyteorder("=")
    return pixels.astype(dtype, copy=False)


def decode_mask(record: bytes) -> Pixels:
    """Decode a file as `decode_any` does, but give a palette image's numbers, not its colours."""
    return decode_any(record, indexed=True)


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


def collate(images: list[Pixels]) -> Pixels | Ragged | list[Any]:
    """Return one array, or a `Ragged`, or the list if the images' dtypes or ranks differ."""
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
        header = jpeg.plain_header(file)
        if (shape := _plain_jpeg_shape(file, header)) is None:
            break
        shapes.append(shape)
    return shapes


def _plain_jpeg_shape(file: bytes, plain_header: bytes) -> Shape | None:
    """Return the shape of an upright, grey or colour JPEG, or None."""
    import simplejpeg

    if not file.startswith(jpeg.START):
        return None
    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(file)
    except (ValueError, KeyError):  # It raises KeyError for a rare subsampling.
        return None
    check_pixels(height, width)
    if not plain_header and orientation(open_image(file)) != 1:
        return None
    return {"Gray": (height, width), "YCbCr": (height, width, 3)}.get(colours)


def _decode_into(out: Pixels, file: bytes) -> None:
    import simplejpeg

    colours = "RGB" if out.ndim == 3 else "GRAY"
    try:
        simplejpeg.decode_jpeg(file, colours, fastdct=False, fastupsample=False, buffer=out)
    except ValueError:
        # It also refuses harmless flaws, such as stray bytes between segments.
        np.atleast_3d(out)[...] = np.atleast_3d(_decode_with_pillow(file))


def _decode_with_pillow(file: bytes, indexed: bool = False) -> Pixels:
    image = open_image(file)
    with pillow_errors(NAMES):
        layout = image.tile[0].args if image.format == "PNG" and image.tile else None
        if layout in ("LA;16B", "RGB;16B", "RGBA;16B"):
            return _decode_deep_png(file, str(layout))
        return to_pixels(image, indexed)


def _decode_deep_png(file: bytes, layout: str) -> Pixels:
    """Read several 16-bit channels, of which Pillow by itself keeps only the high bytes."""

    def unpack(layout: str) -> "ImageFile":
        image = open_image(file)
        image.tile = [tile._replace(args=layout) for tile in image.tile]
        return image

    if layout == "LA;16B":
        image = unpack("RGBA")  # The four bytes of each pixel, untouched.
        return turned(np.asarray(image).view(">u2").astype(np.uint16), orientation(image))
    # Read as little-endian, the bytes that it keeps are the low ones.
    image, low = unpack(layout), unpack(layout.replace("16B", "16L"))
    return turned(np.asarray(image).astype(np.uint16) << 8 | np.asarray(low), orientation(image))
