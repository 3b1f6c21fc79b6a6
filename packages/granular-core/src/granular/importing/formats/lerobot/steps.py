"""Read the Parquet files of steps, and make each episode's values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from granular.importing.formats._binary_files import SourceError, reading
from granular.importing.importer import File


def read_episodes(file: File) -> Iterator[tuple[int, Any]]:
    """Yield the index and the table of each run of steps that belong to one episode."""
    parts: list[Any] = []
    current = 0
    with reading(file.name, "LeRobot's steps"), file.path.open("rb") as handle:
        parquet = pq.ParquetFile(handle, buffer_size=1 << 22, pre_buffer=False)
        for batch in parquet.iter_batches(1024, use_threads=False):
            indices = _numbers(batch["episode_index"]).reshape(len(batch))
            starts = np.flatnonzero(np.diff(indices, prepend=indices[:1] - 1)).tolist()
            for start, stop in zip(starts, [*starts[1:], len(batch)], strict=False):
                if parts and indices[start] != current:
                    yield current, _in_order(parts)
                    parts = []
                current = int(indices[start])
                parts.append(batch[start:stop])
        if parts:
            yield current, _in_order(parts)


def _in_order(parts: list[Any]) -> Any:
    """Join an episode's steps, in the order of its videos' frames."""
    table = pa.Table.from_batches(parts)
    if "frame_index" not in table.column_names:
        return table
    frames = _numbers(table["frame_index"].combine_chunks()).reshape(len(table))
    return table if (np.diff(frames) >= 0).all() else table.take(np.argsort(frames, kind="stable"))


def _numbers(array: Any) -> Any:
    """Return the column as one NumPy array, or None unless it has numbers in one shape."""
    shape = [len(array)]
    while not array.null_count:
        kind = array.type
        if isinstance(kind, pa.BaseExtensionType):
            array = array.storage
        elif isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
            if len(sizes := array.value_lengths().unique()) != 1:
                break
            array, shape = array.flatten(), [*shape, sizes[0].as_py()]
        elif pa.types.is_integer(kind) or pa.types.is_floating(kind) or kind == pa.bool_():
            return array.to_numpy(zero_copy_only=False).reshape(shape)
        else:
            break
    return None


def _as_declared(values: Any, dtype: Any) -> Any:
    """Return the values in their feature's dtype, unless that would change one."""
    try:
        if np.dtype(dtype).kind not in "biuf":
            return values
    except TypeError:
        return values
    with np.errstate(all="ignore"):
        cast = values.astype(dtype)
        same = np.array_equal(cast.astype(values.dtype), values, equal_nan=True)
    return cast if same and np.array_equal(cast < 0, values < 0) else values


def to_values(
    steps: Any, features: Mapping[str, Any], where: str
) -> tuple[dict[str, Any], dict[Any, str]]:
    """Return each column as one value, whose first axis is time, and that value's type."""
    values, types = {}, {}
    for key, column in zip(steps.column_names, steps.columns, strict=True):
        dtype = features.get(key, {}).get("dtype", "")
        if dtype == "video":  # Converters leave each frame's path and time here.
            key = f"{key}_frame"
        if dtype == "image" and pa.types.is_struct(column.type):
            values[key], types[key] = (
                [(i or {}).get("bytes") for i in column.to_pylist()],
                "image[]",
            )
            if None in values[key]:
                raise SourceError(f"{where} lacks the bytes of an image of {key!r}. Embed them.")
        elif column.type in (pa.string(), pa.large_string()):
            values[key] = column.to_pylist()
            types[key] = "utf8?[]" if column.null_count else "utf8[]"
        elif (array := _numbers(column.combine_chunks())) is not None:
            values[key], types[key] = _as_declared(array, dtype), "array"
        else:
            values[key], types[key] = column.to_pylist(), "tree"
    return values, types
