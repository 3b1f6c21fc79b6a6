"""The paths of a storage that no library provides paths for."""

import fnmatch
import sys
from typing import Any, Self

from bagfile.storage.interface import Storage


class StoragePath:
    """A file or folder of a `Storage`, which acts like a `pathlib.Path`.

    `StoragePath(storage)` is the top folder, and `/` gives the others.
    """

    __slots__ = ("_parent", "name", "storage")  # A dataset may hold a million of these.

    def __init__(self, storage: Storage, parent: Self | None = None, name: str = "") -> None:
        self.storage, self._parent, self.name = storage, parent, name

    def __truediv__(self, names: str) -> Self:
        path = self
        for name in names.split("/"):
            if name == "..":
                path = path.parent
            elif name not in ("", "."):
                path = type(self)(self.storage, path, sys.intern(name))
        return path

    @property
    def parent(self) -> Self:
        """The folder. That of the top folder is itself."""
        return self._parent or self

    @property
    def key(self) -> str:
        """The name relative to the top folder."""
        above = self._parent.key if self._parent else ""
        return f"{above}/{self.name}" if above else self.name

    def __str__(self) -> str:
        return f"{self.storage.root}/{self.key}".removesuffix("/")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, StoragePath) and self.storage.identity == other.storage.identity
        return same and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.storage, self._parent, self.name)

    def exists(self) -> bool:
        """Tell whether there is a file or a folder."""
        return self.storage.exists(self)

    def is_file(self) -> bool:
        """Tell whether a file exists."""
        return self.storage.is_file(self)

    def glob(self, pattern: str) -> list[Self]:
        """Return the files and folders directly below whose names match."""
        found = self.storage.list_folder(self)
        return [path for path in found if fnmatch.fnmatchcase(path.name, pattern)]

    def open(self, mode: str = "rb", buffering: int = -1) -> Any:
        """Return a binary file."""
        return self.storage.open(self, mode)

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Make the folder and its parents, unless it exists."""
        self.storage.make_folder(self)

    def unlink(self, missing_ok: bool = True) -> None:
        """Remove the file, if it exists."""
        self.storage.remove(self)
