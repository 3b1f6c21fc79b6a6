"""See a batch as segments: runs of rows that an op reduces to one, or scans.

In `x.sum(1)` for examples of shape `(1, length, 4)`, each example's rows are one segment.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import normal_dim, reorder, row_dim
from matchbox.masked.gathering import reread
from matchbox.rules.operands.size_groups import SizeGroups, cat_rows, is_cheap
from matchbox.state.lanes import Ints
from matchbox.values.base import rebuild
from matchbox.values.layout import Layout, index_tensor, spans

_CHUNK = 32  # How many rows are added one after another in float32.
_FEW = 16_384  # Up to this many elements, a second pass costs more than float64.


def dims_of(x: MaskedBatch, dim: Any) -> list[int]:
    """The dimensions that a `dim` argument names, ascending. A 0-d example has none."""
    if dim is None:
        return list(range(x._rank))
    given = dim if isinstance(dim, (tuple, list)) else [dim]
    dims = sorted(normal_dim(d, max(x._rank, 1)) for d in given)
    if not dims or len(set(dims)) != len(dims):
        raise ValueError("The dimensions are missing or repeated.")
    return dims if x._rank else []


def each_result(result: Any, change: Callable[[Any], Any]) -> Any:
    """Change an op's result, or each of its results."""
    if isinstance(result, tuple):
        return rebuild(result, [change(item) for item in result])
    return change(result)


