"""Make records of Arrow's buffers, with no Python object for each value."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bagfile import Records
from granular.codecs import encoders, find_encoder
from granular.importing.formats._columns import TEXT, bytes_and_edges, is_number, numbers
from granular.importing.inference import from_text
from granular.importing.inference.from_text import with_decimal_points
from granular.importing.plan import ColumnPlan
from granular.ragged import Ragged

_BYTES = (pa.binary(), pa.large_binary())
_NUMBERS = {"int": pa.int64(), "i64": pa.int64(), "u64": pa.uint64(), "float": pa.float64()}


def array_records(array: Any, column: ColumnPlan, text: bool, comma: bool) -> Records | None:
    """Return the records of a plain array, or None if its values must be converted one by one.

    With `text`, its strings may spell numbers, which have decimal commas if `comma` is true.
    """
    base, optional = column.type.removesuffix("?"), column.type.endswith("?")
    if not len(present := numbers(array.is_valid())):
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
    # An optional type's record starts with a byte that says whether there is a value.
    return Records.cut(records.end_to_end(), sizes).behind(Records.cut(present, 1))


def _parsed(cells: Any, column: ColumnPlan, comma: bool) -> Any:
    """Return the numbers or booleans that cells spell, or else the cells."""
    base = column.plain_type
    if column.forced and not from_text.fits(from_text.find_kinds(cells, comma), base):
        return cells
    if base not in (*_NUMBERS, "bool"):
        return cells
    return (with_decimal_points(cells) if comma else cells).cast(_NUMBERS.get(base, pa.bool_()))


def _records(array: Any, base: str, column: ColumnPlan) -> Records | None:
    kind = array.type
    values: Any = None
    if (base == "utf8" and kind in TEXT) or (base == "bytes" and kind in _BYTES):
        content, edges = bytes_and_edges(array)
        return Records.cut(content, np.diff(edges))
    if base == "array" and kind.num_fields:
        values = _vectors(array, column)
    elif base == "bool" and kind == pa.bool_():
        values = numbers(array)
    elif base in _NUMBERS and is_number(kind) and kind != pa.bool_():
        if pa.types.is_floating(kind) and base != "float":
            return None
        values = numbers(array.cast(_NUMBERS[base]))
    if values is None:
        return None
    codec = find_encoder(base, encoders)
    found = codec.encode_many(values) if codec.encode_many else None
    return Records.of([*map(codec.encode, values)]) if found is None else found


def _vectors(lists: Any, column: ColumnPlan) -> Ragged | None:
    if column.rank != 1 or not is_number(lists.type.value_type):
        return None
    items = lists.flatten()
    if column.dtype and (wanted := pa.from_numpy_dtype(np.dtype(column.dtype))) != items.type:
        is_integer = pa.types.is_integer
        if not (is_integer(items.type) and (is_integer(wanted) or wanted == pa.float64())):
            return None
        items = items.cast(wanted)
    return Ragged(numbers(items), numbers(pc.list_value_length(lists))[:, None])
