"""A reader as a stream of Arrow record batches. This module needs pyarrow."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from granular import codecs
from granular.codecs import TypeName
from granular.ragged import Ragged

# About how many stored bytes make a batch.
BATCH_BYTES = 8 << 20
_SCALARS = {"int": pa.int64(), "i64": pa.int64(), "u64": pa.uint64(), "float": pa.float64()}
_SCALARS |= {"bool": pa.bool_(), "utf8": pa.large_string(), "bytes": pa.large_binary()}


class _Reader(Protocol):
    """What is needed of a `Reader`, which imports this module."""

    @property
    def spec(self) -> dict[str, str]: ...
    @property
    def size(self) -> int: ...
    def __len__(self) -> int: ...
    def take(self, indices: Any, mask: Any, *, ragged: Any) -> dict[str, Any]: ...
    def records(self, indices: Any, key: str) -> list[Any] | None: ...


def stream(reader: _Reader) -> Any:
    """Return a `RecordBatchReader` of all datapoints, which reads them as they are asked for."""
    length = len(reader)
    step = min(max(BATCH_BYTES * length // (reader.size + 1), 1), 1 << 16)
    batches = [range(start, min(start + step, length)) for start in range(0, length, step)]
    types = {}
    for key in reader.spec:
        with _naming(key):
            types[key] = _find_type(reader, key, batches)
    schema = pa.schema(types)

    def build(rows: range) -> Any:
        columns = []
        for key, kind in types.items():
            with _naming(key):
                columns.append(_build(_read(reader, key, rows), kind))
        return pa.record_batch(columns, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, map(build, batches))


@contextlib.contextmanager
def _naming(key: str) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError(
            f"No one Arrow type holds the values of the key {key!r}: {error}. Export the dataset "
            "to Parquet, which falls back on JSON text."
        ) from error


def _read(reader: _Reader, key: str, rows: range) -> Any:
    """Read a column. Media come as the bytes of their files."""
    name = TypeName(reader.spec[key])
    if name.media and (records := reader.records(rows, key)) is not None:
        decode = codecs.find_decoder(name.item.with_base("bytes"), codecs.decoders).decode
        return [[*map(decode, each)] if name.is_sequence else decode(each) for each in records]
    values = reader.take(rows, [key], ragged=[key] if name == "array" else [])[key]
    return values if name.base in _SCALARS or name.base == "array" else _plain(values)


def _find_type(reader: _Reader, key: str, batches: list[range]) -> Any:
    """Take the type from the spec or, where that does not tell, from the values."""
    name = TypeName(reader.spec[key])
    depth = name.count("[]?") + name.is_sequence
    kind = pa.large_binary() if name.media else _SCALARS.get(name.base)
    if kind is not None:
        return _nested(kind, depth)
    schema = pa.schema({key: pa.null()})
    for rows in batches:
        values = _read(reader, key, rows)
        if name.base == "array":  # The first array decides, and `_build` refuses any other kind.
            for _ in range(depth):
                values = [item for value in values if value is not None for item in value]
            for array in values:
                if array is not None:
                    return _nested(_item_type(array.dtype), depth + np.ndim(array))
        else:
            found = pa.schema({key: pa.array(values).type})
            schema = pa.unify_schemas([schema, found], promote_options="permissive")
    return _nested(pa.null(), depth) if name.base == "array" else schema.field(0).type


def _nested(kind: Any, depth: int) -> Any:
    return pa.large_list(_nested(kind, depth - 1)) if depth else kind


def _item_type(dtype: np.dtype[Any]) -> Any:
    return pa.from_numpy_dtype(dtype.newbyteorder("="))


def _plain(value: Any) -> Any:
    """Turn the arrays within a value into lists."""
    if isinstance(value, np.ndarray | np.generic):
        if value.dtype.kind in "mM":  # `tolist` would give bare integers for some units.
            times = np.asarray(value)
            return [*map(_plain, times)] if times.ndim else times[()]
        return value.tolist()
    if isinstance(value, Mapping):
        if not all(type(name) is str for name in value):
            raise TypeError("a dict has a key that is not text")
        return {name: _plain(item) for name, item in value.items()}
    return [*map(_plain, value)] if isinstance(value, list | tuple | Ragged) else value


def _build(values: Any, kind: Any) -> Any:
    """Convert a column exactly. Left to itself, Arrow would round floats to a narrower type."""
    if isinstance(values, np.ndarray):
        shapes = np.tile(np.array(values.shape[1:], np.int64), (len(values), 1))
        values = Ragged(values.reshape(-1), shapes)
    if isinstance(values, Ragged):
        flat, shapes = values.values, values.shapes
        flat = flat.astype(flat.dtype.newbyteorder("="), copy=False)
        # From NumPy, Arrow would cut a string at its first NUL.
        built = pa.array(flat.tolist() if flat.dtype.kind in "US" else flat, _item_type(flat.dtype))
        for axis in reversed(range(shapes.shape[1])):
            built = _lists(np.repeat(shapes[:, axis], shapes[:, :axis].prod(1)), built, None)
        if built.type != kind:
            raise TypeError(f"some are {kind} and others {built.type}")
        return built
    present = [value for value in values if value is not None]
    if present and all(isinstance(value, np.ndarray) for value in present):
        if len({(value.dtype, value.ndim) for value in present}) > 1:
            raise TypeError("its arrays differ in dtype or rank")
        missing = np.array([value is None for value in values])
        places = pa.array(np.cumsum(~missing) - 1, mask=missing)
        return _build(Ragged.fromlist(present), kind).take(places)
    if pa.types.is_large_list(kind):
        items = _build([*itertools.chain.from_iterable(present)], kind.value_type)
        lengths = [0 if value is None else len(value) for value in values]
        return _lists(lengths, items, pa.array([value is None for value in values], pa.bool_()))
    return pa.array(values, kind)


def _lists(lengths: Any, items: Any, missing: Any) -> Any:
    offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
    return pa.LargeListArray.from_arrays(offsets, items, mask=missing)
