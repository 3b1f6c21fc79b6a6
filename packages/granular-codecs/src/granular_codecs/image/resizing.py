"""Resample a box of an array of pixels, with Pillow."""

import math
from typing import Any, NamedTuple

import numpy as np

from granular_codecs.checks import is_integer
from granular_codecs.image.pixels import TURNS, Pixels, check_pixels

Size = int | tuple[int, int]


class Box(NamedTuple):
    """A rectangle of an image. Its edges may lie within pixels."""

    top: float
    left: float
    height: float
    width: float

    def before_turn(self, orientation: int, height: int, width: int) -> "Box":
        """Return where a box of an upright image of this size lies among the stored pixels."""
        swap, rows, columns = TURNS[orientation]
        top = self.top if rows > 0 else height - self.top - self.height
        left = self.left if columns > 0 else width - self.left - self.width
        if swap:
            return Box(left, top, self.width, self.height)
        return Box(top, left, self.height, self.width)


def checked_size(size: Any) -> Size:
    """Return the option `size` as an int or a pair of them."""
    if is_integer(size, 1, 2**31 - 1):
        return int(size)
    is_pair = isinstance(size, list | tuple) and len(size) == 2
    if is_pair and all(is_integer(side, 1, 2**31 - 1) for side in size):
        check_pixels(int(size[0]), int(size[1]))
        return int(size[0]), int(size[1])
    raise ValueError(
        f"size must be the shorter side or (height, width), in whole pixels, not {size!r}."
    )


def new_shape(size: Size | None, height: int, width: int) -> tuple[int, int]:
    """Return the height and width that `size` gives an image. The longer side is rounded down."""
    if isinstance(size, int):
        shorter = min(height, width)
        return size * height // shorter, size * width // shorter
    return size or (height, width)


def resized(pixels: Pixels, box: Box, shape: tuple[int, int], nearest: bool) -> Pixels:
    """Return a box in a new shape: bilinear with antialiasing, or else with no new values."""
    from PIL import Image

    check_pixels(*shape)
    # Pillow copies all that it is given, so give it only what the filter reaches.
    reach = math.ceil(max(box.height / shape[0], box.width / shape[1])) + 1
    top, left = max(int(box.top) - reach, 0), max(int(box.left) - reach, 0)
    bottom, right = box.top + box.height, box.left + box.width
    pixels = pixels[top : int(bottom) + reach, left : int(right) + reach]
    edges = box.left - left, box.top - top, right - left, bottom - top
    method = Image.Resampling.NEAREST if nearest else Image.Resampling.BILINEAR

    def resample(plane: Pixels) -> Pixels:
        return np.array(Image.fromarray(plane).resize(shape[::-1], method, edges))

    if pixels.dtype in (np.uint8, np.int32, np.float32):
        return resample(pixels)
    # Pillow has no mode for several channels of 16 bits, and does not average those of 1 bit.
    planes = np.atleast_3d(pixels).astype(np.float32)
    weighted = planes.shape[2] % 2 == 0 and not nearest  # Hidden colours must not bleed out.
    if weighted:
        planes[..., :-1] *= planes[..., -1:]
    out = np.stack([resample(planes[..., at]) for at in range(planes.shape[2])], -1)
    if weighted:
        out[..., :-1] /= np.maximum(out[..., -1:], 1e-6)
    return out.round().clip(0, 0xFFFF).astype(pixels.dtype).reshape(*shape, *pixels.shape[2:])
