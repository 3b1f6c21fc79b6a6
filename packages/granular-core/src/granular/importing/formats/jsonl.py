"""JSON objects: one on each line, or all in one array, which an object may wrap."""

import contextlib
import dataclasses
import functools
import io
import itertools
import json
import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self, TextIO

from bagfile.storage import AnyPath, file_size
from granular.importing.formats import _text_files
from granular.importing.formats._columns import Column
from granular.importing.formats._exported import SIDECAR, as_exported, parse_description
from granular.importing.formats._file_names import is_about_data
from granular.importing.formats._json_columns import parse_columns
from granular.importing.formats._text_files import (
    ENCODING,
    count_lines,
    decoded,
    open_text,
    open_utf8,
    read_block,
)
from granular.importing.importer import Chunk, File, Importer, Option, Skipped, Table
from granular.importing.lossless import parse_json

_BLANK = " \t\ufeff"  # Joining files with `cat` leaves byte-order marks inside.
_ARRAY = re.compile(r"\s*\[(?=\s*[{\]])\s*")
_AFTER_ITEM = re.compile(r"\s*(?:(\])|,\s*(?=\S))")
_MEMBER = re.compile(r'\s*[{,]\s*("(?:[^"\\]|\\.)*")\s*:\s*')
_WRAPPED = re.compile(r'\s*\{.*?"\s*:\s*\[\s*\{', re.DOTALL)
_ROWS = re.compile(r"\s*(?:\[\s*\{|\{.*\}[ \t]*\n\s*\{)")
_LONG_LINE = 1 << 23
_skip_item = json.JSONDecoder(parse_float=len, parse_int=len).raw_decode


def _fault(error: Exception) -> str:
    return str(getattr(error, "msg", error)).rstrip(".").removesuffix(" at")


@dataclass
class _Lines:
    """Part of the file `name`, from the line `first` on."""

    name: str
    first: int
    data: bytes
    _numbers: list[int] = dataclasses.field(default_factory=list, init=False)

    def _lines(self) -> Iterator[tuple[int, str]]:
        """Yield the number and text of each line that is not blank."""
        for number, line in enumerate(io.BytesIO(self.data), self.first):
            if (text := decoded(line, self.name).removesuffix("\n")).strip(_BLANK):
                yield number, text

    def read(self) -> Table | list[dict[str, Any] | Skipped]:
        """Return columns from Arrow's parser where that reads them exactly, or else rows."""
        if not (arrays := parse_columns(self.data)):
            return self._rows()
        rows, table = functools.cache(self._rows), Table()

        def values(name: str) -> list[Any]:
            return [row.get(name) for row in rows()]  # type: ignore[union-attr]

        for name, array in arrays.items():
            # Only Python's parser tells `1` from `1.0`.
            make = (
                functools.partial(values, name) if "double" in str(array.type) else array.to_pylist
            )
            table[name] = Column(len(array), make, functools.partial(arrays.get, name))
        return table

    def _rows(self) -> list[dict[str, Any] | Skipped]:
        rows: list[dict[str, Any] | Skipped] = []
        for _, text in self._lines():
            try:
                if type(row := parse_json(text)) is not dict:
                    raise ValueError("Each datapoint must be one JSON object")
            except json.JSONDecodeError as error:
                where = f"{self.locate(len(rows))}, character {error.colno}"
                if "\0" in text and self.first == 1 and not rows:
                    raise ValueError(
                        f"{where}: {_fault(error)}. If the file is UTF-16, pass --encoding "
                        "utf-16-le or utf-16-be."
                    ) from None
                row = Skipped(where, f"{_fault(error)}. Each line must be one JSON object")
            except (ValueError, RecursionError) as error:
                row = Skipped(self.locate(len(rows)), _fault(error))
            rows.append(row)
        return rows

    def locate(self, row: int) -> str:
        if row >= len(self._numbers):  # Most questions are about the first rows.
            self._numbers = [number for number, _ in itertools.islice(self._lines(), 2 * row + 1)]
        return f"{self.name}, line {(self._numbers or [self.first])[row]}"


@dataclass
class _Items(_Lines):
    """Items of an array, one on each line, with their own lines and the number of the first."""

    lines: list[int]
    number: int

    @classmethod
    def of(cls, name: str, line: int, text: str, spans: list[tuple[int, int]], number: int) -> Self:
        gaps = itertools.pairwise([0, *(start for start, _ in spans)])
        lines = itertools.accumulate((text.count("\n", *gap) for gap in gaps), initial=line)
        items = "\n".join(text[start:end].replace("\n", " ") for start, end in spans)
        return cls(name, line, items.encode(), list(lines)[1:], number)

    def locate(self, row: int) -> str:
        return f"{self.name}, line {self.lines[row]}, item {self.number + row}"


def _lines(file: File, stream: io.BufferedReader) -> Iterator[_Lines]:
    line = 1
    while data := read_block(stream, file):
        if b"\r" in data:
            data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield _Lines(file.name, line, data)
        line += count_lines(data)


def _items(file: File, stream: TextIO, text: str, at: int) -> Generator[_Lines, None, str]:
    """Cut an array, whose first item is at this place in the text, between its items.

    Return the text that was read past its end.
    """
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
            yield _Items.of(file.name, line, text, spans, number)
            number += len(spans)
        if not closed:
            more = stream.read(max(_text_files.BLOCK, len(text) - at))
            if not more or len(text) - at > _text_files.MAX_ROW:
                line += text.count("\n", 0, place)
                raise ValueError(f"{file.name}, line {line}, item {number}: {fault}. Repair it.")
            line, text, at = line + text.count("\n", 0, at), text[at:] + more, 0
    return text[at:]


