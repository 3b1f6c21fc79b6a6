"""Find the Arrow type that holds all of a key's values exactly. This module needs pyarrow."""

import itertools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from granular.tools.plain_values import Media, jsonable

# A dict with more keys than this is a mapping, not a record.
_MAX_FIELDS = 1000
_MAX_DEPTH = 16
_KINDS = {bool: "bool", int: "int", float: "float", str: "text", bytes: "bytes"}
_ARROW = {"bool": pa.bool_(), "float": pa.float64(), "text": pa.string(), "bytes": pa.binary()}
_KINDS |= {bytearray: "bytes", list: "list", tuple: "list", dict: "dict", np.ndarray: "array"}
_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_ANY_ARRAY = pa.struct({"dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.binary()})
_TIMES = {f"{k}64[{u}]" for k in ("datetime", "timedelta") for u in ("ms", "us", "ns")}
_TIMES.add("datetime64[D]")


class ArrowType:
    """A type that widens to hold each value that is added. The last resort is JSON text."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self.kinds: set[str] = set()
        self._low = self._high = 0
        self._item: ArrowType | None = None
        self._fields: dict[str, ArrowType] | None = None
        self._dtypes: set[np.dtype[Any]] = set()
        # The size of each axis of the arrays, or -1 if that varies. None if the rank does.
        self._axes: list[int] | None = None
        # The first axis that is 0 in some array. Nested lists would not show the sizes after it.
        self._empty_from = 64

    @property
    def item(self) -> "ArrowType":
        """The type of the items of lists."""
        self._item = self._item or ArrowType(self._depth + 1)
        return self._item

    def add(self, value: Any) -> None:
        """Make room for a value."""
        if value is None:
            return
        kind = _KINDS.get(type(value))
        if kind is None and isinstance(value, np.generic):
            kind, value = "array", np.asarray(value)
        if kind == "int":
            self._low, self._high = min(self._low, value), max(self._high, value)
        elif kind == "array":
            self._add_array(value)
        elif kind == "list" and self._depth < _MAX_DEPTH:
            add = self.item.add
            for item in value:
                add(item)
        elif kind == "dict" and self._depth < _MAX_DEPTH and self._fits(value):
            for name, field in (self._fields or {}).items():
                field.add(value[name])
        elif isinstance(value, Media):
            kind = value.type.media
        elif kind in (None, "list", "dict"):
            jsonable(value)  # Raises if not even that can hold it.
            kind = "json"
        self.kinds.add(str(kind))

    def _fits(self, value: dict[Any, Any]) -> bool:
        """Tell whether a struct can hold this dict. It cannot tell an absent field from a null."""
        named = self._fields is None and all(type(name) is str for name in value)
        if named and 0 < len(value) <= _MAX_FIELDS:
            self._fields = {name: ArrowType(self._depth + 1) for name in value}
        return self._fields is not None and value.keys() == self._fields.keys()

    def _add_array(self, array: Any) -> None:
        sizes = list(array.shape)
        if not self._dtypes:
            self._axes = sizes
        elif self._axes is not None and self._axes != sizes:
            pairs = zip(self._axes, sizes, strict=False)
            same_rank = len(sizes) == len(self._axes)
            self._axes = [a if a == b else -1 for a, b in pairs] if same_rank else None
        self._dtypes.add(np.dtype(array.dtype.kind) if array.dtype.kind in "US" else array.dtype)
        if not array.size:
            self._empty_from = min(self._empty_from, sizes.index(0))
        if array.dtype.kind in "iu" and array.size and array.itemsize == 8:
            self._low = min(self._low, int(array.min()))
            self._high = max(self._high, int(array.max()))

    @property
    def _dtype(self) -> np.dtype[Any] | None:
        """The dtype of the arrays, if nested lists can keep it and their shapes."""
        dtype, *others = {dtype.newbyteorder("=") for dtype in self._dtypes}
        known = dtype.kind in "biuUS" or dtype.char in "efd" or dtype.name in _TIMES
        if others or not known or self._axes is None:
            return None
        return None if any(size < 1 for size in self._axes[self._empty_from + 1 :]) else dtype

    def settle(self) -> list[str]:
        """Choose among the kinds that were seen. Return the places that will be JSON text."""
        small = max(-self._low, self._high) <= 2**53
        if self.kinds == {"int", "float"} and small:
            self.kinds = {"float"}
        elif self.kinds == {"array", "list"} and self._dtype is not None:
            # An importer gives a list where numbers are missing, and an array where none is.
            kind, rank = self._dtype.kind, len(self._axes or ())
            if kind in "biuf" and rank:
                inner = self
                for _ in range(rank):
                    inner.kinds = inner.kinds - {"array"} | {"list"}
                    inner = inner.item
                typical: dict[str, list[Any]] = {"b": [True], "f": [0.5]}
                for value in typical.get(kind, [self._low, self._high]):
                    inner.add(value)
        if len(self.kinds) > 1 or max(-self._low, self._high) >= 10**76:
            self.kinds = {"json"}
        if self.kinds == {"list"}:
            return [f"[]{place}" for place in self.item.settle()]
        if self.kinds == {"dict"} and self._fields:
            return [f".{n}{place}" for n, field in self._fields.items() for place in field.settle()]
        return [""] if self.kinds == {"json"} else []

    def feature(self) -> Any:
        """Return what tells Hugging Face's `datasets` that these are media, if they are."""
        kind = next(iter(self.kinds), None)
        if kind == "list" and (inner := self.item.feature()):
            return [inner]
        return {"_type": kind.title()} if kind in ("image", "audio", "video") else None

    def build(self, values: Sequence[Any]) -> Any:
        """Return some of the values as an Arrow array."""
        kind = next(iter(self.kinds), None)
        if kind is None:
            return pa.nulls(len(values))
        if kind in _ARROW or kind == "int":
            return pa.array(values, _ARROW.get(kind) or self._integer())
        if kind == "json":
            texts = [None if v is None else json.dumps(jsonable(v)) for v in values]
            return pa.array(texts, pa.json_() if hasattr(pa, "json_") else pa.string())
        missing = pa.array([value is None for value in values], pa.bool_())
        if kind == "list":
            lists = [v.tolist() if type(v) is np.ndarray else v or () for v in values]
            items = self.item.build(list(itertools.chain.from_iterable(lists)))
            return _lists(list(map(len, lists)), items, missing)
        if kind == "dict" and self._fields:
            fields = self._fields.items()
            parts = [field.build([v and v[name] for v in values]) for name, field in fields]
            return pa.StructArray.from_arrays(parts, list(self._fields), mask=missing)
        if kind == "array":
            return self._arrays([None if v is None else np.asarray(v) for v in values], missing)
        parts = [pa.array(values, pa.binary()), pa.nulls(len(values), pa.string())]
        return pa.StructArray.from_arrays(parts, fields=list(_FILE), mask=missing)

    def _integer(self) -> Any:
        if self._low >= -(2**63) and self._high < 2**63:
            return pa.int64()
        if self._low >= 0 and self._high < 2**64:
            return pa.uint64()
        return pa.decimal128(38) if max(-self._low, self._high) < 10**38 else pa.decimal256(76)

    def _arrays(self, values: list[Any], missing: Any) -> Any:
        dtype, axes = self._dtype, self._axes
        if dtype is None or axes is None:
            forms = [None if v is None else (v.dtype.str, v.shape, v.tobytes()) for v in values]
            return pa.array(forms, _ANY_ARRAY)
        blank = np.zeros([0, *(max(size, 0) for size in axes[1:])] if axes else [], dtype)
        arrays = [blank if value is None else value for value in values]
        flat = np.concatenate([np.zeros(0, dtype), *(array.reshape(-1) for array in arrays)])
        # From NumPy, Arrow would cut a string at its first NUL.
        items = flat.tolist() if dtype.kind in "US" else flat
        mask = None if axes else missing.to_numpy(zero_copy_only=False)
        built = pa.array(items, pa.from_numpy_dtype(dtype), mask=mask)
        shapes = [array.shape for array in arrays]
        sizes = np.array(shapes, np.int64).reshape(len(arrays), len(axes))
        for axis in range(len(axes) - 1, 0, -1):
            if axes[axis] > 0:
                built = pa.FixedSizeListArray.from_arrays(built, axes[axis])
            else:
                built = _lists(np.repeat(sizes[:, axis], sizes[:, :axis].prod(1)), built, None)
        return _lists(sizes[:, 0], built, missing) if axes else built


def _lists(lengths: Any, items: Any, missing: Any) -> Any:
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)]), pa.int32())
    return pa.ListArray.from_arrays(offsets, items, mask=missing)
