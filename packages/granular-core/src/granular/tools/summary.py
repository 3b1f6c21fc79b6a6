"""Describe a dataset from its tables and a bounded sample of its records."""

import bisect
import itertools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np

from bagfile.audit import record_sizes
from bagfile.columns import AnyPath, Ints, as_path, is_local
from granular import codecs
from granular.storage.shard import Shard
from granular.storage.spec import is_sequence
from granular.tools import rows
from granular.tools.values import (
    Progress,
    base_type,
    find_codec,
    is_undecodable,
    open_shards,
    plain_decoders,
)

# A key is measured in full if that takes at most so many datapoints, and so many bytes of records.
MAX_ROWS = 100_000
MAX_BYTES = 32 << 20
# Otherwise it is sampled in so many places. Each costs several requests in an object store.
_PLACES, _REMOTE_PLACES = 256, 8
_NUMBERS = {"int", "i64", "u64", "float", "bool"}
_UNITS = {"utf8": "characters", "array": "rows", "zarr": "rows", "bytes": "bytes"}

# A shard, and a range of its datapoints.
_Run = tuple[Shard, int, int]


def info(dataset: AnyPath, *, progress: Progress = None) -> dict[str, Any]:
    """Return a dataset's length, shards and size, and each key's type, size and lengths.

    The result has only JSON's types. The lengths of a large key come from a sample, and say so.
    `progress` counts keys.
    """
    directory = as_path(dataset)
    shards = open_shards(directory)
    spec, keys = shards[0].spec, {}
    decoders = plain_decoders(spec, ())
    for done, (key, type_name) in enumerate(spec.items(), 1):
        keys[key] = {
            "type": type_name,
            "bytes": sum(shard.bags[key].size for shard in shards),
            "installed": not is_undecodable(key, type_name),
            **_measure(shards, key, decoders),
        }
        if progress:
            progress(done, len(spec))
    return {
        "length": sum(shard.length for shard in shards),
        "shards": len(shards),
        "sharded": str(shards[0].folder) != str(directory),
        "layout": "refs" if shards[0].refs else "columns",
        "bytes": sum(shard.size for shard in shards),
        "spec": spec,
        "keys": keys,
    }


def _measure(shards: list[Shard], key: str, decoders: dict[str, Any]) -> dict[str, Any]:
    type_name = shards[0].spec[key]
    base, sequence = base_type(type_name), is_sequence(type_name)
    optional = not sequence and "?" in type_name
    if base in _NUMBERS and "[]" not in type_name and not optional:
        return {"lengths": None, "missing": None, "sample": None}
    unit = "items" if "[]" in type_name else _UNITS.get(base, "stored bytes")
    if not sequence and decoders.get(base) is not codecs.decoders.get(base) and unit != "items":
        unit = "stored bytes"
    if not sequence and is_undecodable(key, type_name):
        unit, optional = "stored bytes", False
    reads = optional or not (sequence or unit == "stored bytes" or type_name == "bytes")
    length = sum(shard.length for shard in shards)
    # Compressed records grow as they are decoded.
    cost = sum(s.bags[key].nbytes for s in shards) * (8 if "zstd" in type_name else 1) * reads
    # Each key of a wide table gets less, so that the whole stays quick.
    share = min(16 / len(shards[0].spec), 1)
    wanted = max(int(share * min(MAX_ROWS, MAX_BYTES * length // max(cost, 1))), 8)
    found: list[int | None] = []
    for shard, start, stop in _sample(shards, wanted):
        firsts, counts = rows.read_spans(shard, [key], start, stop)[key]
        bag = shard.bags[key]
        if sequence:
            found += counts.tolist()
        elif reads:
            decode = find_codec(key, type_name, decoders, bag.leading_zero).decode
            for record in rows.values(bag, (firsts, counts), False, None, 1):
                found.append(_length(decode, record, unit, base, bag.files.data))
        else:
            for run in rows.runs(firsts, counts):
                found += record_sizes(bag, *run).tolist()
    lengths = np.array([n for n in found if n is not None and n >= 0], np.int64)
    return {
        "lengths": _spread(lengths, unit) if len(lengths) else None,
        "missing": found.count(None) if optional else None,
        "sample": len(found) if len(found) < length else None,
    }


def _length(decode: Any, record: bytes, unit: str, base: str, file: AnyPath) -> int | None:
    """Return None for a missing value, and -1 for one that has no length."""
    try:
        value = decode(record)
    except Exception as error:
        raise ValueError(f"Cannot decode a record of {file}: {error} Try verify.") from error
    if value is None:
        return None
    if unit == "stored bytes":
        return -1 if base in _NUMBERS else len(record)
    return len(value) if getattr(value, "ndim", 1) else -1


def _sample(shards: list[Shard], wanted: int) -> Iterator[_Run]:
    """Yield all datapoints or, if they are too many, a run from each equal part of them."""
    firsts = list(itertools.accumulate((shard.length for shard in shards), initial=0))
    length = firsts[-1]
    places = _PLACES if is_local(shards[0].folder) else _REMOTE_PLACES
    ranges = [(0, length)]
    if length > wanted or len(shards) > 4 * places:
        places, dice, ranges = min(places, wanted), random.Random(0), []
        for part in range(places):
            low, high = part * length // places, (part + 1) * length // places
            size = min(wanted // places, high - low, -(-length // len(shards)))
            start = dice.randint(low, high - size)
            ranges.append((start, start + size))
    for start, stop in ranges:
        while start < stop:
            number = bisect.bisect_right(firsts, start) - 1
            end = min(stop, firsts[number + 1])
            yield shards[number], start - firsts[number], end - firsts[number]
            start = end


def _spread(lengths: Ints, unit: str) -> dict[str, Any]:
    ordered = np.sort(lengths)
    shares = {"min": 0, "median": 0.5, "p95": 0.95, "max": 1}
    points = {name: int(ordered[round(at * (len(ordered) - 1))]) for name, at in shares.items()}
    return {"unit": unit, **points, "mean": float(lengths.mean())}
