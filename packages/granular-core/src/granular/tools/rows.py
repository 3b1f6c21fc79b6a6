"""Read a shard's datapoints in order. Unlike a mapping, this leaves nothing in our memory."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bagfile import CorruptBagError, Records
from bagfile.columns import Bag, Ints
from bagfile.read.audit import Fault, scan
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import is_sequence

# Each key's first record and number of records, for each datapoint.
Spans = dict[str, tuple[Ints, Ints]]
# How many bytes of records to hold at once, over all keys.
BUDGET = 8 << 20


def windows(length: int, keys: int) -> Iterator[tuple[int, int]]:
    """Split a shard's rows into ranges whose references, for all keys, take a few megabytes."""
    step = max(min((1 << 19) // keys, 1 << 16), 64)
    return ((start, min(start + step, length)) for start in range(0, length, step))


def runs(firsts: Ints, counts: Ints) -> list[tuple[int, int]]:
    """Join the ranges of records that follow one another."""
    firsts, stops = firsts[counts > 0], (firsts + counts)[counts > 0]
    breaks = np.flatnonzero(firsts[1:] != stops[:-1])
    starts, ends = [*firsts[:1], *firsts[breaks + 1]], [*stops[breaks], *stops[-1:]]
    return [(int(start), int(end)) for start, end in zip(starts, ends, strict=True)]


def pieces(bag: Bag, first: int, stop: int, budget: int) -> Iterator[Records]:
    """Yield some consecutive records, and raise at the first that is damaged."""
    for start, _, found in scan(bag, first, min(stop, bag.records), budget):
        if isinstance(found, Fault):
            raise CorruptBagError(f"Cannot read record {start}: {found.reason}")
        yield found
    if stop > bag.records:
        raise CorruptBagError(f"A reference points past the records of {bag.files.data}.")


def values(
    bag: Bag | None,
    spans: tuple[Ints, Ints],
    sequence: bool,
    decode: Callable[[bytes], Any] | None,
    keys: int,
) -> Iterator[Any]:
    """Yield one key's value for each span: a first record, and a number of records."""
    budget = max(BUDGET // keys, 1 << 14)
    parts = (part for run in runs(*spans) if bag for part in pieces(bag, *run, budget))
    items: Iterator[Any] = itertools.chain.from_iterable(map(Records.tolist, parts))
    if decode:
        items = map(decode, items)
    if sequence:
        return (list(itertools.islice(items, count)) for count in spans[1].tolist())
    return items


def read_spans(shard: Shard, keys: Sequence[str], start: int, stop: int) -> Spans:
    """Locate the records of some consecutive datapoints."""
    if not shard.refs:
        return dict.fromkeys(keys, (np.arange(start, stop), np.ones(stop - start, np.int64)))
    refs, bag = Refs([*map(is_sequence, shard.spec.values())]), shard.bags[REFS]
    places = {key: place for place, key in enumerate(shard.spec)}
    try:
        parts = [
            np.array(refs.parse_many(records, [places[key] for key in keys]))
            for records in pieces(bag, start, stop, BUDGET)
        ]
    except CorruptBagError as error:
        raise CorruptBagError(f"A reference in {bag.files.data} is damaged: {error}") from None
    return {key: (a, b) for key, (a, b) in zip(keys, np.concatenate(parts, 2), strict=True)}
