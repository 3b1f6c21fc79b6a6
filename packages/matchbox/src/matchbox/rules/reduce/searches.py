"""Find where values belong in a sorted sequence, which may be each example's own."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.packing import flat_layout, flat_values, from_flat, like
from matchbox.rules.index.positions import per_row
from matchbox.rules.operands.broadcasting import as_batch, same_shape
from matchbox.rules.operands.promotion import promote, stand_in
from matchbox.rules.table import decline_if, rule, varies
from matchbox.values.layout import index_tensor
from matchbox.values.number import Number


@rule(torch.bucketize)
def bucketize(input: Any, boundaries: Tensor, **options: Any) -> Any:
    decline_if(boundaries.dim() != 1 or not options.keys() <= {"out_int32", "right"})
    return searchsorted(boundaries, input, **options)


@rule(torch.searchsorted)
def searchsorted(sorted_sequence: Tensor, input: Any, **options: Any) -> Any:
    decline_if(varies(*options.values()) or isinstance(sorted_sequence, Number))
    if not varies(sorted_sequence) and sorted_sequence.dim() == 1:
        x = promote([input, sorted_sequence], [sorted_sequence, input])[0]
        return like(x, torch.searchsorted(sorted_sequence, x._rows.contiguous(), **options))
    decline_if(options.get("sorter") is not None or not sorted_sequence.dim())
    # PyTorch's own checks, and the dtypes that it compares in and gives.
    dtype = torch.searchsorted(stand_in(sorted_sequence), stand_in(input), **options).dtype
    common = torch.result_type(stand_in(sorted_sequence), stand_in(input))
    if not isinstance(input, Tensor):
        decline_if(common is not sorted_sequence.dtype)
        input = torch.tensor(input, dtype=common, device=sorted_sequence.device)
    lines, x = as_batch(sorted_sequence), as_batch(promote([input], [sorted_sequence], common)[0])
    lead = lines._sizes()[:-1]
    decline_if(lines.device != x.device or (lead and not same_shape(lead, x._sizes()[:-1])))
    right = bool(options.get("right")) or options.get("side") == "right"
    found = _bisect(like(lines, lines._rows.to(common)), like(x, x._rows.to(common)), right)
    return from_flat(found.to(dtype), x._sizes(), x._lanes)


def _bisect(lines: MaskedBatch, x: MaskedBatch, right: bool) -> Tensor:
    """The kernel's own steps for all values at once, so NaN and disorder give its answers too."""
    sequence, values = flat_values(lines).detach(), flat_values(x).detach()
    source, layout = flat_layout(lines), flat_layout(x)
    length = np.full(x._lanes.count, lines._sizes()[-1])
    each = np.full(x._lanes.count, x._sizes()[-1] if lines.dim() > 1 else layout.counts)
    owners = layout.owners
    first = source.starts[owners] + layout.coords[0] // each[owners] * length[owners]
    start = low = index_tensor(first, values.device)
    high = start + per_row(length, layout, start)
    for _ in range(int(length.max()).bit_length()):
        middle = (low + high) >> 1
        seen = sequence[middle.clamp(max=len(sequence) - 1)]
        before = (seen > values if right else seen >= values) | (low == high)
        low, high = low.where(before, middle + 1), middle.where(before, high)
    return low - start
