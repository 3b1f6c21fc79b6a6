"""How the cells of a CSV file are set apart, and where its quotes are out of place."""

import csv
import io
import re
from typing import Any, NamedTuple

import numpy as np

from granular.importing.formats._text_files import MAX_ROW, find_all

QUOTE_ADVICE = "Repair it or, if quotes are plain text in this file, pass --quote none"

# `csv` gives "" for an empty cell, quoted or not, but only the unquoted one is a missing value.
# So each `""` is first replaced by this character, which no decoded text has.
EMPTY = "\ud800"


class Dialect(NamedTuple):
    """How cells are set apart."""

    delimiter: str
    quote: str  # Empty if quotes are plain text.
    spaces: bool = False  # Whether spaces after a delimiter are dropped.

    def reader(self, text: str, strict: bool = True) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW))
        return csv.reader(
            io.StringIO(text, newline=""),
            delimiter=self.delimiter,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            skipinitialspace=self.spaces,
            strict=strict,
        )

    def count_quotes(self, data: bytes) -> int | None:
        """Count the quotes, if each is where a writer of CSV puts one. All parsers then agree."""
        if self.spaces or not (self.delimiter + self.quote).isascii():
            return None
        if not self.quote or self.quote.encode() not in data:
            return 0
        letters, is_edge = np.frombuffer(data, np.uint8), np.zeros(256, bool)
        is_edge[list(f"{self.delimiter}{self.quote}\r\n".encode())] = True
        places = find_all(data, self.quote)
        outside = np.concatenate([places[::2] - 1, places[1::2] + 1])
        return len(places) if is_edge[letters.take(outside, mode="clip")].all() else None

    def _opening(self) -> str:
        """Return a pattern that matches just after a quote that is first in its cell."""
        delimiter, quote = re.escape(self.delimiter), re.escape(self.quote)
        first = rf"(?<![^{delimiter}\r\n]{quote})"
        return rf"(?:{first}|(?<={delimiter} {quote}))" if self.spaces else first

    def open_quote(self, text: str) -> int | None:
        """Return the place of a quote that opens a cell and is not closed, if there is one."""
        if not self.quote:
            return None
        q, opening = re.escape(self.quote), self._opening()
        closed = rf"(?:[^{q}]*+{q}(?:{opening}(?:[^{q}]++|{q}{q})*+{q}|(?!{opening})))*+[^{q}]*+"
        return _short_match(closed, text)

    def stray_quote(self, text: str) -> int | None:
        """Return the place of a quote that no writer of CSV would have put there, if any."""
        q, end = re.escape(self.quote), rf"(?![^{re.escape(self.delimiter)}\r\n])"
        cell = rf"{q}{self._opening()}(?:[^{q}]++|{q}{q})*+(?:{q}{end}|\Z)"
        return _short_match(rf"(?:[^{q}]*+{cell})*+[^{q}]*+", text)

    def mark_empty(self, text: str) -> str:
        """Put a mark in place of each cell that is two quotes."""
        if not self.quote:
            return text
        q, delimiter = re.escape(self.quote), re.escape(self.delimiter)
        return re.sub(rf"{q}{self._opening()}{q}(?![^{delimiter}\r\n])", EMPTY, text)


def _short_match(pattern: str, text: str) -> int | None:
    match = re.match(pattern, text)
    return match.end() if match and match.end() < len(text) else None
