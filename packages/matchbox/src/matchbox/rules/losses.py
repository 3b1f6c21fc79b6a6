"""Losses. A reduction is over one example's positions, so each example has its own loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.layout import same_size
from matchbox.masked import MaskedBatch
from matchbox.packing import like, make_dynamic, make_static, shared
from matchbox.rules.elementwise import broadcast, sizes_of
from matchbox.rules.reductions import mean, total
from matchbox.rules.shapes import movedim
from matchbox.rules.table import per_example, rule
from matchbox.values import lanes_for


def _check(options: dict[str, Any], a: Any, b: Any) -> str:
    """Take out the reduction, if the options and the shapes `a` and `b` are ones we cover."""
    legacy = options.pop("size_average", None), options.pop("reduce", None)
    reduction: str = options.pop("reduction")
    if legacy != (None, None) or reduction not in ("none", "sum", "mean"):
        raise ValueError("This reduction has no rule.")
    if per_example(*options.values()) or len(a) != len(b) or not all(map(same_size, a, b)):
        raise ValueError("An option differs between examples, or the shapes do not match.")
    return reduction


@rule(F.cross_entropy, F.nll_loss, generic=True)
def classify(op: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    lanes = lanes_for((input, target))
    x, y = shared(input, lanes), shared(target, lanes)
    classes = min(x.dim() - 1, 1)
    x = movedim(make_static(x, classes), classes, -1)
    soft = y.is_floating_point()
    if soft:
        y = movedim(make_static(y, classes), classes, -1)
    reduction = _check(options, x._sizes() if soft else x._sizes()[:-1], y._sizes())
    x, y = make_dynamic(x, y._axes), make_dynamic(y, x._axes)
    labels = y._rows.flatten(0, -2 if soft else -1)
    rows = op(x._rows.flatten(0, -2), labels, reduction="none", **options)
    losses = like(x, rows.view(x._rows.shape[:-1]))
    if reduction != "mean":
        return losses if reduction == "none" else total(losses)
    if soft:
        return mean(losses)
    counted = y._rows != options["ignore_index"]
    weight = options["weight"]
    weights = counted if weight is None else weight[y._rows * counted].where(counted, 0)
    summed = total(losses, dtype=torch.promote_types(rows.dtype, torch.float32))
    return like(summed, (summed._rows / total(like(y, weights))._rows).to(rows.dtype))


@rule(
    "mse_loss l1_loss smooth_l1_loss huber_loss",
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    generic=True,
)
def compare(op: Any, input: Tensor, target: Tensor, **options: Any) -> Any:
    reduction = _check(options, sizes_of(input), sizes_of(target))
    if any(isinstance(option, Tensor) for option in options.values()):
        return NotImplemented
    losses: MaskedBatch = broadcast(
        lambda *pair: op(*torch.broadcast_tensors(*pair), reduction="none", **options),  # type: ignore[no-untyped-call]
        (input, target),
        {},
    )
    return losses if reduction == "none" else total(losses) if reduction == "sum" else mean(losses)
