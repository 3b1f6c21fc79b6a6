"""What autograd says about each example. PyTorch's own code gets one answer for the batch."""

import functools
import os
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
from torch import Tensor

from matchbox import identity, private, unused
from matchbox.errors import PACKAGE, is_library, refusal
from matchbox.lanes import ACTIVE, Lanes, running
from matchbox.masked import MaskedBatch
from matchbox.merge import merge
from matchbox.raising import go_on, raise_in
from matchbox.values import lanes_for

# These read attributes on the user's behalf.
_AGENTS = (PACKAGE + "flow" + os.sep, PACKAGE + os.path.join("rules", "dispatch.py"))


def idle(gradient: MaskedBatch, users: int, lanes: Lanes) -> Lanes:
    """Those of `lanes` for which the loop has no gradient. One that is not zero was used."""
    if not lanes.bits & ~users or gradient.is_meta:
        return lanes.some(0)
    with private.unobserved():
        own = gradient._narrow(lanes.some(lanes.bits & ~users))
        used = (own._rows != 0).unsqueeze(-1).flatten(1).any(1).cpu().numpy()
    return own._lanes.where(np.bincount(own._layout.owners, used, own._lanes.count) == 0)


def except_for(some: Lanes, theirs: Any, value: Any, lanes: Lanes) -> Any:
    parts = [(some, theirs), (lanes - some, value)]
    return merge([part for part in parts if part[0]]) if some else value


def without_unused(found: Any, books: list[Any], lanes: Lanes, options: Any) -> tuple[Any, ...]:
    """The results of `torch.autograd.grad`, for which the loop may have None or an error."""
    results = []
    for gradient, book in zip(found, books, strict=True):
        kept = gradient is None or options.get("materialize_grads")
        lacking = lanes.some(0) if kept else idle(gradient, book.latest, lanes)
        if lacking and not options.get("allow_unused"):
            message = "appears to not have been used in the graph. Set allow_unused=True"
            raise_in(lacking, RuntimeError(f"For example {lacking.ids[0]}, an input {message}."))
        results.append(except_for(lacking, None, gradient, lanes))
    go_on(lanes)
    return tuple(results)


def run_on(users: Lanes, hook: Callable[..., Any], gradient: MaskedBatch) -> Any:
    """Call a hook for the examples that have a gradient."""
    if users == (ACTIVE.get() or users.everyone()):
        return hook(gradient)
    with running(users):
        return hook(gradient)


def _constant(x: MaskedBatch, lanes: Lanes) -> Lanes:
    return lanes.some(lanes.bits & ~unused.requiring(x._rows, lanes.bits))


def _lacking(x: MaskedBatch, lanes: Lanes, gradient: MaskedBatch) -> Lanes:
    return idle(gradient, unused.contributors(x._rows, gradient._rows), lanes)


def _check_optimizer(x: MaskedBatch, gradient: Any, frame: FrameType) -> None:
    """An optimiser skips a tensor with no gradient. Most would move one with zeros."""
    moves = gradient is not None and private.moves_without_gradient(frame)
    if moves and _lacking(x, x._running(), gradient):
        raise refusal(
            "Only some examples have a gradient, but this optimiser would move the others too. "
            "Give each example a term in the loss, or use SGD with no momentum or weight decay."
        )


def _grad(x: MaskedBatch, lanes: Lanes, gradient: Any) -> Any:
    if gradient is None:
        return None
    lacking = Lanes.union([_lacking(x, lanes, gradient), _constant(x, lanes)])
    return except_for(lacking, None, gradient, lanes)


def _requires_grad(x: MaskedBatch, lanes: Lanes, value: bool) -> Any:
    return value and except_for(_constant(x, lanes), False, True, lanes)


def _at_leaves(theirs: Any) -> Callable[..., Any]:
    """For an attribute that is `theirs` where no op made the tensor."""

    def answer(x: MaskedBatch, lanes: Lanes, value: Any) -> Any:
        if value is theirs:
            return value
        leaves = lanes.some(_constant(x, lanes).bits | (unused.leaves(x._rows) & lanes.bits))
        return except_for(leaves, theirs, value, lanes)

    return answer


def _for_each_example(name: str, answer: Callable[..., Any]) -> None:
    whole = getattr(MaskedBatch, name)

    def own(x: Tensor, lanes: Lanes) -> Any:
        return answer(x, lanes, whole.fget(x)) if isinstance(x, MaskedBatch) else getattr(x, name)

    @functools.wraps(whole.fget)
    def get(x: MaskedBatch) -> Any:
        frame = sys._getframe(1)
        filename = frame.f_code.co_filename
        if is_library(filename) and not filename.startswith(_AGENTS):
            value = whole.fget(x)
            if name == "grad":
                _check_optimizer(x, value, frame)
            return value
        lanes = lanes_for(x)
        if lanes.total != x._lanes.total or not (lanes := lanes & x._lanes):
            return whole.fget(x)
        return merge([(part, own(y, part)) for part, y in identity.originals(x, lanes)])

    setattr(MaskedBatch, name, property(get, whole.fset))


def install() -> None:
    _for_each_example("requires_grad", _requires_grad)
    _for_each_example("is_leaf", _at_leaves(True))
    _for_each_example("grad_fn", _at_leaves(None))
    _for_each_example("grad", _grad)
