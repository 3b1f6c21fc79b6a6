"""Find the delimiter, the header and the rows that are no data, from a few lines of a CSV file."""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from granular.importing.formats.csv.dialect import Dialect

_SAMPLE_ROWS = 200
_TITLE_ROWS = 20
_NUMBER = re.compile(r"\s*[+-]?[0-9]*[.,]?[0-9]+(?:[eE][+-]?[0-9]+)?\s*")
_YEAR = re.compile(r"\s*(?:19|20)[0-9]{2}\s*")
_TOTAL = re.compile(
    r"(?:grand |sub-?)?total[se]?|totaal|sum|summe|suma|(?:ins)?gesamt|average|mean|итого|合[计計]",
    re.IGNORECASE,
)
_MISSING = re.compile(r"n/?a|nan|null|none|unknown|missing|-?inf|#.*|[-?.]+", re.IGNORECASE)


class Row(NamedTuple):
    """A row that is not blank. `extent` counts its cells up to the last that has text."""

    line: int
    cells: list[str]
    extent: int
    after_blank: bool

    @property
    def spaced(self) -> bool:
        """Whether a space follows a delimiter, as it follows a comma in prose."""
        return any(cell.startswith(" ") for cell in self.cells[1:])

    @property
    def numbers(self) -> int:
        """How many of the cells spell a number."""
        return sum(1 for cell in self.cells if _NUMBER.fullmatch(cell))


def sample(text: str, dialect: Dialect, first: int = 1) -> list[Row]:
    """Return the first rows that are not blank, of a text that starts on the line `first`."""
    reader = dialect.reader(text, strict=False)
    rows: list[Row] = []
    line, blank = first, False
    for cells in reader:
        extent = max((at for at, cell in enumerate(cells, 1) if cell.strip()), default=0)
        if extent:
            rows.append(Row(line, cells, extent, blank))
            if len(rows) == _SAMPLE_ROWS:
                break
        line, blank = first + reader.line_num, not extent
    return rows


def _usual_width(sizes: list[int]) -> int:
    """Return the commonest size above 1, and of equally common ones the last."""
    counts = collections.Counter(size for size in reversed(sizes) if size > 1)
    return counts.most_common(1)[0][0] if counts else 1


def _column(rows: list[Row], at: int) -> list[str]:
    return [row.cells[at] for row in rows if at < row.extent and row.cells[at].strip()]


def has_words_over_numbers(table: list[Row]) -> bool:
    """Tell whether the first row has only words, over at least one column of numbers."""
    columns = (_column(table[1:], at) for at in range(table[0].extent))
    return not table[0].numbers and any(
        2 * sum(1 for cell in cells if _NUMBER.fullmatch(cell)) > len(cells) for cells in columns
    )


def _repeats_first_row(table: list[Row]) -> bool:
    """Tell whether a cell of the first row is also a value in its column."""
    rows = [row for row in table[1:] if row.cells != table[0].cells]
    return any(cell in _column(rows, at) for at, cell in enumerate(table[0].cells))


def _is_like_its_column(table: list[Row], at: int) -> bool:
    """Tell whether the first row's cell is a number, or has digits just where those below do."""
    cell, below = table[0].cells[at], _column(table[1:], at)
    if _YEAR.fullmatch(cell):  # As in `land,2020,2021`.
        return bool(below) and all(map(_YEAR.fullmatch, below))
    if _NUMBER.fullmatch(cell):
        return True
    forms = {re.sub("[0-9]+", "0", each) for each in (cell, *below)}
    return bool(below) and len(forms) == 1 and "0" in forms.pop()


def is_odd_header(table: list[Row]) -> bool:
    """Tell whether the first row has numbers, sentences, few names, or values from below."""
    top = table[0]
    if not top.cells[0].strip() and all(cell.strip() for cell in top.cells[1:]):
        # pandas leaves the cell over its index empty, and numbers the columns that have no name.
        numbers = [cell for cell in top.cells if _NUMBER.fullmatch(cell)]
        if len(_column(table[1:], 0)) == len(table) - 1 and all(map(str.isdigit, numbers)):
            return False
    if top.extent == 1 < _usual_width([row.extent for row in table]) and len(top.cells) > 1:
        return True
    if has_words_over_numbers(table):
        return False
    sentences = all(cell.endswith((".", "!", "?")) for cell in top.cells)
    repeats = _repeats_first_row(table)
    return sentences or repeats or any(_is_like_its_column(table, at) for at in range(top.extent))


