"""Build an Arrow array from values and their layout, and get the same values back from it."""

import itertools
import json
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from bagfile import Ints
from granular.codecs import build_array
from granular.interchange.json_forms import NOWHERE
from granular.interchange.layouts import Layout
from granular.ragged import Ragged

BUFFER = pa.struct({"dtype": pa.string(), "shape": pa.list_(pa.int64()), "data": pa.binary()})
_TYPES = {
    "bool": pa.bool_(),
    "float": pa.float64(),
    "number": pa.float64(),
    "text": pa.string(),
    "bytes": pa.binary(),
    "int64": pa.int64(),
    "uint64": pa.uint64(),
    "decimal128": pa.decimal128(38),
    "decimal256": pa.decimal256(76),
}
_dumps = json.JSONEncoder(ensure_ascii=False, check_circular=False).encode


def _array(values: Any, kind: Any) -> Any:
    """Do what `pa.array` does. For numbers, spare it the import of pandas, which is slow."""
    if not len(values):
        return pa.nulls(0, kind)
    if not isinstance(values, np.ndarray) or values.dtype.kind not in "biuf":
        return pa.array(values, kind)
    is_bool = values.dtype.kind == "b"
    data = np.packbits(values, bitorder="little") if is_bool else np.ascontiguousarray(values)
    return pa.Array.from_buffers(kind, len(values), [None, pa.py_buffer(data)])


def offsets_of(lengths: Any) -> Any:
    """Return Arrow's offsets for values of these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, dtype=np.int64, out=offsets[1:])
    if offsets[-1] >= 2**31:
        raise OverflowError("a value has over 2 GiB, or over 2**31 items")
    return _array(offsets.astype(np.int32), pa.int32())


def lists_of(lengths: Any, items: Any) -> Any:
    """Cut an array into lists."""
    return pa.ListArray.from_arrays(offsets_of(lengths), items)


def with_nulls(array: Any, present: Any) -> Any:
    """Spread an array over the rows that are `present`, with nulls in the others."""
    if len(array) == len(present):
        return array
    buffers = np.packbits(present, bitorder="little"), np.cumsum(present, dtype=np.int64) - 1
    return array.take(
        pa.Array.from_buffers(pa.int64(), len(present), [*map(pa.py_buffer, buffers)])
    )


def build(layout: Layout, values: Any) -> Any:
    """Return values that fit a layout as an array. They are a list, an array or a `Ragged`."""
    kind = layout[0]
    if kind == "null":
        return pa.nulls(len(values))
    if layout[-1] in tuple(_TYPES):
        return _array(values, _TYPES[layout[-1]])
    if isinstance(values, list) and type(None) in map(type, values):
        present = np.array([value is not None for value in values])
        return with_nulls(build(layout, [*itertools.compress(values, present)]), present)
    if kind == "json":
        return pa.array([_dumps(NOWHERE.write(value)) for value in values], pa.json_())
    if kind == "buffer":
        return pa.array([(v.dtype.str, v.shape, v.tobytes()) for v in values], BUFFER)
    if kind == "array":
        return _build_arrays(layout[1], layout[2], values)
    if kind == "dict":
        fields = [build(field, [*map(operator.itemgetter(n), values)]) for n, field in layout[1]]
        return pa.StructArray.from_arrays(fields, [name for name, _ in layout[1]])
    if kind == "list":
        items = build(layout[1], [*itertools.chain.from_iterable(values)])
    else:  # The floats of a list with gaps may need more bits than those of the arrays.
        dtype = np.dtype(layout[1]).newbyteorder("=")
        lists = (v.tolist() if isinstance(v, np.ndarray) else v for v in values)
        item_type = pa.float64() if dtype.kind == "f" else pa.from_numpy_dtype(dtype)
        items = pa.array([*itertools.chain.from_iterable(lists)], item_type)
    return lists_of([*map(len, values)], items)


def _build_arrays(name: str, axes: Sequence[int], values: Any) -> Any:
    dtype = np.dtype(name).newbyteorder("=")
    if isinstance(values, Ragged):
        flat, shapes = values.values, values.shapes
    else:
        flat = np.concatenate([np.zeros(0, dtype), *values], axis=None)
        shapes = np.array([v.shape for v in values], np.int64).reshape(len(values), len(axes))
    # From NumPy, Arrow would cut a string at its first NUL.
    items = flat.tolist() if dtype.kind in "US" else flat.astype(dtype, copy=False)
    built = _array(items, pa.from_numpy_dtype(dtype))
    for axis, size in reversed([*enumerate(axes)]):
        if size > 0:
            built = pa.FixedSizeListArray.from_arrays(built, size)
        else:
            built = lists_of(np.repeat(shapes[:, axis], shapes[:, :axis].prod(1)), built)
    return built


def restore(layout: Layout, array: Any) -> list[Any]:
    """Return the values from which `build` made an array."""
    kind = layout[0]
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if kind in ("null", "bool", "float", "text", "bytes"):
        return list(array.to_pylist())
    if array.null_count:
        rest = iter(restore(layout, array.drop_null()))
        return [next(rest) if there else None for there in array.is_valid().to_pylist()]
    if kind == "array":
        return _restore_arrays(layout[1], layout[2], array)
    if kind == "list":
        items = iter(restore(layout[1], array.flatten()))
        return [[*itertools.islice(items, n)] for n in array.value_lengths().to_pylist()]
    if kind == "dict":
        fields = dict(layout[1])
        columns = (restore(field, array.field(name)) for name, field in fields.items())
        return [dict(zip(fields, row, strict=True)) for row in zip(*columns, strict=True)]
    values = array.to_pylist()
    if kind == "number":
        return [int(value) if value.is_integer() else value for value in values]
    if kind == "json":
        return [NOWHERE.read(json.loads(text)) for text in values]
    if kind == "buffer":
        return [build_array(v["dtype"], tuple(v["shape"]), v["data"]) for v in values]
    if kind == "gaps":
        dtype = _plain_dtype(layout[1])
        return [value if None in value else np.array(value, dtype) for value in values]
    return [*map(int, values)]


def _plain_dtype(name: str) -> Any:
    """Read a dtype from a file. `U` and `S` alone stand for the width of the longest string."""
    return name if name in ("U", "S") else build_array(name, (0,), b"").dtype


def _restore_arrays(name: str, axes: Sequence[int], array: Any) -> list[Any]:
    dtype = _plain_dtype(name)
    shapes: Ints = np.zeros((len(array), len(axes)), np.int64)
    for axis, size in enumerate(axes):
        counts, lengths = shapes[:, :axis].prod(1), array.value_lengths().to_numpy()
        shapes[:, axis] = size if size >= 0 else lengths[np.cumsum(counts) - counts]
        if not np.array_equal(np.repeat(shapes[:, axis], counts), lengths):
            raise ValueError("an exported array has become uneven")
        array = array.flatten()
    if array.null_count and np.dtype(dtype).kind not in "mM":
        raise ValueError("an exported array has lost some of its items")
    flat = array.to_numpy(zero_copy_only=False)
    if flat.dtype == object:
        return [row.astype(dtype) for row in Ragged(flat, shapes)]
    return list(Ragged(flat.astype(dtype, copy=False), shapes))
