"""`unbind`, `split` and their relatives. Different numbers of pieces make an `UnevenList`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.axes import make_dynamic, normal_dim, row_dim
from matchbox.masked.packing import like
from matchbox.rules.index.indexing import getitem
from matchbox.rules.index.selections import WHOLE
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.operands.reordering import Reordering
from matchbox.rules.operands.sizes import host_bound
from matchbox.rules.shape.dimensions import without
from matchbox.rules.table import decline_if, rule
from matchbox.state.lanes import Ints
from matchbox.values.base import find
from matchbox.values.layout import Layout
from matchbox.values.lists import Entries, UnevenList
from matchbox.values.number import Number, as_size


def rows_by_label(x: MaskedBatch, labels: Ints, count: int) -> list[Tensor]:
    """The rows with each label. One gather and one split keep the backward pass linear.

    Neither saves a tensor, so there can be a backward pass for each piece, as in the loop.
    """
    counts = np.bincount(labels, minlength=count).tolist()
    unused.watch(x._rows)  # The pieces that are used may all belong to the longer examples.
    rows = Reordering.sorting(labels.argsort(kind="stable"), x._rows.device)(x._rows)
    return list(rows.split_with_sizes(counts))


def _pieces(x: MaskedBatch, entries: Entries) -> Any:
    if all(lanes is x._lanes for lanes, _ in entries):
        return tuple(piece for _, piece in entries)
    return UnevenList(entries, x._lanes)._as(tuple)


@rule("unbind", view=True)
def unbind(x: MaskedBatch, dim: int = 0) -> Any:
    dim = normal_dim(dim, x.dim())
    if dim not in x._axes:
        return tuple(without(x, rows, [dim]) for rows in x._rows.unbind(row_dim(x, dim)))
    which = x._axes.index(dim)
    lengths, positions = x._layout.sizes[which], x._layout.coords[which]
    others = [size for i, size in enumerate(x._layout.sizes) if i != which]
    axes = tuple(axis - (axis > dim) for axis in x._axes if axis != dim)
    ends = {0, *lengths.tolist()}
    entries = []
    for step, rows in enumerate(rows_by_label(x, positions, lengths.max(initial=0))):
        if step in ends:
            alive = lengths > step
            layout = Layout.of(x._lanes.where(alive), [size[alive] for size in others])
        entries.append((layout.lanes, wrap(rows, layout, axes)))
    return _pieces(x, entries)


def _cut(x: MaskedBatch, dim: int, lengths: Ints, counts: Any) -> Any:
    """Cut example `i` into `counts[i]` pieces, whose lengths begin `lengths[i]`."""
    x = make_dynamic(x, [dim])
    which, sizes, most = x._axes.index(dim), list(x._layout.sizes), lengths.shape[1]
    if (lengths < 0).any() or (lengths.sum(1) != sizes[which]).any():
        raise ValueError("The pieces do not add up to the whole.")
    labels = np.repeat(np.tile(np.arange(most), len(lengths)), lengths.ravel())
    line = Layout.of(x._lanes, [sizes[which]])
    labels = labels[line.locate(x._layout.owners, [x._layout.coords[which]])]
    entries = []
    for piece, rows in enumerate(rows_by_label(x, labels, most)):
        alive = np.full(len(lengths), counts) > piece
        sizes[which] = lengths[:, piece]
        layout = Layout.of(x._lanes.where(alive), [size[alive] for size in sizes])
        entries.append((layout.lanes, wrap(rows, layout, x._axes)))
    return _pieces(x, entries)


def _cut_evenly(x: MaskedBatch, dim: int, length: Any, counts: Any) -> Any:
    size, length = (np.full(x._lanes.count, n)[:, None] for n in (x._sizes()[dim], length))
    return _cut(x, dim, np.clip(size - length * np.arange(np.max(counts)), 0, length), counts)


def _split_rows(op: Any, x: Tensor, parts: Any, dim: int) -> Any:
    """The pieces, if the rows can be split as they are."""
    if not isinstance(x, MaskedBatch) or dim in x._axes:
        return None
    if type(parts) is not int and (isinstance(parts, Tensor) or find(parts) is not None):
        return None
    return tuple([like(x, rows) for rows in op(x._rows, parts, row_dim(x, dim))])


@rule("split split_with_sizes", view=True, with_op=True)
def split(op: Any, x: Tensor, split_sizes: Any, dim: int = 0) -> Any:
    dim = normal_dim(dim, x.dim())
    if pieces := _split_rows(op, x, split_sizes, dim):
        return pieces
    x = as_batch(x)
    if isinstance(split_sizes, (tuple, list)):
        lengths = [np.full(x._lanes.count, host_bound(size)) for size in split_sizes]
        return _cut(x, dim, np.stack(lengths, 1), len(lengths))
    length = as_size(split_sizes)
    decline_if(np.any(length < 1))
    return _cut_evenly(x, dim, length, np.maximum(-(-x._sizes()[dim] // length), 1))


@rule("chunk", view=True)
def chunk(x: Tensor, chunks: Any, dim: int = 0) -> Any:
    dim = normal_dim(dim, x.dim())
    if pieces := _split_rows(Tensor.chunk, x, chunks, dim):
        return pieces
    x, chunks = as_batch(x), as_size(chunks)
    decline_if(np.any(chunks < 1))
    size = x._sizes()[dim]
    length = np.maximum(-(-size // chunks), 1)
    return _cut_evenly(x, dim, length, np.where(size == 0, chunks, -(-size // length)))


@rule("tensor_split", view=True)
def tensor_split(x: Tensor, *args: Any, **kwargs: Any) -> Any:
    given = [kwargs.pop(name) for name in ("sections", "indices") if name in kwargs]
    return _tensor_split(x, *args, *given, **kwargs)


def _tensor_split(x: Tensor, parts: Any, dim: int = 0) -> Any:
    dim = normal_dim(dim, x.dim())
    if type(parts) is Tensor and parts.is_cpu and parts.dtype == torch.int64:
        parts = parts.tolist()
    if pieces := _split_rows(Tensor.tensor_split, x, parts, dim):
        return pieces
    x = as_batch(x)
    if isinstance(parts, (tuple, list)):
        bounds = zip([None, *parts], [*parts, None], strict=True)
        return tuple(getitem(x, (*[WHOLE] * dim, slice(*pair))) for pair in bounds)
    decline_if(not isinstance(parts, (int, Number)) or np.any(as_size(parts) < 1))
    size, counts = (np.full(x._lanes.count, n)[:, None] for n in (x._sizes()[dim], as_size(parts)))
    pieces = np.arange(counts.max())
    lengths = (size // counts + (pieces < size % counts)) * (pieces < counts)
    return _cut(x, dim, lengths, counts[:, 0])
