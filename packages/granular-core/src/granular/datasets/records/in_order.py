"""Read a shard's records in order, in bounded memory. A reader's mapping would keep them all."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bagfile import CorruptBagError, Ints
from bagfile.lowlevel import Bag, Fault, scan
from granular.datasets.format.references import REFS
from granular.datasets.format.shard import Shard
from granular.datasets.records.locate import Spans, resolve_pieces

# How many bytes of records to hold at once, over all keys.
BUDGET = 8 << 20


def windows(length: int, keys: int) -> Iterator[tuple[int, int]]:
    """Split a shard's rows into ranges whose references, for all keys, take a few megabytes."""
    step = max(min((1 << 19) // keys, 1 << 16), 64)
    return ((start, min(start + step, length)) for start in range(0, length, step))


def locate_rows(shard: Shard, keys: Sequence[str], start: int, stop: int) -> Spans:
    """Return the spans of some consecutive datapoints, or raise at a damaged reference."""
    if not shard.refs:
        return dict.fromkeys(keys, (np.arange(start, stop), np.ones(stop - start, np.int64)))
    bag, parts = shard.bags[REFS], []
    file = str(bag.files.data)
    for row, _, found in resolve_pieces(scan(bag, start, stop, BUDGET), shard.spec, keys, file):
        if isinstance(found, Fault):
            raise CorruptBagError(f"A reference in {file} is damaged, at row {row}: {found.reason}")
        parts.append(found)
    return {key: (a, b) for key, (a, b) in zip(keys, np.concatenate(parts, 2), strict=True)}


def runs(firsts: Ints, counts: Ints) -> list[tuple[int, int]]:
    """Join the spans that follow one another into ranges of records."""
    firsts, stops = firsts[counts > 0], (firsts + counts)[counts > 0]
    breaks = np.flatnonzero(firsts[1:] != stops[:-1])
    starts, ends = [*firsts[:1], *firsts[breaks + 1]], [*stops[breaks], *stops[-1:]]
    return [(int(start), int(end)) for start, end in zip(starts, ends, strict=True)]


def _records(bag: Bag, first: int, stop: int, budget: int) -> Iterator[list[bytes]]:
    for start, _, found in scan(bag, first, min(stop, bag.records), budget):
        if isinstance(found, Fault):
            raise CorruptBagError(f"Cannot read record {start}: {found.reason}")
        yield found.tolist()
    if stop > bag.records:
        raise CorruptBagError(f"A reference points past the records of {bag.files.data}.")


def values(
    bag: Bag | None,
    spans: tuple[Ints, Ints],
    sequence: bool,
    decode: Callable[[bytes], Any] | None,
    keys: int,
) -> Iterator[Any]:
    """Yield one key's value for each span, and raise at damage. `keys` keys share the budget."""
    budget = max(BUDGET // keys, 1 << 14)
    parts = (part for run in runs(*spans) if bag for part in _records(bag, *run, budget))
    items: Iterator[Any] = itertools.chain.from_iterable(parts)
    if decode:
        items = map(decode, items)
    if sequence:
        return (list(itertools.islice(items, count)) for count in spans[1].tolist())
    return items