def _array(file: File, stream: TextIO, text: str, at: int) -> Iterator[_Lines]:
    rest = yield from _items(file, stream, text, at)
    if (rest + stream.read(_LONG_LINE)).strip():
        raise ValueError(f"{file.name} goes on after its array. Put one object on each line.")


def _wrapped(
    file: File, stream: TextIO, text: str, field: str | None
) -> Iterator[_Lines | Skipped]:
    """Cut the array that is this field of the file's one object, and name its other fields."""
    at, found, arrays = 0, False, []
    while True:
        text += stream.read(max(_text_files.BLOCK - len(text) + at, 0))
        if not (member := _MEMBER.match(text, at)):
            break
        name, at = json.loads(member[1]), member.end()
        if array := _ARRAY.match(text, at):
            arrays.append(name)
            parts = _items(file, stream, text, array.end())
            text, at = (yield from parts) if name == field else _exhaust(parts), 0
            found |= name == field
        else:
            text, at = _past_value(file, stream, text, at)
        if name != field:
            yield Skipped(f"{name!r} in {file.name}", "not the field of the rows")
    if not found:
        raise ValueError(
            f"{file.name} is one JSON object. Name the field that holds its rows with --field: "
            f"its lists of objects are {arrays}. If it is itself a row, end its name in .jsonl."
        )
    if (text[at:] + stream.read(_LONG_LINE)).strip() != "}":
        raise ValueError(f"{file.name} is cut short, or goes on after its object. Repair it.")


def _exhaust(parts: Generator[_Lines, None, str]) -> str:
    try:
        while True:
            next(parts)
    except StopIteration as stop:
        return str(stop.value)


def _past_value(file: File, stream: TextIO, text: str, at: int) -> tuple[str, int]:
    """Return the text, extended as needed, and the end of the value that starts here."""
    while True:
        try:
            return text, _skip_item(text, at)[1]
        except (ValueError, RecursionError) as error:
            if len(text) > _text_files.MAX_ROW or not (more := stream.read(len(text))):
                raise ValueError(f"{file.name}: {_fault(error)}. Repair it.") from None
            text += more


def _split(
    files: Sequence[File], encoding: str = "utf-8", field: str | None = None
) -> Iterator[Chunk | Skipped]:
    for file in files:
        description = _description(file)
        if description and not description["length"]:
            nothing = functools.partial(dict.fromkeys, description["spec"], ())
            yield as_exported(Chunk(nothing, file.name), description)
            continue
        for part in _parts(file, encoding, field):
            if isinstance(part, Skipped):
                yield part
                continue
            chunk = Chunk(part.read, file.name, locate=part.locate, threads=True)
            yield as_exported(chunk, description) if description else chunk


def _parts(file: File, encoding: str, field: str | None) -> Iterator[_Lines | Skipped]:
    is_wrapped = field is not None
    if not is_wrapped and _text_files.suffix(file.path) == "json":
        with open_text(file, encoding, None) as start:
            is_wrapped = _is_wrapped(start.readline(_LONG_LINE) + start.read(1 << 19))
    with open_utf8(file, encoding) as raw:
        if not (is_wrapped or _ARRAY.match(raw.peek().decode("latin-1"))):
            yield from _lines(file, raw)
            return
        stream = io.TextIOWrapper(raw, "utf-8")
        text = stream.read(max(_text_files.BLOCK, len(raw.peek())))
        if array := _ARRAY.match(text):
            yield from _array(file, stream, text, array.end())
        else:
            yield from _wrapped(file, stream, text, field)


def _description(file: File) -> Any:
    """Return what `granular export` left beside this file, if anything."""
    try:
        with (file.path.parent / (file.path.name + SIDECAR)).open("rb") as handle:
            content = handle.read()
    except (FileNotFoundError, PermissionError, AttributeError):  # Not every path has a parent.
        return None
    remedy = "Export again, or delete that file to have the types inferred."
    found = parse_description(content, file.name + SIDECAR, remedy, "size", "places")
    if found["size"] != file_size(file.path):
        raise ValueError(
            f"{file.name} has changed since it was exported, so the types in {file.name}{SIDECAR} "
            "may not hold. Delete that file to have them inferred."
        )
    return found


def _is_wrapped(start: str) -> bool:
    return not _ROWS.match(start) and bool(_WRAPPED.match(start))


def _claims(path: AnyPath) -> bool:
    if (suffix := _text_files.suffix(path)) != "json":
        return suffix in ("jsonl", "ndjson", "jsonlines")
    # Many such files hold rows, but more are the settings that lie beside other data.
    with (
        contextlib.suppress(OSError, ValueError),
        open_text(File(path, path.name), "latin-1", None) as stream,
    ):
        start = (stream.readline(_LONG_LINE) + stream.read(1 << 16)).removeprefix("\xef\xbb\xbf")
        return bool(_ROWS.match(start)) or (_is_wrapped(start) and not is_about_data(path.name))
    return False


_FIELD = Option("field", "the field that holds the rows, if a file is one JSON object")
JSONL = Importer("jsonl", claims=_claims, split=_split, options=[ENCODING, _FIELD])
