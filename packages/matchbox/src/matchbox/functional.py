"""`torch.nn.functional`, with the additions and defaults of salesforce/matchbox.

Importing this gives plain tensors the helper methods that batches have, so that code which uses
them also runs on one example. It changes no result that PyTorch gave before.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, chunk, cos, log, matmul, sin, split, sqrt, tan, transpose, unbind

from matchbox import private
from matchbox.masked import MaskedBatch, unused
from matchbox.masked.axes import make_dynamic
from matchbox.masked.conveniences import HELPERS, causal_mask, join_dims, size_as_tensor, split_dim
from matchbox.masked.packing import shared
from matchbox.mutation.copies import CONTIGUOUS
from matchbox.rules.table import RULES
from matchbox.values.base import PerExample, lanes_for
from matchbox.values.lists import UnevenList
from matchbox.values.uneven_iteration import drive

__all__ = [
    "cat", "causal_mask", "chunk", "contiguous", "cos", "join_dims", "log", "matmul", "maxsize",
    "permute", "sin", "size_as_tensor", "split", "split_dim", "sqrt", "stack", "tan", "transpose",
    "unbind", "view",
]  # fmt: skip
__all__ += [
    name
    for name, value in vars(F).items()
    if callable(value) and name.islower() and not name.startswith("_")
]


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(F, name)


def __dir__() -> list[str]:
    return __all__


def cat(sequence: Iterable[Tensor], dim: int = 0) -> Tensor:
    """`torch.cat` of any iterable, even one whose length differs between examples."""
    return torch.cat(_collect(sequence), dim)


def stack(sequence: Iterable[Tensor], dim: int = 0, dynamic: bool | None = None) -> Tensor:
    """`torch.stack` of any iterable, even one whose length differs between examples.

    The new dimension is dynamic if the lengths differ, and with `dynamic=True` in any case.
    """
    result = torch.stack(_collect(sequence), dim)
    if dynamic and isinstance(result, MaskedBatch):
        with private.unobserved():
            return make_dynamic(result, [dim % result.dim()])
    return result


def _collect(items: Iterable[Tensor]) -> Any:
    if isinstance(items, PerExample) and not isinstance(items, Tensor):
        return items
    items = iter(items)
    uneven = drive(items)
    return list(items) if uneven is None else UnevenList(*uneven)


def view(input: Tensor, *sizes: Any) -> Tensor:
    """`input.view(*sizes)`, as a function."""
    return input.view(*sizes)


def permute(input: Tensor, *dims: Any) -> Tensor:
    """`input.permute(*dims)`, as a function."""
    return input.permute(*dims)


def contiguous(input: Tensor) -> Tensor:
    """`input.contiguous()`, as a function."""
    return input.contiguous()


def maxsize(input: Tensor, dim: int | None = None) -> Any:
    """Return the padded shape of a batch, or the shape of a tensor. `dim` selects one size."""
    if isinstance(input, MaskedBatch):
        return input.maxsize(dim)
    return input.size() if dim is None else input.size(dim)


def softmax(input: Tensor, dim: int = -1, **options: Any) -> Tensor:
    """Softmax, by default over the last dimension."""
    return F.softmax(input, dim, **options)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool = True,
    ignore_index: int = -1,
    reduce: bool = True,
    *,
    reduction: str | None = None,
    label_smoothing: float = 0.0,
) -> Tensor:
    """Cross-entropy with the classes in the last dimension of `input`.

    The result is one plain scalar for the whole batch: the mean over all its tokens, or the sum
    with `size_average=False`. With `reduce=False` it is a loss for each token. `reduction` is
    PyTorch's newer name for these three choices.
    """
    reduction = reduction or ("none" if not reduce else "mean" if size_average else "sum")
    if reduction not in ("none", "mean", "sum"):
        raise ValueError(f"reduction must be 'none', 'mean' or 'sum', not {reduction!r}.")
    pooled = any(isinstance(x, MaskedBatch) for x in (input, target, weight))
    tokens = target.flatten()
    losses = F.cross_entropy(
        input.flatten(0, -2) if input.dim() > 1 else input[None],
        tokens,
        weight,
        ignore_index=ignore_index,
        reduction="none" if pooled else reduction,
        label_smoothing=label_smoothing,
    )
    if reduction == "none":
        return losses.view_as(target)
    if not pooled:
        return losses
    lanes = lanes_for(losses)

    def total(x: Tensor) -> Tensor:
        with private.unobserved():  # A batch's sum can exceed what half precision holds.
            rows = unused.leave(shared(x, lanes)._rows)
            return rows.sum(dtype=torch.promote_types(losses.dtype, torch.float))

    if reduction == "sum":
        return total(losses).to(losses.dtype)
    counted = tokens != ignore_index
    weights = (
        counted if weight is None else weight[tokens.long() * counted].masked_fill(~counted, 0)
    )
    return (total(losses) / total(weights)).to(losses.dtype)


def _dropout(self: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False) -> Tensor:
    """Dropout as a method. Unlike the function, it is off unless `training` is true."""
    return F.dropout(self, p, training, inplace)


def _extend_tensor() -> None:
    Tensor.dropout = _dropout  # type: ignore[attr-defined]
    for helper in (*HELPERS, maxsize):
        setattr(Tensor, helper.__name__, helper)
    original = Tensor.softmax

    @functools.wraps(original)
    def widened(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        return original(self, *args, **(kwargs if args else {"dim": -1, **kwargs}))

    widened.__module__, widened.__qualname__ = "torch", "Tensor.softmax"  # For pickle.
    Tensor.softmax = widened  # type: ignore[assignment,method-assign]
    RULES[widened] = RULES.pop(original)  # PyTorch reports a method by looking up its name.
    CONTIGUOUS.add(widened)


_extend_tensor()
