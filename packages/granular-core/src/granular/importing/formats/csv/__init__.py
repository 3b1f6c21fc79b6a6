"""CSV and TSV: settle how each file is laid out, and cut it between rows."""

import functools
import io
import re
from collections.abc import Iterator, Sequence

from granular.importing.formats import _text_files
from granular.importing.formats._text_files import (
    ENCODING,
    count_lines,
    decoded,
    open_utf8,
    read_block,
    read_line,
)
from granular.importing.formats.csv import sniffing
from granular.importing.formats.csv.dialect import QUOTE_ADVICE, Dialect
from granular.importing.formats.csv.rows import DOUBTFUL, Header, Rows
from granular.importing.importer import Chunk, File, Importer, Option, Skipped

_MAX_CELLS = 200_000
_FIRST_BLOCK = 1 << 19  # It is decoded several times, to find the layout.
_LAST_ROWS = 3  # How many may be totals or units.


def _drop_lines(data: bytes, count: int) -> bytes:
    return b"".join(data.splitlines(keepends=True)[count:]) if count else data


def _character(option: str, value: str) -> str:
    value = {"tab": "\t", "\\t": "\t"}.get(value, value)
    if len(value) != 1 or value in "\r\n":
        raise ValueError(f"--{option} must be one character, not {value!r}.")
    return value


