"""Dropout. Each example has its own draws, for each element or for each channel."""

from typing import Any

import torch
import torch.nn.functional as F

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import like, split_sizes
from matchbox.rules.operands.broadcasting import broadcast
from matchbox.rules.table import rule, varies

_SELU_FLOOR = -1.7580993408473766  # Alpha dropout drops to this value, not to zero.
_BATCHED_RANK = {F.dropout1d: 3, F.dropout3d: 5}  # With any other rank, channels come first.


def _is_training(p: float, flags: tuple[Any, ...], options: dict[str, Any]) -> bool:
    """The switch is `training` in `torch.nn.functional`, and `train` in `torch`."""
    if varies(p, *flags, *options.values()):
        raise TypeError("An argument differs between examples.")
    return bool(flags[0] if flags else options.get("training", options.get("train")))


@rule("dropout alpha_dropout", with_op=True)
def dropout(op: Any, input: MaskedBatch, p: float, *flags: Any, **options: Any) -> Any:
    _is_training(p, flags, options)
    rows = op(input._rows, p, *flags, **options)
    return input if rows is input._rows else like(input, rows)


@rule("dropout1d dropout2d dropout3d feature_dropout feature_alpha_dropout", with_op=True)
def channel_dropout(op: Any, input: MaskedBatch, p: float, *flags: Any, **options: Any) -> Any:
    training, rank = _is_training(p, flags, options), input.dim()
    op(input._rows.new_zeros([1] * rank), p, *flags, **options)  # PyTorch's own checks.
    if not training or not p:
        return input
    if p == 1:
        return like(input, input._rows * input._rows.new_zeros(()))
    lead = 2 if _BATCHED_RANK.get(op, rank) == rank else 1
    layout, axes, static = split_sizes([*input._sizes()[:lead], *[1] * (rank - lead)], input._lanes)
    kept = input._rows.new_empty(layout.total, *static).bernoulli_(1 - p)
    if "alpha" not in op.__name__:
        return broadcast(torch.mul, (input, wrap(kept / (1 - p), layout, axes)), {})
    scale = ((_SELU_FLOOR**2 * p + 1) * (1 - p)) ** -0.5
    terms = (1 - kept - p) * (_SELU_FLOOR * scale), kept * scale
    shift, factor = (wrap(rows, layout, axes) for rows in terms)
    return broadcast(torch.addcmul, (shift, input, factor), {})
