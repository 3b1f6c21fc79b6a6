"""Folders of images, audio, video or text: a datapoint for each file, labelled by its subfolder."""

import posixpath
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from granular.importing.formats import _metadata
from granular.importing.formats._classes import find_labels
from granular.importing.formats._file_names import (
    MEDIA,
    extension,
    has_extension,
    is_about_data,
    normal_path,
)
from granular.importing.formats._file_rows import Row, file_chunks, files_of, read_bytes
from granular.importing.formats._masks import find_masks, pair_masks
from granular.importing.formats._metadata import FILE_NAME, Values, file_key, is_table
from granular.importing.formats._splits import find_splits
from granular.importing.formats._text_files import ENCODING, decode_text
from granular.importing.importer import Chunk, ColumnName, File, Importer, Skipped, Unused

_KINDS = MEDIA | {"txt": "text"}


def _kind(file: File) -> str | None:
    return _KINDS.get(extension(file.name))


def _type(kind: str | None) -> str:
    return "utf8" if kind == "text" else kind or "bytes"


def _stem(file: File) -> str:
    return posixpath.splitext(normal_path(file.path))[0]


def _folder(file: File) -> str:
    return file.name.rpartition("/")[0]


def _companions(kind: str, files: list[File], others: list[File]) -> list[File]:
    tables, extensions = [], set[str]()
    for table in filter(is_table, others):
        # LJSpeech's `metadata.csv` names no files. Another may be about files of another kind.
        if _metadata.mentions(table, FILE_NAME):
            named = _metadata.named_extensions(table)
            if not named or _KINDS.get(named[0], kind) == kind:
                tables.append(table)
                if _metadata.mentions(table, f"_{FILE_NAME}"):
                    extensions |= {*named, *MEDIA}
    more = [f for f in others if extension(f.name) in extensions and not is_about_data(f.name)]
    return [*tables, *more, *_captions(kind, files, others).values()]


def _captions(kind: str, files: Sequence[File], others: Sequence[File]) -> dict[str, File]:
    """Return the texts that are named like one of the files, by that name."""
    texts = {_stem(file): file for file in others if _kind(file) == "text" != kind}
    stems = set(map(_stem, files)) if texts else ()
    return {stem: file for stem, file in texts.items() if stem in stems}


class _Folder:
    """What the names of a source's files say of each: its split, class and caption."""

    def __init__(
        self, kind: str, own: list[File], captions: dict[str, File], has_tables: bool
    ) -> None:
        folders = {_folder(file): file for file in own}
        labels, classes = find_labels(folders, lambda name: _KINDS.get(extension(name)) == kind)
        self._splits = {}  # By the files' names, as in `train_001.jpg`, if their folders give none.
        has_splits = any("split" in columns for columns in labels.values())
        if not has_splits and all(found := find_splits([file.path.name for file in own])):
            self._splits = {id(f): {"split": s} for f, s in zip(own, found, strict=True)}
        if has_tables:  # As in Hugging Face's datasets, they take the place of the folders' labels.
            labels = {f: {k: v for k, v in c.items() if k == "split"} for f, c in labels.items()}
        self._labels, self._captions = labels, captions
        self.class_names = {"label": classes} if classes and not has_tables else {}
        # The survey sees which values are missing, as no chunk states its length.
        self.types: dict[ColumnName, str] = {"path": "utf8"}
        self.types |= {"split": "utf8"} if self._splits else {}
        self.types |= {"text": "utf8"} if captions else {}
        self.types |= {k: "int" if k == "label" else "utf8" for c in labels.values() for k in c}

    def values(self, file: File) -> Values:
        """Return a file's values."""
        values: dict[Any, Any] = {"path": file.name}
        values |= {"text": self._captions.get(_stem(file))} if self._captions else {}
        return values | self._labels.get(_folder(file), {}) | self._splits.get(id(file), {})


