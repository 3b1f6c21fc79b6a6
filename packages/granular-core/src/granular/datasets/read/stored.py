"""Read datapoints from a list of shards. A plain dataset is a list of one."""

import bisect
import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

import numpy as np

from bagfile import CorruptBagError, LimitError, Records
from bagfile.columns import Bags, Ints, MappedBags, RemoteBags, one_index, open_bags, run_together
from granular.datasets.format.manifest import Manifest, describe, identify
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.selection import Window, check_keys, items, of_row
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import is_sequence
from granular.datasets.read.column import Column, Decoders, Shards, as_column
from granular.datasets.read.reader import Datapoint, Reader, Run
from granular.datasets.read.watch import Watch
from granular.ragged import Ragged


@dataclass(frozen=True)
class ReadOptions:
    """How the caller asked for a dataset to be read."""

    decoders: Decoders
    cache_index: bool
    cache_keys: Iterable[str]
    parallel: bool
    pool_name: str | None = None


class StoredReader(Reader):
    """Finds each key's records, through the references if there are any."""

    def __init__(
        self, shards: list[Shard], options: ReadOptions, manifest: Manifest | None
    ) -> None:
        self._shards = shards
        self._attrs = manifest.attrs if manifest else {}
        self._settled = not (manifest and any(manifest.unfinished.values()))
        whole = manifest and len(shards) >= len(manifest.entries)
        self._finishes = manifest.finishes if manifest and whole else []
        self._spec = shards[0].spec if shards else {}
        cached = options.cache_keys
        names = [cached] if isinstance(cached, str) else list(cached)
        check_keys([key for key in names if key != REFS and shards], self._spec)
        self._options = replace(options, cache_keys=tuple(names))
        self._attach(original=True)

    def _attach(self, original: bool) -> None:
        shards, spec = self._shards, self._spec
        self._firsts = list(itertools.accumulate((shard.length for shard in shards), initial=0))
        self._first_array = np.array(self._firsts)
        lengths = [shard.length for shard in shards]
        even = len(set(lengths[:-1])) == 1 and lengths[-1] <= lengths[0]
        self._shard_length = lengths[0] if even else 0
        self._refs = Refs([*map(is_sequence, spec.values())]) if shards and shards[0].refs else None
        self._ref_bags = self._open(REFS, original) if self._refs else None
        self._positions = {key: position for position, key in enumerate(spec)}
        self.closed = False
        self._watch = Watch(shards, tuple(self._options.cache_keys) if original else ())
        self._id = ""
        self._pool: tuple[int, ThreadPoolExecutor] | None = None
        decoders = self._options.decoders
        self._columns: dict[str, Column] | None = {
            key: Column(key, type_name, self._open(key, original), decoders)
            for key, type_name in spec.items()
        }
        self._sliceable = {key for key, column in self._columns.items() if column.sliceable}
        self._remote = any(isinstance(each.bags, RemoteBags) for each in self._columns.values())
        self._quick_once_cached = self._remote and all(
            getattr(column.bags, "cached", True) and not column.codecs[0].releases_gil
            for column in self._columns.values()
        )

    def _open(self, name: str, original: bool) -> Bags:
        bags, options = [shard.bags[name] for shard in self._shards], self._options
        local, wanted = all(bag.local for bag in bags), name in options.cache_keys
        # Copies of a local reader share the system's page cache, instead of each holding it all.
        cached = wanted and (original or not local)
        is_index = name not in self._spec and options.cache_index and not local
        is_index = is_index and not bags[0].files.remote  # Those are kept page by page.
        opened = open_bags(bags, options.cache_index, cached or is_index)
        if cached and isinstance(opened, MappedBags):
            for number in range(len(bags)):
                opened.place(number)
        return opened

    def _open_columns(self) -> dict[str, Column]:
        if self._columns is None:
            raise ValueError(f"This {type(self).__name__} is closed.")
        if monotonic() > self._watch.due:
            self._watch.look()
        return self._columns

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self._shards)

    @property
    def id(self) -> str:
        self._id = self._id or identify(self._spec, map(describe, self._shards))
        return self._id

    @property
    def attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._attrs)

    def _ids(self) -> set[tuple[int, str]]:
        earlier = {(length, id) for length, id in self._finishes if id and length <= self._count()}
        return {(self._count(), self.id), *earlier}

    def _key(self, shard: Shard) -> int:
        """Name a shard in a way that a copy of the dataset shares."""
        return 0

    def _growth(self) -> list[Run] | None:
        runs = [
            Run(
                self._key(shard), shard.length, shard.length if shard.first is None else shard.first
            )
            for shard in self._shards
        ]
        return runs if self._settled else None

    @property
    def releases_gil(self) -> bool:
        return any(
            column.codecs[0].releases_gil or not isinstance(column.bags, MappedBags)
            for column in self._open_columns().values()
        )

    @property
    def custom_decoders(self) -> bool:
        return any(not column.codecs[0].installed for column in self._open_columns().values())

    def __len__(self) -> int:
        return self._firsts[-1]

    def available(self, index: int) -> dict[str, bool | range]:
        columns, index = self._open_columns(), one_index(index, self._count())
        shard, row = self._locate_one(index)
        spans = self._spans(index, shard, row) if self._refs else [(row, 1)] * len(columns)
        return {
            key: range(count) if column.sequence else True
            for (key, column), (_, count) in zip(columns.items(), spans, strict=True)
        }

    def _locate_one(self, index: int) -> tuple[int, int]:
        shard = bisect.bisect_right(self._firsts, index) - 1
        return shard, index - self._firsts[shard]

    def _locate(self, indices: Ints) -> tuple[Shards, Ints]:
        if len(self._shards) <= 1:
            return 0, indices
        if self._shard_length:
            shards = indices // self._shard_length
        else:
            shards = np.searchsorted(self._first_array, indices, "right") - 1
        return shards, indices - self._first_array[shards]

    def _spans(self, index: int, shard: int, row: int) -> list[tuple[int, int]]:
        """Return the first record and the number of records of each key of a datapoint."""
        refs, ref_bags, bags = self._refs, self._ref_bags, self._shards[shard].bags
        if refs is None or ref_bags is None:
            return []
        try:
            spans = refs.parse(ref_bags.read(shard, row))
            for key, (first, count) in zip(self._spec, spans, strict=True):
                if first + count > bags[key].records:
                    raise CorruptBagError(
                        f"it needs {first + count} records of the key {key!r}, but "
                        f"{bags[key].files.data} has {bags[key].records}. Restore both files."
                    )
        except CorruptBagError as error:
            where = f"Datapoint {index}, record {row} of {bags[REFS].files.data}"
            raise CorruptBagError(f"{where}: {error}") from None
        return spans

    def _one(self, index: int, windows: dict[str, Window]) -> Datapoint:
        if self._remote and len(windows) > 1:
            with contextlib.suppress(CorruptBagError, LimitError):  # Key by key, it gets a name.
                found = self._read(np.array([index]), windows, None)
                return {key: values[0] for key, values in found.items()}
        columns = self._open_columns()
        shard, row = self._locate_one(index)
        spans = self._spans(index, shard, row)

        def read(key: str) -> Any:
            column = columns[key]
            first, count = spans[self._positions[key]] if spans else (row, 1)
            try:
                if not column.sequence:
                    if windows[key] is None:
                        return column.one(shard, first)
                    return column.each(shard, np.array([first]), windows[key])[0]
                numbers, _ = items(np.array([first]), np.array([count]), windows[key])
                return column.each(shard, numbers)
            except (CorruptBagError, LimitError) as error:
                message = f"Datapoint {index}, key {key!r}: {error}"
                raise type(error)(message) from error.__cause__

        return self._for_keys(read, windows)

    def _many(
        self, indices: Ints, windows: dict[str, Window], ragged: list[str] | None
    ) -> Datapoint:
        try:
            return self._read(indices, windows, ragged)
        except (CorruptBagError, LimitError) as error:
            failure = error

        def cut(rows: slice) -> dict[str, Window]:
            return {k: w[rows] if isinstance(w, np.ndarray) else w for k, w in windows.items()}

        for row in self._suspects(len(indices), lambda at: self._read(indices[at], cut(at), None)):
            self._one(int(indices[row]), {k: of_row(window, row) for k, window in windows.items()})
        raise failure

    def _suspects(self, count: int, read: Callable[[slice], Any]) -> range:
        """Return the rows among which to find the datapoint that an error should name."""
        low, high = 0, count
        while self._remote and high - low > 1:  # A round trip for each row would take too long.
            middle = (low + high) // 2
            try:
                read(slice(low, middle))
                low = middle
            except (CorruptBagError, LimitError):
                high = middle
        return range(low, high)

    def _read(
        self, indices: Ints, windows: dict[str, Window], ragged: list[str] | None
    ) -> Datapoint:
        columns = self._open_columns()
        shards, rows = self._locate(indices)
        # For each key: the shards and numbers of its records, and the lengths of its sequences.
        wanted: dict[str, tuple[Shards, Ints, Ints | None]]
        wanted = dict.fromkeys(windows, (shards, rows, None))
        if self._refs and self._ref_bags:
            positions = [self._positions[key] for key in windows]
            found = self._refs.parse_many(self._ref_bags.take(shards, rows), positions)
            for key, (numbers, counts) in zip(windows, found, strict=True):
                columns[key].check_refs(shards, numbers, counts)
                wanted[key] = shards, numbers, None
                if columns[key].sequence:
                    numbers, counts = items(numbers, counts, windows[key])
                    owners = shards if isinstance(shards, int) else np.repeat(shards, counts)
                    wanted[key] = owners, numbers, counts
        fetched: dict[str, Records] = {}
        if self._remote:  # All keys' requests go out together.
            works = {
                key: bags.rounds(*wanted[key][:2])
                for key in windows
                if isinstance(bags := columns[key].bags, RemoteBags)
            }
            fetched.update(zip(works, run_together(list(works.values())), strict=True))

        def read(key: str) -> Any:
            column, records, (owners, numbers, counts) = columns[key], fetched.get(key), wanted[key]
            if counts is not None:
                packed = ragged is not None and key in ragged
                values = (column.batch if packed else column.each)(owners, numbers, None, records)
                return _sequences(column, values, counts, packed)
            if ragged is None:
                return column.each(owners, numbers, windows[key], records)
            return as_column(column.batch(owners, numbers, windows[key], records), key in ragged)

        return self._for_keys(read, windows)

    def _lengths(self, indices: Ints, key: str, whole: bool) -> Ints:
        try:
            return self._measure(indices, key, whole)
        except (CorruptBagError, LimitError) as error:
            failure = error
        window = slice(0) if is_sequence(self._spec[key]) else None
        for row in self._suspects(len(indices), lambda at: self._measure(indices[at], key, whole)):
            self._one(int(indices[row]), {key: window})
        raise failure

    def _measure(self, indices: Ints, key: str, whole: bool) -> Ints:
        column = self._open_columns()[key]
        shards, numbers = self._locate(indices)
        if self._refs and self._ref_bags:
            references = self._ref_bags.take(shards, numbers)
            ((numbers, counts),) = self._refs.parse_many(references, [self._positions[key]])
            column.check_refs(shards, numbers, counts)
            if column.sequence:
                return counts
        return column.lengths(shards, numbers, whole)

    def _for_keys(self, read: Callable[[str], Any], keys: dict[str, Window]) -> Datapoint:
        if not self._options.parallel or len(keys) < 2:
            return {key: read(key) for key in keys}
        pool = self._pool
        if pool is None or pool[0] != os.getpid():  # Threads do not survive a fork.
            name = self._options.pool_name or "granular-reader"
            pool = self._pool = os.getpid(), ThreadPoolExecutor(min(len(self._spec), 32), name)
        return dict(zip(keys, pool[1].map(read, keys), strict=True))

    def close(self) -> None:
        """Let go of the files and threads. Closing again does nothing."""
        self.closed = True
        pool, self._pool, self._columns, self._ref_bags = self._pool, None, None, None
        if pool and pool[0] == os.getpid():
            pool[1].shutdown()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _ATTACHED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(original=False)


# What belongs to one process. A subclass's own attributes are pickled with the rest.
_ATTACHED = frozenset({"_columns", "_ref_bags", "_refs", "_pool", "_watch", "_id"})


def _sequences(column: Column, values: Any, counts: Ints, packed: bool) -> Any:
    """Group the items of some sequences as a list of lists or, if `packed`, as a `Ragged`."""
    if packed and not len(values):
        values = column.no_values()
    if isinstance(values, np.ndarray):
        shapes = np.tile(np.array(values.shape, np.int64), (len(counts), 1))
        shapes[:, 0] = counts
        return Ragged(values.reshape(-1), shapes)
    flat = iter(values)
    return [list(itertools.islice(flat, count)) for count in counts.tolist()]
