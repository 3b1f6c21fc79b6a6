"""Put a bag's or a shard's files in a store, so that they become visible together."""

import contextlib
import json
import pathlib
import secrets
import threading
from collections.abc import Callable, Iterable, Iterator

from bagfile.errors import BagLockedError, CorruptBagError, StoreError
from bagfile.files import read_file
from bagfile.layout import BagFiles
from bagfile.remote.calls import concurrently
from bagfile.remote.path import PART_BYTES, StorePath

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
            return target.put(parts())
    target.put(parts())


class Upload:
    """Files for one folder, which no reader sees before the one named `last`.

    A store has no lock that dies with its holder. So `lock` is an object, and the one that a
    writer found on opening, `stale`, is taken over if it is still there when that writer has
    files to send. A holder that was only slow notices, and fails.

    Args:
        lone_bag: The bag, if the folder is not its own. Such a folder is never listed.
    """

    def __init__(
        self, lock: StorePath, last: str, stale: bytes | None, lone_bag: BagFiles | None = None
    ) -> None:
        self._lock, self._last, self._stale, self._lone_bag = lock, last, stale, lone_bag
        self._folder = lock.parent
        self._names: list[str] = []
        self._claim = b""

    def _present(self, names: Iterable[str]) -> set[str]:
        """Return those of these names that exist in the folder."""
        names = list(names)
        if not self._lone_bag:
            return {path.name for path in self._folder.glob("*")}.intersection(names)
        found = concurrently(lambda name: (self._folder / name).is_file(), names)
        return {name for name, exists in zip(names, found, strict=True) if exists}

    def claim(self, names: Iterable[str]) -> None:
        """Take the lock for files with these names, and remove those of a killed upload."""
        self._names, left = list(names), self._stale_names()
        content = {"writer": secrets.token_hex(16), "files": sorted({*self._names, *left})}
        self._claim = json.dumps(content).encode()
        try:
            self._lock.put(self._claim, exclusive=True)
            left = set()
        except FileExistsError:
            if self._stale is None or read_file(self._lock) != self._stale:
                raise BagLockedError(f"Another writer holds {self._lock}. {_ADVICE}") from None
            self._lock.put(self._claim)
        if self._lone_bag:  # Checksums outlive a sealed bag that was deleted to start again.
            left.add(self._lone_bag.sums.name)
        found = self._present({*self._names, *left, self._last})
        if taken := found & {self._last} or found - left:
            self.release()
            raise FileExistsError(
                f"Another writer has stored {self._folder / min(taken)}. {_ADVICE}"
            )
        if found:
            self._require_lock()
            concurrently(lambda name: (self._folder / name).unlink(), found)

    def _stale_names(self) -> set[str]:
        if self._stale is None:
            return set()
        try:
            names = json.loads(self._stale)["files"]
            if type(names) is list and all("/" not in name and name.strip(".") for name in names):
                return set(names)
        except (ValueError, TypeError, KeyError, AttributeError):
            pass
        raise CorruptBagError(
            f"{self._lock} is not an upload's lock. If no writer is at work, delete it."
        )

    def send(self, local: pathlib.Path, large: threading.Semaphore) -> None:
        """Upload the files in `local`, but for the last. `large` limits the memory for parts."""
        names = [name for name in self._names if name != self._last]
        concurrently(lambda name: self._put(local / name, large), names, threads=16)

    def publish(self, local: pathlib.Path, large: threading.Semaphore) -> None:
        """Upload the last file, if all the others are still ours."""
        checks = [self._require_lock, self._require_files]
        concurrently(lambda check: check(), checks)
        self._put(local / self._last, large)
        # A writer that takes the lock from now on finds the last file, and touches nothing.
        self._require_lock()

    def release(self) -> None:
        """Remove the lock. If that fails, it stays behind like a killed writer's."""
        with contextlib.suppress(OSError):
            self._lock.unlink()

    def _require_lock(self) -> None:
        if read_file(self._lock) != self._claim:
            raise BagLockedError(f"Another writer has taken {self._lock} over. {_ADVICE}")

    def _require_files(self) -> None:
        names = set(self._names) - {self._last}
        if lost := names - self._present(names):
            raise BagLockedError(
                f"Another writer has removed {self._folder / min(lost)}. {_ADVICE}"
            )

    def _put(self, file: pathlib.Path, large: threading.Semaphore) -> None:
        target = self._folder / file.name
        if file.stat().st_size <= _PART:
            try:
                return target.put(file, exclusive=True)
            except FileExistsError:
                raise FileExistsError(f"Another writer has stored {target}. {_ADVICE}") from None
        # The client cannot make an upload in parts create-only, so the lock has to vouch for it.
        with large:
            try:
                put_in_parts(target, file, self._require_lock)
            except StoreError:  # A file also goes after a fork, and in parts of any size.
                self._require_lock()
                target.put(file)
        if read_file(self._lock) != self._claim:
            raise BagLockedError(
                f"Another writer has taken {self._lock} over, and its {target.name} may have been "
                f"replaced by ours. Delete what it stored there, and write that again. {_ADVICE}"
            )
