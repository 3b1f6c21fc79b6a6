"""Convert a source's values to those that their column's codec takes.

An inferred type is known to fit, so its conversion is quick and checks nothing. A type that the
user forced takes more spellings, and refuses each value that it would change.
"""

import functools
import json
import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np

from granular.importing.inference.from_text import with_decimal_point
from granular.importing.inference.from_values import array_form, fits_utf8, flatten, list_kind
from granular.importing.lossless import MAX_EXACT_INT, nearest_float, parse_json, parse_number
from granular.importing.plan import ColumnPlan

Converter = Callable[[Any], Any]


def converter(column: ColumnPlan, text: bool, decimal_comma: bool) -> Converter | None:
    """Return the function for a column's values, or None if they need none."""
    base = column.plain_type
    parse = _parser(base, column.forced, decimal_comma)
    empty = (0, *column.inner) if column.inner else (0,) * column.rank
    array = functools.partial(_to_array, dtype=column.dtype, empty=empty, check=column.forced)
    if not column.forced:
        return parse if text else array if column.dtype else None
    if base == "utf8":
        return _to_text
    if base == "bytes":
        return lambda value: value.encode() if isinstance(value, str) else value
    if parse:
        other = _without_decimals if base == "float" else _int_if_whole
        return lambda value: parse(value) if isinstance(value, str) else other(value)
    if base.media or (base not in ("array", "msgpack", "tree") and not base.is_sequence):
        return None
    finish = array if base == "array" else _without_decimals
    return (lambda cell: finish(_parse_json(cell))) if text else finish


def _parser(base: str, forced: bool, decimal_comma: bool) -> Converter | None:
    """Return what reads text as a number or boolean type, or None for other types."""
    if base in ("int", "i64", "u64"):
        return _parse_int if forced else int
    if base == "float":
        parse = _parse_float if forced else float
        return (lambda cell: parse(with_decimal_point(cell))) if decimal_comma else parse
    return _parse_bool if base == "bool" else None


def _parse_int(cell: str) -> int:
    if not (match := re.fullmatch(r"\s*([+-]?[0-9]+)(?:\.0{1,2})?\s*", cell)):
        raise ValueError("It is not an integer.")
    return int(match[1])


def _parse_float(cell: str) -> float | int:
    if re.fullmatch(r"\s*[+-]?0*[1-9][0-9]*\s*", cell):
        return int(cell)  # The codec refuses one that a double does not hold.
    try:
        value = parse_number(cell.replace("_", "'").strip())
    except ValueError:
        raise ValueError("It is not a number.") from None
    return nearest_float(value)


def _parse_bool(cell: str) -> bool:
    word = cell.strip().lower()
    if word not in ("true", "false", "1", "0", "yes", "no", "t", "f"):
        raise ValueError("It is none of true, false, t, f, yes, no, 1 and 0.")
    return word in ("true", "1", "yes", "t")


def _parse_json(cell: str) -> Any:
    try:
        return parse_json(cell)
    except json.JSONDecodeError as error:
        raise ValueError(f"It is not JSON, such as [1, 2]: {error}") from None


def _int_if_whole(value: Any) -> Any:
    whole = isinstance(value, float) and value.is_integer() and abs(value) <= MAX_EXACT_INT
    return int(value) if whole else value


def _to_array(value: Any, dtype: str | None, empty: tuple[int, ...], check: bool) -> Any:
    """Return a list as an array. With `check`, it is not yet known to fit the dtype."""
    if type(value) is list and not value:
        return np.empty(empty, dtype or "int64")
    if not check and type(value) is list:
        return np.array(value, dtype)
    if type(value) is list:
        items, classes, _ = flatten(value)
        if Decimal in classes:
            value = _without_decimals(value)
        if form := array_form([list_kind(value)]):
            value = np.array(value, form.dtype)
        elif dtype == "uint64" and classes == {int} and min(items) >= 0:
            value = np.array(value, dtype)
        else:
            raise ValueError("It is not a list of numbers that one array holds.")
    if dtype is None or not isinstance(value, np.ndarray) or value.dtype == dtype:
        return value
    with np.errstate(all="ignore"):
        cast = value.astype(dtype)
    if cast.dtype.kind == "f" and value.dtype.kind == "f":  # Rounding was asked for.
        same = np.isinf(cast) == np.isinf(value)
    else:
        same = cast.astype(object) == value.astype(object)
    if not np.all(same):
        raise ValueError(f"It does not fit {dtype}.")
    return cast


def _without_decimals(value: Any) -> Any:
    """Round the numbers that have more digits than a double, at any depth."""
    if type(value) is list:
        return list(map(_without_decimals, value))
    if type(value) is dict:
        return {key: _without_decimals(item) for key, item in value.items()}
    return nearest_float(value) if type(value) is Decimal else value


def _to_text(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return str(value, "utf-8") if type(value) is bytes else _to_json(value)


def _to_json(value: Any) -> str:
    if type(value) is list:
        return f"[{', '.join(map(_to_json, value))}]"
    if type(value) is dict:
        pairs = (f"{_to_json(str(key))}: {_to_json(item)}" for key, item in value.items())
        return f"{{{', '.join(pairs)}}}"
    if isinstance(value, np.ndarray | np.generic):
        return _to_json(value.tolist())
    if type(value) is Decimal:
        return str(value)
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not fits_utf8([value]))
