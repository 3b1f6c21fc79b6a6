"""A writer's side of the manifest: unfinished from its start, and finished by a clean close."""

import contextlib
import itertools
import json
import math
import os
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from bagfile import BagLockedError, CorruptBagError
from bagfile.columns import (
    FOLDER_LOCK,
    Lock,
    StorePath,
    concurrently,
    is_local,
    is_path_object,
    make_folder,
    on_disk,
    read_file,
    remove_drafts,
    sync_folder,
)
from granular.datasets.format import manifest_checks, shard_folders
from granular.datasets.format.finishing import AT_WORK
from granular.datasets.format.manifest import (
    VERSION,
    Entry,
    Home,
    Manifest,
    describe,
    read_manifest,
    remove_file,
)
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import (
    Mark,
    Spec,
    read_marked_spec,
    read_spec,
    require_same_spec,
    write_spec,
)


def as_json(value: Any, where: str = "attrs") -> Any:
    """Return an attribute as a reader will get it. Refuse what would come back changed."""
    if isinstance(value, Mapping):
        if wrong := [key for key in value if not isinstance(key, str)]:
            raise TypeError(f"{where} has the key {wrong[0]!r}. Use strings, or a list.")
        return {key: as_json(item, f"{where}[{key!r}]") for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(item, where) for item in value]
    if hasattr(value, "tolist"):
        return as_json(value.tolist(), where)
    if not isinstance(value, str | int | float | None):
        raise TypeError(
            f"{where} is a {type(value).__name__}. Use text, numbers, arrays, lists and dicts."
        )
    return json.loads(json.dumps(value))


def digested(shard: Shard) -> Shard:
    """Give a shard's bags their digests, unless a writer has it open."""
    if all(bag.digest != "" for bag in shard.bags.values()):
        return shard
    with contextlib.suppress(BagLockedError, PermissionError), contextlib.ExitStack() as stack:
        if is_local(shard.folder):
            stack.callback(Lock(shard.folder / FOLDER_LOCK).release, False)
        return replace(shard, bags={name: bag.digested() for name, bag in shard.bags.items()})
    return shard


def mark_spec(home: Home, shard: Shard) -> None:
    """Let a folder's spec say that a manifest binds it, so that the loss of that shows."""
    mark = Mark.SHARD if home.sharded else Mark.PLAIN
    # A store's new shards were measured in a spool, which is gone by now.
    local = is_local(shard.folder) and not isinstance(home.directory, StorePath)
    if local and read_marked_spec(shard.folder)[1] is not mark:
        with contextlib.suppress(PermissionError):
            write_spec(shard.folder, shard.spec, mark)
            if home.sharded:
                remove_file(Home(shard.folder, False).path())


