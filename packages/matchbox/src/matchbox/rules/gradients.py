"""Backward passes. They may run the user's code again, so they are not ordinary rules."""

from typing import Any

import torch
from torch import Tensor

from matchbox import aliases
from matchbox.errors import refusal
from matchbox.lanes import Lanes
from matchbox.masked import MaskedBatch
from matchbox.rules.elementwise import expanded
from matchbox.values import find, narrow


def backward(lanes: Lanes, x: Any, gradient: Any = None, **options: Any) -> None:
    """One pass for all examples, which adds up their gradients as the loop does."""
    if not isinstance(x, MaskedBatch) or find(options) is not None:
        raise refusal("backward() must be called on a batch, and inputs= must be plain tensors.")
    state = aliases.PLAIN.get()
    made = [ref() for ref, _ in state.born.values()] if state else []
    if any(type(leaf) is Tensor and leaf.requires_grad and leaf.is_leaf for leaf in made):
        raise refusal(
            "backward() would add all examples' gradients into a plain tensor that each made for "
            "itself. Make it from a batch, as in x.new_zeros(..., requires_grad=True)."
        )
    x = x._narrow(lanes)
    if gradient is not None:
        rows = expanded(narrow(gradient, lanes), x._sizes(), lanes)._rows
    elif x._rows.numel() == lanes.count and (x._layout.counts == 1).all():
        rows = torch.ones_like(x._rows)
    else:
        raise RuntimeError("grad can be implicitly created only for scalar outputs")
    x._rows.backward(rows, **options)


def refuse(lanes: Lanes, *args: Any, **kwargs: Any) -> None:
    raise refusal(
        "torch.autograd.grad and torch.autograd.backward do not take batches. Call "
        "loss.backward(), or pass loss.batch_sum() and plain tensors."
    )


PASSES: dict[Any, Any] = {
    Tensor.backward: backward,
    torch.autograd.backward: refuse,
    torch.autograd.grad: refuse,
}
