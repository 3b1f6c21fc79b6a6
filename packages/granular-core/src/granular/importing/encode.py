"""The second pass: turn a chunk's values into records, as the plan says."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from bagfile.columns import as_bytes, check_size
from granular.codecs import TypeName, encoders, find_encoder, sequence_items
from granular.importing import naming
from granular.importing.chunks import media_type, read_columns, short_repr
from granular.importing.coercion import converter
from granular.importing.importer import Chunk
from granular.importing.options import ImportOptions
from granular.importing.plan import ColumnPlan


def encode_chunk(
    chunk: Chunk,
    columns: Sequence[ColumnPlan],
    options: ImportOptions,
    length: int,
    broken: Sequence[int],
    written: int,
) -> tuple[list[list[Any]], list[int]]:
    """Return each key's records, and each row's size.

    The chunk has `length` rows besides the `broken` ones, and the first `written` are stored.
    """
    wanted = {column.name for column in columns}
    found, table, _, _ = read_columns(chunk, wanted.__contains__)
    if broken:
        kept, where = sorted(set(range(found)).difference(broken)), chunk.where
        table = {name: [values[row] for row in kept] for name, values in table.items()}
        chunk, found = replace(chunk, locate=lambda row: where(kept[row])), len(kept)
    if found != length:
        raise ValueError(
            f"{chunk.where(0)} starts {found:,} rows where {length:,} were counted. If the file "
            "changed, delete the dataset and import it again."
        )
    sizes = np.zeros(length - written, np.int64)
    result = []
    for column in columns:
        values = options.mark_missing(table.pop(column.name, [None] * length))
        records = encode_column(chunk, column, values[written:], options, written)
        if TypeName(column.type).is_sequence:
            sizes += np.array([sum(map(len, r)) + 8 * len(r) for r in records], np.int64)
        else:
            sizes += np.fromiter(map(len, records), np.int64, len(records)) + 8
        result.append(records)
    return result, sizes.tolist()


def encode_column(
    chunk: Chunk, column: ColumnPlan, values: Sequence[Any], options: ImportOptions, first: int = 0
) -> list[Any]:
    """Return the records for a column's values, which start at the chunk's row `first`."""
    convert = converter(column, chunk.text, options.decimal_comma)
    table: Mapping[str, Any] = encoders
    if not column.forced and (media := media_type(chunk, column.name)):
        # The first pass has checked these files, so they are not decoded again.
        table = {**table, media: lambda v: v if type(v) is bytes else encoders[media](v)}
    one = find_encoder(TypeName(column.type).item, table).encode
    blank_is_missing = chunk.text and not column.holds_text

    def encode(values: Sequence[Any]) -> list[Any]:
        if blank_is_missing and "" in values:
            values = [value or None for value in values]
        if convert:
            values = [None if value is None else convert(value) for value in values]
        if TypeName(column.type).is_sequence:
            return [_checked(list(map(one, sequence_items(value)))) for value in values]
        return _checked(list(map(one, values)))

    try:
        return encode(values)
    except (MemoryError, ImportError):
        raise
    except Exception:
        for row, value in enumerate(values, first):  # Find the value to blame.
            try:
                encode([value])
            except Exception as error:
                raise ValueError(
                    f"{chunk.where(row)}, column {naming.spelling(column.name)!r}: cannot store "
                    f"{short_repr(value)} as {column.type.removesuffix('?')!r}. "
                    f"{str(error).rstrip('.')}. Repair it, or see --type, --missing and --keys."
                ) from None
        raise


def _checked(records: list[Any]) -> list[bytes]:
    if set(map(type, records)) != {bytes}:
        records = list(map(as_bytes, records))
    if (size := max(map(len, records), default=0)) > 65536:
        check_size(size, "this value")
    return records
