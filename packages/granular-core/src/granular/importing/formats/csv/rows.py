"""Parse whole rows of a CSV file with Python's `csv` module, and check them against the header."""

import csv
import functools
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from granular.importing.formats._text_files import MAX_ROW
from granular.importing.importer import ColumnName, Skipped, Table

QUOTE_ADVICE = "Repair it or, if quotes are plain text in this file, pass --quote none."

# `csv` gives "" for an empty cell, quoted or not, but only the unquoted one is a missing value.
# So each `""` is first replaced by this character, which no decoded text has.
_EMPTY = "\ud800"
_BLANK = " \t" + _EMPTY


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

    def mark_empty(self, text: str) -> tuple[str, int]:
        """Put a mark in place of each cell that is two quotes, and count them."""
        if not self.quote:
            return text, 0
        q, delimiter = re.escape(self.quote), re.escape(self.delimiter)
        return re.subn(rf"{q}{self._opening()}{q}(?![^{delimiter}\r\n])", _EMPTY, text)


def _short_match(pattern: str, text: str) -> int | None:
    match = re.match(pattern, text)
    return match.end() if match and match.end() < len(text) else None


@dataclass
class Rows:
    """Whole rows of the file `name`, from the line `first` on, with the notes on that file."""

    name: str
    first: int
    text: str
    dialect: Dialect
    header: list[ColumnName]
    notes: dict[str, str]

    def numbered(self, text: str) -> Iterator[tuple[int, list[str]]]:
        """Yield each row's line and cells."""
        reader, line = self.dialect.reader(text), self.first
        try:
            for cells in reader:
                yield line, cells
                line = self.first + reader.line_num
        except csv.Error as error:
            raise ValueError(
                f"{self.name}, line {line}: a quote is out of place ({error}). {QUOTE_ADVICE}"
            ) from None

    def _kept(self, text: str, table: Table) -> Iterator[tuple[int, list[str]]]:
        """Yield the line and cells of each datapoint. The usual row needs no call of `_fit`."""
        width = len(self.header)
        start = self.header[0] if width > 1 else None
        row = 0
        for line, cells in self.numbered(text):
            usual = len(cells) == width and cells[0].strip(_BLANK) and cells[0] != start
            if usual or self._fit(line, cells, table, row):
                yield line, cells
                row += 1

    def _fit(self, line: int, cells: list[str], table: Table, row: int) -> bool:
        """Give a row the header's width, or return False if it is no datapoint."""
        where, width, notes = f"{self.name}, line {line}", len(self.header), table.notes
        filled = [bool(cell.strip(_BLANK)) for cell in cells]
        if not any(filled) and not (width == 1 == len(cells)):
            if len(cells) > 1 or width == 1:
                notes.setdefault("blank", f"Rows with no value are left out, as at {where}.")
            return False
        if width > 1 and cells == self.header:  # Joining files with `cat` leaves these.
            notes.setdefault("again", f"Rows that repeat the header are left out, as at {where}.")
            return False
        if any(filled[width:]):
            single = width == 1 and self.dialect.delimiter != "\t"
            hint = ". If the file has one column, pass --delimiter tab" if single else ""
            table.broken[row] = Skipped(
                where,
                f"it has {len(cells)} cells, but the header has {width}. Put quotes around a cell "
                f"that holds {self.dialect.delimiter!r}, or see --delimiter and --header{hint}",
            )
        elif len(cells) < width and line == self._unended_line:
            table.broken[row] = Skipped(
                where,
                f"the file ends after {len(cells)} of this row's {width} cells, as if it was cut "
                "short. If the row is whole, add a line break after it",
            )
        elif len(cells) < width:
            notes.setdefault("short", f"Short rows end in missing values, as at {where}.")
        cells[:] = cells[:width] + [""] * (width - len(cells))
        return True

    def read(self) -> Table:
        """Return the columns, with None for an empty cell and an empty string for `""`."""
        table = Table(notes=dict(self.notes))
        text, marks = self.dialect.mark_empty(self.text)
        rows = [cells for _, cells in self._kept(text, table)]
        columns = zip(*rows, strict=True) if rows else [()] * len(self.header)
        quote = self.dialect.quote
        for name, cells in zip(self.header, columns, strict=True):
            if marks:  # Inside a longer cell, the two quotes stood for one.
                table[name] = [
                    "" if c == _EMPTY else c.replace(_EMPTY, quote) or None for c in cells
                ]
            else:
                table[name] = cells if all(cells) else [cell or None for cell in cells]
        return table

    @functools.cached_property
    def _unended_line(self) -> int | None:
        """The line on which the last row starts, if no line break follows that row."""
        if self.text.endswith(("\n", "\r")):
            return None
        return max(line for line, _ in self.numbered(self.text))

    @functools.cached_property
    def _lines(self) -> list[int]:
        return [line for line, _ in self._kept(self.text, Table())] or [self.first]

    def locate(self, row: int) -> str:
        """Say where a row starts."""
        return f"{self.name}, line {self._lines[row]}"
