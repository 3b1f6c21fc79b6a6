"""Give a column the Arrow type that it had before an import widened it or made it text."""

import contextlib
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from granular.codecs import TypeName
from granular.importing.formats.arrow.exported import as_imported, parse_type

_TICKS = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def source_type(text: Any, name: TypeName) -> Any:
    """Return the type that `source_types` names, unless the key has been replaced since."""
    if (kind := parse_type(str(text))) is None:
        return None
    imported_as = {
        "int": pa.types.is_integer(kind),
        "float": pa.types.is_floating(kind),
        "utf8": pa.types.is_temporal(kind) or pa.types.is_decimal(kind),
    }
    return kind if imported_as.get(name.without("?")) else None


def narrowed(array: Any, kind: Any) -> Any:
    """Return an array as this type, or None if an import would not give the same values back."""
    with contextlib.suppress(pa.ArrowException, ValueError):
        if pa.types.is_string(array.type):
            narrow = _parse(array, kind)
            return _storable(narrow) if as_imported(narrow) == array.to_pylist() else None
        narrow = array.cast(kind)
        if not pa.types.is_floating(kind):  # Arrow checks all casts but those between floats.
            return narrow
        before, after = (each.to_numpy(zero_copy_only=False) for each in (array, narrow))
        return narrow if np.array_equal(before, after, equal_nan=True) else None
    return None


def _parse(texts: Any, kind: Any) -> Any:
    if pa.types.is_duration(kind):  # `-PT1.500S` is -1500 ms, as it has every digit of its unit.
        return pc.replace_substring_regex(texts, r"[PTS.]", "").cast(pa.int64()).cast(kind)
    if pa.types.is_time(kind):
        moments = pc.binary_join_element_wise("1970-01-01T", texts, "")
        return moments.cast(pa.timestamp(kind.unit)).cast(kind)
    if pa.types.is_timestamp(kind) and kind.tz:  # Arrow cannot read an offset that has seconds.
        pattern = r"(?P<clock>.*)(?P<sign>[+-])(?P<h>\d\d):(?P<m>\d\d):?(?P<s>\d*)$"
        clock, sign, *parts = pc.extract_regex(texts, pattern).flatten()
        offset = pa.scalar(0)
        for part in parts:
            number = pc.binary_join_element_wise(sign, "0", part, "").cast(pa.float64())
            offset = pc.add(pc.multiply(offset, 60), number.cast(pa.int64()))
        local = clock.cast(pa.timestamp(kind.unit)).cast(pa.int64())
        return pc.subtract_checked(local, pc.multiply(offset, _TICKS[kind.unit])).cast(kind)
    return texts.cast(kind)


def _storable(array: Any) -> Any:
    """Parquet counts times in milliseconds at the least, and dates in days."""
    kind = array.type
    if kind == pa.time32("s"):
        return array.cast(pa.time32("ms"))
    if pa.types.is_timestamp(kind) and kind.unit == "s":
        return array.cast(pa.timestamp("ms", kind.tz))
    return array.cast(pa.date32()) if kind == pa.date64() else array
