"""Read a shard's records in order, in bounded memory. A reader's mapping would keep them all."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from bagfile import CorruptBagError, Ints, Records
from bagfile.lowlevel import Bag, Fault, scan
from bagfile.storage import storage_of
from granular.codecs import TypeName
from granular.datasets.format.key_codecs import upgrader
from granular.datasets.format.references import REFS
from granular.datasets.format.shard import Shard
from granular.datasets.records.locate import Spans, locate_rows
from granular.interchange import batches
from granular.interchange.batches import Batch, RecordColumn, side_by_side

# How many bytes of records to hold at once, over all keys.
BUDGET = 8 << 20


def windows(length: int, keys: int, most: int = 1 << 16) -> Iterator[range]:
    """Split a shard's rows into ranges whose references, for all keys, take a few megabytes."""
    step = min(max((1 << 19) // keys, 64), 1 << 16, most)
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


def _pieces(bag: Bag | None, firsts: Ints, counts: Ints, budget: int) -> Iterator[Records]:
    """Yield the records of some spans, in pieces of about `budget` bytes, and raise at damage."""
    if bag is None:
        return
    for first, stop in runs(firsts, counts):
        for start, _, found in scan(bag, first, min(stop, bag.records), budget):
            if isinstance(found, Fault):
                raise CorruptBagError(f"Cannot read record {start}: {found.reason}")
            yield found
        if stop > bag.records:
            raise CorruptBagError(f"A reference points past the records of {bag.files.data}.")


def values(
    bag: Bag | None, type_name: str, spans: Spans, key: str, decode: Callable[[bytes], Any] | None
) -> Iterator[Any]:
    """Yield one key's value for each of its spans, and raise at damage."""
    (firsts, counts), budget = spans[key], max(BUDGET // len(spans), 1 << 14)
    parts = map(Records.tolist, _pieces(bag, firsts, counts, budget))
    items: Iterator[Any] = itertools.chain.from_iterable(parts)
    if decode:
        items = map(decode, items)
    if TypeName(type_name).is_sequence:
        return (list(itertools.islice(items, count)) for count in counts.tolist())
    return items


def shard_batches(
    shard: Shard, keys: Sequence[str], index: int, only: range | None = None
) -> Iterator[Batch]:
    """Yield a shard's datapoints, of which the first has this index, a few megabytes at a time.

    `only` limits them to some rows of the shard, and may reach beyond it at either end.
    """
    wanted = range(shard.length)
    if only is not None:
        wanted = range(max(only.start, 0), min(only.stop, shard.length))
    if not keys or not wanted:
        return
    sizes = {key: shard.bags[key].size for key in keys}
    total, storage = sum(sizes.values()) + 1, storage_of(shard.folder)
    most = max(batches.BATCH_BYTES * shard.length // total, 1)
    for window in windows(len(wanted), len(keys), most):
        rows = wanted[window.start : window.stop]
        spans, streams = locate(shard, keys, rows), []
        for key in keys:
            # Most often the rows fit this, and are read at once. It bounds a run of large values.
            budget = 2 * batches.BATCH_BYTES * sizes[key] // total + (1 << 14)
            streams.append(_columns(shard, key, *spans[key], index + rows.start, budget))
        yield from side_by_side(streams, storage.map if storage.remote else map)


def _columns(
    shard: Shard, key: str, firsts: Ints, counts: Ints, index: int, budget: int
) -> Iterator[Batch]:
    """Yield one key's records for some spans, in pieces that end where a datapoint does."""
    name, bag, ends = TypeName(shard.spec[key]), shard.bags[key], np.cumsum(counts)
    upgrade = upgrader(key, name) if bag.leading_zero else None
    pieces = _pieces(bag, firsts, counts, budget)
    held: list[Records] = []
    row = given = read = 0
    while row < len(counts):
        try:
            while read < ends[row]:
                held.append(next(pieces))
                read += len(held[-1])
        except CorruptBagError as error:
            raise CorruptBagError(f"Datapoint {index + row}, key {key!r}: {error}") from error
        records = held[0] if len(held) == 1 else Records.of([*itertools.chain(*held)])
        stop = int(np.searchsorted(ends, read, "right"))
        cut = int(ends[stop - 1]) - given
        lengths = counts[row:stop] if name.is_sequence else None
        yield {key: RecordColumn(key, index + row, records[:cut], lengths, upgrade)}
        held, row, given = [records[cut:]] if cut < len(records) else [], stop, given + cut
