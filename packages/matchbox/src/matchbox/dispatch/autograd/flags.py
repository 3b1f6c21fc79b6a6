"""What autograd says about each example. PyTorch's own code gets one answer for the batch."""

import os
from collections.abc import Callable
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import PACKAGE, is_library, refusal
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.axes import store_as
from matchbox.masked.packing import like, shared
from matchbox.merge import merge, merge_tensors
from matchbox.mutation import writes
from matchbox.rules.operands.broadcasting import same_shape, sizes_of
from matchbox.state.lanes import Lanes, running
from matchbox.state.speculation import forbid
from matchbox.tracking import identity, strides
from matchbox.values.base import PerExample, lanes_for, narrow

# These read attributes on the user's behalf.
_AGENTS = (PACKAGE + "flow" + os.sep, PACKAGE + os.path.join("dispatch", "router.py"))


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


def gradient_rows(gradient: Any, x: MaskedBatch, lanes: Lanes) -> Tensor:
    """Rows like those of `x`, in which `lanes` have `gradient` and the others keep theirs."""
    gradient = narrow(gradient, lanes)
    if isinstance(gradient, PerExample) and not isinstance(gradient, MaskedBatch):
        raise refusal("A gradient must be a tensor for every example, or None for every example.")
    given, needed = sizes_of(gradient), x._narrow(lanes)._sizes()
    if not same_shape(given, needed):
        raise RuntimeError("A gradient must have the shape of its tensor, in each example.")
    batch = shared(gradient, lanes)
    if lanes != x._lanes:
        batch = merge_tensors([(lanes, batch), (x._lanes - lanes, x)], x._lanes)
    return store_as(batch, x._axes)._rows


def _get_gradient(x: MaskedBatch) -> MaskedBatch | None:
    """`x.grad`, with zeros for the examples that have none."""
    with private.unobserved():
        rows, known = x._rows.grad, vars(x).get("_gradient")
        if rows is None:
            known = None
        elif known is None or known._rows is not rows:
            known = wrap(rows, x._layout, x._axes)
            vars(known)["_is_gradient"] = True
            if x._permuted:
                strides.note(known, torch.empty_like, (x,), {})
            if x._rows.is_leaf and x._rows.requires_grad:
                writes.follow_passes(known, x._rows)
    vars(x)["_gradient"] = known
    return known


def set_gradient(x: MaskedBatch, value: Tensor | None) -> None:
    for lanes, own in identity.originals(x, x._running()):
        old = _get_gradient(own)
        if value is old:
            continue
        with private.unobserved():
            if lanes == own._lanes:
                rows = None if value is None else gradient_rows(value, own, lanes).clone()
                own._rows.grad = rows
            else:
                _set_part(own, old, value, lanes)
        _get_gradient(own)  # Lets go of the old one.


def _set_part(x: MaskedBatch, old: MaskedBatch | None, value: Any, lanes: Lanes) -> None:
    """Zeros stand for the gradient of an example that has none."""
    zeros = like(x, torch.zeros_like(x._rows))
    users = 0 if old is None else unused.contributors(x._rows, old._rows)
    users = users & ~lanes.bits if value is None else users | lanes.bits
    rows = gradient_rows(zeros if value is None else value, zeros if old is None else old, lanes)
    x._rows.grad = rows.clone()
    unused.set_contributors(x._rows, users)


def clear(x: MaskedBatch, set_to_none: bool) -> None:
    """`zero_grad()` for one batch."""
    if set_to_none:
        set_gradient(x, None)
        return
    for lanes, own in identity.originals(x, x._running()):
        if (old := _get_gradient(own)) is not None:
            with running(lanes), torch.no_grad():
                old.zero_()


# Each flag's value for the whole batch, and how each example's own follows from that.
_FLAGS: dict[str, tuple[Callable[[MaskedBatch], Any], Callable[..., Any]]] = {
    "requires_grad": (lambda x: x._rows.requires_grad, _requires_grad),
    "is_leaf": (lambda x: x._rows.is_leaf, _at_leaves(True)),
    "grad_fn": (lambda x: x._node or x._rows.grad_fn, _at_leaves(None)),
    "grad": (_get_gradient, _grad),
}


def read(x: MaskedBatch, name: str, reader: FrameType) -> Any:
    whole, for_each = _FLAGS[name]
    filename = reader.f_code.co_filename
    if is_library(filename) and not filename.startswith(_AGENTS):
        value = whole(x)
        if name == "grad":
            _check_optimizer(x, value, reader)
        return value
    forbid(f"reads {name}", forks_only=True)
    lanes = lanes_for(x)
    if lanes.total != x._lanes.total or not (lanes := lanes & x._lanes):
        return whole(x)
    return merge(
        [
            (part, for_each(y, part, whole(y)) if isinstance(y, MaskedBatch) else getattr(y, name))
            for part, y in identity.originals(x, lanes)
        ]
    )
