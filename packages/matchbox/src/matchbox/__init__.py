"""Run PyTorch code written for one example on a batch of different-sized ones."""

from matchbox import data, testing
from matchbox.decorator import batch, source
from matchbox.errors import BatchError
from matchbox.masked import MaskedBatch
from matchbox.report import explain

__all__ = ["BatchError", "MaskedBatch", "batch", "data", "explain", "source", "testing"]
