"""Gather and add up many rows on the CPU, as a graph's layers do along its edges.

`scatter_add`, and the gradient of `index_select`, sort their index at each call. Here it is sorted
once, and `embedding_bag` adds up the rows in the same order, three times as fast.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.masked.absorbing import has_nan
from matchbox.state.lanes import Ints, lazy

_EDGES = "_edges"
_WIDE = 2


class Edges:
    """An index into `count` rows, which is in range and never changes."""

    def __init__(self, index: Tensor, count: int) -> None:
        self._index, self._count = index.detach().view(-1), count

    def mark(self, index: Tensor) -> None:
        """Let `of` find these from a tensor of the same entries."""
        vars(index)[_EDGES] = self

    @staticmethod
    def of(index: Tensor, rows: Tensor) -> "Edges | None":
        """Those that `index` is a view of, if they are the quicker way to move such rows."""
        is_wide = type(rows) is Tensor and rows.shape[1:].numel() >= _WIDE
        if not is_wide or rows.dtype != torch.float32 or not rows.is_cpu or private.has_tangents():
            return None
        found: Edges | None = vars(private.base_of(index)).get(_EDGES)
        return found if found and len(found._index) == len(index) else None

    def gather(self, rows: Tensor) -> Tensor:
        return _move(rows, self, False)

    def add_up(self, messages: Tensor) -> Tensor:
        return _move(messages, self, True)

    def maxima(self, rows: Tensor, messages: Tensor, include_self: bool) -> Tensor | None:
        """`scatter_reduce` with "amax", as a softmax over edges needs it: with no gradient."""
        if rows.requires_grad or not private.is_readable(messages) or has_nan(messages):
            return None
        best = self._reduce(messages, "max")
        is_reached = torch.from_numpy(self._counts > 0).view(-1, *[1] * (rows.dim() - 1))
        return torch.where(is_reached, best.maximum(rows) if include_self else best, rows)

    def _sums(self, messages: Tensor) -> Tensor:
        if private.is_readable(messages):
            return self._reduce(messages, "sum")
        zeros = messages.new_zeros(self._count, *messages.shape[1:])
        return zeros.index_add(0, self._index, messages)

    @lazy
    def _counts(self) -> Ints:
        return np.bincount(self._index.numpy(), minlength=self._count)

    @lazy
    def _bags(self) -> tuple[Tensor, Tensor]:
        """The edges in the order of their rows, and where each row's begin."""
        index = self._index.numpy()
        digits = index.astype(np.uint16) if self._count <= 2**16 else index  # A radix sort.
        order, starts = digits.argsort(kind="stable"), self._counts.cumsum() - self._counts
        return torch.from_numpy(order), torch.from_numpy(starts)

    def _reduce(self, messages: Tensor, mode: str) -> Tensor:
        order, starts = self._bags
        flat = F.embedding_bag(order, messages.flatten(1).contiguous(), starts, mode=mode)
        return flat.view(self._count, *messages.shape[1:])


class _Move(torch.autograd.Function):
    """Each of the two moves is the other's gradient."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, edges: Edges, adds: bool) -> Tensor:
        ctx.edges, ctx.adds = edges, adds
        return edges._sums(rows.detach()).detach() if adds else rows.index_select(0, edges._index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return _move(gradient.to_dense(), ctx.edges, not ctx.adds), None, None


_move = private.direct_apply(_Move)
