"""CSV and TSV. Python's `csv` module parses; this cuts files between rows, and checks the rows."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TextIO

from granular.importing.formats import headers
from granular.importing.formats.textfiles import (
    ENCODING,
    MAX_ROW,
    open_text,
    read_block,
    read_line,
    suffix,
)
from granular.importing.importer import (
    Chunk,
    File,
    Importer,
    Name,
    Noted,
    Option,
    Skipped,
    distinct,
)

# The module gives "" for an empty cell, quoted or not. So the quotes make way for this, which no
# decoded text has.
_EMPTY = "\ud800"
_BLANK = " \t" + _EMPTY
_QUOTES = "Repair it or, if quotes are plain text in this file, pass --quote none."


def _count_lines(text: str) -> int:
    return text.count("\n") + ("\r" in text and text.count("\r") - text.count("\r\n"))


def _allow_long_cells() -> None:
    csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_ROW))


def _cell_start(dialect: dict[str, Any]) -> str:
    """Return a pattern that matches just after a quote that is first in its cell."""
    delimiter, quote = re.escape(dialect["delimiter"]), re.escape(dialect["quotechar"])
    first = rf"(?<![^{delimiter}\r\n]{quote})"
    return rf"(?:{first}|(?<={delimiter} {quote}))" if dialect["skipinitialspace"] else first


@dataclass
class _Rows:
    name: str
    first: int
    text: str
    dialect: dict[str, Any]
    header: list[Name]

    def _parse(self, text: str) -> Iterator[tuple[int, list[str]]]:
        _allow_long_cells()
        reader = csv.reader(io.StringIO(text, newline=""), strict=True, **self.dialect)
        line = self.first
        try:
            for cells in reader:
                yield line, cells
                line = self.first + reader.line_num
        except csv.Error as error:
            raise ValueError(
                f"{self.name}, line {line}: a quote is out of place ({error}). {_QUOTES}"
            ) from None

    def _rows(self, notes: dict[str, str]) -> tuple[list[int], list[list[str]], bool]:
        """Return each row's line and cells, and whether any cell has the mark for `""`."""
        text, marks, width = self.text, 0, len(self.header)
        if quote := self.dialect["quotechar"]:
            start, end = _cell_start(self.dialect), re.escape(self.dialect["delimiter"])
            pattern = rf"{re.escape(quote)}{start}{re.escape(quote)}(?![^{end}\r\n])"
            text, marks = re.subn(pattern, _EMPTY, text)
        lines, rows = [], []
        # Many TSV files have no quoting, and two stray quotes would swallow the rows between them.
        wary = quote and self.dialect["delimiter"] == "\t" and quote in text
        for line, cells in self._parse(text):
            if wary and any("\n" in cell and "\t" in cell for cell in cells):
                notes.setdefault(
                    "quotes",
                    f"At {self.name}, line {line}, quotes join several lines with tabs into one "
                    "cell. If they are rows, pass --quote none.",
                )
            usual = len(cells) == width and cells[0].strip(_BLANK)
            if usual or self._fit(line, cells, notes):
                lines.append(line)
                rows.append(cells)
        return lines, rows, marks > 0

    def _fit(self, line: int, cells: list[str], notes: dict[str, str]) -> bool:
        """Give a row the header's width, or return False if it is blank."""
        where, width = f"{self.name}, line {line}", len(self.header)
        filled = [bool(cell.strip(_BLANK)) for cell in cells]
        if not any(filled) and not (width == 1 == len(cells)):
            if len(cells) > 1 or width == 1:
                notes.setdefault("blank", f"Rows with no value are left out, as at {where}.")
            return False
        if any(filled[width:]):
            raise ValueError(
                f"{where} has {len(cells)} cells, but the header has {width}. Put quotes around a "
                f"cell that holds {self.dialect['delimiter']!r}, or see --delimiter and --header."
            )
        if len(cells) < width:
            notes.setdefault("short", f"Short rows end in missing values, as at {where}.")
        cells[:] = cells[:width] + [""] * (width - len(cells))
        return True

    def read(self) -> Noted:
        table = Noted()
        _, rows, marked = self._rows(table.notes)
        columns = zip(*rows, strict=True) if rows else [()] * len(self.header)
        quote = self.dialect["quotechar"]
        for name, cells in zip(self.header, columns, strict=True):
            if marked:  # Inside a longer cell, the two quotes stood for one.
                table[name] = [
                    "" if c == _EMPTY else c.replace(_EMPTY, quote) or None for c in cells
                ]
            else:
                table[name] = [cell or None for cell in cells] if "" in cells else cells
        return table

    @functools.cached_property
    def _lines(self) -> list[int]:
        return self._rows({})[0] or [self.first]

    def locate(self, row: int) -> str:
        return f"{self.name}, line {self._lines[row]}"


