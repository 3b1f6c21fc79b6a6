"""JSON objects: one on each line, or all in one array."""

import contextlib
import functools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from bagfile.storage import AnyPath
from granular.importing.formats import _text_files
from granular.importing.formats._text_files import ENCODING, open_text, read_block, read_line
from granular.importing.importer import Chunk, File, Importer
from granular.importing.lossless import parse_json

_BLANK = " \t\ufeff"  # Joining files with `cat` leaves byte-order marks inside.
_ARRAY = re.compile(r"\s*\[(?=\s*[{\]])\s*")
_AFTER_ITEM = re.compile(r"\s*(?:(\])|,\s*(?=\S))")
_skip_item = json.JSONDecoder(parse_float=len, parse_int=len).raw_decode


def _fault(error: Exception) -> str:
    return str(getattr(error, "msg", error)).rstrip(".").removesuffix(" at")


@dataclass
class _Lines:
    """Part of the file `name`, from the line `first` on."""

    name: str
    first: int
    text: str

    def texts(self) -> list[str]:
        return [line for line in self.text.split("\n") if line.strip(_BLANK)]

    def read(self) -> list[dict[str, Any]]:
        rows: list[dict[str, Any]] = []
        for text in self.texts():
            try:
                if type(row := parse_json(text)) is not dict:
                    raise ValueError("Each datapoint must be one JSON object")
            except json.JSONDecodeError as error:
                hint = "Each line must be one JSON object"
                if "\0" in text:
                    hint = "If the file is UTF-16, pass --encoding utf-16-le or utf-16-be"
                where = f"{self.locate(len(rows))}, character {error.colno}"
                raise ValueError(f"{where}: {_fault(error)}. {hint}.") from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{self.locate(len(rows))}: {_fault(error)}.") from None
            rows.append(row)
        return rows

    @functools.cached_property
    def _numbers(self) -> list[int]:
        lines = enumerate(self.text.split("\n"), self.first)
        return [at for at, line in lines if line.strip(_BLANK)] or [self.first]

    def locate(self, row: int) -> str:
        return f"{self.name}, line {self._numbers[row]}"


@dataclass
class _Items(_Lines):
    """Part of an array, with the place of each item in the text and the number of the first."""

    spans: list[tuple[int, int]]
    number: int

    def texts(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]

    def locate(self, row: int) -> str:
        line = self.first + self.text.count("\n", 0, self.spans[row][0])
        return f"{self.name}, line {line}, item {self.number + row}"


def _lines(file: File, stream: TextIO, text: str) -> Iterator[_Lines]:
    line, text = 1, text + read_line(stream, file)
    while text:
        yield _Lines(file.name, line, text)
        line, text = line + text.count("\n"), read_block(stream, file)


def _items(file: File, stream: TextIO, text: str, at: int) -> Iterator[_Lines]:
    """Cut an array, whose first item is at this place in the text, between its items."""
    line, number, closed = 1, 1, text.startswith("]", at)
    at += closed
    while not closed:
        spans = []
        try:
            while not closed:
                end = _skip_item(text, at)[1]
                if not (after := _AFTER_ITEM.match(text, end)):
                    raise json.JSONDecodeError("Expecting ',' or ']'", text, end)
                spans.append((at, end))
                at, closed = after.end(), bool(after[1])
        except (ValueError, RecursionError) as error:  # Perhaps only the end of this text.
            fault, place = _fault(error), getattr(error, "pos", at)
        if spans:
            yield _Items(file.name, line, text[:at], spans, number)
            number += len(spans)
        if not closed:
            more = stream.read(max(_text_files.BLOCK, len(text) - at))
            if not more or len(text) - at > _text_files.MAX_ROW:
                line += text.count("\n", 0, place)
                raise ValueError(f"{file.name}, line {line}, item {number}: {fault}. Repair it.")
            line, text, at = line + text.count("\n", 0, at), text[at:] + more, 0
    if (text[at:] + read_block(stream, file)).strip():
        raise ValueError(f"{file.name} goes on after its array. Put one object on each line.")


def _split(files: Sequence[File], encoding: str = "utf-8") -> Iterator[Chunk]:
    for file in files:
        with open_text(file, encoding, None) as stream:
            text = stream.read(_text_files.BLOCK)
            array = _ARRAY.match(text)
            parts = _items(file, stream, text, array.end()) if array else _lines(file, stream, text)
            yield from (Chunk(part.read, file.name, locate=part.locate) for part in parts)


def _claims(path: AnyPath) -> bool:
    if (suffix := _text_files.suffix(path)) != "json":
        return suffix in ("jsonl", "ndjson", "jsonlines")
    # Many such files hold rows, but more are the settings that lie beside other data.
    with (
        contextlib.suppress(OSError, ValueError),
        open_text(File(path, path.name), "latin-1", None) as stream,
    ):
        start = stream.readline(16 * _text_files.BLOCK) + stream.read(100)
        return bool(re.match(r"(?:\xef\xbb\xbf)?\s*(?:\[\s*\{|\{.*\}[ \t]*\n\s*\{)", start))
    return False


JSONL = Importer("jsonl", claims=_claims, split=_split, options=[ENCODING])
