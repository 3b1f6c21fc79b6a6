"""The second pass: turn a chunk's values into records, as the plan says."""

import contextlib
import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa

from bagfile import LimitError
from granular.codecs import encoders
from granular.datasets import EncodedColumn
from granular.importing import naming
from granular.importing.chunks import as_cells, media_type, read_columns, short_repr, without_rows
from granular.importing.coercion import converter
from granular.importing.formats._columns import Column, array_of
from granular.importing.importer import Chunk
from granular.importing.plan import ColumnPlan, ImportOptions
from granular.importing.records import array_records
from granular.importing.workers import Outcome

_ONE_THREAD = threading.Lock()  # A plugin's codec may not be safe on several.


def encode_chunk(
    chunk: Chunk,
    columns: Sequence[ColumnPlan],
    options: ImportOptions,
    length: int,
    broken: Sequence[int],
    written: int,
) -> Outcome:
    """Return an `EncodedColumn` for each key.

    The chunk has `length` rows besides the `broken` ones, and the first `written` are stored.
    """
    wanted = {column.name for column in columns}
    contents = read_columns(chunk, wanted.__contains__, options.missing)
    if not contents.broken.keys() <= set(broken):
        raise ValueError(f"{chunk.origin} has changed. Delete the dataset, and import it again.")
    if broken:
        (contents, kept), where = without_rows(contents, broken), chunk.where
        chunk = replace(chunk, locate=lambda row: where(kept[row]))
    found, table = contents.length, contents.columns
    if found != length:
        raise ValueError(
            f"{chunk.where(0)} starts {found:,} rows where {length:,} were counted. If the file "
            "changed, delete the dataset and import it again."
        )
    encoded = {}
    for column in columns:
        values = table[column.name] if column.name in table else Column.of(pa.nulls(length))
        values = values[written:] if written else values
        encoded[column.key] = encode_column(chunk, column, values, options, written)
    return Outcome(encoded, contents.in_python)


def encode_column(
    chunk: Chunk, column: ColumnPlan, values: Sequence[Any], options: ImportOptions, first: int = 0
) -> EncodedColumn:
    """Return the records for a column's values, which start at the chunk's row `first`."""
    is_text = chunk.text and column.name not in chunk.types
    if (array := as_cells(values) if is_text else array_of(values)) is not None:
        records = array_records(array, column, is_text, options.decimal_comma)
        with contextlib.suppress(LimitError):  # The value to blame is found below.
            if records is not None:
                return EncodedColumn(column.type, records)
    convert = converter(column, chunk.text, options.decimal_comma)
    table: Mapping[str, Any] = encoders
    checked = column.forced or media_type(chunk.types.get(column.name, ""))
    if checked and (media := media_type(column.type)):
        # The first pass has checked these files, so they are not decoded again.
        table = {**table, media: lambda v: v if type(v) is bytes else encoders[media](v)}
    blank_is_missing = chunk.text and not column.holds_text

    def encode(values: Sequence[Any]) -> EncodedColumn:
        if blank_is_missing and "" in values:
            values = [value or None for value in values]
        if convert:
            values = [None if value is None else convert(value) for value in values]
        with _ONE_THREAD:
            return EncodedColumn(column.type, values, table)

    def fault(values: Sequence[Any]) -> Exception | None:
        try:
            encode(values)
        except Exception as error:
            return error
        return None

    values = list(values)
    try:
        return encode(values)
    except (MemoryError, ImportError):
        raise
    except Exception:
        # Find the first value to blame, by blocks, since each try looks up the codec again.
        blocks = (at for at in range(0, len(values), 256) if fault(values[at : at + 256]))
        for row in range(next(blocks, 0), len(values)):
            if error := fault([values[row]]):
                raise ValueError(
                    f"{chunk.where(first + row)}, column {naming.spelling(column.name)!r}: cannot "
                    f"store {short_repr(values[row])} as {column.type.removesuffix('?')!r}. "
                    f"{str(error).rstrip('.')}. Repair it, or see --type, --missing and --keys."
                ) from None
        raise
