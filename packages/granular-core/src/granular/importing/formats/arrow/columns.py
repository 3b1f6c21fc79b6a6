"""Make a chunk of each record batch, with the columns it adds. This module needs pyarrow."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from granular.importing.formats._binary_files import reading
from granular.importing.formats.arrow import conversion
from granular.importing.formats.arrow.batches import read_batches
from granular.importing.formats.arrow.conversion import Fetch, LazyColumn, convert, decoded
from granular.importing.formats.arrow.exported import with_description
from granular.importing.importer import Chunk, ColumnName, File, Table, distinct

_FORMAT = "Parquet or Arrow"


def read_chunks(file: File, constants: dict[str, Any], fetch: Fetch) -> Iterator[Chunk]:
    """Yield a file's chunks. `constants` are the columns that its path gives."""
    start = 1
    with reading(file.name, _FORMAT):
        for batch in read_batches(file.path):
            types = {name: c.type for name, c in _columns(batch, constants, fetch).items()}
            known = {name: kind for name, kind in types.items() if kind.removesuffix("?")}
            packed = _pack(batch)
            read = partial(_read, file.name, packed, constants, fetch)
            # Without a length, the survey reads it: for notes, bad paths and uneven values.
            typed = start > 1 and known == types
            nested = any(kind.startswith(("msgpack", "tree", "array[]")) for kind in known.values())
            sure = typed and not nested and not any(map(conversion.has_paths, batch.columns))
            length = len(batch) if sure else None
            chunk = Chunk(
                read,
                file.name,
                start=start,
                types=known,
                length=length,
                class_names=_class_names(batch),
                source_types=_source_types(batch),
            )
            yield with_description(chunk, batch, partial(_unpack, packed))
            start += len(batch)


def _features(batch: Any) -> dict[str, Any]:
    described = json.loads((batch.schema.metadata or {}).get(b"huggingface", "{}"))
    return described.get("info", {}).get("features") or {}


def _class_names(batch: Any) -> dict[str, list[str]]:
    """Return the names of each column of Hugging Face's labels, or of lists of them."""
    found = {}
    for name, described in _features(batch).items():
        feature = described
        while isinstance(feature, list) or (
            conversion.feature_class(feature) and "feature" in feature
        ):
            feature = feature[0] if isinstance(feature, list) else feature["feature"]
        if conversion.feature_class(feature) == "ClassLabel":
            found[name] = feature["names"]
    return found


def _source_types(batch: Any) -> dict[str, str]:
    """Return the types of the columns that are stored as wider numbers, or as text."""
    tests = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_date
    return {
        field.name: str(field.type)
        for field in batch.schema
        if any(
            test(field.type)
            for test in (*tests, pa.types.is_timestamp, pa.types.is_time, pa.types.is_duration)
        )
        and field.type not in (pa.int64(), pa.uint64(), pa.float64())
    }


def _columns(batch: Any, constants: dict[str, Any], fetch: Fetch) -> dict[ColumnName, LazyColumn]:
    """Return a batch's columns, and then those that its features and its path add."""
    features = _features(batch)
    columns, added = [], []
    for name, array in zip(batch.schema.names, map(decoded, batch.columns), strict=True):
        feature: Any = features.get(name)
        columns.append((name, convert(array, feature, fetch)))
        if conversion.feature_class(feature) == "ClassLabel":
            numbers = pa.array(range(len(feature["names"])), array.type)
            places = pc.index_in(array, numbers)  # None for -1, which is no label.
            added.append((f"{name}_name", pa.array(feature["names"], pa.string()).take(places)))
        elif conversion.is_media(array, feature):
            paths = pc.struct_field(array, "path")
            if paths.null_count < len(paths):
                added.append((f"{name}_path", paths))
    for name, value in constants.items():
        if name == "split" or name not in batch.schema.names:  # Polars also stores partitions.
            added.append((name, pa.repeat(value, len(batch))))
    columns += [(name, convert(array, None, fetch)) for name, array in added]
    names = distinct(name for name, _ in columns)
    return dict(zip(names, (column for _, column in columns), strict=True))


def _pack(batch: Any) -> Any:
    """Copy a batch for another process. Pickling a slice would take all of its parent along."""
    arrays = list(map(decoded, batch.columns))
    batch = pa.record_batch(arrays, batch.schema.names, metadata=batch.schema.metadata)
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def _unpack(packed: Any) -> Any:
    return pa.ipc.open_stream(packed).read_next_batch()


def _read(origin: str, packed: Any, constants: dict[str, Any], fetch: Fetch) -> Table:
    """Return a packed batch's columns, with a note on each whose values take another form."""
    batch, table = _unpack(packed), Table()
    for field in batch.schema:
        name, kind = field.name, field.type
        is_time = pa.types.is_temporal(kind) and not pa.types.is_interval(kind)
        if is_time or pa.types.is_decimal(kind):
            table.notes[name] = f"{name!r} is {kind}. It is kept as exact text."
        elif "pandas.period" in f"{kind} {field.metadata}":  # pandas may not be imported.
            table.notes[name] = (
                f"{name!r} has pandas periods. Each is kept as its number since 1970."
            )
    for name, column in _columns(batch, constants, fetch).items():
        table[name] = _Values(origin, len(batch), column)
    return table


@dataclass
class _Values(Sequence[Any]):
    """A column that is converted on first use, so that one left out by `--keys` never is."""

    origin: str
    length: int
    column: LazyColumn

    @cached_property
    def _values(self) -> list[Any]:
        with reading(self.origin, _FORMAT):
            return self.column.values()

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: Any) -> Any:
        return self._values[index]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)
