"""A folder of entries that one user's processes share, within a size limit.

It holds a few segments. Each is a file with a hash table, and then entries that are appended
under a lock. No entry is ever changed: room is made by deleting the oldest segment. So readers map
the files, take no lock, and check an entry's hash only the first time that they use it.
"""

import contextlib
import io
import logging
import os
import pathlib
import re
import stat
import threading
import time
import weakref
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from bagfile.read.arena import ALIGN, CAN_MAP, Arena
from bagfile.records import Bytes, Ints
from bagfile.settings import network
from bagfile.storage.concurrency import after_fork
from bagfile.storage.files import File
from bagfile.storage.filesystem import is_private

Words = NDArray[np.uint64]

SEGMENTS = 8
# A bucket of the table has this many keys, then as many offsets, sizes and hashes.
WAYS = 8
_BUCKET = 4 * 8 * WAYS
_BYTES_A_BUCKET = 8 << 10
_NAME = re.compile(r"(\d{12})-([1-9]\d{0,15})\.records1")
_LOOK_SECONDS = 2.0


def _buckets(capacity: int) -> int:
    return capacity // _BYTES_A_BUCKET


def _open_privately(path: "str | os.PathLike[str]", flags: int) -> int:
    """Open a file that only this user can read, also if someone has replaced its folder."""
    descriptor = os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)
    if os.fstat(descriptor).st_uid != os.geteuid():
        os.close(descriptor)
        raise PermissionError(f"{path} is another user's.")
    return descriptor


def _private_folder(folder: pathlib.Path) -> pathlib.Path:
    """Return the folder or, if others can write there, one inside it where they cannot."""
    folder.mkdir(0o700, parents=True, exist_ok=True)
    for file in folder.glob("*.records1"):  # Whatever made them may have let others read them.
        with contextlib.suppress(OSError):
            if (found := file.lstat()).st_mode & 0o077 and found.st_uid == os.geteuid():
                file.unlink()
    if is_private(folder.stat()):
        return folder
    own = folder / f"user{os.geteuid()}"
    with contextlib.suppress(OSError):
        own.mkdir(0o700, exist_ok=True)
        if is_private(found := own.lstat()) and stat.S_ISDIR(found.st_mode):
            return own
    raise PermissionError(
        f"The disk cache would be shared with other users: {folder} is not yours alone, and "
        f"neither can {own} be. Set network.cache_dir to a folder of your own."
    )


class _Room:
    """A range of addresses, in which a segment keeps its place once it has been mapped."""

    def __init__(self, size: int, segments: int) -> None:
        self.arena, self.size, self.used = Arena(size, segments), size, 0
        self.placed: dict[str, tuple[File, int]] = {}
        weakref.finalize(self, _close, self.placed)
        # For each slot, the seed and the offset that this process has found sound.
        self.sound = np.zeros(WAYS * _buckets(size), np.uint64)

    def holds(self, names: list[tuple[str, int]]) -> bool:
        """Tell whether these segments fit, and include all that it has."""
        new = sum(capacity for name, capacity in names if name not in self.placed)
        return self.used + new <= self.size and self.placed.keys() <= dict(names).keys()

    def place(self, path: pathlib.Path, capacity: int) -> None:
        with contextlib.suppress(FileNotFoundError):
            file = File(io.FileIO(path), path)
            has_table = file.size >= _buckets(capacity) * _BUCKET
            if not (has_table and is_private(os.fstat(file.descriptor or 0))):
                return file.close()
            file.size = capacity  # Entries to come are mapped too, and touched only once there.
            at, self.used = self.used, self.used + capacity
            self.arena.place(at, file, 0, capacity, copy=False)
            self.placed[path.name] = file, at


