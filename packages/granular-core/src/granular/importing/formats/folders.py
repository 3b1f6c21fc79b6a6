"""Folders of images, audio, video or text: a datapoint for each file, labelled by its subfolder."""

import unicodedata
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

from bagfile import limits
from bagfile.columns import file_size
from granular.importing.formats.common import CHUNK_BYTES, MEDIA, decode_text, has_extension
from granular.importing.formats.textfiles import ENCODING
from granular.importing.importer import Chunk, File, Importer, Option

_KINDS = MEDIA | {"txt": "text"}
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "test", "testing", "eval"}
_CHUNK_FILES = 256


def _folder(file: File) -> str:
    return file.name.rpartition("/")[0]


def _labels(folders: set[str]) -> dict[str, dict[str, Any]]:
    """Return the columns that each folder gives its files."""
    # macOS may spell an accent apart from its letter, which would change names and numbers.
    parts = {f: unicodedata.normalize("NFC", f).split("/") if f else [] for f in folders}
    columns: dict[str, dict[str, Any]] = {folder: {} for folder in folders}
    split = False
    while all(parts.values()):
        tops = {rest[0] for rest in parts.values()}
        if not split and {top.lower() for top in tops} <= _SPLITS:
            split = True
            for folder, rest in parts.items():
                columns[folder]["split"] = rest[0]
        elif len(tops) > 1 or all(len(rest) == 1 for rest in parts.values()):
            break
        parts = {folder: rest[1:] for folder, rest in parts.items()}
    names = sorted({rest[0] for rest in parts.values() if rest})
    numbers = {name: number for number, name in enumerate(names)}
    for folder, rest in parts.items() if names else ():
        name = rest[0] if rest else None
        columns[folder] |= {"label": numbers[name] if name else None, "label_name": name}
    return columns


def _split(kind: str, files: Sequence[File], encoding: str = "utf-8") -> Iterator[Chunk]:
    labels = _labels(set(map(_folder, files)))
    types = {kind: "utf8" if kind == "text" else kind, "path": "utf8"}
    for columns in labels.values():
        for key, value in columns.items():
            if value is None or key not in types:
                types[key] = ("int" if key == "label" else "utf8") + "?" * (value is None)
    run: list[File] = []
    size = 0
    for number, file in enumerate(files, 1):
        run.append(file)
        size += (length := file_size(file.path))
        limits.check("record_bytes", length, f"The size of {file.name}")
        if size >= CHUNK_BYTES or len(run) == _CHUNK_FILES or number == len(files):
            names = [file.name for file in run]
            read = partial(_read, kind, run, [labels[_folder(file)] for file in run], encoding)
            # Without a length, a wrong encoding is found before anything is written.
            count = None if kind == "text" else len(run)
            yield Chunk(read, names[0], locate=names.__getitem__, types=types, length=count)
            run, size = [], 0


def _read(
    kind: str, files: list[File], labels: list[dict[str, Any]], encoding: str
) -> Iterator[dict[str, Any]]:
    for file, columns in zip(files, labels, strict=True):
        with file.path.open("rb") as handle:
            value = handle.read()
        if kind == "text":
            value = decode_text(value, encoding, file.name).replace("\r\n", "\n")
        yield {kind: value, "path": file.name, **columns}


def _importer(name: str, kind: str, *options: Option) -> Importer:
    claims = partial(has_extension, extensions={e for e in _KINDS if _KINDS[e] == kind})
    return Importer(name, claims=claims, split=partial(_split, kind), options=options, loose=True)


IMPORTERS = [
    _importer("images", "image"),
    _importer("audio", "audio"),
    _importer("video", "video"),
    _importer("text", "text", ENCODING),
]
