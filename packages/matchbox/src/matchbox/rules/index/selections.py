"""Where chosen elements of each example lie in the rows, so that they can be read or written.

A choice has one entry for each dimension: `WHOLE`, a `Run` or an `Index`. `None` adds a dimension.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import store_as
from matchbox.masked.gathering import repeatable
from matchbox.masked.packing import like, shared, split_sizes
from matchbox.rules.index.messages import Edges
from matchbox.rules.index.positions import each_row, in_range, per_row, row_index, rows_along
from matchbox.rules.operands.broadcasting import broadcast_sizes, expanded, rows_in, sizes_of
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.layout import Layout, Size, index_tensor, size_key, spans

WHOLE = slice(None)


class Run(NamedTuple):
    """The positions `start + step * (i // each)` for `i < length`, which are known on the host."""

    start: Size
    length: Size | None  # With None, only `start` is taken, and the dimension is dropped.
    step: Size = 1
    each: Size | None = None
    cyclic: bool = False  # Whether positions wrap round the example's size.


class Index(NamedTuple):
    """Positions in a tensor. All that have a dimension are broadcast together."""

    tensor: Tensor
    negative: bool = True  # Whether a negative entry counts from the end.
    trusted: bool = False  # Whether the entries are known to lie between 0 and the size.
    new: bool = False  # Whether it indexes a new dimension of size 1, as `True` does.


class Selection(NamedTuple):
    """The chosen rows are `rows[basic]` with the dimensions `picked` indexed by `indices`."""

    basic: tuple[Any, ...]
    picked: tuple[int, ...]
    indices: tuple[Tensor, ...]  # They broadcast to [rows of the result, *static sizes].
    placed: tuple[int, ...]  # Where those static sizes go in the rows of the result.
    checked: bool  # Whether the indices are free of negative entries.
    layout: Layout
    axes: tuple[int, ...]
    sizes: list[Size]
    repeats: bool = True  # Whether a row may be chosen twice.
    # The shape, strides and offset of a view of contiguous rows, to which all the above applies.
    window: tuple[Any, Any, int] | None = None

    def _view(self, rows: Tensor) -> Tensor:
        if self.window:
            rows = rows.as_strided(*self.window[:2], rows.storage_offset() + self.window[2])
        view = rows[self.basic] if self.basic else rows
        front = tuple(range(len(self.picked)))
        return view if self.picked == front else view.movedim(self.picked, front)

    def read(self, x: Tensor) -> MaskedBatch:
        if type(x) is MaskedBatch:
            x = x._rows
        elif not self.indices:
            x = shared(x, self.layout.lanes)._rows
        return wrap(self.take(x), self.layout, self.axes)

    def take(self, rows: Tensor) -> Tensor:
        rows = self._view(rows)
        dtype, rows = rows.dtype, repeatable(rows) if self.indices and self.repeats else rows
        if len(self.indices) == 1 and self.checked:  # Its backward pass is the faster one.
            (index,) = self.indices
            if index.dim() == 1:
                edges = Edges.of(index, rows) if rows.requires_grad else None
                rows = edges.gather(rows) if edges else rows.index_select(0, index)
            else:
                rows = rows.index_select(0, index.flatten()).view(*index.shape, *rows.shape[1:])
        elif self.indices:
            rows = rows[self.indices]
        if self.placed:
            rows = rows.movedim(tuple(range(1, len(self.placed) + 1)), self.placed)
        return rows if rows.dtype is dtype else rows.to(dtype)

    def fit(self, value: Tensor, rows: Tensor) -> Tensor:
        """A value as `put` wants it, broadcast to the sizes of the selection."""
        return fitted(value, self.sizes, self.layout, self.axes).to(rows.device, rows.dtype)

    def put(self, rows: Tensor, new: Tensor, accumulate: bool = False) -> None:
        """The inverse of `take`, in place. `new` may be one number."""
        view = self._view(rows)
        if self.placed and new.dim():
            new = new.movedim(self.placed, tuple(range(1, len(self.placed) + 1)))
        if self.indices:
            view.index_put_(self.indices, new, accumulate)
        elif accumulate:
            view.add_(new)
        else:
            view.copy_(new)

    def written(self, x: MaskedBatch, value: Tensor, accumulate: bool = False) -> MaskedBatch:
        rows = x._rows.clone(memory_format=torch.contiguous_format)
        self.put(rows, self.fit(value, rows), accumulate)
        return like(x, rows)


def fitted(value: Tensor, sizes: Sequence[Size], layout: Layout, axes: tuple[int, ...]) -> Tensor:
    """`value` broadcast to these sizes, as rows. Assignment ignores extra leading ones."""
    if (extra := value.dim() - len(sizes)) > 0:
        sizes, axes = [1] * extra + list(sizes), tuple(axis + extra for axis in axes)
        return fitted(value, sizes, layout, axes).squeeze(tuple(range(1, extra + 1)))
    if isinstance(value, MaskedBatch) and value._layout is layout and value._axes == axes:
        static = [size for size in sizes if isinstance(size, int)]
        if value._rank == len(sizes):
            return value._rows.expand(-1, *static)
    return store_as(expanded(value, sizes, layout.lanes), axes)._rows


def at_positions(positions: MaskedBatch, shape: Sequence[int]) -> Selection:
    """The selection of these positions in flattened rows of this shape."""
    picked = tuple(range(len(shape)))
    rest, indices = positions._rows, []
    for size in reversed(shape[1:]):
        indices.append(rest % size if size > 1 else rest.new_zeros(()).expand(rest.shape))
        rest = rest // size if size > 1 else rest
    layout, axes, sizes = positions._layout, positions._axes, positions._sizes()
    return Selection((), picked, (rest, *indices[::-1]), (), True, layout, axes, sizes)


def _basic_index(entry: Any, size: int) -> Any:
    """The entry as a basic index of a static dimension, if it is one."""
    if entry is WHOLE:
        return entry
    if isinstance(entry, Index):
        return 0 if entry.trusted and size == 1 else None
    start, length, step, each, cyclic = entry
    if not (isinstance(start, int) and isinstance(step, int)) or each is not None or cyclic:
        return None
    if length is None:
        return start
    is_slice = isinstance(length, int) and step > 0
    return slice(start, start + length * step, step) if is_slice else None


def _look_up(x: MaskedBatch, entries: Sequence[Any]) -> Selection | None:
    """The short way for `x[ids]` or `x[a:b]`, along the only dynamic dimension."""
    if len(x._axes) != 1 or len(entries) != x._rank:
        return None
    (dim,), entry = x._axes, entries[x._axes[0]]
    if entry is None or entry is WHOLE or sum([e is not WHOLE for e in entries]) != 1:
        return None
    sizes, source = x._sizes(), x._layout
    if type(entry) is Run:
        start, length, step, each, cyclic = entry
        if length is None or type(step) is not int or step != 1 or each is not None or cyclic:
            return None
        sizes[dim] = length = np.full(source.lanes.count, length)
        rows = index_tensor(spans(source.starts + start, length), x._rows.device)
        if set(length.tolist()) == {1}:  # As from `x[:, -1:]`. A decoder's step is then static.
            basic, sizes[dim] = (*[WHOLE] * (dim + 1), None), 1
            return Selection(basic, (0,), (rows,), (), True, Layout.of(source.lanes), (), sizes)
        return Selection(
            (), (0,), (rows,), (), True, Layout.of(source.lanes, [length]), (dim,), sizes, False
        )
    index = entry.tensor
    if not isinstance(index, MaskedBatch):
        return None
    rows, layout = index._rows, index._layout
    if entry.trusted:
        rows = rows + per_row(source.starts, layout, rows)
    else:
        rows = rows_along(source, index, entry.negative)
    sizes[dim : dim + 1] = index._sizes()
    placed = tuple(range(dim + 1, dim + rows.dim())) if dim else ()
    axes = tuple(dim + axis for axis in index._axes)
    return Selection((), (0,), (rows,), placed, True, layout, axes, sizes)


def choose(x: Tensor, entries: Sequence[Any], lanes: Lanes) -> Selection:
    """Work out a selection. Tensors are placed in the result as PyTorch's indexing does."""
    if isinstance(x, MaskedBatch) and (direct := _look_up(x, entries)):
        return direct
    old = sizes_of(x)
    sizes: list[Size] = []
    basic: list[Any] = [WHOLE]
    kept = 1  # The rank of `rows[basic]`.
    moved: dict[int, tuple[Any, int, int]] = {}  # Entry, place in the result and in `rows[basic]`.
    shapes, spots, dim = [], [], 0
    for entry in entries:
        if isinstance(entry, Index) and entry.tensor.dim():
            shapes.append(sizes_of(entry.tensor))
            spots.append(len(sizes))
            if entry.new:
                continue
        if entry is None:
            sizes.append(1)
            basic.append(None)
            kept += 1
            continue
        size = old[dim]
        cut = _basic_index(entry, size) if isinstance(size, int) else None
        if cut is None:
            moved[dim] = entry, len(sizes), kept
        if entry is WHOLE:
            sizes.append(size)
        elif isinstance(entry, Run) and entry.length is not None:
            sizes.append(np.full(lanes.count, entry.length) if cut is None else entry.length)
        if isinstance(size, int):
            basic.append(WHOLE if cut is None else cut)
            kept += not isinstance(cut, int)
        dim += 1
    while basic and basic[-1] is WHOLE:
        basic.pop()
    block = broadcast_sizes(shapes) if shapes else []
    place = spots[0] if len(set(spots)) == 1 else 0
    sizes[place:place] = block
    if not shapes and all(entry is WHOLE for entry, _, _ in moved.values()):
        layout = x._layout if isinstance(x, MaskedBatch) else Layout.of(lanes)
        axes = tuple(at for _, at, _ in moved.values())
        return Selection(tuple(basic), (), (), (), True, layout, axes, sizes)
    for dim, (entry, at, kept) in moved.items():
        moved[dim] = entry, at + len(block) * (at >= place), kept
    return _locate(x, tuple(basic), moved, sizes, range(place, place + len(block)), lanes)


