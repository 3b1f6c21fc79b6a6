"""Import tables and rows that are in memory, by way of temporary Arrow files.

An import reads its source twice, which a stream does not allow. As files, the rows also get a
fingerprint, so that such an import can be resumed and appended to like any other.
"""

import contextlib
import datetime
import decimal
import io
import itertools
import os
import pickle
import sys
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from granular.datasets import Reader
from granular.importing.chunks import read_table, short_repr
from granular.importing.discovery import Source
from granular.importing.formats import arrow
from granular.importing.formats._binary_files import in_chunks
from granular.importing.formats.arrow.exported import as_imported
from granular.importing.importer import Chunk, ColumnName, File, Skipped, Table
from granular.importing.inference.from_values import fits_utf8

_NAME = "the table"
_ROWS = "\0rows"  # The one column of a file of whole rows.
_BATCH_ROWS = 1000


def in_memory(source: Any) -> tuple[bool, Any]:
    """Tell data from paths. Also return the source, with any item that had to be looked at."""
    if isinstance(source, Reader):  # As an Arrow stream, it would lose its types and attributes.
        raise TypeError("To copy a dataset or a view of it, use tools.save.")
    if hasattr(source, "__arrow_c_stream__") or isinstance(source, Mapping):
        return True, source
    if _is_a(source, "datasets", "Dataset", "IterableDataset"):
        return True, source
    if isinstance(source, str | bytes) or hasattr(source, "open"):
        return False, [source]
    items = iter(source if isinstance(source, Iterable) else [source])
    first = list(itertools.islice(items, 1))
    is_data = any(isinstance(item, Mapping) for item in first)
    if not (is_data or all(isinstance(p, str | os.PathLike) or hasattr(p, "open") for p in first)):
        raise _no_table(
            type(source).__name__ + f" of {type(first[0]).__name__}" * (first[0] is not source)
        )
    return is_data, itertools.chain(first, items)


def _no_table(what: str) -> TypeError:
    return TypeError(
        f"Cannot import {what}. Give paths, a DataFrame, an Arrow table or stream, a Hugging Face "
        "dataset, a dict of columns, or an iterable of dicts. For a source, use tools.save."
    )


def _is_a(value: Any, module: str, *names: str) -> bool:
    found = sys.modules.get(module)
    return any(isinstance(value, getattr(found, name, ())) for name in names)


@contextlib.contextmanager
def spooled(data: Any) -> Iterator[Source]:
    """Give a source of files that hold the data, and delete them afterwards."""
    has_splits = _is_a(data, "datasets", "DatasetDict", "IterableDatasetDict")
    with tempfile.TemporaryDirectory(prefix="granular-import-") as temporary:
        (folder := Path(temporary, "memory")).mkdir()  # A random name might pass for a split's.
        files, pickled = [], {}
        for split, part in data.items() if has_splits else [(None, data)]:
            # A folder named so gives the rows a column. In hexadecimal, no name leads elsewhere.
            quoted = "".join(f"%{byte:02X}" for byte in str(split).encode())
            name = f"split={quoted}/{_NAME}" if has_splits else _NAME
            (path := Path(folder, name)).parent.mkdir(exist_ok=True)
            batches, pickled[name] = _batches(part)
            with pa.ipc.new_stream(str(path), batches.schema) as writer:
                for batch in batches:
                    writer.write_batch(batch)
            files.append(File(path, name))
        importer = replace(arrow.ARROW, name="memory", split=partial(_split, pickled))
        yield Source(importer, files, [], [])


def _batches(data: Any) -> tuple[Any, list[str]]:
    """Return a stream of the data, and the columns in which each value is pickled.

    Arrow would change uneven Python values, so those are left for our own inference.
    """
    stream = pa.RecordBatchReader
    if _is_a(data, "pandas", "DataFrame"):
        return _from_pandas(data)
    if _is_a(data, "datasets", "Dataset", "IterableDataset"):
        transformed = getattr(data, "format", {}).get("type") == "custom"
        if data.features is not None and not transformed:
            schema, tables = data.features.arrow_schema, data.with_format("arrow").iter(_BATCH_ROWS)
            typed = (table.select(schema.names).cast(schema) for table in tables)
            return stream.from_batches(schema, (b for t in typed for b in t.to_batches())), []
    elif hasattr(data, "__arrow_c_stream__"):
        try:
            return stream.from_stream(data), []
        except pa.ArrowInvalid as error:  # A single column is a stream too.
            raise _no_table(f"this {type(data).__name__} ({error})") from None
    elif isinstance(data, Mapping):
        data = _rows_of_columns(data)
    schema = pa.schema({_ROWS: pa.large_binary()})
    runs = in_chunks(itertools.starmap(_pickled_row, enumerate(data)), len)
    return stream.from_batches(schema, (pa.record_batch([run], schema) for run in runs)), [_ROWS]


