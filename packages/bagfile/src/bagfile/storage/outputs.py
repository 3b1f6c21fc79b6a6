"""Files that a writer extends: on a local disk, through a path object, or in memory."""

import abc
import contextlib
import errno
import io
import os
import pathlib
import sys
import threading
import weakref

from bagfile.errors import BagLockedError
from bagfile.storage import filesystem
from bagfile.storage.concurrency import after_fork
from bagfile.storage.files import AnyPath, Buffer


class Output(abc.ABC):
    """A file that is being written."""

    @abc.abstractmethod
    def write(self, data: Buffer, offset: int) -> None: ...

    def sync(self) -> None:  # noqa: B027
        """Make what was written durable, as far as this kind of file can be."""

    def close(self) -> None:  # noqa: B027
        """Let go of the file."""


_SYNC_AHEAD = 4 << 20
_open_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_inherited() -> None:
    """Keep a forked child from holding its parent's locks after the parent has died."""
    for file in list(_open_files):
        file.close()


after_fork(_close_inherited)


def _sync_quietly(path: pathlib.Path) -> None:
    # With a descriptor of its own, this leaves any error for the writer's sync to report.
    with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
        os.fsync(file.fileno())


class LocalOutput(Output):
    """A local file. Writes name their offset, so repeating one after a failure is harmless."""

    def __init__(self, path: pathlib.Path) -> None:
        self.path = path
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._file = io.FileIO(os.open(path, flags, 0o666), "r+")
        self.descriptor = self._file.fileno()  # Valid until `close`, and not after a fork.
        self._sync_at = self.size + _SYNC_AHEAD
        self._syncer: threading.Thread | None = None
        self.locked = False
        _open_files.add(self._file)

    @property
    def size(self) -> int:
        return os.fstat(self._file.fileno()).st_size

    def write(self, data: Buffer, offset: int) -> None:
        try:
            if sys.platform == "win32":
                self._file.seek(offset)
                done = self._file.write(data)
            else:
                done = os.pwrite(self._file.fileno(), data, offset)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None
        if done != len(data):
            self.write(memoryview(data)[done:], offset + done)
        elif offset > self._sync_at:
            self.sync_ahead(offset)

    def sync_ahead(self, offset: int) -> None:
        """Let the disk work while we do, so that the sync on closing finds little left."""
        if offset > self._sync_at and not (self._syncer and self._syncer.is_alive()):
            self._sync_at = offset + _SYNC_AHEAD
            self._syncer = threading.Thread(target=_sync_quietly, args=[self.path], daemon=True)
            with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
                self._syncer.start()

    def read(self, start: int, stop: int) -> bytes:
        with open(self._file.fileno(), "rb", closefd=False) as file:
            file.seek(start)
            return file.read(stop - start)

    def truncate(self, size: int) -> None:
        if self.size > size:
            os.ftruncate(self._file.fileno(), size)

    def sync(self) -> None:
        try:
            filesystem.sync(self._file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def lock(self) -> bool:
        """Take a lock that ends with this file or process. Return whether `path` is still ours."""
        try:
            self.locked = filesystem.try_lock(self._file.fileno())
        except OSError as error:
            # Some cluster file systems are mounted without locks. They must stay writable.
            if error.errno not in {*filesystem.UNSUPPORTED, errno.ENOLCK}:
                raise
        else:
            if not self.locked:
                self.close()
                raise BagLockedError(
                    f"Another writer holds {self.path}. Close it first, or give each writer "
                    "shards of its own."
                )
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self._file.close()
        if self._syncer and self._syncer.is_alive():
            self._syncer.join()


class StreamOutput(Output):
    """A file of a user's path object, which can only be written in order."""

    def __init__(self, path: AnyPath, size: int) -> None:
        self._path = path
        self._size: int | None = size
        self._handle = path.open("ab" if size else "wb")

    def write(self, data: Buffer, offset: int) -> None:
        if offset != self._size:
            raise OSError(f"An earlier write to {self._path} failed, and it cannot be repeated.")
        self._size = None
        self._handle.write(bytes(data))
        self._handle.flush()
        self._size = offset + len(data)

    def sync(self) -> None:
        self._handle.flush()

    def close(self) -> None:
        self._handle.close()


class MemoryOutput(Output):
    """A small file that is built in memory, to be written whole."""

    def __init__(self, content: bytes = b"") -> None:
        self.content = bytearray(content)

    def write(self, data: Buffer, offset: int) -> None:
        self.content += bytes(max(offset - len(self.content), 0))
        self.content[offset : offset + len(data)] = data
