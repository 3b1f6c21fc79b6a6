"""Choose the type of a column that a user's function has made, from its first values."""

import array
import contextlib
import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from granular.codecs import TypeName
from granular.ragged import Ragged

# In this order, since a bool is also an int.
_KINDS: list[tuple[Any, str]] = [
    (bool | np.bool_, "bool"),
    (int | np.integer, "int"),
    (float | np.float16 | np.float32, "float"),
    (str, "utf8"),
    (bytes | bytearray | memoryview, "bytes"),
    (list | tuple, "list"),
]
_DTYPES = {"bool": "bool", "int": "int64", "float": "float64"}


def as_column(key: str, values: Any) -> Any:
    """Return a column as a list, an array or a `Ragged`."""
    if hasattr(values, "to_pylist"):  # Through NumPy, Arrow's nulls would become NaN.
        return values.to_pylist()
    if hasattr(values, "detach"):  # A tensor of numbers would otherwise give arrays of rank 0.
        values = values.detach().cpu().numpy()
    if isinstance(values, Ragged) or (isinstance(values, np.ndarray) and values.ndim):
        return values
    single = isinstance(values, str | bytes | Mapping) or getattr(values, "ndim", 1) == 0
    if single or not isinstance(values, Iterable):
        raise TypeError(
            f"The key {key!r} needs a value for each datapoint, but got {values!r:.60}."
        )
    return values if type(values) is list else list(values)


def _kind(values: Iterable[Any]) -> str:
    """Return what all values are, other than None. A `tree` can hold a mixture."""
    kinds = {
        next((name for base, name in _KINDS if issubclass(kind, base)), None)
        or ("array" if hasattr(kind, "__array__") else "tree")
        for kind in set(map(type, values)) - {type(None)}
    }
    return "float" if kinds == {"int", "float"} else kinds.pop() if len(kinds) == 1 else "tree"


def _items(lists: Iterable[Any]) -> list[Any]:
    return [*itertools.chain.from_iterable(each for each in lists if each is not None)]


@dataclass(frozen=True)
class ColumnType:
    """A key's type and, if its values are lists of numbers that become arrays, their dtype."""

    name: str
    dtype: str | None = None

    @classmethod
    def of(cls, values: Any, given: str | None = None) -> Self:
        """Return the type for these first values, or the one that was `given`."""
        name, dtype = _kind(values), None
        if name == "list":
            items = _items(values)
            name, whole = _kind(items), type(None) not in set(map(type, items))
            if name in _DTYPES and whole:
                name, dtype = "array", _DTYPES[name]
            else:
                name = "tree" if name in ("list", "tree") else name + "?" * (not whole) + "[]"
        if given is not None:
            plain = TypeName(given).without("?", "+zstd") == "array"
            return cls(given, dtype if plain else None)
        optional = name != "tree" and any(value is None for value in values)
        return cls(name + "?" * optional, dtype)

    def convert(self, values: Any) -> Any:
        """Return a column as the codec takes it."""
        if self.dtype is None or _kind(values) != "list":
            return values
        lists = [each for each in values if each is not None]
        if (flat := _flatten(lists, self.dtype)) is None:
            raise ValueError(
                f"Its first lists became arrays of {self.dtype}, which does not hold those of a "
                "later batch. Give arrays of the dtype that you want."
            )
        arrays = Ragged(flat, np.fromiter(map(len, lists), np.int64, len(lists))[:, None])
        if len(arrays) == len(values):
            return arrays
        rows = iter(arrays)
        return [None if each is None else next(rows) for each in values]


def _flatten(lists: Any, dtype: str) -> Any:
    """Join lists of numbers into one array, or return None if that would change a number."""
    # `array` takes only integers that fit, and is quicker than NumPy, most of all without a sign.
    for code in "Iq" if dtype == "int64" else "":
        with contextlib.suppress(TypeError, OverflowError):
            integers = array.array(code)
            for each in lists:
                integers.fromlist(each)
            return np.array(integers, dtype)
    items = _items(lists)
    if items and _kind(items) not in _DTYPES:
        return None
    with contextlib.suppress(TypeError, ValueError, OverflowError):
        flat = np.array(items, dtype)
        if all(old == new or old != old for old, new in zip(items, flat.tolist(), strict=True)):
            return flat
    return None
