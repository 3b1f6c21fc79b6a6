"""Turning values into columns, exactly or not at all.

The first datapoints fix a tree of fields. A field then builds its column one value at a time,
copying as it goes because a source may reuse its arrays, or adopts a column from a reader.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from granular.ragged import Ragged
from granular.sources.base import blame

INT64, UINT64 = np.dtype(np.int64), np.dtype(np.uint64)
SCALARS: dict[type, np.dtype[Any]] = {kind: np.dtype(kind) for kind in (bool, float, complex)}

# A function that adds the value for a row, and one that gives the column of the first n rows.
Builder = tuple[Callable[[int, Any], None], Callable[[int], Any]]


class Mismatch(Exception):
    """A value does not fit its field. The caller knows the step, and reports it."""

    def __init__(self, name: str, problem: str) -> None:
        super().__init__(name, problem)


def explain(cause: Exception, step: int) -> Exception:
    """Return the error for the user, when a step's datapoint cannot be made or does not fit."""
    if not isinstance(cause, Mismatch):
        return blame(cause, step)
    name, problem = cause.args
    return ValueError(f"At step {step}, {f'key {name!r}' if name else 'the datapoint'} {problem}")


def as_array(value: Any, unsigned: bool = False) -> NDArray[Any] | None:
    """Return the array that holds exactly this value, or None if there is none."""
    if type(value) is np.ndarray:
        return None if value.dtype.hasobject else value
    # Naming np.ma would import it, which takes longer than a first batch.
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", str)
    if isinstance(value, (str, bytes, masked)):
        return None
    if isinstance(value, list | tuple):
        return _list_as_array(value, unsigned)
    if isinstance(value, int) and not isinstance(value, bool):
        return _integers(value, value, value, unsigned)
    if isinstance(value, bool | float | complex) or (
        hasattr(value, "__array__") or hasattr(value, "__array_interface__")
    ):
        return as_array(np.asarray(value))
    return None


def _integers(value: Any, low: int, high: int, unsigned: bool) -> NDArray[Any] | None:
    if (unsigned or high >= 2**63) and low >= 0 and high < 2**64:
        return np.array(value, UINT64)
    return np.array(value, INT64) if low >= -(2**63) and high < 2**63 else None


def _list_as_array(items: Sequence[Any], unsigned: bool) -> NDArray[Any] | None:
    kinds = set(map(type, items))
    if kinds == {int}:
        return _integers(items, min(items), max(items), unsigned)
    if kinds == {int, float}:
        exact = all(abs(item) <= 2**53 for item in items if type(item) is int)
        return np.array(items, np.float64) if exact else None
    if len(kinds) == 1 and kinds <= SCALARS.keys():
        return np.array(items)
    parts = []
    for item in items:
        part = as_array(item, unsigned)
        if part is None:
            return None
        parts.append(part)
    if len({(part.dtype, part.shape) for part in parts}) != 1:
        return None
    return np.array(parts, parts[0].dtype)


def is_empty_list(value: Any) -> bool:
    """Say whether this is a list that shows no dtype."""
    return isinstance(value, list | tuple) and not value


def describe(value: Any, unsigned: bool = False) -> str:
    """Say what a value is, for an error."""
    if (array := as_array(value, unsigned)) is not None:
        return f"{array.dtype} of shape {array.shape}"
    if isinstance(value, int):
        return "an integer too large for 64 bits"
    if isinstance(value, list | tuple):
        return "a list of items that do not form one array" if value else "an empty list"
    return "None" if value is None else f"of type {type(value).__name__}"


class Field:
    """A key whose values stay as they are, in a list: strings, bytes and other objects."""

    def __init__(self, name: str) -> None:
        self.name = name

    def spec(self) -> Any:
        """Return the dtype and the shape, without the batch axis."""
        return np.dtype(object), ()

    def fits(self, column: Any) -> bool:
        """Say whether a reader's column can be used as it is."""
        return type(column) is list and set(map(type, column)) <= {str, bytes, list}

    def builder(self, rows: int) -> Builder:
        """Start a column with room for so many rows."""
        values: list[Any] = []

        def put(row: int, value: Any) -> None:
            if not isinstance(value, str | list | tuple) and as_array(value) is not None:
                raise Mismatch(
                    self.name,
                    f"is {describe(value)}, but it was no number or array at the start of the "
                    "stream. Give it one type in a Transform.",
                )
            values.append(value.copy() if type(value) is list else value)

        return put, lambda count: values[:count]


