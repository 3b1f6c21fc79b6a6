"""The packed face of a batch: values and offsets, and PyTorch's own packed types."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from matchbox.building import integers, plain
from matchbox.lanes import ACTIVE, Ints, Lanes
from matchbox.layout import Layout, index_tensor, spans
from matchbox.masked import MaskedBatch, add_methods, wrap
from matchbox.packing import normal_dim, store_as, take
from matchbox.values import Engine


class _EveryBatch(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, MaskedBatch)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, MaskedBatch)


class PackedBatch(MaskedBatch, metaclass=_EveryBatch):
    """A batch of sequences that lie one after another in `values`, which is not copied.

    Example `i` is `values[None, offsets[i] : offsets[i + 1]]`. Give `offsets` or `lengths`.
    There is one type of batch, so the result is a `MaskedBatch`, and every batch is an instance
    of both classes and has the names of both.

    >>> x = PackedBatch(torch.arange(5), lengths=[2, 3])
    >>> y = x.cumsum(1)
    >>> y.values, y.offsets
    (tensor([0, 1, 2, 5, 9]), tensor([0, 2, 5]))
    """

    def __new__(cls, values: Tensor, offsets: Any = None, *, lengths: Any = None) -> Any:
        total = len(plain(values, "values", 1))
        if (offsets is None) == (lengths is None):
            raise TypeError("PackedBatch takes either offsets or lengths.")
        if offsets is None:
            lengths = integers(lengths, "lengths", total)
            if lengths.sum() != total:
                raise ValueError(f"lengths add up to {lengths.sum()}, but values has {total} rows.")
            return _sequences(values, lengths)
        offsets = integers(offsets, "offsets", total)
        if not len(offsets) or offsets[0] != 0 or offsets[-1] != total:
            raise ValueError(
                f"offsets must start at 0 and end at {total}, the number of rows of values, but "
                f"are {offsets}. If these are lengths, pass them as lengths=."
            )
        lengths = np.diff(offsets)
        for index in (lengths < 0).nonzero()[0]:
            raise ValueError(
                f"offsets must not decrease, but {offsets[index + 1]} follows {offsets[index]}."
            )
        return _sequences(values, lengths)

    def __init__(self, values: Tensor, offsets: Any = None, *, lengths: Any = None) -> None:
        pass

    @staticmethod
    def from_padded(data: Tensor, lengths: Any, batch_first: bool = True) -> MaskedBatch:
        """Pack `data` of shape `(batch, steps, *sizes)`. The padding may hold anything."""
        data = plain(data, "data", 2)
        data = data if batch_first else data.transpose(0, 1)
        lengths = integers(lengths, "lengths", data.size(1))
        if len(lengths) != len(data):
            raise ValueError(
                f"There are {len(lengths)} lengths, but with batch_first={batch_first} the data "
                f"has {len(data)} examples."
            )
        layout = Layout(Lanes.all(len(lengths)), [lengths])
        return _sequences(data[layout.padded_index(data.device)], lengths)

    @staticmethod
    def from_packed_sequence(sequence: PackedSequence) -> MaskedBatch:
        """The sequences in their original order, whether or not they were sorted for packing."""
        if not isinstance(sequence, PackedSequence):
            raise TypeError(f"Expected a PackedSequence, not a {type(sequence).__name__}.")
        data = plain(sequence.data, "data", 1)
        counts = integers(sequence.batch_sizes, "batch_sizes", len(data))
        if counts.sum() != len(data) or (np.diff(counts) > 0).any():
            raise ValueError(
                f"batch_sizes must not increase, and must add up to the {len(data)} rows of "
                f"data, but are {counts}."
            )
        ranks = np.arange(counts.max(initial=0))
        if sequence.unsorted_indices is not None:
            given = integers(sequence.unsorted_indices, "unsorted_indices", len(ranks))
            if not np.array_equal(np.sort(given), ranks):
                raise ValueError(f"unsorted_indices must order {len(ranks)} examples: {given}.")
            ranks = given
        lengths = (-counts).searchsorted(-ranks).astype(np.int64)
        return _sequences(take(data, _time_major(lengths, counts, ranks)), lengths)

    @staticmethod
    def from_nested(nested: Tensor) -> MaskedBatch:
        """The components of a nested tensor. A jagged one is copied only if it has holes."""
        if not isinstance(nested, Tensor) or not nested.is_nested:
            raise TypeError(f"Expected a nested tensor, not a {type(nested).__name__}.")
        if nested.layout is not torch.jagged:
            return MaskedBatch.fromlist(component[None] for component in nested.unbind())
        dim = next(d for d, size in enumerate(nested.shape) if isinstance(size, torch.SymInt))
        jagged: Any = nested
        rows = jagged.values().movedim(dim - 1, 0)
        offsets = integers(jagged.offsets(), "offsets", len(rows))
        starts, given = offsets[:-1], jagged.lengths()
        lengths = integers(np.diff(offsets) if given is None else given, "lengths", len(rows))
        for index in (starts + lengths > len(rows)).nonzero()[0]:
            raise ValueError(f"Component {index} ends beyond the {len(rows)} rows of the values.")
        if np.array_equal(starts + lengths, offsets[1:]):
            return _sequences(rows[offsets[0] : offsets[-1]], lengths, dim)
        return _sequences(take(rows, spans(starts, lengths)), lengths, dim)


def _sequences(values: Tensor, lengths: Ints, dim: int = 1) -> MaskedBatch:
    Engine.start()
    return wrap(values.unsqueeze(1), Layout.of(Lanes.all(len(lengths)), [lengths]), (dim,))


def _time_major(lengths: Ints, counts: Ints, ranks: Ints) -> Ints:
    """Where each row of a batch lies in a `PackedSequence`, given each example's rank there."""
    steps = spans(np.zeros_like(lengths), lengths)
    return (counts.cumsum() - counts)[steps] + ranks.repeat(lengths)  # type: ignore[no-any-return]


