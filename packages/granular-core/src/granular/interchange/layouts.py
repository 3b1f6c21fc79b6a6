"""Find a layout, which is a way for one Arrow type to hold all of a key's values exactly.

A layout is a list that JSON can store. It starts with its kind:

| Layout | Values |
|---|---|
| `["null"]` | None at all |
| `["bool"]`, `["float"]`, `["text"]`, `["bytes"]` | Those |
| `["int", arrow_type]` | Integers |
| `["number"]` | Integers among floats, where no float is whole |
| `["list", layout]`, `["dict", [[name, layout], ...]]` | Lists; dicts with one order of keys |
| `["array", dtype, axes]` | Arrays. An axis has its size, or -1 if that varies |
| `["gaps", dtype]` | Vectors among lists, where each list lacks a number |
| `["buffer"]` | Any arrays, each as its dtype, shape and bytes |
| `["json"]` | Anything, as JSON text |
| `["file"]`, `["source", arrow_type]` | Only in Parquet: media; what was imported from that type |
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import msgpack
import numpy as np

from granular.interchange.json_forms import jsonable
from granular.ragged import Ragged

Layout = list[Any]

# A dict with more keys than this is a mapping, not a record.
_MAX_FIELDS = 1000
_MAX_DEPTH = 16
_KINDS: list[tuple[Any, str]] = [
    (np.ndarray | np.generic, "array"),
    (bool, "bool"),
    (int, "int"),
    (float, "float"),
    (str, "text"),
    (bytes | bytearray, "bytes"),
    (msgpack.ExtType, "json"),
    (list | tuple, "list"),
    (Mapping, "dict"),
]
_INTEGERS = {
    "int64": range(-(2**63), 2**63),
    "uint64": range(2**64),
    "decimal128": range(1 - 10**38, 10**38),
    "decimal256": range(1 - 10**76, 10**76),
}
_TIMES = {f"{kind}64[{unit}]" for kind in ("datetime", "timedelta") for unit in ("ms", "us", "ns")}


@functools.cache
def _kind(cls: type) -> str:
    return next((name for base, name in _KINDS if issubclass(cls, base)), "json")


class Survey:
    """What the values at one place within a key have been so far.

    Args:
        any_shapes: Give arrays nested lists of any size, even if those hide the sizes after a 0.
    """

    def __init__(self, any_shapes: bool = False, depth: int = 0) -> None:
        self._any_shapes, self._depth = any_shapes, depth
        self._kinds: set[str] = set()
        self._low = self._high = 0
        self._has_whole_float = False
        self._items: Survey | None = None
        self._has_full_list = False
        self._fields: dict[str, Survey] = {}
        self._arrays = _Arrays(any_shapes)

    def _inner(self) -> "Survey":
        return Survey(self._any_shapes, self._depth + 1)

    def add(self, values: Sequence[Any] | Ragged) -> None:
        """Look at more values. One that nothing can hold raises `TypeError`."""
        if isinstance(values, Ragged):
            self._kinds.add("array")
            return self._arrays.add(values)
        classes = set(map(type, values))
        for cls in classes - {type(None)}:
            part = values if len(classes) == 1 else [v for v in values if type(v) is cls]
            self._kinds.add(self._add_alike(_kind(cls), part))
        return None

    def _add_alike(self, kind: str, values: Sequence[Any]) -> str:
        if kind in ("list", "dict") and self._depth >= _MAX_DEPTH:
            kind = "json"
        if kind == "int":
            self._low, self._high = min(self._low, min(values)), max(self._high, max(values))
        elif kind == "float":
            self._has_whole_float = self._has_whole_float or any(map(float.is_integer, values))
        elif kind == "array":
            groups: dict[Any, list[Any]] = {}
            for array in values:
                groups.setdefault((array.dtype, array.ndim), []).append(array)
            for group in groups.values():
                self._arrays.add(Ragged.fromlist(group))
        elif kind == "list":
            self._items = self._items or self._inner()
            self._items.add([*itertools.chain.from_iterable(values)])
            self._has_full_list = self._has_full_list or any(
                all(item is not None for item in value) for value in values
            )
        elif kind == "dict" and not self._add_dicts(values):
            kind = "json"
        if kind == "json" and "json" not in self._kinds:
            jsonable(values)
        return kind

    def _add_dicts(self, values: Sequence[Any]) -> bool:
        """Tell whether a struct holds these. It has one order, and no absent field, only nulls."""
        names, *others = set(map(tuple, values))
        if others or not 0 < len(names) <= _MAX_FIELDS or set(map(type, names)) != {str}:
            return False
        if any("\0" in name for name in names):  # Arrow's C interface would cut the name there.
            return False
        self._fields = self._fields or {name: self._inner() for name in names}
        if names != tuple(self._fields):
            return False
        for name, field in self._fields.items():
            field.add([*map(operator.itemgetter(name), values)])
        return True

    def layout(self) -> Layout:
        """Return the plainest layout that holds all of the values."""
        kinds, low, high = self._kinds, self._low, self._high
        if kinds == {"int", "float"} and max(-low, high) <= 2**53 and not self._has_whole_float:
            return ["number"]
        if kinds == {"array", "list"} and self._lists_are_vectors_with_gaps():
            return ["gaps", self._arrays.layout()[1]]
        if len(kinds) != 1:
            return ["json" if kinds else "null"]
        [kind] = kinds
        if kind == "int":
            fitting = (["int", name] for name, r in _INTEGERS.items() if low in r and high in r)
            return next(fitting, ["json"])
        if kind == "list" and self._items:
            return ["list", self._items.layout()]
        if kind == "dict":
            return ["dict", [[name, field.layout()] for name, field in self._fields.items()]]
        return self._arrays.layout() if kind == "array" else [kind]

    def _lists_are_vectors_with_gaps(self) -> bool:
        """An importer gives a list where some numbers are missing, and an array where none is."""
        arrays, items = self._arrays.layout(), self._items
        if self._has_full_list or not items or arrays[2:] != [[-1]]:
            return False
        dtype: Any = np.dtype(arrays[1])
        if dtype.kind in "iu":
            limits = np.iinfo(dtype)
            return items._kinds <= {"int"} and limits.min <= items._low <= items._high <= limits.max
        return dtype.kind in "bf" and items._kinds <= {"bool" if dtype.kind == "b" else "float"}


class _Arrays:
    """The dtypes and shapes of the arrays at one place."""

    def __init__(self, any_shapes: bool) -> None:
        self._any_shapes = any_shapes
        self._dtypes: set[np.dtype[Any]] = set()
        self._axes: list[int] | None = None
        # The first axis that is 0 in some array. Nested lists would not show the sizes after it.
        self._empty_from = 64
        # Whether each array of strings is as wide as its longest, as NumPy makes them.
        self._is_tight = True
        self._needs_buffers = False

    def add(self, arrays: Ragged) -> None:
        """Look at one or more arrays."""
        shapes, dtype = arrays.shapes, arrays.dtype
        self._dtypes.add(dtype)
        axes = np.where((shapes == shapes[0]).all(0), shapes[0], -1).tolist()
        before = axes if self._axes is None else self._axes
        self._axes = [a if a == b else -1 for a, b in zip(before, axes, strict=False)]
        self._empty_from = min([self._empty_from, *np.flatnonzero((shapes == 0).any(0)).tolist()])
        self._needs_buffers |= len(before) != len(axes) or not _arrow_holds(arrays)
        if dtype.kind in "US" and self._is_tight:
            tight = (np.array(array.tolist(), dtype.kind).dtype == dtype for array in arrays)
            self._is_tight = all(tight)

    def layout(self) -> Layout:
        """Return nested lists if they keep each array's dtype and shape, and otherwise buffers."""
        axes, names = self._axes or [], {dtype.str for dtype in self._dtypes}
        if self._is_tight or self._any_shapes:
            names = {dtype.kind if dtype.kind in "US" else dtype.str for dtype in self._dtypes}
        hides_sizes = not self._any_shapes and -1 in axes[self._empty_from + 1 :]
        if self._needs_buffers or len(names) > 1 or hides_sizes:
            return ["buffer"]
        sizes = [size if axis and not self._any_shapes else -1 for axis, size in enumerate(axes)]
        return ["array", *names, sizes]


def _arrow_holds(arrays: Ragged) -> bool:
    dtype, flat, rank = arrays.dtype, arrays.values, arrays.shapes.shape[1]
    if rank > _MAX_DEPTH:
        return False
    if dtype.kind == "U":
        with contextlib.suppress(UnicodeError):
            "".join(flat.tolist()).encode()
            return True
    if dtype.kind in "mM":
        known = flat[~np.isnat(flat)]
        if not rank and len(known) < len(flat):  # NaT becomes a null, as a missing array does.
            return False
        if dtype.name == "datetime64[D]":
            return bool((abs(known.astype(np.int64)) < 2**31).all())
    return dtype.kind in "biuS" or dtype.char in "efd" or dtype.name in _TIMES


def json_places(layout: Layout) -> list[str]:
    """Return the places that are JSON text, spelled as in `.boxes[]`."""
    if layout[0] == "list":
        return [f"[]{place}" for place in json_places(layout[1])]
    if layout[0] == "dict":
        return [f".{name}{place}" for name, field in layout[1] for place in json_places(field)]
    return [""] if layout[0] == "json" else []
