"""Read a text file, gzipped or not, in blocks of whole lines."""

import codecs
import contextlib
import gzip
import io
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

from bagfile.storage import AnyPath
from granular.importing.formats._file_names import extension
from granular.importing.importer import File, Option

BLOCK = 1 << 19
MAX_ROW = 1 << 27  # In characters. It bounds memory when a line or a quote never ends.

ENCODING = Option("encoding", "the text's encoding, such as cp1252 or utf-16 (default: utf-8)")


def suffix(path: AnyPath) -> str:
    """Return a file's extension in lower case, before any `.gz`."""
    return extension(str(path.name).lower().removesuffix(".gz"))


def decode_text(content: bytes, encoding: str, origin: str) -> str:
    """Return a file's text, without a byte-order mark."""
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except LookupError:
        raise ValueError(f"--encoding names {encoding!r}, which is no text encoding.") from None
    except UnicodeError as error:
        raise ValueError(
            f"{origin} is not {encoding} text ({error}). Pass its encoding with --encoding."
        ) from None


@contextlib.contextmanager
def open_text(file: File, encoding: str, newline: str | None) -> Iterator[TextIO]:
    """Open a file, and explain the errors that reading it raises."""
    try:
        name = codecs.lookup(encoding).name
        "".encode(encoding)
    except LookupError:
        raise ValueError(f"--encoding names {encoding!r}, which is no text encoding.") from None
    with file.path.open("rb") as raw:
        # Each read of a URL is a request.
        stream: Any = io.BufferedReader(raw, 1 << 22) if isinstance(raw, io.RawIOBase) else raw
        if file.name.lower().endswith(".gz"):
            stream = gzip.GzipFile(fileobj=stream)
        try:
            yield io.TextIOWrapper(
                stream, "utf-8-sig" if name == "utf-8" else name, newline=newline
            )
        except UnicodeError as error:
            near = ""
            if isinstance(error, UnicodeDecodeError):
                near = f", near {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
            raise ValueError(
                f"{file.name} is not {encoding} text{near}. Pass its encoding with --encoding, "
                "such as cp1252 or utf-16."
            ) from None
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise ValueError(f"{file.name} is not a whole gzip file: {error}.") from None


def read_block(stream: TextIO, file: File) -> str:
    """Return the next lines, or nothing at the end."""
    return stream.read(BLOCK) + read_line(stream, file)


def read_line(stream: TextIO, file: File) -> str:
    """Return the rest of the line."""
    line = stream.readline(MAX_ROW)
    if len(line) == MAX_ROW:
        raise ValueError(f"{file.name} has a line of more than {MAX_ROW:,} characters.")
    return line