def _along(x: MaskedBatch, name: str, dim: int = 1) -> tuple[Tensor, Layout]:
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


def values(self: MaskedBatch) -> Any:
    """The examples joined along dimension 1, of shape `(total length, *sizes)`.

    Under `@batch` it is the method that any tensor has.
    """
    if ACTIVE.get() is not None:
        return super(MaskedBatch, self).values
    return _along(self, "values")[0]


def lengths(self: MaskedBatch) -> Tensor:
    """Each example's number of rows in `values`, on the CPU."""
    return torch.from_numpy(_along(self, "lengths")[1].counts.copy())


def offsets(self: MaskedBatch) -> Tensor:
    """Where each example starts in `values`, and then where the last ends, on the CPU."""
    return torch.from_numpy(_offsets(_along(self, "offsets")[1]))


def _offsets(layout: Layout) -> Ints:
    return np.append(layout.starts, layout.total)


def to_padded(
    self: MaskedBatch, batch_first: bool = True, padding_value: float = 0
) -> tuple[Tensor, Tensor]:
    """Data of shape `(batch, longest, *sizes)` and the lengths, as `pad_packed_sequence` gives."""
    rows, layout = _along(self, "to_padded()")
    order = 1 if batch_first else -1
    shape = (self.batch_size, int(layout.counts.max(initial=0)))[::order]
    where = layout.padded_index(rows.device)[::order]
    data = rows.new_full((*shape, *rows.shape[1:]), padding_value).index_put_(where, rows)
    return data, torch.from_numpy(layout.counts.copy())


def to_packed_sequence(self: MaskedBatch) -> PackedSequence:
    """The examples as PyTorch's recurrent modules take them. They need not be sorted."""
    rows, layout = _along(self, "to_packed_sequence()")
    if not self.batch_size or not layout.counts.all():
        raise ValueError(
            "A PackedSequence cannot be empty or hold an example of length 0. Drop those with "
            "x.batch_select(x.size(1) > 0)."
        )
    order = (-layout.counts).argsort(kind="stable")
    ranks, counts = order.argsort(), np.bincount(layout.coords[0])
    data = take(rows, _time_major(layout.counts, counts, ranks).argsort())
    indices = (index_tensor(i, rows.device) for i in (order, ranks))
    return PackedSequence(data, torch.from_numpy(counts), *indices)


def to_nested(self: MaskedBatch, dim: int | None = None) -> Tensor:
    """A nested tensor that is jagged in `dim`: by default the dynamic dimension, or else 1."""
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


add_methods(*map(property, (values, lengths, offsets)), to_padded, to_packed_sequence, to_nested)
