"""Indices that behave as a list's do."""

import operator
from typing import Any

import numpy as np

from bagfile.records import Ints


def is_single(index: Any) -> bool:
    """Tell one index from many. Arrays of any rank have `__index__`."""
    return hasattr(index, "__index__") and not getattr(index, "ndim", 0)


def one_index(index: Any, length: int) -> int:
    """Check an index, and count a negative one from the end."""
    number = operator.index(index)
    if not -length <= number < length:
        raise IndexError(f"Index {number} is out of range for length {length}.")
    return number + length if number < 0 else number


def clip(span: slice | range, length: int) -> range:
    """Return the indices that a slice picks, or those of a range that are not past the end."""
    if isinstance(span, slice):
        return range(length)[span]
    if span and min(span[0], span[-1]) < 0:
        raise IndexError(f"{span} has negative indices. Use a slice to count from the end.")
    if span.step > 0:
        return range(span.start, min(span.stop, length), span.step)
    return clip(span[::-1], length)[::-1]


def many_indices(indices: Any, length: int) -> Ints:
    """Turn a slice, a range or a sequence of indices into a checked array."""
    if isinstance(indices, slice | range):
        span = clip(indices, length)
        return np.arange(span.start, span.stop, span.step) if span else np.empty(0, np.int64)
    array = np.asarray(indices)
    if array.ndim != 1 or (array.dtype.kind not in "iuO" and len(array)):
        raise TypeError(
            "Expected an integer, a slice, a range or a flat sequence of integers as the index, "
            f"but got {indices!r:.80}."
        )
    if array.dtype.kind == "O" or not len(array):
        return np.array([one_index(index, length) for index in array], np.int64)
    lowest = array.min()
    one_index(lowest, length)
    one_index(array.max(), length)
    numbers = array.astype(np.int64, copy=False)
    return numbers % length if lowest < 0 else numbers