class _Mapped:
    """The segments that there were at one moment, newest first."""

    def __init__(self, folder: pathlib.Path, names: list[tuple[str, int]], room: _Room) -> None:
        for name, capacity in names:
            if name not in room.placed:
                room.place(folder / name, capacity)
        placed = [room.placed[name] for name, _ in names if name in room.placed]
        self.names, self.room, self.arena, self.sound = names, room, room.arena, room.sound
        self.files = [file for file, _ in placed]
        self.starts = np.array([at for _, at in placed], np.int64)
        self.buckets = np.array([_buckets(file.size) for file in self.files], np.int64)
        self.slots = WAYS * (self.starts // _BYTES_A_BUCKET)
        self.words = self.arena.bytes.view("<u8")
        self.rows = self.arena.bytes.view(f"V{8 * WAYS}")

    def find(self, keys: Words, seeds: Words) -> tuple[Ints, Ints]:
        if not self.files:
            return np.zeros(len(keys), np.int64), np.arange(len(keys))
        buckets = (keys >> np.uint64(20)).view(np.int64)[:, None] % self.buckets
        rows = 4 * buckets + self.starts // (8 * WAYS)
        matches = self.rows.take(rows).view("<u8") == keys[:, None]
        each, best = np.arange(len(keys)), matches.argmax(1)
        segments, ways = np.divmod(best, WAYS)
        places = WAYS * rows[each, segments] + ways
        slots = self.slots[segments] + WAYS * buckets[each, segments] + ways
        offsets, found = self.words.take(places + WAYS), matches[each, best]
        marks = seeds + offsets
        for row in np.flatnonzero(found & (self.sound.take(slots) != marks)).tolist():
            segment, place = int(segments[row]), int(places[row])
            if self._is_sound(segment, int(offsets[row]), place, int(seeds[row])):
                self.sound[slots[row]] = marks[row]
            else:
                found[row] = False
        return offsets.view(np.int64) + self.starts[segments], np.flatnonzero(~found)

    def _is_sound(self, segment: int, offset: int, place: int, seed: int) -> bool:
        size, digest = self.words[place + 2 * WAYS : place + 4 * WAYS : WAYS].tolist()
        length = os.fstat(self.files[segment].descriptor or 0).st_size
        if offset % 8 or offset + size > min(length, self.files[segment].size):
            return False
        start = int(self.starts[segment]) + offset
        return bool(xxh3_64_intdigest(self.arena.bytes.data[start : start + size], seed) == digest)


def _close(placed: dict[str, tuple[File, int]]) -> None:
    for file, _ in placed.values():
        file.close()


class Cache:
    """One process's use of the folder."""

    def __init__(self, folder: pathlib.Path, limit: int) -> None:
        if not CAN_MAP:
            raise OSError("The disk cache needs 64-bit Linux or macOS. Unset network.cache_dir.")
        if limit < 1 << 20:
            raise ValueError(f"network.cache_bytes must be at least {1 << 20}, not {limit}.")
        self._folder, self._limit = _private_folder(folder), limit
        self._capacity = limit // SEGMENTS // ALIGN * ALIGN
        self._mapped, self._looked = _Mapped(self._folder, [], _Room(0, 0)), -_LOOK_SECONDS
        self._warned = False

    def _names(self) -> list[tuple[str, int]]:
        """Return each segment's name and capacity, newest first."""
        with contextlib.suppress(FileNotFoundError):
            found = filter(None, map(_NAME.fullmatch, os.listdir(self._folder)))
            names = [(match[0], int(match[2])) for match in found if not int(match[2]) % ALIGN]
            return sorted(names, reverse=True)
        return []

    def _look(self) -> _Mapped:
        with _mapping:
            names, self._looked = self._names(), time.monotonic()
            if names != self._mapped.names or len(names) > len(self._mapped.files):
                room = self._mapped.room
                if not room.holds(names):  # The old one lasts as long as records point into it.
                    size = max(sum(capacity for _, capacity in names), SEGMENTS * self._capacity)
                    room = _Room(size, SEGMENTS + len(names))
                self._mapped = _Mapped(self._folder, names, room)
            return self._mapped

    def _current(self) -> _Mapped:
        # A deleted segment takes up the disk for as long as it is mapped.
        return self._look() if time.monotonic() > self._looked + _LOOK_SECONDS else self._mapped

    @property
    def buffer(self) -> Bytes:
        """What `find` gives. For as long as that is one object, entries keep their places."""
        return self._current().arena.bytes

    def find(self, keys: Words, seeds: Words) -> tuple[Bytes, Ints, Ints]:
        """Return a buffer, where each entry starts in it, and which entries it lacks."""
        mapped = self._current()
        entries, missing = mapped.find(keys, seeds)
        if len(missing) and (newer := self._look()) is not mapped:
            mapped, (entries, missing) = newer, newer.find(keys, seeds)
        return mapped.arena.bytes, entries, missing

    def add(self, keys: Words, seeds: Words, entries: Sequence[bytes]) -> None:
        """Store entries, as far as the disk allows."""
        room = self._capacity - _buckets(self._capacity) * _BUCKET
        rows = zip(keys.tolist(), seeds.tolist(), entries, strict=True)
        todo = [(k, xxh3_64_intdigest(e, seed), e) for k, seed, e in rows if len(e) <= room]
        try:
            with self._locked():
                names = self._names()
                fresh = not names or names[0][1] != self._capacity
                while todo:
                    path = self._folder / (self._new_segment() if fresh else names[0][0])
                    with (
                        open(path, "r+b", buffering=0, opener=_open_privately) as file,
                        open(path, "ab", opener=_open_privately) as end,
                    ):
                        while todo and self._append(file.fileno(), end.fileno(), *todo[-1]):
                            todo.pop()
                    fresh = True
        except OSError as error:
            if not self._warned:
                self._warned = True
                logging.getLogger("granular").warning("Cannot add to the cache: %s", error)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        import fcntl

        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        # Unlike flock, this kind of lock is not inherited by a fork. It does not stop threads.
        with _adding, open(self._folder / "lock", "ab", opener=_open_privately) as lock:
            fcntl.lockf(lock, fcntl.LOCK_EX)
            yield

    def _new_segment(self) -> str:
        names = self._names()
        # The time, so that no name comes back after someone has emptied the folder.
        number = max(int(names[0][0][:12]) + 1 if names else 0, int(time.time() * 100))
        if names and (self._folder / names[0][0]).stat().st_size < _buckets(names[0][1]) * _BUCKET:
            (self._folder / names.pop(0)[0]).unlink()  # Its maker was killed.
        while names and sum(capacity for _, capacity in names) + self._capacity > self._limit:
            (self._folder / names.pop()[0]).unlink(missing_ok=True)
        name = f"{number:012}-{self._capacity}.records1"
        with open(self._folder / name, "xb", opener=_open_privately) as file:
            file.truncate(_buckets(self._capacity) * _BUCKET)
        return name

    def _append(self, file: int, end: int, key: int, digest: int, entry: bytes) -> bool:
        """Write an entry, then its slot with the key last. Return False if the segment is full."""
        buckets, size = _buckets(self._capacity), os.fstat(file).st_size
        offset, bucket = size + -size % 8, (key >> 20) % buckets * _BUCKET
        if size < buckets * _BUCKET or offset + len(entry) > self._capacity:
            return False
        slots = np.frombuffer(os.pread(file, _BUCKET, bucket), "<u8").reshape(4, WAYS).tolist()
        way = next((slots[0].index(word) for word in (key, 0) if word in slots[0]), None)
        if way is None:
            return False
        at = slots[1][way]
        if slots[0][way] and at < size and os.pread(file, len(entry), at) == entry:
            offset = at  # Someone else fetched it too, or only its slot was damaged.
        else:
            # Appending overwrites nothing, even when the lock was deleted and two are writing.
            os.writev(end, [bytes(offset - size), entry])
            if os.lseek(end, 0, os.SEEK_CUR) != offset + len(entry):
                return True  # That, or a full disk, or an entry past 2 GiB. Leave it out.
        for row, word in (1, offset), (2, len(entry)), (3, digest), (0, key):
            os.pwrite(file, word.to_bytes(8, "little"), bucket + 8 * (row * WAYS + way))
        return True


_adding, _mapping = threading.Lock(), threading.Lock()
_caches: "weakref.WeakValueDictionary[tuple[str, int], Cache]" = weakref.WeakValueDictionary()


def _reset_locks() -> None:
    global _adding, _mapping
    _adding, _mapping = threading.Lock(), threading.Lock()


after_fork(_reset_locks)


def current_cache() -> Cache:
    """Return the cache that the settings name."""
    key = os.path.abspath(os.path.expanduser(network.cache_dir or "")), network.cache_bytes
    return _caches.get(key) or _caches.setdefault(key, Cache(pathlib.Path(key[0]), key[1]))
