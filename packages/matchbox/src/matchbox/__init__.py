"""Run PyTorch code written for one example on a batch of different-sized ones."""

import importlib
from types import ModuleType

from matchbox import data, saved, testing, wiring  # noqa: F401  Two act on import.
from matchbox.decorator import batch, source
from matchbox.diagnostics.report import explain
from matchbox.dispatch.user_rules import rule
from matchbox.entry.arguments import each
from matchbox.entry.mapping import map
from matchbox.entry.per_example import per_example
from matchbox.errors import BatchError
from matchbox.masked import MaskedBatch
from matchbox.masked.packed import PackedBatch

__all__ = [
    "BatchError",
    "MaskedBatch",
    "PackedBatch",
    "batch",
    "data",
    "each",
    "explain",
    "map",
    "per_example",
    "rule",
    "source",
    "testing",
]


def __getattr__(name: str) -> ModuleType:
    # Only on request, since they extend torch.Tensor or need another library.
    if name in ("functional", "hf", "test_utils"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
