"""A batch as values and offsets, as padded data, and as PyTorch's own packed types."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from matchbox.masked.axes import normal_dim, store_as
from matchbox.masked.gathering import take
from matchbox.masked.storage import PackedRows
from matchbox.state.lanes import ACTIVE, Ints
from matchbox.values.layout import Layout, index_tensor, spans


def time_major(lengths: Ints, counts: Ints, ranks: Ints) -> Ints:
    """Where each row of a batch lies in a `PackedSequence`, given each example's rank there."""
    steps = spans(np.zeros_like(lengths), lengths)
    return (counts.cumsum() - counts)[steps] + ranks.repeat(lengths)  # type: ignore[no-any-return]


def _along(x: PackedRows, name: str, dim: int = 1) -> tuple[Tensor, Layout]:
    """The examples joined along `dim`, which comes first, and their layout."""
    x._check_across(name)
    sizes = x._sizes()
    if len(sizes) < 2 or not x._skip():
        raise ValueError(
            f"{name} needs examples of shape (1, length, ...). Add the missing dimension with "
            "unsqueeze(), or use .data."
        )
    for axis in x._axes:
        # Equal sizes in this batch must not hide that the sequences lie along another dimension.
        if axis != dim and (dim not in x._axes or len(np.unique(sizes[axis])) != 1):
            raise ValueError(
                f"{name} joins examples along dimension {dim}, but dimension {axis} is dynamic. "
                "Use transpose() or flatten() first, or use .data and .mask."
            )
    x = store_as(x, (dim,))
    return x._across(name).squeeze(1), x._layout


def values(self: PackedRows) -> Any:
    """The examples joined end to end, in a tensor of shape `(total length, *sizes)`.

    The examples must have the shape `(1, length, *sizes)`. The result is usually not a copy, so do
    not write to it. Under `@batch`, `values` is the method that any tensor has.
    """
    if ACTIVE.get() is not None:
        return super(PackedRows, self).values
    return _along(self, "values")[0]


def lengths(self: PackedRows) -> Tensor:
    """Each example's length, as an int64 tensor on the CPU."""
    return torch.from_numpy(_along(self, "lengths")[1].counts.copy())


def offsets(self: PackedRows) -> Tensor:
    """Where each example starts in `values`, followed by the total length, on the CPU."""
    return torch.from_numpy(_offsets(_along(self, "offsets")[1]))


def _offsets(layout: Layout) -> Ints:
    return np.append(layout.starts, layout.total)


def to_padded(
    self: PackedRows, batch_first: bool = True, padding_value: float = 0
) -> tuple[Tensor, Tensor]:
    """Return the padded data and the lengths, as `pad_packed_sequence` does."""
    rows, layout = _along(self, "to_padded()")
    order = 1 if batch_first else -1
    shape = (self.batch_size, int(layout.counts.max(initial=0)))[::order]
    where = layout.padded_index(rows.device)[::order]
    data = rows.new_full((*shape, *rows.shape[1:]), padding_value).index_put_(where, rows)
    return data, torch.from_numpy(layout.counts.copy())


def to_packed_sequence(self: PackedRows) -> PackedSequence:
    """Return a `PackedSequence` for PyTorch's recurrent modules. The examples need no sorting."""
    rows, layout = _along(self, "to_packed_sequence()")
    if not self.batch_size or not layout.counts.all():
        raise ValueError(
            "A PackedSequence cannot be empty or hold an example of length 0. Drop those with "
            "x.batch_select(x.size(1) > 0)."
        )
    order = (-layout.counts).argsort(kind="stable")
    ranks, counts = order.argsort(), np.bincount(layout.coords[0])
    data = take(rows, time_major(layout.counts, counts, ranks).argsort())
    indices = (index_tensor(i, rows.device) for i in (order, ranks))
    return PackedSequence(data, torch.from_numpy(counts), *indices)


def to_nested(self: PackedRows, dim: int | None = None) -> Tensor:
    """Return a nested tensor that is jagged in `dim`.

    The default for `dim` is the dynamic dimension, or 1 if there is none.
    """
    dim = (*self._axes, 1)[0] if dim is None else normal_dim(dim, self.dim())
    if dim == 0 and self._skip():
        raise ValueError("Dimension 0 is the batch, and cannot be the jagged one.")
    rows, layout = _along(self, "to_nested()", dim)
    shortest, longest = np.sort(layout.counts)[[0, -1]].tolist() if self.batch_size else (0, 0)
    # Nested tensors combine only if they have the very same offsets, so those are cached.
    bounds = layout.index("nested offsets", rows.device, lambda: _offsets(layout))
    rows = rows.movedim(0, dim - 1).transpose(0, dim - 1)
    nested = torch.nested.nested_tensor_from_jagged(
        rows, bounds, min_seqlen=shortest, max_seqlen=longest
    )
    return nested if dim == 1 else nested.transpose(1, dim)
