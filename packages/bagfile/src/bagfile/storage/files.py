"""Byte ranges of local files, of users' path objects and of memory, behind one interface."""

import contextlib
import io
import os
import pathlib
from collections.abc import Iterable
from typing import Any, TypeAlias, TypeGuard

from bagfile.cloud.operations import Version
from bagfile.cloud.path import Download, StorePath
from bagfile.cloud.urls import from_object, from_url
from bagfile.storage.disk import replacing, sync_names

# A `pathlib.Path`, a `StorePath`, or any with `/`, `name`, `exists`, `mkdir`, `glob` and `open`.
AnyPath: TypeAlias = Any
Buffer: TypeAlias = bytes | memoryview

_LOCAL = type(pathlib.Path())


def is_local(path: AnyPath) -> TypeGuard[pathlib.Path]:
    """Tell whether this is a plain `pathlib` path, and not an object of the user's."""
    return type(path) is _LOCAL


def is_path_object(path: AnyPath) -> bool:
    """Tell another library's path, or the user's, from a name, a URL or one of ours."""
    return hasattr(path, "open") and not (is_local(path) or isinstance(path, StorePath))


def as_path(path: AnyPath) -> AnyPath:
    """Make a local path absolute, so that it survives `chdir`, and a URL a `StorePath`.

    A `UPath` becomes one too where it can. Other objects stay as they are.
    """
    if not is_local(path) and hasattr(path, "open"):
        return from_object(path)
    text = os.fspath(path)
    return from_url(text) if "://" in text else pathlib.Path(text).absolute()


def is_file(path: AnyPath) -> bool:
    """Tell whether a file exists. In a store, that takes one request fewer than `exists`."""
    return bool(path.is_file() if isinstance(path, StorePath) else path.exists())


def _raw(handle: Any) -> io.FileIO | None:
    """Return the operating system's file, unless a wrapper could be changing its bytes."""
    if type(handle) in (io.BufferedReader, io.BufferedWriter):
        handle = handle.raw
    return handle if type(handle) is io.FileIO else None


def on_disk(path: AnyPath) -> pathlib.Path | None:
    """Return the local file behind a path that is about to be written, if there is one.

    Only opening a path object shows this, so a missing file may be created, empty.
    """
    if is_local(path):
        return path
    if isinstance(path, StorePath):
        return None
    with path.open("rb" if path.exists() else "wb") as handle:
        raw = _raw(handle)
        return pathlib.Path(raw.name).absolute() if raw and not isinstance(raw.name, int) else None


class File:
    """An open file to read ranges from. One thread at a time may use it."""

    def __init__(self, source: AnyPath | bytes | Download) -> None:
        self._handle: Any
        if isinstance(source, Download):
            self.name, self._handle = str(source.path), source
        elif isinstance(source, bytes):
            self.name, self._handle = "<bytes>", io.BytesIO(source)
        else:
            self.name = str(source)
            self._handle = io.FileIO(source) if is_local(source) else source.open("rb")
        raw = _raw(self._handle)
        self.descriptor = raw.fileno() if raw else None
        self.measure()

    def measure(self) -> None:
        """Find the size, which bounds all reads."""
        self._handle.seek(0, os.SEEK_END)
        self.size: int = self._handle.tell()

    @classmethod
    def optional(cls, source: AnyPath) -> "File | None":
        """Open a file that may not exist."""
        if source is None or not (
            type(source) in (_LOCAL, bytes, StorePath, Download) or source.exists()
        ):
            return None
        try:
            return cls(source)
        except FileNotFoundError:
            return None

    @property
    def version(self) -> Version | None:
        """Which version this is, of an object in a store."""
        return self._handle.version if isinstance(self._handle, Download) else None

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


def read_file(path: AnyPath) -> bytes | None:
    """Return a whole file, or None if it does not exist."""
    if isinstance(path, StorePath):
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return None
    file = File.optional(path)
    if file is None:
        return None
    try:
        return file.read(0, file.size)
    finally:
        file.close()


def write_file(
    path: AnyPath, chunks: Iterable[Buffer], *, sync: bool = True, like: AnyPath = None
) -> None:
    """Write a whole file. On a local disk or in a store, it appears complete or not at all.

    A local file keeps its permissions. A new one gets those of the file `like`, if that exists.
    """
    if isinstance(path, StorePath):
        path.put(b"".join(chunks))
        return
    if not is_local(path):
        with path.open("wb") as handle:
            for chunk in chunks:
                handle.write(bytes(chunk))
        return
    with replacing(path, like=like if is_local(like) else None, durable=sync) as handle:
        handle.writelines(chunks)


def remove_drafts(folder: pathlib.Path, names: Iterable[str]) -> None:
    """Remove what killed calls of `write_file` left. The caller holds these files' lock."""
    wanted = set(names)
    for draft in folder.glob("*.????????.tmp"):
        if draft.name.rsplit(".", 2)[0] in wanted:
            draft.unlink(missing_ok=True)


def sync_folder(folder: AnyPath) -> None:
    """Make a local folder's names survive a loss of power."""
    if is_local(folder):
        sync_names(folder)


def make_folder(folder: AnyPath) -> None:
    """Make a folder and its parents, unless it exists."""
    if is_local(folder):
        folder.mkdir(parents=True, exist_ok=True)
    elif not isinstance(folder, StorePath) and not folder.exists():
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except TypeError:  # Path objects written for Granular 0.21 take no arguments.
            folder.mkdir()


def file_size(path: AnyPath) -> int:
    """Return a file's size, or 0 if it does not exist."""
    file = File.optional(path)
    if file:
        file.close()
    return file.size if file else 0
