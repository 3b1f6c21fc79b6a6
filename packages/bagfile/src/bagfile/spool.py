"""The local folder in which a writer builds files for a store."""

import contextlib
import logging
import os
import pathlib
import shutil
import socket
import tempfile

from bagfile.errors import BagLockedError
from bagfile.files import file_size
from bagfile.outputs import Lock

_LOCK = "spool.lock"


class Spool:
    """A temporary folder. If its process is killed, the next spool on this machine removes it."""

    def __init__(self) -> None:
        # Machines may share a temporary folder, and yet not see each other's locks.
        prefix = f"granular-spool-{socket.gethostname()}."
        self.folder = pathlib.Path(tempfile.mkdtemp(prefix=prefix))
        self._lock = Lock(self.folder / _LOCK)
        self._lock.mark()
        try:
            Lock(self.folder / _LOCK).release(finished=False)
        except BagLockedError:  # Only where locks work does a free one prove a writer dead.
            for other in self.folder.parent.glob(f"{prefix}*"):
                with contextlib.suppress(OSError):
                    self._sweep(other)

    def _sweep(self, other: pathlib.Path) -> None:
        ours = not other.is_symlink() and other.stat().st_uid == os.stat(self.folder).st_uid
        if ours and file_size(other / _LOCK):
            Lock(other / _LOCK).release(finished=False)
            if any(path.is_dir() for path in other.iterdir()):
                logging.getLogger("granular").warning(
                    "Removing %s: its writer ended without close(), and had not uploaded it.", other
                )
            _remove(other)

    def remove(self) -> None:
        """Delete the folder."""
        self._lock.release(finished=False)
        _remove(self.folder)

    def keep(self) -> None:
        """Leave the folder to the user: without the lock file, no other spool removes it."""
        self._lock.release(finished=True)


def _remove(folder: pathlib.Path) -> None:
    """Delete the lock file last, so that a kill leaves the rest to the next spool."""
    with contextlib.suppress(FileNotFoundError):
        for path in folder.iterdir():
            if path.name != _LOCK:
                shutil.rmtree(path, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
