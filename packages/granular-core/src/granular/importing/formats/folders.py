"""Folders of images, audio, video or text: a datapoint for each file, labelled by its subfolder."""

import posixpath
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from bagfile import limits
from bagfile.storage import file_size
from granular.importing.formats import arrow, csv, jsonl
from granular.importing.formats._binary_files import in_chunks
from granular.importing.formats._classes import find_labels
from granular.importing.formats._file_names import MEDIA, extension, has_extension, is_about_data
from granular.importing.formats._splits import find_splits
from granular.importing.formats._text_files import ENCODING, decode_text
from granular.importing.importer import Chunk, ColumnName, File, Importer, Skipped, Table

_KINDS = MEDIA | {"txt": "text"}
_CHUNK_FILES = 256
# Hugging Face's metadata tables, and the column that names each row's file.
_TABLES = {
    "metadata.csv": csv.CSV,
    "metadata.jsonl": jsonl.JSONL,
    "metadata.parquet": arrow.PARQUET,
}
_FILE_NAME = "file_name"


class _Row(NamedTuple):
    """A datapoint before its files are read."""

    where: str
    file: File
    metadata: Mapping[ColumnName, Any]


def _normal_path(path: Any, *below: str) -> str:
    """Spell a path so that two spellings of one file are equal."""
    joined = posixpath.join(str(path), *below).replace("\\", "/")
    # macOS may spell an accent apart from its letter.
    return unicodedata.normalize("NFC", posixpath.normpath(joined))


def _stem(file: File) -> str:
    return posixpath.splitext(_normal_path(file.path))[0]


def _folder(file: File) -> str:
    return file.name.rpartition("/")[0]


def _is_table(file: File) -> bool:
    return file.path.name.lower() in _TABLES


def _is_caption(kind: str, file: File) -> bool:
    return kind != "text" and extension(file.name) == "txt"


def _companions(kind: str, files: list[File], others: list[File]) -> list[File]:
    texts = [file for file in others if _is_caption(kind, file)]
    stems = set(map(_stem, files)) if texts else ()
    tables = [file for file in others if _is_table(file) and _names_files(file)]
    return [*tables, *(file for file in texts if _stem(file) in stems)]


def _names_files(table: File) -> bool:
    """Tell whether a table has the column `file_name`. LJSpeech's `metadata.csv` does not."""
    with table.path.open("rb") as handle:
        start = handle.read(1 << 20)
        handle.seek(max(file_size(table.path) - (1 << 20), 0))  # Parquet has its names there.
        return _FILE_NAME.encode() in (start + handle.read()).replace(b"\0", b"")  # Or UTF-16.


def _rows_with_files(
    table: File, part: Chunk, files: Mapping[str, File], is_media: dict[str, bool]
) -> Iterator[_Row]:
    """Yield a table's rows with their files. Only a file that the source has can be named.

    A column such as `mask_file_name` holds more files if its first value names one.
    """
    rows: Any = part.read()
    broken = list(rows.broken.values()) if isinstance(rows, Table) else []
    if isinstance(rows, Mapping):
        rows = [dict(zip(rows, row, strict=True)) for row in zip(*rows.values(), strict=True)]
    for where, reason in broken + [row for row in rows if isinstance(row, Skipped)]:
        raise ValueError(f"{where}: {reason}.")

    def find(name: Any) -> File | None:
        return files.get(_normal_path(table.path.parent, name)) if isinstance(name, str) else None

    def require(where: str, column: str, name: Any) -> File:
        if (file := find(name)) is None:
            raise ValueError(
                f"{where} has the {column} {name!r}, which is not among the files to import. "
                "Add the file or remove the row, or import the table alone with --format."
            )
        return file

    for number, row in enumerate(rows):
        where = part.where(number)
        file = require(where, _FILE_NAME, row.pop(_FILE_NAME, None))
        for column in [c for c in row if isinstance(c, str) and c.endswith(f"_{_FILE_NAME}")]:
            if not (name := row[column]):
                del row[column]
            elif is_media.setdefault(column, find(name) is not None):
                del row[column]
                row[column.removesuffix(f"_{_FILE_NAME}"), 1] = require(where, column, name)
        yield _Row(f"{file.name} ({where})", file, row)


