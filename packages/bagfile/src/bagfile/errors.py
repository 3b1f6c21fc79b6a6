"""The errors that are particular to bags."""


class CorruptBagError(ValueError):
    """A file is damaged or truncated, or is not the file that the reader expected."""


class BagLockedError(OSError):
    """Another writer already has the bag or dataset open."""


class LimitError(ValueError):
    """A record is larger or deeper than `limits` allows."""


class StoreError(OSError):
    """A server keeps failing or cannot serve a request, or an object changed while in use."""
