"""Connectionist temporal classification. Its kernel takes lengths, so it never reads padding."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_static
from matchbox.masked.gathering import take
from matchbox.masked.packing import shared
from matchbox.rules.elementwise.pointwise import item
from matchbox.rules.nn.losses import take_reduction
from matchbox.rules.operands.rectangles import Groups
from matchbox.rules.shape.dimensions import flatten
from matchbox.rules.table import rule, varies
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.base import lanes_for
from matchbox.values.layout import Layout, index_tensor
from matchbox.values.number import Number, as_size


def _lengths(value: Any, lanes: Lanes) -> Ints:
    """Each example's one length. PyTorch too reads a tensor of lengths on the host."""
    if isinstance(value, (tuple, list)):
        (value,) = value
    elif isinstance(value, Number) or value.dim() > 1:
        raise TypeError("Lengths come as a tuple or a tensor.")
    else:
        value = item(value) if isinstance(value, MaskedBatch) else value.item()
    return np.full(lanes.count, as_size(value))


@rule(F.ctc_loss)
def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, **options: Any
) -> Any:
    reduction, lanes = take_reduction(options), lanes_for((log_probs, targets))
    x, y = shared(log_probs, lanes), shared(targets, lanes)
    if x.dim() not in (2, 3) or y.dim() not in (1, 2) or varies(*options.values()):
        return NotImplemented
    if isinstance(input_lengths, Tensor) != isinstance(target_lengths, Tensor):
        return NotImplemented
    # Only cuDNN's gradient is repeatable, and it takes no padded targets.
    for_cudnn = not x.is_cpu and y.dim() == 1 and y.dtype == torch.int32
    if for_cudnn and torch.are_deterministic_algorithms_enabled():
        return NotImplemented
    frames, labels = _lengths(input_lengths, lanes), _lengths(target_lengths, lanes)
    (steps, *one, _), (*row, room) = x._sizes(), y._sizes()
    fits = (frames >= 0) & (frames <= steps) & (steps > 0) & (labels >= 0)
    fits &= labels <= room if row else labels == room
    if not fits.all() or any(np.any(size != 1) for size in (*one, *row)):
        return NotImplemented
    x = flatten(make_static(x, x.dim() - 1), 0, -2)
    groups = Groups.of(lanes, x._sizes(), 2, x.device)
    pieces = zip(groups.members, groups.pad(x, 0), groups.pad(flatten(y), 0), strict=True)
    parts = [
        F.ctc_loss(
            own.transpose(0, 1),
            wanted,
            frames[members].tolist(),
            labels[members].tolist(),
            reduction="none",
            **options,
        )
        for members, own, wanted in pieces
    ]
    rows = take(torch.cat(parts), np.argsort(np.concatenate(groups.members)))
    if reduction == "mean":
        rows = rows / index_tensor(np.maximum(labels, 1), rows.device)
    return wrap(rows[:, None] if one and reduction == "none" else rows, Layout.of(lanes))
