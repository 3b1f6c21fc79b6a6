"""The records of consecutive datapoints, a key at a time."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from bagfile import CorruptBagError, Ints, LimitError, Records

# About how many bytes of records make a batch, over all keys.
BATCH_BYTES = 8 << 20


@dataclass(frozen=True)
class RecordColumn:
    """One key's records for consecutive datapoints.

    Attributes:
        first: The index of the first datapoint.
        counts: For a sequence, how many records each datapoint has.
        upgrade: For the records of an early release, what gives one today's encoding.
    """

    key: str
    first: int
    records: Records
    counts: Ints | None = None
    upgrade: Callable[[bytes], bytes] | None = None

    @classmethod
    def of(cls, key: str, first: int, rows: Sequence[Any], is_sequence: bool) -> Self:
        """Make a column from each datapoint's record or, for a sequence, its list of them."""
        if not is_sequence:
            return cls(key, first, Records.of(rows))
        records = Records.of([*itertools.chain.from_iterable(rows)])
        return cls(key, first, records, np.fromiter(map(len, rows), np.int64, len(rows)))

    def __len__(self) -> int:
        return len(self.records if self.counts is None else self.counts)

    @property
    def nbytes(self) -> int:
        """The size of the records, with 8 bytes for the place of each."""
        return int(self.records.sizes.sum()) + 8 * max(len(self.records), len(self))

    def split(self, count: int) -> tuple[Self, Self]:
        """Return the first `count` datapoints, and the rest."""
        cut, before, after = count, None, None
        if self.counts is not None:
            before, after = self.counts[:count], self.counts[count:]
            cut = int(before.sum())
        return (
            replace(self, records=self.records[:cut], counts=before),
            replace(self, records=self.records[cut:], counts=after, first=self.first + count),
        )

    def each(self, decode: Callable[[bytes], Any] | None = None) -> Iterator[Any]:
        """Yield each datapoint's value. A decoder's error is raised as damage to that datapoint."""
        values: Iterator[Any] = iter(self.records.tolist())
        items = values = map(decode, values) if decode else values
        if self.counts is not None:
            values = (list(itertools.islice(items, count)) for count in self.counts.tolist())
        index = self.first
        try:
            for value in values:
                yield value
                index += 1
        except (OSError, ImportError, MemoryError):
            raise
        except Exception as error:
            kind = LimitError if isinstance(error, LimitError) else CorruptBagError
            raise kind(f"Datapoint {index}, key {self.key!r}: {error}") from error

    def recoded(self, recode: Callable[[bytes], bytes], budget: int) -> Iterator[Self]:
        """Change each record, and yield the result in parts of about `budget` bytes."""
        is_sequence, first = self.counts is not None, self.first
        rows: list[Any] = []
        size = 0
        for row in self.each(recode):
            rows.append(row)
            size += sum(map(len, row)) if is_sequence else len(row)
            if size >= budget:
                yield self.of(self.key, first, rows, is_sequence)
                rows, size, first = [], 0, first + len(rows)
        if rows:
            yield self.of(self.key, first, rows, is_sequence)


Batch = dict[str, RecordColumn]


def length_of(batch: Batch) -> int:
    """Return the number of datapoints in a batch."""
    return len(next(iter(batch.values())))


def side_by_side(streams: Sequence[Iterator[Batch]], apply: Any = map) -> Iterator[Batch]:
    """Join streams that have other keys of the same datapoints, wherever each ends its batches.

    `apply` is a `map` that may ask several streams at once.
    """
    waiting: list[Batch] = [{} for _ in streams]

    def refill(number: int) -> Batch:
        return waiting[number] or next(streams[number], {})

    while streams and all(waiting := list(apply(refill, range(len(streams))))):
        count = min(map(length_of, waiting))
        joined: Batch = {}
        for number, batch in enumerate(waiting):
            if length_of(batch) == count:
                joined |= batch
                waiting[number] = {}
                continue
            for key, column in batch.items():
                joined[key], batch[key] = column.split(count)
        yield joined
