"""Run PyTorch code written for one example on a batch of different-sized ones."""

import importlib
from types import ModuleType

from matchbox import across, data, helpers, intercepts, testing  # noqa: F401  Three act on import.
from matchbox.decorator import batch, source
from matchbox.errors import BatchError
from matchbox.flow.results import each
from matchbox.masked import MaskedBatch
from matchbox.packed import PackedBatch
from matchbox.report import explain
from matchbox.rules.custom import rule

__all__ = [
    "BatchError",
    "MaskedBatch",
    "PackedBatch",
    "batch",
    "data",
    "each",
    "explain",
    "rule",
    "source",
    "testing",
]


def __getattr__(name: str) -> ModuleType:
    if name in ("functional", "test_utils"):  # Only on request, since they extend torch.Tensor.
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
