"""Files that a writer extends, and the lock that keeps other writers out."""

import contextlib
import errno
import io
import os
import pathlib
import socket
import sys
import threading
import time
import weakref
from typing import Protocol

from bagfile.errors import BagLockedError
from bagfile.storage import disk
from bagfile.storage.files import AnyPath, Buffer, File

if sys.platform == "win32":
    import msvcrt
else:
    import fcntl


class Output(Protocol):
    def write(self, data: Buffer, offset: int) -> None: ...

    def sync(self) -> None: ...

    def close(self) -> None: ...


_SYNC_AHEAD = 4 << 20
_open_files: weakref.WeakSet[io.FileIO] = weakref.WeakSet()


def _close_inherited() -> None:
    """Keep a forked child from holding its parent's locks after the parent has died."""
    for file in list(_open_files):
        file.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_inherited)


def _sync_quietly(path: pathlib.Path) -> None:
    # With a descriptor of its own, this leaves any error for the writer's sync to report.
    with contextlib.suppress(OSError), path.open("r+b", buffering=0) as file:
        os.fsync(file.fileno())


class LocalOutput:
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
            disk.sync(self._file.fileno())
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self.path)) from None

    def lock(self) -> bool:
        """Take a lock that ends with this file or process. Return whether `path` is still ours."""
        try:
            if sys.platform == "win32":
                # Windows locks bar readers too, so lock a byte that no file reaches.
                self._file.seek(1 << 62)
                msvcrt.locking(self._file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self.locked = True
        except OSError as error:
            if error.errno in (errno.EAGAIN, errno.EACCES):
                self.close()
                raise BagLockedError(
                    f"Another writer holds {self.path}. Close it first, or give each writer "
                    "shards of its own."
                ) from None
            # Some cluster file systems are mounted without locks. They must stay writable.
            if error.errno not in {*disk.UNSUPPORTED, errno.ENOLCK}:
                raise
        try:
            return os.path.samestat(os.fstat(self._file.fileno()), self.path.stat())
        except FileNotFoundError:
            return False

    def close(self) -> None:
        self._file.close()
        if self._syncer and self._syncer.is_alive():
            self._syncer.join()


def _claim_of(lock: pathlib.Path) -> pathlib.Path:
    return lock.with_name(f"{lock.name}.holder")


def _holder_lives(claim: pathlib.Path) -> bool | None:
    """Tell whether the process that a claim names is running. None if this machine cannot tell."""
    pid, _, host = claim.read_text(errors="replace").partition(" ")
    # On Windows, a signal would end the process.
    if host != socket.gethostname() or not pid.isdecimal() or sys.platform == "win32":
        return None
    try:
        os.kill(int(pid), 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return True


def _claim(path: pathlib.Path) -> None:
    """Stand in for a lock with a file that names this process, and that only one can create."""
    for _ in range(2):
        with contextlib.suppress(FileExistsError), path.open("x") as file:
            file.write(f"{os.getpid()} {socket.gethostname()}")
            return
        with contextlib.suppress(FileNotFoundError):
            if _holder_lives(path) is not False:
                break
            path.unlink()
    raise BagLockedError(
        f"Another writer holds {path}, which names its process and machine. Close it first. If it "
        "has died, delete that file: this file system has no locks that could tell."
    )


class Lock:
    """A lock file. It stays behind, marked, if its writer may have left a write unfinished."""

    def __init__(self, path: pathlib.Path) -> None:
        pauses = [0.1, 0.03, 0.01, 0.001]  # A reader holds it for a moment, in `is_held`.
        while True:
            self._file = LocalOutput(path)
            try:
                if self._file.lock():
                    break
                self._file.close()  # Its last holder has just removed it.
            except BagLockedError:
                if not pauses:
                    raise
                time.sleep(pauses.pop())
        self._claim = None if self._file.locked else _claim_of(path)
        if self._claim:
            self._file.close()
            _claim(self._claim)
            self._file = LocalOutput(path)  # Its last holder may have removed it meanwhile.
        self.marked = self._file.size > 0
        self._synced = False

    def mark(self) -> None:
        """Record that any uncommitted bytes from now on are this library's own."""
        if not self.marked:
            # A new size reaches the disk in order with other files', which new bytes need not.
            os.ftruncate(self._file.descriptor, 8)
            self._file.write(b"writing\n", 0)
            self.marked = True

    def sync(self) -> None:
        """Make the mark survive a loss of power."""
        if self.marked and not self._synced:
            self._file.sync()
            self._synced = True

    def release(self, finished: bool) -> None:
        if sys.platform == "win32":  # It cannot remove an open file.
            self._file.close()
        try:
            if finished or not self.marked:
                self._file.path.unlink(missing_ok=True)
        finally:
            self._file.close()
            if self._claim:
                self._claim.unlink(missing_ok=True)


def is_held(lock: AnyPath) -> bool:
    """Tell whether a live process has a lock. Without the means to tell, none has."""
    file = File.optional(lock)
    if file is None:
        return False
    try:
        if file.descriptor is not None and sys.platform == "win32":
            os.lseek(file.descriptor, 1 << 62, os.SEEK_SET)
            msvcrt.locking(file.descriptor, msvcrt.LK_NBLCK, 1)
        elif file.descriptor is not None and sys.platform != "win32":
            fcntl.flock(file.descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno in (errno.EAGAIN, errno.EACCES):
            return True
        with contextlib.suppress(OSError):
            return bool(_holder_lives(_claim_of(pathlib.Path(file.name))))
    finally:
        file.close()
    return False


class StreamOutput:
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


class MemoryOutput:
    """A small file that is built in memory, to be written whole."""

    def __init__(self, content: bytes = b"") -> None:
        self.content = bytearray(content)

    def write(self, data: Buffer, offset: int) -> None:
        self.content += bytes(max(offset - len(self.content), 0))
        self.content[offset : offset + len(data)] = data

    def sync(self) -> None:
        """There is nothing to sync."""

    def close(self) -> None:
        """There is nothing to close."""