def _split(kind: str, files: Sequence[File], encoding: str = "utf-8") -> Iterator[Chunk | Skipped]:
    captions = {_stem(file): file for file in files if _is_caption(kind, file)}
    own = [file for file in files if not (_is_table(file) or _is_caption(kind, file))]
    if (
        kind == "text"
        and all(_folder(file) or is_about_data(file.name) for file in own)
        and any(map(_folder, own))
    ):
        yield from (Skipped(file.name, "not data") for file in own if not _folder(file))
        own = list(filter(_folder, own))
    tables = list(filter(_is_table, files))
    folders = {_folder(file): file for file in own}
    labels, classes = find_labels(folders, lambda name: _KINDS.get(extension(name)) == kind)
    splits = {}  # By the files' own names, as in `train_001.jpg`, if their folders give none.
    if not any("split" in columns for columns in labels.values()):
        found = find_splits([file.path.name for file in own])
        splits = (
            {id(f): {"split": s} for f, s in zip(own, found, strict=True)} if all(found) else {}
        )
    if tables:  # As in Hugging Face's datasets, they take the place of the folders' labels.
        labels = {f: {k: v for k, v in c.items() if k == "split"} for f, c in labels.items()}
    class_names = {"label": classes} if classes and not tables else {}
    # The survey sees which values are missing, as no chunk states its length.
    types: dict[ColumnName, str] = {kind: "utf8" if kind == "text" else kind, "path": "utf8"}
    types |= {"split": "utf8"} if splits else {}
    types |= {"text": "utf8"} if captions else {}
    types |= {key: "int" if key == "label" else "utf8" for c in labels.values() for key in c}

    is_media: dict[str, bool] = {}

    def chunks(rows: list[_Row], part: Chunk | None = None) -> Iterator[Chunk]:
        declared = part.types if part else {}
        known = types | {_table_column(name, types): declared[name] for name in declared}
        known = {n: t for n, t in known.items() if n != _FILE_NAME and not is_media.get(str(n))}
        known |= {
            n: types[kind] for r in rows for n, v in r.metadata.items() if isinstance(v, File)
        }
        for run in in_chunks(rows, _checked_size, _CHUNK_FILES):
            values = [
                {kind: row.file, "path": row.file.name}
                | ({"text": captions.get(_stem(row.file))} if captions else {})
                | labels[_folder(row.file)]
                | splits.get(id(row.file), {})
                | {_table_column(name, types): value for name, value in row.metadata.items()}
                for row in run
            ]
            read, locate = (
                partial(_read, values, encoding, kind),
                [row.where for row in run].__getitem__,
            )
            text = part is not None and part.text
            yield Chunk(
                read,
                run[0].where,
                locate=locate,
                types=known,
                text=text,
                point_may_group=part is not None and part.point_may_group,
                class_names=class_names,
            )

    places = {_normal_path(file.path): file for file in own} if tables else {}
    named = set()
    for table in tables:
        importer = _TABLES[table.path.name.lower()]
        options = {"encoding": encoding} if ENCODING in importer.options else {}
        for part in importer.split([table], **options):
            if isinstance(part, Skipped):
                yield part
                continue
            rows = list(_rows_with_files(table, part, places, is_media))
            for row in rows:
                named |= {id(v) for v in (row.file, *row.metadata.values()) if isinstance(v, File)}
            yield from chunks(rows, part)
    yield from chunks([_Row(file.name, file, {}) for file in own if id(file) not in named])


def _table_column(name: ColumnName, taken: Mapping[ColumnName, str]) -> ColumnName:
    """Rename a table's column that clashes with one of ours. `distinct` never gives number 1."""
    return (name, 1) if isinstance(name, str) and name in taken else name


def _checked_size(row: _Row) -> int:
    if re.search("[\ud800-\udfff]", row.file.name):
        raise ValueError(f"The name {row.file.name!a} is not UTF-8 text. Rename the file.")
    size = file_size(row.file.path)
    limits.check("record_bytes", size, f"The size of {row.file.name}")
    return size


def _read(
    rows: list[dict[ColumnName, Any]], encoding: str, kind: str
) -> Iterator[dict[ColumnName, Any]]:
    """Yield the rows, with each file's content in its place."""

    def content(name: ColumnName, file: File) -> bytes | str:
        with file.path.open("rb") as handle:
            data: bytes = handle.read()
        if "text" in (name, kind):
            return decode_text(data, encoding, file.name).replace("\r\n", "\n")
        return data

    for row in rows:
        yield {name: content(name, v) if isinstance(v, File) else v for name, v in row.items()}


def _importer(name: str, kind: str) -> Importer:
    return Importer(
        name,
        claims=partial(has_extension, extensions={e for e in _KINDS if _KINDS[e] == kind}),
        split=partial(_split, kind),
        options=[ENCODING],
        loose=True,
        companions=partial(_companions, kind),
    )


IMAGES = _importer("images", "image")
AUDIO = _importer("audio", "audio")
VIDEO = _importer("video", "video")
TEXT = _importer("text", "text")