def _from_pandas(frame: Any) -> tuple[Any, list[str]]:
    frame, pickled = frame.rename(columns=str), []
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"The DataFrame has two columns named {twice!r}. Rename one of them.")
    for name in frame.columns:
        if not _suits_arrow(frame[name]):
            pairs = zip(frame[name], frame[name].isna(), strict=True)
            frame[name] = [_pickled(None if gap else value, name) for value, gap in pairs]
            pickled.append(name)
    return pa.Table.from_pandas(frame).to_reader(), pickled


def _suits_arrow(column: Any) -> bool:
    """Tell whether Arrow holds a column of pandas unchanged."""
    if column.dtype != "object":
        return column.dtype.kind != "c" and not str(column.dtype).startswith("Sparse")
    values = column.dropna()
    classes = set(map(type, values))
    if classes == {str}:
        return fits_utf8(values.tolist())
    if classes == {datetime.time}:
        return not any(value.tzinfo for value in values)
    if classes == {decimal.Decimal}:
        return all(value.is_finite() for value in values)
    return classes in (set(), {bytes}, {bool}, {datetime.date})


def _rows_of_columns(columns: Mapping[Any, Any]) -> Iterator[dict[Any, Any]]:
    for name, column in columns.items():
        if isinstance(column, str | bytes | Mapping) or not hasattr(column, "__len__"):
            raise TypeError(
                f"A dict is imported as columns, but {name!r} is {short_repr(column)}. For one "
                "row, put the dict in a list."
            )
    if len(set((lengths := {name: len(each) for name, each in columns.items()}).values())) > 1:
        raise ValueError(f"The columns have different lengths: {lengths!r:.500}.")
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _pickled_row(index: int, row: Any) -> bytes:
    if not isinstance(row, Mapping):
        raise TypeError(f"{_NAME}, row {index + 1} is {short_repr(row)}, and not a dict.")
    return _pickled(dict(row), f"row {index + 1}")


class _Pickler(pickle.Pickler):
    """Turns objects, at any depth, into the values that a typed column of them would give."""

    def reducer_override(self, value: Any) -> Any:
        if _is_a(value, "pandas.api.typing", "NaTType", "NAType"):
            return type(None), ()
        if isinstance(value, np.datetime64):
            return (type(None), ()) if np.isnat(value) else (str, (str(value),))
        if isinstance(value, datetime.datetime | datetime.time):
            unit = "nanoseconds" if getattr(value, "nanosecond", 0) else "microseconds"
            return str, (value.isoformat(timespec=unit),)
        if isinstance(value, datetime.timedelta):
            unit = "ns" if getattr(value, "nanoseconds", 0) else "us"
            return str, (*as_imported(pa.array([value], pa.duration(unit))),)
        if isinstance(value, datetime.date | decimal.Decimal | uuid.UUID | PurePath):
            return str, (str(value),)
        if _is_a(value, "PIL.Image", "Image"):
            if value.mode not in ("L", "RGB", "RGBA"):
                raise TypeError(f"an image of the mode {value.mode} must be converted to RGB")
            return np.asarray, (np.asarray(value),)
        if _is_a(value, "torch", "Tensor"):
            array = value.numpy(force=True)
            return (np.asarray, (array,)) if array.ndim else (type(array.item()), (array.item(),))
        return NotImplemented


def _pickled(value: Any, where: str) -> bytes:
    """Pickle the caller's own value. Only this import reads it, and no dataset holds it."""
    pickler = _Pickler(out := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
    pickler.fast = True  # Equal values then give equal bytes, for the fingerprint.
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError, ValueError, RecursionError) as error:
        raise TypeError(
            f"{_NAME}, {where}: {error}. Give text, bytes, numbers, arrays, lists and dicts."
        ) from None
    return out.getvalue()


def _split(
    pickled: Mapping[str, Sequence[str]], files: Sequence[File], **options: Any
) -> Iterator[Chunk | Skipped]:
    for item in arrow.ARROW.split(files, **{"media_root": Path.cwd()} | options):
        if isinstance(item, Chunk) and (names := pickled[item.origin]):
            types = {name: kind for name, kind in item.types.items() if name not in names}
            item = replace(item, read=partial(_read, item, names), types=types, length=None)
        yield replace(item, origin=unquote(item.origin)) if isinstance(item, Chunk) else item


def _read(chunk: Chunk, names: Sequence[ColumnName]) -> Table | list[dict[Any, Any]]:
    _, table = read_table(chunk)
    for name in names:
        table[name] = list(map(pickle.loads, table[name]))
    if (rows := table.pop(_ROWS, None)) is None:
        return table
    return [row | {name: table[name][at] for name in table} for at, row in enumerate(rows)]
