"""Stored bytes that are read only on request."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self


@dataclass(slots=True)
class ByteRange:
    """`size` stored bytes. They are fetched, and compared with their checksums, only when read."""

    size: int
    fetch: Callable[[int, int], bytes | memoryview]
    start: int = 0

    @classmethod
    def held(cls, data: bytes) -> Self:
        """Wrap bytes that are in memory."""
        return cls(len(data), lambda start, stop: data[start:stop])

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """Return a range, or as much of it as there is. By default, return all the bytes."""
        stop = self.size if stop is None else min(stop, self.size)
        return bytes(self.fetch(self.start + start, self.start + stop)) if start < stop else b""

    def file(self) -> io.RawIOBase:
        """Return the bytes as a file."""
        return _File(self)


class _File(io.RawIOBase):
    def __init__(self, content: ByteRange) -> None:
        self._content, self._at = content, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._content.size)[whence], 0)
        return self._at

    def readable(self) -> bool:
        return True

    def read(self, size: int | None = -1) -> bytes:
        data = self._content.read(self._at, None if size is None or size < 0 else self._at + size)
        self._at += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
