"""Line up the operands of an elementwise op, so that it can run once on their rows."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic
from matchbox.masked.gathering import reread
from matchbox.masked.packing import like, shared, split_sizes
from matchbox.rules.operands.promotion import promote
from matchbox.state.lanes import Lanes
from matchbox.values.base import lanes_for
from matchbox.values.layout import (
    Layout,
    Size,
    index_tensor,
    logical_order,
    same_size,
    stored_order,
)
from matchbox.values.number import Number

_NUMBERS = frozenset((int, float, bool, type(None)))


def sizes_of(x: Tensor) -> list[Size]:
    return x._sizes() if isinstance(x, MaskedBatch) else list(x.shape)


def as_batch(x: Tensor) -> MaskedBatch:
    """A batch as it is, or a plain tensor as the value of every running example."""
    return x if isinstance(x, MaskedBatch) else shared(x, lanes_for(x))


def on_rows(x: Tensor, change: Callable[[Tensor], Tensor]) -> Any:
    """Change the rows of a batch, or a plain tensor itself."""
    return like(x, change(x._rows)) if isinstance(x, MaskedBatch) else change(x)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


def broadcast_sizes(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    out: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(out) - len(shape)):
            old = out[dim]
            if isinstance(size, int) and isinstance(old, int):
                if size != old and 1 not in (size, old):
                    raise ValueError("The shapes do not broadcast.")
                out[dim] = size if old == 1 else old
            elif size is not old and not (isinstance(size, int) and size == 1):
                if isinstance(old, int) and old == 1:
                    out[dim] = size
                    continue
                if not np.all((old == size) | (old == 1) | (size == 1)):
                    raise ValueError("The shapes do not broadcast.")
                out[dim] = np.where(old == 1, size, old)
    return out


def rows_in(x: Tensor, layout: Layout, axes: tuple[int, ...], rank: int) -> Tensor:
    """`x` as rows that broadcast against those of a batch with this layout."""
    shift = rank - x.dim()
    if not shift and isinstance(x, MaskedBatch) and x._layout is layout and x._axes == axes:
        return x._rows
    sizes = [1] * shift + sizes_of(x)
    stretched = [axis for axis in axes if isinstance(sizes[axis], int) and sizes[axis] == 1]
    if not isinstance(x, MaskedBatch):
        if len(stretched) == len(axes):
            dropped = [axis - shift for axis in axes if axis >= shift]
            # It keeps a dimension, since a 0-d tensor has less say in type promotion.
            return x.squeeze(dropped).unsqueeze(0) if dropped else x
        x = shared(x, layout.lanes)
    x = make_dynamic(x, [axis - shift for axis in axes if axis not in stretched])
    own, rows = x._layout, x._rows
    static = [int(size) for dim, size in enumerate(sizes) if dim not in axes]
    if rows.dim() != len(static) + 1 or stretched:
        rows = rows.reshape(own.total, *static)
    if not stretched and own.matches(layout):
        return rows
    if not own.sizes:
        return reread(rows, layout.owner_index(rows.device))
    places = [axes.index(axis + shift) for axis in x._axes]

    def locate() -> Tensor:
        pairs = zip(places, own.sizes, strict=True)
        coords = [layout.coords[at] * (size != 1)[layout.owners] for at, size in pairs]
        return index_tensor(own.locate(layout.owners, coords), rows.device)

    return reread(rows, layout.memo(("stretch", own, rows.device, *places), locate))


def expanded(x: Tensor, sizes: Sequence[Size], lanes: Lanes) -> MaskedBatch:
    """`x` broadcast to these sizes, stored with the same dynamic dimensions as they have."""
    full = broadcast_sizes([sizes_of(x), sizes])
    if not same_shape(full, sizes):
        raise ValueError("The shapes do not broadcast.")
    layout, axes, static = split_sizes(full, lanes)
    return wrap(rows_in(x, layout, axes, len(full)).expand(layout.total, *static), layout, axes)


def aligned(operands: Sequence[Any]) -> tuple[MaskedBatch, list[Any]] | None:
    """A batch of the result's layout and the operands' rows, if no row has to move."""
    lead, trailing, rows = None, 0, []
    for x in operands:
        if type(x) in _NUMBERS:  # Quicker than the two tests below.
            pass
        elif isinstance(x, MaskedBatch):
            if lead is None:
                lead = x
            elif not (
                x._axes == lead._axes and x._rank == lead._rank and x._layout.matches(lead._layout)
            ):
                return None
            x = x._rows
        elif isinstance(x, Tensor):
            if isinstance(x, Number):
                return None
            trailing = max(trailing, x.dim())
        rows.append(x)
    if lead is None or trailing > lead._rank - (lead._axes[-1] + 1 if lead._axes else 0):
        return None
    if not lead._rank and len({(x.dtype, x.device) for x in rows if isinstance(x, Tensor)}) > 1:
        return None
    return lead, rows


def call(op: Callable[..., Any], operands: Sequence[Any], names: Any) -> Any:
    """Call `op`, with the last operands under these names."""
    if not names:
        return op(*operands)
    return op(*operands[: -len(names)], **dict(zip(names, operands[-len(names) :], strict=True)))


def broadcast(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an elementwise op, with the broadcasting and type promotion of one example."""
    operands = [*args, *kwargs.values()]
    if found := aligned(operands):
        lead, rows = found
        return wrap(call(op, rows, kwargs), lead._layout, lead._axes)
    return stretch(op, promote(operands, operands), kwargs)


def stretch(
    op: Any, operands: Sequence[Any], names: Any = (), any_rank: bool = False
) -> MaskedBatch:
    """Broadcast tensors that are ready for type promotion, and run `op`.

    With `any_rank`, the op is not tied to rows, so batches of equal sizes need no gather.
    """
    shapes = [sizes_of(x) for x in operands if isinstance(x, Tensor)]
    sizes = broadcast_sizes(shapes)
    layout, axes, _ = split_sizes(sizes, lanes_for(operands))
    batches = [x for x in operands if isinstance(x, MaskedBatch)]
    if not batches:  # A number that differs elsewhere is the same for all the running examples.
        return shared(call(op, operands, names), layout.lanes)
    if any_rank and axes and all(x._layout.box is not None for x in batches):
        own = [_boxed(x, axes, len(sizes)) if isinstance(x, Tensor) else x for x in operands]
        return wrap(call(op, own, names).flatten(0, len(axes)), layout, axes)
    rows = [rows_in(x, layout, axes, len(sizes)) if isinstance(x, Tensor) else x for x in operands]
    return wrap(call(op, rows, names), layout, axes)


def _boxed(x: Tensor, axes: tuple[int, ...], rank: int) -> Tensor:
    """A view of shape `[examples or 1, *sizes]`, with `axes` first."""
    if isinstance(x, MaskedBatch):
        box = x._rows.view(x._lanes.count, *x._layout.box or (), *x._rows.shape[1:])
        box = box.permute(0, *(1 + dim for dim in logical_order(x._axes, x.dim())))
    elif x.dim():
        box = x.unsqueeze(0)
    else:
        return x
    box = box.view(box.size(0), *[1] * (rank - x.dim()), *box.shape[1:])
    return box.permute(0, *(1 + dim for dim in stored_order(axes, rank)))