def _content(encoding: str, all_text: bool, file: File) -> bytes | str:
    if not all_text and _kind(file) != "text":
        return read_bytes(file)
    return decode_text(read_bytes(file), encoding, file.name).replace("\r\n", "\n")


def _table_chunks(
    kind: str, folder: _Folder, join: _metadata.Join, table: File, part: Chunk, content: Any
) -> Iterator[Chunk]:
    """Yield the datapoints for one chunk of a metadata table."""

    def rename(column: ColumnName) -> ColumnName:
        """Keep a table's columns apart from ours. `distinct` never gives the number 1."""
        if join.is_files.get(column):
            return (key, 1) if (key := file_key(column)) else kind
        is_ours = column == kind or column in folder.types
        return (column, 1) if is_ours and isinstance(column, str) else column

    found, notes = _metadata.table_rows(part)
    rows: list[tuple[str, Row]] = []
    types: dict[ColumnName, str] = {}
    for number, joined in enumerate(join(table, found, part)):
        where = part.where(number)
        if isinstance(joined, Skipped):
            rows.append((where, joined))
            continue
        file, values = joined[0], {rename(column): value for column, value in joined[1].items()}
        for name, value in values.items():
            for each in files_of(value):
                own = _type(_kind(each)) + "[]" * isinstance(value, list)
                if types.setdefault(name, own) != own:
                    raise ValueError(
                        f"{where} names {each.name} in a column of {types[name]} files. Give each "
                        "kind of file a column of its own."
                    )
        first = {kind: values[kind]} if kind in values else {}
        rows.append((f"{file.name} ({where})", first | folder.values(file) | values))
    declared = {rename(n): name for n, name in part.types.items() if not join.is_files.get(n)}
    return file_chunks(
        rows,
        content,
        notes,
        types={n: t for n, t in declared.items() if n != FILE_NAME} | folder.types | types,
        text=part.text,
        point_may_group=part.point_may_group,
        class_names={rename(name): names for name, names in part.class_names.items()},
        source_types={rename(name): source for name, source in part.source_types.items()},
    )


def _split(kind: str, files: Sequence[File], encoding: str = "utf-8") -> Iterator[Chunk | Skipped]:
    tables = list(filter(is_table, files))
    rest = [file for file in files if not is_table(file)]
    own = [file for file in rest if _kind(file) == kind]
    if not tables:  # With --format, a file may have any extension.
        own = [file for file in rest if kind == "text" or _kind(file) != "text"]
    if (
        kind == "text"
        and all(_folder(file) or is_about_data(file.name) for file in own)
        and any(map(_folder, own))
    ):
        yield from (Skipped(file.name, "not data") for file in own if not _folder(file))
        own = list(filter(_folder, own))
    masks = pair_masks(own, find_masks(files)) if kind == "image" else {}
    paired = {id(mask) for each in masks.values() for mask in each.values()}
    own = [file for file in own if id(file) not in paired]
    captions = _captions(kind, own, rest)
    folder = _Folder(kind, own, captions, bool(tables))
    join = _metadata.Join(rest if tables else [])
    content = partial(_content, encoding, kind == "text" and not tables)
    for table in tables:
        for part in _metadata.parts(table, encoding):
            if isinstance(part, Skipped):
                yield part
            else:
                yield from _table_chunks(kind, folder, join, table, part, content)
    taken = join.named | paired | set(map(id, [*own, *captions.values()]))
    for file in rest:
        if id(file) not in taken and not is_about_data(file.name):
            yield Unused(file.name, "no row names it")
    rows = (
        (file.name, {kind: file} | masks.get(id(file), {}) | folder.values(file))
        for file in own
        if id(file) not in join.named
    )
    keys = [kind, *sorted({key for each in masks.values() for key in each})]
    types = dict.fromkeys(keys, _type(kind)) | folder.types
    yield from file_chunks(rows, content, types=types, class_names=folder.class_names)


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
