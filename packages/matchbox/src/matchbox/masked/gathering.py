"""Reading rows by an index, with gradients as exact as the loop's."""

from collections.abc import Callable

import torch
from torch import Tensor

from matchbox.state.lanes import Ints
from matchbox.values.layout import index_tensor

HALVES = (torch.float16, torch.bfloat16)


def take(rows: Tensor, index: Ints) -> Tensor:
    return rows.index_select(0, index_tensor(index, rows.device))


def repeatable(rows: Tensor) -> Tensor:
    """The rows in a dtype in which a gather may read one many times.

    The gradient of a gather rounds after each addition, so in bfloat16 a sum of ones stops at 256.
    The loop has a `sum` in its place, which adds in float32.
    """
    narrow = rows.dtype in HALVES and rows.requires_grad and torch.is_grad_enabled()
    return rows.float() if narrow else rows


def reread(
    rows: Tensor, index: Tensor, read: Callable[..., Tensor] = Tensor.index_select
) -> Tensor:
    """`read(rows, 0, index)`, for an index that may name a row many times."""
    wide = repeatable(rows)
    return read(rows, 0, index) if wide is rows else read(wide, 0, index).to(rows.dtype)
