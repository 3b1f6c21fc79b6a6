"""A dataset as it is stored, for tools that show, measure or convert one."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, Self

from bagfile import as_path
from bagfile.lowlevel import one_index
from bagfile.storage import AnyPath
from granular import codecs
from granular.codecs import ByteRange, TypeName
from granular.codecs.lazy_values import StoredItems, StoredValue
from granular.datasets.format.key_codecs import Decoders, find_codec
from granular.datasets.format.manifest import UnfinishedError
from granular.datasets.format.opening import find_plain, find_sharded, unfinished
from granular.datasets.format.root import is_plain
from granular.datasets.format.spec import check_keys
from granular.datasets.records import in_order
from granular.datasets.records.lazy import LazyRecords
from granular.datasets.records.lengths import Lengths, measure
from granular.datasets.records.locate import Locator
from granular.utils import Closing


class StoredDataset(Closing):
    """A dataset's records, read in parts or in order. It needs no codec until a value is decoded.

    Get one from `StoredDataset.open` or `reader.stored`. Unlike a reader, it is for one thread.

    Attributes:
        spec: The stored type of each key.
        length: The number of datapoints.
        layout: `"refs"` or `"columns"`.
        folders: The folder of each shard, in order. A plain dataset has one.
    """

    def __init__(self, locator: Locator, decoders: Decoders = None) -> None:
        super().__init__()
        self.spec, self.length = dict(locator.spec), locator.length
        self.layout = "refs" if locator.has_refs else "columns"
        self.folders = [shard.folder for shard in locator.shards]
        self._locator, self._shards = locator, locator.shards
        self._records = LazyRecords(locator, codecs.decoders if decoders is None else decoders)

    @classmethod
    def open(cls, dataset: AnyPath, *, strict: bool = True) -> Self:
        """Open a dataset that has at least a spec. `strict` is as for `granular.open`."""
        directory = as_path(dataset)
        shards, _ = (find_plain if is_plain(directory) else find_sharded)(directory, strict)
        if not shards:
            if reason := unfinished(directory, at_work=True):
                raise UnfinishedError(reason)
            raise FileNotFoundError(f"{directory} is not a dataset yet: it has no spec.")
        return cls(Locator(shards))

    def size(self, key: str | None = None) -> int:
        """Return the bytes of one key's records and tables, or of all."""
        if key is None:
            return sum(shard.size for shard in self._shards)
        check_keys([key], self.spec)
        return sum(shard.bags[key].size for shard in self._shards)

    def find(self, index: int, key: str) -> StoredValue | StoredItems:
        """Locate a key of a datapoint without reading it. Use the result before the next call."""
        check_keys([key], self.spec)
        index, name = one_index(index, self.length), TypeName(self.spec[key])
        records = self._records
        number, row, spans = self._locator.one(index, records if self._locator.has_refs else None)
        shard, (first, count) = self._shards[number], spans[key] if spans else (row, 1)
        unwrapper = records.unwrapper(shard, key)

        def record(item: int) -> ByteRange:
            return records.run(shard, key, first + item, first + item + 1)[0]

        if name.is_sequence:
            return StoredItems(count, lambda item: unwrapper.value(name.item, record(item)))
        return unwrapper.unwrap(self.spec[key], record(0))

    def lengths(self, key: str, max_rows: int, max_bytes: int) -> Lengths:
        """Measure a key's values, or a sample if all would take more datapoints or bytes.

        The result has their `unit`, the `values`, how many are `missing`, and the `sample` size.
        """
        check_keys([key], self.spec)
        return measure(self._records, key, max_rows, max_bytes)

    def scan(
        self,
        keys: Iterable[str],
        decoders: Mapping[str, Any] | None = None,
        raw: Collection[str] = (),
    ) -> Iterator[tuple[Any, ...]]:
        """Yield the values of some keys for each datapoint in order, in bounded memory.

        Damage raises; a `DatasetAudit` goes on past it.

        Args:
            decoders: By default the reader's, or else the installed codecs.
            raw: Keys to leave as bytes.
        """
        keys, index = check_keys(keys, self.spec), 0
        decoders = self._records.decoders if decoders is None else decoders
        for shard in self._shards if keys else ():
            decode = {
                key: find_codec(key, self.spec[key], decoders, shard.bags[key].leading_zero).decode
                for key in keys
                if key not in raw
            }
            for batch in in_order.shard_batches(shard, keys, index):
                yield from zip(*(batch[key].each(decode.get(key)) for key in keys), strict=True)
            index += shard.length

    def close(self) -> None:
        """Close the files that `find` and `lengths` have opened."""
        super().close()
        self._records.close()
