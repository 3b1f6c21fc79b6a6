"""Count a key's classes, or make a histogram of its values or lengths, for its heading.

Each bar comes with the filter that finds its datapoints. Numbers are given as text, as JavaScript
would round them.
"""

import decimal
import itertools
import math
import random
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from granular.viewer.fields import Aspect, Field, Unreadable, concatenate, items_of
from granular.viewer.query import orders_of, tests_of

# A key with more bytes than this, on a disk or in a store, is counted in a sample.
WHOLE_BYTES, _REMOTE_WHOLE_BYTES = 64 << 20, 16 << 20
_WHOLE_ROWS, _SAMPLE_ROWS, _SAMPLE_BYTES = 4_000_000, 4096, 8 << 20
_PROBED_ROWS, _REMOTE_PROBED_ROWS = 1024, 16
# The number of places at which a sample is taken. Each costs several requests in an object store.
_PLACES, _REMOTE_PLACES = 128, 8
_BINS = 16
# Values that repeat are classes if they are few, or are texts as short as names usually are.
_FEW, _USUAL_NAME, _MAX_NAME, _MAX_CLASSES = 10, 30, 200, 1000
_MAX_ALIKE = 40  # Texts of one length, up to this, show their range and not their length.
_MAX_DAMAGED = 100  # After so many, the rest of a run is left out.


def summary(field: Field) -> dict[str, Any]:
    """Return what a key can be filtered and sorted by, and the counts for its heading."""
    found: dict[str, Any] = {
        "tests": tests_of(field),
        "orders": orders_of(field),
        "unit": field.unit,
    }
    by_value = bool(field.classes) or "value" in found["orders"]
    aspect = Aspect.VALUE if by_value else Aspect.LENGTH
    arrays = []
    for run in _sample(field, aspect):
        damaged = 0
        for part in field.read(aspect, run):
            if not isinstance(part, Unreadable):
                arrays.append(part)
            elif (damaged := damaged + 1) >= _MAX_DAMAGED:
                break
    found["counted"] = sum(map(len, arrays))
    if not arrays:
        return found
    found["missing"] = sum(array.null_count for array in arrays) if field.optional else 0
    values = concatenate([_distinct_items(array) for array in arrays]).drop_null()
    if not len(values):
        return found
    if by_value and (classes := _classes(field, values)):
        return found | classes
    if field.kind == "text" and by_value:
        lengths = pc.utf8_length(values)
        shortest, longest = pc.min_max(lengths).as_py().values()
        if not field.unit or shortest == longest <= _MAX_ALIKE:  # Dates, times or ids.
            return found | {"span": list(pc.min_max(values).as_py().values())}
        values, by_value = lengths, False
    return found | _histogram(values, "" if by_value else "length")


def _sample(field: Field, aspect: Aspect) -> list[range]:
    """Return all datapoints or, if they cost too much, a run from each equal part of them."""
    length, remote = len(field.reader), field.reader.remote
    if field.probes(aspect):
        wanted = _REMOTE_PROBED_ROWS if remote else _PROBED_ROWS
    else:
        only_counts = field.type.is_sequence and aspect is Aspect.LENGTH
        size = 16 * length if only_counts else field.size * (4 if "+zstd" in field.type else 1)
        fits = size <= (_REMOTE_WHOLE_BYTES if remote else WHOLE_BYTES) and length <= _WHOLE_ROWS
        wanted = length if fits else min(_SAMPLE_ROWS, _SAMPLE_BYTES * length // size)
        wanted = min(wanted, _PROBED_ROWS) if field.measure and not field.listed else wanted
    if wanted >= length:
        return [range(length)]
    places, dice = min(_REMOTE_PLACES if remote else _PLACES, wanted), random.Random(0)
    runs = []
    for place in range(places):
        low, high, size = place * length // places, (place + 1) * length // places, wanted // places
        runs.append(range(start := dice.randint(low, high - size), start + size))
    return runs


def _distinct_items(array: Any) -> Any:
    """Count a label once for each datapoint that has it, as a filter does."""
    items, owners = items_of(array)
    if owners is None:
        return items
    pairs = pa.table({"owner": owners, "item": items}).group_by(["owner", "item"]).aggregate([])
    return pairs["item"].combine_chunks()


def _classes(field: Field, values: Any) -> dict[str, Any] | None:
    """Return the commonest values, if they are labels or repeat as labels do."""
    counts = pc.value_counts(values)
    distinct, repeat = counts.field("values"), 2 * len(counts) <= len(values)
    if field.kind == "text":
        lengths = pc.utf8_length(distinct).to_numpy()
        like_names = len(counts) <= _FEW or lengths.mean() <= _USUAL_NAME
        is_class = repeat and like_names and lengths.max() <= _MAX_NAME
    else:
        is_class = field.classes or field.kind == "bool" or (repeat and len(counts) <= _FEW)
    if not is_class:
        return None
    table = pa.table({"value": distinct, "count": counts.field("counts")})
    top = table.sort_by([("count", "descending"), ("value", "ascending")])[:_MAX_CLASSES]
    classes = [{"value": str(row["value"]), "count": row["count"]} for row in top.to_pylist()]
    return {"classes": classes, "distinct": len(counts)}


def _histogram(array: Any, of: str) -> dict[str, Any]:
    """Count numbers in bins with round edges. `of` ends the names of the tests."""
    values, found = array.to_numpy(), {}
    if is_float := values.dtype.kind == "f":
        odd = {"nan": np.isnan(values), "inf": values == np.inf, "-inf": values == -np.inf}
        found["odd"] = {name: int(mask.sum()) for name, mask in odd.items() if mask.any()}
        if not len(values := values[np.isfinite(values)]):
            return found
    values = np.sort(values)
    low, high = map(float if is_float else int, values[[0, -1]])
    edges = _edges(low, high, is_float)
    # The outer edges may not fit the values' type, and need no search.
    cuts = [0, *np.searchsorted(values, np.array(edges[1:-1], values.dtype)).tolist(), len(values)]
    bins = []
    for (start, stop), (a, b) in zip(
        itertools.pairwise(edges), itertools.pairwise(cuts), strict=True
    ):
        end = {"below": str(stop)} if is_float else {f"max{of}": str(stop - 1)}
        bins.append({"count": b - a, "filter": {f"min{of}": str(start), **end}})
    span = [f"{end:.4g}" if is_float else f"{end:,}" for end in (low, high)]
    return found | {"bins": bins, "span": span, "lengths": bool(of)}


def _edges(low: Any, high: Any, is_float: bool) -> list[Any]:
    """Return multiples of 1, 2 or 5 times a power of ten, from `low` or less to past `high`."""
    with decimal.localcontext(prec=1000):
        start, stop = decimal.Decimal(str(low)), decimal.Decimal(str(high))
        least = (stop - start or abs(stop) or 1) / decimal.Decimal(_BINS)
        if not is_float:
            least = max(least, decimal.Decimal(1)) if low < high else decimal.Decimal(1)
        power = decimal.Decimal(10) ** least.adjusted()
        width = next(step * power for step in (1, 2, 5, 10) if step * power >= least)
        steps = range(math.floor(start / width), math.floor(stop / width) + 2)
        edges = [float(n * width) if is_float else int(n * width) for n in steps]
    if is_float:  # The last edge may have been rounded down to the greatest value.
        edges[-1] = max(edges[-1], math.nextafter(high, math.inf))
    return edges
