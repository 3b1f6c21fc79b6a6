"""The statistics of keys, which are kept among the attributes with a digest of what they describe.

No writer has to keep them up to date: a reader leaves out those whose digest no longer fits.
"""

import contextlib
import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xxhash import xxh3_128_hexdigest

from bagfile import BagLockedError
from bagfile.storage import Lock, make_folder, storage_of
from granular.datasets.format.key_attrs import KEY_STATS
from granular.datasets.format.manifest import VERSION, Manifest, join_parts, read_parts
from granular.datasets.format.root import DatasetRoot
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import SPEC_FILE

LOCK_SECONDS = 3  # Several ranks may store their statistics at the same moment.
Options = Callable[[str], Mapping[str, Any]]  # Gives the options that a key is decoded with.


def _digest(manifest: Manifest, shards: Sequence[Shard], key: str, options: Options) -> str | None:
    """Hash a key's records and decoding, or return None if the shards hold others than listed."""
    if key not in manifest.spec or not shards or key not in shards[0].spec:
        return None

    def column(bags: list[list[Any]], spec: Mapping[str, str]) -> list[Any]:
        own = bags[list(spec).index(key)]
        return [spec[key], bags[-1][0], *own[:4], own[4] or ""]

    listed = {n: column(e.bags, manifest.spec) for n, e in manifest.entries.items() if e.length}
    for shard in (shard for shard in shards if shard.length):
        number = int(shard.folder.name) if manifest.root.sharded else 0
        if listed.get(number) != column(shard.describe(), shard.spec):
            return None
    facts = [[listed[number] for number in sorted(listed)], options(key)]
    return xxh3_128_hexdigest(json.dumps(facts, sort_keys=True, default=str).encode())


def without_stale(manifest: Manifest, shards: Sequence[Shard], options: Options) -> dict[str, Any]:
    """Return the attributes, with only the statistics that hold for a reader of these shards."""
    attrs = dict(manifest.attrs)
    if isinstance(stored := attrs.get(KEY_STATS), dict):
        attrs[KEY_STATS] = {
            key: stats
            for key, stats in stored.items()
            if not (isinstance(stats, dict) and "digest" in stats)
            or stats["digest"] == _digest(manifest, shards, key, options)
        }
        if stored and not attrs[KEY_STATS]:
            del attrs[KEY_STATS]
    return attrs


def store(
    root: DatasetRoot | None, shards: Sequence[Shard], stats: Mapping[str, Any], options: Options
) -> dict[str, Any]:
    """Add statistics that were taken from these shards to the manifest, and return them as stored.

    Nothing else in it changes, so the dataset keeps its id and its history.
    """
    while True:
        manifest = join_parts(root, texts := read_parts(root)) if root else None
        if not root or not manifest or manifest.version != VERSION:
            raise ValueError(
                "Statistics are kept in the manifest, which this dataset lacks. Run `granular "
                "index` on it and open it again, or pass store=False."
            )
        if manifest.unfinished:
            raise BagLockedError(f"A writer has not closed {root.directory}. Wait for it.")
        digests = {key: _digest(manifest, shards, key, options) for key in stats}
        if not all(digests.values()):
            raise ValueError(
                f"{root.directory} has changed since it was opened or last indexed. Open it again, "
                "after `granular index` if upstream Granular has written to it."
            )
        new = {key: {**stats[key], "digest": digests[key]} for key in stats}
        # Where the parts differ in an attribute, the latest wins.
        start, part = max(manifest.parts.items(), key=lambda pair: (pair[1].serial, pair[0]))
        if new:
            part = replace(
                part, attrs=part.attrs | {KEY_STATS: manifest.attrs.get(KEY_STATS, {}) | new}
            )
        make_folder(root.folder(0))  # This refuses a web server.
        path, lock = root.manifest_file(start), _lock(root, start)
        try:
            like = root.folder(0) / SPEC_FILE
            if read_parts(root) == texts and (
                not new or storage_of(path).swap(path, texts[start], part.text(), like)
            ):
                return new
        finally:
            lock.release(True)


def _lock(root: DatasetRoot, start: int) -> Lock:
    """Take the lock of one part of the manifest, as its writer would."""
    path, deadline = root.lock_file(start), time.monotonic() + LOCK_SECONDS
    if not (local := root.storage.local_path_for_writing(path)):
        return Lock()
    while time.monotonic() < deadline:
        with contextlib.suppress(BagLockedError):
            return storage_of(local).lock(local)
        time.sleep(0.02)
    return storage_of(local).lock(local)
