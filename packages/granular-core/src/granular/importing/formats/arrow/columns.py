"""Make a chunk of each piece of a file, with the columns that it adds."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from granular.importing.formats._binary_files import reading
from granular.importing.formats._columns import Column, numbers, one_array
from granular.importing.formats.arrow import conversion
from granular.importing.formats.arrow.batches import FORMAT, Piece, read_pieces, without_views
from granular.importing.formats.arrow.conversion import Fetch, convert, decoded
from granular.importing.formats.arrow.exported import with_description
from granular.importing.importer import Chunk, ColumnName, File, Table, distinct

_MAX_EXACT = 2**53  # Up to here, a double holds every integer.


def read_chunks(file: File, constants: dict[str, Any], fetch: Fetch) -> Iterator[Chunk]:
    """Yield a file's chunks. `constants` are the columns that its path gives."""
    start = 1
    batch: Any = None
    with reading(file.name, FORMAT):
        for piece in read_pieces(file.path, file.name):
            gaps = _gaps(piece, batch)
            batch = piece.load() if gaps is None else batch.slice(0, 0)
            columns = _columns(file.name, batch, constants, fetch)
            types = {name: c.type + "?" * (name in (gaps or ())) for name, c in columns.items()}
            known = {name: kind for name, kind in types.items() if kind.removesuffix("?")}
            # Without a length, the survey reads it: for notes, bad paths and uneven values.
            typed = start > 1 and known == types
            nested = any(kind.startswith(("msgpack", "tree", "array[]")) for kind in known.values())
            sure = typed and not nested and not any(map(_needs_survey, batch.columns))
            chunk = Chunk(
                partial(_read, file.name, piece, constants, fetch),
                file.name,
                start=start,
                types=known,
                length=piece.length if sure else None,
                class_names=_class_names(batch),
                source_types=_source_types(batch),
                threads=True,
            )
            yield with_description(chunk, batch, piece.load)
            start += piece.length


def _gaps(piece: Piece, earlier: Any) -> set[ColumnName] | None:
    """Return the columns that lack values, if statistics tell all that the types depend on."""
    if piece.statistics is None:
        return None
    gaps, schema, classes = set(), earlier.schema, _class_names(earlier)
    for name, kind, known in zip(
        distinct(schema.names), schema.types, piece.statistics, strict=True
    ):
        if known is None or not known.has_null_count:
            return None
        if known.null_count:
            if kind.num_fields or name in classes:  # Lists count their empty ones too.
                return None
            gaps.add(name)
        if name in classes or (kind.num_fields and kind.value_type == pa.int64()):
            low, high = (
                (0, len(classes[name]) - 1) if name in classes else (-_MAX_EXACT, _MAX_EXACT)
            )
            if not (known.has_min_max and low <= known.min and known.max <= high):
                return None
    return gaps


def _needs_survey(array: Any) -> bool:
    """Tell whether media lack their bytes, or lists have integers that floats do not hold."""
    items = array
    while isinstance(items.type, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        items = items.flatten()
    if items is not array and items.type == pa.int64() and len(found := numbers(items)):
        return bool(found.min() < -_MAX_EXACT or found.max() > _MAX_EXACT)
    return conversion.has_paths(array)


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


def _columns(
    origin: str, batch: Any, constants: dict[str, Any], fetch: Fetch
) -> dict[ColumnName, Column]:
    """Return a batch's columns, and then those that its features and its path add."""
    features = _features(batch)
    columns, added = [], []
    for field, array in zip(batch.schema, map(decoded, batch.columns), strict=True):
        name = field.name
        feature: Any = features.get(name) or conversion.period_feature(field)
        columns.append((name, array, feature))
        if conversion.feature_class(feature) == "ClassLabel":
            labels = pa.array(range(len(feature["names"])), array.type)
            places = pc.index_in(array, labels)  # None for -1, which is no label.
            added.append((f"{name}_name", pa.array(feature["names"], pa.string()).take(places)))
        elif conversion.is_media(array, feature):
            paths = pc.struct_field(array, "path")
            if paths.null_count < len(paths):
                added.append((f"{name}_path", paths))
    for name, value in constants.items():
        if name == "split" or name not in batch.schema.names:  # Polars also stores partitions.
            added.append((name, pa.repeat(value, len(batch))))
    columns += [(name, array, None) for name, array in added]
    found = {}
    for name, (_, array, feature) in zip(distinct(c[0] for c in columns), columns, strict=True):
        type_name, values = convert(array, feature, fetch)
        plain = partial(conversion.plain_array, array, feature)
        found[name] = Column(len(batch), partial(_values, origin, values), plain, type_name)
    return found


def _values(origin: str, values: Callable[[], list[Any]]) -> list[Any]:
    with reading(origin, FORMAT):
        return values()


def _read(origin: str, piece: Piece, constants: dict[str, Any], fetch: Fetch) -> Table:
    return as_table(origin, piece.load(), constants, fetch)


def as_table(origin: str, batch: Any, constants: dict[str, Any], fetch: Fetch) -> Table:
    """Return a batch's columns, with a note on each whose values take another form."""
    table = Table()
    for field in batch.schema:
        name, kind = field.name, field.type
        is_time = pa.types.is_temporal(kind) and not pa.types.is_interval(kind)
        if is_time or pa.types.is_decimal(kind):
            table.notes[name] = f"{name!r} is {kind}. It is kept as exact text."
    table.update(_columns(origin, batch, constants, fetch))
    return table


def from_arrow(origin: str, data: Any) -> Table:
    """Return the columns of an Arrow table or batch that a plugin gave."""

    def refuse(path: str) -> bytes:
        raise ValueError(f"it has only the path {path!r} for a file")

    table = pa.table(data)
    batch = pa.record_batch(list(map(one_array, table.columns)), schema=table.schema)
    return as_table(origin, without_views(batch), {}, refuse)
