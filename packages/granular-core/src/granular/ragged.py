"""A batch of arrays that differ in shape."""

import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Self, SupportsIndex, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from granular.arguments import whole

Sizes = int | Sequence[int | None] | None


class Ragged:
    """Arrays of one dtype and number of dimensions but of different shapes, without padding.

    Each array is a row. `values` is a flat array of all the rows' elements in C order, and
    `shapes[i]` is the shape of row `i`. That row's elements are
    `values[offsets[i] : offsets[i + 1]]`.

    >>> batch = Ragged.fromlist([np.array([1, 2, 3]), np.array([4])])
    >>> batch[1]
    array([4])
    >>> batch.padded(0).tolist()
    [[1, 2, 3], [4, 0, 0]]
    """

    __slots__ = ("offsets", "shapes", "values")

    values: NDArray[Any]
    shapes: NDArray[np.int64]
    offsets: NDArray[np.int64]

    def __init__(self, values: ArrayLike, shapes: ArrayLike) -> None:
        self.values = np.asarray(values)
        self.shapes = np.asarray(shapes).astype(np.int64, casting="same_kind", copy=False)
        if self.values.ndim != 1 or self.shapes.ndim != 2 or (self.shapes < 0).any():
            raise ValueError(
                "Ragged needs flat values and a (rows, rank) array of sizes of zero or more, but "
                f"got values of shape {self.values.shape} and shapes of shape {self.shapes.shape}."
            )
        self.offsets = np.zeros(len(self.shapes) + 1, np.int64)
        np.cumsum(self.shapes.prod(1), out=self.offsets[1:])
        if self.offsets[-1] != len(self.values):
            raise ValueError(
                f"The shapes describe {self.offsets[-1]} elements, "
                f"but there are {len(self.values)} values."
            )

    @classmethod
    def fromlist(cls, rows: Sequence[ArrayLike]) -> Self:
        """Make a `Ragged` from one or more arrays of the same dtype and number of dimensions."""
        arrays = [np.asarray(row) for row in rows]
        if not arrays:
            raise ValueError("Ragged.fromlist needs at least one row, to know the dtype and rank.")
        first = arrays[0]
        for index, array in enumerate(arrays):
            if array.dtype != first.dtype or array.ndim != first.ndim:
                raise ValueError(
                    f"Row {index} is {array.dtype} of rank {array.ndim}, but row 0 is "
                    f"{first.dtype} of rank {first.ndim}. Give all rows one dtype and rank."
                )
        shapes = np.array([array.shape for array in arrays], np.int64)
        return cls(np.concatenate(arrays, axis=None, dtype=first.dtype), shapes)

    @property
    def dtype(self) -> np.dtype[Any]:
        """The dtype of every row."""
        return self.values.dtype

    def __len__(self) -> int:
        return len(self.shapes)

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self[index] for index in range(len(self)))

    @overload
    def __getitem__(self, index: SupportsIndex) -> NDArray[Any]: ...

    @overload
    def __getitem__(self, index: slice) -> "Ragged": ...

    def __getitem__(self, index: SupportsIndex | slice) -> "NDArray[Any] | Ragged":
        """Return a view of one row, or a slice of the rows."""
        if isinstance(index, slice):
            return self._slice(range(len(self))[index])
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"Row {row} is out of range for {len(self)} rows.")
        row %= len(self)
        return self.values[self.offsets[row] : self.offsets[row + 1]].reshape(self.shapes[row])

    def _slice(self, rows: range) -> "Ragged":
        if not rows:
            return Ragged(self.values[:0], self.shapes[:0])
        if rows.step != 1:
            return Ragged.fromlist([self[row] for row in rows])
        # A run of sound rows is sound, so skip the constructor's checks.
        part = object.__new__(Ragged)
        offsets = self.offsets[rows.start : rows.stop + 1]
        part.values = self.values[offsets[0] : offsets[-1]]
        part.shapes = self.shapes[rows.start : rows.stop]
        part.offsets = offsets - offsets[0]
        return part

    def _split(self, size: int, count: int) -> "list[Ragged]":
        """Cut the rows into `count` runs of `size`, faster than slicing each would."""
        edges = np.arange(count)[:, None] * size + np.arange(size + 1)
        offsets = self.offsets.take(edges, mode="clip")
        starts, stops = offsets[:, 0].tolist(), offsets[:, -1].tolist()
        offsets = offsets - offsets[:, :1]
        parts = []
        for number, (start, stop) in enumerate(zip(starts, stops, strict=True)):
            part = object.__new__(Ragged)
            part.values = self.values[start:stop]
            part.shapes = self.shapes[number * size : (number + 1) * size]
            part.offsets = offsets[number, : len(part.shapes) + 1]
            parts.append(part)
        return parts

    def padded(
        self, fill: Any = 0, *, multiple: Sizes = None, length: Sizes = None
    ) -> NDArray[Any]:
        """Stack the rows into one array, padding each with `fill` to the largest row's size.

        An integer for `multiple` or `length` applies to the rows' first dimension. A tuple applies
        to their first few dimensions, as in `multiple=(32, 32)` for images. None in the tuple
        leaves that dimension at the largest row's size.

        Args:
            multiple: Round the size up to a multiple of this, so that few shapes occur.
            length: Pad to this size instead of the largest row's. A larger row is a `ValueError`.
        """
        dtype, size = self.dtype, self.shapes.max(0, initial=0).tolist()
        if multiple is not None or length is not None:
            size = self._enlarged(size, multiple, length)
        if type(fill) is int and not fill and dtype.kind in "biufc":
            out = np.zeros((len(self.shapes), *size), dtype)
        elif not _holds(dtype, fill):
            raise ValueError(f"Cannot pad {dtype} with {fill!r}. Choose a fill that it holds.")
        else:
            out = np.full((len(self.shapes), *size), fill, dtype)
        width = math.prod(size)
        if 0 < width <= 16384 and (len(size) < 2 or (self.shapes[:, 1:] == size[1:]).all()):
            # Short rows are quicker through a mask than one by one. Item `n` of `masks` is `n`
            # trues and then falses: a window that slides backwards over one buffer.
            ramp = b"\1" * width + bytes(width)
            masks = np.ndarray((width + 1,), f"V{width}", ramp, width, (-1,))
            out.ravel()[masks[self.offsets[1:] - self.offsets[:-1]].view(bool)] = self.values
        else:
            for index, row in enumerate(self):
                out[index, ...][tuple(slice(length) for length in row.shape)] = row
        return out

    def _enlarged(self, size: list[int], multiple: Sizes, length: Sizes) -> list[int]:
        for axis, wanted in _by_axis("length", length, len(size), 0):
            if size[axis] > wanted:
                row = int(self.shapes[:, axis].argmax())
                raise ValueError(
                    f"Row {row} has shape {self[row].shape}, which does not fit length={length}. "
                    "Pad to more, or crop the rows first, as sources.Window does."
                )
            size[axis] = wanted
        for axis, unit in _by_axis("multiple", multiple, len(size), 1):
            size[axis] += -size[axis] % unit
        return size

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, {self.dtype}, shapes={self.shapes[:4].tolist()}" + (
            "...)" if len(self) > 4 else ")"
        )


def _by_axis(name: str, sizes: Sizes, rank: int, least: int) -> list[tuple[int, int]]:
    """Return the axes that an argument of `padded` gives a number for, with those numbers."""
    each = sizes if isinstance(sizes, Sequence) else [] if sizes is None else [sizes]
    if len(each) > rank:
        raise ValueError(f"Cannot pad with {name}={sizes!r}: the rows have {rank} dimensions.")
    return [(axis, whole(name, n, least)) for axis, n in enumerate(each) if n is not None]


def _holds(dtype: np.dtype[Any], fill: Any) -> bool:
    """Say whether a dtype has this value. Floats may round it, but not to infinity."""
    try:
        if dtype.kind in "biu":
            bits = 1 if dtype.kind == "b" else 8 * dtype.itemsize
            low = -(2 ** (bits - 1)) if dtype.kind == "i" else 0
            return bool(int(fill) == fill) and low <= int(fill) < low + 2**bits
        with np.errstate(over="raise"):
            held = np.array(fill, dtype)
        return dtype.kind not in "SU" or np.array_equal(held, np.array(fill, dtype.kind))
    except (ArithmeticError, TypeError, ValueError):
        return False