def doubtful_kind(row: Row, body: list[Row]) -> str | None:
    """Tell whether a row at either end of a table has its `"totals"` or its `"units"`."""
    body = [other for other in body if other.line != row.line]
    filled = {at: cell.strip() for at, cell in enumerate(row.cells) if cell.strip()}
    words = {at: cell for at, cell in filled.items() if not re.search("[0-9]", cell[:2])}
    if (
        not body
        or len(words) not in (1, len(filled))
        or any(row.cells[at] in _column(body, at) for at in words)
    ):
        return None
    if len(words) == 1 < len(filled) and _TOTAL.fullmatch(words.get(min(filled), "").rstrip(":")):
        return "totals"
    columns = {at: _column(body, at) for at in filled}
    numeric = [
        at for at, cells in columns.items() if cells[1:] and all(map(_NUMBER.fullmatch, cells))
    ]
    if words != filled or not numeric or any(_MISSING.fullmatch(words[at]) for at in numeric):
        return None
    # One word among numbers is more often a value, unless it stands alone or in brackets.
    alone = len(filled) == 1 < len(row.cells) and all(other.extent > 1 for other in body)
    return "units" if len(numeric) > 1 or alone or words[numeric[0]][0] in "([" else None


def quotes_enclose(text: str, dialect: Dialect, width: int) -> bool:
    """Tell whether a program has quoted a TSV file's cells, though the text could have quotes."""
    lines = [line.split("\t") for line in re.split("[\r\n]+", text) if line]
    cells = (cell for line in lines for cell in line)
    widths = {len(row) for row in dialect.reader(text, strict=False) if row}
    return (
        '""' in text
        or widths == {width} != set(map(len, lines))  # Quotes hold tabs or line breaks.
        or all(cell.startswith('"') == ("," in cell) for cell in cells)  # As Excel does.
    )


def may_be_header(title: Row, table: list[Row]) -> bool:
    """Tell whether nothing but its empty cells speaks for a title, as in `name,` over `ann,x`."""
    top = table[0]
    evidence = top.after_blank or top.numbers > 1 or has_words_over_numbers(table)
    return len(title.cells) == len(top.cells) and not evidence


def find_header(rows: list[Row]) -> int:
    """Return the header's place: the first row's, unless the rows above another are titles."""
    width = _usual_width([len(row.cells) for row in rows])
    extent = _usual_width([row.extent for row in rows])
    for at, row in enumerate(rows[1:_TITLE_ROWS], 1):
        table = rows[at:]
        wide = sum(len(each.cells) > 1 for each in table)
        if (
            row.extent >= max(extent, 2)
            and len(row.cells) >= width
            and 4 * wide >= 3 * len(table)  # Or else some rows of one column have the delimiter.
            and all(_is_title(above, table) for above in rows[:at])
        ):
            return at
    return 0


def _is_title(row: Row, table: list[Row]) -> bool:
    """Tell whether a row above a table is a title. A row like a header needs more evidence.

    A wrong yes loses a row, while a wrong no mostly ends in an error about the row's width.
    """
    header, typed = table[0], has_words_over_numbers(table)
    filled = sum(1 for cell in row.cells if cell.strip())
    if header.numbers == header.extent or (_repeats_first_row(table) and not typed):
        return False
    # Unlike the header `,0` over a column of row names, a title starts where the table does.
    alone = filled == 1 and not any(header.cells[: row.extent - 1])
    years = sum(1 for cell in header.cells if _YEAR.fullmatch(cell))  # As in `land,2020,2021`.
    if alone:
        names = years == header.numbers and len(table) > 1 and not header.spaced
        return typed or header.after_blank or names
    narrow = len(row.cells) < len(header.cells) or 2 * filled <= header.extent
    if header.after_blank and not header.numbers and (narrow or row.spaced > header.spaced):
        return True
    groups = not all(row.cells[1 : row.extent])  # Labels over several columns each.
    return typed and (narrow or groups or row.cells[0].startswith("#"))


def find_dialect(name: str, text: str, dialects: Sequence[Dialect], titles: bool) -> Dialect:
    """Return the dialect that makes the most even table, or else the first, which is the usual one.

    Where two ways to read the file are as good as each other, this raises.
    """
    usual = dialects[0]
    scores: dict[Dialect, tuple[float, int]] = {}
    for dialect in dialects:
        rows = sample(text, dialect)
        at = find_header(rows) if titles else 0
        if not rows or (width := len(rows[at].cells)) == 1:
            continue
        table = rows[at:]
        even = sum(len(row.cells) == width or row.extent == width for row in table)
        if dialect != usual and (at or usual.delimiter == "\t"):
            # This may be one column of text that has the character in it.
            typed = has_words_over_numbers(table)
            if even < max(2, 0.9 * len(table)) or (table[0].spaced and not typed):
                continue
            plain = all(len(row.cells) == 1 for row in rows[:at])
            if at and plain and not (table[0].after_blank or typed):
                scores.setdefault(usual, (even / len(rows), 0))
        quotes = sum('"' in cell for row in table[:5] for cell in row.cells)
        scores[dialect] = (even / len(rows), -quotes)
    best = [dialect for dialect, score in scores.items() if score == max(scores.values())]
    if len(best) > 1 and best[0].delimiter != "\t":  # Text seldom has a tab.
        one, other = (repr(dialect.delimiter) for dialect in best[:2])
        raise ValueError(
            f"{name} can be read with {one} or with {other} between its cells. Choose with "
            "--delimiter."
        )
    return best[0] if best else usual
