"""LibriSpeech: a recording for each utterance, and a file of transcripts for each chapter."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from bagfile.storage import AnyPath
from granular.importing.formats._file_names import MEDIA, extension, normal_path
from granular.importing.formats._file_rows import file_chunks, read_bytes
from granular.importing.formats._splits import split_words
from granular.importing.formats._text_files import ENCODING, decode_text
from granular.importing.importer import Chunk, File, Importer, Skipped

TRANSCRIPTS = re.compile(r"[0-9]+-[0-9]+\.trans\.txt", re.IGNORECASE)
_RECORDING = re.compile(r"(([0-9]+)-([0-9]+)-[0-9]+)\.\w+")
_TABLES = {"speakers.txt": "speakers", "chapters.txt": "chapters", "books.txt": "books"}
_TYPES = {
    "audio": "audio",
    "text": "utf8",
    "id": "utf8",
    "speaker_id": "int",
    "chapter_id": "int",
    "path": "utf8",
}


def _claims(path: AnyPath) -> bool:
    return bool(TRANSCRIPTS.fullmatch(path.name))


def _recording(file: File) -> re.Match[str] | None:
    """Match a recording's name, whose groups are the ids of the utterance, speaker and chapter."""
    is_audio = MEDIA.get(extension(file.name)) == "audio"
    return _RECORDING.fullmatch(file.path.name) if is_audio else None


def _companions(files: list[File], others: list[File]) -> list[File]:
    return [file for file in others if _recording(file) or file.path.name.lower() in _TABLES]


def _table(text: str) -> dict[str, dict[str, str]] | str:
    """Return a table's rows by their ids, or its text if it has no header or uneven rows."""
    headers = re.findall(r"^;(ID *\|.*)", text, re.MULTILINE)
    if not headers:
        return text
    names = [name.strip().lower() for name in headers[-1].split("|")]
    lines = [line for line in text.split("\n") if line.strip() and not line.startswith(";")]
    # One speaker's name has bars in it.
    rows = [[cell.strip() for cell in line.split("|", len(names) - 1)] for line in lines]
    table = {row[0]: dict(zip(names[1:], row[1:], strict=False)) for row in rows}
    return table if len(table) == len(rows) and all(len(r) == len(names) for r in rows) else text


def _subset(folder: str) -> str:
    """Return the name of the folder that holds a chapter's speaker, such as `dev-clean`."""
    return next((name for name in reversed(folder.split("/")) if not name.isdigit()), "")


def _utterances(files: Sequence[File], encoding: str) -> Iterator[tuple[str, Any]]:
    """Yield where each row of one folder is, and that row, which is broken if it lacks a part."""
    texts: dict[str, list[tuple[str, str]]] = {}
    for file in filter(lambda file: _claims(file.path), files):
        lines = decode_text(read_bytes(file), encoding, file.name)
        for number, line in enumerate(re.split(r"\r\n?|\n", lines), 1):
            if match := re.fullmatch(r"\s*(\S+)\s*(.*?)\s*", line):
                texts.setdefault(match[1], []).append((f"{file.name}, line {number}", match[2]))
    recorded = set()
    for file in files:
        if not (match := _recording(file)):
            continue
        recorded.add(match[1])
        if len(found := texts.get(match[1], [])) == 1:
            values = file, found[0][1], match[1], int(match[2]), int(match[3]), file.name
            yield file.name, dict(zip(_TYPES, values, strict=True))
        else:
            reason = f"it has {len(found) or 'no'} transcripts in its folder, and needs one"
            yield file.name, Skipped(file.name, reason)
    for name, [(where, _), *_] in texts.items():
        if name not in recorded:
            yield where, Skipped(where, f"its folder has no recording {name!r}")


def _split(files: Sequence[File], encoding: str = "utf-8") -> Iterator[Chunk]:
    attrs: dict[str, Any] = {}
    chapters: dict[str, list[File]] = {}
    for file in files:
        if name := _TABLES.get(file.path.name.lower()):
            text = decode_text(read_bytes(file), encoding, file.name)
            table = _table(re.sub(r"\r\n?", "\n", text))
            if attrs.setdefault(name, table) != table:  # It is another corpus's.
                attrs[file.name] = table
        elif _claims(file.path) or _recording(file):
            chapters.setdefault(normal_path(file.path, ".."), []).append(file)
        else:
            raise ValueError(f"{file.name} is no file of LibriSpeech, such as 19-198-0001.flac.")
    subsets = set(map(_subset, chapters))
    has_splits = len(subsets) > 1 or any(map(split_words, subsets))
    types = _TYPES | ({"split": "utf8"} if has_splits else {})
    for folder, inside in chapters.items():
        split = {"split": _subset(folder)} if has_splits else {}
        rows = [
            (where, row if isinstance(row, Skipped) else row | split)
            for where, row in _utterances(inside, encoding)
        ]
        for chunk in file_chunks(rows, types=types):
            yield replace(chunk, attrs=attrs)
            attrs = {}  # They are too large to send to a worker with each chunk.


LIBRISPEECH = Importer(
    "librispeech", claims=_claims, split=_split, options=[ENCODING], companions=_companions
)
