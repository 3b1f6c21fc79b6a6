"""One key of a dataset across its shards: from record numbers to values."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from bagfile import CorruptBagError, Ints, LimitError, Records
from bagfile.lowlevel import Bags
from bagfile.storage import concurrently
from granular.codecs import Codec, Header, TypeName
from granular.codecs.builtin.array_batches import first_dimensions, slice_many_array
from granular.codecs.builtin.array_seeking import decode_slice_array, measure_array
from granular.codecs.builtin.arrays import decode_array
from granular.codecs.builtin.scalars import decode_bytes
from granular.datasets.format.key_codecs import Decoders, Options, find_codec
from granular.datasets.read.masks import Window, area_of, length_of, of_row
from granular.datasets.read.seeking import Content, Headers
from granular.datasets.records.locate import ShardNumbers
from granular.ragged import Ragged

# How many bytes of an array in a store are fetched to learn its length.
HEAD_BYTES = 16 << 10
# Smaller arrays in a store are fetched whole, which takes one round trip fewer than seeking.
SEEK_BYTES = 256 << 10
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
        self.sliceable = not self.sequence and all(
            codec.decode_part or codec.decode_slice for codec in codecs.values()
        )
        self.always_seeks = self.sliceable and all(codec.decode_slice for codec in codecs.values())
        self._headers = Headers() if all(codec.measure for codec in codecs.values()) else None
        # Shards from early releases of Granular may need another decoder than the rest.
        self._mixed = len({codec.decode for codec in codecs.values()}) > 1
        self._headed = not self._mixed and self.codecs[0].decode in _HEADED
        self._arrays = self._headed and self.codecs[0].decode is decode_array
        if self._arrays and not bags.cached:
            seeking = dataclasses.replace(
                self.codecs[0], measure=measure_array, decode_slice=decode_slice_array
            )
            self.codecs, self._headers = [seeking] * len(self.codecs), Headers()

    def seeks(self, shards: ShardNumbers, numbers: Ints) -> bool:
        """Say whether parts of these records are read by `slices`, and not fetched whole."""
        if self._arrays and self._headers and len(numbers):
            return bool(self.bags.heads(shards, numbers, 0)[1].mean() > SEEK_BYTES)
        return self.always_seeks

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
        if self._arrays and len(records) and isinstance(part, np.ndarray):
            with contextlib.suppress(Exception):
                if (values := slice_many_array(records, part)) is not None:
                    return values
        values = self.each(records, shards, numbers, part)
        if codec.installed and _agree(values) and len({value.shape for value in values}) == 1:
            return np.stack(values, dtype=values[0].dtype)
        return values

    def slices(self, shards: ShardNumbers, numbers: Ints, part: Window, stack: bool = False) -> Any:
        """Decode a part of each record, and fetch only the bytes that the codec asks for."""

        def decode(row: int, codec: Codec, content: Content, header: Header | None) -> Any:
            if header is None or codec.decode_slice is None:
                return None
            return codec.decode_slice(content, header, of_row(part, row))

        values = self._seek(np.broadcast_to(shards, numbers.shape), numbers, decode)
        return _stacked(values, len(numbers)) if stack else list(values)

    def _seek(
        self, owners: Ints, numbers: Ints, work: Callable[[int, Codec, Content, Header | None], Any]
    ) -> Iterator[Any]:
        """Call `work` with each record's row, codec, bytes and header. In a store they overlap."""
        parts, headers = dict(enumerate(self.bags.parts(owners, numbers))), self._headers

        def run(row: int) -> Any:
            place = shard, record = int(owners[row]), int(numbers[row])
            codec, header = self.codecs[shard], headers.get(place) if headers else None
            content = Content(*parts.pop(row), self.bags.bags[shard].files.data)
            try:
                if not header and headers and codec.measure:
                    header = codec.measure(content)
                    if header and not content.fault:
                        headers.add(place, header)
                found = work(row, codec, content, header)
            except Exception as error:
                if not content.fault:
                    self._blame(error, shard, record, callers=isinstance(error, IndexError))
            if content.fault:
                raise content.fault
            return found

        return iter((map if self.bags.cached else concurrently)(run, range(len(numbers))))

    def _from_codec(self, owners: Ints, numbers: Ints, headers: Headers, area: bool) -> Ints:
        found = list(map(headers.get, zip(owners.tolist(), numbers.tolist(), strict=True)))
        if new := [row for row, header in enumerate(found) if header is None]:
            measured = self._seek(owners[new], numbers[new], lambda *given: given[-1])
            for row, header in zip(new, measured, strict=True):
                found[row] = header or self._no_length(None)
        return np.array([(area and h.area) or h.length for h in found if h], np.int64)

    def lengths(self, shards: ShardNumbers, numbers: Ints, whole: bool, area: bool) -> Ints:
        """Return the lengths of some values, from their headers where the type allows."""
        if (headers := self._headers) and not self._arrays:
            owners = np.broadcast_to(shards, numbers.shape)
            step = min(self.bags.rows_in(1 << 30), 1024)  # A disk cache fetches whole records.
            runs = [slice(first, first + step) for first in range(0, len(numbers) or 1, step)]
            found = [self._from_codec(owners[run], numbers[run], headers, area) for run in runs]
            return np.concatenate(found)
        if not self.bags.remote:
            return self._measure(shards, numbers, True, area)
        owners, step = np.broadcast_to(shards, numbers.shape), self.bags.rows_in(64 << 20)
        cuts = range(step, len(numbers), step)  # So that not all of them are in memory at once.
        parts = zip(np.split(owners, cuts), np.split(numbers, cuts), strict=True)
        return np.concatenate([self._measure(*part, whole, area) for part in parts])

    def _from_headers(self, heads: Records, sizes: Ints) -> Ints | None:
        return first_dimensions(heads) if self._arrays and len(sizes) else sizes

    def _measure(self, shards: ShardNumbers, numbers: Ints, whole: bool, area: bool) -> Ints:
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
            try:
                lengths[row] = area_of(value) if area else length_of(value)
            except TypeError:
                self._no_length(value)
        return lengths

    def _no_length(self, value: Any) -> NoReturn:
        remedy = (
            "Leave out the datapoints that lack a value, with sources.Filter."
            if value is None
            else "Name a key that holds sequences, arrays, sounds or text, or add one with "
            "granular.join."
        )
        raise TypeError(
            f"The key {self.key!r} has no length: it holds {value!r:.60}. {remedy}"
        ) from None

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


def _stacked(values: Iterator[Any], count: int) -> Any:
    """Return one array if the values allow it, or else a list. Each is freed before the next."""
    out: Any = []
    for row, value in enumerate(values):
        if not isinstance(value, np.ndarray):
            return [*out[:row], value, *values]
        if not row:
            out = np.empty((count, *value.shape), value.dtype)
        if (value.shape, value.dtype) != (out.shape[1:], out.dtype):
            return [*out[:row], value, *values]
        out[row] = value
    return out


def _agree(values: Sequence[Any]) -> bool:
    """Tell whether all values are arrays of one dtype and rank."""
    arrays = all(isinstance(value, np.ndarray) for value in values)
    return arrays and len({(value.dtype, value.ndim) for value in values}) == 1
