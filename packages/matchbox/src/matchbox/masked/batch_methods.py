"""The methods of a batch that look across its examples. All keep gradients."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import unused
from matchbox.masked.axes import make_dynamic
from matchbox.masked.gathering import reread
from matchbox.masked.storage import Batch, PackedRows
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.base import PerExample
from matchbox.values.layout import Layout, index_tensor, logical_order, spans


def batch_sum(self: PackedRows, keep_shape: bool = False, *, scales: Any = None) -> Tensor:
    """Return the sum of all elements of all examples, as an ordinary scalar tensor.

    With `keep_shape=True`, the examples must have the same shape, and are added up element by
    element. This is how to add up per-example gradients. If you give `scales`, a batch with one
    number for each example, each example is first multiplied by its number.
    """
    rows, factors = self._across("batch_sum()"), None
    if scales is not None:
        own = scales._across("batch_sum()") if isinstance(scales, PackedRows) else None
        if own is None or own.numel() != self.batch_size or (scales._layout.counts != 1).any():
            raise ValueError("scales must be a batch with one number for each example.")
        dtype = torch.promote_types(rows.dtype, own.dtype)
        rows, factors = rows.to(dtype), own.reshape(-1).to(dtype)[self._layout.owners]
    if factors is not None and (self._axes or not keep_shape):
        rows, factors = rows * factors.view(-1, *[1] * (rows.dim() - 1)), None
    if not keep_shape:
        return rows.sum()
    if not self._axes:  # A product saves the scaled copy, which takes longer than the sum.
        return rows.sum(0) if factors is None else torch.tensordot(factors, rows, 1)
    if (box := self._layout.box) is None:
        raise ValueError("batch_sum(keep_shape=True) needs examples that all have one shape.")
    total = rows.reshape(self.batch_size, *box, *rows.shape[1:]).sum(0)
    return total.permute(logical_order(self._axes, self.dim()))


def batch_numel(self: PackedRows) -> int:
    """Return the number of elements of all examples together, not counting any padding."""
    self._check_across("batch_numel()")
    return self._rows.numel()


def batch_mean(self: PackedRows, per: str | None = None, *, weights: Any = None) -> Tensor:
    """Return a mean over the whole batch, as an ordinary scalar tensor.

    With `per="example"`, the default, the result is the mean of the examples' own means, so each
    example counts the same. With `per="element"`, each element counts the same, so long examples
    count more.

    `weights` may have one number for each example, as a batch, a list, an array or a tensor. It may
    also be a batch with a weight for each element, such as `labels != -100`, and then the default
    for `per` is "element". An element or example with a weight of 0 is left out, even if it is NaN.
    If all weights are 0, the mean is 0.
    """
    self._check_across("batch_mean()")
    if per not in (None, "element", "example"):
        raise ValueError(f"batch_mean takes per='example' or per='element', not {per!r}.")
    x: Any = self
    if weights is None:
        return unused.leave((x if per == "element" else x.mean())._rows).mean()
    if not (x.is_floating_point() or x.is_complex()):
        raise TypeError(f"batch_mean needs floats, not {x.dtype}. Call float() first.")
    weights = _as_weights(weights, x).to(x.device, torch.promote_types(x.dtype, torch.float32))
    if not weights.dim() and per != "element":
        x = x.mean()
    weights = weights.expand_as(x)
    counted = (weights != 0).any()
    x, weights = x.batch_select(counted), weights.batch_select(counted)
    if not x.batch_size:
        return x.batch_sum()  # type: ignore[no-any-return]
    terms = x.where(weights != 0, 0) * weights
    if per == "example" and x.dim():
        return (terms.sum() / weights.sum()).batch_mean().to(x.dtype)  # type: ignore[no-any-return]
    return (terms.batch_sum() / weights.batch_sum()).to(x.dtype)  # type: ignore[no-any-return]


def _as_weights(weights: Any, x: Any) -> Any:
    """A batch of scalars, or else one of the rank of `x`."""
    if isinstance(weights, PackedRows):
        own: Any = weights
        if own.dim() <= 1 and all(np.all(size == 1) for size in own._sizes()):
            return own.reshape(())
        if own.dim() == x.dim():
            return own
        raise ValueError(
            f"The weights have rank {own.dim()}, but the examples have rank {x.dim()}. Give each "
            "example one weight, or weights of its own rank."
        )
    values = weights.examples() if isinstance(weights, PerExample) else weights
    rows = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, np.float64))
    if rows.shape not in ((), (x.batch_size,)):  # One stands for all, as a size that they share.
        raise ValueError(
            f"The weights have shape {tuple(rows.shape)}, but there are {x.batch_size} examples. "
            "Give one for each example, or a batch with one for each element."
        )
    return x._wrap(rows.expand(x.batch_size).contiguous(), Layout.of(x._lanes))


def batch_cat(self: Batch, *others: Batch) -> Batch:
    """Return a new batch of these examples, followed by the examples of the `others`.

    Rank, dtype and device must agree. Any size may differ.
    """
    parts = [self, *others]
    for index, x in enumerate(parts):
        if not isinstance(x, PackedRows):
            raise TypeError(
                f"batch_cat takes batches as separate arguments, not a {type(x).__name__}. "
                "For a list, write MaskedBatch.batch_cat(*batches)."
            )
        x._check_across("batch_cat()")
        if (x.dim(), x.dtype, x.device) != (self.dim(), self.dtype, self.device):
            raise ValueError(
                f"Batch {index} is {x.dtype} of rank {x.dim()} on {x.device}, but batch 0 is "
                f"{self.dtype} of rank {self.dim()} on {self.device}. Make them agree."
            )
    axes = tuple(
        dim
        for dim, sizes in enumerate(zip(*(x._sizes() for x in parts), strict=True))
        if not all(isinstance(size, int) and size == sizes[0] for size in sizes)
    )
    parts = [make_dynamic(x, axes) for x in parts]
    sizes = [np.concatenate(own) for own in zip(*(x._layout.sizes for x in parts), strict=True)]
    layout = Layout.of(Lanes.all(sum(x.batch_size for x in parts)), sizes)
    spreads = list(itertools.pairwise([0, *itertools.accumulate(x.batch_size for x in parts)]))

    def route(bits: int) -> list[int]:
        return [(bits & (1 << end) - 1) >> start for start, end in spreads]

    return self._wrap(unused.routed(torch.cat([x._rows for x in parts]), route), layout, axes)


def batch_select(self: Batch, index: Any) -> Batch:
    """Return a new batch of some of the examples.

    `index` is a position, a slice, a list of positions, a mask with a bool for each example, or a
    condition such as `x.size(1) > 2`. Positions may be negative or repeated.
    """
    self._check_across("batch_select()")
    layout, chosen = self._layout, _positions(index, self.batch_size)

    def route(bits: int) -> list[int]:
        return [sum({1 << old for new, old in enumerate(chosen.tolist()) if bits >> new & 1})]

    unused.watch(self._rows)
    rows = unused.routed(self._rows.view_as(self._rows), route)
    selected = Layout.of(Lanes.all(len(chosen)), [size[chosen] for size in layout.sizes])
    sources = index_tensor(spans(layout.starts[chosen], selected.counts), rows.device)
    return self._wrap(reread(rows, sources), selected, self._axes)


def _positions(index: Any, count: int) -> Ints:
    everyone = np.arange(count, dtype=np.int64)
    if isinstance(index, slice):
        return everyone[index]
    if isinstance(index, PerExample):
        index = _condition(index)
    elif isinstance(index, Tensor):
        index = index.numpy(force=True)
    elif isinstance(index, (list, tuple)):
        index = [item.tolist() if isinstance(item, Tensor) else item for item in index]
    array = np.asarray(index)
    if array.ndim > 1 or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(
            "batch_select takes an int, a slice, or integers or bools in one dimension, not "
            f"{array.dtype} of shape {array.shape}."
        )
    if array.dtype.kind == "b":
        if array.ndim and len(array) != count:
            raise IndexError(f"The mask has {len(array)} entries, but the batch has {count}.")
        # One bool stands for all: it is what a condition on sizes gives when examples agree.
        return np.flatnonzero(np.broadcast_to(array, count))
    for position in array[(array < -count) | (array >= count)]:
        raise IndexError(f"Example {position} is out of range for a batch of {count}.")
    return everyone[array.reshape(-1).astype(np.int64)]


def _condition(value: PerExample) -> Any:
    if isinstance(value, PackedRows):
        rows = value._across("batch_select()")
        single = all(np.all(size == 1) for size in value._sizes())
        if rows.dtype == torch.bool and single:
            return rows.reshape(-1).numpy(force=True)
    elif all(type(flag) is bool for flag in value.examples()):
        return np.array(value.examples(), np.bool_)
    raise TypeError(
        "A per-example index of batch_select must be one bool for each example. Reduce it with "
        "any() or all(), or pass plain positions."
    )