class Binder:
    """Keeps one writer's part of the manifest, and the lock that shows that the writer is alive.

    Attributes:
        manifest: The whole, as the writer found it.
        lasting: False for a dataset with only upstream's files, whose manifest goes at the end.
    """

    def __init__(self, owner: object, home: Home, start: int, step: int, checksums: bool) -> None:
        self._start, self._writer = start, (start % step if step > 1 else start, step)
        self._pid, self._lock = os.getpid(), None
        self._foreign: dict[int, Shard] = {}
        self._before: bytes | None = None  # Set once our part says that it is unfinished.
        # In a store, which has no locks: our part as we last saw it, so that `_put` can tell.
        self._seen = self._look(home)
        self.home, self.manifest = home, read_manifest(home)
        marks = (read_marked_spec(home.folder(number))[1] for number in {0, start})
        listed = bool(self.manifest and self.manifest.entries)
        self.lasting = checksums or listed or any(mark is not Mark.NONE for mark in marks)
        # A path object could not remove the manifest again.
        self._needed = self.lasting or not is_path_object(home.directory)
        if self._needed and not isinstance(home.directory, StorePath):
            make_folder(home.folder(0))
            if local := on_disk(home.path(start)):
                self.home = Home(local.parents[home.sharded], home.sharded)
                self._lock = Lock(self.home.path(start, "lock"))
        self._name = str(home.path(start, "lock"))
        self._release = weakref.finalize(owner, self._let_go)
        if self._lock:
            with self.guard():
                remove_drafts(self.home.folder(0), [self.home.path(start).name])
                self.manifest = read_manifest(self.home)

    def _look(self, home: Home) -> bytes | None:
        path = home.path(self._start)
        return read_file(path) if isinstance(path, StorePath) else None

    def _put(self, text: bytes) -> bool:
        """Write our part, unless a rival in a store has. So a late request undoes no finish."""
        path = self.home.path(self._start)
        if not isinstance(path, StorePath):
            self.home.store(self._start, text)
        elif not path.swap(self._seen, text):
            return False
        self._seen = text
        return True

    def _let_go(self) -> None:
        if AT_WORK.get(self._name) is self:
            del AT_WORK[self._name]
        if self._lock and self._pid == os.getpid():
            self._lock.release(True)

    def guard(self) -> contextlib.ExitStack:
        """Around the opening of a writer. If that fails, the dataset stays as it was."""
        stack = contextlib.ExitStack()
        stack.push(lambda kind, *_: self._abandon(unchanged=True) if kind else None)
        return stack

    @property
    def mark(self) -> Mark:
        return Mark.NONE if not self.lasting else Mark.SHARD if self.home.sharded else Mark.PLAIN

    @property
    def attrs(self) -> dict[str, Any]:
        return as_json(self.manifest.attrs if self.manifest else {})  # type: ignore[no-any-return]

    def survey(self, ours: Iterable[int], spec: Spec, repair: bool) -> dict[int, Shard]:
        """Measure the writer's shards, up to the first that is not there."""
        home, manifest = self.home, self.manifest
        each: Any = concurrently if isinstance(home.directory, StorePath) else map
        if manifest and not home.sharded and read_spec(home.directory) is None:
            self.manifest = manifest = None  # It is all that is left. The writer refuses bags.
        elif manifest and manifest.length:
            require_same_spec(spec, manifest.spec, "your spec", str(home.directory))

        def measure(number: int) -> Shard | None:
            try:
                return manifest_checks.measure_shard(
                    home, number, manifest, not repair or number != last
                )
            except CorruptBagError as error:
                if repair and number != last:
                    error.add_note(
                        "Only a writer's last shard can be repaired. `granular verify --copy-to` "
                        "copies the sound datapoints of all."
                    )
                raise

        numbers = list(ours)
        last = max((n for n in numbers if not repair or read_spec(home.folder(n))), default=0)
        measured = zip(numbers, each(measure, numbers), strict=True)
        own = {
            n: shard for n, shard in itertools.takewhile(lambda pair: pair[1], measured) if shard
        }
        known = manifest.entries if manifest and manifest.version == VERSION else {}
        present = (
            shard_folders.shard_numbers(home.directory) if home.sharded and self.lasting else own
        )

        def foreign(number: int) -> Shard | None:
            if read_marked_spec(home.folder(number))[1] is self.mark and manifest:
                return None  # A writer is at work there, or was. That one will list it.
            return own.get(number) or manifest_checks.measure_shard(
                home, number, manifest, False, False
            )

        rest = [number for number in present if number not in known]
        found = zip(rest, each(foreign, rest), strict=True)
        self._foreign = {number: shard for number, shard in found if shard}
        return own

    def measure(self, number: int) -> Shard:
        """Return a shard that the writer has closed."""
        return Shard.measure(self.home.folder(number), self._own.spec, True)

    def begin(self, spec: Spec, refs: bool) -> None:
        """Say that the dataset is unfinished, and list the shards that no manifest binds yet."""
        found = self.manifest or Manifest(self.home, spec, refs)
        part = self._part(found)
        for number, shard in self._foreign.items():
            first = shard.length if shard.first is None else shard.first
            part.entries[number] = Entry(describe(shard), first, 0)
        whole = replace(found, entries=found.entries | part.entries)
        # Of several first writers, one may start when another has closed.
        late = found.absent_writer() and not found.finishes
        founds = not whole.length or any(found.unfinished.values()) or bool(late)
        self._founds = found.unfinished.get(self._start, founds)
        if not found.finishes and not self._founds:  # It was finished before it had a manifest.
            part.finishes = [(whole.length, whole.id)]
        part.entries = part.entries if self.lasting else {}
        part.spec, part.refs, part.unfinished = spec, refs, {self._start: self._founds}
        part.writers = found.writers | {self._writer}
        self._own = part
        if self._needed:
            path = self.home.path(self._start)
            before = (self._seen if isinstance(path, StorePath) else read_file(path)) or b""
            AT_WORK[self._name] = self
            if not self._put(part.text()):
                raise BagLockedError(
                    f"Another writer has just changed {path}. Give each writer its own shardstart."
                )
            self._before = before
            sync_folder(self.home.folder(0))

    def _part(self, whole: Manifest) -> Manifest:
        own = whole.parts.get(self._start)
        return replace(whole, entries=dict(own.entries) if own else {})

    def finish(
        self, shards: Mapping[int, Shard], attrs: Mapping[str, Any], lost: Collection[int] = ()
    ) -> None:
        """Record the writer's shards as they are now. `lost` has those that it has given up."""
        if self.lasting:
            self._record({n: digested(shard) for n, shard in shards.items()}, attrs, lost)
            for shard in shards.values():
                mark_spec(self.home, shard)
        elif self.attrs != as_json(attrs):
            raise ValueError("attrs are kept in the manifest, which checksums=False leaves out.")
        elif self._needed:
            remove_file(self.home.path(self._start))
        self._before = None
        sync_folder(self.home.folder(0))

    def _record(
        self, shards: Mapping[int, Shard], attrs: Mapping[str, Any], lost: Collection[int]
    ) -> None:
        self._seen = self._look(self.home)
        whole = read_manifest(self.home) or self._own
        part = self._part(whole)
        part.entries, part.serial = self._own.entries | part.entries, whole.serial + 1
        for number, shard in shards.items():
            old, bags = whole.entries.get(number) or part.entries.get(number), describe(shard)
            first = shard.length if self._founds else min(old.first if old else 0, shard.length)
            same = old and (old.bags, old.first) == (bags, first)
            part.entries[number] = old if old and same else Entry(bags, first, part.serial)
        for number in lost:
            part.entries.pop(number, None)
        others = {n: entry for n, entry in whole.entries.items() if n not in part.entries}
        now = replace(whole, entries={n: e for n, e in others.items() if n not in lost})
        now.entries |= part.entries
        earlier = whole.finishes or self._own.finishes
        before = {n: e.length for n, e in (self._own.entries | whole.entries).items() if e.length}
        grown = [n for n, shard in shards.items() if shard.length != before.get(n, 0)]
        if self._founds:
            earlier = []
        elif lost or min(grown, default=math.inf) < max(before, default=0):
            earlier = [(length, "") for length, _ in earlier]
        part.finishes = [*(each for each in earlier if each[1] != now.id), (now.length, now.id)]
        if self._founds and self._writer[1] > 1:  # Only all of them together finish it.
            part.finishes = []
        new = {name: value for name, value in whole.attrs.items() if name not in self.attrs}
        part.attrs, part.unfinished = new | as_json(attrs), {}
        part.writers = whole.writers | self._own.writers
        if not self._put(part.text()):
            return self._record(shards, attrs, lost)
        self._before = None
        if self._writer[1] > 1:
            self._join_parts()

    def _join_parts(self) -> None:
        """The last of several writers makes one manifest of their parts."""
        whole, starts = read_manifest(self.home), range(self._writer[1])
        if whole and not whole.unfinished and not whole.absent_writer():
            now = whole.length, whole.id
            if all(start in whole.parts for start in starts):
                earlier = [(length, "") for length, _ in whole.finishes if length < now[0]]
                store_whole(replace(whole, finishes=[*earlier, now]))

    @contextlib.contextmanager
    def closing(self, unchanged: Callable[[], bool]) -> Iterator[None]:
        """Around the closing of a writer. Without `finish`, the dataset is abandoned."""
        try:
            yield
        finally:
            self._abandon(unchanged())

    def _abandon(self, unchanged: bool) -> None:
        """Leave the dataset unfinished or, if nothing was added to it, as it was."""
        try:
            if unchanged and self._before is not None and self._pid == os.getpid():
                with contextlib.suppress(OSError):  # The error that brought us here matters more.
                    if self._before:
                        self._put(self._before)
                    elif self._founds and read_spec(self.home.folder(self._start)):
                        pass
                    elif isinstance(self.home.directory, StorePath):
                        self._put(b"null")  # A delete cannot be conditional.
                    else:
                        remove_file(self.home.path(self._start))
        finally:
            self._release()


def store_whole(manifest: Manifest) -> None:
    """Write a manifest in place of all its parts."""
    replace(manifest, serial=manifest.serial + 1).write(0)
    for start in manifest.parts.keys() - {0}:
        remove_file(manifest.home.path(start))
