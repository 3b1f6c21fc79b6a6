"""Keep a store's records in the disk cache, and find a batch of them there at once.

An entry is a run of records that is a few blocks long, or else one record. It starts with where
each of them begins in the entry, and where the last ends. So a hit needs no table or checksum.
"""

from collections.abc import Callable, Sequence

import numpy as np

from bagfile.checked import GROUP, check_size
from bagfile.records import Ints, Records
from bagfile.remote.cache import Words, current_cache
from bagfile.remote.pages import Plan
from bagfile.snapshot import Bag

RUN_BYTES = 16 << 10
_ODD = np.uint64(0x9E3779B97F4A7C15)

Fetch = Callable[[Ints, Ints], Plan[tuple[Records, Ints]]]


class Cached:
    """The entries of several bags."""

    def __init__(self, bags: Sequence[Bag]) -> None:
        self._bags, self._cache = bags, current_cache()
        self._named, self._nameless = np.zeros(len(bags), bool), False
        self._keys, self._seeds = np.zeros((2, len(bags)), np.uint64)
        self._runs = np.ones(len(bags), np.int64)  # The records in each entry.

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

    def plan(self, owners: Ints, records: Ints, fetch: Fetch) -> Plan[Records]:
        """Return some records, and `fetch` and store the entries that are not in the cache."""
        if self._nameless:
            return (yield from fetch(owners, records))[0]
        runs, within = np.divmod(records, self._runs[owners])
        keys = (self._keys[owners] + runs.view(np.uint64)) * _ODD
        seeds = self._seeds[owners] ^ keys
        buffer, entries, missing = self._cache.find(keys, seeds)
        if not len(missing):
            return self._unpack(buffer, entries, within, owners)
        hits = np.ones(len(keys), bool)
        hits[missing] = False
        old = self._unpack(buffer, entries[hits], within[hits], owners[hits])
        _, firsts, which = np.unique(keys[missing], return_index=True, return_inverse=True)
        rows = missing[firsts]
        new, begins = yield from self._fill(
            owners[rows], runs[rows], keys[rows], seeds[rows], fetch
        )
        new = new[begins[which] + within[missing]]
        if not len(old):
            return new
        return Records.of([*old, *new])[np.concatenate([np.flatnonzero(hits), missing]).argsort()]

    def _unpack(
        self, buffer: np.typing.NDArray[np.uint8], entries: Ints, within: Ints, owners: Ints
    ) -> Records:
        words, places = buffer.view("<i8"), (entries >> 3) + within
        starts = words.take(places)
        sizes = words[1:].take(places) - starts
        if len(sizes):
            largest = sizes.argmax()
            check_size(int(sizes[largest]), self._bags[owners[largest]].files.data)
        return Records(buffer, entries + starts, sizes)

    def _fill(
        self, owners: Ints, runs: Ints, keys: Words, seeds: Words, fetch: Fetch
    ) -> Plan[tuple[Records, Ints]]:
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
