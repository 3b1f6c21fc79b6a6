"""Write the list of a sharded dataset's shards."""

from bagfile.columns import AnyPath, as_path
from granular.storage import listing


def index(dataset: AnyPath) -> int:
    """Write the list of shards, and return their number."""
    directory = as_path(dataset)
    count = len(listing.find_shards(directory, 0, 1, True))
    if not count:
        raise FileNotFoundError(f"{directory} has no shard folders such as 000000.")
    listing.list_if_complete(directory, count)
    return count
