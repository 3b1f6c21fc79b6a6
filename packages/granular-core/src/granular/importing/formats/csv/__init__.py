"""CSV and TSV: settle how each file is laid out, and cut it between rows."""

import functools
import io
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import TextIO

from granular.importing.formats import _text_files
from granular.importing.formats._text_files import ENCODING, open_text, read_block, read_line
from granular.importing.formats.csv import sniffing
from granular.importing.formats.csv.rows import QUOTE_ADVICE, Dialect, Rows
from granular.importing.importer import Chunk, ColumnName, File, Importer, Option, Skipped, distinct

_MAX_CELLS = 200_000


def _count_lines(text: str) -> int:
    return text.count("\n") + ("\r" in text and len(re.findall("\r(?!\n)", text)))


def _drop_lines(text: str, count: int) -> str:
    return "".join(itertools.islice(io.StringIO(text, newline=""), count, None))


def _character(option: str, value: str) -> str:
    value = {"tab": "\t", "\\t": "\t"}.get(value, value)
    if len(value) != 1 or value in "\r\n":
        raise ValueError(f"--{option} must be one character, not {value!r}.")
    return value


class _Splitter:
    """Cuts one open file into chunks. `text` holds the next lines, from number `line` on."""

    dialect: Dialect

    def __init__(self, file: File, stream: TextIO, quote: str | None) -> None:
        self.file, self.stream, self.quote = file, stream, quote
        self.line, self.text = 1, read_block(stream, file).removeprefix("\ufeff")
        self.notes: dict[str, str] = {}
        if "\0" in self.text[:4]:
            raise ValueError(
                f"{file.name} is not text. If it is UTF-16, pass --encoding utf-16-le or -be."
            )

    def _where(self, place: int) -> str:
        return f"{self.file.name}, line {self.line + _count_lines(self.text[:place])}"

    def _skip_to(self, line: int) -> None:
        self.line, self.text = line, _drop_lines(self.text, line - self.line)

    def _dialect(self, delimiter: str) -> Dialect:
        dialect = Dialect(delimiter, '"' if self.quote is None else self.quote)
        if self._is_unsure(dialect) and dialect.stray_quote(self.text) is not None:
            return Dialect(delimiter, "")
        return dialect

    def _is_unsure(self, dialect: Dialect) -> bool:
        """Some programs quote the cells of a TSV file, and others write quotes as plain text."""
        return self.quote is None and dialect.delimiter == "\t" and '"' in self.text

    def _settle_quotes(self) -> None:
        """Decide at a TSV file's first quotes whether they are text, and hold the rest to that."""
        if not self._is_unsure(self.dialect):
            return
        self.dialect = self.dialect._replace(quote='"')
        if (stray := self.dialect.stray_quote(self.text)) is None:
            self.notes.setdefault(
                "quoted",
                f"Quotes enclose cells, as at {self._where(self.text.index(self.dialect.quote))}, "
                "and are removed. If they are part of the text, pass --quote none.",
            )
        elif "quoted" in self.notes:
            raise ValueError(
                f"{self._where(stray)} has a stray quote, but earlier quotes enclose cells. "
                "Pass --quote none if they are all plain text, or else --quote '\"'."
            )
        else:
            self.quote, self.dialect = "", self.dialect._replace(quote="")
            self.notes["unquoted"] = (
                f"Quotes are kept as text, since {self._where(stray)} has a stray one. "
                "If others enclose cells, pass --quote '\"'."
            )

    def _finish_row(self) -> None:
        """Extend the text until it does not end inside quotes."""
        self._settle_quotes()
        if (opened := self.dialect.open_quote(self.text)) is None:
            return
        more = io.StringIO(newline="")
        while more.tell() < _text_files.MAX_ROW and (rest := read_line(self.stream, self.file)):
            more.write(rest)
            if self.dialect.open_quote(f"{self.dialect.quote} {rest}") is None:
                self.text += more.getvalue()
                return
        raise ValueError(f"{self._where(opened)}: a quote is never closed. {QUOTE_ADVICE}")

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
            delimiter, self.text = delimiter or hint[1], self.text[hint.end() :]
        if delimiter:
            self.dialect = self._dialect(delimiter)
        else:
            dialects = [self._dialect(each) for each in dict.fromkeys(usual + "\t;,|")]
            text = _drop_lines(self.text, (header or 1) - 1)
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
        table = sniffing.sample(_drop_lines(self.text, header - 1), self.dialect, header)
        if not table or table[0].line != header:
            raise ValueError(
                f"--header names line {header}, but {self.file.name} has no row there."
            )
        return table

    def _read_header(self, table: list[sniffing.Row], header: int | None) -> list[ColumnName]:
        """Return the columns' names, and move on to the first row of data."""
        name, top = self.file.name, table[0]
        if header is None and top.extent > 1 and all(cell[:1] == " " for cell in top.cells[1:]):
            self.dialect = self.dialect._replace(spaces=True)
            self.notes["spaces"] = (
                f"Spaces after {self.dialect.delimiter!r} are removed, since the header of {name} "
                f"has them too. To keep them, pass --header {top.line}."
            )
        if header is None and sniffing.is_odd_header(table):
            raise ValueError(
                f"{name}, line {top.line} looks more like data or a title than a header. If it is "
                f"the header, pass --header {top.line}. If there is none, pass --header 0."
            )
        self._skip_to(top.line)
        self._finish_row()
        if header == 0:
            return [f"column_{at + 1}" for at in range(len(top.cells))]
        _, names = next(Rows(name, self.line, "", self.dialect, [], {}).numbered(self.text))
        self._skip_to(self.line + 1 + sum(map(_count_lines, names)))
        return distinct(names)

    def chunks(
        self, usual: str, delimiter: str | None, header: int | None
    ) -> Iterator[Chunk | Skipped]:
        """Yield what is skipped above the header, and then the rows."""
        name = self.file.name
        self._refuse_wide_header(delimiter)
        self._find_dialect(usual, delimiter, header)
        if not (rows := sniffing.sample(self.text, self.dialect)):
            if any(block.strip() for block in iter(lambda: read_block(self.stream, self.file), "")):
                raise ValueError(f"{name} starts with too many blank rows. Remove them.")
            yield Skipped(name, "it is empty")
            return
        table = self._find_top(rows, header)
        if table[0].line > rows[0].line:
            title = self.dialect.delimiter.join(rows[0].cells[: rows[0].extent])
            remedy = f". If that is the header, pass --header {rows[0].line}" if not header else ""
            yield Skipped(f"{name}, above line {table[0].line}", f"a title, {title[:60]!r}{remedy}")
        names = self._read_header(table, header)
        while True:
            part = Rows(name, self.line, self.text, self.dialect, names, dict(self.notes))
            yield Chunk(
                part.read,
                name,
                locate=part.locate,
                text=True,
                point_may_group=self.dialect.delimiter not in (",", usual),
            )
            self.line += _count_lines(self.text)
            self.text = read_block(self.stream, self.file)
            if not self.text:
                return
            self._finish_row()


def _split(
    usual: str,
    files: Sequence[File],
    encoding: str = "utf-8",
    delimiter: str | None = None,
    quote: str | None = None,
    header: int | None = None,
) -> Iterator[Chunk | Skipped]:
    if header is not None and (type(header) is not int or header < 0):
        raise ValueError(f"--header must be a line's number, or 0 for none, not {header!r}.")
    if delimiter is not None:
        delimiter = _character("delimiter", delimiter)
    if quote is not None:
        quote = "" if quote == "none" else _character("quote", quote)
    for file in files:
        with open_text(file, encoding, "") as stream:
            yield from _Splitter(file, stream, quote).chunks(usual, delimiter, header)


_OPTIONS = [
    ENCODING,
    Option("delimiter", "the character between cells, or 'tab' (default: from the first lines)"),
    Option("quote", "the character around cells, or 'none' (default: \", unless a TSV has strays)"),
    Option("header", "the header's line, or 0 if there is none (default: below any title)", int),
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
