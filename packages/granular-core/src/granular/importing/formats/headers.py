"""Find the delimiter and the header in the first lines of a CSV file."""

import collections
import csv
import io
import itertools
import re
from typing import Any, NamedTuple

_SAMPLE_ROWS = 200
_NUMBER = re.compile(r"\s*[+-]?[0-9]*[.,]?[0-9]+(?:[eE][+-]?[0-9]+)?\s*")


class Row(NamedTuple):
    """A row that is not blank. `extent` counts its cells up to the last that has text."""

    line: int
    cells: list[str]
    extent: int
    after_blank: bool


def sample(text: str, dialect: dict[str, Any]) -> list[Row]:
    """Return the first rows that are not blank."""
    reader = csv.reader(io.StringIO(text, newline=""), **dialect)
    rows: list[Row] = []
    line, blank = 1, False
    for cells in reader:
        extent = max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)
        if extent:
            rows.append(Row(line, cells, extent, blank))
            if len(rows) == _SAMPLE_ROWS:
                break
        line, blank = reader.line_num + 1, not extent
    return rows


def has_numbers(row: Row) -> bool:
    """Tell whether a row has a cell that looks more like data than like a name."""
    return any(map(_NUMBER.fullmatch, row.cells))


def _usual(sizes: list[int]) -> int:
    """Return the commonest size above 1, and of equally common ones the last."""
    counts = collections.Counter(size for size in reversed(sizes) if size > 1)
    return counts.most_common(1)[0][0] if counts else 1


def find_header(rows: list[Row]) -> int:
    """Return the header's place: the first row's, unless the rows above another are titles."""
    width, extent = _usual([len(row.cells) for row in rows]), _usual([row.extent for row in rows])
    for at, row in enumerate(rows[:20]):
        if row.extent < extent or len(row.cells) < width:
            continue
        above, below = rows[:at], rows[at + 1 : at + 3]
        set_apart = [each.after_blank for each in below] == [True, False]
        if row.extent > width and set_apart and not has_numbers(below[0]):
            continue  # A title with delimiters in it.
        if not at or not _starts_table(rows[at:]):
            break
        named = not has_numbers(row)
        if all(title.extent == 1 for title in above) and (named or _is_title(rows, at)):
            return at
        if named and (row.after_blank or all(_is_remark(title, extent) for title in above)):
            return at
        break
    return 0


def _starts_table(rows: list[Row]) -> bool:
    """Tell a table from one column of text in which some rows have the delimiter."""
    wide = sum(len(row.cells) > 1 for row in rows)
    if rows[0].extent < 2 or wide < 0.75 * len(rows):
        return False
    return rows[0].after_blank or (wide > 1 and _unspaced(rows))


def _is_remark(row: Row, extent: int) -> bool:
    return 2 * row.extent <= extent or row.cells[0].startswith("#")


def _is_title(rows: list[Row], at: int) -> bool:
    """Tell whether what is above a row reads as a title, and not as one column's name."""
    return rows[at].after_blank or " " in rows[0].cells[0].strip()


def find_delimiter(text: str, usual: str, dialect: dict[str, Any], header: int | None) -> str:
    """Return the delimiter that makes the most even table, or else the format's usual one."""
    scores = {}
    for delimiter in dict.fromkeys(usual + "\t;,|"):
        rows = sample(text, dialect | {"delimiter": delimiter})
        rows = [row for row in rows if row.line >= (header or 0)]
        at = find_header(rows) if header is None else 0
        if not rows or (width := len(rows[at].cells)) == 1:
            continue
        table = rows[at:]
        even = sum(len(row.cells) == width or row.extent == width for row in table)
        if at and delimiter != usual:
            # One column of text may have this character in it.
            typed = not has_numbers(table[0]) and any(map(has_numbers, table[1:]))
            if even < max(2, 0.9 * len(table)) or not (typed or _is_title(rows, at)):
                continue
        quotes = sum('"' in cell for row in itertools.islice(table, 5) for cell in row.cells)
        scores[delimiter] = (
            even / len(rows),
            delimiter == usual == "\t",
            -quotes,
            not has_numbers(table[0]),
            delimiter != "," or _unspaced(table),
            width,
        )
    return max(scores, key=scores.__getitem__, default=usual)


def _unspaced(table: list[Row]) -> bool:
    """Commas in prose have a space after them."""
    return not any(cell.startswith(" ") for cell in table[0].cells)
