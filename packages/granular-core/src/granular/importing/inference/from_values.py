"""Infer a type from Python values, such as JSON gives."""

import itertools
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from granular.codecs import BUILTIN
from granular.importing.formats._columns import TEXT, array_of, numbers, presence
from granular.importing.inference.kinds import Kind, ListOf, Value
from granular.importing.lossless import MAX_EXACT_INT

# The classes whose values all have one kind.
_BY_CLASS: dict[type, Value] = {
    type(None): Value.MISSING,
    bool: Value.BOOL,
    float: Value.FLOAT,
    bytes: Value.BYTES,
    np.ndarray: Value.NDARRAY,
    Decimal: Value.UNFIT,  # A number that a double would change.
}
_ARROW_KINDS = {pa.bool_(): Value.BOOL, pa.int64(): Value.INT, pa.float64(): Value.FLOAT}
_ARROW_KINDS |= dict.fromkeys(TEXT, Value.STR)
# Each type for single values, with the kinds that it holds.
_SCALAR_TYPES = {
    "bool": {Value.BOOL},
    "int": {Value.INT, Value.BIG_INT, Value.UNSIGNED, Value.HUGE_INT},
    "float": {Value.INT, Value.FLOAT},
    "utf8": {Value.STR},
    "bytes": {Value.BYTES},
    "array": {Value.NDARRAY},
}
_DTYPES: dict[str | None, str] = {"bool": "bool", "int": "int64", "float": "float64"}
_CONTAINERS = {Value.NESTED: BUILTIN["msgpack"].encode, Value.TREE: BUILTIN["tree"].encode}
_MAX_RANK = 32
BEYOND_MSGPACK = (Value.UNFIT, Value.HUGE_INT, ListOf(Value.HUGE_INT))


class ArrayForm(NamedTuple):
    dtype: str
    rank: int


def find_kinds(values: Sequence[Any]) -> dict[Kind, int]:
    """Return the first row of each kind of value."""
    if (array := array_of(values)) is not None:
        return _array_kinds(array)
    if _all_alike(values):
        values = values[:1]
    found: dict[Kind, int] = {}
    for row, value in enumerate(values):
        if (kind := _BY_CLASS.get(type(value)) or _kind(value)) not in found:
            found[kind] = row
    return found


def _array_kinds(array: Any) -> dict[Kind, int]:
    """Do the same for a plain Arrow array that was read from JSON."""
    present = presence(array)
    rows: dict[Kind, Any] = {Value.MISSING: ~present}
    if isinstance(array.type, pa.ListType):
        sizes, items = numbers(pc.list_value_length(array)) * present, array.flatten()
        rows[Value.EMPTY_LIST] = present & (sizes == 0)
        large = np.zeros(len(array), bool)
        large[np.cumsum(sizes).searchsorted(_large_integers(items), "right")] = True
        rows[ListOf(_ARROW_KINDS[items.type])] = (sizes > 0) & ~large
        rows[ListOf(Value.BIG_INT)] = large
    elif array.null_count < len(array):
        large = np.zeros(len(array), bool)
        large[_large_integers(array)] = True
        rows[_ARROW_KINDS[array.type]], rows[Value.BIG_INT] = present & ~large, present & large
    firsts = {kind: int(mask.argmax()) for kind, mask in rows.items() if mask.any()}
    return dict(sorted(firsts.items(), key=lambda pair: pair[1]))


def _large_integers(array: Any) -> Any:
    """Return the places of the integers that a double may not hold."""
    found = numbers(array) if array.type == pa.int64() else np.empty(0)
    return np.flatnonzero((found > MAX_EXACT_INT) | (found < -MAX_EXACT_INT))


def _all_alike(values: Sequence[Any]) -> bool:
    """Recognize the usual columns of one kind, without running Python for each value."""
    classes = set(map(type, values))
    if classes == {int}:
        return _int_kind(values) is Value.INT
    if classes == {str}:
        return fits_utf8(values)
    return len(classes) == 1 and classes.pop() in _BY_CLASS


