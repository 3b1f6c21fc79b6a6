"""Read a text file, compressed or not, in blocks of whole lines."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import zlib
from collections.abc import Iterator
from typing import Any, TextIO

from bagfile import require
from bagfile.storage import AnyPath
from granular.importing.formats._file_names import extension
from granular.importing.importer import File, Option

BLOCK = 1 << 19
MAX_ROW = 1 << 27  # In characters. It bounds memory when a line or a quote never ends.

ENCODING = Option("encoding", "the text's encoding, such as cp1252 or utf-16 (default: utf-8)")


class ZstdFile(io.RawIOBase):
    """Reads all frames of a file. zstandard's own reader takes a cut file for a shorter one."""

    def __init__(self, file: Any) -> None:
        self._library = require("zstandard", "import .zst files")
        self._decompressor = self._library.ZstdDecompressor(max_window_size=1 << 31)
        self._file, self._input, self._output = file, b"", memoryview(b"")
        self._frame: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._output:
            # A byte can stand for 32 KiB, so small reads bound the memory.
            if not (data := self._input or self._file.read(4096)):
                if self._frame:
                    raise EOFError("it ends within a frame")
                return 0
            self._frame = self._frame or self._decompressor.decompressobj()
            try:
                self._input, self._output = b"", memoryview(self._frame.decompress(data))
            except self._library.ZstdError as error:
                raise OSError(str(error)) from None
            if self._frame.eof:
                self._input, self._frame = self._frame.unused_data, None
        size = min(len(buffer), len(self._output))
        buffer[:size], self._output = self._output[:size], self._output[size:]
        return size


# For each extension: the format's name, and what opens a file of it.
_COMPRESSIONS: dict[str, tuple[str, Any]] = {
    "gz": ("gzip", gzip.open),
    "bz2": ("bzip2", bz2.open),
    "xz": ("xz", lzma.open),
    **dict.fromkeys(["zst", "zstd"], ("Zstandard", lambda raw: io.BufferedReader(ZstdFile(raw)))),
}


def suffix(path: AnyPath) -> str:
    """Return a file's extension in lower case, before that of any compression."""
    name = str(path.name)
    return extension(name.rpartition(".")[0] if extension(name) in _COMPRESSIONS else name)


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
        compression, decompress = _COMPRESSIONS.get(extension(file.name), ("", None))
        if decompress:
            stream = decompress(stream)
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
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            # A decompressor's OSError is bare, unlike those of a disk or a store.
            other = isinstance(error, OSError) and type(error) not in (OSError, gzip.BadGzipFile)
            if not compression or other or getattr(error, "errno", None):
                raise
            raise ValueError(f"{file.name} is not a whole {compression} file: {error}.") from None


def read_block(stream: TextIO, file: File) -> str:
    """Return the next lines, or nothing at the end."""
    return stream.read(BLOCK) + read_line(stream, file)


def read_line(stream: TextIO, file: File) -> str:
    """Return the rest of the line."""
    line = stream.readline(MAX_ROW)
    if len(line) == MAX_ROW:
        raise ValueError(f"{file.name} has a line of more than {MAX_ROW:,} characters.")
    return line
