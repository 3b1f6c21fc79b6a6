"""The errors that are particular to bags."""


class CorruptBagError(ValueError):
    """A file is damaged, cut short, or not what its name says."""


class BagLockedError(OSError):
    """Another writer has the bag or dataset open."""


class LimitError(ValueError):
    """A record is larger or deeper than `limits` allows."""


class StoreError(OSError):
    """A server keeps failing or cannot serve a request, or an object changed while in use."""