class Segments:
    """The rows of `x`, ordered so that those which differ only along `dim` follow each other.

    There is one segment for each example and each position in its other dynamic dimensions.
    Static dimensions stay in the rows. `dim` is as for `sum`, and the segments are `ragged` if it
    names a dynamic dimension. Otherwise a segment is one row.
    """

    lengths: Ints

    def __init__(self, x: MaskedBatch, dim: Any) -> None:
        dims = dims_of(x, dim)
        self.dims, self.axes, self.rank = dims, x._axes, x._rank
        self.static = [row_dim(x, dim) for dim in dims if dim not in x._axes]
        self.ragged = len(self.static) < len(dims)
        self.rows, self.layout, self.outer = x._rows, x._layout, x._layout
        if not x._rank:
            self.rows, self.static = x._rows.unsqueeze(1), [1]
        if self.ragged and len(x._axes) == 1:  # The usual case, in a third of the time.
            self.order, self.outer, self.lengths = [0], Layout.of(x._lanes), x._layout.sizes[0]
            self.even = x._layout.box if x._lanes else (1,)
        elif self.ragged:
            kept = [i for i, axis in enumerate(x._axes) if axis not in dims]
            self.order = [*kept, *(i for i in range(len(x._axes)) if i not in kept)]
            self.rows, self.layout = reorder(x._rows, x._layout, self.order)
            self.outer = Layout.of(x._lanes, self.layout.sizes[: len(kept)])
            along = self.layout.sizes[len(kept) :]
            self.lengths = functools.reduce(np.multiply, along)  # For each example.
            # The one length, if all agree. Any will do for a batch of no examples.
            self.even = Layout.of(x._lanes, [self.lengths]).box if x._lanes else (1,)

    def _index(self, key: Any, make: Callable[[Ints], Any]) -> Tensor:
        """A cached map, made from each segment's length."""
        key, device = ("segments", len(self.outer.sizes), key), self.rows.device
        return self.layout.index(key, device, lambda: make(self.lengths[self.outer.owners]))

    @property
    def owners(self) -> Tensor:
        """The segment of each row."""
        return self._index("owners", lambda lengths: np.repeat(np.arange(len(lengths)), lengths))

    def column(self, key: str, make: Callable[[Ints], Any]) -> Tensor:
        """A cached map that broadcasts against the rows."""
        return self._index(key, make).view(-1, *[1] * (self.rows.dim() - 1))

    @property
    def starts(self) -> Tensor:
        return self.column("starts", lambda lengths: lengths.cumsum() - lengths)

    @property
    def count(self) -> Any:
        """How many elements each result is made of."""
        width = math.prod(self.rows.size(dim) for dim in self.static)
        if not self.ragged or self.even:
            return width * (self.even[0] if self.ragged and self.even else 1)
        return self.column(f"count {width}", lambda lengths: lengths * width)

    def require_elements(self) -> None:
        if self.ragged and not self.lengths.all():
            raise ValueError("An example has no elements to reduce.")

    def spread(self, values: Tensor) -> Tensor:
        """Each segment's value for each of its rows."""
        if not self.ragged:
            return values
        return reread(values, self.owners, lambda rows, _, index: rows_at(rows, index))

    def sum(self, rows: Tensor) -> Tensor:
        """One row for each segment, with size 1 in the static dimensions of `dims`."""
        if self.ragged and self.even:
            box = rows.view(self.outer.total, *self.even, *rows.shape[1:])
            dims = [1, *(dim + 1 for dim in self.static)]
            return box.sum(dims, keepdim=True, dtype=rows.dtype).squeeze(1)
        if self.static:
            rows = rows.sum(self.static, keepdim=True, dtype=rows.dtype)
        if not self.ragged:
            return rows
        dtype, owners = rows.dtype, self.owners
        # `index_add` adds in sequence, so a long sum needs more precision to be as good as `sum`.
        if dtype in (torch.float32, torch.complex64):
            if rows.numel() > _FEW:
                chunks = self._index("chunks", _chunk_of_row)
                owners = self._index("chunk owners", _segment_of_chunk)
                rows = _add(rows, chunks, owners.size(0))
            if rows.device.type != "mps":
                rows = rows.to(torch.promote_types(dtype, torch.float64))
        return _add(rows, owners, self.outer.total).to(dtype)

    def _plan(self, keys: Ints | None) -> Any:
        """Each group's examples and shape, each row's slot, and each segment's place among them."""
        layout, device = self.layout, self.rows.device
        if keys is None and len(layout.sizes) == 1:  # A loop may come here at each step.
            count, longest = len(self.lengths), layout.ranges[0][1]
            if is_cheap((count * longest - layout.total) * self.rows.shape[1:].numel(), device):
                slots = np.flatnonzero(np.arange(longest) < self.lengths[:, None])
                return [np.arange(count)], [(count, longest)], index_tensor(slots, device), None
        counts = self.outer.counts
        if keys is None:
            width = math.prod(self.rows.shape[1:]) * self.outer.total // len(self.lengths)
            members = SizeGroups.of(self.layout.lanes, [self.lengths], width, device).members
        else:
            order = np.lexsort((keys, self.lengths))
            changes = np.diff(keys[order]) | np.diff(self.lengths[order])
            members = np.split(order, changes.nonzero()[0] + 1)
        if len(members) == 1:
            members = [np.arange(len(self.lengths))]
        shapes = [(int(counts[own].sum()), int(self.lengths[own].max())) for own in members]
        examples = np.concatenate(members)
        places = np.argsort(spans(self.outer.starts[examples], counts[examples]))
        widths = np.repeat([width for _, width in shapes], [count for count, _ in shapes])
        slots = spans((widths.cumsum() - widths)[places], self.lengths[self.outer.owners])
        return members, shapes, index_tensor(slots, device), index_tensor(places, device)

    def pad(self, fill: Any, keys: Ints | None = None) -> list[Tensor]:
        """Groups of segments as `[segments, length, *static]`.

        With a `fill` of None there is no padding: a group has one length, and one value of `keys`,
        which has an entry for each example.
        """
        static = self.rows.shape[1:]
        if fill is None:
            fill, keys = 0, self.lengths if keys is None else keys
        if self.even and (keys is None or (keys == keys[:1]).all()):
            self.members, self.slots, self.places = [np.arange(len(self.lengths))], None, None
            return [self.rows.view(self.outer.total, *self.even, *static)]
        grouping = math.prod(static) if keys is None else keys.tobytes()
        key = ("segment groups", len(self.outer.sizes), self.rows.device, grouping)
        self.members, shapes, slots, self.places = self.layout.keep(key, lambda: self._plan(keys))
        self.slots, sizes = slots, [count * length for count, length in shapes]
        rows = _flat(self.rows)
        padded = rows.new_full((sum(sizes), *rows.shape[1:]), fill).index_copy_(0, slots, rows)
        pieces = padded.split_with_sizes(sizes) if len(sizes) > 1 else [padded]
        return [piece.view(*shape, *static) for piece, shape in zip(pieces, shapes, strict=True)]

    def reduce(self, op: Callable[..., Any], fill: Any) -> Any:
        """Run `op(tensor, dims)`, which keeps its dimensions, to get a row for each segment."""
        if not self.ragged:
            return op(self.rows, self.static)
        dims = [1, *(dim + 1 for dim in self.static)]
        results = [op(piece, dims) for piece in self.pad(fill)]
        places = self.places if len(results) > 1 else None
        return joined(results, lambda parts: rows_at(cat_rows(parts), places).squeeze(1))

    def scan(self, op: Callable[..., Any], fill: Any) -> Any:
        """Run `op(tensor, dim)`, which keeps its shape, along the one dimension."""
        if not self.ragged:
            return each_result(op(self.rows, self.static[0]), self.restore)
        static = self.rows.shape[1:]
        # Kernels are fastest along the last dimension.
        narrow = math.prod(static) == 1
        results = [op(piece.flatten(1) if narrow else piece, 1) for piece in self.pad(fill)]

        def unpad(parts: Sequence[Tensor]) -> MaskedBatch:
            rows = rows_at(cat_rows([part.flatten(0, 1) for part in parts]), self.slots)
            return self.restore(rows.view(self.layout.total, *static) if narrow else rows)

        return joined(results, unpad)

    def restore(self, rows: Tensor, layout: Layout | None = None) -> MaskedBatch:
        """The batch whose segments hold these rows."""
        layout = layout or self.layout
        if self.ragged and len(self.order) > 1:
            rows, layout = reorder(rows, layout, np.argsort(self.order).tolist())
        return wrap(rows if self.rank else rows.squeeze(1), layout, self.axes)

    def result(self, rows: Any, keepdim: bool) -> Any:
        """The batch, or batches, of a reduction that gave these rows."""
        if isinstance(rows, tuple):
            return each_result(rows, lambda part: self.result(part, keepdim))
        if type(keepdim) is not bool:
            raise TypeError("keepdim is not a bool.")
        dims = self.dims
        axes = [axis for axis in self.axes if axis not in dims]
        if not keepdim or not self.rank:
            rows = rows.squeeze(self.static) if self.static else rows
            return wrap(rows, self.outer, tuple(a - sum(d < a for d in dims) for a in axes))
        for axis in self.axes:
            if axis in dims:
                rows = rows.unsqueeze(1 + axis - sum(a < axis for a in axes))
        return wrap(rows, self.outer, tuple(axes))


