"""Choose the type of a column that a user's function has made, from its first values."""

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
            name, whole = _kind(items), all(item is not None for item in items)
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
        items = _items(values)
        found = np.array(items) if items else np.zeros(0, self.dtype)
        flat = found.astype(self.dtype) if found.dtype.kind in "biuf" else None
        if flat is None or flat.ndim != 1 or not _exact(items, found, flat):
            raise ValueError(
                f"Its first lists became arrays of {self.dtype}, which does not hold those of a "
                "later batch. Give arrays of the dtype that you want."
            )
        lengths = np.array([len(each) for each in values if each is not None], np.int64)
        arrays = Ragged(flat, lengths[:, None])
        if len(arrays) == len(values):
            return arrays
        rows = iter(arrays)
        return [None if each is None else next(rows) for each in values]


def _exact(items: list[Any], found: Any, flat: Any) -> bool:
    if found.dtype == flat.dtype and flat.dtype.kind != "f":
        return True
    # NumPy rounds a large integer that stands among floats.
    return all(old == new or old != old for old, new in zip(items, flat.tolist(), strict=True))
