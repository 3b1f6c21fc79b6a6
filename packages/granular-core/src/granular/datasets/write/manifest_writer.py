"""A writer's side of the manifest: unfinished from its start, and finished by a clean close."""

import contextlib
import itertools
import json
import math
import os
import weakref
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from bagfile import BagLockedError, CorruptBagError
from bagfile.lowlevel import FOLDER_LOCK
from bagfile.storage import (
    Lock,
    local_path,
    make_folder,
    read_file,
    remove_drafts,
    storage_of,
    sync_folder,
)
from granular.datasets.format.finish_checks import AT_WORK
from granular.datasets.format.manifest import (
    VERSION,
    Manifest,
    ShardEntry,
    join_parts,
    read_manifest,
    read_parts,
    remove_json,
)
from granular.datasets.format.manifest_checks import measure_shard
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import (
    SPEC_FILE,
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


def with_digests(shard: Shard) -> Shard:
    """Give a shard's bags their digests, unless a writer has it open."""
    if all(bag.digest != "" for bag in shard.bags.values()):
        return shard
    with contextlib.suppress(BagLockedError, PermissionError), contextlib.ExitStack() as stack:
        stack.callback(storage_of(shard.folder).lock(shard.folder / FOLDER_LOCK).release, False)
        return replace(shard, bags={name: bag.digested() for name, bag in shard.bags.items()})
    return shard


def mark_specs(root: DatasetRoot, shards: Iterable[Shard]) -> None:
    """Let each spec on a local disk say that a manifest lists it, so that losing that one shows."""
    for shard in shards if local_path(root.directory) else ():
        if read_marked_spec(shard.folder)[1] is not root.mark:
            with contextlib.suppress(PermissionError):
                write_spec(shard.folder, shard.spec, root.mark)
                if root.sharded:  # It was a dataset of its own until now.
                    remove_json(DatasetRoot(shard.folder, False).manifest_file())


def replace_parts(manifest: Manifest, starts: Iterable[int]) -> None:
    """Write a whole manifest in place of the parts of the writers with these starts."""
    replace(manifest, serial=manifest.serial + 1).write()
    for start in set(starts) - {0}:
        remove_json(manifest.root.manifest_file(start))


class ManifestWriter:
    """Keeps one writer's part of the manifest, and the lock that shows that the writer is alive.

    A writer calls `survey` and `begin` as it opens, and `finish` as it closes. It ends with
    `release`, whatever has happened.

    Attributes:
        root: The dataset. If a path object stands for a local folder, this has that folder.
        found: The whole manifest as the writer found it, or None.
        mark: The mark for the specs of the writer's shards.
    """

    def __init__(
        self, owner: object, root: DatasetRoot, start: int, step: int, checksums: bool
    ) -> None:
        self.root, self._start, self._step, self._pid = root, start, step, os.getpid()
        self._lock, self._lock_name = Lock(), str(root.lock_file(start))
        self._unlisted: dict[int, Shard] = {}  # Shards that the manifest lacks, such as upstream's.
        # From `begin` until `finish`: the bytes that our part had before, or b"" if it was missing.
        self._undo: bytes | None = None
        self.found = self._read()
        marks = (read_marked_spec(root.folder(number))[1] for number in {0, start})
        listed = bool(self.found and self.found.entries)
        # Without checksums a new dataset gets only upstream's files, so its part goes at the end.
        self._permanent = checksums or listed or any(mark is not Mark.NONE for mark in marks)
        self.mark = root.mark if self._permanent else Mark.NONE
        storage, local = root.storage, None
        self._has_part = self._permanent or storage.can_remove
        if self._has_part:
            make_folder(root.folder(0))
            if local := storage.local_path_for_writing(root.manifest_file(start)):
                self.root = DatasetRoot(local.parents[root.sharded], root.sharded)
                self._lock = storage_of(local).lock(self.root.lock_file(start))
        self._unlock = weakref.finalize(owner, self._let_go)
        try:
            if local:
                remove_drafts(local.parent, [local.name])
                self.found = self._read()  # Again, now that no rival can change our part.
        except BaseException:
            self._unlock()
            raise

    def _read(self) -> Manifest | None:
        """Return the whole manifest, and remember the bytes of our part for `_swap`."""
        texts = read_parts(self.root)
        # `read_parts` passes over what it may not list or read, but a writer has to know.
        path = self.root.manifest_file(self._start)
        if self._start not in texts and (own := read_file(path)) is not None:
            texts[self._start] = own
        self._seen = texts.get(self._start)
        return join_parts(self.root, texts)

    def _swap(self, text: bytes) -> bool:
        """Write our part, unless a rival in a store has. So a late request undoes no finish."""
        path, like = self.root.manifest_file(self._start), self.root.folder(0) / SPEC_FILE
        if swapped := storage_of(path).swap(path, self._seen, text, like):
            self._seen = text
        return swapped

    def _let_go(self) -> None:
        if AT_WORK.get(self._lock_name) is self:
            del AT_WORK[self._lock_name]
        if self._pid == os.getpid():
            self._lock.release(True)

    @property
    def attrs(self) -> dict[str, Any]:
        """The attributes that the writer found."""
        return self.found.attrs if self.found else {}

    def survey(self, ours: Iterable[int], spec: Spec, repair: bool) -> dict[int, Shard]:
        """Measure the writer's shards, up to the first that is not there."""
        root = self.root
        if self.found and not root.sharded and read_spec(root.directory) is None:
            self.found = None  # Only the manifest is left. `open_shard` refuses any bags.
        elif self.found and self.found.length:
            require_same_spec(spec, self.found.spec, "your spec", str(root.directory))
        numbers, repairable = list(ours), None
        if repair:
            repairable = max((n for n in numbers if read_spec(root.folder(n))), default=0)

        def measure(number: int) -> Shard | None:
            try:
                return measure_shard(root, number, self.found, number != repairable)
            except CorruptBagError as error:
                if repair and number != repairable:
                    error.add_note(
                        "Only a writer's last shard can be repaired. `granular verify --copy-to` "
                        "copies the sound datapoints of all."
                    )
                raise

        shards = itertools.takewhile(bool, root.storage.map_in_order(measure, numbers))
        own = {number: shard for number, shard in zip(numbers, shards, strict=False) if shard}
        self._unlisted = self._find_unlisted(own)
        return own

    def _find_unlisted(self, own: dict[int, Shard]) -> dict[int, Shard]:
        root, found = self.root, self.found

        def measure(number: int) -> Shard | None:
            if found and read_marked_spec(root.folder(number))[1] is self.mark:
                return None  # A writer is at work there, or was. That one will list it.
            return own.get(number) or measure_shard(root, number, found, False, False)

        listed = found.entries if found and found.version == VERSION else {}
        present = root.shard_numbers() if root.sharded and self._permanent else own
        numbers = [number for number in present if number not in listed]
        shards = root.storage.map_in_order(measure, numbers)
        return {number: shard for number, shard in zip(numbers, shards, strict=True) if shard}

    def begin(self, spec: Spec, refs: bool) -> None:
        """Say that the dataset is unfinished, and list the shards that the manifest lacks."""
        found = self.found or Manifest(self.root, spec, refs)
        part = self._our_part_of(found)
        part.entries |= {n: ShardEntry.of(shard, serial=0) for n, shard in self._unlisted.items()}
        whole = replace(found, entries=found.entries | part.entries)
        # Of several founders, one may start when another has closed.
        late = bool(found.absent_writer()) and not found.finishes
        is_new = not whole.length or any(found.unfinished.values()) or late
        # A founder makes the dataset's first version. Other writers add to a finished one.
        self._is_founder = found.unfinished.get(self._start, is_new)
        if not found.finishes and not self._is_founder:  # It was finished before it had a manifest.
            part.finishes = [(whole.length, whole.id)]
        part.entries = part.entries if self._permanent else {}
        part.spec, part.refs, part.unfinished = spec, refs, {self._start: self._is_founder}
        start = self._start % self._step if self._step > 1 else self._start
        part.writers = found.writers | {(start, self._step)}
        self._begun = part
        if self._has_part:
            before, AT_WORK[self._lock_name] = self._seen or b"", self
            if not self._swap(part.text()):
                raise BagLockedError(
                    f"Another writer has just changed {self.root.manifest_file(self._start)}. "
                    "Give each writer its own shardstart."
                )
            self._undo = before
            sync_folder(self.root.folder(0))

    def _our_part_of(self, whole: Manifest) -> Manifest:
        own = whole.parts.get(self._start)
        return replace(whole, entries=dict(own.entries) if own else {})

    def finish(
        self, shards: Mapping[int, Shard], attrs: Mapping[str, Any], lost: Collection[int] = ()
    ) -> None:
        """Record the writer's shards as they are now. `lost` has those that it has given up."""
        if self._permanent:
            digested = {number: with_digests(shard) for number, shard in shards.items()}
            while not self._swap(self._finished_part(digested, attrs, lost).text()):
                pass  # Another writer has joined the parts meanwhile.
            self._undo = None
            if self._step > 1:
                self._join_if_last()
            mark_specs(self.root, shards.values())
        elif self.attrs != as_json(attrs):
            raise ValueError("attrs are kept in the manifest, which checksums=False leaves out.")
        elif self._has_part:
            remove_json(self.root.manifest_file(self._start))
        self._undo = None
        sync_folder(self.root.folder(0))

    def _finished_part(
        self, shards: Mapping[int, Shard], attrs: Mapping[str, Any], lost: Collection[int]
    ) -> Manifest:
        """Return our part, to go with what the other writers' parts say now."""
        whole = self._read() or self._begun
        part = self._our_part_of(whole)
        part.entries, part.serial = self._begun.entries | part.entries, whole.serial + 1
        for number, shard in shards.items():
            old, bags = whole.entries.get(number) or part.entries.get(number), shard.describe()
            first = shard.length if self._is_founder else min(old.first if old else 0, shard.length)
            same = old and (old.bags, old.first) == (bags, first)
            part.entries[number] = old if old and same else ShardEntry(bags, first, part.serial)
        for number in lost:
            part.entries.pop(number, None)
        kept = {number: entry for number, entry in whole.entries.items() if number not in lost}
        now = replace(whole, entries=kept | part.entries)
        if self._is_founder:  # Several of them finish the dataset only together.
            part.finishes = [] if self._step > 1 else [(now.length, now.id)]
        else:
            earlier = self._earlier_finishes(whole, shards, lost)
            part.finishes = [*(each for each in earlier if each[1] != now.id), (now.length, now.id)]
        added = {name: value for name, value in whole.attrs.items() if name not in self.attrs}
        part.attrs, part.unfinished = added | as_json(attrs), {}
        part.writers = whole.writers | self._begun.writers
        return part

    def _earlier_finishes(
        self, whole: Manifest, shards: Mapping[int, Shard], lost: Collection[int]
    ) -> list[tuple[int, str]]:
        """Return them, with blank ids if this writer has moved the datapoints that they had."""
        finishes = whole.finishes or self._begun.finishes
        before = {n: e.length for n, e in (self._begun.entries | whole.entries).items() if e.length}
        changed = [n for n, shard in shards.items() if shard.length != before.get(n, 0)]
        if lost or min(changed, default=math.inf) < max(before, default=0):
            return [(length, "") for length, _ in finishes]
        return finishes

    def _join_if_last(self) -> None:
        """The last of several writers makes one manifest of their parts."""
        whole = read_manifest(self.root)
        all_closed = whole and not whole.unfinished and not whole.absent_writer()
        if whole and all_closed and whole.parts.keys() >= set(range(self._step)):
            earlier = [(length, "") for length, _ in whole.finishes if length < whole.length]
            finishes = [*earlier, (whole.length, whole.id)]
            replace_parts(replace(whole, finishes=finishes), whole.parts)

    def release(self, unchanged: bool) -> None:
        """Unlock. Without `finish`, the dataset stays unfinished or, if `unchanged`, as it was."""
        try:
            if unchanged and self._undo is not None and self._pid == os.getpid():
                with contextlib.suppress(OSError):  # The error that brought us here matters more.
                    if self._undo:
                        self._swap(self._undo)
                    # Without the part, a founder's empty shard would pass for a finished dataset.
                    elif not (self._is_founder and read_spec(self.root.folder(self._start))):
                        remove_json(self.root.manifest_file(self._start), old=self._seen)
        finally:
            self._unlock()
