"""Look-ups of ids."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, make_static
from matchbox.masked.packing import like, split_sizes
from matchbox.rules.operands.broadcasting import as_batch, same_shape, sizes_of
from matchbox.rules.table import decline_if, rule, varies
from matchbox.values.layout import index_tensor


def _frequencies(ids: MaskedBatch, limit: int) -> Tensor:
    """How often each id occurs in its own example."""
    owners = ids._layout.owner_index(ids.device)
    keys = (ids._rows + limit * owners.view(-1, *[1] * (ids._rows.dim() - 1))).contiguous()
    ordered = keys.flatten().sort().values
    return torch.searchsorted(ordered, keys, right=True) - torch.searchsorted(ordered, keys)


def _divided(gradient: Tensor, counts: Tensor) -> Tensor:
    """PyTorch's second derivative takes no account of the frequencies, so ours must not."""
    gradient = gradient.clone()
    gradient.detach().div_(counts)
    return gradient


@rule(F.embedding)
def embedding(
    input: MaskedBatch, weight: Tensor, *, scale_grad_by_freq: bool = False, **options: Any
) -> Any:
    decline_if(varies(scale_grad_by_freq, *options.values()))
    if varies(weight):
        decline_if(
            scale_grad_by_freq or options.get("max_norm") is not None or options.get("sparse")
        )
        return _in_own_tables(as_batch(input), as_batch(weight), options.get("padding_idx"))
    decline_if(scale_grad_by_freq and options.get("sparse"))
    rows = F.embedding(input._rows, weight, **options)
    if scale_grad_by_freq and rows.requires_grad:
        counts = _frequencies(input, len(weight))[..., None]
        rows.register_hook(lambda grad: _divided(grad, counts))  # type: ignore[no-untyped-call]
        rows = rows.clone()  # The result's own gradient is not scaled.
    return like(input, rows)


def _in_own_tables(ids: MaskedBatch, tables: MaskedBatch, padding: int | None) -> MaskedBatch:
    decline_if(tables.dim() != 2 or ids.dtype not in (torch.int32, torch.int64))
    tables = make_static(tables, 1)
    heights = np.broadcast_to(tables._sizes()[0], ids._lanes.count)
    decline_if(padding is not None and not -heights.min() <= padding < heights.min())
    places = np.stack([heights.cumsum() - heights, heights])[:, ids._layout.owners]
    start, height = index_tensor(places, ids.device).view(2, -1, *[1] * (ids._rows.dim() - 1))
    # An id that is out of range must fail, and not reach a neighbour's table.
    index = (ids._rows + start).masked_fill_((ids._rows < 0) | (ids._rows >= height), -1)
    rows = F.embedding(index, tables._rows.flatten(0, -2))
    if padding is not None and rows.requires_grad:
        rows = rows.where((ids._rows != padding % height).unsqueeze(-1), rows.detach())
    return like(ids, rows)


@rule(F.embedding_bag)
def embedding_bag(
    input: MaskedBatch,
    weight: Tensor,
    *,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    **options: Any,
) -> Any:
    decline_if(varies(weight, *options.values()) or options.get("scale_grad_by_freq"))
    bags, length = input._sizes()
    decline_if(offsets is not None or not np.all(length))
    ids, shares = make_dynamic(input, (0, 1)), per_sample_weights
    if shares is not None:
        decline_if(not same_shape(sizes_of(shares), (bags, length)))
        shares = make_dynamic(as_batch(shares), (0, 1))._rows
    layout = ids._layout
    lengths = np.repeat(layout.sizes[1], layout.sizes[0])
    starts = layout.index("bags", ids.device, lambda: lengths.cumsum() - lengths).to(ids.dtype)
    options["include_last_offset"] = False
    rows = F.embedding_bag(ids._rows, weight, starts, per_sample_weights=shares, **options)
    out, axes, static = split_sizes([bags, rows.size(1)], ids._lanes)
    return wrap(rows.view(out.total, *static), out, axes)


@rule(F.one_hot)
def one_hot(x: MaskedBatch, /, num_classes: int = -1) -> Any:
    decline_if(varies(num_classes) or num_classes < 0)
    return like(x, F.one_hot(x._rows, num_classes))
