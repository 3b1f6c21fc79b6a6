"""Maxima and minima, and where they lie."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.masked.axes import normal_dim
from matchbox.rules.elementwise.pointwise import nary
from matchbox.rules.index.gathers import gather
from matchbox.rules.operands.size_groups import SizeGroups
from matchbox.rules.reduce.segments import Segments
from matchbox.rules.shape.dimensions import squeeze
from matchbox.rules.shape.reshapes import flatten, reshaped
from matchbox.rules.table import UncoveredError, decline_if, rule
from matchbox.values.layout import has_large_blocks, spans

_SCATTER_WIDTH = 32  # From this many elements in a row, scattering on the CPU beats padding.


def last_in_order(dtype: torch.dtype, descending: bool) -> Any:
    """The value that comes last in this order, NaN aside."""
    if dtype == torch.bool:
        return not descending
    if dtype.is_floating_point:
        return -torch.inf if descending else torch.inf
    return torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max


class _ShareAmongTies(torch.autograd.Function):
    """Shares the gradient of a segment's value equally among the elements that have the value."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, values: Tensor, segments: Segments, nan_ties: bool) -> Any:
        ctx.save_for_backward(rows, values)
        ctx.segments, ctx.nan_ties = copy.copy(segments), nan_ties
        # The copy must not hold the rows, since a backward pass frees only saved tensors.
        ctx.segments.rows = rows.new_empty(0, *rows.shape[1:])
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, values = ctx.saved_tensors
        values = ctx.segments.spread(values)
        ties = rows == values
        if ctx.nan_ties:
            ties |= rows.isnan() & values.isnan()
        share = grad / ctx.segments.sum(ties.to(torch.promote_types(grad.dtype, torch.float32)))
        share = ctx.segments.spread(share.to(grad.dtype))
        # Where `amax` finds a NaN, PyTorch gives the whole segment a NaN gradient.
        return share.where(ties, 0) if ctx.nan_ties else share * ties, None, None, None


def shared_among_ties(segments: Segments, find: Callable[[], Tensor], nan_ties: bool) -> Tensor:
    with torch.no_grad():
        values = find()
    if segments.rows.requires_grad and torch.is_grad_enabled():
        return _ShareAmongTies.apply(segments.rows, values, segments, nan_ties)  # type: ignore[no-any-return,no-untyped-call]
    return values


def _should_scatter(segments: Segments) -> bool:
    rows = segments.rows
    plain = segments.ragged and not segments.static and rows.dtype in (torch.float32, torch.float64)
    return plain and rows.is_cpu and math.prod(rows.shape[1:]) >= _SCATTER_WIDTH


def _scatter(segments: Segments, rows: Tensor, name: str) -> Tensor:
    flat, fill = rows.flatten(1).contiguous(), last_in_order(rows.dtype, name == "amax")
    out = flat.new_full((segments.outer.total, flat.size(1)), fill)
    out.scatter_reduce_(0, segments.owners[:, None].expand_as(flat), flat, name)
    return out.view(len(out), *rows.shape[1:])


def _extreme(segments: Segments, name: str, nan_ties: bool = False) -> Tensor:
    segments.require_elements()

    def find() -> Any:
        if _should_scatter(segments) and not segments.even:
            return _scatter(segments, segments.rows, name)
        fill = last_in_order(segments.rows.dtype, name == "amax")
        return segments.reduce(lambda t, dims: getattr(t, name)(dims, True), fill)

    return shared_among_ties(segments, find, nan_ties) if segments.ragged or nan_ties else find()


def _position(segments: Segments, name: str) -> Tensor:
    """Where each segment first has its `max` or `min`."""
    segments.require_elements()
    with torch.no_grad():
        if _should_scatter(segments) and segments.lengths.max(initial=0) < 2**24:
            best = _scatter(segments, segments.rows, f"a{name}")
            if not best.isnan().any():
                ties = segments.spread(best).eq_(segments.rows)
                left = segments.column("left", lambda lengths: -spans(-lengths, lengths))
                from_end = _scatter(segments, ties.mul_(left.to(ties.dtype)), "amax")
                return segments.count - from_end.long()  # type: ignore[no-any-return]
        # Padding comes last, so it loses a tie.
        fill = last_in_order(segments.rows.dtype, name == "max")
        return segments.reduce(lambda t, dims: getattr(t, name)(dims[0], True).indices, fill)  # type: ignore[no-any-return]


