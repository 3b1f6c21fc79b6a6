"""Write sizes for people. `granular --help` imports this, so it imports nothing."""


def size_text(nbytes: float) -> str:
    """Write a number of bytes, as `1.5 MB`."""
    power = next((power for power in range(5) if nbytes < 999.95 * 1000**power), 5)
    return f"{nbytes / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{nbytes:.0f} B"
