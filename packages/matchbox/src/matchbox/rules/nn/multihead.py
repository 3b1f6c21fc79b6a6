"""`nn.MultiheadAttention`, and with it PyTorch's transformer layers.

PyTorch's own function cannot be run through the rules: it hands any batch straight back to us.
"""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch
from matchbox.masked.axes import make_static
from matchbox.masked.packing import like
from matchbox.rules.nn.attention import Attention, attention
from matchbox.rules.nn.feedforward import linear
from matchbox.rules.operands.broadcasting import as_batch, broadcast, expanded, same_shape, sizes_of
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.rearrange.joins import cat
from matchbox.rules.rearrange.splits import chunk
from matchbox.rules.shape.dimensions import movedim, squeeze, unsqueeze
from matchbox.rules.shape.reshapes import unflatten
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.state.lanes import Lanes
from matchbox.values.base import lanes_for
from matchbox.values.layout import Size
from matchbox.values.number import from_size


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> MaskedBatch:
    out = linear(x, weight, bias) if varies(x, weight, bias) else F.linear(x, weight, bias)
    return as_batch(out)


def _require_shape(x: Tensor, *sizes: Size) -> None:
    if not same_shape(sizes_of(x), sizes):
        raise ValueError("An operand has the wrong shape.")


@rule(F.multi_head_attention_forward)
def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Any,
    in_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_weight: Tensor,
    out_bias: Tensor | None,
    *,
    key_padding_mask: Tensor | None,
    attn_mask: Tensor | None,
    **options: Any,
) -> Any:
    lanes = lanes_for((query, key, value, key_padding_mask, attn_mask, in_weight, out_weight))
    if key_padding_mask is not None and not options["training"]:
        _check_encoder(lanes)
    settings = [value for name, value in options.items() if not name.endswith("_proj_weight")]
    decline_if(varies(width, heads, bias_k, bias_v, add_zero_attn, dropout_p, *settings))
    decline_if(width % heads)
    decline_if(options["static_k"] is not None or options["static_v"] is not None)
    causal, need_weights, rank = options["is_causal"], options["need_weights"], query.dim()
    if rank not in (2, 3) or (causal and attn_mask is None) or (bias_k is None) != (bias_v is None):
        raise UncoveredError
    # Inputs are [length, *inner, width], where `inner` is the example's own batch, if it has one.
    (queries, *inner, _), keys = sizes_of(query), sizes_of(key)[0]
    if np.any(queries == 0) or np.any(keys == 0) or any(np.any(size == 0) for size in inner):
        raise UncoveredError
    _require_shape(query, queries, *inner, width)
    q, k, v = _project(query, key, value, in_weight, in_bias, options)
    for x, length in ((q, queries), (k, keys), (v, keys)):
        _require_shape(x, length, *inner, width)

    causal = causal and key_padding_mask is None and not need_weights  # Otherwise only a hint.
    scores = [*inner, heads, queries, keys]
    mask = None if causal else _mask(attn_mask, key_padding_mask, scores, query.dtype, lanes)
    extras: list[Any] = [] if bias_k is None else [(bias_k, bias_v)]
    if add_zero_attn:
        extras.append((k._rows.new_zeros(1, 1, width), v._rows.new_zeros(1, 1, width)))
    for pair in extras:
        k, v = (
            cat([x, expanded(extra.view(width), [1, *inner, width], lanes)], 0)
            for x, extra in zip((k, v), pair, strict=True)
        )
        if mask is not None:
            zero = torch.zeros(1, dtype=mask.dtype, device=mask.device)
            mask = cat([mask, expanded(zero, [*sizes_of(mask)[:-1], 1], lanes)], -1)

    # [length, *inner, width] -> [*inner, heads, length, width of a head]
    q, k, v = (movedim(_split_heads(x, heads), 0, -2) for x in (q, k, v))
    dropout_p, weights = dropout_p if options["training"] else 0.0, None
    if need_weights:
        task = Attention(q, k, v, mask)
        out, weights = _attend_with_weights(task, dropout_p, options["average_attn_weights"])
    else:
        q, k, v, mask = map(_four_dimensional, (q, k, v, mask))
        out = attention(q, k, v, mask, dropout_p, causal)
        out = out if inner else squeeze(out, 0)
    out = movedim(out, -2, 0)
    return _linear(like(out, out._rows.flatten(-2)), out_weight, out_bias), weights


