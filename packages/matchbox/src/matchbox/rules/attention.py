"""Scaled dot-product attention, with one fused kernel for each group of similar lengths."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.layout import index_tensor, same_size
from matchbox.packing import make_dynamic, shared
from matchbox.rules.elementwise import expanded
from matchbox.rules.padding import Groups
from matchbox.rules.table import per_example, rule
from matchbox.values import lanes_for


@rule(F.scaled_dot_product_attention)
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    lanes, rank = lanes_for((query, key, value, attn_mask)), query.dim()
    if rank < 2 or per_example(dropout_p, is_causal, *options.values()):
        return NotImplemented
    q, k, v = (make_dynamic(shared(x, lanes), [rank - 2]) for x in (query, key, value))
    if any(x._axes != (rank - 2,) or x.dim() != rank for x in (q, k, v)):
        return NotImplemented
    *outer, queries, _ = q._sizes()
    keys = k._layout.sizes[0]
    if not k._layout.matches(v._layout) or np.any((keys == 0) & (queries > 0)):
        return NotImplemented
    lead = -2 if options.get("enable_gqa") else -1  # Then keys may have fewer heads.
    if any(x._rows.shape[1:lead] != q._rows.shape[1:lead] for x in (k, v)):
        return NotImplemented
    if is_causal and attn_mask is not None:
        return NotImplemented

    groups = Groups.of(lanes, [*outer, queries, keys], 1 + q._rows.size(-1) / 32, q.device)
    # Padding repeats a row of the same example, so no other example's values can leak in.
    qs, ks, vs = (groups.pad(x, None) for x in (q, k, v))
    masks: list[Any] = [None] * len(qs)
    if attn_mask is not None:
        heads = outer if any(s != 1 for s in shared(attn_mask, lanes)._sizes()[:-2]) else None
        sizes = [*(heads or [1] * len(outer)), queries, keys]
        masks = groups.pad(expanded(attn_mask, sizes, lanes), attn_mask.dtype == torch.bool)
    # Under a causal mask, a real query never looks as far as the padding.
    safe = is_causal and same_size(queries, keys)
    pieces = []
    for members, one, two, three, mask in zip(groups.members, qs, ks, vs, masks, strict=True):
        lengths, causal = np.maximum(keys[members], 1), is_causal
        if not safe and lengths.min() < two.size(-2):
            real = np.arange(two.size(-2)) < lengths.reshape(-1, *[1] * rank)
            if is_causal:
                real, causal = real & np.tri(one.size(-2), two.size(-2), dtype=np.bool_), False
            mask = _restricted(mask, index_tensor(real, q.device))
        shape = one.shape[:-1]
        if mask is not None and rank > 3:
            mask = mask.expand(*shape[:-2], *mask.shape[-3:])
        tensors = [x if x is None else _four_dimensional(x) for x in (one, two, three, mask)]
        out = F.scaled_dot_product_attention(*tensors, dropout_p, causal, **options)  # type: ignore[arg-type,call-arg]
        pieces.append(out.view(*shape, out.size(-1)))
    return groups.unpad(pieces, [*outer, queries, v._rows.size(-1)])


def _restricted(mask: Tensor | None, real: Tensor) -> Tensor:
    if mask is None:
        return real
    return mask & real if mask.dtype == torch.bool else mask.masked_fill(~real, -torch.inf)


def _four_dimensional(x: Tensor) -> Tensor:
    """The only rank that the fused kernels take."""
    return x.unsqueeze(1) if x.dim() == 3 else x.flatten(0, -4)
