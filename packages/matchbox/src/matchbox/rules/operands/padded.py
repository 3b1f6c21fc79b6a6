"""Read a plain operand that has a batch's padded shape as padded data, with a slice per example.

Code written for padded batches makes such operands, for instance a mask from `x.maxsize()`.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like
from matchbox.values.base import PerExample
from matchbox.values.layout import stored_order

IN_PLACE = ContextVar("matchbox.in_place", default=False)  # Whether the result may not grow.


def read_padded(operands: Sequence[Any]) -> list[Any]:
    """The operands, with each example's own slice in place of any that is padded data."""
    batches = [x for x in operands if isinstance(x, MaskedBatch) and x._axes]

    def read(value: Any) -> Any:
        if isinstance(value, Tensor) and not isinstance(value, PerExample) and value.dim() > 1:
            return next((_cut(value, x) for x in batches if _is_padded(value, x)), value)
        return value

    return [read(value) for value in operands]


def _is_padded(data: Tensor, x: MaskedBatch) -> bool:
    lanes, skip = x._lanes, x._skip()
    cohort = lanes.cohort
    if not (cohort.looks or cohort.asked):  # The user knows nothing of a padded shape.
        return False
    if lanes.total < 2 or data.size(0) != lanes.total or data.dim() != x.dim() + 1 - skip:
        return False
    some = lanes.count < lanes.total  # The longest example may not be running.
    pairs = enumerate(zip(data.shape[1:], x._padded_sizes()[skip:], strict=True), skip)
    if not all(
        size == own or (some and size > own and dim in x._axes) for dim, (size, own) in pairs
    ):
        return False
    own = zip(reversed(data.shape), reversed(x._sizes()), strict=False)
    if IN_PLACE.get() or not all(np.all((n == 1) | (n == size)) for size, n in own):
        return True  # The loop has no answer.
    if cohort.has_table and all(data.size(axis + 1 - skip) in cohort.asked for axis in x._axes):
        return True
    if cohort.looks:
        raise refusal(
            f"A plain tensor of shape {tuple(data.shape)} could be padded data of this batch, or "
            "broadcast against each example. For the first, give x.maxsize() to the op that makes "
            "or expands it. For the second, give it another leading dimension, as in table[None]."
        )
    return False


def _cut(data: Tensor, x: MaskedBatch) -> MaskedBatch:
    layout = x._layout
    data = data.unsqueeze(1) if x._skip() else data
    data = data.permute(0, *(1 + dim for dim in stored_order(x._axes, x.dim())))
    where = layout.index(
        "padded", data.device, lambda: [layout.lanes.ids[layout.owners], *layout.coords]
    )
    return like(x, data[where.unbind(0)])
