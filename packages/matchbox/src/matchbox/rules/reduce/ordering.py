"""Ops that compare the elements along a dimension: extremes, sorting and order statistics."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import make_dynamic, make_static
from matchbox.masked.packing import numel
from matchbox.rules.elementwise.pointwise import nary
from matchbox.rules.reduce.segments import Lines, dims_of, each_result, joined, rows_at
from matchbox.rules.shape.dimensions import flatten, movedim, reshaped
from matchbox.rules.spellings import spelled
from matchbox.rules.table import varies
from matchbox.values.layout import Layout, index_tensor, spans
from matchbox.values.number import as_size

_WIDE = 32  # From this many elements in a row, scattering on the CPU beats padding.


def _last(dtype: torch.dtype, descending: bool) -> Any:
    """The value that comes last in this order, NaN aside."""
    if dtype == torch.bool:
        return not descending
    if dtype.is_floating_point:
        return -torch.inf if descending else torch.inf
    return torch.iinfo(dtype).min if descending else torch.iinfo(dtype).max


class _ShareAmongTies(torch.autograd.Function):
    """Gives each line's value its gradient: an equal share for each element that has the value."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, values: Tensor, lines: Lines, nan_ties: bool) -> Tensor:
        ctx.save_for_backward(rows, values)
        ctx.lines, ctx.nan_ties = copy.copy(lines), nan_ties
        ctx.lines.rows = rows.new_empty(0, *rows.shape[1:])  # Only saved tensors are freed in time.
        return values.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        rows, values = ctx.saved_tensors
        values = ctx.lines.spread(values)
        ties = rows == values
        if ctx.nan_ties:
            ties |= rows.isnan() & values.isnan()
        share = grad / ctx.lines.sum(ties.to(torch.promote_types(grad.dtype, torch.float32)))
        share = ctx.lines.spread(share.to(grad.dtype))
        # Where `amax` finds a NaN, PyTorch gives the whole line a NaN gradient.
        return share.where(ties, 0) if ctx.nan_ties else share * ties, None, None, None


def _tied(lines: Lines, find: Callable[[], Tensor], nan_ties: bool) -> Tensor:
    with torch.no_grad():
        values = find()
    if lines.rows.requires_grad and torch.is_grad_enabled():
        return _ShareAmongTies.apply(lines.rows, values, lines, nan_ties)  # type: ignore[no-any-return,no-untyped-call]
    return values


def _scatters(lines: Lines) -> bool:
    rows = lines.rows
    plain = lines.ragged and not lines.static and rows.dtype in (torch.float32, torch.float64)
    return plain and rows.is_cpu and math.prod(rows.shape[1:]) >= _WIDE


def _scatter(lines: Lines, rows: Tensor, name: str) -> Tensor:
    flat = rows.flatten(1).contiguous()
    out = flat.new_full((lines.outer.total, flat.size(1)), _last(rows.dtype, name == "amax"))
    out.scatter_reduce_(0, lines.owners[:, None].expand_as(flat), flat, name)
    return out.view(len(out), *rows.shape[1:])


def _extreme(lines: Lines, name: str, nan_ties: bool = False) -> Tensor:
    lines.require_elements()

    def find() -> Any:
        if _scatters(lines) and not lines.even:
            return _scatter(lines, lines.rows, name)
        fill = _last(lines.rows.dtype, name == "amax")
        return lines.reduce(lambda t, dims: getattr(t, name)(dims, True), fill)

    return _tied(lines, find, nan_ties) if lines.ragged or nan_ties else find()


