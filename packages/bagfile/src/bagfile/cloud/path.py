"""The path of an object, or of a prefix that stands for a folder."""

import contextlib
import fnmatch
import functools
import pathlib
import sys
from collections.abc import Iterator
from typing import Any, Self

from bagfile.cloud.client import operations
from bagfile.cloud.client.faults import PassingFault, PastTheEnd, Unsupported
from bagfile.cloud.client.operations import Version
from bagfile.cloud.client.scheduler import gather
from bagfile.cloud.client.store import Store
from bagfile.cloud.streams import Download, UploadOnClose
from bagfile.errors import StoreError
from bagfile.storage.files import require_version

# Larger uploads go in parts of at least this size, several at once.
PART_BYTES = 8 << 20


class StorePath:
    """An `s3://`, `gs://` or `https://` URL that acts like a `pathlib.Path`.

    Its methods retry passing faults. It pickles with the credentials that it was given, and
    never shows them.

    Args:
        storage: A `CloudStorage`. With no more arguments, this is its top folder.
    """

    __slots__ = ("_parent", "name", "storage")  # A dataset may hold a million of these.

    def __init__(self, storage: Any, parent: Self | None = None, name: str = "") -> None:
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

    @property
    def store(self) -> Store:
        """Where its requests go."""
        store: Store = self.storage.store
        return store

    def __str__(self) -> str:
        return f"{self.store.root}/{self.key}".removesuffix("/")

    def __repr__(self) -> str:
        return f"StorePath({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, StorePath) and self.store.identity == other.store.identity
        return same and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(self.key)

    def __reduce__(self) -> tuple[Any, ...]:
        return StorePath, (self.storage, self._parent, self.name)

    def request(self, operation: Any, *args: Any) -> Any:
        """Make one of the `operations` on this key, and repeat it after passing faults."""
        if self.store.is_web and operation in (operations.browse, operations.search):
            raise StoreError(f"Cannot list {self}: plain HTTP has no listings.")
        return gather([functools.partial(self.store.attempt, operation, self.key, *args)])[0]

    def version(self) -> Version:
        """Return the object's `size` and `etag`."""
        version: Version = self.request(operations.find)
        return version

    def is_file(self) -> bool:
        """Tell whether an object has this key."""
        with contextlib.suppress(FileNotFoundError):
            return bool(self.name and self.version())
        return False

    def exists(self) -> bool:
        """Tell whether an object has this key, or lies below it."""
        with contextlib.suppress(FileNotFoundError):
            if self.is_file():
                return True
            return not self.store.is_web and bool(self.request(operations.search, 1))
        return False

    def glob(self, pattern: str) -> list[Self]:
        """Return the objects and folders directly below whose names match, in order."""
        names = self.request(operations.browse)
        return [self / name for name in names if fnmatch.fnmatchcase(name, pattern)]

    def open(self, mode: str = "rb", buffering: int = -1) -> Any:
        """Open for reading, where each `read` is a request; or for "wb" or "xb" on closing."""
        if mode == "rb":
            return Download(self, self.version())
        if mode not in ("wb", "xb"):
            raise ValueError(f"{self} can be opened with 'rb', 'wb' or 'xb', not with {mode!r}.")
        self.require_bucket()
        return UploadOnClose(self, exclusive=mode == "xb")

    def read_bytes(self) -> bytes:
        """Return the whole object."""
        return bytes(self.request(operations.read, None)[0])

    def read_range(self, start: int, stop: int, version: Version | None = None) -> bytes:
        """Return a range, which is short where the object ends. It must still have `version`."""
        if start >= stop:
            return b""
        return bytes(gather([functools.partial(self.try_range, start, stop, version)])[0][0])

    def try_range(self, start: int, stop: int, version: Version | None) -> tuple[Any, Version]:
        """Make one attempt, for `gather`, at a buffer with a range, and the object's version."""
        try:
            data, found = self.store.attempt(operations.read, self.key, (start, stop))
        except PastTheEnd:
            data, found = b"", self.store.attempt(operations.find, self.key)
        require_version(self, version, found)
        if len(data) != max(min(stop, found.size) - start, 0):
            raise PassingFault(f"Cannot read {self}: the answer was cut short")
        return data, found

    def require_bucket(self) -> None:
        """Refuse to write to a web server."""
        if self.store.is_web:
            raise PermissionError(f"Cannot write to {self}. Use an s3:// or gs:// URL.")

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Make no request, since a folder exists once it holds an object."""
        self.require_bucket()

    def unlink(self, missing_ok: bool = True) -> None:
        """Remove the object, if it exists."""
        self.require_bucket()
        with contextlib.suppress(FileNotFoundError):
            self.request(operations.delete)

    def put(self, content: bytes | pathlib.Path, *, exclusive: bool = False) -> None:
        """Store bytes or a local file. The object appears whole or not at all.

        With `exclusive`, which takes one request and so at most 5 GiB, raise FileExistsError if
        the object exists.
        """
        self.require_bucket()
        size = len(content) if isinstance(content, bytes) else content.stat().st_size
        if exclusive:
            self._create(content)
        elif size > 2 * PART_BYTES:
            self.request(operations.upload, content, max(PART_BYTES, size // 9000))
        else:
            self.request(operations.write, content, False)

    def put_stream(self, chunks: Iterator[bytes]) -> None:
        """Do the same for a stream. Its parts are retried, but it cannot be started again."""
        self.require_bucket()
        try:
            self.store.attempt(operations.upload, self.key, chunks, 2 * PART_BYTES)
        except PassingFault as fault:
            raise StoreError(f"{fault}. Write it again.") from None

    def _create(self, content: bytes | pathlib.Path) -> None:
        attempts = 0

        def attempt() -> None:
            nonlocal attempts
            attempts += 1
            self.store.attempt(operations.write, self.key, content, True)

        try:
            gather([attempt])
        except FileExistsError:
            # An earlier attempt may have succeeded, and only its answer been lost.
            ours = content.read_bytes() if isinstance(content, pathlib.Path) else content
            if attempts == 1 or self.read_bytes() != ours:
                raise

    def swap(self, old: bytes | None, new: bytes) -> bool:
        """Replace a small object if it holds `old`, in one step where the store can do that.

        With None, it must not exist.
        """
        if old is None:
            with contextlib.suppress(FileExistsError):
                self.put(new, exclusive=True)
                return True
            return False
        with contextlib.suppress(FileNotFoundError):
            with contextlib.suppress(Unsupported):
                return bool(self.request(operations.swap, old, new, True))
            return bool(self.request(operations.swap, old, new, False))
        return False

    def copy_to(self, target: "StorePath", size: int | None = None) -> None:
        """Have the store copy the object within its bucket. S3 does so for up to 5 GiB.

        S3 may answer 200 with an error in the body, and obstore notices only the two usual ones.
        Given the object's `size`, this also looks for the copy.
        """

        def attempt() -> None:
            self.store.attempt(operations.copy, self.key, target.key)
            with contextlib.suppress(FileNotFoundError):
                if size is None or self.store.attempt(operations.find, target.key).size == size:
                    return
            raise PassingFault(f"Cannot copy {self}: the server agreed, but {target} is no copy")

        gather([attempt])