def _project(q: Tensor, k: Tensor, v: Tensor, weight: Any, bias: Any, options: Any) -> Any:
    if options["use_separate_proj_weight"]:
        weights = [options[f"{name}_proj_weight"] for name in "qkv"]
    elif q is k is v:
        return chunk(_linear(q, weight, bias), 3, -1)
    else:
        weights = _thirds(weight)
    biases = [None] * 3 if bias is None else _thirds(bias)
    return [_linear(*args) for args in zip((q, k, v), weights, biases, strict=True)]


def _thirds(x: Tensor) -> Any:
    return chunk(x, 3, 0) if isinstance(x, MaskedBatch) else x.chunk(3)


def _four_dimensional(x: Any) -> Any:
    """The rank at which PyTorch attends, and so picks the same kernel."""
    return x if x is None or x.dim() != 3 else unsqueeze(x, 0)


def _split_heads(x: MaskedBatch, heads: int) -> MaskedBatch:
    x = make_static(x, x.dim() - 1)
    return like(x, torch.unflatten(x._rows, -1, (heads, -1)))


def _mask(
    pairs: Tensor | None, padding: Tensor | None, scores: list[Size], dtype: Any, lanes: Lanes
) -> Any:
    """The sum of both masks, which broadcasts against the scores."""
    *inner, heads, queries, keys = scores
    parts = []
    if pairs is not None and pairs.dim() == 2:
        _require_shape(pairs, queries, keys)
        parts.append(pairs)
    elif pairs is not None:
        _require_shape(pairs, math.prod([*inner, heads]), queries, keys)
        sizes = [from_size(size, lanes) for size in (*inner, heads)]
        parts.append(unflatten(pairs, 0, sizes))
    if padding is not None:
        _require_shape(padding, *inner, keys)
        parts.append(unsqueeze(unsqueeze(as_batch(padding), -2), -2))
    batches = [_additive(as_batch(x), dtype) for x in parts]
    return broadcast(torch.add, batches, {}) if len(batches) == 2 else next(iter(batches), None)


def _additive(mask: MaskedBatch, dtype: torch.dtype) -> MaskedBatch:
    if mask.is_floating_point():
        return mask
    return like(mask, torch.zeros_like(mask._rows, dtype=dtype).masked_fill_(mask._rows, -math.inf))


def _attend_with_weights(task: Attention, dropout_p: float, average: bool) -> tuple[Any, Tensor]:
    """Attention and its weights, which no fused kernel returns."""
    mixed = task.mask is not None and task.mask.dtype != task.q.dtype
    if mixed and not autocasting(task.q.device.type):
        raise TypeError("The mask has another dtype than the queries.")
    groups, outputs, kept = task.groups(), [], []
    for q, k, v, mask, _ in task.padded(groups, False):
        scores = (q * q.size(-1) ** -0.5) @ k.mT
        if mask is not None and mask.dtype == torch.bool:
            scores = scores.where(mask, -math.inf)
        elif mask is not None:
            scores = scores + mask.to(scores.dtype)
        weights = F.dropout(scores.softmax(-1), dropout_p)
        outputs.append(require_finite(weights @ v))
        kept.append(weights.mean(-3) if average else weights)
    outer = task.outer[:-1] if average else task.outer
    return groups.unpad(outputs, task.out), groups.unpad(kept, [*outer, task.queries, task.keys])


@rule(private.IS_LEFT_ALIGNED)
def is_left_aligned(src: Tensor, kept: Tensor) -> bool:
    """`TransformerEncoder` asks this before its shortcut. `_check_encoder` asks each example."""
    return True


def _check_encoder(lanes: Lanes) -> None:
    """No batch takes the encoder's shortcut, which writes zeros at masked positions."""
    missed = private.missed_encoder_shortcut()
    if missed is None:
        return
    padding, checked = missed
    mask = as_batch(padding)._narrow(lanes)
    for own in like(mask, mask._rows != 0)._unpack() if mask._rows.any() else ():
        if own.any() and (not checked or (own[:, 1:] >= own[:, :-1]).all()):
            raise refusal(
                "In evaluation, nn.TransformerEncoder writes zeros where src_key_padding_mask "
                "hides the end of an example, and cannot do so for a batch. Build it with "
                "enable_nested_tensor=False, or leave the padding out of the examples."
            )
