"""Read numbers from text, and notice when that would change them."""

import math
from decimal import Decimal, InvalidOperation

EXACT = 2**53  # Up to here, a double holds every integer.


def number(text: str) -> float | Decimal:
    """Return the double that a program printed as this text, or else the exact value."""
    value = float(text)
    if (len(text) <= 18 and 1e-300 < abs(value) < EXACT) or repr(value) == text:
        return value
    try:
        exact = Decimal(text)
    except InvalidOperation:
        raise ValueError(f"The exponent of {text[:40]} is too large.") from None
    if not exact or not exact.is_finite():
        return value
    if not value or math.isinf(value):
        return exact
    digits = len(bytes(exact.as_tuple().digits).rstrip(b"\0"))
    # Printers disagree on the 17th digit, but any of their spellings gives the double back.
    if digits <= 17 and abs(value) > 1e-300 and (abs(value) < EXACT or "e" in text.lower()):
        return value
    return value if Decimal(f"{value:.{digits - 1}e}") == exact else exact
