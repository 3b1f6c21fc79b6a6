"""Read Parquet and Arrow files as record batches of a few megabytes. This module needs pyarrow."""

import contextlib
import json
import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import feather, parquet

from bagfile.storage import AnyPath, local_path
from granular.importing.formats._binary_files import CHUNK_BYTES, CHUNK_ROWS


def read_batches(path: AnyPath) -> Iterator[Any]:
    """Yield at least one batch from a file of any of the formats, which its first bytes tell."""
    done, length = 0, None
    for batch in _stored(path):
        # pandas keeps an index of even steps only in its metadata.
        described = json.loads((batch.schema.metadata or {}).get(b"pandas", "{}"))
        for index in described.get("index_columns", []):
            if isinstance(index, dict) and index["name"] is not None:
                numbers = range(index["start"], index["stop"], index["step"])
                length = length or sum(map(len, _stored(path)))
                if len(numbers) == length:  # A part of a table has the metadata of the whole.
                    column = pa.array(numbers[done : done + len(batch)], pa.int64())
                    batch = batch.append_column(str(index["name"]), column)
        done += len(batch)
        yield batch


def _stored(path: AnyPath) -> Iterator[Any]:
    with path.open("rb") as handle:
        start = handle.read(6)
        handle.seek(0)
        if start[:3] == b"PAR":
            batches = _parquet(handle)
        elif start[:4] == b"FEA1":
            batches = _feather(handle)
        else:
            batches = _ipc(handle, start == b"ARROW1", local_path(path))
        for batch in batches:
            yield from _pieces(batch)


def _pieces(batch: Any) -> Iterator[Any]:
    if len(batch) <= CHUNK_ROWS:
        schema = pa.schema(map(_without_views, batch.schema), batch.schema.metadata)
        if schema != batch.schema:
            batch.validate(full=True)
            batch = batch.cast(schema)
    if len(batch) > 1 and (len(batch) > CHUNK_ROWS or _size(batch) > 2 * CHUNK_BYTES):
        yield from _pieces(batch.slice(0, len(batch) // 2))
        yield from _pieces(batch.slice(len(batch) // 2))
    else:
        yield batch


def _without_views(field: Any) -> Any:
    """Replace the strings that Polars writes, of which a slice keeps all and few kernels work."""
    kind = field.type
    children = [_without_views(kind.field(i)) for i in range(kind.num_fields)]
    if pa.types.is_string_view(kind):
        kind = pa.large_string()
    elif pa.types.is_binary_view(kind):
        kind = pa.large_binary()
    elif pa.types.is_dictionary(kind):
        values = _without_views(pa.field("", kind.value_type)).type
        kind = pa.dictionary(kind.index_type, values, kind.ordered)
    elif pa.types.is_struct(kind):
        kind = pa.struct(children)
    elif pa.types.is_large_list(kind):
        kind = pa.large_list(*children)
    elif pa.types.is_list(kind) or pa.types.is_fixed_size_list(kind):
        kind = pa.list_(*children, getattr(kind, "list_size", -1))
    return field.with_type(kind)


def _size(batch: Any) -> int:
    """Estimate the bytes of the values, without the parts of dictionaries that they do not use."""
    return sum(
        column.dictionary.nbytes * len(column) // max(len(column.dictionary), 1)
        if pa.types.is_dictionary(column.type)
        else column.nbytes
        for column in batch.columns
    )


def _empty(schema: Any) -> Any:
    return pa.RecordBatch.from_arrays([pa.nulls(0, field.type) for field in schema], schema=schema)


def _open_parquet(handle: Any, unit: str) -> Any:
    # With a buffer, a row group is read page by page.
    return parquet.ParquetFile(
        handle,
        buffer_size=1 << 18,
        pre_buffer=False,
        page_checksum_verification=True,
        coerce_int96_timestamp_unit=unit,
    )


def _fits_nanoseconds(handle: Any, file: Any) -> bool:
    """Tell whether Spark's INT96 times can be read in full. Past the year 2262, they would wrap."""
    if names := [leaf.path for leaf in file.schema if leaf.physical_type == "INT96"]:
        options = {"batch_size": CHUNK_ROWS, "columns": names}
        schema = next(file.iter_batches(**options), _empty(file.schema_arrow)).schema
        try:
            for batch in _open_parquet(handle, "us").iter_batches(**options):
                batch.cast(schema)
        except pa.ArrowInvalid:
            return False
    return True


def _parquet(handle: Any) -> Iterator[Any]:
    file = _open_parquet(handle, "ns")
    if not _fits_nanoseconds(handle, file):
        file = _open_parquet(handle, "us")
    if not file.metadata.num_rows:
        yield _empty(file.schema_arrow)
    # Repeated values take no room in the file, so only reading tells how large the rows are.
    rows = 16
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        most = min(CHUNK_ROWS, CHUNK_BYTES * group.num_rows // max(group.total_byte_size, 1)) or 1
        for batch in file.iter_batches(min(rows, most), [number], use_threads=False):
            yield batch
            rows = min(16 * rows, most, CHUNK_BYTES * len(batch) // max(_size(batch), 1)) or 1
            file.reader.set_batch_size(rows)


def _feather(handle: Any) -> Iterator[Any]:
    table = feather.read_table(handle)
    table.validate(full=True)
    yield from table.to_batches() or [_empty(table.schema)]


def _ipc(handle: Any, indexed: bool, local: Path | None) -> Iterator[Any]:
    # A file may be one batch. Mapped, only the part in use takes memory.
    mapped = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) if local else None
    source = handle if mapped is None else pa.BufferReader(pa.py_buffer(mapped))
    reader = pa.ipc.open_file(source) if indexed else pa.ipc.open_stream(source)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
    empty = True
    for batch in batches:
        batch.validate()
        for piece in _pieces(batch):
            piece.validate(full=True)  # Damaged offsets would crash the process.
            yield piece
            empty = False
            with contextlib.suppress(AttributeError):  # Not mapped, or on Windows.
                mapped.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
    if empty:
        yield _empty(reader.schema)
