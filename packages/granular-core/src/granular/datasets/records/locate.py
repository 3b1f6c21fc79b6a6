"""Find the records of datapoints. Whatever reads a dataset resolves its references here.

An index gives a shard and a row. Without references, the row is each key's record number. With
them, the row's record in `refs.bag` holds each key's span: its first record and their number.
"""

import bisect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Protocol

import numpy as np

from bagfile import CorruptBagError, Ints, Records
from bagfile.lowlevel import Bags, Fault, Piece
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import Spec

# The shard of each record, or the one shard of them all.
ShardNumbers = Ints | int
# By key: the first record and the number of records, for each of some datapoints.
Spans = dict[str, tuple[Ints, Ints]]


class References(Protocol):
    """The `refs.bag` of every shard."""

    def read(self, shard: int, row: int, /) -> bytes: ...


class Locator:
    """Locates the datapoints of some shards, laid end to end. It holds no open file."""

    def __init__(self, shards: list[Shard]) -> None:
        self.shards, self.spec = shards, shards[0].spec if shards else {}
        self.has_refs = bool(shards and shards[0].refs)
        lengths = [shard.length for shard in shards]
        self._firsts = list(itertools.accumulate(lengths, initial=0))
        self._first_array, self.length = np.array(self._firsts), self._firsts[-1]
        even = len(set(lengths[:-1])) == 1 and lengths[-1] <= lengths[0]
        self._shard_length = lengths[0] if even else 0  # If so, a division finds the shard.
        if self.has_refs:
            self._refs = Refs(self.spec)
            self._sequences = set(itertools.compress(self.spec, self._refs.sequences))
            self._records = {
                key: np.array([shard.bags[key].records for shard in shards]) for key in self.spec
            }

    def one(
        self, index: int, references: References | None
    ) -> tuple[int, int, dict[str, tuple[int, int]]]:
        """Return a datapoint's shard, its row and, if there are references, each key's span."""
        shard = bisect.bisect_right(self._firsts, index) - 1
        row = index - self._firsts[shard]
        if references is None:
            return shard, row, {}
        bags, spans = self.shards[shard].bags, {}
        try:
            found = self._refs.parse(references.read(shard, row))
            for key, span in zip(self.spec, found, strict=True):
                first, count = spans[key] = span
                if first + count > bags[key].records:
                    raise CorruptBagError(
                        f"it needs {first + count} records of the key {key!r}, but "
                        f"{bags[key].files.data} has {bags[key].records}. Restore both files."
                    )
        except CorruptBagError as error:
            where = f"Datapoint {index}, record {row} of {bags[REFS].files.data}"
            raise CorruptBagError(f"{where}: {error}") from None
        return shard, row, spans

    def many(
        self, indices: Ints, keys: Collection[str], references: Bags | None
    ) -> tuple[ShardNumbers, dict[str, tuple[Ints, Ints | None]]]:
        """Return some datapoints' shards, and their spans by key. Only sequences have counts."""
        shards: ShardNumbers = 0
        rows = indices
        if len(self.shards) > 1:
            if self._shard_length:
                shards = indices // self._shard_length
            else:
                shards = np.searchsorted(self._first_array, indices, "right") - 1
            rows = indices - self._first_array[shards]
        spans: dict[str, tuple[Ints, Ints | None]] = dict.fromkeys(keys, (rows, None))
        if references is not None:
            found = self._refs.parse_many(references.take(shards, rows), keys)
            for key, (firsts, counts) in zip(keys, found, strict=True):
                if (firsts + counts > self._records[key][shards]).any():
                    raise CorruptBagError(
                        f"A reference points past the records of the key {key!r}."
                    )
                spans[key] = firsts, counts if key in self._sequences else None
        return shards, spans

    def runs(self, start: int, stop: int) -> Iterator[tuple[Shard, range]]:
        """Split a range of datapoints into shards, and ranges of their rows."""
        while start < stop:
            number, row, _ = self.one(start, None)
            count = min(stop, self._firsts[number + 1]) - start
            yield self.shards[number], range(row, row + count)
            start += count


def locate_rows(
    spec: Spec,
    keys: Collection[str],
    rows: range,
    references: tuple[str, Iterable[Piece]] | None,
    on_damage: Callable[[range, Fault], None],
) -> Spans:
    """Return the spans of consecutive rows, given the name and a scan of any `refs.bag`.

    Rows whose references are damaged go to `on_damage`, and get no records.
    """
    if references is None:
        return dict.fromkeys(keys, (np.arange(rows.start, rows.stop), np.ones(len(rows), np.int64)))
    (file, pieces), refs = references, Refs(spec)
    spans = np.zeros((len(keys), 2, len(rows)), np.int64)

    def resolve(first: int, stop: int, records: Records | Fault) -> None:
        if isinstance(records, Fault):
            return on_damage(range(first, stop), records)
        try:
            spans[..., first - rows.start : stop - rows.start] = refs.parse_many(records, keys)
        except CorruptBagError as error:
            if not (half := len(records) // 2):
                return resolve(first, stop, Fault(file, f"Record {first} of {file}: {error}."))
            resolve(first, first + half, records[:half])  # So that the other rows are not lost.
            resolve(first + half, stop, records[half:])

    for piece in pieces:
        resolve(*piece)
    return {key: (firsts, counts) for key, (firsts, counts) in zip(keys, spans, strict=True)}
