"""Write datapoints as a Parquet file, a row group at a time.

A file has one schema, which some types leave to their values. The first batches choose it. Only
if a later one does not fit are the rest looked at, and the file begun again.
"""

import contextlib
import itertools
import json
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from granular.codecs import TypeName
from granular.importing.formats._exported import METADATA_KEY
from granular.interchange import batches
from granular.interchange.arrow_columns import ArrowColumn
from granular.interchange.arrow_values import build
from granular.interchange.batches import Batch, RecordColumn
from granular.interchange.layouts import Layout, json_places
from granular.tools.exporting.source import Source
from granular.tools.exporting.source_types import narrowed, source_type

# About how much memory the arrays of one row group take.
GROUP_BYTES = 32 << 20
_SAMPLE_ROWS = 8192
# How Hugging Face's `datasets` stores an image, a sound or a video.
_FILE = pa.struct({"bytes": pa.binary(), "path": pa.string()})
_UNSTEADY = (
    "The source had to be read twice, and the two reads differed in {}. Store it with tools.save, "
    "and export that dataset."
)


class _MisfitError(ValueError):
    """A batch does not fit the schema with which the file was begun."""


class _Column:
    """One key as Parquet has it: media are files, and an imported column has its old type."""

    def __init__(self, key: str, name: TypeName, source_name: Any) -> None:
        self._column, self._media = ArrowColumn(key, name), name.media
        self._narrow = source_type(source_name, name)
        self.is_known = self._column.is_known and self._narrow is None

    @property
    def layout(self) -> Layout:
        """The layout of all that has been read."""
        if self._narrow is not None:
            return ["source", str(self._narrow)]
        return self._column.nested(["file"] if self._media else self._column.layout)

    def feature(self) -> Any:
        """Return what tells Hugging Face's `datasets` that these are media, if they are."""
        feature: Any = self._media and {"_type": self._media.title()}
        layout = self.layout
        while feature and layout[0] == "list":
            feature, layout = [feature], layout[1]
        return feature

    def survey(self, records: RecordColumn) -> None:
        """Widen the layout to hold some records."""
        if self._narrow is not None:
            self.array(records)
        elif not self.is_known:
            self._column.read(records)

    def array(self, records: RecordColumn | None = None) -> Any:
        """Return some records, or none, as an array. The layout widens to hold them."""
        column = self._column
        if records is None:
            array = build(column.nested(column.layout), [])
        else:
            array = column.read(records).array(column.layout)
        if self._narrow is not None:
            if (narrow := narrowed(array, self._narrow)) is not None:
                return narrow
            self._narrow = None  # Other values were added after the import.
        return _as_files(array) if self._media else array


def _as_files(array: Any) -> Any:
    if pa.types.is_list(array.type):
        return pa.ListArray.from_arrays(
            array.offsets, _as_files(array.values), mask=array.is_null()
        )
    parts = [array, pa.nulls(len(array), pa.string())]
    return pa.StructArray.from_arrays(parts, fields=list(_FILE), mask=array.is_null())


def write_table(
    source: Source,
    new_file: Callable[[], contextlib.AbstractContextManager[IO[bytes]]],
    may_restart: bool,
) -> None:
    """Write all rows. Unless it `may_restart`, the schema is settled before a file is opened."""
    names = source.attrs.get("source_types")
    names = names if isinstance(names, dict) else {}
    columns = {key: _Column(key, name, names.get(key)) for key, name in source.table.types.items()}

    def survey(batch: Batch) -> Batch:
        for key, records in batch.items():
            columns[key].survey(records)
        return batch

    if may_restart:
        rest, first, size = source.batches(), [], 0
        while size < batches.BATCH_BYTES and (batch := next(rest, None)):
            first.append(survey(batch))
            size += sum(records.nbytes for records in batch.values())
        with contextlib.suppress(_MisfitError):
            with new_file() as file:
                _write(source, columns, itertools.chain(first, rest), file)
            return
    for batch in source.look_ahead([key for key in columns if not columns[key].is_known]):
        survey(batch)
    with new_file() as file:
        _write(source, columns, source.batches(), file)


def _write(
    source: Source, columns: dict[str, _Column], stream: Iterator[Batch], file: IO[bytes]
) -> None:
    types = {key: column.array().type for key, column in columns.items()}
    layouts = {key: column.layout for key, column in columns.items()}
    stored = {key: str(kind) for key, kind in types.items()}
    description = source.description() | {"layouts": layouts, "stored": stored}
    metadata = {METADATA_KEY: json.dumps(description)}
    if features := {key: found for key, column in columns.items() if (found := column.feature())}:
        metadata["huggingface"] = json.dumps({"info": {"features": features}})
    schema = pa.schema(types, metadata)

    def groups() -> Iterator[Any]:
        group, size = [], 0
        for batch in stream:
            arrays = [column.array(batch[key]) for key, column in columns.items()]
            if key := next((key for key in columns if columns[key].layout != layouts[key]), None):
                raise _MisfitError(_UNSTEADY.format(f"the values of the key {key!r}"))
            group.append(pa.record_batch(arrays, schema=schema))
            size += group[-1].nbytes
            if size >= GROUP_BYTES:
                yield pa.Table.from_batches(group)
                group, size = [], 0
        if json.dumps(source.attrs) != json.dumps(description["attrs"]):
            raise _MisfitError(_UNSTEADY.format("which keys it changes"))
        if group:
            yield pa.Table.from_batches(group)

    _write_groups(file, schema, groups())
    for key, layout in layouts.items():
        for place in json_places(layout):
            warnings.warn(
                f"No one Parquet type holds the values of {key + place!r}, so they are written "
                "as JSON text.",
                stacklevel=4,
            )


def _write_groups(file: IO[bytes], schema: Any, groups: Iterator[Any]) -> None:
    table = next(groups, None)
    repeating = table is not None and _repeating(table.slice(0, _SAMPLE_ROWS))
    # A thread compresses and writes one group, without the GIL, while the next is read.
    with (
        parquet.ParquetWriter(
            file, schema, use_dictionary=repeating, write_page_checksum=True
        ) as writer,
        ThreadPoolExecutor(1, "granular-export") as thread,
    ):
        while table is not None:
            writing = thread.submit(writer.write_table, table)
            table = next(groups, None)
            writing.result()


def _repeating(sample: Any) -> list[str]:
    """Return the Parquet columns that may gain from a dictionary. Ids and documents lose time."""
    flat = pa.string(), pa.binary(), pa.int64(), pa.float64()
    distinct = {
        name
        for name, column in zip(sample.schema.names, sample.columns, strict=True)
        if column.type in flat and len(column.unique()) > 0.99 * len(column)
    }
    sink = pa.BufferOutputStream()  # Only a file tells the names of nested columns.
    parquet.ParquetWriter(sink, sample.schema.remove_metadata()).close()
    leaves = parquet.read_metadata(pa.BufferReader(sink.getvalue())).schema
    return [leaf.path for leaf in leaves if leaf.path not in distinct]
