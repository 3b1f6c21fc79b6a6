"""Check what a user builds a batch from, and work out how it is stored."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from matchbox.state.lanes import Ints, Lanes
from matchbox.values.base import PerExample, PerExampleTensor
from matchbox.values.layout import Layout, stored_order


def check_examples(examples: list[Tensor], dims: Sequence[bool] | None) -> tuple[int, ...]:
    """The dimensions that `dims` declares dynamic, if the examples fit it and each other."""
    if not examples:
        raise ValueError("fromlist needs at least one example, to know the dtype and rank.")
    first, kinds = examples[0], set()
    for index, x in enumerate(examples):
        if not isinstance(x, Tensor) or isinstance(x, PerExampleTensor):
            raise TypeError(f"Example {index} is a {type(x).__name__}; pass plain tensors.")
        shape = x.shape
        if not shape or shape[0] != 1:
            raise ValueError(
                f"Example {index} has shape {tuple(shape)}, but an example has a leading "
                "dimension of 1. Add it with unsqueeze(0)."
            )
        kinds.add((len(shape), x.dtype, x.device))
        if len(kinds) > 1:
            raise ValueError(
                f"Example {index} is {x.dtype} of rank {x.dim()} on {x.device}, but example 0 is "
                f"{first.dtype} of rank {first.dim()} on {first.device}. Make them agree."
            )
    if dims is None:
        return ()
    if len(dims) != first.dim() - 1:
        raise ValueError(
            f"dims has {len(dims)} entries, but needs one for each of the {first.dim() - 1} "
            "dimensions after the leading 1."
        )
    for dim, dynamic in enumerate(dims, 1):
        if not dynamic and len(sizes := {x.size(dim) for x in examples}) > 1:
            raise ValueError(
                f"Dimension {dim} has sizes {sorted(sizes)}, but dims calls it static. "
                f"Set dims[{dim - 1}] to True."
            )
    return tuple(dim for dim, dynamic in enumerate(dims, 1) if dynamic)


def unpad(
    data: Tensor, mask: Tensor, dims: tuple[bool, ...]
) -> tuple[Tensor, Layout, tuple[int, ...]]:
    """The rows, layout and dynamic dimensions of padded data."""
    if any(not isinstance(x, Tensor) or isinstance(x, PerExampleTensor) for x in (data, mask)):
        raise TypeError("MaskedBatch takes plain tensors. For a list of examples, use fromlist.")
    if len(dims) != data.dim() - 1:
        raise ValueError(
            f"dims has {len(dims)} entries, but data has shape {tuple(data.shape)}. "
            "Give one bool for each dimension after the batch dimension."
        )
    axes = tuple(dim for dim, dynamic in enumerate(dims, 1) if dynamic)
    expected = tuple(n if dim == 0 or dim in axes else 1 for dim, n in enumerate(data.shape))
    if mask.shape != expected:
        raise ValueError(
            f"For data of shape {tuple(data.shape)} and dims {dims}, the mask must have shape "
            f"{expected}, not {tuple(mask.shape)}."
        )
    real = (mask != 0).cpu().numpy() if mask.numel() else np.zeros(0, np.bool_)
    real = real.reshape([expected[dim] for dim in (0, *axes)])
    inner = range(1, real.ndim)
    sizes = [real.any(tuple(d for d in inner if d != dim)).sum(1, np.int64) for dim in inner]
    layout = Layout.of(Lanes.all(len(data)), sizes)
    if real.sum() != layout.total or not real[layout.owners, *layout.coords].all():
        raise ValueError(
            "The mask must mark one block for each example, starting at position 0 of every "
            "dynamic dimension. Move the padding to the end, or use fromlist."
        )
    rows = data.unsqueeze(1).permute(0, *(1 + dim for dim in stored_order(axes, data.dim())))
    return rows[layout.padded_index(data.device)], layout, axes


def plain(tensor: Any, name: str, rank: int) -> Tensor:
    """An argument that must be an ordinary tensor of at least this rank."""
    if not isinstance(tensor, Tensor) or isinstance(tensor, PerExample) or tensor.is_nested:
        raise TypeError(f"{name} must be a plain tensor, not a {type(tensor).__name__}.")
    if tensor.dim() < rank:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}, but needs rank {rank} or more.")
    return tensor


def integers(value: Any, name: str, largest: int) -> Ints:
    """A copy on the host of lengths or offsets, which must lie between 0 and `largest`."""
    if isinstance(value, PerExample):
        raise TypeError(f"{name} must be a plain tensor or a list. A batch's own are x.{name}.")
    array = np.array(value.tolist() if isinstance(value, Tensor) else value)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(
            f"{name} must be integers in one dimension, not {array.dtype} of shape {array.shape}."
        )
    for index in ((array < 0) | (array > largest)).nonzero()[0]:
        raise ValueError(
            f"{name}[{index}] is {array[index]}, but the data allows only 0 to {largest}."
        )
    return array.astype(np.int64)
