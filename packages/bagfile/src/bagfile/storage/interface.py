"""What a place that keeps files can do. The base class does it with a path object's methods."""

import contextlib
import functools
import pathlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, Protocol, TypeVar

from bagfile.storage.concurrency import concurrently
from bagfile.storage.files import AnyPath, Buffer, File, os_file
from bagfile.storage.locks import Lock, is_held

T = TypeVar("T")


class Uploader(Protocol):
    """Builds folders of bags on the local disk and sends them to a store, to appear in order.

    After a failure no later folder appears. `close` reports it and keeps what was not stored, as
    a kill does too, for the next writer on this machine to take up.

    Attributes:
        error: The first failure of an upload.
        stored: The rows that are known to be in the store, with those from before this writer.
    """

    # The role of a writer that can make its records again, so that a kill need not keep them.
    SCRATCH: str = "scratch"
    error: BaseException | None
    stored: int

    def taking_up(
        self, append: bool | None, check: Callable[[list[pathlib.Path]], object] = bool
    ) -> contextlib.AbstractContextManager[list[pathlib.Path]]:
        """Give the folders that an earlier writer did not get stored, to `open` in this block.

        They are the newest for which `check` does not raise. The user is told of any others.
        """

    def open(
        self,
        name: str,
        lock: AnyPath,
        last: str,
        stale: bytes | None,
        make: Callable[[pathlib.Path], T],
        on_sealed: Callable[[pathlib.Path], object] | None = None,
    ) -> T:
        """Return the `GroupWriter` that `make` opens in the local folder `name`, new or taken up.

        Args:
            lock: The upload's lock. The files go to its folder.
            last: The name of the file that makes the others visible to readers.
            stale: What the lock held when the writer began, if a killed writer left it.
            on_sealed: Called with the local folder once its files are final, on another thread.
        """

    def send(self) -> None:
        """Start to upload the open folder, if there is one."""

    def wait(self, for_all: bool) -> None:
        """Wait until all is stored, or else until there is room for more, or until a failure."""

    def sync(self) -> None:
        """Make the open folder's name survive a loss of power, as a flush does its records."""

    def interrupt(self, cause: BaseException) -> None:
        """Keep the open folder local, if half of it would look whole and could not be continued."""

    def close(self) -> None:
        """Upload what is left, and wait for it. Closing again does nothing."""

    def clear(self, lock: AnyPath, last: str, stale: bytes) -> None:
        """Remove a killed writer's half of an upload, unless that writer turns out to be alive."""


