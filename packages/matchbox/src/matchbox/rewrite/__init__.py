"""Python syntax to calls of `matchbox.flow`. Nothing here knows about tensors."""

from matchbox.rewrite.functions import Unsupported, rewritten, source_of

__all__ = ["Unsupported", "rewritten", "source_of"]
