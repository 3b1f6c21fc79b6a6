"""Turn decoded frames into upright RGB pixels of the wanted size."""

import struct
import threading
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from bagfile import limits
from granular_codecs.image.resizing import Size, new_shape

Pixels = NDArray[Any]

# Each thread keeps a converter, since setting one up costs as much as several small frames.
_local = threading.local()


class Layout(NamedTuple):
    """The stored size of a video's frames, and how a player turns them."""

    height: int
    width: int
    swap: bool
    rows: int
    columns: int

    @classmethod
    def of(cls, first: Any) -> Self:
        """Return the layout of a video's first frame, which all others follow."""
        limits.check("pixels", first.height * first.width, "The pixels of a video's frame")
        matrix = first.side_data.get("DISPLAYMATRIX")
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
        swap = abs(b) > abs(a)
        columns, rows = (-1 if n < 0 else 1 for n in ((c, b) if swap else (a, d)))
        return cls(first.height, first.width, swap, rows, columns)

    def allocate(self, count: int, size: Size | None) -> Pixels:
        """Return room for so many upright frames, if the limit allows it."""
        height, width = (self.width, self.height) if self.swap else (self.height, self.width)
        height, width = new_shape(size, height, width)
        limits.check("pixels", count * height * width, f"The pixels of {count:,} video frames")
        return np.empty((count, height, width, 3), np.uint8)

    def check(self, frame: Any) -> None:
        """Refuse a frame of another size than the first."""
        if (frame.height, frame.width) != (self.height, self.width):
            raise ValueError(
                f"A frame has the size {frame.height, frame.width}, but the first has "
                f"{self.height, self.width}. Scale the video to one size."
            )

    def convert(self, frame: Any, out: Pixels) -> None:
        """Write a frame to `out`, scaled to its size."""
        self.check(frame)
        if not hasattr(_local, "converter"):
            from av.video.reformatter import VideoReformatter

            _local.converter = VideoReformatter()
        out = out[:: self.rows, :: self.columns]
        out = out.swapaxes(0, 1) if self.swap else out
        # With threads of its own, a converter would hang in a forked process.
        rgb = _local.converter.reformat(frame, out.shape[1], out.shape[0], "rgb24", threads=1)
        plane = rgb.planes[0]
        out[...] = np.ndarray(out.shape, np.uint8, plane, 0, (plane.line_size, 3, 1))
