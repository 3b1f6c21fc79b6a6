"""Scaled dot-product attention, with one fused kernel for each group of similar lengths."""

import operator
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, growing
from matchbox.masked.packing import like
from matchbox.rules.linalg.contraction import Term, fit_labels, from_end
from matchbox.rules.nn import decoding, varlen
from matchbox.rules.operands.broadcasting import broadcast_sizes, same_shape, sizes_of
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.operands.size_groups import SizeGroups
from matchbox.rules.shape.dimensions import unsqueeze
from matchbox.rules.table import decline_if, rule, varies
from matchbox.values.base import lanes_for
from matchbox.values.layout import Size, same_size

_MASKS = (Tensor, torch.nn.Parameter, MaskedBatch)
_FUSED_RANKS = (3, 4) if torch.__version__ >= "2.14" else (4,)


class Attention:
    """The operands of attention, checked and brought to one rank."""

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, grouped: bool = False
    ) -> None:
        given = [x for x in (q, k, v, mask) if x is not None]
        if min(x.dim() for x in given[:3]) < 2 + grouped or given[-1].dim() < 2:
            raise ValueError("An operand has too few dimensions.")
        self.lanes, rank = lanes_for(given), max(x.dim() for x in (q, k, v))
        _check_sizes(sizes_of(q), sizes_of(k), sizes_of(v), mask, grouped)
        outer = from_end(rank - 2)
        fewer: list[Hashable] = [*outer[:-1], "key heads"] if grouped else outer
        labels = [*outer, "q", "c"], [*fewer, "k", "c"], [*fewer, "k", "v"], [*outer, "q", "k"]
        terms: list[Term] = [
            (_with_rank(x, rank), own) for x, own in zip(given, labels, strict=False)
        ]
        tensors, sizes = fit_labels(terms)
        self.q, self.k, self.v = tensors[:3]
        self.mask = None if mask is None else tensors[3]
        self.outer, self.queries, self.keys = [sizes[n] for n in outer], sizes["q"], sizes["k"]
        self.width, self.out = sizes["c"], [*self.outer, sizes["q"], sizes["v"]]
        if np.any((self.keys == 0) & (self.queries > 0)):
            raise ValueError("An example has queries but no keys.")
        if np.ptp(self.width):
            raise ValueError("The scale differs between examples.")
        self.fused = _fusable(q, k, v, mask, grouped)
        self.is_even = all(isinstance(s, int) or not np.ptp(s) for s in (*self.out, self.keys))
        self._notes: dict[Any, Any] = {}  # Shared with the copies that `of` makes.

    @classmethod
    def of(cls, q: Any, k: Any, v: Any, mask: Any, grouped: bool) -> "Attention":
        """The same, but the layers of a model check and plan for their sizes only once."""
        given = q, k, v, mask
        if type(q) is not MaskedBatch or any(type(x) not in _MASKS for x in (k, v)):
            return cls(q, k, v, mask, grouped)
        key = "attention", grouped, q.device, *map(_form, given)
        known: dict[str, Any] = q._layout.memo(key, dict)
        if not known:
            task = cls(q, k, v, mask, grouped)
            if all(map(operator.is_, given, (task.q, task.k, task.v, task.mask))):
                known.update(vars(task), q=None, k=None, v=None, mask=None)
            return task
        task = cls.__new__(cls)
        vars(task).update(known, q=q, k=k, v=v, mask=mask)
        return task

    def groups(self) -> SizeGroups:
        if "groups" not in self._notes:
            scores = [*self.outer, self.queries, self.keys]
            unit = 1 + int(np.max(self.width)) / 32
            self._notes["groups"] = SizeGroups.of(self.lanes, scores, unit, self.q.device)
        return self._notes["groups"]  # type: ignore[no-any-return]

    def _real_keys(self, groups: SizeGroups, causal: bool) -> Any:
        if (groups, causal) not in self._notes:
            # Under a causal mask, a real query may never look as far as the padding.
            hidden = causal and np.all(self.queries <= self.keys)
            keys = self.keys if isinstance(self.keys, int) else np.maximum(self.keys, 1)
            nothing = [None] * len(groups.members)
            found = nothing if hidden else groups.real_positions(keys, self.q.device)
            self._notes[groups, causal] = found
        return self._notes[groups, causal]

    def padded(self, groups: SizeGroups, causal: bool) -> Iterator[tuple[Any, ...]]:
        """Each group's queries, keys, values, a mask that hides the padding, and `is_causal`."""
        columns: list[Any] = [groups.pad(x, 0) for x in (self.q, self.k, self.v)]
        nothing = [None] * len(groups.members)
        # The mask lets a query of padding see the real keys, so that its softmax is finite.
        mask = self.mask
        columns.append(nothing if mask is None else groups.pad(mask, mask.dtype == torch.bool))
        columns.append(self._real_keys(groups, causal))
        for members, q, k, v, mask, real in zip(groups.members, *columns, strict=True):
            if q.size(0) != len(members):  # Shared queries still get each example's own dropout.
                q = q.expand(len(members), *q.shape[1:])
            if real is None:
                yield q, k, v, mask, causal
                continue
            real = real.view(len(real), *[1] * (q.dim() - 2), -1)
            if causal:
                real = real & real.new_ones(q.size(-2), k.size(-2)).tril()
            yield q, k, v, _restricted(mask, real), False


def _form(x: Any) -> Any:
    if type(x) is MaskedBatch:
        return x._layout, x._axes, x._rows.shape
    return None if x is None else x.shape


