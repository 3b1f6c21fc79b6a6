"""The base class of readers and writers, under the module name that Granular's users import."""

from typing import Self

__all__ = ["Closing"]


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
