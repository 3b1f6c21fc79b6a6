"""Chunks of rows whose values may be files, which only the worker reads."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from bagfile import limits
from bagfile.storage import file_size
from granular.importing.formats._binary_files import in_chunks
from granular.importing.importer import Chunk, File, Skipped, Table

Row = Mapping[Any, Any] | Skipped
_CHUNK_FILES = 256


def read_bytes(file: File) -> bytes:
    """Return a file's content."""
    with file.path.open("rb") as handle:
        return bytes(handle.read())


def files_of(value: Any) -> list[File]:
    """Return the files of a value that is one, or a list of them."""
    files = value if type(value) is list else [value]
    return files if files and isinstance(files[0], File) else []


def checked_size(file: File) -> int:
    """Return the size of a file that is to be one record."""
    if re.search("[\ud800-\udfff]", file.name):
        raise ValueError(f"The name {file.name!a} is not UTF-8 text. Rename the file.")
    size = file_size(file.path)
    limits.check("record_bytes", size, f"The size of {file.name}")
    return size


def file_chunks(
    rows: Iterable[tuple[str, Row]],
    content: Callable[[File], Any] = read_bytes,
    notes: Mapping[str, str] | None = None,
    **fields: Any,
) -> Iterator[Chunk]:
    """Yield chunks with these fields, of rows that each come after their place in the source."""
    for run in in_chunks(rows, lambda pair: _size(pair[1]), _CHUNK_FILES):
        places = [place for place, _ in run]
        read = partial(_read, [row for _, row in run], content, dict(notes or {}))
        yield Chunk(read, places[0], locate=places.__getitem__, **fields)


def _size(row: Row) -> int:
    values = () if isinstance(row, Skipped) else row.values()
    return sum(checked_size(file) for value in values for file in files_of(value))


def _read(rows: list[Row], content: Callable[[File], Any], notes: dict[str, str]) -> Table:
    """Return the columns, with each file's content in its place."""
    table = Table(notes, {at: row for at, row in enumerate(rows) if isinstance(row, Skipped)})
    sound = [{} if isinstance(row, Skipped) else row for row in rows]

    def loaded(value: Any) -> Any:
        if isinstance(value, File):
            return content(value)
        return list(map(content, value)) if files_of(value) else value

    # If all rows are broken, one column must still tell their number.
    for name in dict.fromkeys(name for row in sound for name in row) or ["path"]:
        table[name] = [loaded(row.get(name)) for row in sound]
    return table
