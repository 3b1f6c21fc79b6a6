"""Import tables and rows that are in memory, by way of temporary Arrow files.

An import reads its source twice, which a stream does not allow. As files, the rows also get a
fingerprint, so that such an import can be resumed and appended to like any other.
"""

import contextlib
import io
import itertools
import pickle
import sys
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from granular.importing.chunks import read_table, short_repr
from granular.importing.discovery import Source
from granular.importing.formats import arrow
from granular.importing.formats._binary_files import in_chunks
from granular.importing.importer import Chunk, ColumnName, File, Skipped, Table

_NAME = "the table"
_ROWS = "\0rows"  # The one column of a file of whole rows.
_BATCH_ROWS = 1000
# What pandas calls the columns of objects that Arrow holds unchanged.
_UNIFORM = {"string", "bytes", "boolean", "decimal", "date", "time", "empty"}


def in_memory(source: Any) -> tuple[bool, Any]:
    """Tell data from paths. Also return the source, with any item that had to be looked at."""
    if hasattr(source, "__arrow_c_stream__") or isinstance(source, Mapping):
        return True, source
    if _is_a(source, "datasets", "Dataset", "IterableDataset"):
        return True, source
    if isinstance(source, str | bytes) or hasattr(source, "open"):
        return False, [source]
    if not isinstance(source, Iterable):
        return False, [source]
    items = iter(source)
    first = list(itertools.islice(items, 1))
    return any(isinstance(item, Mapping) for item in first), itertools.chain(first, items)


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
        return stream.from_stream(data), []
    elif isinstance(data, Mapping):
        data = _rows_of_columns(data)
    schema = pa.schema({_ROWS: pa.large_binary()})
    runs = in_chunks(itertools.starmap(_pickled_row, enumerate(data)), len)
    return stream.from_batches(schema, (pa.record_batch([run], schema) for run in runs)), [_ROWS]


def _from_pandas(frame: Any) -> tuple[Any, list[str]]:
    pandas, frame, pickled = sys.modules["pandas"], frame.rename(columns=str), []
    if frame.columns.has_duplicates:
        twice = frame.columns[frame.columns.duplicated()][0]
        raise ValueError(f"The DataFrame has two columns named {twice!r}. Rename one of them.")
    for name in frame.columns[frame.dtypes == "object"]:
        if pandas.api.types.infer_dtype(frame[name], skipna=True) not in _UNIFORM:
            pairs = zip(frame[name], frame[name].isna(), strict=True)
            frame[name] = [_pickled(None if gap else value, name) for value, gap in pairs]
            pickled.append(name)
    return pa.Table.from_pandas(frame).to_reader(), pickled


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


def _pickled(value: Any, where: str) -> bytes:
    """Pickle the caller's own value. Only this import reads it, and no dataset holds it."""
    pickler = pickle.Pickler(out := io.BytesIO(), pickle.HIGHEST_PROTOCOL)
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
