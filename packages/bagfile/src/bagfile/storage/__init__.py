"""Where files are kept: one `Storage` interface for disks, path objects, memory and stores.

Paths come from `bagfile.as_path`, and `storage_of` gives the storage that holds one. The other
functions on paths are short for the storage's method of the same name.
"""

import pathlib
from collections.abc import Iterable

from bagfile.storage.concurrency import concurrently, requests_made, stops
from bagfile.storage.disk import Disk
from bagfile.storage.files import AnyPath, Buffer, File
from bagfile.storage.interface import Lock, Storage, Uploader
from bagfile.storage.memory import Memory
from bagfile.storage.path import StoragePath
from bagfile.storage.path_objects import PathObjects

__all__ = [
    "AnyPath",
    "Lock",
    "Storage",
    "StoragePath",
    "Uploader",
    "concurrently",
    "file_size",
    "is_file",
    "local_path",
    "make_folder",
    "read_file",
    "requests_made",
    "stops",
    "storage_of",
    "sync_folder",
    "write_file",
]

PATH_OBJECTS = PathObjects()
# By the exact type: a subclass of `pathlib.Path` may open its files in a way of its own.
_BY_TYPE: dict[type, Storage] = {type(pathlib.Path()): Disk(), bytes: Memory()}


def storage_of(path: AnyPath) -> Storage:
    """Return the storage that holds a path."""
    if isinstance(path, StoragePath):
        return path.storage
    return _BY_TYPE.get(type(path), PATH_OBJECTS)


def open_file(path: AnyPath | None) -> File | None:
    """Open a file to read ranges from, or return None if there is none."""
    return None if path is None else storage_of(path).open_file(path)


def is_file(path: AnyPath) -> bool:
    """Tell whether a file exists."""
    return storage_of(path).is_file(path)


def file_size(path: AnyPath | None) -> int:
    """Return a file's size, or 0 if there is none."""
    return 0 if path is None else storage_of(path).file_size(path)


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
    """Make the names in a folder survive a loss of power."""
    storage_of(folder).sync_folder(folder)


def local_path(path: AnyPath) -> pathlib.Path | None:
    """Return the path for the operating system and other libraries, if it is on a local disk."""
    return storage_of(path).local_path(path)
