"""Reduce PyTorch's losses over the whole batch, as a model that was written for padding expects.

Each example's own loss cannot be combined afterwards. A model may add up several means, each over
other positions, and class weights cancel in a mean over one label.
"""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.state.call import CALL, entered
from matchbox.state.lanes import ACTIVE, running
from matchbox.state.speculation import forbid
from matchbox.values.base import narrow

OPS = {
    *(getattr(F, name) for name in dir(F) if name.endswith("_loss") and "with_dist" not in name),
    F.cross_entropy,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.kl_div,
}
_POOLING: ContextVar[set[str] | None] = ContextVar("matchbox.pooling", default=None)


@contextlib.contextmanager
def pooling(on: bool = True) -> Iterator[set[str]]:
    """Here a loss that all examples reach is one plain scalar, unless its reduction is "none".

    Yields a set that collects the reductions of those losses.
    """
    reductions: set[str] = set()
    token = _POOLING.set(reductions if on else None)
    try:
        yield reductions
    finally:
        _POOLING.reset(token)


def run(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """The result of an op of `OPS`, or None to leave it to the router."""
    lanes, reductions = ACTIVE.get(), _POOLING.get()
    if lanes is None or reductions is None or not _can_pool(func, kwargs):
        return None
    forbid("reduces a loss over the batch")
    if lanes.count < lanes.total:
        return None
    reductions.add(kwargs["reduction"])
    with pooling(False), entered(scope=None), running(None):
        loss = _pooled(func, *narrow((args, kwargs), lanes))
    if scope := CALL.get().scope:  # So that the model may add to it in place.
        scope.record(loss, lanes)
        scope.storages[private.storage_id(loss)] = lanes
    return loss


def _can_pool(func: Any, options: dict[str, Any]) -> bool:
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    divides_by_weights = func in (F.mse_loss, F.l1_loss) and options.get("weight") is not None
    reduces = options.get("reduction") in ("mean", "sum", "batchmean")
    return reduces and not is_legacy and not divides_by_weights


def _pooled(func: Any, args: Any, options: dict[str, Any]) -> Any:
    has_classes = func in (F.cross_entropy, F.nll_loss) and not args[1].is_floating_point()
    if has_classes and not isinstance(args[1], MaskedBatch):
        raise refusal(
            "This loss has the same target for every example, as one with in-batch negatives "
            "has, but here each example is alone. Have the model return its embeddings, and "
            "compute the loss outside it, such as in the Trainer's compute_loss."
        )
    if func.__name__ == "ctc_loss" and options["reduction"] == "mean":
        return func(*args, **options).batch_mean()
    terms = func(*args, **options | {"reduction": "none"})
    total = terms.to(torch.promote_types(terms.dtype, torch.float32)).batch_sum()
    if options["reduction"] == "batchmean":
        total = total / sum(len(x) for x in terms.examples())
    elif options["reduction"] == "mean":
        total = total / (_weight(args[1], options) if has_classes else terms.batch_numel())
    return total.to(terms.dtype)


def _weight(target: Any, options: dict[str, Any]) -> Tensor:
    """What PyTorch divides a mean over class labels by."""
    counted, weight = target != options["ignore_index"], options["weight"]
    total: Tensor = (counted if weight is None else weight[target * counted] * counted).batch_sum()
    # A step with no label adds nothing. In evaluation its NaN says that it is to be left out.
    return total.where(total != 0, 1) if torch.is_grad_enabled() else total
