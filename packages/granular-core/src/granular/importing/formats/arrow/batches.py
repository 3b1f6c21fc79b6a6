"""Read Parquet and Arrow files in pieces of a few megabytes."""

import collections
import contextlib
import json
import mmap
import threading
import weakref
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import feather, parquet

from bagfile.storage import AnyPath, local_path
from granular.importing.formats._binary_files import CHUNK_BYTES, CHUNK_ROWS, reading
from granular.importing.formats._columns import is_number

FORMAT = "Parquet or Arrow"
_PROBES = 2  # So many pieces of a Parquet file are read at once, to learn the size of a row.


class Piece:
    """Some rows of a file. Those of a flat Parquet table are decoded only if they are asked for.

    Attributes:
        statistics: For such rows, those of each column in their row group, or None.
    """

    def __init__(self, batch: Any, length: int = 0, group: "_RowGroup | None" = None) -> None:
        self.batch, self._group = batch, group
        self.length = length if batch is None else len(batch)
        self.statistics = group.statistics if group else None

    def load(self) -> Any:
        """Return the rows as a record batch."""
        if self._group:
            self._group.read_up_to(self)
        return self.batch

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy the rows. Pickling a slice would take all of its parent along."""
        batch, sink = self.load(), pa.BufferOutputStream()
        arrays = [
            a.dictionary_decode() if pa.types.is_dictionary(a.type) else a for a in batch.columns
        ]
        batch = pa.record_batch(arrays, batch.schema.names, metadata=batch.schema.metadata)
        with pa.ipc.new_stream(sink, batch.schema) as writer:
            writer.write_batch(batch)
        return _unpickle, (sink.getvalue(),)


def _unpickle(packed: Any) -> Piece:
    return Piece(pa.ipc.open_stream(packed).read_next_batch())


class _RowGroup:
    """Decodes a row group from its start, for pieces that any thread may ask for in any order."""

    def __init__(self, path: AnyPath, origin: str, metadata: Any, number: int, unit: str) -> None:
        group = metadata.row_group(number)
        self.statistics = [group.column(at).statistics for at in range(group.num_columns)]
        self._origin, self._lock = origin, threading.Lock()
        # Rows are dropped as soon as nobody holds their piece.
        self._waiting: collections.deque[tuple[weakref.ref[Piece], int]] = collections.deque()
        self._reader = _read_group(path, metadata, number, unit)
        self._failure: BaseException | None = None
        next(self._reader)

    def next_piece(self, length: int) -> Piece:
        piece = Piece(None, length, self)
        self._waiting.append((weakref.ref(piece), length))
        return piece

    def read_up_to(self, wanted: Piece) -> None:
        with self._lock:
            while wanted.batch is None:
                if self._failure:
                    raise self._failure
                reference, length = self._waiting.popleft()
                try:
                    with reading(self._origin, FORMAT):
                        batch = without_views(self._reader.send(length))
                except BaseException as error:
                    self._failure = error
                    raise
                if piece := reference():
                    piece.batch = batch


def _read_group(path: AnyPath, metadata: Any, number: int, unit: str) -> Generator[Any, int, None]:
    """Answer each number that is sent with so many rows. The file is open only in between."""
    length, left = (yield None), metadata.row_group(number).num_rows
    with path.open("rb") as handle:
        file = _open_parquet(handle, unit, metadata)
        batches = file.iter_batches(length, [number], use_threads=False)
        while True:
            parts = [next(batches)]
            while sum(map(len, parts)) < length:
                parts.append(next(batches))
            batch = pa.concat_batches(parts) if parts[1:] else parts[0]
            if not (left := left - length):
                break
            length = yield batch
            file.reader.set_batch_size(length)
    del file, batches
    yield batch


def read_pieces(path: AnyPath, origin: str) -> Iterator[Piece]:
    """Yield at least one piece of a file of any of the formats, which its first bytes tell."""
    done, length, indexes = 0, None, None
    for piece in _stored(path, origin):
        if indexes is None:  # pandas keeps an index of even steps only in its metadata.
            described = json.loads((piece.load().schema.metadata or {}).get(b"pandas", "{}"))
            indexes = described.get("index_columns", [])
        for index in indexes:
            if isinstance(index, dict) and index["name"] is not None:
                numbers = range(index["start"], index["stop"], index["step"])
                length = length or sum(each.length for each in _stored(path, origin))
                if len(numbers) == length:  # A part of a table has the metadata of the whole.
                    column = pa.array(numbers[done : done + piece.length], pa.int64())
                    piece = Piece(piece.load().append_column(str(index["name"]), column))
        done += piece.length
        yield piece


def _stored(path: AnyPath, origin: str) -> Iterator[Piece]:
    with path.open("rb") as handle:
        start = handle.read(6)
        handle.seek(0)
        if start[:3] == b"PAR":
            yield from _parquet(handle, path, origin)
        elif start[:4] == b"FEA1":
            yield from _feather(handle)
        else:
            yield from _ipc(handle, start == b"ARROW1", local_path(path))


def _pieces(batch: Any) -> Iterator[Piece]:
    if len(batch) <= CHUNK_ROWS:
        batch = without_views(batch)
    if len(batch) > 1 and (len(batch) > CHUNK_ROWS or _size(batch) > 2 * CHUNK_BYTES):
        yield from _pieces(batch.slice(0, len(batch) // 2))
        yield from _pieces(batch.slice(len(batch) // 2))
    else:
        yield Piece(batch)


def without_views(batch: Any) -> Any:
    """Return a batch with plain strings in place of views."""
    schema = pa.schema(map(_field_without_views, batch.schema), batch.schema.metadata)
    if schema == batch.schema:
        return batch
    batch.validate(full=True)
    return batch.cast(schema)


def _field_without_views(field: Any) -> Any:
    """Replace the strings that Polars writes, of which a slice keeps all and few kernels work."""
    kind = field.type
    children = [_field_without_views(kind.field(i)) for i in range(kind.num_fields)]
    if pa.types.is_string_view(kind):
        kind = pa.large_string()
    elif pa.types.is_binary_view(kind):
        kind = pa.large_binary()
    elif pa.types.is_dictionary(kind):
        values = _field_without_views(pa.field("", kind.value_type)).type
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


def _open_parquet(handle: Any, unit: str, metadata: Any = None) -> Any:
    # With a buffer, a row group is read page by page.
    return parquet.ParquetFile(
        handle,
        metadata=metadata,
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


def _is_flat(kind: Any) -> bool:
    """Tell whether a type has single values, or lists of numbers."""
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return is_number(kind.value_type)
    return not (kind.num_fields or isinstance(kind, pa.BaseExtensionType))


def _parquet(handle: Any, path: AnyPath, origin: str) -> Iterator[Piece]:
    file = _open_parquet(handle, "ns")
    unit, metadata = "ns" if _fits_nanoseconds(handle, file) else "us", file.metadata
    if not metadata.num_rows:
        yield from _pieces(_empty(_open_parquet(handle, unit).schema_arrow))
    is_flat = all(map(_is_flat, file.schema_arrow.types))
    # Repeated values take no room in the file, so only reading tells how large the rows are.
    rows, count = 16, 0
    for number in range(metadata.num_row_groups):
        stored, group = metadata.row_group(number), _RowGroup(path, origin, metadata, number, unit)
        left = stored.num_rows
        most = CHUNK_BYTES * left // max(stored.total_byte_size, 1)
        while left:
            piece = group.next_piece(min(rows, most, left, CHUNK_ROWS * (4 if is_flat else 1)) or 1)
            left, count = left - piece.length, count + 1
            if is_flat and count > _PROBES:
                yield piece
                continue
            fitting = CHUNK_BYTES * piece.length // max(_size(piece.load()), 1)
            rows = fitting if is_flat and count == _PROBES else min(16 * rows, fitting)
            yield from _pieces(piece.load())


def _feather(handle: Any) -> Iterator[Piece]:
    table = feather.read_table(handle)
    table.validate(full=True)
    for batch in table.to_batches() or [_empty(table.schema)]:
        yield from _pieces(batch)


def _ipc(handle: Any, indexed: bool, local: Path | None) -> Iterator[Piece]:
    # A file may be one batch. Mapped, only the part in use takes memory.
    mapped = mmap.mmap(handle.fileno(), 0, access=mmap.ACCESS_READ) if local else None
    source = handle if mapped is None else pa.BufferReader(pa.py_buffer(mapped))
    reader = pa.ipc.open_file(source) if indexed else pa.ipc.open_stream(source)
    batches = map(reader.get_batch, range(reader.num_record_batches)) if indexed else reader
    empty = True
    for batch in batches:
        batch.validate()
        for piece in _pieces(batch):
            piece.batch.validate(full=True)  # Damaged offsets would crash the process.
            yield piece
            empty = False
            with contextlib.suppress(AttributeError):  # Not mapped, or on Windows.
                mapped.madvise(mmap.MADV_DONTNEED)  # type: ignore[union-attr]
    if empty:
        yield from _pieces(_empty(reader.schema))