class _Splitter:
    """Cuts one open file into chunks. `data` holds the next lines, from number `line` on."""

    dialect: Dialect
    width: int
    regular: bool  # As for `Rows`.

    def __init__(self, file: File, stream: io.BufferedReader, quote: str | None) -> None:
        self.file, self.stream, self.quote = file, stream, quote
        self.line = 1
        self.data = stream.read(min(_FIRST_BLOCK, _text_files.BLOCK)) + read_line(stream, file)
        self.notes: dict[str, str] = {}
        self.quoted = False  # Whether the quotes of a TSV file are known to enclose cells.
        if "\0" in self.text[:4]:
            raise ValueError(
                f"{file.name} is not text. If it is UTF-16, pass --encoding utf-16-le or -be."
            )

    @property
    def text(self) -> str:
        return decoded(self.data, self.file.name)

    def _where(self, place: int) -> str:
        return f"{self.file.name}, line {self.line + count_lines(self.text[:place].encode())}"

    def _skip_to(self, line: int) -> None:
        self.line, self.data = line, _drop_lines(self.data, line - self.line)

    def _dialect(self, delimiter: str) -> Dialect:
        dialect = Dialect(delimiter, '"' if self.quote is None else self.quote)
        if self._is_unsure(dialect) and dialect.stray_quote(self.text) is not None:
            return Dialect(delimiter, "")
        return dialect

    def _is_unsure(self, dialect: Dialect) -> bool:
        """Some programs quote the cells of a TSV file, and others write quotes as plain text."""
        return self.quote is None and dialect.delimiter == "\t" and b'"' in self.data

    def _finish_block(self) -> None:
        """Make the lines whole rows. The first quotes of a TSV file decide what its quotes are."""
        if not self._is_unsure(self.dialect):
            self._finish_row()
            return
        self.dialect = self.dialect._replace(quote='"')
        is_regular = self.dialect.count_quotes(self.data) is not None
        if is_regular or (stray := self.dialect.stray_quote(self.text)) is None:
            self._finish_row()
            if not (self.quoted or sniffing.quotes_enclose(self.text, self.dialect, self.width)):
                raise ValueError(
                    f"{self._where(self.text.index(self.dialect.quote))}: the quotes may enclose "
                    "a cell, or be part of its text. Pass --quote none to keep them, or "
                    "--quote '\"' to remove them."
                )
            self.quoted = True
        elif self.quoted:
            raise ValueError(
                f"{self._where(stray)} has a stray quote, but earlier quotes enclose cells. "
                "Pass --quote none if they are all plain text, or else --quote '\"'."
            )
        else:
            self.quote, self.dialect = "", self.dialect._replace(quote="")
            self._finish_row()
            self.notes["unquoted"] = (
                f"Quotes are kept as text, since {self._where(stray)} has a stray one. "
                "If others enclose cells, pass --quote '\"'."
            )

    def _finish_row(self) -> None:
        """Extend the lines until they do not end inside quotes."""
        quotes = self.dialect.count_quotes(self.data)
        self.regular = quotes is not None
        if self.dialect.open_quote(self.text) is None if quotes is None else quotes % 2 == 0:
            return
        more, name = io.BytesIO(), self.file.name
        while more.tell() < _text_files.MAX_ROW and (rest := read_line(self.stream, self.file)):
            more.write(rest)
            if self.dialect.open_quote(f"{self.dialect.quote} {decoded(rest, name)}") is None:
                self.data += more.getvalue()
                self.regular = self.dialect.count_quotes(self.data) is not None
                return
        opened = self.dialect.open_quote(self.text) or 0
        raise ValueError(f"{self._where(opened)}: a quote is never closed. {QUOTE_ADVICE}.")

    def _refuse_wide_header(self, delimiter: str | None) -> None:
        """Stop before sniffing, which takes long for a row of very many cells."""
        first = self.text.partition("\n")[0].partition("\r")[0]
        if '"' not in first and max(map(first.count, delimiter or ",;\t|")) >= _MAX_CELLS:
            raise ValueError(
                f"The first row of {self.file.name} has more than {_MAX_CELLS:,} cells. Save fewer "
                "columns, or put them into one array."
            )

    def _find_dialect(self, usual: str, delimiter: str | None, header: int | None) -> None:
        """Take the user's delimiter, or that of Excel's `sep=;` line, or else the best guess."""
        if hint := re.match(r'"?sep=([^\r\n])"?[,;\t]*(?=[\r\n])', self.text, re.IGNORECASE):
            delimiter, self.data = delimiter or hint[1], self.text[hint.end() :].encode()
        if delimiter:
            self.dialect = self._dialect(delimiter)
        else:
            dialects = [self._dialect(each) for each in dict.fromkeys(usual + "\t;,|")]
            text = _drop_lines(self.data, (header or 1) - 1).decode()
            self.dialect = sniffing.find_dialect(self.file.name, text, dialects, header is None)
            if self.dialect.delimiter != usual:
                self.notes["delimiter"] = (
                    f"The cells of {self.file.name} are split at {self.dialect.delimiter!r}. "
                    "For another character, pass --delimiter."
                )
        if self.dialect.delimiter == self.dialect.quote:
            raise ValueError("--delimiter and --quote must differ.")

    def _find_top(self, rows: list[sniffing.Row], header: int | None) -> list[sniffing.Row]:
        """Return the first rows of the table, from its header on."""
        if not header:
            at = sniffing.find_header(rows) if header is None else 0
            if at and sniffing.may_be_header(rows[at - 1], rows[at:]):
                title, top = rows[at - 1].line, rows[at].line
                raise ValueError(
                    f"{self.file.name}, line {title} may be a title, or a header that names only "
                    f"one column. Pass --header {top} if it is a title, or else --header {title}."
                )
            return rows[at:]
        table = sniffing.sample(_drop_lines(self.data, header - 1).decode(), self.dialect, header)
        if not table or table[0].line != header:
            raise ValueError(
                f"--header names line {header}, but {self.file.name} has no row there."
            )
        return table

    def _read_header(self, table: list[sniffing.Row], header: int | None) -> list[str]:
        """Return the columns' names, and move on to the first row of data."""
        name, top = self.file.name, table[0]
        if header is None and top.extent > 1 and all(cell[:1] == " " for cell in top.cells[1:]):
            self.dialect = self.dialect._replace(spaces=True)
            self.notes["spaces"] = (
                f"The cells of {name} are split at {self.dialect.delimiter + ' '!r}, as its header "
                f"is. If the spaces belong to the cells, pass --header {top.line}."
            )
        if header is None and sniffing.is_odd_header(table):
            raise ValueError(
                f"{name}, line {top.line} looks more like data or a title than a header. If it is "
                f"the header, pass --header {top.line}. If there is none, pass --header 0."
            )
        self._skip_to(top.line)
        self.width = len(top.cells)
        # A program that quotes the header quotes the cells too.
        quoted = re.match(rb'(?:(?:"[^"\t\r\n]*")?\t)*"[^"\t\r\n]*"[\r\n]', self.data)
        self.quoted = bool(quoted and header != 0 and self.dialect.quote)
        self._finish_block()
        if header == 0:
            return [f"column_{at + 1}" for at in range(len(top.cells))]
        _, names = next(
            Rows(name, self.line, self.data, self.dialect, Header([])).numbered(self.text)
        )
        if names is None:
            raise ValueError(f"{self._where(0)}: a quote is out of place. {QUOTE_ADVICE}.")
        self._skip_to(self.line + 1 + count_lines(" ".join(names).encode()))
        return names

    def _doubtful_rows(self, body: list[sniffing.Row], end: int) -> dict[int, str]:
        """Find totals and units: below the header, and in a last chunk above the line `end`."""
        found = {}
        has_first = body and self.line <= body[0].line <= end
        if has_first and sniffing.doubtful_kind(body[0], body) == "units":
            found[body[0].line] = "units"
        if not self.stream.peek().strip(b' \t\r\n"' + self.dialect.delimiter.encode()):
            cut = len(self.data) > _FIRST_BLOCK
            lines = self.data[-_FIRST_BLOCK:].splitlines(keepends=True)[cut:][-100:]
            tail = b"".join(lines)
            text, first = decoded(tail, self.file.name), end - count_lines(tail)
            rows = [
                row
                for at, line in enumerate(io.StringIO(text, newline=""), first)
                for row in sniffing.sample(line, self.dialect, at)
            ]
            for row in reversed(rows[-_LAST_ROWS:]):
                body = [each for each in body if each.line < row.line]
                if not (kind := sniffing.doubtful_kind(row, body)):
                    break
                found[row.line] = kind
        return found

    def chunks(
        self, usual: str, delimiter: str | None, header: int | None, kept: frozenset[str]
    ) -> Iterator[Chunk | Skipped]:
        """Yield what is skipped above the header, and then the rows."""
        name = self.file.name
        self._refuse_wide_header(delimiter)
        self._find_dialect(usual, delimiter, header)
        if not (rows := sniffing.sample(self.text, self.dialect)):
            if any(
                block.strip() for block in iter(lambda: read_block(self.stream, self.file), b"")
            ):
                raise ValueError(f"{name} starts with too many blank rows. Remove them.")
            yield Skipped(name, "it is empty")
            return
        table = self._find_top(rows, header)
        if table[0].line > rows[0].line:
            title = self.dialect.delimiter.join(rows[0].cells[: rows[0].extent])
            remedy = f". If that is the header, pass --header {rows[0].line}" if not header else ""
            yield Skipped(f"{name}, above line {table[0].line}", f"a title, {title[:60]!r}{remedy}")
        names = self._read_header(table, header)
        top = Header(names, header != 0 and sniffing.has_words_over_numbers(table), kept)
        while True:
            end = self.line + count_lines(self.data)
            doubtful = self._doubtful_rows(table[header != 0 :], end)
            part = Rows(
                name,
                self.line,
                self.data,
                self.dialect,
                top,
                self.regular,
                dict(self.notes),
                doubtful,
            )
            yield Chunk(
                part.read,
                name,
                locate=part.locate,
                text=True,
                point_may_group=self.dialect.delimiter not in (",", usual),
                threads=True,
            )
            self.line, self.data = end, read_block(self.stream, self.file, self.width)
            if not self.data:
                return
            self._finish_block()


