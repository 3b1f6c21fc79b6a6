"""Write datapoints as a Parquet file, a row group at a time. This module needs pyarrow."""

import contextlib
import functools
import json
import re
import warnings
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet

from granular.codecs import TypeName
from granular.datasets import missing_codec
from granular.importing.formats._exported import METADATA_KEY
from granular.tools.exporting.arrow_types import ArrowType
from granular.tools.exporting.description import Description
from granular.tools.exporting.source import Source
from granular.tools.plain_values import Media

# About how much memory the values of one row group take.
GROUP_BYTES = 32 << 20
# A value that stands for all those of its type. Other types need a look at every value.
_TYPICAL: dict[str, Any] = {"i64": 0, "u64": 2**63, "float": 0.0, "bool": True, "utf8": ""}
_TYPICAL["bytes"] = b""


def write_table(source: Source, description: Description, file: IO[bytes]) -> None:
    """Write all rows. A Parquet file has one schema, so some keys are first read to find it."""
    columns = {key: ArrowType() for key in source.spec}
    unknown = []
    for key, text in source.spec.items():
        name = TypeName(text)
        value = Media(b"", name.base) if name.media else _TYPICAL.get(name.base)
        if key in source.raw:
            columns[key].add([b""] if name.is_sequence else b"")
        elif value is not None and not missing_codec(key, name):
            for _ in range(name.count("[]?") + name.is_sequence):
                value = [value]
            columns[key].add(value)
        else:
            unknown.append(key)
    narrow = _source_types(source)
    turns = 1 + bool(unknown or narrow)

    def look(key: str, value: Any) -> None:
        columns[key].add(value)
        description.add(key, value)

    for _ in source.apply({key: functools.partial(look, key) for key in unknown}, turns):
        pass
    for key, column in columns.items():
        for place in column.settle():
            description.mark(key, place, "json")
            warnings.warn(
                f"No one Parquet type holds the values of {key + place!r}, so they are written "
                "as JSON text.",
                stacklevel=3,
            )
    features = {key: feature for key, column in columns.items() if (feature := column.feature())}
    keys = list(narrow)
    for group in _groups(source.read(keys, 0, turns)) if narrow else ():
        for key, part in zip(keys, zip(*group, strict=True), strict=True):
            if key in narrow and not _fits(columns[key].build(part), narrow[key]):
                del narrow[key]  # Other values were added after the import.
    types = {key: column.build([]).type for key, column in columns.items()} | narrow
    described = description.as_json() | {"stored": {key: str(kind) for key, kind in types.items()}}
    metadata = {METADATA_KEY: json.dumps(described)}
    if features:
        metadata["huggingface"] = json.dumps({"info": {"features": features}})
    schema = pa.schema(types, metadata)
    with parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(source.read(list(columns), turns - 1, turns)):
            parts = dict(zip(columns, zip(*group, strict=True), strict=True))
            arrays = {key: column.build(parts[key]) for key, column in columns.items()}
            arrays |= {key: arrays[key].cast(kind) for key, kind in narrow.items()}
            writer.write_table(pa.table(arrays, schema=schema))


def _source_types(source: Source) -> dict[str, Any]:
    """Return the Arrow types that keys had before an import widened them, or made them text."""
    names, types = source.attrs.get("source_types"), {}
    for key, name in names.items() if isinstance(names, dict) else ():
        if key not in source.spec or key in source.raw:
            continue
        if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.+)\]", str(name)):
            types[key] = pa.timestamp(*zoned.groups())
        elif decimal := re.fullmatch(r"(decimal\d+)\((\d+), (-?\d+)\)", str(name)):
            types[key] = getattr(pa, decimal[1])(int(decimal[2]), int(decimal[3]))
        else:
            with contextlib.suppress(ValueError):
                types[key] = pa.type_for_alias(str(name))

    def imported_as(kind: Any) -> str:
        return (
            "int"
            if pa.types.is_integer(kind)
            else "float"
            if pa.types.is_floating(kind)
            else "utf8"
        )

    # A key may have been replaced since.
    return {k: kind for k, kind in types.items() if source.spec[k].rstrip("?") == imported_as(kind)}


def _fits(array: Any, kind: Any) -> bool:
    """Tell whether a type holds these values. Arrow checks all casts but those between floats."""
    try:
        cast = array.cast(kind)
    except pa.ArrowException:
        return False
    if not pa.types.is_floating(kind):
        return True
    before, after = (each.to_numpy(zero_copy_only=False) for each in (array, cast))
    return bool(np.array_equal(before, after, equal_nan=True))


def _groups(rows: Iterator[tuple[Any, ...]]) -> Iterator[list[tuple[Any, ...]]]:
    group, weight = [], 0
    for row in rows:
        group.append(row)
        weight += _weight(row)
        if weight >= GROUP_BYTES:
            yield group
            group.clear()
            weight = 0
    if group:
        yield group


def _weight(values: Any) -> int:
    """Estimate the memory of some values."""
    total = 48 * len(values) + 56
    for value in values:
        if type(value) in (int, float):
            continue
        if isinstance(value, str | bytes):
            total += len(value)
        elif isinstance(value, list | tuple | dict):
            total += _weight(value.values() if isinstance(value, dict) else value)
        else:
            total += getattr(value, "nbytes", 0)
    return total