def _finish_row(text: str, line: int, stream: TextIO, file: File, dialect: dict[str, Any]) -> str:
    """Extend a block, which starts on this line, until it does not end inside quotes."""
    if not dialect["quotechar"]:
        return text
    q, start = re.escape(dialect["quotechar"]), _cell_start(dialect)
    closed = re.compile(
        rf"(?:[^{q}]*+{q}(?:{start}(?:[^{q}]++|{q}{q})*+{q}|(?!{start})))*+[^{q}]*+"
    )

    def open_quote(text: str) -> int | None:
        match = closed.match(text)
        return match.end() if match and match.end() < len(text) else None

    if (opened := open_quote(text)) is None:
        return text
    more = io.StringIO(newline="")
    while more.tell() < MAX_ROW and (rest := read_line(stream, file)):
        more.write(rest)
        if open_quote(dialect["quotechar"] + " " + rest) is None:
            return text + more.getvalue()
    line += _count_lines(text[:opened])
    raise ValueError(f"{file.name}, line {line}: a quote is never closed. {_QUOTES}")


def _character(option: str, value: str) -> str:
    value = {"tab": "\t", "\\t": "\t"}.get(value, value)
    if len(value) != 1 or value in "\r\n":
        raise ValueError(f"--{option} must be one character, not {value!r}.")
    return value


def _split_file(
    file: File, stream: TextIO, usual: str, delimiter: str | None, quote: str, header: int | None
) -> Iterator[Chunk | Skipped]:
    text = read_block(stream, file).removeprefix("\ufeff")
    if "\0" in text[:4]:
        raise ValueError(
            f"{file.name} is not text. If it is UTF-16, pass --encoding utf-16-le or -be."
        )
    dialect: dict[str, Any] = {"quotechar": None, "quoting": csv.QUOTE_NONE}
    if quote != "none":
        dialect = {"quotechar": _character("quote", quote)}
    if hint := re.match(r'"?sep=([^\r\n])"?[,;\t]*(?=[\r\n])', text, re.IGNORECASE):
        delimiter, text = delimiter or hint[1], text[hint.end() :]
    delimiter = delimiter or headers.find_delimiter(text, usual, dialect, header)
    dialect |= {"delimiter": _character("delimiter", delimiter), "skipinitialspace": False}
    rows = headers.sample(text, dialect)
    if not rows:
        if any(block.strip() for block in iter(lambda: read_block(stream, file), "")):
            raise ValueError(f"{file.name} starts with too many blank rows. Remove them.")
        yield Skipped(file.name, "it is empty")
        return
    top = rows[headers.find_header(rows)] if header is None else rows[0]
    if header:
        below = "".join(itertools.islice(io.StringIO(text, newline=""), header - 1, None))
        if not (found := headers.sample(below, dialect)) or found[0].line != 1:
            raise ValueError(f"--header names line {header}, but {file.name} has no row there.")
        top = found[0]._replace(line=header)
    if top.line > rows[0].line:
        title = dialect["delimiter"].join(rows[0].cells[: rows[0].extent])
        yield Skipped(
            f"{file.name}, above line {top.line}", f"a title, {title[:60]!r} (see --header)"
        )
    if header is None and top.extent > 1 and all(cell[:1] == " " for cell in top.cells[1:]):
        dialect["skipinitialspace"] = True
        yield Skipped(f"{file.name}, spaces after {delimiter!r}", "the header has them too")
    line = top.line
    text = "".join(itertools.islice(io.StringIO(text, newline=""), line - 1, None))
    text = _finish_row(text, line, stream, file, dialect)
    names = [f"column_{at + 1}" for at in range(len(top.cells))]
    if header != 0:
        _, names = next(_Rows(file.name, line, "", dialect, [])._parse(text))
        lines = io.StringIO(text, newline="")
        next(reader := csv.reader(lines, **dialect))
        line, text = line + reader.line_num, lines.read()
        if header is None and headers.has_numbers(top):
            reason = "it is the header, though it has numbers. If it is data, pass --header 0"
            yield Skipped(f"{file.name}, line {top.line}", reason)
    while True:
        part = _Rows(file.name, line, text, dialect, distinct(names))
        yield Chunk(part.read, file.name, locate=part.locate, text=True)
        line += _count_lines(text)
        if not (text := _finish_row(read_block(stream, file), line, stream, file, dialect)):
            return


def _split(
    usual: str,
    files: Sequence[File],
    encoding: str = "utf-8",
    delimiter: str | None = None,
    quote: str = '"',
    header: int | None = None,
) -> Iterator[Chunk | Skipped]:
    if header is not None and (type(header) is not int or header < 0):
        raise ValueError(f"--header must be a line's number, or 0 for none, not {header!r}.")
    _allow_long_cells()
    for file in files:
        with open_text(file, encoding, "") as stream:
            yield from _split_file(file, stream, usual, delimiter, quote, header)


_OPTIONS = [
    ENCODING,
    Option("delimiter", "the character between cells, or 'tab' (default: from the first lines)"),
    Option("quote", "the character around cells, or 'none' (default: \")"),
    Option("header", "the header's line, or 0 if there is none (default: below any title)", int),
]

IMPORTERS = [
    Importer(
        "csv",
        claims=lambda path: suffix(path) == "csv",
        split=functools.partial(_split, ","),
        options=_OPTIONS,
    ),
    Importer(
        "tsv",
        claims=lambda path: suffix(path) in ("tsv", "tab"),
        split=functools.partial(_split, "\t"),
        options=_OPTIONS,
    ),
]
