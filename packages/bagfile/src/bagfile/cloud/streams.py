"""Objects as binary files, for code that calls `open` on a path."""

import io
import os
import pathlib
import tempfile
from typing import Any, Self

from bagfile.cloud.client.operations import Version
from bagfile.storage.files import AnyPath, File


class Download(io.RawIOBase):
    """One version of an object, as a file. `head` is its first bytes, if they are known."""

    def __init__(self, path: AnyPath, version: Version, head: bytes = b"") -> None:
        self.path, self.version, self._head, self._at = path, version, head, 0

    def as_file(self) -> File:
        return File(self, self.path, self.version)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.version.size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        start, end = self._at, self.version.size
        stop = end if size is None or size < 0 else min(start + size, end)
        known = stop <= len(self._head)
        data = self._head[start:stop] if known else self.path.read_range(start, stop, self.version)
        self._at += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


class UploadOnClose:
    """Collects bytes in a local file, so that the upload can be retried. Only `close` stores."""

    def __init__(self, path: AnyPath, exclusive: bool) -> None:
        self._path, self._exclusive, self._folder = path, exclusive, tempfile.TemporaryDirectory()
        self._local = pathlib.Path(self._folder.name, "upload")
        self._file = self._local.open("wb")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def close(self) -> None:
        if not self._file.closed:
            with self._folder:
                self._file.close()
                self._path.put(self._local, exclusive=self._exclusive)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            with self._folder:
                self._file.close()
        self.close()
