"""Measure one key's lengths, in all datapoints or in a bounded sample of them."""

import itertools
import random
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from bagfile import CorruptBagError
from bagfile.columns import Ints, is_local
from granular.codecs import decoders
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import base_type, is_sequence
from granular.tools import rows
from granular.tools.records import SMALL, Items, Lookup, Part, Value, array_layout, zarr_layout
from granular.tools.shards import Shards
from granular.tools.values import find_codec, missing_codec

# A sample is taken in so many places. Each costs several requests in an object store.
_PLACES, _REMOTE_PLACES = 256, 8
# No larger value is decoded to be measured.
_MAX_DECODED = 16 << 20
_NUMBERS = {"int", "i64", "u64", "float", "bool"}
_UNITS = {"utf8": "characters", "array": "rows", "zarr": "rows", "bytes": "bytes"}
_STORED = "stored bytes"
# A length, None for a missing value, or one of these.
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

    def histogram(self, most: int) -> dict[str, Any] | None:
        """Return the spread, with counts in at `most` so many bins."""
        if not (spread := self.spread()):
            return None
        low, high = spread["min"], spread["max"]
        width = (high - low) // most + 1
        counts = np.bincount((self.values - low) // width).tolist()
        bins = [
            {"low": start, "high": min(start + width - 1, high), "count": count}
            for start, count in zip(range(low, high + 1, width), counts, strict=True)
        ]
        return spread | {"bins": bins, "measured": len(self.values), "sampled": bool(self.sample)}


def measure(lookup: Lookup, max_rows: int, max_bytes: int) -> Lengths:
    """Measure a key, visiting about so many datapoints and reading about so many bytes."""
    shards, key, type_name = lookup.shards, lookup.key, lookup.type
    base, sequence = base_type(type_name), is_sequence(type_name)
    optional = not sequence and "?" in type_name
    unit = "items" if "[]" in type_name else "" if base in _NUMBERS else _UNITS.get(base, _STORED)
    if not sequence and "+zstd" in type_name and missing_codec(key, "bytes+zstd", decoders):
        unit, optional = _STORED, False
    if not unit and not optional:
        return Lengths(unit, np.zeros(0, np.int64))
    reads = optional or not (sequence or unit == _STORED or type_name == "bytes")
    # Compressed records grow as they are decoded.
    cost = sum(s.bags[key].nbytes for s in shards) * (8 if "zstd" in type_name else 1) * reads
    wanted = max(min(max_rows, max_bytes * shards.length // max(cost, 1)), 8)
    found: list[_Length] = []
    sizes: list[int] = []
    for shard, start, stop in _sample(shards, wanted):
        firsts, counts = rows.read_spans(shard, [key], start, stop)[key]
        if sequence:
            found += counts.tolist()
            continue
        for run in rows.runs(firsts, counts):
            data, bounds = lookup.records(shard, key, *run)
            sizes += (own := np.diff(bounds).tolist())
            found += _lengths(lookup, shard, data, bounds, unit) if reads else own
    if unit == _STORED or (unit and _UNKNOWN in found):
        unit, found = _STORED, [n if n is None else s for n, s in zip(found, sizes, strict=True)]
    values = np.array([n for n in found if unit and n is not None and n >= 0], np.int64)
    sample = len(found) if len(found) < shards.length else None
    return Lengths(unit, values, found.count(None) if optional else None, sample)


def _lengths(
    lookup: Lookup, shard: Shard, data: Part, bounds: list[int], unit: str
) -> Iterator[_Length]:
    """Measure some records: by decoding them if they are small, or else by their headers."""
    bag, base = shard.bags[lookup.key], base_type(lookup.type)
    measured = unit in ("characters", "rows")
    table = lookup.shards.decoders if measured else {base: lambda record, *_: record}
    # A small record that is compressed may unpack to any size.
    quick = data.size <= rows.BUDGET and base != "zarr" and "+zstd" not in lookup.type
    try:
        if quick:
            decode = find_codec(lookup.key, lookup.type, table, bag.leading_zero).decode
            whole = data.read(0, data.size)
            yield from (_len(decode(whole[a:b])) for a, b in itertools.pairwise(bounds))
            return
        if data.size <= rows.BUDGET:  # One read beats many small ones.
            data = Part.held(data.read(0, data.size))
        for a, b in itertools.pairwise(bounds):
            yield _peek(lookup.unpack(shard, Part(b - a, data.read, a)), measured)
    except (OSError, CorruptBagError):
        raise
    except Exception as error:
        raise ValueError(
            f"Cannot decode a record of {bag.files.data}: {error} Try verify."
        ) from error


def _len(value: Any) -> _Length:
    return None if value is None else len(value) if getattr(value, "ndim", 1) else _SCALAR


def _peek(value: Value | Items, measured: bool) -> _Length:
    if isinstance(value, Items):
        return value.length
    if (content := value.content) is None or not measured:
        return content.size if content else None
    if value.base == "zarr":
        return next(iter(zarr_layout(content)[1]), _SCALAR)
    if value.base == "array" and content.size > SMALL and (layout := array_layout(content)):
        return next(iter(layout[1]), _SCALAR)
    return _len(value.decode()) if content.size <= _MAX_DECODED else _UNKNOWN


def _sample(shards: Shards, wanted: int) -> Iterator[tuple[Shard, int, int]]:
    """Yield all datapoints or, if they are too many, a run from each equal part of them."""
    length, places = shards.length, _PLACES if is_local(shards[0].folder) else _REMOTE_PLACES
    if length <= wanted and len(shards) <= 4 * places:
        yield from shards.runs(0, length)
        return
    places, dice = min(places, wanted), random.Random(0)
    for part in range(places):
        low, high = part * length // places, (part + 1) * length // places
        size = min(wanted // places, high - low, -(-length // len(shards)))
        start = dice.randint(low, high - size)
        yield from shards.runs(start, start + size)
