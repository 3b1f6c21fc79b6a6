"""Find the shards of a whole dataset, or refuse it. In a store that takes a few requests."""

import contextlib
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from bagfile import CorruptBagError, as_path
from bagfile.storage import AnyPath, is_file
from granular.datasets.format.finish_checks import require_finished, why_unfinished
from granular.datasets.format.manifest import (
    Manifest,
    join_parts,
    read_manifest,
    read_parts,
    root_of,
)
from granular.datasets.format.manifest_checks import (
    measure_shard,
    measure_shards,
    missing_shards,
    require_alike,
    require_complete,
    require_listed_spec,
)
from granular.datasets.format.root import (
    DatasetRoot,
    is_plain,
    not_a_folder,
    refuse_plain,
    require_folder,
)
from granular.datasets.format.shard import Shard, shard_folder
from granular.datasets.format.spec import SPEC_FILE, read_spec

# With more shards than this, only the first and the last are compared with the manifest on opening.
MAX_COMPARED = 32
# How often to start over while a writer keeps changing the manifest.
_MAX_ATTEMPTS = 50

Found = tuple[list[Shard], Manifest | None]


def unfinished(dataset: AnyPath, *, at_work: bool = False) -> str | None:
    """Say why a dataset is not finished, or return None if it is.

    Args:
        at_work: Also count a writer that is still running, whose dataset readers do accept.
    """
    root = DatasetRoot.of(dataset)
    return why_unfinished(root, read_manifest(root), alive=at_work)


class Gap(NamedTuple):
    """Datapoints that a dataset has lost.

    Attributes:
        at: How many of the remaining datapoints come before them.
        lost: How many they are, or None if no manifest says.
        shard: The number of their shard, or None in a plain dataset.
    """

    at: int
    lost: int | None
    shard: int | None


def gaps(dataset: AnyPath) -> list[Gap]:
    """Return where `strict=False` passes over a shard that is missing or cut short."""
    directory = as_path(dataset)
    if plain := is_plain(directory):
        shards, manifest = find_plain(directory, False)
        lengths = {root_of(directory)[1]: shards[0].length}
    else:
        shards, manifest = find_sharded(directory, False)
        lengths = {int(shard.folder.name): shard.length for shard in shards}
    listed = {n: entry.length for n, entry in manifest.entries.items()} if manifest else {}
    lost = [] if plain else missing_shards(sorted(lengths), manifest)
    found, at = [], 0
    for number in sorted([*lengths, *lost]):
        at += (length := lengths.get(number, 0))
        count = listed[number] - length if number in listed else None
        if number in lost if count is None else count > 0:
            found.append(Gap(at, count, None if plain else number))
    return found


def find_plain(directory: AnyPath, strict: bool) -> Found:
    """Find a plain dataset, or one shard that is opened alone."""
    root, number = root_of(directory)

    def find(manifest: Manifest | None) -> list[Shard]:
        if strict and (not root.sharded or (manifest and manifest.unfinished)):
            # With this step, only the writer of this shard has to have finished.
            steps = [step for _, step in manifest.writers] if manifest else []
            require_finished(root, manifest, number, math.lcm(*steps))
        shard = measure_shard(root, number, manifest, strict, bound=strict)
        return [shard] if shard else []

    shards, manifest = _with_manifest(root, strict, find)
    if not shards:
        first = shard_folder(directory, 0)
        sharded = first.exists() or (first / SPEC_FILE).exists()
        advice = "It is sharded: use granular.open." if sharded else "Check the path."
        raise FileNotFoundError(f"{directory} has no {SPEC_FILE}. {advice}")
    return shards, manifest


def find_sharded(directory: AnyPath, strict: bool, start: int = 0, step: int = 1) -> Found:
    """Find every `step`-th shard from `start`. There may be none."""
    require_folder(directory)
    root = DatasetRoot(directory, True)
    shards: list[Shard] = []
    try:
        shards, manifest = _with_manifest(
            root, strict, lambda manifest: _every_shard(root, manifest, start, step, strict)
        )
    finally:
        if not shards:  # Asked last, since in a store it costs a round trip.
            refuse_plain(directory, "granular.open")
    if not shards and not manifest and not root.shard_numbers():
        if not directory.exists():
            raise FileNotFoundError(f"{directory} does not exist.")
        if root.storage.remote and is_file(directory):
            raise not_a_folder(directory)
        # A plain dataset's writer may have stopped before it wrote the spec.
        require_finished(plain := DatasetRoot(directory, False), read_manifest(plain))
        raise FileNotFoundError(
            f"{directory} is not a dataset: it has no {SPEC_FILE}, and no shard folders "
            "such as 000000. Check the path and that its disk is mounted, or make a dataset "
            "with 'granular import'."
        )
    if not shards and not manifest and strict and (start, step) == (0, 1):
        raise FileNotFoundError(f"{directory} has no shard with a {SPEC_FILE}. Restore them.")
    return shards, manifest