def _locate(
    x: Tensor,
    basic: tuple[Any, ...],
    moved: dict[int, tuple[Any, int, int]],
    sizes: list[Size],
    block: range,
    lanes: Lanes,
) -> Selection:
    """Build the indices of the dimensions that no basic index covers."""
    layout, axes, static = split_sizes(sizes, lanes)
    old, device = sizes_of(x), x.device
    first = sum(isinstance(size, int) for size in sizes[: block.start])
    last = first + sum(isinstance(sizes[dim], int) for dim in block)
    shape = (layout.total, *static[first:last])

    def column(index: Tensor) -> Tensor:
        return index.view(layout.total, *[1] * (last - first)) if last > first else index

    def on_host(dim: int) -> Size:
        entry, at, _ = moved[dim]
        if isinstance(entry, Index):
            return 0
        if entry is not WHOLE and entry.length is None:
            return each_row(entry.start, layout)
        steps = layout.coords[axes.index(at)]
        return steps if entry is WHOLE else _positions_of(entry, steps, old[dim], layout)

    def on_device(dim: int) -> Tensor:
        entry, size = moved[dim][0], old[dim]
        index = entry.tensor
        if not entry.trusted and not (entry.negative and isinstance(size, int)):
            beyond = size if isinstance(size, int) else x._layout.total  # type: ignore[attr-defined]
            index = in_range(shared(index, lanes), size, entry.negative, beyond)
        if not isinstance(index, MaskedBatch) and last - first == len(block):
            return index.view(*[1] * (len(shape) - index.dim()), *index.shape)  # type: ignore[no-any-return]
        index = shared(index, lanes)
        padded = like(index, index._rows[(..., *[None] * (len(sizes) - block.stop))])
        rows = rows_in(padded, layout, axes, len(sizes))
        return rows.view(layout.total, *rows.shape[1 + first : 1 + last])

    indices, checked = {}, True
    for dim, (entry, _, kept) in moved.items():
        if isinstance(old[dim], int) and isinstance(entry, Index):
            indices[kept] = on_device(dim)
            checked = checked and (entry.trusted or not entry.negative)
        elif isinstance(old[dim], int):
            indices[kept] = column(index_tensor(np.full(layout.total, on_host(dim)), device))
    if isinstance(x, MaskedBatch):
        source, own = x._layout, [(dim, *moved[dim][:2]) for dim in x._axes]

        def locate() -> Tensor:
            return index_tensor(source.locate(layout.owners, [*map(on_host, x._axes)]), device)

        given = {dim: on_device(dim) for dim, entry, _ in own if isinstance(entry, Index)}
        if given:
            key = ("base", source, axes, device, *((at, _cache_key(entry)) for _, entry, at in own))
            indices = {0: row_index(x, layout, column(layout.memo(key, locate)), given), **indices}
        else:
            indices = {0: column(locate()), **indices}
    elif indices:  # A plain tensor has no rows.
        basic, indices = basic[1:], {kept - 1: index for kept, index in indices.items()}
    else:
        basic, indices[0] = (None, *basic[1:]), torch.zeros(shape, dtype=torch.long, device=device)
    lead, *others = indices.values()
    placed = tuple(range(first + 1, last + 1)) if first else ()
    lead = lead if lead.shape == shape else lead.expand(shape)
    runs = [entry for entry, _, _ in moved.values() if isinstance(entry, Run)]
    repeats = any(run.cyclic or run.each is not None for run in runs)
    repeats = repeats or bool(block) or not isinstance(x, MaskedBatch)
    chosen = tuple(indices), (lead, *others)
    return Selection(basic, *chosen, placed, checked, layout, axes, sizes, repeats)


