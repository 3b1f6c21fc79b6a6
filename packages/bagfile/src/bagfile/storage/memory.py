"""The storage of a bag that is given as bytes, where each "path" is its file's content."""

import io
from typing import Any

from bagfile.storage.files import File
from bagfile.storage.interface import Storage


class Memory(Storage):
    def exists(self, path: bytes) -> bool:
        return True

    def list_folder(self, folder: bytes) -> list[Any]:
        return []

    def open(self, path: bytes, mode: str) -> io.BytesIO:
        return io.BytesIO(path)

    def open_file(self, path: bytes) -> File:
        return File(self.open(path, "rb"), "<bytes>")
