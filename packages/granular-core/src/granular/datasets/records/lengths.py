"""Measure one key's lengths, in all datapoints or in a bounded sample of them."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bagfile import CorruptBagError, Ints
from bagfile.storage import local_path
from granular.codecs import ByteRange, TypeName
from granular.codecs.lazy_values import SMALL, StoredItems, StoredValue
from granular.datasets.format.key_codecs import find_codec, missing_codec
from granular.datasets.format.shard import Shard
from granular.datasets.records import in_order
from granular.datasets.records.lazy import LazyRecords
from granular.datasets.records.locate import Locator

# The number of places at which a sample is taken. Each costs several requests in an object store.
_PLACES, _REMOTE_PLACES = 256, 8
# No larger value is decoded to be measured.
_MAX_DECODED = 16 << 20
_NUMBERS = {"int", "i64", "u64", "float", "bool"}
_UNITS = {"utf8": "characters", "array": "rows", "zarr": "rows", "bytes": "bytes"}
_DECODED = "characters", "rows"
_MEDIA_UNITS = {"audio": "samples", "video": "frames"}
# About what it costs to measure a sound or a video, in bytes read, and the most that it may.
_HEADER_COST, _MAX_HEADER = 128 << 10, 8 << 20
_STORED = "stored bytes"
# A length, None for a missing value, or else one of the two marks below.
_Length = int | None
_SCALAR, _UNKNOWN = -1, -2


@dataclass(frozen=True)
class Lengths:
    """The lengths that were found.

    Attributes:
        missing: The number of missing values, or None if the type has none.
        sample: The number of datapoints that were visited, or None if that is all.
    """

    unit: str
    values: Ints
    missing: int | None = None
    sample: int | None = None

    def spread(self) -> dict[str, Any] | None:
        """Return some quantiles and the mean."""
        if not len(ordered := np.sort(self.values)):
            return None
        shares = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
        points = {name: int(ordered[round(at * (len(ordered) - 1))]) for name, at in shares.items()}
        return {"unit": self.unit, **points, "mean": float(ordered.mean())}


def measure(records: LazyRecords, key: str, max_rows: int, max_bytes: int) -> Lengths:
    """Measure a key, visiting about so many datapoints and reading about so many bytes."""
    locator, type_name = records.locator, TypeName(records.locator.spec[key])
    base, sequence = type_name.base, type_name.is_sequence
    optional = not sequence and "?" in type_name
    unit = "items" if "[]" in type_name else "" if base in _NUMBERS else _UNITS.get(base, _STORED)
    media = unit == _STORED and type_name.media in _MEDIA_UNITS and not missing_codec(key, base)
    if media:
        unit = _MEDIA_UNITS[type_name.media or ""]
    compressed = "+zstd" in type_name
    if compressed and not sequence and missing_codec(key, "bytes+zstd"):
        unit, optional = _STORED, False
    if not unit and not optional:
        return Lengths(unit, np.zeros(0, np.int64))
    reads = optional or not (sequence or unit == _STORED or type_name == "bytes")
    cost = sum(shard.bags[key].nbytes for shard in locator.shards) if reads else 0
    cost *= 8 if compressed else 1  # They grow as they are decoded.
    if media:  # In a store, each header also takes some round trips.
        cost = locator.length * _HEADER_COST * (1 if local_path(locator.shards[0].folder) else 16)
    wanted = max(min(max_rows, max_bytes * locator.length // max(cost, 1)), 8)
    found: list[_Length] = []
    sizes: list[int] = []
    for shard, rows in _sample(locator, wanted):
        firsts, counts = in_order.locate(shard, [key], rows)[key]
        if sequence:
            found += counts.tolist()
            continue
        for run in in_order.runs(firsts, counts):
            data, bounds = records.run(shard, key, *run)
            sizes += (own := np.diff(bounds).tolist())
            found += _lengths(records, shard, key, data, bounds, unit) if reads else own
    if unit == _STORED or (unit and _UNKNOWN in found):
        unit, found = _STORED, [n if n is None else s for n, s in zip(found, sizes, strict=True)]
    values = np.array([n for n in found if unit and n is not None and n >= 0], np.int64)
    sample = len(found) if len(found) < locator.length else None
    return Lengths(unit, values, found.count(None) if optional else None, sample)


def _lengths(
    records: LazyRecords, shard: Shard, key: str, data: ByteRange, bounds: list[int], unit: str
) -> Iterator[_Length]:
    """Measure some records: by decoding them if they are small, or else by their headers."""
    bag, type_name = shard.bags[key], shard.spec[key]
    base = TypeName(type_name).base
    measured = unit in _DECODED
    table = records.decoders if measured else {base: lambda record, *_: record}
    # A small record that is compressed may unpack to any size.
    quick = data.size <= in_order.BUDGET and base != "zarr" and "+zstd" not in type_name
    media = unit in _MEDIA_UNITS.values()
    try:
        if quick and not media:
            decode = find_codec(key, type_name, table, bag.leading_zero).decode
            whole = data.read()
            yield from (_len(decode(whole[a:b])) for a, b in itertools.pairwise(bounds))
            return
        if data.size <= (
            _HEADER_COST * len(bounds) if media else in_order.BUDGET
        ):  # One read beats many small ones.
            data = ByteRange.held(data.read())
        unwrap = records.unwrapper(shard, key).unwrap
        for a, b in itertools.pairwise(bounds):
            yield _peek(unwrap(type_name, ByteRange(b - a, data.read, a)), unit)
    except (OSError, CorruptBagError):
        raise
    except Exception as error:
        raise ValueError(
            f"Cannot decode a record of {bag.files.data}: {error} Try verify."
        ) from error


def _len(value: Any) -> _Length:
    return None if value is None else len(value) if getattr(value, "ndim", 1) else _SCALAR


def _peek(value: StoredValue | StoredItems, unit: str) -> _Length:
    if isinstance(value, StoredItems):
        return value.length
    if value.content and unit in _MEDIA_UNITS.values():
        found = value.header(_MAX_HEADER)
        return found.length if found else _UNKNOWN
    if (content := value.content) is None or unit not in _DECODED:
        return content.size if content else None
    if (value.base == "zarr" or content.size > SMALL) and (header := value.array_header()):
        return next(iter(header.shape), _SCALAR)
    return _len(value.decode()) if content.size <= _MAX_DECODED else _UNKNOWN


def _sample(locator: Locator, wanted: int) -> Iterator[tuple[Shard, range]]:
    """Yield all datapoints or, if they are too many, a run from each equal part of them."""
    shards, length = locator.shards, locator.length
    places = _PLACES if local_path(shards[0].folder) else _REMOTE_PLACES
    if length <= wanted and len(shards) <= 4 * places:
        yield from locator.runs(0, length)
        return
    places, dice = min(places, wanted), random.Random(0)
    for part in range(places):
        low, high = part * length // places, (part + 1) * length // places
        size = min(wanted // places, high - low, -(-length // len(shards)))
        start = dice.randint(low, high - size)
        yield from locator.runs(start, start + size)
