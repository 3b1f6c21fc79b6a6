"""Find the shards to read. In a store, their list makes that a few requests."""

import contextlib

from bagfile.columns import AnyPath, StorePath, concurrently, is_file
from granular.storage import listing
from granular.storage.shard import Shard
from granular.storage.spec import SPEC_FILE


def is_plain(directory: AnyPath) -> bool:
    """Tell whether a folder holds a dataset that is not sharded."""
    try:
        return is_file(directory / SPEC_FILE)
    except PermissionError:
        # A bucket that may not be listed refuses what is missing.
        with contextlib.suppress(PermissionError):
            if is_file(listing.shard_folder(directory, 0) / SPEC_FILE):
                return False
        raise


def shards_to_read(directory: AnyPath, start: int, step: int, strict: bool) -> list[Shard]:
    """Return every `step`-th shard from `start`."""
    if isinstance(directory, StorePath) and (strict or directory.is_web):
        listed = listing.ShardList(directory)
        if len(listed) and _is_current(directory, listed):
            return [listed.shard(number, False) for number in range(start, len(listed), step)]
        if directory.is_web:
            raise listing.unlisted(directory, "an outdated" if len(listed) else "no")
    return listing.find_shards(directory, start, step, strict)


def _is_current(directory: StorePath, listed: listing.ShardList) -> bool:
    """Tell whether the dataset ends where the list says. Other programs append and leave it."""
    number = len(listed) - 1
    last = listed.shard(number, False)
    bag = next(reversed(last.bags.values()))
    table, size = (bag.files.data, bag.size) if last.refs else (bag.files.index, 8 * bag.records)

    def size_of(path: StorePath) -> int | None:
        with contextlib.suppress(FileNotFoundError, PermissionError):
            return path.version().size
        return None

    following = listing.shard_folder(directory, number + 1) / SPEC_FILE
    found, more = concurrently(size_of, [table, following])
    return more is None and (
        found == size or listed.agrees({number: listing.measure_shard(directory, number, True)})
    )
