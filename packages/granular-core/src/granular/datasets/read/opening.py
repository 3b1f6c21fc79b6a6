"""Find a whole dataset for a reader, or refuse. In a store that takes a few requests."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from bagfile import CorruptBagError
from bagfile.columns import AnyPath, StorePath, concurrently, is_file
from granular.datasets.format import listing
from granular.datasets.format.finishing import require_finished
from granular.datasets.format.manifest import Home, Manifest, join_parts, read_manifest, read_parts
from granular.datasets.format.shard import Shard, is_shard_name, shard_folder
from granular.datasets.format.spec import SPEC_FILE, Mark, read_marked_spec, read_spec

_LOOKS = 50


class Found(NamedTuple):
    shards: list[Shard]
    manifest: Manifest | None


def is_plain(directory: AnyPath) -> bool:
    """Tell whether a folder holds a dataset that is not sharded."""
    try:
        return is_file(directory / SPEC_FILE)
    except PermissionError:
        # A bucket that may not be listed refuses what is missing.
        with contextlib.suppress(PermissionError):
            if is_file(shard_folder(directory, 0) / SPEC_FILE):
                return False
        raise


def home_of(folder: AnyPath) -> tuple[Home, int]:
    """Return the dataset that a folder belongs to, and its number there. That may be its own."""
    named = is_shard_name(folder.name) and hasattr(folder, "parent")
    if named and read_marked_spec(folder)[1] is not Mark.PLAIN:
        with contextlib.suppress(CorruptBagError):
            if read_manifest(around := Home(folder.parent, True)):
                return around, int(folder.name)
    return Home(folder, False), 0


def find(home: Home, start: int, step: int | None, strict: bool) -> Found:
    """Return every `step`-th shard from `start` or, without a step, that one alone."""
    texts, looks = read_parts(home), 1
    while True:
        try:
            return _find(home, texts, start, step, strict)
        except (CorruptBagError, FileNotFoundError):
            # A writer may have begun or finished between two of our looks.
            before, texts, looks = texts, read_parts(home), looks + 1
            if texts == before or looks > _LOOKS:
                raise


def _find(home: Home, texts: dict[int, bytes], start: int, step: int | None, strict: bool) -> Found:
    directory, manifest = home.directory, None
    with contextlib.suppress(*() if strict else [CorruptBagError]):
        manifest = join_parts(home, texts)
    if step is None:
        if strict and (not home.sharded or (manifest and manifest.unfinished)):
            counts = [count for _, count in manifest.writers] if manifest else []
            require_finished(home, manifest, start, math.lcm(*counts))
        shard = listing.measure_shard(home, start, manifest, strict, bound=strict)
        return Found([shard] if shard else [], manifest)
    if strict:
        require_finished(home, manifest, start, step)
    if isinstance(directory, StorePath) and (strict or directory.is_web):
        known = manifest and manifest.entries and not manifest.unfinished
        if manifest and known and _is_current(manifest):
            numbers = [n for n in sorted(manifest.entries) if n in range(start, 1 << 62, step)]
            listing.require_complete(directory, sorted(manifest.entries), manifest)
            return Found(list(map(manifest.shard, numbers)), manifest)
        if directory.is_web:
            raise listing.unlisted(directory, "an outdated" if manifest else "no")
    return Found(listing.find_shards(home, manifest, start, step, strict), manifest)


def _is_current(manifest: Manifest) -> bool:
    """Tell whether the dataset ends where the manifest says. Upstream appends and leaves it."""
    home, number = manifest.home, max(manifest.entries)
    last = manifest.shard(number)
    bag = next(reversed(last.bags.values()))
    table, size = (bag.files.data, bag.size) if last.refs else (bag.files.index, 8 * bag.records)

    def size_of(path: StorePath) -> int | None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return path.version().size
        return None

    first = home.folder(min(manifest.entries))
    looks: list[Callable[[], Any]] = [
        functools.partial(size_of, table),
        functools.partial(size_of, home.folder(number + 1) / SPEC_FILE),
        functools.partial(read_spec, first),
    ]
    found, more, spec = concurrently(lambda look: look(), looks)
    if spec is not None:
        listing.require_listed_spec(first, spec, manifest)
    if more is not None or spec is None:
        return False
    if found == size:
        return True
    shard = listing.measure_shard(home, number, manifest, True)
    return shard is not None and shard.length == last.length


def not_a_folder(file: AnyPath) -> NotADirectoryError:
    return NotADirectoryError(
        f"{file} is a file, but a dataset is a folder. Make one with 'granular import' or, for a "
        "bag, use BagReader."
    )


def refuse_plain(directory: AnyPath, remedy: str) -> None:
    if is_plain(directory):
        raise ValueError(f"{directory} holds a dataset that is not sharded. Use {remedy}.")
