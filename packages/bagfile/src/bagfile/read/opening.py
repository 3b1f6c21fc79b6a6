"""Choose the fastest way to read some bags."""

import contextlib
import sys
from collections.abc import Sequence

from bagfile.read.arena import CAN_MAP
from bagfile.read.bags import Bags
from bagfile.read.mapped import MappedBags
from bagfile.read.paged import PagedBags
from bagfile.read.ranged import RangedBags
from bagfile.read.snapshot import Bag


def open_bags(
    bags: Sequence[Bag], cache_index: bool, cache_data: bool, *, as_index: bool = False
) -> Bags:
    """Return a reader for bags that share a storage.

    Args:
        cache_index: Keep the tables of bags that are not on a local disk in memory.
        cache_data: Copy each bag into memory when it is first read.
        as_index: The records locate those of other bags, so `cache_index` covers them too.
    """
    can_view = sys.byteorder == "little"  # NumPy views the tables as they are stored.
    if cache_data and can_view:
        return MappedBags(bags, copy=True)
    local = all(bag.local for bag in bags)
    if local and can_view and CAN_MAP:
        with contextlib.suppress(MemoryError):
            return MappedBags(bags, copy=False, otherwise=open_unmapped)
        return open_unmapped(bags)
    own: Bags | None = bags[0].files.storage.open_bags(bags, cache_index) if bags else None
    if own:
        return own
    if as_index and cache_index and can_view and not local:
        return MappedBags(bags, copy=True)
    return RangedBags(bags, cache_index)


def open_unmapped(bags: Sequence[Bag]) -> Bags:
    """Return a reader for local bags that cannot all be mapped."""
    try:
        return PagedBags(bags)
    except MemoryError:  # The system does not overcommit, or limits our addresses.
        return RangedBags(bags, cache_index=True)
