"""Gathers and scatters. Along a dynamic dimension, positions become rows, so each is one kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import conform, make_dynamic, normal_dim, row_dim, store_as
from matchbox.masked.gathering import reread
from matchbox.masked.packing import flat_layout, flat_values, from_flat, like, narrowed
from matchbox.rules.index import stepping
from matchbox.rules.index.indexing import among_all, as_source, getitem
from matchbox.rules.index.keys import INTEGERS
from matchbox.rules.index.messages import Edges
from matchbox.rules.index.positions import in_range, per_row, row_index, rows_along
from matchbox.rules.index.selections import Index, Selection, along, fitted
from matchbox.rules.operands.broadcasting import (
    as_batch,
    broadcast_sizes,
    expanded,
    on_rows,
    same_shape,
    sizes_of,
)
from matchbox.rules.shape.reshapes import flatten
from matchbox.rules.table import decline_if, rule
from matchbox.values.base import lanes_for
from matchbox.values.layout import Layout, index_tensor
from matchbox.values.number import Number


def _check_index(x: Tensor, index: Tensor, dtypes: Any = INTEGERS) -> None:
    if isinstance(index, Number) or index.dtype not in dtypes or index.device != x.device:
        raise TypeError("The index is not a tensor of integers on the same device.")


def _corner(x: MaskedBatch, out: Layout, free: int | None = None) -> Tensor:
    """The row of `x` at the position of each row of `out`, but at 0 in dynamic dimension `free`."""

    def make() -> Tensor:
        pairs = enumerate(zip(out.sizes, x._layout.sizes, strict=True))
        if any(which != free and (own > limit).any() for which, (own, limit) in pairs):
            raise ValueError("The index is larger than the tensor.")
        coords = [0 if which == free else out.coords[which] for which in range(len(out.sizes))]
        return index_tensor(x._layout.locate(out.owners, coords), x._rows.device)

    return out.memo(("corner", x._layout, free, x._rows.device), make)


def _index_on_rows(dim: int, *tensors: Tensor) -> tuple[int, Tensor, list[MaskedBatch]]:
    """The dimension and index that do the op on rows, and `x, index, ...` stored alike."""
    _check_index(*tensors[:2])
    dim = normal_dim(dim, tensors[0].dim())
    x, index, *_ = batches = conform(list(map(as_batch, tensors)))
    if dim not in x._axes and x._layout.matches(index._layout):
        return row_dim(x, dim), index._rows, batches
    x, index, *_ = batches = conform(batches, [dim])
    # An index that was expanded over the features stays so, which spares work here and later.
    whole = index._rows
    once = whole[(slice(None), *(slice(None if step else 1) for step in whole.stride()[1:]))]
    if len(x._axes) == 1:
        return 0, rows_along(x._layout, like(index, once), False).expand_as(whole), batches
    positions = in_range(like(index, once), x._sizes()[dim], False, x._layout.total)._rows
    base = _corner(x, index._layout, x._axes.index(dim))
    return 0, row_index(x, index._layout, base, {dim: positions}).expand_as(whole), batches


def _axes(x: Tensor) -> tuple[int, ...]:
    return x._axes if isinstance(x, MaskedBatch) else ()


def _read_step(x: Tensor, dim: int, index: Tensor, entries: Any) -> MaskedBatch | None:
    """A few steps of a sequence, read at their own cost. `x` may hold more than the running."""
    if not isinstance(x, MaskedBatch) or not (dim in x._axes or dim < x._rank - 1):
        return None
    if _axes(index) or np.all(4 * index.size(dim if index.dim() > 1 else 0) > x._sizes()[dim]):
        return None
    selection = among_all(lambda x, lanes: along(x, entries(), lanes), x, lanes_for(x), (), {})
    return stepping.read(x, selection._replace(indices=tuple(i.clone() for i in selection.indices)))


def _running(x: Tensor) -> Tensor:
    return narrowed(x, lanes_for(x)) if isinstance(x, MaskedBatch) else x


@rule("gather", wide=True)
def gather_running(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Any:
    decline_if(sparse_grad)
    _check_index(x, index)
    dim = normal_dim(dim, x.dim())

    def entries() -> dict[int, Index]:
        ranges = (torch.arange(size, device=x.device) for size in index.size())
        grid = [own.view(-1, *[1] * (x.dim() - 1 - at)) for at, own in enumerate(ranges)]
        return {
            at: Index(index if at == dim else own, negative=False) for at, own in enumerate(grid)
        }

    fits = index.dim() == x.dim() and _axes(x) in ((), (dim,))
    if fits and (step := _read_step(x, dim, index, entries)) is not None:
        return step
    return gather(_running(x), dim, index)


def gather(x: Tensor, dim: int, index: Tensor) -> Any:
    if not isinstance(x, MaskedBatch) and isinstance(index, MaskedBatch) and index._axes == (dim,):
        # No copy for each example.
        return like(index, reread(x.movedim(dim, 0), index._rows, torch.gather))
    at, rows, (base, stored) = _index_on_rows(dim, x, index)
    if at == 0 and base._rows.shape[1:].numel() == 1 == rows.shape[1:].numel():
        few = Selection(
            (),
            (0,),
            (rows.flatten(),),
            (),
            True,
            stored._layout,
            stored._axes,
            stored._sizes(),
            False,
        )
        if base._rows.is_cpu and stepping.is_step(
            base, few
        ):  # Several such reads share one gradient.
            return store_as(stepping.read(base, few), _axes(index))
    return store_as(like(stored, base._rows.gather(at, rows)), _axes(index))


def _along_edges(
    name: str, rows: Tensor, index: Tensor, messages: Tensor, *args: Any, **kwargs: Any
) -> Tensor | None:
    """The op `name` along the rows, if `messages.py` has a quicker way to it."""
    fits = rows.shape[1:] == messages.shape[1:] and rows.dtype == messages.dtype and rows.is_cpu
    if not fits or (edges := Edges.of(index, messages)) is None or len(index) != len(messages):
        return None
    if name in ("scatter_add", "index_add") and not args and not kwargs:
        return edges.add_up(messages).add_(rows)
    include_self, how = kwargs.pop("include_self", True), [*args, *kwargs.values()]
    if name == "scatter_reduce" and how == ["amax"] and type(include_self) is bool:
        return edges.maxima(rows, messages, include_self)
    return None


@rule("scatter scatter_add scatter_reduce", with_op=True)
def scatter(
    op: Any, x: Tensor, dim: int, index: Tensor, src: Any = None, *args: Any, **kwargs: Any
) -> Any:
    src = kwargs.pop("value") if src is None else src
    if isinstance(src, Number):
        src = expanded(as_source(src, x), sizes_of(index), src._lanes)
    if not isinstance(src, Tensor):
        at, rows, (base, _) = _index_on_rows(dim, x, index)
    else:
        at, rows, (base, stored, source) = _index_on_rows(dim, x, index, src)
        src = source._rows
        if not source._layout.matches(stored._layout):
            src = src.index_select(0, _corner(source, stored._layout))
        if at == 0 and rows.shape == src.shape:
            out = _along_edges(op.__name__, base._rows, rows, src, *args, **kwargs)
            if out is not None:
                return store_as(like(base, out), _axes(x))
    return store_as(like(base, op(base._rows, at, rows, src, *args, **kwargs)), _axes(x))


@rule("take_along_dim")
def take_along_dim(x: Tensor, indices: Tensor, dim: int | None = None) -> Any:
    _check_index(x, indices, [torch.int64])
    lanes, x, index = lanes_for((x, indices)), as_batch(x), as_batch(indices)
    if dim is None:
        return gather(flatten(x), 0, flatten(index))
    dim = normal_dim(dim, x.dim())
    own, wanted = x._sizes(), index._sizes()
    decline_if(len(own) != len(wanted) or np.any(own[dim] == 0))
    index = like(index, index._rows % per_row(own[dim], index._layout, index._rows))
    sizes = broadcast_sizes([[*s[:dim], 1, *s[dim + 1 :]] for s in (own, wanted)])
    x = expanded(x, [*sizes[:dim], own[dim], *sizes[dim + 1 :]], lanes)
    return gather(x, dim, expanded(index, [*sizes[:dim], wanted[dim], *sizes[dim + 1 :]], lanes))


@rule("take")
def take(x: Tensor, index: Tensor) -> Any:
    _check_index(x, index, [torch.int64])
    # Autocast widens the result.
    decline_if(x.is_cpu and torch.is_autocast_enabled("cpu") and x.element_size() < 4)
    out = getitem(flatten(x) if isinstance(x, MaskedBatch) else x.flatten(), index)
    return out if index.dim() else like(out, out._rows.clone())


def _index_vector(x: Tensor, index: Tensor) -> Tensor:
    _check_index(x, index)
    if index.dim() > 1:
        raise ValueError("The index must be a vector.")
    return index if index.dim() else on_rows(index, lambda rows: rows.unsqueeze(-1))


@rule("index_select", wide=True)
def index_select(x: Tensor, dim: int, index: Tensor) -> Any:
    dim, index = normal_dim(dim, x.dim()), _index_vector(x, index)
    if (step := _read_step(x, dim, index, lambda: {dim: Index(index, negative=False)})) is not None:
        return step
    x = _running(x)
    if isinstance(x, MaskedBatch) and dim not in x._axes and not isinstance(index, MaskedBatch):
        return like(x, x._rows.index_select(row_dim(x, dim), index))
    return along(x, {dim: Index(index, negative=False)}, lanes_for((x, index))).read(x)


@rule("index_add index_copy", with_op=True)
def index_add(
    op: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, *args: Any, **kwargs: Any
) -> Any:
    dim, index = normal_dim(dim, x.dim()), _index_vector(x, index)
    sizes = sizes_of(x)
    sizes[dim] = sizes_of(index)[0]
    decline_if(not same_shape(sizes, sizes_of(source)))
    decline_if(any(isinstance(value, Tensor) for value in kwargs.values()))
    decline_if(op.__name__ == "index_copy" and index.dtype != torch.int64)
    base, source = as_batch(x), as_batch(source)
    if dim in base._axes or isinstance(index, MaskedBatch):
        base, index = make_dynamic(base, [dim]), make_dynamic(as_batch(index), [0])
        at, (index,) = 0, along(base, {dim: Index(index, negative=False)}, base._lanes).indices
    else:
        at = row_dim(base, dim)
    messages, rows = store_as(source, base._axes)._rows, None
    if at == 0:
        rows = _along_edges(op.__name__, base._rows, index, messages, *args, **kwargs)
    if rows is None:
        rows = op(base._rows, at, index, messages, *args, **kwargs)
    return store_as(like(base, rows), _axes(x))


@rule("index_fill")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Any:
    _check_index(x, index, [torch.int64])
    x = as_batch(x)
    value = as_source(value, x)
    # An index that repeats counts once in the value's gradient, unlike in an assignment.
    decline_if(value.dim() or value.requires_grad or value.dtype != x.dtype)
    selection = along(x, {normal_dim(dim, x.dim()): Index(_index_vector(x, index))}, x._lanes)
    return selection.written(x, value)


def _with_mask(x: Tensor, mask: Tensor) -> tuple[MaskedBatch, MaskedBatch]:
    """Both broadcast together."""
    _check_index(x, mask, [torch.bool])
    sizes = broadcast_sizes([sizes_of(x), sizes_of(mask)])
    x = expanded(as_batch(x), sizes, lanes_for(x))
    return x, like(x, fitted(mask, sizes, x._layout, x._axes))


@rule("masked_select")
def masked_select(x: Tensor, mask: Tensor) -> Any:
    x, mask = _with_mask(x, mask)
    return getitem(*(wrap(flat_values(t), flat_layout(t), (0,)) for t in (x, mask)))


@rule("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Any:
    x, mask = _with_mask(x, mask)
    source = as_batch(source)
    decline_if(source.dtype != x.dtype)
    own, given, flags = flat_layout(x), flat_layout(source), flat_values(mask)
    counts = flags.cumsum(0)
    earlier = torch.cat([counts.new_zeros(1), counts])[per_row(own.starts, own, counts)]
    counts = counts - earlier  # How many of its source an example has used so far.
    # One spare element is read where the mask is false. A source that runs out goes beyond it.
    index = torch.where(flags, counts - 1 + per_row(given.starts, own, counts), given.total)
    index = index.masked_fill(counts > per_row(given.counts, own, counts), given.total + 1)
    values = torch.cat([flat_values(source), source._rows.new_zeros(1)]).index_select(0, index)
    return from_flat(torch.where(flags, values, flat_values(x)), x._sizes(), x._lanes)
