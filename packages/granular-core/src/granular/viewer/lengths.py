"""The spread of one key's lengths, from a sample that is bounded in datapoints, bytes and time."""

import itertools
import random
import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from granular.viewer import cells
from granular.viewer.records import Items, Lookup, Value

SAMPLE, RUN, BINS, SECONDS, BYTES = 1000, 10, 12, 3, 1 << 23
_NUMBERS = ("int", "i64", "u64", "float", "bool")


def histogram(lookup: Lookup, length: int) -> dict[str, Any] | None:
    """Count lengths by bin. Numbers have none, and missing or unreadable values are left out."""
    measures, read, deadline = [], 0, time.monotonic() + SECONDS
    visited = 0
    for index in _sample(length):
        visited += 1
        try:
            found = lookup.find(index)
            if isinstance(found, Items):
                measures.append({"items": found.length})
            elif found.base in _NUMBERS:
                return None
            elif found.content:
                measures.append(_measure(found))
                read += measures[-1].pop("read", 0)
        except Exception:
            pass  # Its cell will say why.
        if read > BYTES or time.monotonic() > deadline:
            break
    if not measures:
        return None
    unit = next(unit for unit in measures[0] if all(unit in each for each in measures))
    lengths = np.array([each[unit] for each in measures])
    low, high = int(lengths.min()), int(lengths.max())
    width = (high - low) // BINS + 1
    bins = [
        {"low": start, "high": min(start + width - 1, high), "count": count}
        for start, count in zip(itertools.count(low, width), _counts(lengths - low, width))
    ]
    counts = {"measured": len(lengths), "sampled": visited < length}
    return {"unit": unit, "min": low, "max": high, "bins": bins, **counts}


def _counts(offsets: Any, width: int) -> list[int]:
    return [int(count) for count in np.bincount(offsets // width)]


def _sample(length: int) -> Iterator[int]:
    """Yield runs of neighbours, which are cheap to read, so that any start of them is fair."""
    runs = range(0, length, RUN)
    for start in random.Random(0).sample(runs, min(len(runs), SAMPLE // RUN)):
        yield from range(start, min(start + RUN, length))


def _measure(value: Value) -> dict[str, int]:
    """Give a value's length in each unit that can be had cheaply, best first."""
    content = value.content
    size = content.size if content else 0
    if value.base == "utf8" and size <= cells.BRIEF.whole:
        return {"characters": len(value.decode()), "bytes": size, "read": size}
    if value.base == "array" and content and (layout := cells.array_layout(content)) and layout[1]:
        return {"rows": layout[1][0], "bytes": size}
    return {"bytes": size}
