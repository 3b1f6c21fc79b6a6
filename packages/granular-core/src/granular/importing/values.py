"""Find the type that holds all of a column's values unchanged.

Each value has one or more *kinds*. Kinds from all chunks add up, and the set decides the type.
"""

import itertools
import json
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from granular.codecs.builtin.trees import encode_msgpack, encode_tree
from granular.importing.literals import EXACT, rounded

_PLAIN: dict[type, str] = {type(None): "none", bool: "bool", float: "float", bytes: "bytes"}
_PLAIN |= {np.ndarray: "ndarray", Decimal: "unfit"}
_MAX_RANK = 32
# Kinds that msgpack cannot hold.
UNFIT = ("unfit", "huge", "list 1 huge")


def kinds(values: Sequence[Any]) -> dict[str, int]:
    """Return the first row of each kind of value."""
    classes = set(map(type, values))
    if len(classes) == 1 and _uniform(values, next(iter(classes))):
        values = values[:1]
    found: dict[str, int] = {}
    for row, value in enumerate(values):
        if (kind := _PLAIN.get(type(value)) or _kind(value)) not in found:
            found[kind] = row
    return found


def _uniform(values: Sequence[Any], kind: type) -> bool:
    if kind is int:
        return _size(values) == "int"
    return _is_text(values) if kind is str else kind in _PLAIN


def _size(integers: Sequence[int]) -> str:
    low, high = min(integers), max(integers)
    if low >= -EXACT and high <= EXACT:
        return "int"
    return "big" if low >= -(2**63) and high < 2**63 else "huge"


def _is_text(strings: Sequence[str]) -> bool:
    try:
        "".join(itertools.filterfalse(str.isascii, strings)).encode()
    except UnicodeEncodeError:
        return False
    return True


def _kind(value: Any) -> str:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        value = value.item()
    if type(value) in _PLAIN:
        return _PLAIN[type(value)]
    if type(value) is int:
        size = _size([value])
        return "big" if size == "huge" and 0 < value < 2**64 else size
    if isinstance(value, str):
        return "str" if value.isascii() or _is_text([value]) else "unfit"
    if type(value) is list and (kind := _list_kind(value)):
        return kind
    for kind, encode in ("nested", encode_msgpack), ("tree", encode_tree):
        try:
            encode(value)
        except (TypeError, ValueError, OverflowError):
            continue
        return kind
    return "unfit"


def _flatten(value: list[Any]) -> tuple[list[Any], set[type], int]:
    """Return the items of lists that nest evenly, their classes, and the depth."""
    rank, classes = 1, set(map(type, value))
    while classes == {list} and len(set(map(len, value))) == 1 and rank < _MAX_RANK:
        value = list(itertools.chain.from_iterable(value))
        rank, classes = rank + 1, set(map(type, value))
    return value, classes, rank


def _list_kind(value: list[Any]) -> str | None:
    if not value:
        return "empty"
    items, classes, rank = _flatten(value)
    leaf = None
    if classes == {int}:
        leaf = _size(items)
        leaf = leaf if leaf != "huge" or rank == 1 else None
    elif classes == {float} or classes == {bool}:
        leaf = classes.pop().__name__
    elif classes == {int, float}:
        leaf = "float" if _size([item for item in items if type(item) is int]) == "int" else None
    elif classes == {str} and rank == 1 and _is_text(items):
        leaf = "str"
    return leaf and f"list {rank} {leaf}"


def _scalar(found: Collection[str]) -> str | None:
    for name, fit in [
        ("bool", {"bool"}),
        ("int", {"int", "big", "huge"}),
        ("float", {"int", "float"}),
        ("utf8", {"str"}),
        ("bytes", {"bytes"}),
        ("array", {"ndarray"}),
    ]:
        if fit.issuperset(found):
            return name
    return None


def array_form(found: Collection[str]) -> tuple[str, int] | None:
    """Return the dtype and rank that hold all these kinds of list, if there are any."""
    lists = [kind.split() for kind in found if kind != "empty"]
    if not lists or any(parts[0] != "list" for parts in lists):
        return None
    leaves, ranks = {parts[2] for parts in lists}, {int(parts[1]) for parts in lists}
    dtype = {"bool": "bool", "int": "int64", "float": "float64"}.get(_scalar(leaves) or "")
    return (dtype, ranks.pop()) if dtype and len(ranks) == 1 and "huge" not in leaves else None


def choose(found: Collection[str]) -> str | None:
    """Return the type for these kinds of value, or None if there is none."""
    filled = set(found) - {"empty"}
    if scalar := _scalar(found):
        return scalar
    if array_form(found):
        return "array"
    if filled == {"list 1 str"}:
        return "utf8[]"
    if filled and filled <= {"list 1 int", "list 1 big", "list 1 huge"}:
        return "int[]"
    if filled.intersection(UNFIT):
        return None
    return "tree" if filled & {"tree", "ndarray"} else "msgpack"


def to_array(value: Any, dtype: str | None, rank: int, check: bool) -> Any:
    """Return a list as an array. With `check`, it is not yet known to fit the dtype."""
    if type(value) is list and not value:
        return np.empty((0,) * rank, dtype or "int64")
    if not check:
        return np.array(value, dtype) if type(value) is list else value
    if type(value) is list:
        items, classes, _ = _flatten(value)
        if Decimal in classes:
            value = without_decimals(value)
        if not (form := array_form([_list_kind(value) or ""])):
            if dtype != "uint64" or classes != {int} or min(items) < 0:
                raise ValueError("It is not a list of numbers that one array holds.")
            form = dtype, 0
        value = np.array(value, form[0])
    if dtype is None or not isinstance(value, np.ndarray):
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


def without_decimals(value: Any) -> Any:
    """Round the numbers that have more digits than a double, at any depth."""
    if type(value) is list:
        return list(map(without_decimals, value))
    if type(value) is dict:
        return {key: without_decimals(item) for key, item in value.items()}
    return rounded(value) if type(value) is Decimal else value


def to_text(value: Any) -> str:
    """Return text as it is, and any other value as JSON."""
    if isinstance(value, str):
        return value
    return str(value, "utf-8") if type(value) is bytes else _json(value)


def _json(value: Any) -> str:
    if type(value) is list:
        return f"[{', '.join(map(_json, value))}]"
    if type(value) is dict:
        return f"{{{', '.join(f'{_json(str(k))}: {_json(v)}' for k, v in value.items())}}}"
    if isinstance(value, np.ndarray | np.generic):
        return _json(value.tolist())
    if type(value) is Decimal:
        return str(value)
    return json.dumps(value, ensure_ascii=isinstance(value, str) and not _is_text([value]))
