"""Make records of Arrow's buffers, with no Python object for each value."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bagfile import Ints, Records
from granular.codecs import encoders, find_encoder
from granular.importing.formats._columns import (
    TEXT,
    bytes_and_edges,
    from_bytes,
    from_integers,
    is_number,
    numbers,
    presence,
)
from granular.importing.inference import from_text
from granular.importing.plan import ColumnPlan

_BYTES = (pa.binary(), pa.large_binary())
_SINGLES = {
    "int": pa.int64(),
    "i64": pa.int64(),
    "u64": pa.uint64(),
    "float": pa.float64(),
    "bool": pa.bool_(),
}


def array_records(array: Any, column: ColumnPlan, text: bool, comma: bool) -> Records | None:
    """Return the records of a plain array, or None if its values must be converted one by one.

    With `text`, its strings may spell numbers, which have decimal commas if `comma` is true.
    """
    base, optional = column.type.removesuffix("?"), column.type.endswith("?")
    if not len(present := presence(array)):
        return None
    if array.null_count:
        array = array.drop_null()
    try:
        if text and array.type in TEXT and not column.holds_text:
            array = _parsed(array, column, comma)
        records = _records(array, base, column) if len(array) else Records.of([])
    except pa.ArrowInvalid:  # A cast would have changed a value.
        return None
    if records is None or not optional:
        return records if present.all() else None
    sizes = np.zeros(len(present), np.int64)
    sizes[present] = records.sizes
    return _behind([b"\0", b"\1"], present, records.end_to_end(), sizes)  # Is there a value?


def _behind(heads: list[bytes], which: Any, content: Any, sizes: Ints) -> Records:
    """Cut content into records, each behind one of the heads, with one copy."""
    # A last record of only a head gives the others their 8 spare bytes.
    firsts = _binary(b"".join([*heads, bytes(8)]), [*map(len, heads), 8])
    firsts = firsts.take(from_integers(np.append(which, len(heads))))
    rests, nothing = _binary(content, np.append(sizes, 0)), _binary(b"", [0])[0]
    buffer, edges = bytes_and_edges(pc.binary_join_element_wise(firsts, rests, nothing))
    return Records(buffer, edges[:-2], np.diff(edges[:-1]))


def _binary(content: Any, sizes: Any) -> Any:
    return from_bytes(content, np.append(0, np.cumsum(sizes, dtype=np.int64)), pa.large_binary())


def _parsed(cells: Any, column: ColumnPlan, comma: bool) -> Any:
    """Return the numbers or booleans that cells spell, or else the cells."""
    base = column.plain_type
    if base not in _SINGLES or (
        column.forced and not from_text.fits(from_text.find_kinds(cells, comma), base)
    ):
        return cells
    return (from_text.with_decimal_points(cells) if comma else cells).cast(_SINGLES[base])


def _records(array: Any, base: str, column: ColumnPlan) -> Records | None:
    kind = array.type
    if (base == "utf8" and kind in TEXT) or (base == "bytes" and kind in _BYTES):
        content, edges = bytes_and_edges(array)
        return Records.cut(content, np.diff(edges))
    if base == "array" and kind.num_fields:
        return _vectors(array, column)
    wanted = _SINGLES.get(base)
    if wanted is None or not _casts(kind, wanted):
        return None
    encode_many = find_encoder(base, encoders).encode_many
    return encode_many(numbers(array.cast(wanted))) if encode_many else None


def _casts(kind: Any, wanted: Any) -> bool:
    """Tell whether Arrow's cast keeps each number as it is, or else fails."""
    if kind == wanted or wanted == pa.float64():
        return is_number(kind) and (kind == wanted or kind != pa.bool_())
    return bool(pa.types.is_integer(kind) and pa.types.is_integer(wanted))


def _vectors(lists: Any, column: ColumnPlan) -> Records | None:
    items = lists.flatten()
    wanted = pa.from_numpy_dtype(np.dtype(column.dtype)) if column.dtype else items.type
    if column.rank != 1 or not _casts(items.type, wanted):
        return None
    values, counts = numbers(items.cast(wanted)), numbers(pc.list_value_length(lists))
    lengths, which = np.unique(counts, return_inverse=True)
    heads = [_vector_head(values.dtype, length) for length in lengths.tolist()]
    return _behind(heads, which, values.view(np.uint8), counts.astype(np.int64) * values.itemsize)


@functools.lru_cache(1 << 14)
def _vector_head(dtype: np.dtype[Any], length: int) -> bytes:
    """Return what the record of a vector has before its items."""
    record = encoders["array"](np.zeros(length, dtype))
    return bytes(record[: len(record) - length * dtype.itemsize])
