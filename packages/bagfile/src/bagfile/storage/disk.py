"""The storage of plain `pathlib` paths."""

import contextlib
import io
import os
import pathlib
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO, Any, TypeVar

from bagfile.storage import filesystem
from bagfile.storage.concurrency import concurrently
from bagfile.storage.files import AnyPath, Buffer, File
from bagfile.storage.interface import Storage
from bagfile.storage.locks import FileLock

T = TypeVar("T")
Path = pathlib.Path


class Disk(Storage):
    """A local file system, which adds atomic renames, syncs, permissions and locks."""

    can_remove = True

    def is_folder(self, path: Path) -> bool:
        return path.is_dir()

    def local_path(self, path: Path) -> Path:
        return path

    def local_path_for_writing(self, path: Path) -> Path:
        return path

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        return [function(item) for item in items]

    def open_file(self, path: Path) -> File | None:
        try:
            return File(io.FileIO(path), path)
        except FileNotFoundError:
            return None

    def write_file(
        self, path: Path, chunks: Iterable[Buffer], *, sync: bool = True, like: AnyPath = None
    ) -> None:
        like = like if type(like) is type(path) else None
        with filesystem.replacing(path, like=like, durable=sync) as handle:
            handle.writelines(chunks)

    @contextlib.contextmanager
    def new_file(self, path: Path) -> Iterator[IO[bytes]]:
        path = path.resolve()
        self.make_folder(path.parent)
        with filesystem.replacing(path) as draft:
            yield draft
        filesystem.sync_names(path.parent)

    @contextlib.contextmanager
    def new_folder(self, path: Path) -> Iterator[Path]:
        path = path.resolve()
        self.make_folder(path.parent)
        draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.tmp")
        try:
            draft.mkdir()
            if path.is_dir():
                filesystem.copy_access(path, draft)
            yield draft
            if path.is_dir():
                path.rmdir()  # Refuses one that is not empty.
            os.replace(draft, path)
            filesystem.sync_names(path.parent)
        except OSError as error:
            if error.strerror and str(error.filename or draft).startswith(str(draft)):
                error.filename = str(path)
            raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def make_folder(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)

    def remove(self, path: Path, tombstone: bytes = b"", old: bytes | None = None) -> None:
        path.unlink(missing_ok=True)

    def sizes_below(self, folder: Path) -> dict[str, int]:
        files = (path for path in folder.rglob("*") if path.is_file())
        return {file.relative_to(folder).as_posix(): file.stat().st_size for file in files}

    def remove_folder(self, folder: Path) -> None:
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(folder)

    def move(self, moves: Sequence[tuple[Path, Path, int]]) -> None:
        def rename(move: tuple[Path, Path, int]) -> None:
            source, target, _ = move
            source.stat()  # A missing file must not leave an empty folder.
            target.parent.mkdir(exist_ok=True)
            source.rename(target)

        concurrently(rename, moves)  # On a network file system, each one waits.

    def lock(self, path: Path) -> FileLock:
        return FileLock(path)
