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
_TURNS = {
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


def is_upright(image: "Image") -> bool:
    """Tell whether the image is shown the way that it is stored."""
    try:
        return image.getexif().get(_ORIENTATION_TAG) not in _TURNS
    except (SyntaxError, ValueError, struct.error):
        return True  # Viewers, too, ignore metadata that they cannot read.


def upright(pixels: Pixels, image: "Image") -> Pixels:
    """Turn an image's stored pixels the way that a viewer would."""
    if is_upright(image):
        return pixels
    swap, rows, columns = _TURNS[image.getexif()[_ORIENTATION_TAG]]
    return (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns].copy()


def to_pixels(image: "Image") -> Pixels:
    """Return upright grey or RGB pixels, with alpha if the image has it, in a writable array."""
    if image.mode == "1":
        return upright(np.array(image.convert("L")) > 0, image)  # Pillow's own True is 255.
    if image.mode in ("L", "LA", "RGB", "RGBA", "I", "F") or image.mode.startswith("I;16"):
        return upright(np.array(image), image)
    return upright(np.array(image.convert("RGBA" if image.has_transparency_data else "RGB")), image)
