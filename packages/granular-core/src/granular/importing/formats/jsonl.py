"""JSON Lines: one object on each line."""

import collections
import contextlib
import functools
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bagfile.columns import AnyPath
from granular.importing.formats.textfiles import BLOCK, ENCODING, open_text, read_block, suffix
from granular.importing.importer import Chunk, File, Importer
from granular.importing.numbers import number

_SPACE = " \t\ufeff"  # Joining files with `cat` leaves their byte-order marks inside.


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"An object has the key {key!r} twice. Remove one")
    return result


_scan = json.JSONDecoder(object_pairs_hook=_object, parse_float=number).raw_decode


def parse_json(text: str) -> Any:
    """Read one value. A number that a double would change becomes a `Decimal`."""
    text = text.strip(_SPACE)
    value, end = _scan(text)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value


@dataclass
class _Lines:
    name: str
    first: int
    text: str

    def _filled(self) -> Iterator[tuple[int, str]]:
        lines = enumerate(self.text.split("\n"), self.first)
        return ((at, line) for at, line in lines if line.strip(_SPACE))

    def read(self) -> list[dict[str, Any]]:
        rows = []
        for at, line in self._filled():
            try:
                rows.append(parse_json(line))
                if type(rows[-1]) is not dict:
                    raise json.JSONDecodeError("Expecting '{'", line, 0)
            except json.JSONDecodeError as error:
                hint = "Each line must be one JSON object"
                if "\0" in line:
                    hint = "If the file is UTF-16, pass --encoding utf-16-le or utf-16-be"
                elif at == 1:
                    hint += "; `jq -c '.[]'` makes such lines of an array"
                raise ValueError(
                    f"{self.name}, line {at}, character {error.colno}: {error.msg}. {hint}."
                ) from None
            except (ValueError, RecursionError) as error:
                raise ValueError(f"{self.name}, line {at}: {str(error).rstrip('.')}.") from None
        return rows

    @functools.cached_property
    def _numbers(self) -> list[int]:
        return [at for at, _ in self._filled()] or [self.first]

    def locate(self, row: int) -> str:
        return f"{self.name}, line {self._numbers[row]}"


def _split(files: Sequence[File], encoding: str = "utf-8") -> Iterator[Chunk]:
    for file in files:
        with open_text(file, encoding, None) as stream:
            line = 1
            while text := read_block(stream, file):
                lines = _Lines(file.name, line, text)
                yield Chunk(lines.read, file.name, locate=lines.locate)
                line += text.count("\n")


def _claims(path: AnyPath) -> bool:
    if suffix(path) != "json":
        return suffix(path) in ("jsonl", "ndjson", "jsonlines")
    # Many such files are JSON Lines, but more are the settings that lie beside other data.
    with (
        contextlib.suppress(OSError, ValueError),
        open_text(File(path, path.name), "utf-8", None) as stream,
    ):
        first = stream.readline(16 * BLOCK).strip()
        return first[:1] + first[-1:] + stream.read(100).lstrip()[:1] == "{}{"
    return False


IMPORTERS = [Importer("jsonl", claims=_claims, split=_split, options=[ENCODING])]
