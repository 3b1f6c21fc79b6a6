"""Read some rows of a large array from a store, without fetching the others."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from granular.codecs.builtin import arrays
from granular.codecs.byte_range import ByteRange
from granular.codecs.codec import Header


@dataclass(frozen=True)
class _ArrayHeader(Header):
    layout: arrays.Layout


def measure_array(content: ByteRange) -> Header:
    """Parse an array's header. If it is unusual, the array will be read whole."""
    layout = arrays.parse_header(content.read(0, arrays.MAX_HEADER), content.size)
    return _ArrayHeader(layout[1][0], layout) if layout and layout[1] else Header(0)


def decode_slice_array(content: ByteRange, header: Header, index: Any) -> Any:
    """Read `array[index]`, and fetch only the rows that a rising slice at its start spans."""
    first, *others = index if isinstance(index, tuple) and index else (index,)
    if not (
        isinstance(header, _ArrayHeader) and isinstance(first, slice) and (first.step or 1) > 0
    ):
        return arrays.decode_part_array(memoryview(content.read()), index)
    (dtype, (_, *inner), head), (start, stop, step) = header.layout, first.indices(header.length)
    width, count = dtype.itemsize * math.prod(inner), max(stop - start, 0)
    data = content.read(len(head) + start * width, len(head) + (start + count) * width)
    return np.ndarray((count, *inner), dtype, data)[(slice(None, None, step), *others)].copy()