def _with_manifest(
    root: DatasetRoot, strict: bool, find: Callable[[Manifest | None], list[Shard]]
) -> Found:
    """Call `find` with the manifest. If it fails and a writer has changed that since, try again."""
    texts, attempts = read_parts(root), 1
    while True:
        try:
            manifest = None
            with contextlib.suppress(*() if strict else [CorruptBagError]):
                manifest = join_parts(root, texts)
            return find(manifest), manifest
        except (CorruptBagError, FileNotFoundError):
            before, texts, attempts = texts, read_parts(root), attempts + 1
            if texts == before or attempts > _MAX_ATTEMPTS:
                raise


def _every_shard(
    root: DatasetRoot, manifest: Manifest | None, start: int, step: int, strict: bool
) -> list[Shard]:
    """In a store, take the shards from the manifest if that is current. Otherwise measure them."""
    if strict:
        require_finished(root, manifest, start, step)
    directory, storage = root.directory, root.storage
    if storage.remote and (strict or not storage.can_list):
        if manifest and manifest.entries and not manifest.unfinished and _is_current(manifest):
            listed = sorted(manifest.entries)
            require_complete(directory, listed, manifest)
            return [manifest.shard(n) for n in listed if n in range(start, 1 << 62, step)]
        if not storage.can_list:
            raise root.cannot_list("an outdated" if manifest else "no")
    return _measure_present(root, manifest, start, step, strict)


def _is_current(manifest: Manifest) -> bool:
    """Tell whether the dataset ends where the manifest says. Upstream's appends leave it stale."""
    root, number = manifest.root, max(manifest.entries)
    last = manifest.shard(number)
    bag = next(reversed(last.bags.values()))
    table, size = (bag.files.data, bag.size) if last.refs else (bag.files.index, 8 * bag.records)

    def size_of(path: AnyPath) -> int | None:
        with contextlib.suppress(PermissionError):  # As a bucket that may not be listed answers.
            if file := root.storage.open_file(path):
                file.close()
                return file.size
        return None

    first = root.folder(min(manifest.entries))
    looks: list[Callable[[], Any]] = [
        lambda: size_of(table),
        lambda: size_of(root.folder(number + 1) / SPEC_FILE),
        lambda: read_spec(first),
    ]
    table_size, next_spec, spec = root.storage.map(lambda look: look(), looks)
    if spec is not None:
        require_listed_spec(first, spec, manifest)
    if next_spec is not None or spec is None:
        return False
    if table_size == size:
        return True
    shard = measure_shard(root, number, manifest, True)
    return shard is not None and shard.length == last.length


def _measure_present(
    root: DatasetRoot, manifest: Manifest | None, start: int, step: int, strict: bool
) -> list[Shard]:
    """Return every `step`-th shard from `start`. If `strict`, none may be missing or short."""
    directory, present = root.directory, root.shard_numbers()
    if strict:
        require_complete(directory, present, manifest)
    numbers = [number for number in present if number >= start and (number - start) % step == 0]
    found = None
    as_listed = manifest and not manifest.unfinished and sorted(manifest.entries) == present
    if manifest and as_listed and strict and len(numbers) > MAX_COMPARED:
        found = _measure_ends(root, manifest, numbers)
    found = found or measure_shards(root, numbers, manifest, strict, bound=strict)
    uploaded = not root.storage.writes_in_place
    # A half-uploaded shard counts as absent, so it is a gap only before a whole one.
    last = max((n for n in found if found[n]) if uploaded else present, default=0)
    for number, shard in found.items() if strict else ():
        # A folder without a spec is a gap, unless a writer is still at work.
        if not shard and number < last and not (manifest and manifest.unfinished):
            require_complete(directory, [n for n in present if n != number], manifest)
    shards = [shard for shard in found.values() if shard]
    if uploaded and present and numbers == present and not shards:
        raise FileNotFoundError(
            f"{directory} has no whole shard. Wait for its writer or, if that died, run it again."
        )
    require_alike(shards)
    return shards


def _measure_ends(
    root: DatasetRoot, manifest: Manifest, numbers: list[int]
) -> dict[int, Shard | None] | None:
    """If the first and the last shard are as listed, take the manifest's word for the others."""
    ends = measure_shards(root, [numbers[0], numbers[-1]], manifest, strict=True, bound=True)
    if not all(end and end.describe() == manifest.entries[n].bags for n, end in ends.items()):
        return None
    local = all(bag.local for end in ends.values() if end for bag in end.bags.values())
    return {number: ends.get(number) or manifest.shard(number, local) for number in numbers}
