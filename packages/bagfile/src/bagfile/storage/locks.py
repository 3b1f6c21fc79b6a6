"""The lock file that keeps other writers out of a local bag or folder."""

import contextlib
import os
import pathlib
import socket
import sys
import time

from bagfile.errors import BagLockedError
from bagfile.storage.files import File
from bagfile.storage.filesystem import try_lock
from bagfile.storage.outputs import LocalOutput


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
    """Keeps other writers out. This base class is that of a storage which has no locks."""

    def release(self, finished: bool) -> None:
        """Let go. Unless `finished`, leave a sign that a write may be half done."""


class FileLock(Lock):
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


def is_held(file: File) -> bool:
    """Tell whether a live process has a lock on a file. Close it at once, as this may lock it."""
    try:
        return file.descriptor is not None and not try_lock(file.descriptor, shared=True)
    except OSError:  # The file system has no locks.
        with contextlib.suppress(OSError):
            return bool(_holder_lives(_claim_of(pathlib.Path(file.name))))
    return False
