"""Parse whole rows of a CSV file into columns of text, and check them against the header.

Arrow parses a chunk whose rows are all usual. It knows no line numbers and takes any quote, so
Python's `csv` module parses the others.
"""

import codecs
import csv
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from granular.importing.formats._columns import Column, one_array
from granular.importing.formats._text_files import count_lines, decoded
from granular.importing.formats.csv.dialect import EMPTY, QUOTE_ADVICE, Dialect
from granular.importing.importer import Skipped, Table, distinct

# The rows that may or may not be data, by their name for `--keep-rows`.
DOUBTFUL = {
    "short": "it has fewer cells than the header. If it lacks only the last ones",
    "header": "it repeats the header. If it is data",
    "totals": "it looks like a row of totals. If it is data",
    "units": "it looks like a row of units. If it is data",
}
_BLANK = " \t" + EMPTY


@dataclass(frozen=True)
class Header:
    """What holds for all rows of a file.

    Attributes:
        over_numbers: Whether a column has numbers, so that a row of these names is no data.
        kept: The kinds of doubtful row that the user has declared to be data.
    """

    names: list[str]
    over_numbers: bool = False
    kept: frozenset[str] = frozenset()


@dataclass
class Rows:
    """Whole rows of the file `name`, from the line `first` on.

    Attributes:
        regular: Whether each quote is where a writer of CSV puts one.
        doubtful: The kind of each row that is known to be doubtful, by its line.
    """

    name: str
    first: int
    data: bytes
    dialect: Dialect
    header: Header
    regular: bool = False
    notes: Mapping[str, str] = field(default_factory=dict)
    doubtful: Mapping[int, str] = field(default_factory=dict)
    _lines: Sequence[int] = field(default=(), init=False)
    _usual_count: int = field(default=0, init=False)  # The rows that Arrow has read here, if any.

    def read(self) -> Table:
        """Return the columns, with None for an empty cell and an empty string for `""`."""
        table = Table(notes=dict(self.notes))
        columns = self._usual_columns() or self._columns(table.broken)
        table.update(zip(distinct(self.header.names), columns, strict=True))
        return table

    def locate(self, row: int) -> str:
        """Say where a row starts."""
        if not self._lines and self._usual_count == count_lines(self.data.rstrip(b"\r\n")) + 1:
            self._lines = range(self.first, self.first + self._usual_count)
        if row >= len(self._lines):  # Most questions are about the first rows.
            self._lines = [line for line, _ in itertools.islice(self._kept({}), 2 * row + 1)]
        return f"{self.name}, line {(self._lines or [self.first])[row]}"

    def _usual_columns(self) -> list[Column] | None:
        data, (delimiter, quote, _), names = self.data, self.dialect, self.header.names
        if self.doubtful or not self.regular or data.startswith(codecs.BOM_UTF8):
            return None
        numbers = list(map(str, range(len(names))))
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=numbers
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter, quote_char=quote or False, newlines_in_values=True
                ),
                pyarrow.csv.ConvertOptions(
                    column_types=dict.fromkeys(numbers, pa.string()),
                    null_values=[""],
                    strings_can_be_null=True,
                    quoted_strings_can_be_null=False,
                ),
            )
        except ValueError:
            return None
        arrays = list(map(one_array, table.columns))
        is_blank = functools.partial(pc.match_substring_regex, pattern="^[ \t]*$")
        is_name = (functools.partial(pc.ends_with, pattern=name) for name in names)
        if len(names) > 1 and (
            _has_row(arrays, [is_blank] * len(names)) or _has_row(arrays, is_name)
        ):
            return None
        self._usual_count = len(table)
        return list(map(Column.of, arrays))

    def _columns(self, broken: dict[int, Skipped]) -> list[Any]:
        rows = [cells for _, cells in self._kept(broken)]
        columns = zip(*rows, strict=True) if rows else [()] * len(self.header.names)
        quote = self.dialect.quote  # Inside a longer cell, the two quotes stood for one.
        return [
            ["" if cell == EMPTY else cell.replace(EMPTY, quote) or None for cell in cells]
            for cells in columns
        ]

    def numbered(self, text: str) -> Iterator[tuple[int, list[str] | None]]:
        """Yield each row's line and cells, or None for a row of one line with a misplaced quote."""
        reader, line, lines = self.dialect.reader(text), self.first, None
        while True:
            try:
                for cells in reader:
                    yield line, cells
                    line = self.first + reader.line_num
                return
            except csv.Error as error:
                lines = lines or self.data.splitlines()
                is_open = self.dialect.open_quote(lines[line - self.first].decode()) is not None
                if is_open or self.first + reader.line_num > line + 1:  # Its end is unknown.
                    raise ValueError(
                        f"{self.name}, line {line}: a quote is out of place ({error}). "
                        f"{QUOTE_ADVICE}."
                    ) from None
            yield line, None
            line += 1

    def _kept(self, broken: dict[int, Skipped]) -> Iterator[tuple[int, list[str]]]:
        """Yield the line and cells of each row that is data or broken, and note the broken ones."""
        names, row = self.header.names, 0
        width = len(names)
        for line, found in self.numbered(self.dialect.mark_empty(decoded(self.data, self.name))):
            cells = found or []
            usual = len(cells) == width and cells[-1].strip(_BLANK) and cells[-1] != names[-1]
            if not usual or line in self.doubtful:
                if found is not None and self._is_layout(cells):
                    continue
                if fault := self._fault(line, found):
                    broken[row] = Skipped(f"{self.name}, line {line}", fault)
                cells = cells[:width] + [""] * (width - len(cells))
            yield line, cells
            row += 1

    def _is_layout(self, cells: list[str]) -> bool:
        """Tell whether a row has no value, or is the header of a file that was joined on."""
        if not any(cell.strip(_BLANK) for cell in cells):
            return not len(cells) == len(self.header.names) == 1
        header = self.header
        return header.over_numbers and "header" not in header.kept and self._is_header(cells)

    def _is_header(self, cells: list[str]) -> bool:
        first, *rest = (cell.replace(EMPTY, "") for cell in cells)
        if first.startswith("\ufeff"):  # After a byte-order mark, quotes are read as text.
            first = first[1:].strip(self.dialect.quote)
        return bool(rest) and [first, *rest] == self.header.names

    def _fault(self, line: int, cells: list[str] | None) -> str | None:
        if cells is None:
            return f"a quote is out of place. {QUOTE_ADVICE}"
        names, delimiter = self.header.names, self.dialect.delimiter
        if any(cell.strip(_BLANK) for cell in cells[len(names) :]):
            single = len(names) == 1 and delimiter != "\t"
            hint = ". If the file has one column, pass --delimiter tab" if single else ""
            return (
                f"it has {len(cells)} cells, but the header has {len(names)}. Put quotes around a "
                f"cell that holds {delimiter!r}, or see --delimiter and --header{hint}"
            )
        if len(cells) < len(names) and line == self._unended_line:
            return (
                f"the file ends after {len(cells)} of this row's {len(names)} cells, as if it was "
                "cut short. If the row is whole, add a line break after it"
            )
        kinds = [self.doubtful[line]] if line in self.doubtful else []
        if any(names[len(cells) :]):
            kinds.append("short")
        if self._is_header(cells):
            kinds.append("header")
        kind = next((kind for kind in kinds if kind not in self.header.kept), None)
        return kind and f"{DOUBTFUL[kind]}, pass --keep-rows {kind}"

    @functools.cached_property
    def _unended_line(self) -> int | None:
        """The line on which the last row starts, if no line break follows that row."""
        if self.data.endswith((b"\n", b"\r")):
            return None
        return max(line for line, _ in self.numbered(self.data.decode()))


def _has_row(arrays: list[Any], tests: Iterable[Callable[[Any], Any]]) -> bool:
    """Tell whether, in some row, each cell is missing or passes the test of its column."""
    passed = None
    for array, test in zip(arrays, tests, strict=True):
        found = pc.or_kleene(array.is_null(), test(array))
        passed = found if passed is None else pc.and_(passed, found)
        if not passed.true_count:
            return False
    return True
