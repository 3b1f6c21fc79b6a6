"""Read or write a few positions at the cost of those alone, as a loop over `x[:, t]` must.

Autograd's own ops would give each step a gradient of the whole batch's size. Here the steps hang on
an empty *token* instead, and add to one sum, which the token's node hands on once they are done.
"""

import math
import sys
import weakref
from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.rules.index import windows
from matchbox.rules.index.selections import Selection

FEW = 2**16  # Up to this many elements, a whole gradient costs less than the Python here.
_SPARE = "_spare"  # Marks a gradient that only the write which gets it can see.


def is_step(x: MaskedBatch, selection: Selection) -> bool:
    """Whether a selection is small. Sizes alone decide, since a checkpoint must choose the same."""
    static = math.prod([size for size in selection.sizes if type(size) is int])
    return is_part(x._rows, selection.layout.total * static)


def is_part(rows: Tensor, count: int) -> bool:
    """`is_step` for a selection of so many elements."""
    return 4 * count <= rows.numel() and private.base_of(rows).numel() > FEW


def read(x: MaskedBatch, selection: Selection) -> MaskedBatch:
    """A copy, which does not stand in the way of the next write as a view of the rows would."""
    rows = x._rows
    if not (rows.requires_grad and torch.is_grad_enabled()):
        part = _copy(rows, selection)
    elif private.has_tangents():
        unused.watch(rows)
        part = _copy(rows, selection)
    else:
        token, (chain, lifted) = _token(x), windows.lift(x, selection)
        if len(chain) == 1:
            part = unused.moving(_read(token, (rows, selection), None, None))
        else:  # The next step's window may be a new one, so the sum is kept where the rows are.
            base: Any = _token(chain[-1])
            token.grad_fn.optional = base.grad_fn.optional = True  # type: ignore[union-attr]
            passed = [view._rows.grad_fn for view in chain[:-1]]
            part = unused.moving(_read(token, (rows, selection), base, (passed, lifted)))
    return wrap(part, selection.layout, selection.axes)


def written(x: MaskedBatch, selection: Selection, new: Tensor) -> Tensor:
    """The rows of `x` with `new` in them. They take over its memory if nothing else can see it."""
    if not _is_private(x):
        rows = x._rows.clone(memory_format=torch.contiguous_format)
        x = wrap(rows, x._layout, x._axes)
    rows = x._rows
    needed = torch.is_grad_enabled() and (rows.requires_grad or new.requires_grad)
    if not needed or private.has_tangents():
        selection.put(rows, new)
    else:
        token = _token(x) if rows.requires_grad else None
        if token is not None and not private.is_hooked(rows):
            token.grad_fn.spare = hasattr(rows.grad_fn, "writes")  # type: ignore[union-attr]
        rows = unused.moving(_write(token, new, (rows.detach(), selection)))
    unused.label(rows, x._layout)
    return rows


def _is_private(x: MaskedBatch) -> bool:
    """Whether nothing but `x` can see its rows: no other batch, view, graph or NumPy array."""
    alone = sys.getrefcount(x._rows) == 2  # The attribute, and this call's argument.
    rows: Tensor = x._rows
    return (
        alone
        and not private.is_transforming()
        and rows.is_contiguous()
        and rows.is_inference() == torch.is_inference_mode_enabled()
        and rows.untyped_storage().resizable()
        and private.are_sole_owners([rows])
    )


def _copy(rows: Tensor, selection: Selection) -> Tensor:
    part = selection.take(rows)
    return part if selection.indices else part.clone(memory_format=torch.contiguous_format)


def _token(x: MaskedBatch) -> Tensor:
    rows = x._rows
    source, token = vars(x).get("_token", (None, None))
    if source is None or source() is not rows or token.grad_fn.version != private.version(rows):
        token = unused.moving(_open(rows, x._lanes.bits))
        vars(x)["_token"] = weakref.ref(rows), token
    return token  # type: ignore[no-any-return]


class _Token(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, bits: int) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.shape, ctx.version, ctx.bits, ctx.spare = rows.shape, private.version(rows), bits, False
        ctx.optional = False  # Whether the steps may add to another token's sum instead.
        ctx.sums = {}  # By backward pass: the gradient so far, and the examples that have one.
        return rows.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor | None) -> Any:
        total, bits = ctx.sums.pop(private.running_pass(), (None, 0))
        if bits != ctx.bits and not (total is None and ctx.optional):
            unused.suspect_idle()
        if total is not None and ctx.spare:
            vars(total)[_SPARE] = True
        return total, None


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, token: Tensor, source: tuple[Tensor, Selection], base: Any, way: Any
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.token, ctx.selection = token.grad_fn, source[1]
        ctx.shortcut = way and (base.grad_fn, *way)
        return _copy(*source)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None, None
        token, selection = ctx.token, ctx.selection
        if ctx.shortcut and not any(map(unused.is_followed, ctx.shortcut[1])):
            token, _, selection = ctx.shortcut
        sums, key = token.sums, private.running_pass()
        total, bits = sums.get(key) or (gradient.new_zeros(token.shape), 0)
        selection.put(total, gradient.to_dense(), accumulate=True)
        sums[key] = total, bits | selection.layout.lanes.bits
        empty = gradient.new_empty(0)
        return (empty, None, None, None) if token is ctx.token else (None, None, empty, None)


class _Write(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Any, new: Tensor, target: tuple[Tensor, Selection]) -> Tensor:
        ctx.set_materialize_grads(False)
        rows, ctx.selection = target
        ctx.token, ctx.writes = None if token is None else token.grad_fn, True
        ctx.selection.put(rows, new)
        return rows

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        if gradient is None:
            return None, None, None
        spare, gradient = vars(gradient).pop(_SPARE, False), gradient.to_dense()
        if ctx.selection.window and not gradient.is_contiguous():
            spare, gradient = True, gradient.contiguous()
        part = _copy(gradient, ctx.selection) if ctx.needs_input_grad[1] else None
        if ctx.token is None:
            return None, part, None
        total = gradient if spare else gradient.clone(memory_format=torch.contiguous_format)
        ctx.selection.put(total, total.new_zeros(()))
        sums, key = ctx.token.sums, private.running_pass()
        sums[key] = total.add_(sums[key][0]) if key in sums else total, ctx.token.bits
        return total.new_empty(0), part, None


_open, _read, _write = map(private.direct_apply, (_Token, _Read, _Write))
