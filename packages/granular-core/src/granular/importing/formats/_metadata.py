"""Hugging Face's metadata tables, whose rows name the files of a folder."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

from bagfile.storage import file_size
from granular.importing.formats import arrow, csv, jsonl
from granular.importing.formats._file_names import extension, normal_path
from granular.importing.formats._file_rows import files_of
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
        is_files: For each column such as `mask_file_name`, whether its first value names a file.
        named: The `id` of each file that a row has named.
    """

    def __init__(self, files: list[File]) -> None:
        self._files = {normal_path(file.path): file for file in files}
        self.is_files: dict[ColumnName, bool] = {}
        self.named: set[int] = set()

    def __call__(self, table: File, where: str, row: Values) -> tuple[File, Values] | Skipped:
        """Return the file that a row is about, and its values."""
        columns = _file_columns(row) or [FILE_NAME]
        if not row.get(main := columns[0]):
            return Skipped(where, f"it has no {main}")
        values = {name: value for name, value in row.items() if value or name not in columns}
        home, missing = normal_path(table.path, ".."), []
        for column in filter(values.__contains__, columns):
            names = _names(row[column])
            files = [self._files.get(normal_path(home, name)) for name in names]
            if self.is_files.setdefault(column, column == main or any(files)):
                self.named.update(map(id, filter(None, files)))
                values[column] = files if isinstance(row[column], list) else files[0]
                missing += [(column, n) for n, file in zip(names, files, strict=True) if not file]
        for column, name in missing:
            reason = f"it has the {column} {name!r}, which is not among the files to import"
            return Skipped(where, reason)
        return files_of(values[main])[0], values
