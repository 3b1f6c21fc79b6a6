"""The readers of plain and sharded datasets. A plain dataset is read as a single shard."""

import contextlib
import copy
import itertools
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from time import monotonic
from typing import Any

import numpy as np

from bagfile import CorruptBagError, Ints, LimitError, Records, as_path
from bagfile.lowlevel import Bags, one_index, open_bags, take_together
from bagfile.storage import AnyPath
from granular import codecs
from granular.arguments import whole
from granular.datasets.format import key_stats
from granular.datasets.format.key_attrs import KEY_STATS
from granular.datasets.format.key_codecs import Decoders
from granular.datasets.format.manifest import dataset_id
from granular.datasets.format.opening import Found, find_plain, find_sharded
from granular.datasets.format.references import REFS
from granular.datasets.format.root import is_plain
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import check_keys
from granular.datasets.read.base import Datapoint, Reader, Run
from granular.datasets.read.column import Column, as_column
from granular.datasets.read.masks import Window, items, of_row
from granular.datasets.read.options import KeyOptions, given_options, stored_options
from granular.datasets.read.overwrite_watch import OverwriteWatch
from granular.datasets.records import in_order
from granular.datasets.records.locate import Locator, ShardNumbers
from granular.datasets.records.stored_dataset import StoredDataset
from granular.interchange.batches import Batch
from granular.ragged import Ragged


