"""Keep a store's records in the disk cache, and find a batch of them there at once.

An entry is a run of records that is a few blocks long, or else one record. It starts with where
each of them begins in the entry, and where the last ends. So a hit needs no table or checksum.
"""

import weakref
from collections.abc import Callable, Sequence

import numpy as np

from bagfile.cloud.client.scheduler import Rounds
from bagfile.cloud.read.disk_cache import Words, current_cache
from bagfile.format.view import GROUP, check_size
from bagfile.read.snapshot import Bag
from bagfile.records import Bytes, Ints, Records

RUN_BYTES = 16 << 10
# With no more records than this, their places are remembered, at 16 bytes each.
REMEMBERED = 1 << 20
_ODD = np.uint64(0x9E3779B97F4A7C15)

Fetch = Callable[[Ints, Ints], Rounds[tuple[Records, Ints]]]


class CacheEntries:
    """The entries of several bags."""

    def __init__(self, bags: Sequence[Bag]) -> None:
        self._bags, self._cache = bags, current_cache()
        self._named, self._nameless = np.zeros(len(bags), bool), False
        self._keys, self._seeds = np.zeros((2, len(bags)), np.uint64)
        self._runs = np.ones(len(bags), np.int64)  # The records in each entry.
        self._firsts = np.cumsum([0, *(bag.records for bag in bags)])
        # A buffer of the cache's, and each record's start and size there. No record starts at 0.
        self._places: tuple[weakref.ref[Bytes], Ints] | None = None

    def recall(self, owners: Ints | int, records: Ints) -> Records | None:
        """Return some records if they have all been found in the cache before."""
        known, buffer = self._places, self._cache.buffer
        if known and known[0]() is buffer:
            numbers = records + self._firsts[owners]
            if (starts := known[1][0].take(numbers)).all():
                return Records(buffer, starts, known[1][1].take(numbers))
        return None

    def _remember(self, owners: Ints, records: Ints, found: Records) -> Records:
        if self._firsts[-1] <= REMEMBERED:
            known = self._places
            if not known or known[0]() is not found.buffer:
                table = np.zeros((2, self._firsts[-1]), np.int64)
                known = self._places = weakref.ref(found.buffer), table
            numbers = records + self._firsts[owners]
            known[1][1, numbers] = found.sizes  # First, since other threads may be looking.
            known[1][0, numbers] = found.starts
        return found

    def unknown(self, owners: Ints) -> list[int]:
        """Return those of the bags that still need a `name`."""
        named = self._named[owners]
        return [] if named.all() else sorted(set(owners[~named].tolist()))

    def name(self, number: int, identity: int | None) -> None:
        """Say which bytes a bag has. None, for bytes that could change unseen, ends all caching."""
        bag = self._bags[number]
        self._nameless |= identity is None
        self._keys[number], self._seeds[number] = divmod(identity or 0, 1 << 64)
        self._runs[number] = min(max(RUN_BYTES * bag.records // (bag.size or 1), 1), GROUP)
        self._named[number] = True

    def rounds(self, owners: Ints, records: Ints, fetch: Fetch) -> Rounds[Records]:
        """Return some records, and `fetch` and store the entries that are not in the cache."""
        if self._nameless:
            return (yield from fetch(owners, records))[0]
        runs, within = np.divmod(records, self._runs[owners])
        keys = (self._keys[owners] + runs.view(np.uint64)) * _ODD
        seeds = self._seeds[owners] ^ keys
        buffer, entries, missing = self._cache.find(keys, seeds)
        if not len(missing):
            return self._remember(owners, records, self._unpack(buffer, entries, within, owners))
        hits = np.ones(len(keys), bool)
        hits[missing] = False
        old = self._unpack(buffer, entries[hits], within[hits], owners[hits])
        _, firsts, which = np.unique(keys[missing], return_index=True, return_inverse=True)
        rows = missing[firsts]
        new, begins = yield from self._fill(
            owners[rows], runs[rows], keys[rows], seeds[rows], fetch
        )
        # Checking what was stored costs least now, while it is in the processor's cache.
        buffer, entries, lacking = self._cache.find(keys, seeds)
        if not len(lacking):
            return self._remember(owners, records, self._unpack(buffer, entries, within, owners))
        new = new[begins[which] + within[missing]]
        if not len(old):
            return new
        return Records.of([*old, *new])[np.concatenate([np.flatnonzero(hits), missing]).argsort()]

    def _unpack(self, buffer: Bytes, entries: Ints, within: Ints, owners: Ints) -> Records:
        words, places = buffer.view("<i8"), (entries >> 3) + within
        starts = words.take(places)
        sizes = words[1:].take(places) - starts
        if len(sizes):
            largest = sizes.argmax()
            check_size(int(sizes[largest]), self._bags[owners[largest]].files.data)
        return Records(buffer, entries + starts, sizes)

    def _fill(
        self, owners: Ints, runs: Ints, keys: Words, seeds: Words, fetch: Fetch
    ) -> Rounds[tuple[Records, Ints]]:
        """Fetch and store entries. Return their records, and where each entry's begin."""
        firsts = runs * self._runs[owners]
        totals = np.array([self._bags[owner].records for owner in owners.tolist()])
        counts = np.minimum(self._runs[owners], totals - firsts)
        begins = counts.cumsum() - counts
        numbers = (firsts - begins).repeat(counts) + np.arange(counts.sum())
        found, _ = yield from fetch(owners.repeat(counts), numbers)
        entries = []
        for begin, count in zip(begins.tolist(), counts.tolist(), strict=True):
            run = found[begin : begin + count]
            bounds = np.concatenate([[8 * count + 8], run.sizes]).cumsum().astype("<i8")
            entries.append(b"".join([bounds.tobytes(), *run]))
        self._cache.add(keys, seeds, entries)
        return found, begins
