"""Read the media files that a table's rows only name."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from bagfile.storage import AnyPath, file_size
from granular.codecs import TypeName
from granular.importing import naming
from granular.importing.chunks import chunk_of_rows, read_table
from granular.importing.formats._binary_files import in_chunks
from granular.importing.formats._file_rows import read_bytes
from granular.importing.formats._row_paths import Folders, source_folder
from granular.importing.importer import Chunk, ColumnName, File, Importer, Skipped, Table
from granular.importing.lossless import parse_json
from granular.importing.plan import ImportOptions

_CHUNK_FILES = 256


def media_types(types: Mapping[str, str]) -> dict[str, str]:
    """Return those of the user's types under which a text stands for the file that it names."""
    return {word: name for word, name in types.items() if TypeName(name).media}


def reading_named_files(
    importer: Importer, given: ImportOptions, media_root: AnyPath | None
) -> Importer:
    """Return an importer that gives files in place of their names in the columns typed as media."""
    types, asked = media_types(given.types), [] if media_root is None else [media_root]

    def split(files: Sequence[File], **options: Any) -> Iterator[Chunk | Skipped]:
        roots = [*asked, *{str(root): root for root in map(source_folder, files)}.values()]
        # A chunk's origin must tell its file, since names are relative to that.
        distinct = importer.companions or len({file.name for file in files}) == len(files)
        for run in [files] if distinct else [[file] for file in files]:
            by_name = {file.name: file for file in run}
            for item in importer.split(run, **options):
                if isinstance(item, Skipped) or not any(
                    item.types.get(word, "utf8").startswith("utf8") for word in types
                ):
                    yield item
                    continue
                file = by_name.get(item.origin)
                bases = [file.path.parent, source_folder(file)] if file else roots
                folders = Folders([*asked, *bases], roots)
                yield from _chunks_with_files(item, types, folders, given.missing)

    return replace(importer, split=split) if types else importer


def _chunks_with_files(
    chunk: Chunk, types: Mapping[str, str], folders: Folders, missing: Sequence[str]
) -> Iterator[Chunk]:
    """Cut a chunk anew, since its files are far larger than their names."""
    length, table = read_table(chunk)
    sizes = [0] * length

    def find(row: int, value: Any) -> Any:
        if isinstance(value, list):
            return [find(row, item) for item in value]
        if not isinstance(value, str):
            return value
        if file := folders.find(value) if value and value not in missing else None:
            sizes[row] += file_size(file.path)
        return file

    keys = naming.to_keys(table)
    wanted = {n: t for n in table if (t := types.get(naming.spelling(n)) or types.get(keys[n]))}
    for name, type_name in wanted.items():
        table[name] = values = list(table[name])
        for row, value in enumerate(values):
            try:
                is_json = chunk.text and value not in (None, "", *missing) and "[]" in type_name
                values[row] = find(row, parse_json(value) if is_json else value)
            except ValueError as error:
                values[row] = None
                reason = f"column {naming.spelling(name)!r}: {str(error).rstrip('.')}"
                table.broken.setdefault(row, Skipped(chunk.where(row), reason))
    for rows in list(in_chunks(range(length), sizes.__getitem__, _CHUNK_FILES)) or [[]]:
        part = chunk_of_rows(chunk, table, rows)
        yield replace(part, read=partial(_read, part, list(wanted)))


def _read(chunk: Chunk, names: Sequence[ColumnName]) -> Table:
    _, table = read_table(chunk)
    table.update({name: _with_contents(table[name]) for name in names})
    return table


def _with_contents(value: Any) -> Any:
    if isinstance(value, File):
        return read_bytes(value)
    return list(map(_with_contents, value)) if isinstance(value, list) else value
