"""The convenience methods of salesforce/matchbox. Each takes a batch or a plain tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.masked.axes import normal_dim
from matchbox.masked.padded_sizes import BatchSize
from matchbox.masked.storage import PackedRows
from matchbox.values.layout import Layout, index_tensor
from matchbox.values.number import Number


def batch_zeros(self: Tensor, *sizes: Any) -> Tensor:
    """Return zeros of shape `(1, *sizes)` for each example, by default of the example's shape."""
    return self.new_zeros((1, *sizes)) if sizes else torch.zeros_like(self)


def batch_ones(self: Tensor, *sizes: Any) -> Tensor:
    """Return ones of shape `(1, *sizes)` for each example, by default of the example's shape."""
    return self.new_ones((1, *sizes)) if sizes else torch.ones_like(self)


def batch_empty(self: Tensor, *sizes: Any) -> Tensor:
    """Like `batch_zeros`, but the values are not initialised."""
    return self.new_empty((1, *sizes)) if sizes else torch.empty_like(self)


def split_dim(self: Tensor, dim: int, split_by: int) -> Tensor:
    """Turn a dimension of size `s` into two, of sizes `s // split_by` and `split_by`."""
    return torch.unflatten(self, dim, (-1, split_by))


def join_dims(self: Tensor, dim1: int, dim2: int) -> Tensor:
    """Move `dim2` to just after `dim1`, and merge the two."""
    dim1, dim2 = _pair(self, dim1, dim2)
    first = dim1 - (dim2 < dim1)
    joined = self.movedim(dim2, first + 1).flatten(first, first + 1)
    if first == 0 and isinstance(joined, PackedRows):
        joined._lanes.folded = True
    return joined


def causal_mask(self: Tensor, in_dim: int, out_dim: int) -> Tensor:
    """Mask attention scores, so that a later softmax gives no weight to future positions.

    An entry is masked if its position along `in_dim` is greater than its position along `out_dim`.
    """
    in_dim, out_dim = _pair(self, in_dim, out_dim)
    dims = sorted((in_dim, out_dim))
    later = self.new_ones([self.size(dim) for dim in dims], dtype=torch.bool)
    later = later.tril(-1) if in_dim < out_dim else later.triu(1)
    for dim in range(dims[0], self.dim()):
        later = later if dim in dims else later.unsqueeze(dim - dims[0])
    # Not -inf, which would give a NaN gradient to a learned scale that is applied afterwards.
    return self.masked_fill(later, max(-1e10, torch.finfo(self.dtype).min))


def _pair(x: Tensor, a: int, b: int) -> tuple[int, int]:
    a, b = normal_dim(a, x.dim()), normal_dim(b, x.dim())
    if a == b:
        raise ValueError(f"The two dimensions must differ, but both are {a}.")
    return a, b


def size_as_tensor(self: Tensor, dim: int) -> Tensor:
    """Each example's size in `dim`, as an int64 tensor of shape `(1,)`."""
    dim = normal_dim(dim, self.dim())
    if not isinstance(self, PackedRows) or dim not in self._axes:
        return torch.tensor([self.size(dim)], device=self.device)
    with private.unobserved():
        sizes = np.array(self._sizes()[dim])[:, None]
        return self._wrap(index_tensor(sizes, self.device), Layout.of(self._lanes))


def new(self: PackedRows, *args: Any, **kwargs: Any) -> Any:
    """PyTorch's legacy constructor, for programs that were written for salesforce/matchbox.

    `x.new(n)` returns an ordinary vector that all examples share, because those programs build
    tables such as position encodings in it.
    """
    if len(args) == 1 and type(args[0]) in (int, BatchSize):
        return self._rows.new(*args, **kwargs)
    if not kwargs and all(type(size) in (int, Number) for size in args):
        return self.new_empty(args or (0,))
    return Tensor.new(self, *args, **kwargs)


HELPERS = (batch_zeros, batch_ones, batch_empty, split_dim, join_dims, causal_mask, size_as_tensor)
