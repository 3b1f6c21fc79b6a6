"""Parse JSON Lines with Arrow, where that gives exactly what Python's parser would.

Left to itself, Arrow makes times of strings and floats of huge integers. So it is told each
column's type, as the first lines show it, and fails on a line that differs.
"""

import functools
import io
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
import xxhash

from granular.importing.formats._columns import from_bytes, is_sound, numbers, one_array
from granular.importing.formats._text_files import find_all
from granular.importing.lossless import parse_json

_SAMPLES = (8, 64, 512, 4096)  # The lines that each attempt takes the types from.
_MAX_KEYS = 2000
_TYPES = {
    frozenset(): pa.null(),
    frozenset([str]): pa.string(),
    frozenset([bool]): pa.bool_(),
    frozenset([int]): pa.int64(),
    frozenset([float]): pa.float64(),
    frozenset([int, float]): pa.float64(),
}
# What Arrow takes for a float, and we may not: 18 digits, an underflow, `-0`, or `Inf`.
_ODD_FLOAT = (
    r"[:,\[][ \t]*(?:-0[^.]|-NaN|-?Inf[^i]|-?(?:0\.0*[1-9][0-9]{17}|0\.0{200}"
    + "".join(rf"|[1-9][0-9]{{{n}}}\.[0-9]{{{17 - n}}}" for n in range(17))
    + r"|[1-9][0-9]{17}[0-9]*[.eE]|[0-9.]+[eE][+-]?[0-9]{3}))"
)


# The checks cost as much as parsing, so an import's second pass is spared them. This has the
# schema that read each block exactly, by the block's hash.
_checked: dict[bytes, Any] = {}
_MAX_CHECKED = 1 << 14


def parse_columns(data: bytes) -> dict[str, Any] | None:
    """Return a plain array for each key, or None if the lines need Python's parser."""
    if (schema := _checked.get(digest := xxhash.xxh3_128_digest(data))) is not None:
        return _parse(data, schema)
    if count := _count_objects(data):
        for schema in _schemas(data):
            if arrays := _parse(data, schema):
                if not _are_exact(data, arrays, count):
                    break
                if len(_checked) < _MAX_CHECKED:
                    _checked[digest] = _shared(schema)
                return arrays
    return None


@functools.lru_cache(64)
def _shared(schema: Any) -> Any:
    """Return an equal schema that is in memory already, if there is one."""
    return schema


def _schemas(data: bytes) -> Iterator[Any]:
    """Yield the types of the first lines, and then of more and more of them."""
    lines, last = filter(bytes.strip, io.BytesIO(data)), None
    classes: dict[str, set[Any]] = {}
    for size in _SAMPLES:
        try:
            for line in itertools.islice(lines, size):
                _add_classes(parse_json(line.decode().rstrip("\n")), classes)
            schema = pa.schema([(key, _arrow_type(seen)) for key, seen in classes.items()])
        except (ValueError, RecursionError, KeyError):
            return
        if len(schema) > _MAX_KEYS:
            return
        if schema != last:
            yield (last := schema)


def _count_objects(data: bytes) -> int:
    """Count the lines, if each is empty or lies within braces. No object then spans two."""
    letters = np.frombuffer(data, np.uint8)
    breaks = find_all(data, "\n")
    starts, ends = np.append(0, breaks + 1), np.append(breaks, len(data))
    starts, ends = starts[starts < ends], ends[starts < ends]
    within = (letters[starts] == ord("{")).all() and (letters[ends - 1] == ord("}")).all()
    return len(starts) if within and b"\0" not in data else 0  # Arrow takes NUL for the end.


def _add_classes(row: dict[str, Any], classes: dict[str, set[Any]]) -> None:
    """Note the class of each value. That of an item of a list is noted in a tuple."""
    for key, value in row.items():
        seen = classes.setdefault(key, set())
        if value is not None:
            seen.add(type(value))
        if type(value) is list:
            seen.update((each,) for each in set(map(type, value)))


def _arrow_type(classes: set[Any]) -> Any:
    """Raise `KeyError` for classes that no plain array holds."""
    items = frozenset(each[0] for each in classes if type(each) is tuple)
    if list in classes and len(classes) == len(items) + 1:
        return pa.list_(_TYPES[items] if items else pa.int64())
    return _TYPES[frozenset(classes)]


def _parse(data: bytes, schema: Any) -> dict[str, Any] | None:
    try:
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
    except (pa.ArrowInvalid, UnicodeError):
        return None
    return {key: one_array(table[key]) for key in schema.names}


def _are_exact(data: bytes, arrays: dict[str, Any], count: int) -> bool:
    has_floats = False
    for array in arrays.values():
        if len(array) != count or not is_sound(array):
            return False
        items = array.flatten() if array.type.num_fields else array.drop_null()
        if items.null_count:
            return False
        if items.type == pa.float64():
            has_floats, sizes = True, np.abs(numbers(items))
            if ((sizes >= 2**53) & (sizes < np.inf)).any():
                return False
    text = from_bytes(data, np.array([0, len(data)], np.int64), pa.large_binary())
    return not (has_floats and pc.match_substring_regex(text, _ODD_FLOAT)[0].as_py())
