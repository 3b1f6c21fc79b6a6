"""The manifest, which binds a dataset's files together and says whether it is finished.

Writers that share a folder each keep a part of it, and readers join the parts.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from xxhash import xxh3_128_hexdigest

from bagfile import CorruptBagError
from bagfile.lowlevel import Bag
from bagfile.storage import AnyPath, read_file, storage_of, write_file
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard, bag_files, is_shard_name
from granular.datasets.format.spec import SPEC_FILE, Mark, Spec, parse_spec, read_marked_spec

VERSION = 2
# While columns change in a bucket, a plan that starts like this stands in for the manifest.
PLAN_START = b'{"version": "changing"'
ACCEPT = "To accept the files as they are, run `granular index`."
_PART = re.compile(r"shards\.([1-9][0-9]*)\.json")
_BAG_TYPES = [int, int, str, bool, str], [int, int, str, bool, type(None)]


class UnfinishedError(CorruptBagError):
    """The dataset is incomplete, because its writer or import has not finished."""


class ShardEntry(NamedTuple):
    """What the manifest says of one shard.

    Attributes:
        bags: For each: its records, bytes, fingerprint, leading zero and digest.
        first: How many of its datapoints the dataset had when it was first finished.
        serial: Rises with each change, so that the latest of several parts wins.
    """

    bags: list[list[Any]]
    first: int
    serial: int

    @classmethod
    def of(cls, shard: Shard, serial: int) -> Self:
        return cls(shard.describe(), shard.first_length, serial)

    @property
    def length(self) -> int:
        return int(self.bags[-1][0])


def dataset_id(spec: Spec, shards: Iterable[list[list[Any]]]) -> str:
    """Return the id of a dataset, given what `Shard.describe` says of its shards."""
    facts = [[[*bag[:4], bag[4] or ""] for bag in bags] for bags in shards if bags[-1][0]]
    return xxh3_128_hexdigest(json.dumps([[*spec.items()], facts]).encode())


@dataclass
class Manifest:
    """A manifest, or a part of one.

    Attributes:
        finishes: The dataset's length and id at each finish. An id is blank once the datapoints
            of that time no longer come first.
        writers: The `shardstart` and `shardstep` of each writer that there has been.
        unfinished: The `shardstart` of each that has not closed, and whether it is a founder: a
            writer of the dataset's first version.
        parts: Those that were joined, by their writer's `shardstart`.
    """

    root: DatasetRoot
    spec: Spec
    refs: bool
    entries: dict[int, ShardEntry] = field(default_factory=dict)
    finishes: list[tuple[int, str]] = field(default_factory=list)
    attrs: dict[str, Any] = field(default_factory=dict)
    writers: set[tuple[int, int]] = field(default_factory=set)
    unfinished: dict[int, bool] = field(default_factory=dict)
    serial: int = 0
    version: int = VERSION
    parts: "dict[int, Manifest]" = field(default_factory=dict)

    @classmethod
    def of(cls, root: DatasetRoot, shards: Mapping[int, Shard], serial: int = 1) -> Self:
        """Return the manifest of a finished dataset. Its shards may have lain elsewhere."""
        entries = {number: ShardEntry.of(shard, serial) for number, shard in shards.items()}
        model = shards[min(shards)]
        new = cls(root, model.spec, model.refs, entries, writers={(0, 1)}, serial=1)
        new.finishes = [(new.length, new.id)]
        return new

    @property
    def length(self) -> int:
        return sum(entry.length for entry in self.entries.values())

    @property
    def id(self) -> str:
        return dataset_id(self.spec, (entry.bags for _, entry in sorted(self.entries.items())))

    def shard(self, number: int, local: bool = False) -> Shard:
        """Return a shard as it is listed, without a look at its files."""
        folder, entry = self.root.folder(number), self.entries[number]
        rows = zip(bag_files(folder, self.spec, self.refs).items(), entry.bags, strict=True)
        bags = {name: Bag(paths, *row, local=local) for (name, paths), row in rows}  # type: ignore[misc]
        return Shard(folder, self.spec, self.refs, bags, entry.first)

    def absent_writer(self, start: int = 0, step: int = 1) -> tuple[int, int] | None:
        """Return the start and step of a writer of some of these shards that has never begun."""
        for count in sorted({count for _, count in self.writers if count > 1}):
            stride = math.gcd(count, step)
            for first in range(start % stride, count, stride):
                if (first, count) not in self.writers:
                    return first, count
        return None

    def explains_gap(self, number: int) -> bool:
        """Tell whether the writer that would have made a shard ran out of datapoints before it."""
        own = any(step > 1 and number % step == start for start, step in self.writers)
        return own and number not in self.entries

    def write(self) -> None:
        """Store this as the whole manifest."""
        write_file(self.root.manifest_file(), [self.text()], like=self.root.folder(0) / SPEC_FILE)

    def text(self) -> bytes:
        content = {
            "version": VERSION,
            "id": self.id,
            "spec": self.spec,
            "refs": self.refs,
            "finishes": self.finishes,
            "attrs": self.attrs,
            "writers": sorted(self.writers),
            "unfinished": sorted(self.unfinished.items()),
            "serial": self.serial,
            "shards": [[number, *entry] for number, entry in sorted(self.entries.items())],
        }
        content["checksum"] = _checksum(content)
        return json.dumps(content).encode()


def _checksum(content: Mapping[str, Any]) -> str:
    return xxh3_128_hexdigest(json.dumps(content).encode())


def remove_json(path: AnyPath, old: bytes | None = None) -> None:
    """Remove a file or, where that cannot be done, write `null`, which counts as no file."""
    storage_of(path).remove(path, b"null", old)


def _parse(root: DatasetRoot, path: AnyPath, text: bytes) -> Manifest | None:
    if text.startswith(PLAN_START):
        raise UnfinishedError(
            f"The columns of {root.directory} are being changed. Wait for that or, if it was "
            "stopped, run the same call again to finish it."
        )
    try:
        if not (found := json.loads(text or b"{}")):
            return None
        if found["version"] not in (1, VERSION):
            raise ValueError(f"it has format {found['version']}, so upgrade granular-core")
        manifest = Manifest(root, parse_spec(found["spec"], "it"), bool(found["refs"]))
        if found["version"] == 1:
            rows: Any = [[[*bag, None] for bag in row] for row in found["shards"]]
            manifest.entries = {n: ShardEntry(row, row[-1][0], 0) for n, row in enumerate(rows)}
            manifest.version = 1
        else:
            if found.pop("checksum") != _checksum(found):
                raise ValueError("it does not match its checksum")
            manifest.entries = {int(n): ShardEntry(*entry) for n, *entry in found["shards"]}
            manifest.finishes = [(int(length), str(id)) for length, id in found["finishes"]]
            manifest.writers = {(int(start), int(step)) for start, step in found["writers"]}
            manifest.attrs, manifest.unfinished = dict(found["attrs"]), dict(found["unfinished"])
            manifest.serial = int(found["serial"])
        _check_numbers(manifest)
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise CorruptBagError(
            f"Cannot use the manifest {path}: {error}. Restore it from a copy. {ACCEPT}"
        ) from None
    return manifest


def _check_numbers(manifest: Manifest) -> None:
    count = len(manifest.spec) + manifest.refs
    for number, (bags, first, serial) in manifest.entries.items():
        sound = len(bags) == count and all(
            [*map(type, bag)] in _BAG_TYPES and not (bag[0] | bag[1]) >> 48 for bag in bags
        )
        if not sound or (number | first | serial) >> 48 or first > bags[-1][0]:
            raise ValueError(f"{bags!r:.80} does not describe a shard")


def read_parts(root: DatasetRoot) -> dict[int, bytes]:
    """Return each part by its writer's start. In a store, a sole writer's takes one round trip."""
    storage = root.storage

    def list_others() -> list[int]:
        with contextlib.suppress(PermissionError, FileNotFoundError, NotADirectoryError):
            paths = storage.list_folder(root.folder(0)) if root.sharded else []
            return [int(match[1]) for path in paths if (match := _PART.fullmatch(path.name))]
        return []

    def read(start: int) -> bytes | None:
        try:
            return read_file(root.manifest_file(start))
        except OSError as error:
            if storage.may_mean_missing(error):
                return None
            raise

    others: Any
    first: Any
    others, first = storage.map_in_order(lambda look: look(), [list_others, lambda: read(0)])
    parts = dict(zip(others, storage.map_in_order(read, others), strict=True))
    # Parts are joined into the first before they are removed, so if one has gone, read that again.
    parts = {0: first if all(parts.values()) else read(0), **parts}
    return {start: text for start, text in parts.items() if text is not None}


def join_parts(root: DatasetRoot, texts: Mapping[int, bytes]) -> Manifest | None:
    """Return the manifest that the parts make together. Where they differ, the latest wins."""
    parsed = {start: _parse(root, root.manifest_file(start), text) for start, text in texts.items()}
    parts = {start: part for start, part in sorted(parsed.items()) if part}
    if not parts:
        return None
    ordered = sorted(parts.items(), key=lambda pair: pair[1].serial)
    whole = replace(ordered[-1][1], entries={}, attrs={}, writers=set(), unfinished={}, parts=parts)
    for start, part in ordered:
        if ([*part.spec.items()], part.refs) != ([*whole.spec.items()], whole.refs):
            raise CorruptBagError(
                f"{root.manifest_file(start)} has another spec than "
                f"{root.manifest_file(ordered[-1][0])}. A dataset has one spec: remove the "
                "shards of the writer that does not belong."
            )
        for number, entry in part.entries.items():
            if entry.serial >= whole.entries.setdefault(number, entry).serial:
                whole.entries[number] = entry
        whole.attrs |= part.attrs
        whole.writers |= part.writers
        whole.unfinished |= part.unfinished
    return whole


def read_manifest(root: DatasetRoot) -> Manifest | None:
    """Return a dataset's manifest, or None if it has none."""
    return join_parts(root, read_parts(root))


def root_of(folder: AnyPath) -> tuple[DatasetRoot, int]:
    """Return the sharded dataset that a folder is in and its number, or else itself and 0."""
    # Path objects need not have a `parent`.
    named = is_shard_name(folder.name) and hasattr(folder, "parent")
    if named and read_marked_spec(folder)[1] is not Mark.PLAIN:
        with contextlib.suppress(CorruptBagError):
            if read_manifest(around := DatasetRoot(folder.parent, True)):
                return around, int(folder.name)
    return DatasetRoot(folder, False), 0