def _int_kind(integers: Sequence[int]) -> Value:
    low, high = min(integers), max(integers)
    if low >= -MAX_EXACT_INT and high <= MAX_EXACT_INT:
        return Value.INT
    return Value.BIG_INT if low >= -(2**63) and high < 2**63 else Value.HUGE_INT


def fits_utf8(strings: Sequence[str]) -> bool:
    """Tell whether none of the strings has half of a surrogate pair."""
    try:
        "".join(itertools.filterfalse(str.isascii, strings)).encode()
    except UnicodeEncodeError:
        return False
    return True


def _kind(value: Any) -> Kind:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        value = value.item()
    if type(value) in _BY_CLASS:
        return _BY_CLASS[type(value)]
    if type(value) is int:  # msgpack also holds unsigned integers of 64 bits.
        return Value.UNSIGNED if 2**63 <= value < 2**64 else _int_kind([value])
    if isinstance(value, str):
        return Value.STR if value.isascii() or fits_utf8([value]) else Value.UNFIT
    if type(value) is list and (kind := list_kind(value)):
        return kind
    for kind, encode in _CONTAINERS.items():
        try:
            encode(value)
        except (TypeError, ValueError, OverflowError):
            continue
        return kind
    return Value.UNFIT


def flatten(value: list[Any]) -> tuple[list[Any], set[type], int]:
    """Return the items of lists that nest evenly, their classes, and the depth."""
    rank, classes = 1, set(map(type, value))
    while classes == {list} and len(set(map(len, value))) == 1 and rank < _MAX_RANK:
        value = list(itertools.chain.from_iterable(value))
        rank, classes = rank + 1, set(map(type, value))
    return value, classes, rank


def list_kind(value: list[Any]) -> Kind | None:
    """Return the kind of a list that an array or a sequence may hold, or else None."""
    if not value:
        return Value.EMPTY_LIST
    items, classes, rank = flatten(value)
    if classes == {int}:
        item = _int_kind(items)
        return ListOf(item, rank) if item is not Value.HUGE_INT or rank == 1 else None
    if classes == {float} or classes == {bool}:
        return ListOf(_BY_CLASS[classes.pop()], rank)
    if classes == {int, float} and _int_kind([n for n in items if type(n) is int]) is Value.INT:
        return ListOf(Value.FLOAT, rank)
    if classes == {str} and rank == 1 and fits_utf8(items):
        return ListOf(Value.STR)
    return None


def _scalar_type(kinds: Collection[Kind]) -> str | None:
    return next((name for name, held in _SCALAR_TYPES.items() if held.issuperset(kinds)), None)


def array_form(kinds: Collection[Kind | None]) -> ArrayForm | None:
    """Return the dtype and rank that hold all these kinds, if they are lists of numbers."""
    filled = set(kinds) - {Value.EMPTY_LIST}
    lists = [kind for kind in filled if isinstance(kind, ListOf)]
    items, ranks = {kind.item for kind in lists}, {kind.rank for kind in lists}
    if len(lists) < len(filled) or len(ranks) != 1 or Value.HUGE_INT in items:
        return None
    dtype = _DTYPES.get(_scalar_type(items))
    return ArrayForm(dtype, ranks.pop()) if dtype else None


def choose_type(kinds: Collection[Kind]) -> str | None:
    """Return the type for these kinds of value, or None if there is none."""
    filled = set(kinds) - {Value.EMPTY_LIST}
    if scalar := _scalar_type(kinds):
        return scalar
    if array_form(kinds):
        return "array"
    if filled == {ListOf(Value.STR)}:
        return "utf8[]"
    if filled and filled <= set(map(ListOf, _SCALAR_TYPES["int"])):
        return "int[]"
    if filled.intersection(BEYOND_MSGPACK):
        return None
    return "tree" if filled & {Value.TREE, Value.NDARRAY} else "msgpack"
