"""The base class of readers and writers, where Granular's users look for it, and a formatter."""

from typing import Self

__all__ = ["Closing", "size_text"]


class Closing:
    """A context manager that calls `close` on the way out."""

    def __init__(self) -> None:
        self.closed = False

    def close(self) -> None:
        """Release what this holds. Closing again does nothing."""
        self.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self.close()
        finally:
            self.closed = True


def size_text(nbytes: float) -> str:
    """Write a number of bytes, as `1.5 MB`."""
    power = next((power for power in range(5) if nbytes < 999.95 * 1000**power), 5)
    return f"{nbytes / 1000**power:.1f} {' kMGTP'[power]}B" if power else f"{nbytes:.0f} B"