def _position(lines: Lines, name: str) -> Tensor:
    """Where each line first has its `max` or `min`."""
    lines.require_elements()
    with torch.no_grad():
        if _scatters(lines) and lines.lengths.max(initial=0) < 2**24:
            best = _scatter(lines, lines.rows, f"a{name}")
            if not best.isnan().any():
                ties = lines.spread(best).eq_(lines.rows)
                left = lines.column("left", lambda lengths: -spans(-lengths, lengths))
                return lines.count - _scatter(lines, ties.mul_(left.to(ties.dtype)), "amax").long()  # type: ignore[no-any-return]
        # Padding comes last, so it loses a tie.
        fill = _last(lines.rows.dtype, name == "max")
        return lines.reduce(lambda t, dims: getattr(t, name)(dims[0], True).indices, fill)  # type: ignore[no-any-return]


@spelled("amax amin", generic=True)
def amax(op: Any, x: MaskedBatch, dim: Any = None, keepdim: bool = False) -> Any:
    lines = Lines(x, dims_of(x, dim))
    return lines.result(_extreme(lines, op.__name__), keepdim)


@spelled("aminmax")
def aminmax(x: MaskedBatch, *, dim: Any = None, keepdim: bool = False) -> Any:
    lines = Lines(x, dims_of(x, dim if dim is None else [dim]))
    pair = _extreme(lines, "amin"), _extreme(lines, "amax")
    return lines.result(torch.return_types.aminmax(pair), keepdim)


