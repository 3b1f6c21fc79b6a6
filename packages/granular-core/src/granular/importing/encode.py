"""The second pass: turn a chunk's values into records, as the plan says."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from granular.codecs import encoders
from granular.datasets import EncodedColumn
from granular.importing import naming
from granular.importing.chunks import media_type, read_columns, short_repr, without_rows
from granular.importing.coercion import converter
from granular.importing.importer import Chunk
from granular.importing.plan import ColumnPlan, ImportOptions


def encode_chunk(
    chunk: Chunk,
    columns: Sequence[ColumnPlan],
    options: ImportOptions,
    length: int,
    broken: Sequence[int],
    written: int,
) -> dict[str, EncodedColumn]:
    """Return each key's records.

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
        values = table.pop(column.name, [None] * length)
        encoded[column.key] = encode_column(chunk, column, values[written:], options, written)
    return encoded


def encode_column(
    chunk: Chunk, column: ColumnPlan, values: Sequence[Any], options: ImportOptions, first: int = 0
) -> EncodedColumn:
    """Return the records for a column's values, which start at the chunk's row `first`."""
    convert = converter(column, chunk.text, options.decimal_comma)
    table: Mapping[str, Any] = encoders
    if media := media_type(column.type if column.forced else chunk.types.get(column.name, "")):
        # The first pass has checked these files, so they are not decoded again.
        table = {**table, media: lambda v: v if type(v) is bytes else encoders[media](v)}
    blank_is_missing = chunk.text and not column.holds_text

    def encode(values: Sequence[Any]) -> EncodedColumn:
        if blank_is_missing and "" in values:
            values = [value or None for value in values]
        if convert:
            values = [None if value is None else convert(value) for value in values]
        return EncodedColumn(column.type, values, table)

    def fault(values: Sequence[Any]) -> Exception | None:
        try:
            encode(values)
        except Exception as error:
            return error
        return None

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
