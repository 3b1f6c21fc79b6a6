"""The path of an object, or of a prefix that stands for a folder."""

import contextlib
import fnmatch
import functools
import io
import os
import pathlib
import sys
from collections.abc import Iterable
from typing import Any, Self

from bagfile.cloud import operations
from bagfile.cloud.calls import PassingFault, gather
from bagfile.cloud.operations import Version
from bagfile.cloud.store import PastTheEnd, Store, Unsupported
from bagfile.errors import StoreError

# Larger uploads go in parts of at least this size, several at once.
PART_BYTES = 8 << 20
Content = bytes | bytearray | memoryview | pathlib.Path | Iterable[bytes | memoryview]


class StorePath:
    """An `s3://`, `gs://` or `https://` URL that acts like a `pathlib.Path`. `as_path` makes one.

    Its methods retry passing faults. It pickles with the credentials that it was given, and
    never shows them.
    """

    __slots__ = ("_parent", "name", "store")  # A dataset may hold a million of these.

    def __init__(self, store: Store, parent: "StorePath | None" = None, name: str = "") -> None:
        self.store, self._parent, self.name = store, parent, name

    def __truediv__(self, names: str) -> "StorePath":
        path = self
        for name in names.split("/"):
            if name == "..":
                path = path.parent
            elif name not in ("", "."):
                path = StorePath(self.store, path, sys.intern(name))
        return path

    @property
    def parent(self) -> "StorePath":
        """The folder. That of a bucket is the bucket."""
        return self._parent or self

    @property
    def key(self) -> str:
        """The name within the bucket."""
        above = self._parent.key if self._parent else ""
        return f"{above}/{self.name}" if above else self.name

    @property
    def is_web(self) -> bool:
        """Whether this is plain HTTP, which can be neither listed nor written."""
        return self.store.scheme.startswith("http")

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
        return StorePath, (self.store, self._parent, self.name)

    def _request(self, operation: Any, *args: Any) -> Any:
        if self.is_web and operation in (operations.browse, operations.search):
            raise StoreError(f"Cannot list {self}: plain HTTP has no listings.")
        return gather([functools.partial(self.store.attempt, operation, self.key, *args)])[0]

    def version(self) -> Version:
        """Return the object's `size` and `etag`."""
        version: Version = self._request(operations.find)
        return version

    def is_file(self) -> bool:
        """Tell whether the object exists."""
        with contextlib.suppress(FileNotFoundError):
            return bool(self.name and self.version())
        return False

    def exists(self) -> bool:
        """Tell whether the object exists, or any below it. That may take two requests."""
        with contextlib.suppress(FileNotFoundError):
            return self.is_file() or (not self.is_web and bool(self._request(operations.search, 1)))
        return False

    def glob(self, pattern: str) -> "list[StorePath]":
        """Return the objects and folders directly below whose names match, in order."""
        names = self._request(operations.browse)
        return [self / name for name in names if fnmatch.fnmatchcase(name, pattern)]

    def listing(self) -> dict[str, Version]:
        """Return all objects below, at any depth, by their names relative to this folder."""
        skip = len(self.key) + bool(self.key)
        found = self._request(operations.search, None)
        return {key[skip:]: version for key, version in found if key[skip:]}

    def read_bytes(self) -> bytes:
        """Return the whole object."""
        return bytes(self._request(operations.read, None)[0])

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
        self.require(version, found)
        if len(data) != max(min(stop, found.size) - start, 0):
            raise PassingFault(f"Cannot read {self}: the answer was cut short")
        return data, found

    def try_open(self, head: int) -> "Download | OSError":
        """Make one attempt at opening, with some first bytes. Return a refusal, or an absence."""
        try:
            if not head:
                return Download(self, self.store.attempt(operations.find, self.key))
            data, version = self.try_range(0, head, None)
            return Download(self, version, bytes(data))
        except (FileNotFoundError, PermissionError) as error:
            return error

    def require(self, version: Version | None, found: Version | None) -> None:
        """Raise if the object is no longer the one that was seen before."""
        if version is not None and found != version:
            raise StoreError(
                f"{self} has changed since it was opened. If it was replaced on purpose, open it "
                "again."
            )

    def open(self, mode: str = "rb", buffering: int = -1) -> Any:
        """Open for reading, where each `read` is a request; or for "wb" or "xb" on closing."""
        if mode == "rb":
            return Download(self, self.version())
        if mode not in ("wb", "xb"):
            raise ValueError(f"{self} can be opened with 'rb', 'wb' or 'xb', not with {mode!r}.")
        self._require_bucket()
        return _Upload(self, exclusive=mode == "xb")

    def mkdir(self, parents: bool = False, exist_ok: bool = False) -> None:
        """Do nothing: a folder exists once it holds an object."""
        self._require_bucket()

    def _require_bucket(self) -> None:
        if self.is_web:
            raise PermissionError(f"Cannot write to {self}. Use an s3:// or gs:// URL.")

    def put(self, content: Content, *, exclusive: bool = False) -> None:
        """Store bytes, a local file or a stream of chunks. The object appears whole or not at all.

        With `exclusive`, which takes one request and so at most 5 GiB, raise FileExistsError if
        the object exists. A stream's parts are retried, but it cannot be started again.
        """
        self._require_bucket()
        if isinstance(content, pathlib.Path):
            size = content.stat().st_size
        elif isinstance(content, bytes | bytearray | memoryview):
            size = len(content := bytes(content))
        elif exclusive:
            size = len(content := b"".join(content))
        else:
            try:
                chunks = (bytes(chunk) for chunk in content)
                self.store.attempt(operations.upload, self.key, chunks, 2 * PART_BYTES)
            except PassingFault as fault:
                raise StoreError(f"{fault}. Write it again.") from None
            return
        if exclusive:
            self._create(content)
        elif size > 2 * PART_BYTES:
            self._request(operations.upload, content, max(PART_BYTES, size // 9000))
        else:
            self._request(operations.write, content, False)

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
                return bool(self._request(operations.swap, old, new, True))
            return bool(self._request(operations.swap, old, new, False))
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

    def unlink(self, missing_ok: bool = True) -> None:
        """Delete the object. Stores do not tell whether it existed."""
        self._require_bucket()
        with contextlib.suppress(FileNotFoundError):
            self._request(operations.delete)


class Download(io.RawIOBase):
    """One version of an object, as a file. `head` is its first bytes, if they are known."""

    def __init__(self, path: StorePath, version: Version, head: bytes = b"") -> None:
        self.path, self.version, self._head, self._at = path, version, head, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self.version.size)[whence]
        return self._at

    def read(self, size: int | None = -1) -> bytes:
        start, end = self._at, self.version.size
        stop = end if size is None or size < 0 else min(start + size, end)
        known = stop <= len(self._head)
        data = self._head[start:stop] if known else self.path.read_range(start, stop, self.version)
        self._at += len(data)
        return data

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)


class _Upload:
    """Collects bytes in a local file, so that the upload can be retried. Only `close` stores."""

    def __init__(self, path: StorePath, exclusive: bool) -> None:
        import tempfile

        self._path, self._exclusive, self._folder = path, exclusive, tempfile.TemporaryDirectory()
        self._local = pathlib.Path(self._folder.name, "upload")
        self._file = self._local.open("wb")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)

    def close(self) -> None:
        if not self._file.closed:
            with self._folder:
                self._file.close()
                self._path.put(self._local, exclusive=self._exclusive)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if kind:
            with self._folder:
                self._file.close()
        self.close()
