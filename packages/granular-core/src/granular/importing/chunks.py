"""Read an importer's chunk as columns, and check what it gave. Both passes start here."""

import copy
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from granular.importing.formats._columns import TEXT, Column, array_of
from granular.importing.formats.arrow.columns import from_arrow
from granular.importing.importer import Chunk, ColumnName, Skipped, Table

MAX_COLUMNS = 10_000

_repr = reprlib.Repr()
_repr.maxstring = _repr.maxother = 60
short_repr = _repr.repr


class Contents(NamedTuple):
    """A chunk's wanted columns, the names of some of the others, and the importer's notes."""

    length: int
    columns: dict[ColumnName, Sequence[Any]]
    ignored: Sequence[ColumnName]
    notes: Mapping[str, str]
    broken: Mapping[int, Skipped]

    @property
    def in_python(self) -> bool:
        """Whether Python objects have been made for the values of some column."""
        return not all(isinstance(each, Column) and not each.made for each in self.columns.values())


def read_rows(read: Callable[[], Any], origin: str) -> Any:
    """Call a chunk's `read`, and return rows or a dict of columns in place of an Arrow table."""
    rows = read()
    return from_arrow(origin, rows) if isinstance(rows, pa.Table | pa.RecordBatch) else rows


def read_columns(
    chunk: Chunk, wanted: Callable[[ColumnName], bool], missing: Sequence[str]
) -> Contents:
    """Read a chunk, whether it gives rows or columns. The texts in `missing` become None."""
    try:
        table = read_rows(chunk.read, chunk.origin)
        rows: list[Any] = [] if isinstance(table, Mapping) else list(table)
    except Exception as error:
        if chunk.origin not in str(error):  # A plugin's error may not say where it was.
            error.add_note(f"(while reading {chunk.origin})")
        raise
    broken = {at: row for at, row in enumerate(rows) if type(row) is Skipped}
    for at in broken:
        rows[at] = {}
    names = dict.fromkeys(table if isinstance(table, Mapping) else chain.from_iterable(rows))
    for name in names:
        if not isinstance(name[0] if isinstance(name, tuple) else name, str):
            raise TypeError(f"{chunk.origin}: a column's name must be text, not {name!r}.")
    kept = list(filter(wanted, names))
    require_few_columns(len(kept), chunk.origin)
    if isinstance(table, Mapping):
        lengths = set(map(len, table.values())) or {chunk.length or 0}
        columns = {name: table[name] for name in kept}
    else:
        lengths = {len(rows)}
        columns = {name: [row.get(name) for row in rows] for name in kept}
    if len(lengths) > 1:
        raise ValueError(f"{chunk.where(0)}: the importer gave columns of different lengths.")
    for name, values in columns.items() if missing else ():
        columns[name] = _without_texts(values, missing)
    ignored = [name for name in names if name not in columns][:50]
    notes, broken = (table.notes, table.broken) if isinstance(table, Table) else ({}, broken)
    return Contents(lengths.pop(), columns, ignored, notes, broken)


def _without_texts(values: Sequence[Any], texts: Sequence[str]) -> Sequence[Any]:
    if not isinstance(values, Column) or (array := values.array) is None:
        return [None if type(value) is str and value in texts else value for value in values]
    if array.type not in TEXT:
        return values
    found = pc.is_in(array, pa.array(texts, array.type))
    return Column.of(pc.if_else(found, pa.scalar(None, array.type), array), values.type)


def as_cells(values: Sequence[Any]) -> Any:
    """Return a column as an Arrow array of strings, or None if it has anything else."""
    if (array := array_of(values)) is not None:
        return array if array.type in TEXT else None
    if set(map(type, values)) <= {str, type(None)}:
        return pa.array(list(values), pa.large_string())
    return None


def read_table(chunk: Chunk) -> tuple[int, Table]:
    """Return the number of a chunk's rows, and all of its columns."""
    contents = read_columns(chunk, lambda name: True, ())
    table = Table(dict(contents.notes), dict(contents.broken))
    table.update(contents.columns)
    return contents.length, table


def chunk_of_rows(chunk: Chunk, table: Table, rows: Sequence[int]) -> Chunk:
    """Return a chunk that holds some rows of `table`, which was read from `chunk`."""
    broken = {at: table.broken[row] for at, row in enumerate(rows) if row in table.broken}
    part = Table(table.notes, broken)
    part.update({name: [values[row] for row in rows] for name, values in table.items()})
    places = [chunk.where(row) for row in rows] or [chunk.origin]
    return replace(chunk, read=partial(copy.copy, part), locate=places.__getitem__, length=None)


def without_rows(contents: Contents, rows: Collection[int]) -> tuple[Contents, Sequence[int]]:
    """Leave out some rows. Also return the place that each of the others had."""
    if not rows:
        return contents, range(contents.length)
    kept = sorted(set(range(contents.length)).difference(rows))
    columns: dict[ColumnName, Sequence[Any]] = {
        name: [values[row] for row in kept] for name, values in contents.columns.items()
    }
    return contents._replace(length=len(kept), columns=columns), kept


def require_few_columns(count: int, origin: str) -> None:
    """Refuse more columns than a dataset can sensibly have files for."""
    if count > MAX_COLUMNS:
        raise ValueError(
            f"{origin} brings the columns to more than {MAX_COLUMNS:,}, and each needs files of "
            "its own. Pick some with --keys."
        )


def media_type(type_name: str) -> str | None:
    """Return a type without its suffixes, if it holds media files to store as they are."""
    base = type_name.rstrip("?[]")
    return base if base in ("image", "mask", "audio", "video") else None
