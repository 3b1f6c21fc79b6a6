"""Checks of libraries, options and values that several codecs share."""

import importlib
import numbers
import reprlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

FILES = (bytes, bytearray, memoryview)


def require(types: str, *modules: str) -> None:
    """Import libraries whose modules and distributions have the same names."""
    for module in modules:
        try:
            importlib.import_module(module)
        except (ImportError, OSError) as error:  # soundfile raises OSError without libsndfile.
            raise ImportError(
                f"Cannot use {types} without the library {module} ({error}). "
                f"Run: pip install {' '.join(modules)}",
                name=module,
            ) from error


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


def check_format(name: str, found: str | None, file: bytes, remedy: str) -> None:
    """Refuse bytes that were `found` to be another format than the type's own."""
    if found != name:
        raise ValueError(
            f"The type {name!r} takes bytes only if they are a {name} file, but these start with "
            f"{file[:12]!r}. {remedy}"
        )


def unreadable(wanted: str, fault: object) -> ValueError:
    """Return the error for a file that is not a sound one of the `wanted` formats."""
    return ValueError(
        f"Not a readable {wanted} file ({fault}). It is damaged, or is of another type."
    )
