"""The grouped product of a mixture of experts: each run of rows meets a matrix of its own."""

from typing import Any

import torch
from torch import Tensor

from matchbox import private
from matchbox.masked.axes import store_as
from matchbox.masked.packing import like
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.operands.reordering import Reordering
from matchbox.rules.table import decline_if, rule, varies


@rule(private.GROUPED_MM)
def grouped_mm(
    x: Tensor, mat2: Tensor, offs: Any = None, bias: Any = None, out_dtype: Any = None
) -> Any:
    """Sort the rows of all examples by expert, so that each expert has one product."""
    decline_if(varies(mat2) or bias is not None or (x.dim(), mat2.dim(), offs.dim()) != (2, 3, 1))
    x, ends = store_as(as_batch(x), [0]), store_as(as_batch(offs), [])._rows
    layout, device = x._layout, x.device
    decline_if(ends.dtype is not torch.int32 or ends.device != device)
    starts = layout.index("starts", device, lambda: layout.starts)[:, None]
    counts = layout.index("counts", device, lambda: layout.counts)[:, None]
    # The rows behind the last end belong to no expert. They are one more run, which is left unset.
    bounds = torch.cat([torch.zeros_like(starts), ends, counts], 1)
    decline_if(x.is_cpu and (bounds.diff() < 0).any())
    runs = (bounds[:, 1:].minimum(counts) + starts).flatten()
    places = torch.arange(layout.total, device=device)
    experts = torch.searchsorted(runs, places, right=True) % (ends.size(1) + 1)
    order = Reordering.on_device(experts.argsort(stable=True))
    rows = order(x._rows).contiguous()
    rows = private.GROUPED_MM(rows, mat2, ends.sum(0, dtype=torch.int32), out_dtype=out_dtype)
    return like(x, order.inverse(rows))
