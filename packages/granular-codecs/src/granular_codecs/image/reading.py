"""Decode an image or a mask as a reader's options say, at once or when its crop is known."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bagfile import Records
from granular import Ragged
from granular.codecs import ByteRange, Header
from granular_codecs.checks import is_integer
from granular_codecs.image import decoding, jpeg, modes
from granular_codecs.image.headers import Upright, read_upright
from granular_codecs.image.pixels import TURNS, Pixels, turned
from granular_codecs.image.resizing import Box, Size, checked_size, new_shape, resized


@dataclass(frozen=True)
class Decoder:
    """A type's functions for reading, with one key's options."""

    plain: Callable[[bytes], Pixels]  # How the type decodes without options.
    is_mask: bool = False
    mode: str | None = None
    size: Size | None = None
    lazy: bool = False

    def with_options(self, mode: Any, size: Any, lazy: Any) -> "Decoder":
        """Check a reader's options, and return a decoder that follows them."""
        known = modes.MASK_MODES if self.is_mask else modes.MODES
        if mode is not None and mode not in known:
            raise ValueError(f"mode must be one of {', '.join(map(repr, known))}, not {mode!r}.")
        if not isinstance(lazy, bool):
            raise ValueError(f"The option lazy must be True or False, not {lazy!r}.")
        if lazy and size is not None:
            raise ValueError("A lazy image keeps its size. Pass size to its crop() instead.")
        return replace(
            self, mode=mode, size=size if size is None else checked_size(size), lazy=lazy
        )

    def measure(self, content: ByteRange) -> Header:
        """Return the rows and the area that a file decodes to."""
        height, width = new_shape(self.size, *read_upright(content)[:2])
        return Header(height, area=height * width)

    def decode(self, record: bytes) -> "Pixels | LazyImage":
        """Return an array of shape (H, W) or (H, W, C), or with `lazy` a `LazyImage`."""
        if self.lazy:
            return LazyImage(bytes(record), self)
        if self.size is None:
            return self.whole(record)
        image = LazyImage(bytes(record), self)
        return image.crop(0, 0, image.height, image.width, self.size)

    def decode_many(self, records: Records) -> Pixels | Ragged | list[Any]:
        """Return one array, or a `Ragged`, or a list if the values allow neither."""
        if self.size is None and self.mode in (None, "RGB") and not self.lazy:
            return decoding.decode_images(records, self.whole, rgb=self.mode == "RGB")
        values: list[Any] = list(map(self.decode, records.tolist()))
        return values if self.lazy else decoding.collate(values)

    def whole(self, file: bytes) -> Pixels:
        """Decode all of a file, at its own size."""
        as_colours = self.is_mask and self.mode in ("RGB", "RGBA")
        return self._in_mode(decoding.decode_any(file) if as_colours else self.plain(file))

    def part(self, file: bytes, image: Upright, box: Box, shape: tuple[int, int]) -> Pixels:
        """Decode a box of a file to some shape. Of a JPEG, decode no more than that needs."""
        if self.is_mask or not file.startswith(jpeg.START):
            return _fitted(self.whole(file), box, shape, nearest=self.is_mask)
        box = box.before_turn(image.orientation, image.height, image.width)
        shape = shape[::-1] if TURNS[image.orientation][0] else shape
        shrinks = min(box.height / shape[0], box.width / shape[1])
        factor = next((each for each in (8, 4, 2) if each <= shrinks), 1)
        rows = math.ceil(box.top + box.height + box.height / shape[0])  # With the filter's reach.
        pixels = jpeg.decode_reduced(file, factor, rows)
        pixels = _fitted(pixels, Box(*(edge / factor for edge in box)), shape, nearest=False)
        return turned(self._in_mode(pixels), image.orientation)

    def _in_mode(self, pixels: Pixels) -> Pixels:
        if self.mode is None:
            return pixels
        if self.is_mask and self.mode in modes.NUMBER_MODES:
            return modes.to_numbers(pixels, self.mode)
        return modes.convert(pixels, self.mode)


def _fitted(pixels: Pixels, box: Box, shape: tuple[int, int], nearest: bool) -> Pixels:
    if box[2:] != shape or box.top % 1 or box.left % 1:
        return resized(pixels, box, shape, nearest)
    top, left = int(box.top), int(box.left)
    return pixels[top : top + shape[0], left : left + shape[1]].copy()


class LazyImage:
    """An image that is not decoded yet, as a reader gives it with the option `lazy`.

    `np.asarray(image)` decodes all of it.

    Attributes:
        height: Its rows, once it is upright.
        width: Its columns.
    """

    def __init__(self, file: bytes, decoder: Decoder) -> None:
        self._file, self._decoder, self._upright = file, decoder, read_upright(file)
        self.height, self.width = self._upright[:2]

    def crop(
        self, top: int, left: int, height: int, width: int, size: Size | None = None
    ) -> Pixels:
        """Decode a rectangle, and resize it to `size`: its shorter side, or `(height, width)`."""
        fits = all(
            is_integer(start, 0, whole) and is_integer(length, 1, whole - start)
            for start, length, whole in [(top, height, self.height), (left, width, self.width)]
        )
        if not fits:
            raise ValueError(
                f"A crop must be whole pixels within the image, of height {self.height} and width "
                f"{self.width}, but got {top=}, {left=}, {height=}, {width=}."
            )
        box = Box(int(top), int(left), int(height), int(width))
        shape = new_shape(size if size is None else checked_size(size), int(height), int(width))
        return self._decoder.part(self._file, self._upright, box, shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Pixels:
        return np.asarray(self._decoder.whole(self._file), dtype)

    def __repr__(self) -> str:
        return f"<LazyImage of height {self.height} and width {self.width}>"
