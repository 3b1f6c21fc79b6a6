"""The storage behind another library's paths, or the user's own."""

import contextlib
import pathlib
from collections.abc import Iterable
from typing import Any

from bagfile.storage.files import AnyPath, os_file
from bagfile.storage.interface import Storage
from bagfile.storage.locks import is_held


class PathObjects(Storage):
    """Needs only `/`, `name`, `exists`, `mkdir`, `glob` and `open` of a path."""

    def exists(self, path: AnyPath) -> bool:
        return bool(path.exists())

    def list_folder(self, folder: AnyPath) -> list[AnyPath]:
        return list(folder.glob("*"))

    def is_folder(self, path: AnyPath) -> bool:
        return any(True for _ in path.glob("*"))

    def local_path_for_writing(self, path: AnyPath) -> pathlib.Path | None:
        with path.open("rb" if path.exists() else "wb") as handle:
            raw = os_file(handle)
            if raw and not isinstance(raw.name, int):
                return pathlib.Path(raw.name).absolute()
        return None

    def open(self, path: AnyPath, mode: str) -> Any:
        return path.open(mode)

    def make_folder(self, folder: AnyPath) -> None:
        if not folder.exists():
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except TypeError:  # Path objects written for Granular 0.21 take no arguments.
                folder.mkdir()

    def is_locked(self, path: AnyPath) -> bool:
        if file := self.open_file(path):
            with contextlib.closing(file):
                return is_held(file)
        return False

    def abandoned_lock(self, locks: Iterable[AnyPath]) -> AnyPath | None:
        for lock in locks:
            with contextlib.suppress(NotADirectoryError, PermissionError):
                # Its writer may close between the looks.
                if self.file_size(lock) and not self.is_locked(lock) and self.file_size(lock):
                    return lock
        return None
