"""Views whose rows are PyTorch's own view of their parent's rows, such as `x[0]` or `x[..., :8]`.

Such a *window* costs nothing to make, so a loop may make one at each step. A small read or write
through it goes straight to the batch that has the rows.
"""

from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.rules.index.selections import Selection
from matchbox.rules.table import VIEWS, named
from matchbox.tracking import aliases, strides

MAY_COPY = {*named("reshape reshape_as flatten ravel contiguous"), Tensor.to}
BY_STRIDES = set(named("as_strided"))  # What they show depends on their parent's strides.
OVERLAPPING = {*named("expand expand_as broadcast_to unfold"), *BY_STRIDES}
_NO_WINDOWS = {*OVERLAPPING, *named("detach")}
_TURNS = {*named("transpose swapaxes swapdims permute movedim t unsqueeze"), Tensor.mT.__get__}  # type: ignore[attr-defined]
_SQUEEZE = set(named("squeeze"))


def needs_no_narrowing(func: Any, x: MaskedBatch, args: tuple[Any, ...]) -> bool:
    """Whether an op gives a window for all examples. That is less work than for some."""
    if func in _SQUEEZE:
        return len(args) == 2 and type(args[1]) is int and args[1] == 0 and 0 not in x._axes
    return func in _TURNS and len(x._axes) < 2 and all(type(dim) is int for dim in args[1:])


def is_window(view: MaskedBatch) -> bool:
    origin = view._origin
    if origin is None or view._plain is not None or origin.func in _NO_WINDOWS:
        return False
    parent, func = origin.parent, origin.func
    if func not in VIEWS or view._layout is not parent._layout or "_rows" not in vars(view):
        return False
    if func in MAY_COPY and (origin.kwargs or not strides.is_contiguous(parent)):
        return False
    rows, whole = view._rows, parent._rows
    return (
        origin.grad_enabled == torch.is_grad_enabled()
        and rows.dtype is whole.dtype
        and not rows.is_complex()
        and rows.requires_grad == whole.requires_grad
        and private.is_view_of(rows, whole)
        and not private.is_hooked(rows)
    )


def lift(x: MaskedBatch, selection: Selection) -> tuple[list[MaskedBatch], Selection]:
    """`x` and the batches that it is a window on, and the same selection from the last of them."""
    chain = [x]
    while is_window(chain[-1]):
        chain.append(chain[-1]._origin.parent)
    while len(chain) > 1 and not chain[-1]._rows.is_contiguous():
        chain.pop()
    if len(chain) == 1 or selection.window or private.has_tangents():
        return [x], selection
    rows = x._rows
    offset = int(rows.storage_offset() - chain[-1]._rows.storage_offset())
    return chain, selection._replace(window=(rows.shape, rows.stride(), offset))


def below(x: MaskedBatch) -> list[MaskedBatch]:
    """The live windows on `x` and on those in turn, parents first."""
    found = [x]
    for parent in found:
        found += filter(is_window, aliases.views_of(parent))
    return found[1:]
