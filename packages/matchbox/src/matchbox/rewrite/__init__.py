"""Python syntax to calls of `matchbox.flow`. Nothing here knows about tensors."""

from matchbox.rewrite.functions import prepare, rewritten, source_of
from matchbox.rewrite.syntax import Unsupported

__all__ = ["Unsupported", "prepare", "rewritten", "source_of"]