def _split(
    usual: str,
    files: Sequence[File],
    encoding: str = "utf-8",
    delimiter: str | None = None,
    quote: str | None = None,
    header: int | None = None,
    keep_rows: Sequence[str] = (),
) -> Iterator[Chunk | Skipped]:
    kept = frozenset([keep_rows] if isinstance(keep_rows, str) else keep_rows)
    if unknown := kept - DOUBTFUL.keys():
        raise ValueError(f"--keep-rows takes {', '.join(DOUBTFUL)}, not {min(unknown)!r}.")
    if header is not None and (type(header) is not int or header < 0):
        raise ValueError(f"--header must be a line's number, or 0 for none, not {header!r}.")
    if delimiter is not None:
        delimiter = _character("delimiter", delimiter)
    if quote is not None:
        quote = "" if quote == "none" else _character("quote", quote)
    for file in files:
        with open_utf8(file, encoding) as stream:
            yield from _Splitter(file, stream, quote).chunks(usual, delimiter, header, kept)


_OPTIONS = [
    ENCODING,
    Option("delimiter", "the character between cells, or 'tab' (default: from the first lines)"),
    Option(
        "quote", "the character around cells, or 'none' (default: \"; in a TSV, if it is clear)"
    ),
    Option("header", "the header's line, or 0 if there is none (default: below any title)", int),
    Option("keep_rows", f"read such rows as data: {', '.join(DOUBTFUL)}; may be repeated", list),
]

CSV = Importer(
    "csv",
    claims=lambda path: _text_files.suffix(path) == "csv",
    split=functools.partial(_split, ","),
    options=_OPTIONS,
)
TSV = Importer(
    "tsv",
    claims=lambda path: _text_files.suffix(path) in ("tsv", "tab"),
    split=functools.partial(_split, "\t"),
    options=_OPTIONS,
)
