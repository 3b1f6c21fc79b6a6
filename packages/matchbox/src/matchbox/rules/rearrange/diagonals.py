"""Diagonals and triangles, which each example has by its own sizes."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import distinct_dims, row_dim
from matchbox.masked.packing import like, split_sizes
from matchbox.rules.index.keys import to_size
from matchbox.rules.index.positions import aranges
from matchbox.rules.index.selections import Index, Selection, along
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.shape.dimensions import movedim, without
from matchbox.rules.table import decline_if, rule
from matchbox.state.lanes import Ints
from matchbox.values.layout import Size, size_key
from matchbox.values.number import as_size


@rule("tril triu", with_op=True)
def triangle(op: Any, x: Tensor, diagonal: Any = 0) -> MaskedBatch:
    x, offset = as_batch(x), as_size(diagonal)
    layout, rows = x._layout, x._rows
    *_, height, width = x._sizes()
    static = [size for size in (height, width) if isinstance(size, int)]
    if len(static) == 2 and isinstance(offset, int):
        return like(x, op(rows, offset))

    def positions(size: Size, which: int) -> Ints:
        return np.arange(size)[None] if isinstance(size, int) else layout.coords[which][:, None]

    def outside() -> Any:
        down, across = positions(height, len(static) - 2), positions(width, -1)
        offsets = np.full(layout.lanes.count, offset)[layout.owners, None, None]
        above = across[:, None, :] - down[:, :, None] - offsets
        return above > 0 if op.__name__ == "tril" else above < 0

    key = (op.__name__, size_key(offset), *(isinstance(n, int) and (n,) for n in (height, width)))
    mask = layout.index(key, rows.device, outside)
    mask = mask.view(layout.total, *[1] * (rows.dim() - 1 - len(static)), *static)
    return like(x, rows.masked_fill(mask, 0))


def _diagonal(x: MaskedBatch, offset: Size, dims: Sequence[int]) -> tuple[Selection, int]:
    """The selection of a diagonal, and the dimension along which it comes to lie."""
    sizes, starts = x._sizes(), [to_size(np.maximum(sign * offset, 0)) for sign in (-1, 1)]
    room = [sizes[dim] - start for dim, start in zip(dims, starts, strict=True)]
    length = to_size(np.maximum(np.minimum(room[0], room[1]), 0))
    indices = [Index(aranges(length, x._lanes, x.device, start), trusted=True) for start in starts]
    place = min(dims) if abs(dims[0] - dims[1]) == 1 else 0
    return along(x, dict(zip(dims, indices, strict=True)), x._lanes), place


@rule("diagonal", view=True)
def take_diagonal(x: Tensor, offset: Any = 0, dim1: int = 0, dim2: int = 1) -> MaskedBatch:
    x, offset, dims = as_batch(x), as_size(offset), distinct_dims((dim1, dim2), x.dim())
    if isinstance(offset, int) and not set(dims) & set(x._axes):
        return without(x, x._rows.diagonal(offset, *(row_dim(x, dim) for dim in dims)), dims)
    selection, place = _diagonal(x, offset, dims)
    return movedim(selection.read(x), place, -1)


@rule("diag_embed")
def diag_embed(x: Tensor, offset: Any = 0, dim1: int = -2, dim2: int = -1) -> MaskedBatch:
    x, offset = as_batch(x), as_size(offset)
    dims = distinct_dims((dim1, dim2), x.dim() + 1)
    *sizes, length = x._sizes()
    for dim in sorted(dims):
        sizes.insert(dim, length + abs(offset))
    layout, axes, static = split_sizes(sizes, x._lanes)
    out = wrap(x._rows.new_zeros(layout.total, *static), layout, axes)
    selection, place = _diagonal(out, offset, dims)
    selection.put(out._rows, selection.fit(movedim(x, -1, place), out._rows))
    return like(out, out._rows)  # Labels the node that the write made.


@rule("diag")
def diag(x: Tensor, diagonal: Any = 0) -> Any:
    decline_if(x.dim() not in (1, 2))
    if x.dim() == 1:
        return diag_embed(x, diagonal)
    out = take_diagonal(x, diagonal)
    return like(out, out._rows.clone())