def _positions_of(run: Run, steps: Ints, size: Size, layout: Layout) -> Any:
    if run.each is not None:
        steps = steps // each_row(run.each, layout)
    positions: Any = steps * each_row(run.step, layout) + each_row(run.start, layout)
    return positions % each_row(size, layout) if run.cyclic else positions


def _cache_key(entry: Any) -> Any:
    """What the host knows of an entry, as part of a cache's key."""
    return tuple(map(size_key, entry)) if isinstance(entry, Run) else entry is WHOLE


def cached_selection(x: Tensor, key: Any, lanes: Lanes, entries: Any) -> Selection:
    """The selection of `entries()`, which must depend only on the key and the sizes of `x`."""
    if isinstance(x, MaskedBatch):
        layout, key = x._layout, (key, x._axes, x._rows.shape, x._rows.device)
    else:
        layout, key = Layout.of(lanes), (key, None, x.shape, x.device)
    return layout.memo(key, lambda: choose(x, entries(), lanes))


def along(x: Tensor, chosen: dict[int, Any], lanes: Lanes) -> Selection:
    """Select along some dimensions, and take the whole of the others."""
    entries = [chosen.get(dim, WHOLE) for dim in range(x.dim())]
    if any(isinstance(entry, Index) for entry in entries):
        return choose(x, entries, lanes)
    return cached_selection(x, ("along", *map(_cache_key, entries)), lanes, lambda: entries)