def reduced(x: MaskedBatch, dim: Any, keepdim: bool, op: Callable[..., Any], fill: Any) -> Any:
    """Reduce with `op(tensor, dims)`, which keeps its dimensions. `fill` is its neutral value.

    If it has none, as a median has not, then `fill` is None and no example may be empty.
    """
    segments = Segments(x, dim)
    if fill is None:
        segments.require_elements()
    return segments.result(segments.reduce(op, fill), keepdim)


def _flat(rows: Tensor) -> Tensor:
    """Rows of one element as a vector, which PyTorch indexes much faster."""
    return rows.flatten() if rows.dim() > 1 and rows.numel() == rows.size(0) > 0 else rows


def rows_at(rows: Tensor, index: Tensor | None) -> Tensor:
    if index is None:
        return rows
    flat = _flat(rows)
    out = flat.index_select(0, index)
    return out if flat is rows else out.view(-1, *rows.shape[1:])


def _add(rows: Tensor, index: Tensor, count: int) -> Tensor:
    flat = _flat(rows)
    sums = flat.new_zeros(count, *flat.shape[1:]).index_add_(0, index, flat)
    return sums.view(count, *rows.shape[1:])


def joined(results: list[Any], join: Callable[[Any], Any]) -> Any:
    """Join the groups' results, or each of them if the op has several."""
    if isinstance(results[0], tuple):
        return rebuild(results[0], [join(parts) for parts in zip(*results, strict=True)])
    return join(results)


def _chunk_of_row(lengths: Ints) -> Ints:
    chunks = -(-lengths // _CHUNK)
    return spans((chunks.cumsum() - chunks) * _CHUNK, lengths) // _CHUNK


def _segment_of_chunk(lengths: Ints) -> Ints:
    return np.repeat(np.arange(len(lengths)), -(-lengths // _CHUNK))