class Nullable(Field):
    """A key of an optional type, whose values come in a list even where none is missing."""

    def fits(self, column: Any) -> bool:
        return type(column) is list

    def builder(self, rows: int) -> Builder:
        values: list[Any] = []

        def put(row: int, value: Any) -> None:
            values.append(value.copy() if type(value) in (list, dict, np.ndarray) else value)

        return put, lambda count: values[:count]


class Dense(Field):
    """A key of one dtype and shape."""

    def __init__(self, name: str, example: NDArray[Any]) -> None:
        self.name, self.dtype, self.shape = name, example.dtype, example.shape
        self.unsigned = self.dtype == UINT64

    def spec(self) -> Any:
        return self.dtype, self.shape

    def fits(self, column: Any) -> bool:
        return type(column) is np.ndarray and (column.dtype, column.shape[1:]) == self.spec()

    def builder(self, rows: int) -> Builder:
        dtype, shape = self.dtype, self.shape
        out = np.empty((rows, *shape), dtype)
        plain = None if shape else next((k for k, d in SCALARS.items() if d == dtype), None)
        signed = not shape and dtype == INT64

        def put(row: int, value: Any) -> None:
            if type(value) is plain or (signed and type(value) is int and abs(value) < 2**63):
                out[row] = value
                return
            array = as_array(value, self.unsigned)
            if array is None or array.dtype != dtype or array.shape != shape:
                raise self._mismatch(value, array)
            out[row] = array

        return put, lambda count: out[:count]

    def _mismatch(self, value: Any, array: NDArray[Any] | None) -> Mismatch:
        resized = array is not None and array.dtype == self.dtype and array.ndim == len(self.shape)
        if resized or (self.shape and is_empty_list(value)):
            remedy = f"Pass ragged=[{self.name!r}] to the Loader, or pad or crop it in a Transform."
        else:
            remedy = (
                "Convert it to an array of one dtype and rank in a Transform. To get a list of "
                "such values instead, store the key with a type that ends in '?', as 'msgpack?'."
            )
        return Mismatch(
            self.name,
            f"is {describe(value, self.unsigned)}, but it was {self.dtype} of shape {self.shape} "
            f"at the start of the stream. {remedy}",
        )


class Uneven(Dense):
    """A key of one dtype and rank, which comes as a `Ragged`."""

    def spec(self) -> Any:
        return self.dtype, (None,) * len(self.shape)

    def fits(self, column: Any) -> bool:
        return (
            isinstance(column, Ragged)
            and column.dtype == self.dtype
            and column.shapes.shape[1] == len(self.shape)
        )

    def builder(self, rows: int) -> Builder:
        arrays: list[NDArray[Any]] = []
        rank = len(self.shape)

        def put(row: int, value: Any) -> None:
            array = as_array(value, self.unsigned)
            if rank and is_empty_list(value):
                array = np.empty((0, *self.shape[1:]), self.dtype)
            if array is None or array.dtype != self.dtype or array.ndim != rank:
                raise self._mismatch(value, array)
            arrays.append(array if type(value) is list else array.copy())

        def finish(count: int) -> Ragged:
            if count:
                return Ragged.fromlist(arrays[:count])
            return Ragged(np.empty(0, self.dtype), np.empty((0, rank), np.int64))

        return put, finish


class Nested(Field):
    """A dict with fixed keys. The datapoint itself is one, with an empty name."""

    def __init__(self, name: str, fields: dict[Any, Field]) -> None:
        self.name, self.fields = name, fields

    def spec(self) -> Any:
        return {key: field.spec() for key, field in self.fields.items()}

    def fits(self, column: Any) -> bool:
        return False

    def builder(self, rows: int) -> Builder:
        builders = {key: field.builder(rows) for key, field in self.fields.items()}
        puts = [(key, builder[0]) for key, builder in builders.items()]
        keys = self.fields.keys()

        def put(row: int, value: Any) -> None:
            mapping = type(value) is dict or isinstance(value, Mapping)
            if not mapping or value.keys() != keys:
                found = f"has the keys {list(value)}" if mapping else f"is {describe(value)}"
                raise Mismatch(
                    self.name,
                    f"{found}, but it was a dict with the keys {list(keys)} at the start of the "
                    "stream. Give it the same keys at every step, in a Transform.",
                )
            for key, put_one in puts:
                put_one(row, value[key])

        return put, lambda count: {key: builder[1](count) for key, builder in builders.items()}
