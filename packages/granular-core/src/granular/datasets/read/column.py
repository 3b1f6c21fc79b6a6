"""One key of a dataset across its shards: from record numbers to values."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from bagfile import CorruptBagError, Ints, LimitError, Records
from bagfile.lowlevel import Bags
from granular.codecs import TypeName
from granular.codecs.builtin.array_batches import first_dimensions
from granular.codecs.builtin.arrays import decode_array
from granular.codecs.builtin.scalars import decode_bytes
from granular.datasets.format.key_codecs import Decoders, Options, find_codec
from granular.datasets.read.masks import Window, of_row
from granular.datasets.records.locate import ShardNumbers
from granular.ragged import Ragged

# How many bytes of an array in a store are fetched to learn its length.
HEAD_BYTES = 16 << 10
# The decoders for which a record's size or first bytes tell the value's length.
_HEADED = bytes, decode_bytes, decode_array


class Column:
    """The bags of one key, one for each shard, with their codec."""

    def __init__(
        self, key: str, type_name: str, bags: Bags, decoders: Decoders, options: Options
    ) -> None:
        self.key = key
        self.sequence = TypeName(type_name).is_sequence
        self.bags = bags
        eras = {bag.leading_zero for bag in bags.bags}
        try:
            codecs = {early: find_codec(key, type_name, decoders, early, options) for early in eras}
        except (KeyError, ValueError) as error:
            error.args = (f"Cannot read the key {key!r}. {error.args[0]}",)
            raise
        self.codecs = [codecs[bag.leading_zero] for bag in bags.bags]
        self.sliceable = not self.sequence and all(c.decode_part for c in codecs.values())
        # Shards from early releases of Granular may need another decoder than the rest.
        self._mixed = len({codec.decode for codec in codecs.values()}) > 1
        self._headed = not self._mixed and self.codecs[0].decode in _HEADED

    def one(self, shard: int, record: int) -> Any:
        data = self.bags.read(shard, record)
        try:
            return self.codecs[shard].decode(data)
        except Exception as error:
            self._blame(error, shard, record)

    def each(
        self, records: Records, shards: ShardNumbers, numbers: Ints, part: Window
    ) -> list[Any]:
        """Decode records exactly as `one` would, or the same part of each."""
        values: list[Any] = []
        owners = [shards] * len(numbers) if isinstance(shards, int) else shards.tolist()
        try:
            for shard, view in zip(owners, records, strict=True):
                codec = self.codecs[shard]
                if part is not None and codec.decode_part:
                    values.append(codec.decode_part(view, of_row(part, len(values))))
                else:
                    values.append(codec.decode(view.tobytes()))
        except Exception as error:
            misindexed = part is not None and isinstance(error, IndexError)
            self._blame(error, owners[len(values)], int(numbers[len(values)]), misindexed)
        return values

    def batch(self, records: Records, shards: ShardNumbers, numbers: Ints, part: Window) -> Any:
        """Decode records as one array or `Ragged` where the codec can, or else as a list."""
        codec = self.codecs[0]
        if codec.decode_many and len(records) and part is None and not self._mixed:
            # If it fails, decoding singly finds the record to blame.
            with contextlib.suppress(Exception):
                if (values := codec.decode_many(records)) is not None:
                    return values
        values = self.each(records, shards, numbers, part)
        if codec.installed and _agree(values) and len({value.shape for value in values}) == 1:
            return np.stack(values, dtype=values[0].dtype)
        return values

    def lengths(self, shards: ShardNumbers, numbers: Ints, whole: bool) -> Ints:
        """Return the `len` of some values, from their headers where the type allows."""
        if not self.bags.remote:
            return self._measure(shards, numbers, whole=True)
        owners, step = np.broadcast_to(shards, numbers.shape), self.bags.rows_in(64 << 20)
        cuts = range(step, len(numbers), step)  # So that not all of them are in memory at once.
        parts = zip(np.split(owners, cuts), np.split(numbers, cuts), strict=True)
        return np.concatenate([self._measure(*part, whole) for part in parts])

    def _from_headers(self, heads: Records, sizes: Ints) -> Ints | None:
        arrays = len(sizes) and self.codecs[0].decode is decode_array
        return first_dimensions(heads) if arrays else sizes

    def _measure(self, shards: ShardNumbers, numbers: Ints, whole: bool) -> Ints:
        if self._headed and not whole:
            found = self._from_headers(*self.bags.heads(shards, numbers, HEAD_BYTES))
            if found is not None:
                return found
        records = self.bags.take(shards, numbers)
        if self._headed and (found := self._from_headers(records, records.sizes)) is not None:
            return found
        lengths = np.empty(len(numbers), np.int64)
        owners = np.broadcast_to(shards, numbers.shape).tolist()
        for row, view in enumerate(records):  # One at a time, as they may be large.
            try:
                value = self.codecs[owners[row]].decode(view.tobytes())
            except Exception as error:
                self._blame(error, owners[row], int(numbers[row]))
            sized = hasattr(value, "__len__") and getattr(value, "ndim", 1) != 0
            if not sized or isinstance(value, Mapping):
                raise TypeError(
                    f"The key {self.key!r} has no length: it holds {value!r:.60}. Name a key that "
                    "holds sequences, arrays or text, or add one with granular.join."
                )
            lengths[row] = len(value)
        return lengths

    def no_values(self) -> Any:
        """Return an empty batch with the dtype of the first stored value, if that gives one."""
        for shard in [number for number, bag in enumerate(self.bags.bags) if bag.records][:1]:
            with contextlib.suppress(CorruptBagError):
                zero = np.zeros(1, np.int64)
                first = self.batch(self.bags.take(shard, zero), shard, zero, None)
                if isinstance(first, np.ndarray):
                    return first[:0]
        return []

    def _blame(self, error: Exception, shard: int, record: int, callers: bool = False) -> NoReturn:
        """Raise a decoder's error as damage, unless the caller's index or decoder is at fault."""
        codec = self.codecs[shard]
        where = f"record {record} of {self.bags.bags[shard].files.data} as {codec.name!r}"
        if codec.installed and not (callers or isinstance(error, MemoryError | ImportError)):
            kind = LimitError if isinstance(error, LimitError) else CorruptBagError
            raise kind(f"Cannot decode {where}: {error}") from error
        error.add_note(f"Raised while decoding {where}, for the key {self.key!r}.")
        raise error


def as_column(values: Any, ragged: bool) -> Any:
    """Make a batch a `Ragged` if and only if that was asked for and its rows allow it."""
    if not ragged:
        return list(values) if isinstance(values, Ragged) else values
    if isinstance(values, np.ndarray):
        shapes = np.tile(np.array(values.shape[1:], np.int64), (len(values), 1))
        return Ragged(values.reshape(-1), shapes)
    if isinstance(values, list) and _agree(values):
        return Ragged.fromlist(values)
    return values


def _agree(values: Sequence[Any]) -> bool:
    """Tell whether all values are arrays of one dtype and rank."""
    arrays = all(isinstance(value, np.ndarray) for value in values)
    return arrays and len({(value.dtype, value.ndim) for value in values}) == 1
