"""The `Storage` of a bucket or a web server."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from bagfile.cloud.client import operations
from bagfile.cloud.client.scheduler import gather
from bagfile.cloud.client.store import Store
from bagfile.cloud.path import StorePath
from bagfile.cloud.read.remote import RemoteBags
from bagfile.cloud.streams import Download, UploadOnClose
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
        self.store, self.root, self.can_list = store, store.root, not store.is_web

    @property
    def identity(self) -> str:
        return self.store.identity

    def exists(self, path: StorePath) -> bool:
        if self.is_file(path):
            return True
        with contextlib.suppress(FileNotFoundError):
            return self.can_list and bool(path.request(operations.search, 1))
        return False

    def list_folder(self, folder: StorePath) -> list[StorePath]:
        return folder.glob("*") if self.can_list else []

    def is_file(self, path: StorePath) -> bool:
        with contextlib.suppress(FileNotFoundError):
            return bool(path.name and path.version())
        return False

    def is_folder(self, path: StorePath) -> bool:
        return self.can_list and not self.is_file(path) and super().is_folder(path)

    def sizes_below(self, folder: StorePath) -> dict[str, int]:
        return {name: version.size for name, version in folder.listing().items()}

    def may_mean_missing(self, error: OSError) -> bool:
        # A bucket that may not be listed refuses what is missing.
        return isinstance(error, PermissionError) or super().may_mean_missing(error)

    def open(self, path: StorePath, mode: str) -> Any:
        """Open for reading, where each `read` is a request; or for "wb" or "xb" on closing."""
        if mode == "rb":
            return Download(path, path.version())
        if mode not in ("wb", "xb"):
            raise ValueError(f"{path} can be opened with 'rb', 'wb' or 'xb', not with {mode!r}.")
        path.require_bucket()
        return UploadOnClose(path, exclusive=mode == "xb")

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

    @contextlib.contextmanager
    def new_file(self, path: StorePath) -> Iterator[IO[bytes]]:
        with self.open(path, "wb") as draft:
            yield draft

    def make_folder(self, folder: StorePath) -> None:
        folder.require_bucket()  # A folder exists once it holds an object.

    def uploader(
        self, owner: object, target: StorePath, role: str, all_or_nothing: bool = False
    ) -> SpoolingUploader:
        return SpoolingUploader(owner, target, role, all_or_nothing)

    def reserve(self, lock: StorePath, last: str) -> None:
        if not (self.is_file(lock.parent / last) or self.is_file(lock)):
            Upload(lock, last, None).claim([])  # The writer takes this claim over.

    def remove(self, path: StorePath, tombstone: bytes = b"", old: bytes | None = None) -> None:
        path.require_bucket()
        if old is not None:
            path.swap(old, tombstone)  # A delete cannot be conditional.
        else:
            with contextlib.suppress(FileNotFoundError):
                path.request(operations.delete)

    def move(self, moves: Sequence[tuple[StorePath, StorePath, int]]) -> None:
        small = [move for move in moves if move[2] <= MAX_COPY_BYTES]
        large = [(target, source) for source, target, size in moves if size > MAX_COPY_BYTES]
        concurrently(lambda move: StorePath.copy_to(*move), small)
        concurrently(lambda move: put_in_parts(*move), large, threads=2)


def _try_open(path: StorePath, head: int) -> File | OSError:
    """Make one attempt at opening, with some first bytes. Return a refusal, or an absence."""
    try:
        if not head:
            return Download(path, path.store.attempt(operations.find, path.key)).as_file()
        data, version = path.try_range(0, head, None)
        return Download(path, version, bytes(data)).as_file()
    except (FileNotFoundError, PermissionError) as error:
        return error
