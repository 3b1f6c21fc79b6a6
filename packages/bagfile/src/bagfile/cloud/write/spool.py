"""The local folders in which writers build files for a store, and which outlive a kill."""

import contextlib
import logging
import pathlib
import re
import shutil
import socket
import stat
import tempfile
import time
from collections.abc import Iterator

from xxhash import xxh3_64_hexdigest

from bagfile.cloud.path import StorePath
from bagfile.storage import Uploader, file_size, sync_folder
from bagfile.storage.filesystem import is_private
from bagfile.storage.locks import FileLock

_LOCK = "spool.lock"
_NAME = re.compile(
    r"granular-spool-(?P<target>\w+)-(?P<role>[\w.]+)@(?P<host>.*)\.(?P<time>\d+)-\w+"
)


def _label(target: StorePath) -> str:
    return xxh3_64_hexdigest(f"{target.store.identity} {target.key}".encode(errors="replace"))


def _parts(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(path for path in folder.glob("[!.]*") if path.is_dir())


def mention(folder: pathlib.Path, target: StorePath, why: str) -> None:
    """Tell the user of records that are in no store."""
    logging.getLogger("granular").warning(
        "%s Records that were not uploaded to %s are kept in %s.", why, target, folder
    )


def discard(part: pathlib.Path) -> None:
    """Delete one of a spool's parts. A kill leaves all of it or, under a hidden name, garbage."""
    with contextlib.suppress(OSError):
        shutil.rmtree(part.rename(part.with_name(f".{part.name}")))


class Spool:
    """A private, locked folder with a *part*, which is a folder too, for each upload.

    Its name has the target and the writer's `role` there. Roles that differ only after a dot
    belong to writers that share the target.
    """

    def __init__(self, folder: pathlib.Path, role: str) -> None:
        self.folder, self.role = folder, role
        self._lock = FileLock(folder / _LOCK)
        self._lock.mark()

    @classmethod
    def new(cls, target: StorePath, role: str) -> "Spool":
        """Make an empty one."""
        prefix = f"granular-spool-{_label(target)}-{role}@{socket.gethostname()}.{time.time_ns()}-"
        return cls(pathlib.Path(tempfile.mkdtemp(prefix=prefix)).absolute(), role)

    @classmethod
    def left(cls, target: StorePath, role: str) -> Iterator["Spool"]:
        """Yield those that ended writers left for a target, newest first, and clear garbage."""
        top = pathlib.Path(tempfile.gettempdir()).absolute()
        names = filter(None, (_NAME.fullmatch(path.name) for path in top.glob("granular-spool-*")))
        for name in sorted(names, key=lambda name: -int(name["time"])):
            folder, theirs, spool = top / name[0], name["role"], None
            peer = theirs != role and theirs.partition(".")[0] == role.partition(".")[0]
            with contextlib.suppress(OSError):  # Its writer is alive, or has just removed it.
                if not (is_private(found := folder.lstat()) and stat.S_ISDIR(found.st_mode)):
                    continue  # Someone else has given a folder or a link such a name.
                unreleased = file_size(folder / _LOCK)
                needed = theirs != Uploader.SCRATCH and bool(_parts(folder))
                wanted = needed and name["target"] == _label(target) and not peer
                if not (wanted or (unreleased and not needed)):
                    continue
                # Machines may share a temporary folder, and yet not see each other's locks.
                if unreleased and name["host"] != socket.gethostname():
                    if wanted:
                        why = f"If its writer has ended, delete {folder / _LOCK} and start again."
                        mention(folder, target, f"A spool may be in use. {why}")
                    continue
                spool = cls(folder, theirs)
                if not wanted:
                    spool.close(keep=theirs != Uploader.SCRATCH)
                    continue
            if spool and wanted:
                yield spool

    def parts(self) -> list[pathlib.Path]:
        """Return the folders that have not been stored, in order."""
        return _parts(self.folder)

    def sync(self) -> None:
        """Make the spool's name, and those of its parts, survive a loss of power."""
        sync_folder(self.folder)
        with contextlib.suppress(PermissionError):
            sync_folder(self.folder.parent)

    def close(self, keep: bool = True) -> None:
        """Let go of the folder. Delete it, unless it has parts to `keep`."""
        if keep and self.parts():
            return self._lock.release(finished=True)
        for part in self.parts():
            discard(part)
        self._lock.release(finished=False)
        shutil.rmtree(self.folder, ignore_errors=True)
