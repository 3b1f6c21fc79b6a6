"""Checks of libraries, options and values that several codecs share."""

import numbers
import reprlib
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagfile import require
from granular.codecs import file_format

# A value of these types is a file that is already encoded.
FILES = (bytes, bytearray, memoryview)


def require_all(types: str, *modules: str) -> None:
    """Import the libraries that some types need, or say how to install them all."""
    for module in modules:
        require(module, f"use {types}", " ".join(modules))


def is_integer(value: Any, low: int, high: int) -> bool:
    """Tell whether this is an integer, not a bool, from `low` to `high` inclusive."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return whole and low <= value <= high


def check_integer(what: str, value: Any, low: int, high: int) -> None:
    """Refuse anything but an integer from `low` to `high` inclusive."""
    if not is_integer(value, low, high):
        raise ValueError(f"{what} must be an integer from {low} to {high}, not {value!r}.")


def as_array(value: Any, wanted: str) -> NDArray[Any]:
    """View an unmasked array or a CPU tensor as a NumPy array, or say what is `wanted`."""
    if not hasattr(value, "__array__") or isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{wanted}, but got {type(value).__name__} {reprlib.repr(value)}.")
    return np.asarray(value.detach() if getattr(value, "requires_grad", False) else value)


def checked_file(
    value: Any, read: Callable[[bytes], object], name: str | None = None, remedy: str = ""
) -> bytes:
    """Return a file's bytes to store as they are, if they are of the format `name` and readable.

    All of the file is read, as one that was cut short shows no sign of it in its header.
    """
    file = bytes(value)
    if name and file_format(file) != name:
        raise ValueError(
            f"The type {name!r} takes bytes only if they are a {name} file, but these start with "
            f"{file[:12]!r}. {remedy}"
        )
    read(file)
    return file


def unreadable(wanted: str, fault: object) -> ValueError:
    """Return the error for a file that is not a sound one of the `wanted` formats."""
    return ValueError(
        f"Not a readable {wanted} file ({fault}). It is damaged, or is of another type."
    )


def unknown_format(wanted: str, file: bytes) -> ValueError:
    """Return the error for a file that starts as none of the `wanted` formats does."""
    return unreadable(wanted, f"it starts with {file[:12]!r}")
