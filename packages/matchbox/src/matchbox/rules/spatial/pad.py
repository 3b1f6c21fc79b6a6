"""`F.pad`, in every mode and by amounts that may differ between examples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, row_dim
from matchbox.masked.gathering import reread
from matchbox.masked.packing import like
from matchbox.rules.elementwise.conversions import host_size
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.table import decline_if, rule, varies
from matchbox.state.lanes import Ints
from matchbox.values.layout import Layout, Size, index_tensor


def _fits(mode: str, size: Size, before: Size, after: Size) -> bool:
    if mode == "constant":
        return bool(np.all(size + np.minimum(before, 0) + np.minimum(after, 0) >= 0))
    low, high = np.minimum(before, after), np.maximum(before, after)
    allowed = {"reflect": high < size, "circular": (high <= size) & (low >= 0), "replicate": True}
    return bool(np.all(allowed[mode] & (size + np.minimum(before, 0) + np.minimum(after, 0) > 0)))


def _source(mode: str, position: Ints, size: Size) -> Any:
    """The position inside that one outside takes its value from."""
    if mode == "reflect":
        return size - 1 - abs(size - 1 - abs(position))
    return position % size if mode == "circular" else np.clip(position, 0, size - 1)


@rule(F.pad)
def pad(input: Tensor, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Any:
    x = as_batch(input)
    sizes = x._sizes()
    decline_if(varies(value) or (mode != "constant" and not all(np.all(s) for s in sizes)))
    # PyTorch's own checks, and the dtype that autocast gives.
    dtype = F.pad(x._rows.new_zeros([1] * x.dim()), [0] * len(pad), mode, value).dtype
    amounts = [host_size(amount) for amount in pad]
    static, dynamic = {}, {}
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        dim = x.dim() - 1 - index
        decline_if(not _fits(mode, sizes[dim], before, after))
        if isinstance(sizes[dim] + before + after, int):
            static[dim] = int(before), int(after)
        elif np.any(before) or np.any(after):
            dynamic[dim] = before, after
    rows = x._rows.to(dtype)
    for dim, (before, after) in static.items():
        if before or after:
            rows = _pad_static(rows, row_dim(x, dim), before, after, mode, value)
    if dynamic:
        return _pad_dynamic(make_dynamic(like(x, rows), list(dynamic)), dynamic, mode, value)
    return like(x, rows.clone() if rows is x._rows else rows)


def _pad_static(rows: Any, dim: int, before: int, after: int, mode: str, value: Any) -> Any:
    if mode == "constant":
        return F.pad(rows, [0, 0] * (rows.dim() - 1 - dim) + [before, after], mode, value)
    sources = _source(mode, np.arange(-before, rows.size(dim) + after), rows.size(dim))
    return reread(rows.movedim(dim, 0), index_tensor(sources, rows.device)).movedim(0, dim)


def _pad_dynamic(
    x: MaskedBatch, amounts: dict[int, tuple[Size, Size]], mode: str, value: Any
) -> MaskedBatch:
    old, rows = x._layout, x._rows
    ends = np.array(
        [[np.broadcast_to(n, old.lanes.count) for n in amounts.get(a, (0, 0))] for a in x._axes]
    )
    new = Layout.of(old.lanes, list(ends.sum(1) + old.sizes))

    def sources() -> Ints:
        coords, inside = [], np.ones(new.total, np.bool_)
        for coord, size, before in zip(new.coords, old.sizes, ends[:, 0], strict=True):
            position, own = coord - before[new.owners], size[new.owners]
            if mode == "constant":
                inside &= (position >= 0) & (position < own)
            coords.append(position if mode == "constant" else _source(mode, position, own))
        return np.where(inside, old.locate(new.owners, coords), old.total)

    index = old.index(("pad", mode, ends.tobytes()), rows.device, sources)
    if mode != "constant":
        return wrap(reread(rows, index), new, x._axes)
    rows = F.pad(rows, [0, 0] * (rows.dim() - 1) + [0, 1], mode, value)
    return wrap(rows.index_select(0, index), new, x._axes)