def _check_sizes(q: Any, k: Any, v: Any, mask: Tensor | None, grouped: bool) -> None:
    """Labels broadcast more freely than attention does."""
    if not same_size(q[-1], k[-1]) or not same_size(k[-2], v[-2]):
        raise ValueError("The keys do not fit the queries or the values.")
    if grouped:
        if np.ptp(q[-3]) or np.ptp(k[-3]) or not same_size(k[-3], v[-3]) or np.any(k[-3] == 0):
            raise ValueError("The numbers of heads differ.")
        k = [*k[:-3], 1, *k[-2:]]
        v = [*v[:-3], 1, *v[-2:]]
    scores = [*broadcast_sizes([q[:-2], k[:-2]]), q[-2], k[-2]]
    if mask is not None and _enlarges(sizes_of(mask), scores):
        raise ValueError("The mask is larger than the scores.")
    # With an empty operand, PyTorch returns zeros and forgets to broadcast them.
    empty = not all(s if isinstance(s, int) else s.all() for s in (*q, *k, *v))
    if empty and any(_enlarges(x[:-2], q[:-2]) for x in (k, v)):
        raise ValueError("An empty operand is broadcast.")


def _enlarges(sizes: list[Size], target: list[Size]) -> bool:
    full = broadcast_sizes([sizes, target])
    return not same_shape(full, target)


def _with_rank(x: Tensor, rank: int) -> Tensor:
    while x.dim() < rank:
        x = unsqueeze(x, 0) if isinstance(x, MaskedBatch) else x.unsqueeze(0)
    return x


def _restricted(mask: Tensor | None, real: Tensor) -> Tensor:
    if mask is None:
        return real
    return mask & real if mask.dtype == torch.bool else mask.where(real, -torch.inf)


@rule(F.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    decline_if(varies(dropout_p, is_causal, scale, enable_gqa))
    # A subclass of mask, such as `CausalBias`, has its own meaning and no values.
    decline_if(attn_mask is not None and (is_causal or type(attn_mask) not in _MASKS))
    if _are_static(query, key, value, attn_mask):
        given: Any = query, key, value, attn_mask
        q, k, v, mask = (x._rows.flatten(0, 1) if type(x) is MaskedBatch else x for x in given)
        out = F.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )
        return like(given[0], out.view(*given[0]._rows.shape[:4], out.size(3)))
    for x in key, value:
        if type(x) is MaskedBatch:
            x.__dict__[growing.ATTENDED] = True
    if not (dropout_p or is_causal or private.has_tangents()):
        out = decoding.attend(query, key, value, attn_mask, scale, enable_gqa)
        if out is not None:
            return out
    task = Attention.of(query, key, value, attn_mask, enable_gqa)
    out = varlen.attend(task.q, task.k, task.v, is_causal, scale, dropout_p, attn_mask)
    if out is not None:
        return out
    # Where a finite mask hides a whole row, the fused kernels' gradient is not the plain
    # formula's. So with a float mask they run only if they would for one example.
    either = attn_mask is None or attn_mask.dtype == torch.bool
    fusable = either or task.fused
    # Unless the loop's own kernel runs on the loop's sizes, NaN would land elsewhere.
    exact = task.fused and task.is_even
    if not exact:  # A kernel may turn scores of NaN into zeros, so its result is not enough.
        require_finite(query), require_finite(key)
    groups, pieces = task.groups(), []
    for q, k, v, mask, causal in task.padded(groups, is_causal):
        outer = tuple(map(_broadcast, q.shape[:-2], k.shape[:-2], v.shape[:-2]))
        fewer = (*outer[:-1], k.size(-3)) if enable_gqa else outer
        if enable_gqa:
            outer = (*outer[:-1], q.size(-3))
        if mask is not None and mask.dim() != 4:
            mask = _for_kernel(mask, (*outer[:-1], mask.size(-3)))
        q, k, v = _for_kernel(q, outer), _for_kernel(k, fewer), _for_kernel(v, fewer)
        if not fusable:
            q, k, v = q[None], k[None], v[None]
        out = F.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, causal, scale=scale, enable_gqa=enable_gqa
        )
        pieces.append((out if exact else require_finite(out)).view(*outer, *out.shape[-2:]))
    return groups.unpad(pieces, task.out)


def _are_static(q: Any, k: Any, v: Any, mask: Any) -> bool:
    """Whether the rows are the kernel's operands already, with the examples as its batch."""
    for x in (q, k, v, mask) if type(mask) is MaskedBatch else (q, k, v):
        if type(x) is not MaskedBatch or x._axes or x._rank != 4:
            return False
        if x._rows.size(1) != q._rows.size(1) or not x._rows.numel():
            return False
    return mask is None or type(mask) is MaskedBatch or (mask.dim() == 4 and mask.size(0) == 1)


def _fusable(q: Tensor, k: Tensor, v: Tensor, mask: Any, grouped: bool) -> bool:
    rank = q.dim()
    if rank not in _FUSED_RANKS or not rank == k.dim() == v.dim():
        return False
    if mask is not None and mask.dim() not in (2, rank):
        return False
    outer = sizes_of(q)[: -3 if grouped else -2]
    return all(all(map(same_size, outer, sizes_of(x))) for x in (k, v))


def _broadcast(q: int, k: int, v: int) -> int:
    return q if q != 1 else k if k != 1 else v


def _for_kernel(x: Tensor, outer: tuple[int, ...]) -> Tensor:
    """The fused kernels take four dimensions, and do not broadcast the first two."""
    if x.shape[:-2] != outer:
        x = x.expand(*outer, -1, -1)
    return x.unsqueeze(1) if x.dim() == 3 else x.flatten(0, -4)
