"""Small products of a ragged matrix and one vector, as in a decoder's attention.

Each row is multiplied where it lies. Padding would cost more, since the lanes change so often.
"""

import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.values.layout import Layout

_MOST_ELEMENTS = 2**18  # Beyond this, the passes over memory cost more than padding.
_LONGEST = 1024  # `index_add` adds in sequence, so its error grows with the length.


def times_vector(a: Tensor, b: Tensor) -> MaskedBatch | None:
    """`a @ b` for operands of one dtype, or None if it is another kind of product."""
    if type(a) is not MaskedBatch or type(b) is not MaskedBatch:
        return None
    left, right = a._rows, b._rows
    if left.dtype not in (torch.float32, torch.float64) or len(a._axes) > 1 or len(b._axes) > 1:
        return None
    lead = max(a._rank - 2, 0)
    if max(left.numel(), right.numel()) > _MOST_ELEMENTS or lead != max(b._rank - 2, 0):
        return None
    if left.shape[1 : 1 + lead] != right.shape[1 : 1 + lead]:
        return None
    if a._axes == (a._rank - 1,) and b._axes == (lead,):
        return _weighted_sum(a, b)
    if a._rank > 1 and a._axes == (lead,) and not b._axes:
        return _scores(a, b, -1)
    if b._rank > 1 and b._axes == (lead + 1,) and not a._axes:
        return _scores(b, a, -2)
    return None


def _needs_no_padding(x: MaskedBatch) -> bool:
    """Whether the lengths are equal, and the rows are enough to pay for the general way."""
    return x._rows.numel() > _MOST_ELEMENTS // 8 and x._layout.box is not None


def _scores(matrix: MaskedBatch, vector: MaskedBatch, outer: int) -> MaskedBatch | None:
    """The inner product of each row with its example's vector, which may have a 1 at `outer`."""
    rows, layout, own = matrix._rows, matrix._layout, vector._rows
    if vector._rank > 1:
        own = own.squeeze(outer)
    if own.shape[1:] != rows.shape[1:] or _needs_no_padding(matrix):
        return None
    scores = (rows * own.index_select(0, layout.owner_index(rows.device))).sum(-1)
    if vector._rank == 1:
        return wrap(scores, layout, (0,))
    return wrap(scores.unsqueeze(-1), layout, matrix._axes)


def _weighted_sum(a: MaskedBatch, b: MaskedBatch) -> MaskedBatch | None:
    """For a dynamic inner dimension. The rows end with the outer ones, if there are such."""
    left, right, layout = a._rows, b._rows, a._layout
    if not layout.matches(b._layout) or layout.ranges[0][1] > _LONGEST:
        return None
    if _needs_no_padding(a) or _needs_no_padding(b):
        return None
    if min(a._rank, b._rank) > 1 and 1 not in (left.size(-1), right.size(-1)):
        return None
    if b._rank > 1:
        left = left.unsqueeze(-1)
    if a._rank > 1:
        right = right.unsqueeze(-2 if b._rank > 1 else -1)
    terms, out = left * right, Layout.of(layout.lanes)
    sums = terms.new_zeros(out.lanes.count, *terms.shape[1:])
    return wrap(sums.index_add_(0, layout.owner_index(terms.device), terms), out)
