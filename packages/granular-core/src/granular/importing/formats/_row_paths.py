"""Find the file that a row names, without letting the name lead out of the source."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

from bagfile import limits
from bagfile.storage import AnyPath, file_size, local_path
from granular.importing.formats._binary_files import SourceError
from granular.importing.formats._file_rows import read_bytes
from granular.importing.importer import File


def source_folder(file: File) -> AnyPath:
    """Return the folder that the user gave, or that of the file that they gave."""
    path, depth = local_path(file.path) or file.path, file.name.count("/")
    if not depth and isinstance(path, Path) and path.is_dir():
        return path
    for _ in range(depth + 1):
        path = path.parent
    return path


class Folders:
    """Where to look for the files that rows name. A name is data, so it cannot lead elsewhere.

    Args:
        bases: The folders that a name may be relative to, in order.
        roots: The folders that a file may lie in, at any depth.
    """

    def __init__(self, bases: Sequence[AnyPath], roots: Sequence[AnyPath]) -> None:
        self._bases = list({str(base): base for base in bases}.values())
        self._roots = tuple({str(_join(root, "x"))[:-1] for root in roots})

    def find(self, name: str, origin: str = "it") -> File:
        """Return the file of this name, or raise an error about the row or file `origin`."""
        spellings = dict.fromkeys([name, name.replace("\\", "/")])
        places = (_join(base, each) for each in spellings for base in self._bases)
        fault = "is outside the source's folder"
        for path in (place for place in places if str(place).startswith(self._roots)):
            if os.path.isfile(path) if isinstance(path, Path) else path.exists():
                limits.check("record_bytes", file_size(path), f"The size of {path}")
                return File(path, name)
            fault = "is not there"
        raise SourceError(
            f"{origin} has only the path {name!r:.200} for a file, which {fault}. Give the folder "
            "that holds such files with --media-root."
        )

    def read(self, name: str, origin: str) -> bytes:
        """Return the content of the file of this name."""
        return read_bytes(self.find(name, origin))


def _join(base: AnyPath, name: str) -> AnyPath:
    """Return the path without links or `..`, or None if there can be no such path."""
    if local := local_path(base):
        return None if "\0" in name else Path(os.path.realpath(local / name))
    if name.startswith("/"):
        return None
    for part in posixpath.normpath(name).split("/"):
        base = base.parent if part == ".." else base / part
    return base
