"""Histograms, and the distinct values of each example."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, normal_dim, store_as
from matchbox.masked.packing import flat_layout, flat_values, from_flat
from matchbox.rules.operands.broadcasting import as_batch, same_shape, sizes_of
from matchbox.rules.reduce.segments import reduced
from matchbox.rules.table import decline_if, rule, varies
from matchbox.values.layout import Layout


@rule("bincount")
def bincount(input: Tensor, weights: Tensor | None = None, minlength: int = 0) -> Any:
    decline_if(input.dim() != 1 or input.dtype != torch.int64 or type(minlength) is not int)
    x = make_dynamic(as_batch(input), [0])
    if weights is not None:
        decline_if(not same_shape(sizes_of(weights), x._sizes()) or not x._layout.counts.all())
        weights = make_dynamic(as_batch(weights), [0])._rows
    values, sizes = x._rows.cpu().numpy(), np.full(x._lanes.count, minlength)
    decline_if(min(values.min(initial=0), minlength) < 0)
    np.maximum.at(sizes, x._layout.owners, values + 1)
    layout = Layout.of(x._lanes, [sizes])
    bins = torch.from_numpy(layout.starts[x._layout.owners] + values).to(x.device)
    return wrap(bins.bincount(weights, layout.total), layout, (0,))


def _has_gradient(x: MaskedBatch) -> bool:
    """PyTorch gives these ops a backward pass that raises, so the fallback must make them."""
    return x._rows.requires_grad and torch.is_grad_enabled()


@rule("histc")
def histc(input: MaskedBatch, bins: int = 100, min: Any = 0, max: Any = 0) -> Any:
    decline_if(varies(bins, min, max) or _has_gradient(input))
    values, layout = flat_values(input), flat_layout(input)
    whole = values.is_cuda and values.dtype in (torch.int32, torch.int64)
    decline_if(not (whole or values.dtype in (torch.float32, torch.float64)))
    decline_if(type(bins) is not int or bins < 1 or not -np.inf < min <= max < np.inf)
    decline_if(whole and not (type(min) is type(max) is int))
    owners, dtype = layout.owner_index(values.device), values.dtype
    if whole:
        values = values.long()
    if min < max:
        low, high = (values.new_full((), end) for end in (min, max))
    else:  # Each example's own range.
        x = wrap(values, layout, (0,))
        low, high = (
            reduced(x, 0, False, lambda t, dims, op=op: op(t, dims, True), None)._rows
            for op in (torch.amin, torch.amax)
        )
        spare = (low == high).to(low.dtype)
        low, high = low - spare, high + spare
        decline_if(not ((high - low).isfinite() & (low < high)).all())
        low, high = low[owners], high[owners]
    # These are the kernel's own steps, so a value on an edge is rounded into the same bin.
    places = ((values - low) * bins).div(high - low, rounding_mode="trunc" if whole else None)
    inside = (low <= values) & (values <= high)
    places = places.masked_fill(~inside, 0).long().clamp(0, bins - 1)
    counts = owners.new_zeros(layout.lanes.count * bins)
    counts.index_add_(0, owners * bins + places, inside.long())
    return wrap(counts.view(-1, bins).to(dtype), Layout.of(layout.lanes))


@rule(torch.unique, Tensor.unique)
def unique(x: MaskedBatch, sorted: bool = True, *args: Any, **kwargs: Any) -> Any:
    decline_if(not sorted)
    return _distinct(torch.unique, x, *args, **kwargs)


@rule(torch.unique_consecutive, Tensor.unique_consecutive)
def unique_consecutive(x: MaskedBatch, *args: Any, **kwargs: Any) -> Any:
    return _distinct(torch.unique_consecutive, x, *args, **kwargs)


def _distinct(
    op: Any,
    x: MaskedBatch,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """Number the distinct values of all examples, and then the pairs of example and number."""
    decline_if(_has_gradient(x) or not x._rows.numel())
    decline_if(x.is_floating_point() and x._rows.isnan().any())
    if dim is None:
        rows, layout, axes = flat_values(x), flat_layout(x), (0,)
        decline_if(not x.dim() and op is torch.unique_consecutive)
    else:
        axes = (normal_dim(dim, x.dim()),)
        x = store_as(x, axes)
        rows, layout = x._rows, x._layout
        decline_if(not layout.counts.all())
    values, numbers = op(rows, return_inverse=True, dim=None if dim is None else 0)
    owners = layout.owner_index(rows.device)
    pairs, inverse, counts = op(
        owners * len(values) + numbers, return_inverse=True, return_counts=True
    )
    sizes = np.bincount((pairs // len(values)).cpu().numpy(), minlength=x._lanes.count)
    out = Layout.of(x._lanes, [sizes])
    # From the example's own rows, since another's zero may have another sign.
    places = torch.arange(len(rows), device=rows.device)
    firsts = torch.empty_like(pairs).scatter_reduce_(0, inverse, places, "amin", include_self=False)
    results = [wrap(rows.index_select(0, firsts), out, axes)]
    if return_inverse:
        inverse = inverse - out.index("starts", rows.device, lambda: out.starts)[owners]
        sizes_in = x._sizes() if dim is None else layout.sizes
        results.append(from_flat(inverse, sizes_in, x._lanes))
    if return_counts:
        results.append(wrap(counts, out, (0,)))
    return tuple(results) if len(results) > 1 else results[0]
