"""Put a bag's or a shard's files in a store, so that they become visible together."""

import contextlib
import hashlib
import json
import pathlib
import secrets
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

from xxhash import xxh3_128

from bagfile.cloud.path import PART_BYTES, StorePath
from bagfile.errors import BagLockedError, CorruptBagError, StoreError
from bagfile.format.names import BagFiles
from bagfile.storage import concurrently, read_file

_ADVICE = "Give each writer a path, or shards, of its own."
# A stream's part. The client retries each, and we the whole.
_PART, _STREAM_TRIES = 2 * PART_BYTES, 3


def put_in_parts(
    target: StorePath, source: pathlib.Path | StorePath, check: Callable[[], object] | None = None
) -> None:
    """Copy a large file to a store. If `check` raises after the last part, they are not joined."""

    def parts() -> Iterator[bytes]:
        with source.open("rb") as handle:
            while part := handle.read(_PART):
                yield part
        if check:
            check()

    for _ in range(_STREAM_TRIES - 1):
        with contextlib.suppress(StoreError):
            return target.put_stream(parts())
    target.put_stream(parts())


def is_stored(file: pathlib.Path, target: StorePath) -> bool:
    """Tell whether an object exists, and has a file's bytes."""
    with contextlib.suppress(FileNotFoundError), file.open("rb") as ours:
        theirs = target.open("rb")
        parts = iter(lambda: ours.read(_PART), b"")
        same_size = theirs.version.size == file.stat().st_size
        return same_size and all(part == theirs.read(_PART) for part in parts)
    return False


def _digest(file: pathlib.Path | None) -> str | None:
    if file is None:
        return None
    with file.open("rb") as handle:
        return hashlib.file_digest(handle, xxh3_128).hexdigest()


class _Pending(NamedTuple):
    """A request that would take effect however late it came, and whoever held the lock by then."""

    name: str
    digest: str | None  # Of what it stores. None if it deletes.
    spool: str


