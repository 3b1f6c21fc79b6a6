"""Write the list of a sharded dataset's shards."""

from bagfile import BagLockedError, CorruptBagError
from bagfile.columns import FOLDER_LOCK, AnyPath, as_path, is_file
from granular.storage import listing
from granular.storage.shard import Shard
from granular.storage.spec import SPEC_FILE
from granular.tools.shards import require_finished


def listed_shards(directory: AnyPath) -> list[Shard]:
    """Return the shards as the list has them, or none if there is no list."""
    listed = listing.ShardList(directory)
    return [listed.shard(number, False) for number in range(len(listed))]


def index(dataset: AnyPath) -> int:
    """Write the list of a sharded dataset's shards, and return their number.

    This refuses a gap, an unfinished shard or import, and less than an earlier list says.
    """
    directory = as_path(dataset)
    if is_file(directory / SPEC_FILE):
        raise ValueError(f"{directory} is not sharded, so it needs no list of shards.")
    require_finished(directory)
    numbers = listing.shard_numbers(directory)
    if not numbers:
        raise FileNotFoundError(f"{directory} has no shard folders such as 000000. Check the path.")
    for wanted, number in enumerate(numbers):
        if number != wanted:
            raise FileNotFoundError(
                f"{directory} lacks the shard {wanted:06}. Restore it, wait for its writer, or "
                "rename the later shards to close the gap."
            )
        if is_file(lock := listing.shard_folder(directory, number) / FOLDER_LOCK):
            raise BagLockedError(
                f"A writer has not closed {lock.parent}. Wait for it or, if it was killed, run it "
                "again."
            )
    shards = listing.find_shards(directory, 0, 1, False)
    for number in numbers:
        folder = listing.shard_folder(directory, number)
        if number >= len(shards) or str(shards[number].folder) != str(folder):
            raise FileNotFoundError(
                f"{folder} has no {SPEC_FILE}. Wait for its writer, or restore the shard."
            )
    _require_no_loss(directory, shards)
    listing.list_if_complete(directory, len(shards))
    if len(listed_shards(directory)) != len(shards):
        raise BagLockedError(f"A writer is adding shards to {directory}. Wait for it.")
    return len(shards)


def _require_no_loss(directory: AnyPath, shards: list[Shard]) -> None:
    try:
        listed = listed_shards(directory)
    except CorruptBagError:
        return  # The new list replaces it.
    for number, before in enumerate(listed):
        length = shards[number].length if number < len(shards) else 0
        if length < before.length:
            path = listing.shard_folder(directory, 0) / listing.LIST_FILE
            raise CorruptBagError(
                f"{before.folder} has {length} datapoints, but {path} lists {before.length}. "
                "Restore the shard or, to accept the loss, delete that list."
            )
