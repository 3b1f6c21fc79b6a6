"""Python syntax to calls of `matchbox.flow`. Nothing here knows about tensors."""

from matchbox.rewrite.functions import Unsupported, prepare, rewritten, source_of

__all__ = ["Unsupported", "prepare", "rewritten", "source_of"]
