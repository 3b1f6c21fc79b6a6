"""An open file to read byte ranges from, whatever storage it is in."""

import io
import os
from collections.abc import Hashable
from typing import Any, TypeAlias

from bagfile.errors import StoreError

# A `pathlib.Path`, or any object with `/`, `name`, `exists`, `mkdir`, `glob` and `open`.
AnyPath: TypeAlias = Any
Buffer: TypeAlias = bytes | memoryview


def os_file(handle: Any) -> io.FileIO | None:
    """Return the operating system's file, unless a wrapper could be changing its bytes."""
    if type(handle) in (io.BufferedReader, io.BufferedWriter):
        handle = handle.raw
    return handle if type(handle) is io.FileIO else None


class File:
    """An open file to read ranges from. One thread at a time may use it.

    Attributes:
        descriptor: The operating system's, if the bytes can be mapped or read through it.
        version: What tells the file from others that had its name, if its storage keeps that.
    """

    def __init__(self, handle: Any, path: AnyPath, version: Hashable = None) -> None:
        self._handle, self.path, self.name, self.version = handle, path, str(path), version
        raw = os_file(handle)
        self.descriptor = raw.fileno() if raw else None
        self.measure()

    def measure(self) -> None:
        """Find the size, which bounds all reads."""
        self._handle.seek(0, os.SEEK_END)
        self.size: int = self._handle.tell()

    def read(self, start: int, stop: int) -> bytes:
        """Return a range, which is short only where the file ends."""
        missing, parts = min(stop, self.size) - start, []
        while missing > 0:
            if self.descriptor is not None and hasattr(os, "pread"):
                part = os.pread(self.descriptor, missing, start)
            else:
                self._handle.seek(start)
                part = self._handle.read(missing)
            if not part:
                break
            parts.append(part)
            start, missing = start + len(part), missing - len(part)
        return b"".join(parts)

    def close(self) -> None:
        self._handle.close()


def require_version(path: AnyPath, version: Hashable, found: Hashable) -> None:
    """Raise if a file is no longer the one that was seen before, if one was."""
    if version is not None and found != version:
        raise StoreError(
            f"{path} has changed since it was opened. If it was replaced on purpose, open it again."
        )
