"""Check the arguments of a spatial op. These raise where the loop would, so the rule declines."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.masked import MaskedBatch


def per_dim(value: Any, rank: int) -> tuple[int, ...]:
    """An argument such as `stride`, with one int for each spatial dimension."""
    values = tuple(value) if isinstance(value, (tuple, list)) else (value,)
    if len(values) not in (1, rank) or any(type(v) is not int for v in values):
        raise TypeError(f"Expected one int or {rank}, the same for all examples.")
    return values * (rank // len(values))


def check_images(x: MaskedBatch, rank: int) -> None:
    if x.dim() - rank not in (1, 2):
        raise ValueError(f"The input must have {rank + 1} or {rank + 2} dimensions.")
    if not x._rows.numel() or not x._layout.counts.all():
        raise ValueError("An example is empty.")


def checked_rank(op: Any, x: MaskedBatch) -> int:
    """The 2 of `max_pool2d`, once `x` is known to hold images of that rank."""
    rank = int(op.__name__.removesuffix("_with_indices")[-2])
    check_images(x, rank)
    return rank


def trial_run(op: Callable[[Tensor], Any], x: MaskedBatch, rank: int) -> Any:
    """Run `op` on one channel of the smallest sizes, for PyTorch's own checks and dtype."""
    sizes = [int(np.min(size)) for size in x._sizes()[-rank:]]
    return op(x._rows.new_zeros([1] * (x.dim() - rank) + sizes))