class ShardsReader(Reader):
    """Locates the records of the datapoints that are asked for, and has each column decode them."""

    _parallel: bool
    _pool_name: str | None = None

    def __init__(
        self,
        found: Found,
        decoders: Decoders,
        cache_index: bool,
        cached: Iterable[str],
        options: KeyOptions | None,
    ) -> None:
        shards, manifest = found
        self._shards, self._decoders, self._cache_index = shards, decoders, cache_index
        self._attrs = manifest.attrs if manifest else {}
        self._was_finished = not (manifest and any(manifest.unfinished.values()))
        has_all_shards = manifest and len(shards) >= len(manifest.entries)
        self._finishes = manifest.finishes if manifest and has_all_shards else []
        self._spec = shards[0].spec if shards else {}
        self._cached = (cached,) if isinstance(cached, str) else tuple(cached)
        check_keys([key for key in self._cached if key != REFS and shards], self._spec)
        self._options = given_options(options, self._spec, decoders)
        self._root = manifest.root if manifest else None
        if manifest:
            self._attrs = key_stats.without_stale(manifest, shards, self.decode_options)
        self._attach(original=True)

    def _attach(self, original: bool) -> None:
        """Open the bags in this process. A copy or an unpickled reader is not the `original`."""
        shards, spec = self._shards, self._spec
        self._locator = Locator(shards)
        self._references = self._open(REFS, original) if self._locator.has_refs else None
        self.closed = False
        self._watch = OverwriteWatch(shards, self._cached if original else ())
        self._id = ""
        self._pool: tuple[int, ThreadPoolExecutor] | None = None
        self._columns: dict[str, Column] | None = {
            key: Column(
                key, type_name, self._open(key, original), self._decoders, self.decode_options(key)
            )
            for key, type_name in spec.items()
        }
        self.sliceable = {key for key, column in self._columns.items() if column.sliceable}
        self.remote = any(column.bags.remote for column in self._columns.values())
        self.quick_once_cached = self.remote and all(
            column.bags.cached and not column.codecs[0].releases_gil
            for column in self._columns.values()
        )

    def _open(self, name: str, original: bool) -> Bags:
        bags = [shard.bags[name] for shard in self._shards]
        # Copies of a local reader share the system's page cache, instead of each holding it all.
        cached = name in self._cached and (original or not all(bag.local for bag in bags))
        opened = open_bags(bags, self._cache_index, cached, as_index=name not in self._spec)
        if cached:
            opened.load()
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
        self._id = self._id or dataset_id(self._spec, map(Shard.describe, self._shards))
        return self._id

    @property
    def attrs(self) -> dict[str, Any]:
        return copy.deepcopy(self._attrs)

    def decode_options(self, key: str) -> dict[str, Any]:
        check_keys([key], self._spec)
        stored = stored_options(self._attrs, key, self._spec[key], self._decoders)
        return copy.deepcopy(stored | self._options.get(key, {}))

    def store_stats(self, stats: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        if stored := key_stats.store(self._root, self._shards, stats, self.decode_options):
            self._attrs = self._attrs | {KEY_STATS: self._attrs.get(KEY_STATS, {}) | stored}
        return copy.deepcopy(stored)

    def versions(self) -> set[tuple[int, str]]:
        earlier = {(length, id) for length, id in self._finishes if id and length <= self._count()}
        return {(self._count(), self.id), *earlier}

    def growth(self) -> list[Run] | None:
        # A run's key must not depend on where the dataset is, so a plain dataset's is 0.
        sharded = isinstance(self, ShardedDatasetReader)
        runs = [
            Run(int(shard.folder.name) if sharded else 0, shard.length, shard.first_length)
            for shard in self._shards
        ]
        return runs if self._was_finished else None

    @property
    def releases_gil(self) -> bool:
        return any(
            column.codecs[0].releases_gil or not column.bags.in_memory
            for column in self._open_columns().values()
        )

    @property
    def custom_decoders(self) -> bool:
        return any(not column.codecs[0].installed for column in self._open_columns().values())

    def __len__(self) -> int:
        return self._locator.length

    def stored(self, key: str) -> StoredDataset:
        check_keys([key], self._spec)
        if self.closed:
            raise ValueError(f"This {type(self).__name__} is closed.")
        return StoredDataset(self._locator, self._decoders)

    def available(self, index: int) -> dict[str, bool | range]:
        columns, index = self._open_columns(), one_index(index, self._count())
        _, _, spans = self._locator.one(index, self._references)
        return {
            key: range(spans[key][1]) if column.sequence else True
            for key, column in columns.items()
        }

    def _one(self, index: int, windows: dict[str, Window]) -> Datapoint:
        if self.remote and len(windows) > 1:
            # Fetch all keys in one round trip. If that fails, the loop below names the key.
            with contextlib.suppress(CorruptBagError, LimitError):
                found = self._read(np.array([index]), windows, None)
                return {key: values[0] for key, values in found.items()}
        columns = self._open_columns()
        shard, row, spans = self._locator.one(index, self._references)

        def read(key: str) -> Any:
            column = columns[key]
            first, count = spans[key] if spans else (row, 1)
            try:
                if column.sequence:
                    numbers, _ = items(np.array([first]), np.array([count]), windows[key])
                    return column.each(column.bags.take(shard, numbers), shard, numbers, None)
                if windows[key] is None:
                    return column.one(shard, first)
                numbers, take = np.array([first]), column.bags.take
                if column.seeks(shard, numbers):
                    return column.slices(shard, numbers, windows[key])[0]
                return column.each(take(shard, numbers), shard, numbers, windows[key])[0]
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

        def read(rows: slice) -> Datapoint:
            own = {k: w[rows] if isinstance(w, np.ndarray) else w for k, w in windows.items()}
            return self._read(indices[rows], own, None)

        self._name_damage(indices, windows, read)
        raise failure

    def _name_damage(
        self, indices: Ints, windows: dict[str, Window], read: Callable[[slice], object]
    ) -> None:
        """After a batch has failed, read it singly, which raises an error that names the datapoint.

        In a store that would take a round trip for each, so first bisect the batch with `read`.
        """
        low, high = 0, len(indices)
        while self.remote and high - low > 1:
            middle = (low + high) // 2
            try:
                read(slice(low, middle))
                low = middle
            except (CorruptBagError, LimitError):
                high = middle
        for row in range(low, high):
            self._one(int(indices[row]), {k: of_row(window, row) for k, window in windows.items()})

    def _read(
        self, indices: Ints, windows: dict[str, Window], ragged: list[str] | None
    ) -> Datapoint:
        columns = self._open_columns()
        shards, located = self._locator.many(indices, windows, self._references)
        # For each key: the shards and numbers of its records, and the lengths of its sequences.
        wanted: dict[str, tuple[ShardNumbers, Ints, Ints | None]] = {}
        for key, (numbers, counts) in located.items():
            owners = shards
            if counts is not None:
                numbers, counts = items(numbers, counts, windows[key])
                owners = shards if isinstance(shards, int) else np.repeat(shards, counts)
            wanted[key] = owners, numbers, counts
        fetched: dict[str, Records] = {}
        sought = [k for k in wanted if windows[k] is not None and columns[k].seeks(*wanted[k][:2])]
        if self.remote:  # All keys' requests go out together.
            keys = [key for key in windows if columns[key].bags.remote and key not in sought]
            takes = [(columns[key].bags, *wanted[key][:2]) for key in keys]
            fetched = dict(zip(keys, take_together(takes), strict=True))

        def read(key: str) -> Any:
            column, (owners, numbers, counts) = columns[key], wanted[key]
            if key in sought:
                parts = column.slices(owners, numbers, windows[key], stack=ragged is not None)
                return parts if ragged is None else as_column(parts, key in ragged)
            records = fetched[key] if key in fetched else column.bags.take(owners, numbers)
            if counts is not None:
                packed = ragged is not None and key in ragged
                values = (column.batch if packed else column.each)(records, owners, numbers, None)
                return _sequences(column, values, counts, packed)
            if ragged is None:
                return column.each(records, owners, numbers, windows[key])
            return as_column(column.batch(records, owners, numbers, windows[key]), key in ragged)

        return self._for_keys(read, windows)

    def _records(self, indices: Ints, key: str, window: Window) -> list[Any] | None:
        column, name = self._open_columns()[key], codecs.TypeName(self._spec[key])
        changed_since = name.base in ("int", "array", "jpeg", "arraytree") or "(" in name
        if changed_since and any(bag.leading_zero for bag in column.bags.bags):
            return None
        try:
            shards, located = self._locator.many(indices, [key], self._references)
            numbers, counts = located[key]
            if counts is None:
                return column.bags.take(shards, numbers).tolist()
            numbers, counts = items(numbers, counts, window)
            owners = shards if isinstance(shards, int) else np.repeat(shards, counts)
            return list(
                _sequences(column, column.bags.take(owners, numbers).tolist(), counts, False)
            )
        except (CorruptBagError, LimitError):
            self._many(indices, {key: window}, None)  # This names the datapoint.
            raise

    def record_batches(self, keys: Iterable[str], rows: range | None = None) -> Iterator[Batch]:
        keys, index = check_keys(keys, self._spec), 0
        if rows is not None and (rows.step != 1 or rows.start < 0):
            raise ValueError(f"The rows must be consecutive and not negative, unlike {rows}.")
        for shard in self._shards:
            own = None if rows is None else range(rows.start - index, rows.stop - index)
            for batch in in_order.shard_batches(shard, keys, index, own):
                self._open_columns()  # The reader may have been closed, or its files overwritten.
                yield batch
            index += shard.length

    def _lengths(self, indices: Ints, key: str, whole: bool, area: bool) -> Ints:
        column = self._open_columns()[key]

        def measure(rows: slice) -> Ints:
            shards, located = self._locator.many(indices[rows], [key], self._references)
            numbers, counts = located[key]
            return column.lengths(shards, numbers, whole, area) if counts is None else counts

        try:
            return measure(slice(None))
        except (CorruptBagError, LimitError) as error:
            failure = error
        self._name_damage(
            indices, {key: slice(0) if column.sequence or column.always_seeks else None}, measure
        )
        raise failure

    def _for_keys(self, read: Callable[[str], Any], keys: dict[str, Window]) -> Datapoint:
        """Call `read` for each key, in threads if the reader is `parallel`."""
        if not self._parallel or len(keys) < 2:
            return {key: read(key) for key in keys}
        pool = self._pool
        if pool is None or pool[0] != os.getpid():  # Threads do not survive a fork.
            name = self._pool_name or "granular-reader"
            pool = self._pool = os.getpid(), ThreadPoolExecutor(min(len(self._spec), 32), name)
        return dict(zip(keys, pool[1].map(read, keys), strict=True))

    def close(self) -> None:
        """Close the files and stop the threads. Closing again does nothing."""
        self.closed = True
        pool, self._pool, self._columns, self._references = self._pool, None, None, None
        if pool and pool[0] == os.getpid():
            pool[1].shutdown()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in _ATTACHED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach(original=False)


# The attributes that `_attach` makes again in each process. A subclass's own are pickled.
_ATTACHED = frozenset({"_columns", "_references", "_locator", "_pool", "_watch", "_id"})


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


class DatasetReader(ShardsReader):
    """Reads a dataset that has no shards. `granular.open` also handles sharded datasets.

    Index it like a list: `reader[i]` is a dict, and `reader[i, ("label",)]` reads only some keys.
    The reader sees the datapoints that had been flushed when it was opened. Threads and forked
    processes can share it, and it can be pickled.

    Args:
        directory: The dataset's path, URL or path object.
        decoders: A dict from type name to a function that decodes bytes. The default is the
            installed codecs. With None, values are returned as their stored bytes.
        cache_index: Whether to keep the indexes in memory, for a dataset that is not on a local
            disk.
        cache_keys: Keys whose values to read into memory now.
        parallel: Whether to read and decode the keys of one datapoint on several threads.
        pool_name: The name of those threads.
        options: For each key, how to decode it, as in `{"image": {"mode": "RGB"}}`. Each option
            overrides the dataset's default in the attribute `decode_options`, and None removes that
            default.
        strict: Whether to refuse a dataset that is unfinished, or whose files are truncated or do
            not belong together. With False, the reader reads what is there.
    """

    def __init__(
        self,
        directory: AnyPath,
        decoders: Decoders = codecs.decoders,
        cache_index: bool = True,
        cache_keys: Iterable[str] = (),
        parallel: bool = False,
        pool_name: str | None = None,
        *,
        options: KeyOptions | None = None,
        strict: bool = True,
    ) -> None:
        self._parallel, self._pool_name = parallel, pool_name
        super().__init__(
            find_plain(as_path(directory), strict), decoders, cache_index, cache_keys, options
        )


class ShardedDatasetReader(ShardsReader):
    """Reads the shards of a sharded dataset as one dataset.

    The arguments that are not listed here are those of `DatasetReader`.

    Args:
        shardstart: The number of the first shard to read.
        shardstep: Read only every `shardstep`-th shard. By default all shards are read.
        strict: Whether to refuse a dataset that is unfinished or lacks a shard, or whose files are
            truncated or do not belong together. With False, the reader reads what is there.
    """

    def __init__(
        self,
        directory: AnyPath,
        decoders: Decoders = codecs.decoders,
        cache_index: bool = True,
        cache_keys: Iterable[str] = (),
        parallel: bool = False,
        shardstart: int = 0,
        shardstep: int = 1,
        *,
        options: KeyOptions | None = None,
        strict: bool = True,
    ) -> None:
        directory = as_path(directory)
        start, step = whole("shardstart", shardstart, 0), whole("shardstep", shardstep, 1)
        self._parallel, found = parallel, find_sharded(directory, strict, start, step)
        super().__init__(found, decoders, cache_index, cache_keys, options)

    @property
    def shards(self) -> int:
        """The number of shards that this reader joins."""
        return len(self._shards)


def open(
    directory: AnyPath,
    decoders: Decoders = codecs.decoders,
    *,
    cache_index: bool = True,
    cache_keys: Iterable[str] = (),
    parallel: bool = False,
    options: KeyOptions | None = None,
    strict: bool = True,
) -> DatasetReader | ShardedDatasetReader:
    """Open a dataset for reading, with or without shards, and return its reader.

    Index the reader like a list: `reader[i]` is a dict with the keys of `reader.spec`. The
    arguments are those of `DatasetReader`.
    """
    directory = as_path(directory)
    kind = DatasetReader if is_plain(directory) else ShardedDatasetReader
    return kind(
        directory, decoders, cache_index, cache_keys, parallel, options=options, strict=strict
    )
