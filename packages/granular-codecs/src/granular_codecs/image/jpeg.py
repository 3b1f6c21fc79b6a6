"""Find the segments of a JPEG, and decode fewer or smaller rows than it has."""

import contextlib
import math
from collections.abc import Iterator

from granular_codecs.image.headers import NAMES, open_image
from granular_codecs.image.pixels import Pixels, pillow_errors, stored_pixels

START, _END = b"\xff\xd8\xff", b"\xff\xd9"
# Markers of segments: the pixels, their size, and the one that may hold an orientation.
_SCAN, _FRAMES, _EXIF = 0xDA, (0xC0, 0xC1, 0xC2), 0xE1
_KNOWN = frozenset([_SCAN, *_FRAMES, 0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE])
# Colour is interpolated from the blocks around, each of which is up to this high.
_MARGIN = 32


def _segments(file: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment, up to the first scan or any oddity."""
    at, marker = 2, 0
    while marker != _SCAN and at + 4 <= len(file) and file[at] == 0xFF and file[at + 1] in _KNOWN:
        marker, end = file[at + 1], at + 2 + (file[at + 2] << 8 | file[at + 3])
        yield marker, at, end
        at = end


def plain_header(file: bytes) -> bytes:
    """Return all that is ahead of a JPEG's pixels, or nothing if that has EXIF, XMP or oddities.

    Only those can turn the image, and asking Pillow is slow.
    """
    for marker, _, end in _segments(file):
        if marker == _EXIF:
            break
        if marker == _SCAN:
            return file[:end]
    return b""


def channels(file: bytes) -> int | None:
    """Return how many channels a JPEG stores, unless its header is odd."""
    frames = (start for marker, start, _ in _segments(file) if marker in _FRAMES)
    return next((int.from_bytes(file[start + 9 : start + 10]) for start in frames), None)


def _shortened(file: bytes, rows: int) -> bytes | None:
    """Return the file with a header that states fewer rows, so that a decoder stops there."""
    starts = {marker: start for marker, start, _ in _segments(file)}
    frame = next((starts[marker] for marker in _FRAMES if marker in starts), None)
    # The decoder is told to overlook the rows that are left, and would overlook a cut as well.
    if frame is None or not file.rfind(_END) > starts.get(_SCAN, len(file)):
        return None
    return b"".join([file[: frame + 5], rows.to_bytes(2), memoryview(file)[frame + 7 :]])


def decode_reduced(file: bytes, factor: int, rows: int) -> Pixels:
    """Return at least the first stored `rows`, smaller by a factor of 1, 2, 4 or 8, not turned."""
    import simplejpeg

    # It refuses harmless flaws, and raises KeyError for a rare subsampling.
    with contextlib.suppress(ValueError, KeyError):
        height, width, colours, _ = simplejpeg.decode_jpeg_header(file)
        if colours in ("Gray", "YCbCr"):
            short = _shortened(file, rows + _MARGIN) if rows + _MARGIN < height else None
            height = rows + _MARGIN if short else height
            shape = math.ceil(height / factor), math.ceil(width / factor)
            pixels: Pixels = simplejpeg.decode_jpeg(
                short or file,
                "GRAY" if colours == "Gray" else "RGB",
                min_height=shape[0],
                min_width=shape[1],
                strict=not short,
            )
            # Several factors may give a tiny image one size, and then we cannot tell which it took.
            if pixels.shape[:2] == shape and max(height, width) >= 64:
                return pixels[..., 0] if colours == "Gray" else pixels
    image = open_image(file)
    with pillow_errors(NAMES):
        image.draft(None, (image.width // factor, image.height // factor))
        return stored_pixels(image)
