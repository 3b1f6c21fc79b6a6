"""Add the column `split` to the chunks of any importer whose files are of several splits."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import pyarrow as pa

from bagfile.storage import local_path
from granular.importing.chunks import read_rows
from granular.importing.formats._columns import Column
from granular.importing.formats._row_paths import source_folder
from granular.importing.formats._splits import find_splits, split_words
from granular.importing.importer import Chunk, File, Importer, Skipped, Table

_COLUMN = ("split", 0)  # No source has this name, so its own `split` stays, and keeps that key.


def chunks_with_splits(
    importer: Importer,
    files: Sequence[File],
    options: Mapping[str, Any],
    earlier: Sequence[str] = (),
) -> Iterator[Chunk | Skipped]:
    """Yield the importer's chunks. One that relates files to each other finds splits itself.

    `earlier` has the `split_name` of each file that the dataset holds already.
    """
    names = [*earlier, *map(split_name, files)] if earlier else _paths(files)
    splits = [] if importer.loose or importer.companions else find_splits(names)[len(earlier) :]
    if not any(splits):
        yield from importer.split(list(files), **options)
        return
    for split, run in itertools.groupby(zip(files, splits, strict=True), lambda pair: pair[1]):
        for item in importer.split([file for file, _ in run], **options):
            if isinstance(item, Chunk) and split:
                read = partial(_read, item.read, item.origin, split)
                yield replace(item, read=read, types={**item.types, _COLUMN: "utf8"})
            else:
                yield item


def split_name(file: File) -> str:
    """Return as much of a file's path as can tell its split from those of files given later."""
    return file.name if split_words(file.name) else f"{source_folder(file).name}/{file.name}"


def _paths(files: Sequence[File]) -> list[str]:
    """Return each path below the folder that holds them all."""
    paths = [
        local.absolute().as_posix() if (local := local_path(file.path)) else str(file.path)
        for file in files
    ]
    parts = [path.split("/") for path in paths]
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, zip(*parts, strict=False))
    start = len(list(shared))
    return ["/".join(each[start:]) for each in parts]


def _read(read: Callable[[], Any], origin: str, split: str) -> Any:
    rows = read_rows(read, origin)
    if not isinstance(rows, Mapping):
        return [row if isinstance(row, Skipped) else {**row, _COLUMN: split} for row in rows]
    table = replace(rows) if isinstance(rows, Table) else Table()
    table.update(rows)
    table[_COLUMN] = Column.of(pa.repeat(split, max(map(len, rows.values()), default=0)))
    return table