class Upload:
    """Files for one folder, which no reader sees before the one named `last`.

    A store has no lock that dies with its holder. So `lock` is an object, and the one that a
    writer found on opening, `stale`, is taken over if it is still there when that writer has
    files to send. A holder that was only slow notices, and fails.

    Its late requests must then do no harm. Most are create-only. The others, which delete a file
    or join its parts, are entered in the lock first, and keep out a writer that they could hurt.

    Args:
        lone_bag: The bag, if the folder is not its own. Such a folder is never listed.
    """

    def __init__(
        self, lock: StorePath, last: str, stale: bytes | None, lone_bag: BagFiles | None = None
    ) -> None:
        self._lock, self._last, self._stale, self._lone_bag = lock, last, stale, lone_bag
        self._folder = lock.parent
        self._files: dict[str, pathlib.Path] = {}
        # The names that earlier holders may have stored, and ours that need not be sent.
        self._left, self._sent = set[str](), set[str]()
        self._pending: list[_Pending] = []
        self._claim, self._spool, self._mutex = b"", "", threading.Lock()

    def _present(self, names: Iterable[str]) -> set[str]:
        """Return those of these names that exist in the folder."""
        names = list(names)
        if not self._lone_bag:
            return {path.name for path in self._folder.glob("*")}.intersection(names)
        found = concurrently(lambda name: (self._folder / name).is_file(), names)
        return {name for name, exists in zip(names, found, strict=True) if exists}

    def claim(
        self, files: Iterable[pathlib.Path], spool: str = "", ended: Collection[str] = ()
    ) -> None:
        """Take the lock for these files, and remove what differs of a killed upload.

        Args:
            spool: The name of this writer's spool.
            ended: Those of writers that are known to make no more requests.
        """
        self._files, self._spool = {file.name: file for file in files}, spool
        try:
            self._claim = self._content()
            self._lock.put(self._claim, exclusive=True)
        except FileExistsError:
            self._take_over(ended)
        if self._lone_bag:  # Checksums outlive a sealed bag that was deleted to start again.
            self._left.add(self._lone_bag.sums.name)
        found = self._present({*self._files, *self._left, self._last})
        if taken := found & {self._last} or found - self._left:
            self.release()
            raise self._taken(min(taken))
        names = sorted(found & self._files.keys())
        same = concurrently(self._is_stored, names, threads=4)
        self._sent = {name for name, is_same in zip(names, same, strict=True) if is_same}
        self._remove(found - self._sent)

    def _take_over(self, ended: Collection[str]) -> None:
        if self._stale is None or read_file(self._lock) != self._stale:
            raise BagLockedError(f"Another writer holds {self._lock}. {_ADVICE}") from None
        if self._present([self._last]):
            raise self._taken(self._last) from None
        self._left, pending, holder, sends = self._parse(self._stale)
        self._pending = [request for request in pending if request.spool not in ended]
        harmed = {r.name for r in self._pending if r.digest != _digest(self._files.get(r.name))}
        # A file that we lack, such as an index, would change how ours are read if it came late.
        if self._files and holder not in ended and (strays := sends - self._files.keys()):
            harmed |= strays - self._present(strays)
        if harmed:
            raise BagLockedError(
                f"Another writer may be about to change {self._folder / min(harmed)}. If it has "
                f"ended, delete {self._lock} and the files that it lists, and go on with "
                "append=True."
            ) from None
        self._claim = self._stale
        self._update()

    def _parse(self, stale: bytes) -> tuple[set[str], list[_Pending], str, set[str]]:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            content = json.loads(stale)
            names = content["files"]
            if type(names) is list and all("/" not in name and name.strip(".") for name in names):
                pending = [_Pending(*each) for each in content.get("pending", ())]
                sends = set(content.get("sends", ())).intersection(names)
                return set(names), pending, str(content.get("spool")), sends
        raise CorruptBagError(
            f"{self._lock} is not an upload's lock. If no writer is at work, delete it."
        )

    def _content(self) -> bytes:
        # No content comes twice, so that a late replacement of the lock never finds its match.
        content = {
            "writer": secrets.token_hex(16),
            "spool": self._spool,
            "sends": sorted(self._files),
            "files": sorted({*self._files, *self._left}),
            "pending": self._pending,
        }
        return json.dumps(content).encode()

    def _update(self, begun: Iterable[_Pending] = (), answered: Iterable[_Pending] = ()) -> None:
        """Rewrite the lock, if it is still ours."""
        with self._mutex:
            self._pending += begun
            for request in answered:
                self._pending.remove(request)
            content = self._content()
            if not self._lock.swap(self._claim, content):
                raise self._lost()
            self._claim = content

    def _remove(self, names: Collection[str]) -> None:
        if requests := [_Pending(name, None, self._spool) for name in names]:
            self._update(begun=requests)
            concurrently(lambda name: (self._folder / name).unlink(), names)
            self._update(answered=requests)

    def send(self, large: threading.Semaphore) -> None:
        """Upload the files, but for the last. `large` limits the memory for parts."""
        names = sorted(self._files.keys() - self._sent - {self._last})
        concurrently(lambda name: self._put(name, large), names, threads=16)

    def publish(self, large: threading.Semaphore) -> None:
        """Upload the last file, if all the others are still ours."""
        checks = [self._require_lock, self._require_files]
        concurrently(lambda check: check(), checks)
        self._put(self._last, large)
        # A writer that takes the lock from now on finds the last file, and touches nothing.
        self._require_lock()

    def release(self) -> None:
        """Remove the lock. If that fails, it stays behind like a killed writer's."""
        with contextlib.suppress(OSError):
            self._lock.unlink()

    def _lost(self) -> BagLockedError:
        return BagLockedError(f"Another writer has taken {self._lock} over. {_ADVICE}")

    def _taken(self, name: str) -> FileExistsError:
        return FileExistsError(f"Another writer has stored {self._folder / name}. {_ADVICE}")

    def _is_stored(self, name: str) -> bool:
        return is_stored(self._files[name], self._folder / name)

    def _require_lock(self) -> None:
        if read_file(self._lock) != self._claim:
            raise self._lost()

    def _require_files(self) -> None:
        names = self._files.keys() - {self._last}
        if lost := names - self._present(names):
            raise BagLockedError(
                f"Another writer has removed {self._folder / min(lost)}. {_ADVICE}"
            )

    def _put(self, name: str, large: threading.Semaphore) -> None:
        file, target = self._files[name], self._folder / name
        if file.stat().st_size > _PART:
            with large:
                return self._put_in_parts(file, target)
        with contextlib.suppress(FileExistsError):
            return target.put(file, exclusive=True)
        if name not in self._left:
            raise self._taken(name)
        if not self._is_stored(name):  # An earlier holder's put came late.
            self._remove([name])
            self._put(name, large)

    def _put_in_parts(self, file: pathlib.Path, target: StorePath) -> None:
        """The client cannot make the request that joins parts create-only."""
        request = [_Pending(file.name, _digest(file), self._spool)]
        try:
            # Each try is entered, and only the one that was answered is struck out.
            put_in_parts(target, file, lambda: self._update(begun=request))
        except StoreError:  # A file also goes after a fork, and in parts of any size.
            self._update(begun=request)
            target.put(file)
        else:
            self._update(answered=request)
