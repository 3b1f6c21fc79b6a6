"""Read an importer's chunk as columns, and check what it gave. Both passes start here."""

import copy
import reprlib
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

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


def read_columns(
    chunk: Chunk, wanted: Callable[[ColumnName], bool], missing: Sequence[str]
) -> Contents:
    """Read a chunk, whether it gives rows or columns. The texts in `missing` become None."""
    try:
        table = chunk.read()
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
        columns[name] = [None if type(v) is str and v in missing else v for v in values]
    ignored = [name for name in names if name not in columns][:50]
    notes, broken = (table.notes, table.broken) if isinstance(table, Table) else ({}, broken)
    return Contents(lengths.pop(), columns, ignored, notes, broken)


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


def without_rows(contents: Contents, rows: Collection[int]) -> tuple[Contents, list[int]]:
    """Leave out some rows. Also return the place that each of the others had."""
    kept = sorted(set(range(contents.length)).difference(rows))
    if rows:
        columns: dict[ColumnName, Sequence[Any]] = {
            name: [values[row] for row in kept] for name, values in contents.columns.items()
        }
        contents = contents._replace(length=len(kept), columns=columns)
    return contents, kept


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
    return base if base in ("image", "audio", "video") else None
