"""Read numbers and JSON from text, and notice when that would change a value."""

import collections
import json
import math
from decimal import Decimal, InvalidOperation
from typing import Any

MAX_EXACT_INT = 2**53  # Up to here, a double holds every integer.


def parse_number(text: str) -> float | Decimal:
    """Return the double that a program printed as this text, or else the exact value."""
    value = float(text)
    short = len(text) <= 18 or len(text.lstrip("-0.")) <= 17  # So it has at most 17 digits.
    if (short and 1e-300 < abs(value) < MAX_EXACT_INT) or repr(value) == text:
        return value
    try:
        exact = Decimal(text)
    except InvalidOperation:
        raise ValueError(f"The exponent of {text[:40]} is too large.") from None
    if not exact or not exact.is_finite():
        return value
    if not value or math.isinf(value):
        return exact
    digits, size = len(bytes(exact.as_tuple().digits).rstrip(b"\0")), abs(value)
    # Printers disagree on the 17th digit, but any of their spellings gives the double back.
    if digits <= 17 and size > 1e-300 and (size < MAX_EXACT_INT or "e" in text.lower()):
        return value
    return value if Decimal(f"{value:.{digits - 1}e}") == exact else exact


def nearest_float(value: Any) -> float:
    """Return the nearest double, for a user who asked for floats."""
    result = float(value)
    if type(value) is not float and result != value and not 0 < abs(result) < float("inf"):
        raise ValueError("It is beyond the range of a float.")
    return result


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result = dict(pairs)
    if len(result) < len(pairs):
        [(key, _)] = collections.Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"An object has the key {key!r} twice. Remove one")
    return result


_scan = json.JSONDecoder(object_pairs_hook=_object, parse_float=parse_number).raw_decode


def parse_json(text: str) -> Any:
    """Parse one JSON value, and refuse an object that has a key twice.

    A number that a double would change becomes a `Decimal`, which the import rounds only if the
    user chooses a type.
    """
    text = text.strip(" \t\ufeff")  # Joining files with `cat` leaves byte-order marks inside.
    value, end = _scan(text)
    if end < len(text):
        raise json.JSONDecodeError("Extra data", text, end)
    return value
