"""The `Storage` of a bucket or a web server."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from bagfile.cloud.client import operations
from bagfile.cloud.client.scheduler import gather
from bagfile.cloud.client.store import Store
from bagfile.cloud.path import StorePath
from bagfile.cloud.read.remote import RemoteBags
from bagfile.cloud.streams import Download
from bagfile.cloud.write.upload import Upload, put_in_parts
from bagfile.cloud.write.uploader import SpoolingUploader
from bagfile.read.snapshot import Bag
from bagfile.storage import AnyPath, Storage, concurrently
from bagfile.storage.files import Buffer, File

# S3 copies no larger object.
MAX_COPY_BYTES = 5 << 30


class CloudStorage(Storage):
    """Objects, which are written whole, and prefixes of their keys, which stand for folders."""

    remote = can_remove = True
    writes_in_place = False

    def __init__(self, store: Store) -> None:
        self.store, self.can_list = store, not store.is_web

    def is_file(self, path: StorePath) -> bool:
        return path.is_file()

    def is_folder(self, path: StorePath) -> bool:
        return self.can_list and not path.is_file() and super().is_folder(path)

    def local_path_for_writing(self, path: StorePath) -> None:
        return None

    def open_file(self, path: StorePath) -> File | None:
        with contextlib.suppress(FileNotFoundError):
            return Download(path, path.version()).as_file()
        return None

    def open_together(self, heads: Mapping[StorePath, int]) -> dict[AnyPath, File | OSError]:
        attempts = [functools.partial(_try_open, path, head) for path, head in heads.items()]
        return dict(zip(heads, gather(attempts), strict=True))

    def read_file(self, path: StorePath) -> bytes | None:
        with contextlib.suppress(FileNotFoundError):
            return path.read_bytes()
        return None

    def identify(self, path: StorePath) -> Iterator[bytes]:
        yield repr(tuple(path.version())).encode()  # The store has hashed it already.

    def open_bags(self, bags: Sequence[Bag], cache_index: bool) -> RemoteBags:
        return RemoteBags(bags, cache_index)

    def write_file(
        self, path: StorePath, chunks: Iterable[Buffer], *, sync: bool = True, like: AnyPath = None
    ) -> None:
        path.put(b"".join(chunks))

    def swap(self, path: StorePath, old: bytes | None, new: bytes, like: AnyPath = None) -> bool:
        return path.swap(old, new)

    def new_file(self, path: StorePath) -> Any:
        return path.open("wb")

    def make_folder(self, folder: StorePath) -> None:
        folder.mkdir()

    def uploader(
        self, owner: object, target: StorePath, role: str, all_or_nothing: bool = False
    ) -> SpoolingUploader:
        return SpoolingUploader(owner, target, role, all_or_nothing)

    def reserve(self, lock: StorePath, last: str) -> None:
        if not ((lock.parent / last).is_file() or lock.is_file()):
            Upload(lock, last, None).claim([])  # The writer takes this claim over.

    def remove(self, path: StorePath, tombstone: bytes = b"", old: bytes | None = None) -> None:
        if old is None:
            path.unlink()
        else:
            path.require_bucket()
            path.swap(old, tombstone)  # A delete cannot be conditional.

    def sizes_below(self, folder: StorePath) -> dict[str, int]:
        skip = len(folder.key) + bool(folder.key)
        found = folder.request(operations.search, None)
        return {key[skip:]: version.size for key, version in found if key[skip:]}

    def remove_folder(self, folder: StorePath) -> None:
        concurrently(lambda name: (folder / name).unlink(), self.sizes_below(folder))

    def move(self, moves: Sequence[tuple[StorePath, StorePath, int]]) -> None:
        small = [move for move in moves if move[2] <= MAX_COPY_BYTES]
        large = [(target, source) for source, target, size in moves if size > MAX_COPY_BYTES]
        concurrently(lambda move: StorePath.copy_to(*move), small)
        concurrently(lambda move: put_in_parts(*move), large, threads=2)

    def is_locked(self, path: StorePath) -> bool:
        return False


def _try_open(path: StorePath, head: int) -> File | OSError:
    """Make one attempt at opening, with some first bytes. Return a refusal, or an absence."""
    try:
        if not head:
            return Download(path, path.store.attempt(operations.find, path.key)).as_file()
        data, version = path.try_range(0, head, None)
        return Download(path, version, bytes(data)).as_file()
    except (FileNotFoundError, PermissionError) as error:
        return error
