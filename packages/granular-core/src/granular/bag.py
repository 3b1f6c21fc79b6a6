"""Bags, under the module name that Granular's users import."""

from bagfile import BagReader, BagWriter

__all__ = ["BagReader", "BagWriter", "SharedBuffer"]


class SharedBuffer(bytes):
    """The bytes of a bag or of its index, as a source for `BagReader`. Plain bytes work too."""

    @property
    def size(self) -> int:
        """The number of bytes."""
        return len(self)

    def close(self) -> None:
        """Accept the call that Granular's buffer needs. These bytes are freed like any others."""
