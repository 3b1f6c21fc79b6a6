"""Hugging Face's metadata tables, whose rows name the files of a folder."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from bagfile.storage import file_size
from granular.importing.formats import arrow, csv, jsonl
from granular.importing.formats._file_names import extension, normal_path
from granular.importing.formats._text_files import ENCODING
from granular.importing.importer import Chunk, ColumnName, File, Skipped, Table

_TABLES = {
    "metadata.csv": csv.CSV,
    "metadata.jsonl": jsonl.JSONL,
    "metadata.parquet": arrow.PARQUET,
}
FILE_NAME = "file_name"

Values = dict[ColumnName, Any]


def is_table(file: File) -> bool:
    """Tell whether a file has the name of such a table."""
    return file.path.name.lower() in _TABLES


def mentions(table: File, word: str) -> bool:
    """Tell cheaply whether a table may have a word in a column's name."""
    with table.path.open("rb") as handle:
        start = handle.read(1 << 20)
        handle.seek(max(file_size(table.path) - (1 << 20), 0))  # Parquet has its names there.
        return word.encode() in (start + handle.read()).replace(b"\0", b"")  # Or UTF-16.


def file_key(column: ColumnName) -> str | None:
    """Return `mask` for `mask_file_name` or `mask_file_names`, and nothing for `file_name`."""
    name = column.removesuffix("s") if isinstance(column, str) else ""
    is_file = name == FILE_NAME or name.endswith(f"_{FILE_NAME}")
    return name.removesuffix(FILE_NAME)[:-1] if is_file else None


def parts(table: File, encoding: str) -> Iterator[Chunk | Skipped]:
    """Yield a table's chunks."""
    importer = _TABLES[table.path.name.lower()]
    options = {"encoding": encoding} if ENCODING in importer.options else {}
    yield from importer.split([table], **options)


def table_rows(part: Chunk) -> tuple[list[Values | Skipped], dict[str, str]]:
    """Return a chunk's rows, and its notes."""
    found: Any = part.read()
    if not isinstance(found, Mapping):
        return list(found), {}
    rows: list[Any] = [dict(zip(found, r, strict=True)) for r in zip(*found.values(), strict=True)]
    if not isinstance(found, Table):
        return rows, {}
    return [found.broken.get(at, row) for at, row in enumerate(rows)], found.notes


def _file_columns(row: Values) -> list[ColumnName]:
    """Return the columns that may name files. The row is about the first one's."""
    columns = [column for column in row if file_key(column) is not None]
    return sorted(columns, key=lambda column: bool(file_key(column)))


def _names(value: Any) -> list[str]:
    return list(map(str, value if isinstance(value, list) else [value])) if value else []


def named_extensions(table: File) -> list[str]:
    """Return the extensions of the files that the first rows name, each row's main file first."""
    found: dict[str, None] = {}
    with contextlib.suppress(ValueError, ImportError):  # The import will say what is wrong.
        part = next((part for part in parts(table, "utf-8") if isinstance(part, Chunk)), None)
        for row in table_rows(part)[0] if part else ():
            if not isinstance(row, Skipped):
                names = (name for column in _file_columns(row) for name in _names(row[column]))
                found |= dict.fromkeys(map(extension, names))
    return list(found)


class Join:
    """Puts files in the place of their names. Only a file that the source has can be named.

    Attributes:
        is_files: For each column such as `mask_file_name`, whether it names files or is mere text.
        named: The `id` of each file that a row has named.
    """

    def __init__(self, files: list[File]) -> None:
        self._files = {normal_path(file.path): file for file in files}
        self.is_files: dict[ColumnName, bool] = {}
        self.named: set[int] = set()

    def __call__(
        self, table: File, rows: list[Values | Skipped], part: Chunk
    ) -> list[tuple[File, Values] | Skipped]:
        """Return, for each row of a chunk, the file that it is about and its values."""
        home = normal_path(table.path, "..")
        found = [{} if isinstance(row, Skipped) else self._find(home, row) for row in rows]
        naming: dict[ColumnName, bool] = {}
        for columns in filter(None, found):
            main, own = next(iter(columns.items()))
            for column, files in columns.items():
                # A column of former names may well repeat the row's own.
                if files and not naming.get(column):
                    naming[column] = column == main or (any(files) and files != own)
        for column, is_files in naming.items():
            if is_files and not self.is_files.get(column, True):
                raise ValueError(
                    f"{part.where(0)}: from here on, the column {column!r} names files, but those "
                    "of the earlier rows are missing. Add them, or remove those rows."
                )
            self.is_files.setdefault(column, is_files)
        return [
            row if isinstance(row, Skipped) else self._joined(part.where(at), row, files)
            for at, (row, files) in enumerate(zip(rows, found, strict=True))
        ]

    def _find(self, home: str, row: Values) -> dict[ColumnName, list[Any]]:
        return {
            column: [self._files.get(normal_path(home, name)) for name in _names(row[column])]
            for column in _file_columns(row)
        }

    def _joined(
        self, where: str, row: Values, found: dict[ColumnName, list[Any]]
    ) -> tuple[File, Values] | Skipped:
        if not found.get(main := next(iter(found), FILE_NAME)):
            return Skipped(where, f"it has no {main}")
        values = {name: value for name, value in row.items() if found.get(name) != []}
        found = {name: files for name, files in found.items() if files and self.is_files[name]}
        self.named.update(id(file) for files in found.values() for file in files)
        for column, files in found.items():
            if None in files:
                name = _names(row[column])[files.index(None)]
                reason = f"it has the {column} {name!r}, which is not among the files to import"
                return Skipped(where, reason)
            values[column] = files if isinstance(row[column], list) else files[0]
        return found[main][0], values
