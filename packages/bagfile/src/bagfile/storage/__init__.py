"""Where files are kept: one `Storage` interface for disks, path objects and stores.

Paths come from `bagfile.as_path`, and `storage_of` gives the storage that holds one. The other
functions on paths ask that storage.
"""

import io
import pathlib
from collections.abc import Iterable

from bagfile.storage.concurrency import concurrently, requests_made, stops
from bagfile.storage.disk import Disk
from bagfile.storage.files import AnyPath, Buffer, File
from bagfile.storage.filesystem import sync_names
from bagfile.storage.interface import Storage, Uploader
from bagfile.storage.locks import Lock

__all__ = [
    "AnyPath",
    "Lock",
    "Storage",
    "Uploader",
    "concurrently",
    "file_size",
    "is_file",
    "local_path",
    "make_folder",
    "read_file",
    "remove_drafts",
    "requests_made",
    "stops",
    "storage_of",
    "sync_folder",
    "write_file",
]

PATH_OBJECTS, _DISK = Storage(), Disk()
_PLAIN_PATH = type(pathlib.Path())


def storage_of(path: AnyPath) -> Storage:
    """Return the storage that holds a path."""
    if type(path) is _PLAIN_PATH:  # A subclass may open its files in a way of its own.
        return _DISK
    own = getattr(path, "storage", None)
    return own if isinstance(own, Storage) else PATH_OBJECTS


def open_file(path: AnyPath | bytes | None) -> File | None:
    """Open a file to read ranges from, or return None if there is none. Bytes are its content."""
    if isinstance(path, bytes):
        return File(io.BytesIO(path), "<bytes>")
    return None if path is None else storage_of(path).open_file(path)


def is_file(path: AnyPath) -> bool:
    """Tell whether a file exists."""
    return storage_of(path).is_file(path)


def file_size(path: AnyPath | None) -> int:
    """Return a file's size, or 0 if there is none."""
    if file := open_file(path):
        file.close()
    return file.size if file else 0


def read_file(path: AnyPath) -> bytes | None:
    """Return a whole file, or None if it does not exist."""
    return storage_of(path).read_file(path)


def write_file(
    path: AnyPath, chunks: Iterable[Buffer], *, sync: bool = True, like: AnyPath = None
) -> None:
    """Write a whole file. On a local disk or in a store, it appears complete or not at all."""
    storage_of(path).write_file(path, chunks, sync=sync, like=like)


def make_folder(folder: AnyPath) -> None:
    """Make a folder and its parents, unless it exists."""
    storage_of(folder).make_folder(folder)


def sync_folder(folder: AnyPath) -> None:
    """Make the names in a folder survive a loss of power, if it is on a local disk."""
    if local := local_path(folder):
        sync_names(local)


def remove_drafts(folder: AnyPath, names: Iterable[str]) -> None:
    """Remove what killed calls of `write_file` left. The caller holds these files' lock."""
    local, wanted = local_path(folder), set(names)
    for draft in local.glob("*.????????.tmp") if local else ():
        if draft.name.rsplit(".", 2)[0] in wanted:
            draft.unlink(missing_ok=True)


def local_path(path: AnyPath) -> pathlib.Path | None:
    """Return the path for the operating system and other libraries, if it is on a local disk."""
    return storage_of(path).local_path(path)
