"""Checks of the arguments that many functions take."""

import operator
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

LARGEST = 2**62  # Leaves room for the loader's arithmetic in int64.


def whole(name: str, value: Any, least: int, most: int | None = LARGEST) -> int:
    """Return an argument as an int, if it is a whole number within bounds."""
    if isinstance(value, float) and value.is_integer():  # As in 1e6.
        value = int(value)
    if isinstance(value, bool | np.bool_) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, but it is {value!r}.")
    number = operator.index(value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, but it is {number}.")
    if most is not None and number > most:
        raise ValueError(f"{name} must be at most {most}, but it is {number}.")
    return number


def flag(name: str, value: Any) -> bool:
    """Return an argument, if it is a bool."""
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}.")
    return value


def key_names(owner: str, keys: str | Iterable[str]) -> tuple[str, ...]:
    """Return an argument as one or more distinct keys. One string is one key."""
    names = tuple(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else (keys,)
    if isinstance(keys, Mapping) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{owner} needs a key or a list of keys, but got {keys!r}.")
    if not names:
        raise ValueError(f"{owner} needs at least one key.")
    # Plain strings, as saved states hash their repr, which differs for NumPy's and an enum's.
    return tuple(dict.fromkeys(map(str.__str__, names)))
