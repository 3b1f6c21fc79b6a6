"""Write datapoints as a Parquet file, a row group at a time. This module needs pyarrow."""

import json
import warnings
from collections.abc import Iterator
from typing import IO, Any

import pyarrow as pa
from pyarrow import parquet

from granular.datasets.format.spec import base_type, is_sequence
from granular.tools.exporting import Source, not_plain
from granular.tools.shapes import Shape
from granular.tools.values import MEDIA, Media, is_undecodable

# About how much memory the values of one row group take.
GROUP_BYTES = 32 << 20
# A value that stands for all those of its type. Other types need a look at every value.
_TYPICAL: dict[str, Any] = {"i64": 0, "u64": 2**63, "float": 0.0, "bool": True, "utf8": ""}
_TYPICAL |= {"bytes": b"", **{name: Media(b"", name) for name in MEDIA}}


def write_table(source: Source, file: IO[bytes]) -> None:
    """Write all rows. A Parquet file has one schema, so some keys are first read to find it."""
    shapes = {key: Shape() for key in source.spec}
    unknown = []
    for key, type_name in source.spec.items():
        base = base_type(type_name)
        if key in source.raw:
            shapes[key].add([b""] if is_sequence(type_name) else b"")
        elif base in _TYPICAL and not is_undecodable(key, type_name):
            value = _TYPICAL[base]
            for _ in range(type_name.count("[]?") + is_sequence(type_name)):
                value = [value]
            shapes[key].add(value)
        else:
            unknown.append(key)
    turns = 1 + bool(unknown)
    for index, row in enumerate(source.read(unknown, 0, turns) if unknown else ()):
        for key, value in zip(unknown, row, strict=True):
            try:
                shapes[key].add(value)
            except TypeError as error:
                raise not_plain(index, key, error) from None
    for key, shape in shapes.items():
        for place in shape.settle():
            warnings.warn(
                f"No one Parquet type holds the values of {key + place!r}, so they are written "
                "as JSON text.",
                stacklevel=3,
            )
    features = {key: feature for key, shape in shapes.items() if (feature := shape.feature())}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if features else None
    schema = pa.schema({key: shape.build([]).type for key, shape in shapes.items()}, metadata)
    with parquet.ParquetWriter(file, schema) as writer:
        for group in _groups(source.read(list(shapes), turns - 1, turns)):
            columns = zip(shapes.values(), zip(*group, strict=True), strict=True)
            writer.write_table(
                pa.table([shape.build(part) for shape, part in columns], schema=schema)
            )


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
