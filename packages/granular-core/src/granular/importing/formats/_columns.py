"""A column that stays in Arrow's buffers until someone asks for its Python values."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from bagfile import Ints

TEXT = (pa.string(), pa.large_string())
_DTYPES = {pa.from_numpy_dtype(dtype): dtype for dtype in map(np.dtype, "?bBhHiIqQefd")}


class Column(Sequence[Any]):
    """A sequence whose values are made on first use. Work that can use `array` never makes them.

    Args:
        values: Makes the Python values.
        array: Makes `array`.
        type: Our type for the values, if the source declares one.
    """

    def __init__(
        self, length: int, values: Callable[[], list[Any]], array: Callable[[], Any], type: str = ""
    ) -> None:
        self.type, self._length, self._make, self._make_array = type, length, values, array
        self._values: list[Any] | None = None
        self._arrays: list[Any] = []

    @classmethod
    def of(cls, array: Any, type: str = "") -> "Column":
        """Wrap a plain array of single values."""
        return cls(len(array), array.to_pylist, lambda: array, type)

    @property
    def array(self) -> Any:
        """The values as a plain Arrow array (see `is_plain`), or None.

        Integers of JSON that lie among floats are floats here.
        """
        self._arrays = self._arrays or [self._make_array()]  # `cached_property` locks all columns.
        return self._arrays[0]

    @property
    def made(self) -> bool:
        """Whether the Python values have been asked for."""
        return self._values is not None

    def tolist(self) -> list[Any]:
        """Return the Python values."""
        if self._values is None:
            self._values = self._make()
        return self._values

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        return self.tolist()[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.tolist())


def array_of(values: Sequence[Any]) -> Any:
    """Return a column's plain Arrow array, or None if it has none."""
    return values.array if isinstance(values, Column) else None


def is_number(kind: Any) -> bool:
    """Tell whether an Arrow type has integers, floats or booleans."""
    return not isinstance(kind, pa.BaseExtensionType) and kind in _DTYPES  # Those may not hash.


def is_plain(array: Any) -> bool:
    """Tell whether an array has text, bytes or numbers, or lists of numbers that lack none."""
    if isinstance(array.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return is_number(array.type.value_type) and not array.flatten().null_count
    return is_number(array.type) or array.type in (*TEXT, pa.binary(), pa.large_binary(), pa.null())


def is_sound(array: Any) -> bool:
    """Check that text is UTF-8, which Arrow's readers of Parquet and JSON do not."""
    try:
        array.validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True


def one_array(column: Any) -> Any:
    """Return a column of an Arrow table as one array, copying only if it is in several."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


# The rest go between Arrow and NumPy. Arrow's own functions for that import pandas, which is slow.


def numbers(array: Any) -> NDArray[Any]:
    """View an array of numbers or booleans. Where one is missing, any value may stand."""
    dtype, data = _DTYPES[array.type], array.buffers()[1] or b""
    if dtype.kind == "b":
        return _bits(data, array)
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize * bool(len(array)))


def presence(array: Any) -> NDArray[np.bool_]:
    """Tell for each value of a plain array whether it is there."""
    if array.null_count in (0, len(array)):
        return np.full(len(array), not array.null_count)
    return _bits(array.buffers()[0], array)


def _bits(data: Any, array: Any) -> NDArray[np.bool_]:
    start, stop = array.offset, array.offset + len(array)
    packed = np.frombuffer(data, np.uint8)[start // 8 : (stop + 7) // 8]
    return np.unpackbits(packed, bitorder="little")[start % 8 :][: len(array)].view(bool)


def bytes_and_edges(array: Any) -> tuple[NDArray[np.uint8], Ints]:
    """View the bytes of an array of text. Value `i` lies from edge `i` to the next."""
    if not len(array):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    _, offsets, data = array.buffers()
    width = 8 if array.type in (pa.large_string(), pa.large_binary()) else 4
    edges = np.frombuffer(offsets, f"i{width}", len(array) + 1, array.offset * width)
    content = np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]]
    return content, edges.astype(np.int64) - edges[0]


def from_bytes(content: Any, edges: Ints, kind: Any) -> Any:
    """Undo `bytes_and_edges`, for a large string or large binary type. Nothing is checked."""
    return pa.Array.from_buffers(kind, len(edges) - 1, [None, *map(pa.py_buffer, (edges, content))])


def from_integers(values: Ints) -> Any:
    """Return an Arrow array of these integers, such as the rows to take of another."""
    values = np.ascontiguousarray(values, np.int64)
    return pa.Array.from_buffers(pa.int64(), len(values), [None, pa.py_buffer(values)])
