"""Read a text file, compressed or not, in blocks of whole lines."""

import bz2
import codecs
import contextlib
import gzip
import io
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any, TextIO

import numpy as np

from bagfile import Ints, require
from bagfile.storage import AnyPath
from granular.importing.formats._file_names import extension
from granular.importing.importer import File, Option

BLOCK = 1 << 22
MAX_ROW = 1 << 27  # In bytes. It bounds memory when a line or a quote never ends.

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


class _StreamsFile(io.RawIOBase):
    """Reads all streams of a bzip2 or xz file. Python's readers stop quietly at a damaged one."""

    def __init__(self, decompressor: Callable[[], Any], file: Any) -> None:
        self._start, self._file, self._input = decompressor, file, b""
        self._stream: Any = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while True:
            data = b""
            if not self._stream or self._stream.needs_input:
                data, self._input = self._input or self._file.read(1 << 16), b""
                if not data and self._stream:
                    raise EOFError("it ends within a stream")
                if not data:
                    return 0
            if not self._stream and not (data := data.lstrip(b"\0")):  # Zeros may pad a stream.
                continue
            self._stream = self._stream or self._start()
            output = self._stream.decompress(data, len(buffer))
            if self._stream.eof:
                self._input, self._stream = self._stream.unused_data, None
            if output:
                buffer[: len(output)] = output
                return len(output)


# For each extension: the format's name, and what opens a file of it.
_COMPRESSIONS: dict[str, tuple[str, Any]] = {
    "gz": ("gzip", gzip.open),
    "bz2": ("bzip2", lambda raw: io.BufferedReader(_StreamsFile(bz2.BZ2Decompressor, raw))),
    "xz": ("xz", lambda raw: io.BufferedReader(_StreamsFile(lzma.LZMADecompressor, raw))),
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
            raise _not_text(file.name, encoding, error) from None
        except (EOFError, zlib.error, lzma.LZMAError, OSError) as error:
            # A decompressor's OSError is bare, unlike those of a disk or a store.
            other = isinstance(error, OSError) and type(error) not in (OSError, gzip.BadGzipFile)
            if not compression or other or getattr(error, "errno", None):
                raise
            raise ValueError(f"{file.name} is not a whole {compression} file: {error}.") from None


def _not_text(origin: str, encoding: str, error: UnicodeError) -> ValueError:
    near = ""
    if isinstance(error, UnicodeDecodeError):
        near = f", near {error.object[max(error.start - 20, 0) : error.end + 10]!r}"
    return ValueError(
        f"{origin} is not {encoding} text{near}. Pass its encoding with --encoding, such as "
        "cp1252 or utf-16."
    )


class _Utf8File(io.RawIOBase):
    """Reads a text stream as UTF-8."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._output = stream, memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._output = self._output or memoryview(self._stream.read(len(buffer)).encode())
        size = min(len(buffer), len(self._output))
        buffer[:size], self._output = self._output[:size], self._output[size:]
        return size


@contextlib.contextmanager
def open_utf8(file: File, encoding: str) -> Iterator[io.BufferedReader]:
    """Open a text file as the bytes of UTF-8, past any byte-order mark. See `decoded`."""
    with open_text(file, encoding, "") as text:
        raw: Any = text.buffer if text.encoding == "utf-8-sig" else _Utf8File(text)
        stream = io.BufferedReader(raw, 1 << 16)
        while stream.peek().startswith(codecs.BOM_UTF8):
            stream.read(len(codecs.BOM_UTF8))
        yield stream


def decoded(data: bytes, origin: str) -> str:
    """Return the text of bytes from `open_utf8`, which does not check them."""
    try:
        return data.decode()
    except UnicodeError as error:
        raise _not_text(origin, "utf-8", error) from None


def read_block(stream: io.BufferedReader, file: File, columns: int = 0) -> bytes:
    """Return the next lines, or nothing at the end. Each column has a fixed cost in each block."""
    return stream.read(BLOCK * min(1 + columns // 200, 4)) + read_line(stream, file)


def read_line(stream: io.BufferedReader, file: File) -> bytes:
    """Return the rest of the line, with its LF, CRLF or CR."""
    line = bytearray()
    while ahead := stream.peek():
        end = re.search(rb"[\r\n]", ahead)
        line += stream.read(end.end() if end else len(ahead))
        if len(line) >= MAX_ROW:
            raise ValueError(f"{file.name} has a line of more than {MAX_ROW:,} bytes.")
        if end:
            line += stream.read(end[0] == b"\r" and stream.peek().startswith(b"\n"))
            break
    return bytes(line)


def find_all(data: bytes, letter: str) -> Ints:
    """Return each place of an ASCII character. Short steps stay in the processor's cache."""
    letters, step = np.frombuffer(data, np.uint8), 1 << 18
    starts = range(0, len(data) or 1, step)
    return np.concatenate(
        [np.flatnonzero(letters[at : at + step] == ord(letter)) + at for at in starts]
    )


def count_lines(data: bytes) -> int:
    """Count the line breaks."""
    count = len(find_all(data, "\n"))
    if b"\r" in data:
        after = np.frombuffer(data, np.uint8).take(find_all(data, "\r") + 1, mode="clip")
        count += int(np.count_nonzero(after != ord("\n")))
    return count
