"""Sorting, and the order statistics: median, mode, quantiles and the top k."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import make_dynamic, make_static
from matchbox.masked.packing import numel
from matchbox.rules.reduce.extremes import last_in_order, shared_among_ties
from matchbox.rules.reduce.segments import Segments, dims_of, each_result, joined, reduced, rows_at
from matchbox.rules.shape.dimensions import movedim
from matchbox.rules.shape.reshapes import flatten, reshaped
from matchbox.rules.table import decline_if, rule, varies
from matchbox.values.layout import Layout, Size, index_tensor, spans
from matchbox.values.number import as_size


@rule("sort argsort", with_op=True)
def sort(
    op: Any, x: MaskedBatch, dim: int = -1, descending: bool = False, *, stable: Any = False
) -> Any:
    decline_if(not isinstance(stable, (bool, type(None))))
    segments = Segments(x, [dim])
    # A stable sort keeps padding behind the real values that equal it. NaN is the largest.
    nan_is_last = x.is_floating_point() and not descending
    fill = torch.nan if nan_is_last else last_in_order(x.dtype, descending)
    options = {"descending": descending, "stable": bool(stable)}
    # In an unstable sort, the order of ties depends on the length.
    return segments.scan(lambda t, dim: op(t, dim=dim, **options), fill if stable else None)


@rule("msort")
def msort(x: MaskedBatch) -> Any:
    return sort(torch.sort, x, 0).values


# The ops below have no neutral value, or break ties in a way that depends on the length.
# So segments of one length run together, with no padding.


@rule("median nanmedian", with_op=True)
def median(op: Any, x: MaskedBatch, *args: Any, **kwargs: Any) -> Any:
    def along(dim: int, keepdim: bool = False) -> Any:
        return reduced(x, [dim], keepdim, lambda t, dims: op(t, dims[0], True), None)

    if args or kwargs:
        return along(*args, **kwargs)
    segments = Segments(flatten(x), [0])
    segments.require_elements()
    find = partial(segments.reduce, lambda t, dims: op(t, dims[0], True).values, None)
    return segments.result(shared_among_ties(segments, find, True), False)


@rule("mode")
def mode(x: MaskedBatch, dim: int = -1, keepdim: bool = False) -> Any:
    return reduced(x, [dim], keepdim, lambda t, dims: t.mode(dims[0], True), None)


@rule("kthvalue")
def kthvalue(x: MaskedBatch, k: Any, dim: int = -1, keepdim: bool = False) -> Any:
    segments = Segments(x if isinstance(k, int) else make_dynamic(x, dims_of(x, [dim])), [dim])
    if not segments.ragged:
        return segments.result(segments.rows.kthvalue(k, segments.static[0], True), keepdim)
    results = _with_counts(segments, as_size(k), lambda t, k: t.kthvalue(k, 1, True))
    rows = joined(results, lambda parts: rows_at(torch.cat(parts), segments.places).squeeze(1))
    return segments.result(rows, keepdim)


@rule("quantile nanquantile", with_op=True)
def quantile(
    op: Any, x: MaskedBatch, q: Any, dim: Any = None, keepdim: bool = False, **options: Any
) -> Any:
    decline_if(varies(q) or not np.all(numel(x._sizes())))
    many = isinstance(q, Tensor) and q.dim() > 0

    def run(tensor: Tensor, dims: list[int]) -> Any:
        out = op(tensor, q, dims[0], True, **options)
        return out.movedim(0, -1) if many else out

    source, along = (flatten(x), 0) if dim is None else (x, dim)
    out = reduced(source, [along], keepdim and dim is not None, run, None)
    out = movedim(out, -1, 0) if many else out
    return reshaped(out, [*out._sizes(), *[1] * x.dim()]) if keepdim and dim is None else out


def _with_counts(segments: Segments, k: Size, op: Callable[[Tensor, int], Any]) -> list[Any]:
    """Run `op(group, k)` on groups of one length and one `k`."""
    counts = np.full(len(segments.lengths), k)
    pieces = segments.pad(None, counts)
    pairs = zip(pieces, segments.members, strict=True)
    return [op(piece, int(counts[members[0]])) for piece, members in pairs]


def keep_k(x: MaskedBatch, k: Any, dim: int, op: Callable[[Tensor, int, int], Any]) -> Any:
    """Run `op(tensor, k, dim)`, which leaves `k` elements along `dim`."""
    segments = Segments(make_dynamic(x, dims_of(x, [dim])) if varies(k) else x, [dim])
    if not segments.ragged:
        return each_result(op(segments.rows, as_size(k), segments.static[0]), segments.restore)  # type: ignore[arg-type]
    out = resized_lines(segments, as_size(k), as_size(k), lambda t, k: op(t, k, 1))
    return out if varies(k) else each_result(out, lambda own: make_static(own, segments.dims[0]))


def resized_lines(segments: Segments, k: Size, new: Size, op: Callable[[Tensor, int], Any]) -> Any:
    """Run `op(group, k)` on groups of one length and one `k`. It gives lines of `new` elements."""
    results = _with_counts(segments, k, op)
    outer, examples = segments.outer, np.concatenate(segments.members)
    layout = Layout.of(outer.lanes, [*outer.sizes, np.full(outer.lanes.count, new)])
    places = spans(layout.starts[examples], layout.counts[examples])
    order = index_tensor(np.argsort(places), segments.rows.device)

    def join(parts: Any) -> MaskedBatch:
        rows = rows_at(torch.cat([part.flatten(0, 1) for part in parts]), order)
        return segments.restore(rows, layout)

    return joined(results, join)


@rule("topk")
def topk(x: MaskedBatch, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    decline_if(not x.dim())
    return keep_k(x, k, dim, lambda t, k, dim: t.topk(k, dim, largest, sorted))