@spelled("max min", generic=True)
def maximum(op: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    name = op.__name__
    if not args and not kwargs:
        lines = Lines(x, dims_of(x, None))
        return lines.result(_extreme(lines, f"a{name}", nan_ties=True), False)
    if "other" in kwargs or (args and isinstance(args[0], Tensor)):
        return nary(getattr(torch, f"{name}imum"), x, *args, **kwargs)

    def along(dim: int, keepdim: bool = False) -> Any:
        lines = Lines(x, dims_of(x, [dim]))
        if not lines.ragged:
            return lines.result(op(lines.rows, lines.static[0], True), keepdim)
        position = _position(lines, name)
        values = lines.rows.gather(0, position + lines.starts)
        return lines.result(getattr(torch.return_types, name)((values, position)), keepdim)

    return along(*args, **kwargs)


@spelled("argmax argmin", generic=True)
def argmax(op: Any, x: MaskedBatch, dim: Any = None, keepdim: bool = False) -> Any:
    if dim is None:
        position = argmax(op, flatten(x), 0)
        kept = keepdim is True and position is not NotImplemented
        return reshaped(position, [1] * x.dim()) if kept else position
    lines = Lines(x, dims_of(x, [dim]))
    if not lines.ragged:
        return lines.result(op(lines.rows, lines.static[0], True), keepdim)
    if x.dtype == torch.bool:
        return NotImplemented
    return lines.result(_position(lines, op.__name__[3:]), keepdim)


@spelled("sort argsort", generic=True)
def sort(
    op: Any, x: MaskedBatch, dim: int = -1, descending: bool = False, *, stable: Any = False
) -> Any:
    if not isinstance(stable, (bool, type(None))):
        return NotImplemented
    lines = Lines(x, dims_of(x, [dim]))
    # A stable sort keeps padding behind the real values that equal it. NaN is the largest.
    fill = torch.nan if x.is_floating_point() and not descending else _last(x.dtype, descending)
    keys = lines.lengths if lines.ragged and not stable else None  # Ties depend on the length.
    options = {"descending": descending, "stable": bool(stable)}
    return lines.scan(lambda t, dim: op(t, dim=dim, **options), fill, keys)


@spelled("msort")
def msort(x: MaskedBatch) -> Any:
    return sort(torch.sort, x, 0).values


# The ops below have no neutral value, or break ties in a way that depends on the length.
# So lines of one length run together, with no padding.


def _unpadded(lines: Lines, op: Callable[[Tensor, int], Any]) -> Any:
    lines.require_elements()
    keys = lines.lengths if lines.ragged else None
    return lines.reduce(lambda t, dims: op(t, dims[0]), 0, keys)


@spelled("median nanmedian", generic=True)
def median(op: Any, x: MaskedBatch, *args: Any, **kwargs: Any) -> Any:
    def along(dim: int, keepdim: bool = False) -> Any:
        lines = Lines(x, dims_of(x, [dim]))
        return lines.result(_unpadded(lines, lambda t, dim: op(t, dim, True)), keepdim)

    if args or kwargs:
        return along(*args, **kwargs)
    lines = Lines(flatten(x), [0])
    rows = _tied(lines, lambda: _unpadded(lines, lambda t, dim: op(t, dim, True).values), True)
    return lines.result(rows, False)


@spelled("mode")
def mode(x: MaskedBatch, dim: int = -1, keepdim: bool = False) -> Any:
    lines = Lines(x, dims_of(x, [dim]))
    return lines.result(_unpadded(lines, lambda t, dim: t.mode(dim, True)), keepdim)


@spelled("kthvalue")
def kthvalue(x: MaskedBatch, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    dims = dims_of(x, [dim])
    lines = Lines(x if isinstance(k, int) else make_dynamic(x, dims), dims)
    if not lines.ragged:
        return lines.result(lines.rows.kthvalue(k, lines.static[0], True), keepdim)
    results = _with_counts(lines, k, lambda t, k: t.kthvalue(k, 1, True))[0]
    rows = joined(results, lambda parts: rows_at(torch.cat(list(parts)), lines.places).squeeze(1))
    return lines.result(rows, keepdim)


@spelled("quantile nanquantile", generic=True)
def quantile(
    op: Any, x: MaskedBatch, q: Any, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    if varies(q) or not np.all(numel(x._sizes())):
        return NotImplemented
    many = isinstance(q, Tensor) and q.dim() > 0
    source = flatten(x) if dim is None else x
    lines = Lines(source, dims_of(source, [0 if dim is None else dim]))

    def run(tensor: Tensor, dim: int) -> Any:
        out = op(tensor, q, dim, True, **options)
        return out.movedim(0, -1) if many else out

    out = lines.result(_unpadded(lines, run), keepdim and dim is not None)
    out = movedim(out, -1, 0) if many else out
    return reshaped(out, [*out._sizes(), *[1] * x.dim()]) if keepdim and dim is None else out


def _with_counts(lines: Lines, k: Any, op: Callable[[Tensor, int], Any]) -> tuple[list[Any], Any]:
    """Run `op(group, k)` on groups of one length and one `k`."""
    counts = np.full(len(lines.lengths), as_size(k))
    pieces = lines.pad(0, counts)
    pairs = zip(pieces, lines.members, strict=True)
    return [op(piece, int(counts[members[0]])) for piece, members in pairs], counts


def keep_some(x: MaskedBatch, k: Any, dim: int, op: Callable[[Tensor, int, int], Any]) -> Any:
    """Run `op(tensor, k, dim)`, which leaves `k` elements along `dim`."""
    dims = dims_of(x, [dim])
    lines = Lines(make_dynamic(x, dims) if varies(k) else x, dims)
    if not lines.ragged:
        return each_result(op(lines.rows, as_size(k), lines.static[0]), lines.restore)  # type: ignore[arg-type]
    results, counts = _with_counts(lines, k, lambda t, k: op(t, k, 1))
    outer, examples = lines.outer, np.concatenate(lines.members)
    layout = Layout.of(x._lanes, [*outer.sizes, counts])
    order = index_tensor(
        np.argsort(spans(layout.starts[examples], layout.counts[examples])), x.device
    )

    def join(parts: Any) -> MaskedBatch:
        out = lines.restore(
            rows_at(torch.cat([part.flatten(0, 1) for part in parts]), order), layout
        )
        return out if varies(k) else make_static(out, dims[0])

    return joined(results, join)


@spelled("topk")
def topk(x: MaskedBatch, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    if not x.dim():
        return NotImplemented
    return keep_some(x, k, dim, lambda t, k, dim: t.topk(k, dim, largest, sorted))
