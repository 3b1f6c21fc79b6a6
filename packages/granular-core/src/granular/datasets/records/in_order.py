"""Read a shard's records in order, in bounded memory. A reader's mapping would keep them all."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bagfile import CorruptBagError, Ints
from bagfile.lowlevel import Bag, Fault, scan
from granular.codecs import TypeName
from granular.datasets.format.references import REFS
from granular.datasets.format.shard import Shard
from granular.datasets.records.locate import Spans, locate_rows

# How many bytes of records to hold at once, over all keys.
BUDGET = 8 << 20


def windows(length: int, keys: int) -> Iterator[range]:
    """Split a shard's rows into ranges whose references, for all keys, take a few megabytes."""
    step = max(min((1 << 19) // keys, 1 << 16), 64)
    return (range(start, min(start + step, length)) for start in range(0, length, step))


def locate(shard: Shard, keys: Sequence[str], rows: range) -> Spans:
    """Return the spans of some consecutive datapoints, or raise at a damaged reference."""

    def refuse(damaged: range, fault: Fault) -> None:
        where = f"{shard.bags[REFS].files.data} is damaged, at row {damaged.start}"
        raise CorruptBagError(f"A reference in {where}: {fault.reason}")

    bag = shard.bags[REFS] if shard.refs else None
    references = (str(bag.files.data), scan(bag, rows.start, rows.stop, BUDGET)) if bag else None
    return locate_rows(shard.spec, keys, rows, references, refuse)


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
    bag: Bag | None, type_name: str, spans: Spans, key: str, decode: Callable[[bytes], Any] | None
) -> Iterator[Any]:
    """Yield one key's value for each of its spans, and raise at damage."""
    (firsts, counts), budget = spans[key], max(BUDGET // len(spans), 1 << 14)
    parts = (part for run in runs(firsts, counts) if bag for part in _records(bag, *run, budget))
    items: Iterator[Any] = itertools.chain.from_iterable(parts)
    if decode:
        items = map(decode, items)
    if TypeName(type_name).is_sequence:
        return (list(itertools.islice(items, count)) for count in counts.tolist())
    return items
