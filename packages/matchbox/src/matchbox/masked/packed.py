"""Building a batch from values and offsets, from padded data, or from PyTorch's packed types."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from matchbox import upcalls
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.building import integers, plain
from matchbox.masked.formats import time_major
from matchbox.masked.gathering import take
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.layout import Layout, spans


class _EveryBatch(type(Tensor)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return isinstance(instance, MaskedBatch)

    def __subclasscheck__(cls, subclass: type) -> bool:
        return issubclass(subclass, MaskedBatch)


class PackedBatch(MaskedBatch, metaclass=_EveryBatch):
    """A batch of sequences that lie end to end in `values`, which is not copied.

    Give either `offsets` or `lengths`. Example `i` is `values[None, offsets[i] : offsets[i + 1]]`.
    There is only one type of batch: every batch is an instance of both `PackedBatch` and
    `MaskedBatch`, and has the attributes and methods of both.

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
        """Build a batch from `data` of shape `(batch, steps, *sizes)`. The padding is ignored."""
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
        """Build a batch from a `PackedSequence`, with the sequences in their original order."""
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
        return _sequences(take(data, time_major(lengths, counts, ranks)), lengths)

    @staticmethod
    def from_nested(nested: Tensor) -> MaskedBatch:
        """Build a batch from a nested tensor. A jagged tensor is copied only if it has holes."""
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
    upcalls.install_patches()
    return wrap(values.unsqueeze(1), Layout.of(Lanes.all(len(lengths)), [lengths]), (dim,))