def _position_in_blocks(x: MaskedBatch, dim: int, name: str) -> MaskedBatch:
    """`_position` for large examples with several dynamic dimensions, which are not transposed."""
    sizes = x._sizes()
    decline_if(not np.all(sizes[dim]))
    groups = SizeGroups.of(x._lanes, sizes, 1, x.device)
    with torch.no_grad():
        pieces = groups.pad(x, last_in_order(x.dtype, name == "max"))
        found = [_first_extreme(piece.detach(), dim + 1, name) for piece in pieces]
    return groups.unpad(found, [*sizes[:dim], 1, *sizes[dim + 1 :]])


def _first_extreme(x: Tensor, dim: int, name: str) -> Tensor:
    """`argmax` or `argmin`. Along the last dimension, NumPy's is ten times as fast."""
    if x.dtype in (torch.float32, torch.float64) and private.is_readable(x):
        return torch.from_numpy(getattr(x.numpy(), f"arg{name}")(dim, keepdims=True))
    return getattr(x, name)(dim, True).indices  # type: ignore[no-any-return]


def _is_in_blocks(x: MaskedBatch, dim: int) -> bool:
    several = len(x._axes) > 1 and normal_dim(dim, x._rank) in x._axes
    return several and has_large_blocks(x._layout, x.device)


@rule("amax amin", with_op=True)
def amax(op: Any, x: MaskedBatch, dim: Any = None, keepdim: bool = False) -> Any:
    segments = Segments(x, dim)
    return segments.result(_extreme(segments, op.__name__), keepdim)


@rule("aminmax")
def aminmax(x: MaskedBatch, *, dim: Any = None, keepdim: bool = False) -> Any:
    segments = Segments(x, dim if dim is None else [dim])
    pair = _extreme(segments, "amin"), _extreme(segments, "amax")
    return segments.result(torch.return_types.aminmax(pair), keepdim)


@rule("max min", with_op=True)
def maximum(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    name = op.__name__
    if not args and not kwargs:
        segments = Segments(x, None)
        return segments.result(_extreme(segments, f"a{name}", nan_ties=True), False)
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return nary(getattr(torch, f"{name}imum"), x, *args, **kwargs)

    def along(dim: int, keepdim: bool = False) -> Any:
        if _is_in_blocks(x, dim) and type(keepdim) is bool:
            index = _position_in_blocks(x, dim := dim % x._rank, name)
            pair = gather(x, dim, index), index
            kept = pair if keepdim else [squeeze(own, dim) for own in pair]
            return getattr(torch.return_types, name)(kept)
        segments = Segments(x, [dim])
        if not segments.ragged:
            return segments.result(op(segments.rows, segments.static[0], True), keepdim)
        position = _position(segments, name)
        values = segments.rows.gather(0, position + segments.starts)
        return segments.result(getattr(torch.return_types, name)((values, position)), keepdim)

    return along(*args, **kwargs)


@rule("argmax argmin", with_op=True)
def argmax(op: Any, x: MaskedBatch, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        position = argmax(op, flatten(x), 0)
        return reshaped(position, [1] * x.dim()) if keepdim is True else position
    if _is_in_blocks(x, dim) and x.dtype != torch.bool and type(keepdim) is bool:
        index = _position_in_blocks(x, dim % x._rank, op.__name__[3:])
        return index if keepdim else squeeze(index, dim)
    segments = Segments(x, [dim])
    if not segments.ragged:
        return segments.result(op(segments.rows, segments.static[0], True), keepdim)
    if x.dtype == torch.bool:
        raise UncoveredError
    return segments.result(_position(segments, op.__name__[3:]), keepdim)
