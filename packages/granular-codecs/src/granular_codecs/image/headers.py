"""Open an image file, and learn its size without decoding it."""

import importlib
import io
from typing import TYPE_CHECKING, Any, NamedTuple

from granular.codecs import ByteRange, file_format
from granular_codecs.checks import unknown_format
from granular_codecs.image.pixels import TURNS, check_pixels, orientation, pillow_errors

if TYPE_CHECKING:
    from PIL.ImageFile import ImageFile

# Pillow's reader for each format. Left to choose, it would run Ghostscript for EPS.
READERS = {"jpg": "Jpeg", "png": "Png", "webp": "WebP"}
_ALL_READERS = READERS | {"gif": "Gif", "bmp": "Bmp", "tiff": "Tiff", "pnm": "Ppm"}
NAMES, ALL_NAMES = "JPEG, PNG or WebP", "JPEG, PNG, WebP, GIF, BMP, TIFF or PNM"
# The names of the chunks and texts in which a PNG may have an orientation.
_PNG_METADATA = b"eXIf", b"exif", b"XML:com.adobe.xmp"


class Upright(NamedTuple):
    """An image's size once it is turned upright, and the EXIF orientation that turns it."""

    height: int
    width: int
    orientation: int


def open_image(file: bytes | ByteRange, any_format: bool = False) -> "ImageFile":
    """Open a file under our limit on pixels. `Image.open` would add Pillow's."""
    readers, wanted = (_ALL_READERS, ALL_NAMES) if any_format else (READERS, NAMES)
    start = file.read(0, 30) if isinstance(file, ByteRange) else file[:30]
    if (name := file_format(start)) not in readers:
        raise unknown_format(wanted, start)
    # Pillow allocates the canvas of an animation as it opens it.
    if name == "png" and start[12:16] == b"IHDR":
        check_pixels(int.from_bytes(start[20:24]), int.from_bytes(start[16:20]))
    if name == "webp" and start[12:16] == b"VP8X":
        check_pixels(*(1 + int.from_bytes(start[at : at + 3], "little") for at in (27, 24)))
    plugin = importlib.import_module(f"PIL.{readers[name]}ImagePlugin")
    stream: Any = (
        io.BufferedReader(file.file()) if isinstance(file, ByteRange) else io.BytesIO(file)
    )
    with pillow_errors(wanted):
        image: ImageFile = getattr(plugin, f"{readers[name]}ImageFile")(stream)
    check_pixels(image.height, image.width)
    return image


def read_upright(file: bytes | ByteRange) -> Upright:
    """Return the size that a file decodes to."""
    image, turn = open_image(file, any_format=True), 1
    may_turn = image.format != "TIFF"  # Pillow gives the upright size of those.
    if image.format == "PNG":  # Its metadata may follow the pixels, which Pillow would decode.
        data = file.read() if isinstance(file, ByteRange) else file
        may_turn = any(name in data for name in _PNG_METADATA)
    if may_turn:
        with pillow_errors(ALL_NAMES):
            turn = orientation(image)
    height, width = image.size if TURNS[turn][0] else image.size[::-1]
    return Upright(height, width, turn)
