"""The one rule that turns an image into an array, whether it came as a file or from Pillow."""

import contextlib
import struct
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from bagfile import LimitError, limits
from granular_codecs.checks import unreadable

if TYPE_CHECKING:
    from PIL.Image import Image

Pixels = NDArray[Any]

_FLAWS = (OSError, EOFError, SyntaxError, ValueError, TypeError, OverflowError, struct.error)
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation: whether to swap rows with columns, then the step along each.
TURNS = {
    1: (False, 1, 1),
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


def check_pixels(height: int, width: int) -> None:
    """Refuse an image of more pixels than the limit."""
    limits.check("pixels", height * width, "An image's pixels")


@contextlib.contextmanager
def pillow_errors(wanted: str) -> Iterator[None]:
    """Report the many ways in which Pillow objects to a file of the `wanted` formats as one."""
    from PIL import Image

    try:
        yield
    except LimitError:
        raise
    except Image.DecompressionBombError as error:  # For WebP and TIFF, it applies its own limit.
        raise LimitError(f"{error} If it is sound, raise PIL.Image.MAX_IMAGE_PIXELS.") from None
    except _FLAWS as error:
        raise unreadable(wanted, error) from None


def orientation(image: "Image") -> int:
    """Return the EXIF orientation, which is 1 if the image is shown the way that it is stored."""
    try:
        found = image.getexif().get(_ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):
        return 1  # Viewers, too, ignore metadata that they cannot read.
    return int(found) if found in TURNS else 1


def turned(pixels: Pixels, orientation: int) -> Pixels:
    """Turn stored pixels the way that a viewer would."""
    if orientation == 1:
        return pixels
    swap, rows, columns = TURNS[orientation]
    return (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns].copy()


def stored_pixels(image: "Image", indexed: bool = False) -> Pixels:
    """Return grey or RGB pixels, with any alpha, or if `indexed` a palette image's numbers."""
    if indexed and image.mode in ("P", "PA"):
        return np.array(image.getchannel(0))
    if image.mode == "1":
        return np.array(image.convert("L")) > 0  # Pillow's own True is 255.
    if image.mode in ("L", "LA", "RGB", "RGBA", "I", "F") or image.mode.startswith("I;16"):
        return np.array(image)
    return np.array(image.convert("RGBA" if image.has_transparency_data else "RGB"))


def to_pixels(image: "Image", indexed: bool = False) -> Pixels:
    """Return the stored pixels upright, in a writable array."""
    # In this order, since Pillow turns a TIFF as it loads it, and then drops the orientation.
    return turned(stored_pixels(image, indexed), orientation(image))