class Storage:
    """A place that keeps files.

    This class serves another library's paths, or the user's own. It needs only `/`, `name`,
    `exists`, `mkdir`, `glob` and `open` of them. A subclass overrides whatever it can do faster
    or more safely, and its paths name it in their attribute `storage`.

    Attributes:
        remote: Whether each call is a round trip, so that calls should be few and made together.
        writes_in_place: Whether files grow where they are. If not, `uploader` sends each folder
            whole, and it never changes.
        can_list: Whether `list_folder` can tell what is there. A web server cannot.
        can_remove: Whether files can be removed and moved. Path objects agree on no way to.
    """

    remote = False
    writes_in_place = True
    can_list = True
    can_remove = False

    # Finding files.

    def list_folder(self, folder: AnyPath) -> list[AnyPath]:
        """Return the files and folders directly below a folder."""
        return list(folder.glob("*")) if self.can_list else []

    def is_file(self, path: AnyPath) -> bool:
        """Tell whether a file exists. Unless it costs more to look for them, folders count too."""
        return bool(path.exists())

    def is_folder(self, path: AnyPath) -> bool:
        """Tell a folder from a file. Off a local disk, a folder has to hold something."""
        return any(True for _ in path.glob("*"))

    def may_mean_missing(self, error: OSError) -> bool:
        """Tell whether a missing file gives this error, as a refusal does in some buckets."""
        refused = self.remote and isinstance(error, PermissionError)
        return refused or isinstance(error, FileNotFoundError | NotADirectoryError)

    def local_path(self, path: AnyPath) -> pathlib.Path | None:
        """Return the path for the operating system and other libraries, if on a local disk."""
        return None

    def local_path_for_writing(self, path: AnyPath) -> pathlib.Path | None:
        """Do the same, and also look behind a path object, which may create an empty file."""
        with path.open("rb" if path.exists() else "wb") as handle:
            raw = os_file(handle)
            if raw and not isinstance(raw.name, int):
                return pathlib.Path(raw.name).absolute()
        return None

    # Making many calls.

    def map(self, function: Callable[[Any], T], items: Iterable[Any]) -> list[T]:
        """Return `[function(item) for item in items]`, on threads where the calls would wait."""
        return concurrently(function, items, threads=32 if self.remote else 16)

    def map_in_order(self, function: Callable[[Any], T], items: Iterable[Any]) -> Iterable[T]:
        """Do the same so that no call sees an older state of a growing file than the one before."""
        return map(function, items) if self.writes_in_place else self.map(function, items)

    # Reading.

    def open_file(self, path: AnyPath) -> File | None:
        """Open a file to read ranges from, or return None if it does not exist."""
        with contextlib.suppress(FileNotFoundError):
            return File(path.open("rb"), path) if path.exists() else None
        return None

    def open_together(self, heads: Mapping[AnyPath, int]) -> dict[AnyPath, File | OSError]:
        """Open files at once, each with so many first bytes at hand, if that saves round trips."""
        return {}

    def read_file(self, path: AnyPath) -> bytes | None:
        """Return a whole file, or None if it does not exist."""
        if file := self.open_file(path):
            with contextlib.closing(file):
                return file.read(0, file.size)
        return None

    def identify(self, path: AnyPath) -> Iterator[bytes]:
        """Yield bytes to hash that tell a file's content from any other: by default, all of it."""
        with path.open("rb") as handle:
            yield from iter(functools.partial(handle.read, 1 << 20), b"")
            yield b"\0%d\0" % handle.tell()

    def open_bags(self, bags: Sequence[Any], cache_index: bool) -> Any:
        """Return this storage's own `Bags` for these snapshots, or None to read their files."""
        return None

    # Writing.

    def write_file(
        self, path: AnyPath, chunks: Iterable[Buffer], *, sync: bool = True, like: AnyPath = None
    ) -> None:
        """Write a whole file. On a local disk or in a store, it appears complete or not at all.

        A local file keeps its permissions. A new one gets those of the file `like`, if that exists.
        """
        with path.open("wb") as handle:
            for chunk in chunks:
                handle.write(bytes(chunk))

    def swap(self, path: AnyPath, old: bytes | None, new: bytes, like: AnyPath = None) -> bool:
        """Replace a small file that held `old`, or None. Return False if a rival has changed it.

        Only a storage with conditional writes compares. Elsewhere, the caller holds a `lock`.
        """
        self.write_file(path, [new], like=like)
        return True

    @contextlib.contextmanager
    def new_file(self, path: AnyPath) -> Iterator[IO[bytes]]:
        """Give a file to write, of which nothing reaches `path` unless the block ends well."""
        import tempfile

        with tempfile.TemporaryFile() as draft:
            yield draft
            draft.seek(0)
            self.write_file(path, iter(functools.partial(draft.read, 1 << 23), b""))

    @contextlib.contextmanager
    def new_folder(self, path: AnyPath) -> Iterator[AnyPath]:
        """Give a folder to fill. On a local disk, it becomes `path` only if the block ends well."""
        yield path

    def make_folder(self, folder: AnyPath) -> None:
        """Make a folder and its parents, unless it exists. Refuse if nothing can be written."""
        if not folder.exists():
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except TypeError:  # Path objects written for Granular 0.21 take no arguments.
                folder.mkdir()

    def uploader(
        self, owner: object, target: AnyPath, role: str, all_or_nothing: bool = False
    ) -> Uploader | None:
        """Return what brings a writer's folders here, or None if it writes them in place.

        Args:
            owner: The writer. If it is freed, or Python exits, the uploader closes.
            target: What the writer writes.
            role: "bag" or "dataset", which is also the name of the one folder; or else that of
                a writer whose folders lie below `target`. Writers that share a target have
                roles that differ only after a dot.
            all_or_nothing: Whether `interrupt` keeps the open folder out of the store.
        """
        return None

    def reserve(self, lock: AnyPath, last: str) -> None:
        """Show readers that an upload to this folder is to come, unless one has begun or ended."""

    # Removing and moving. All but `remove` need `can_remove`.

    def remove(self, path: AnyPath, tombstone: bytes = b"", old: bytes | None = None) -> None:
        """Remove a file if it exists. Where that cannot be done, write `tombstone` to it.

        Given `old`, spare a file that a rival has changed since, as `swap` does.
        """
        if path.exists():
            self.write_file(path, [tombstone])

    def sizes_below(self, folder: AnyPath) -> dict[str, int]:
        """Return the size of each file at any depth, by its name relative to the folder."""
        raise NotImplementedError

    def remove_folder(self, folder: AnyPath) -> None:
        """Remove a folder with all that it holds, if it exists."""
        raise NotImplementedError

    def move(self, moves: Sequence[tuple[AnyPath, AnyPath, int]]) -> None:
        """Move each source, of a given size, to its target. A store leaves the source there too."""
        raise NotImplementedError

    # Locking.

    def lock(self, path: AnyPath) -> Lock:
        """Take a lock that ends with this process, or raise `BagLockedError`."""
        return Lock()

    def is_locked(self, path: AnyPath) -> bool:
        """Tell whether a live process has a lock. Without the means to tell, none has."""
        if file := self.open_file(path):
            with contextlib.closing(file):
                return is_held(file)
        return False
