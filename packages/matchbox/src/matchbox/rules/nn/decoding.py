"""Attention of a few new queries on keys and values of uneven lengths, without gradients."""

import weakref
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, growing, wrap
from matchbox.masked.growing import Buffer
from matchbox.rules.operands.finite import require_finite
from matchbox.tracking import ownership
from matchbox.values.layout import Layout, index_tensor


def attend(q: Any, k: Any, v: Any, mask: Any, scale: float | None, grouped: bool) -> Any:
    """One kernel on the buffers of `growing`, or None if these are no such operands."""
    if not type(q) is type(k) is type(v) is MaskedBatch or q._axes or q._rank != 4:
        return None
    layout = k._layout
    if not (_fits(k, layout) and _fits(v, layout)) or q._rows.requires_grad:
        return None
    (count, n, heads, length, _), longest = q._rows.shape, layout.ranges[0][1]
    outer = k._sample().shape[1:3]
    if outer != v._sample().shape[1:3] or outer[0] != n or not (grouped or outer[1] == heads):
        return None
    bias: Any = _padding(layout, n, q._rows)
    if mask is not None and (bias := _with_mask(bias, mask, layout, q._rows)) is None:
        return None
    (keys, key_end), (values, value_end) = _buffer(k), _buffer(v)
    is_padded = layout.box is None  # Or else this is the loop's own kernel on its own sizes.
    if is_padded:  # As in the rule for any attention, and for the same reason.
        require_finite(q._rows)
        if keys.finite < key_end:
            require_finite(keys.flat.narrow(2, keys.finite, key_end - keys.finite))
            keys.finite = key_end
    out = F.scaled_dot_product_attention(
        q._rows.flatten(0, 1),
        keys.flat.narrow(2, key_end - longest, longest),
        values.flat.narrow(2, value_end - longest, longest),
        bias if is_padded or mask is not None else None,
        scale=scale,
        enable_gqa=grouped,
    )
    out = require_finite(out) if is_padded else out
    return wrap(out.view(count, n, heads, length, out.size(3)), q._layout)


def _fits(x: MaskedBatch, layout: Layout) -> bool:
    is_alike = x._layout is layout or x._layout.matches(layout)
    if growing.buffer_of(x) is not None:
        return is_alike
    return is_alike and growing.suits(x) and not x._rows.requires_grad


def _buffer(x: MaskedBatch) -> tuple[Buffer, int]:
    """That of a growing batch. An encoder's keys are padded too, once for all the steps."""
    if (found := growing.buffer_of(x)) is not None:
        return found
    rows, scope = x._rows, ownership.current()
    if scope is None or rows.is_inference():  # A write would go unseen.
        buffer = Buffer.of(x)
        return buffer, buffer.end
    state, key, padded = (x._layout, private.version(rows)), id(rows), scope.padded
    if key not in padded or padded[key][0] != state:
        padded[key] = state, Buffer.of(x), weakref.ref(rows, lambda _: padded.pop(key, None))
    return padded[key][1], padded[key][1].end


def _padding(layout: Layout, n: int, q: Tensor) -> Tensor:
    """What to add to the scores, so that no query sees the columns before its example's keys."""

    def make() -> Tensor:
        longest = layout.ranges[0][1]
        is_real = np.arange(longest) >= longest - layout.sizes[0].repeat(n)[:, None]
        return index_tensor(np.where(is_real, 0, -np.inf)[:, None, None], q.device, q.dtype)

    return layout.keep(("padding", n, q.dtype, q.device), make)


def _with_mask(bias: Tensor, mask: Any, layout: Layout, q: Tensor) -> Tensor | None:
    """`bias` with the user's mask, if that has an entry for each key."""
    if type(mask) is not MaskedBatch or mask._axes != (3,) or mask._rank != 4:
        return None
    rows = mask._rows
    if rows.requires_grad or rows.dtype not in (torch.bool, q.dtype):
        return None
    pairs = zip(rows.shape[1:], q.shape[1:4], strict=True)
    if not mask._layout.matches(layout) or any(own not in (1, full) for own, full in pairs):
        return None
    if rows.dtype is torch.bool:
        rows = torch.zeros_like(rows, dtype=q.dtype).masked_fill_(~rows, -torch.inf)
    padded = Buffer.of(wrap(rows, layout, (2,))).data.mT
    return padded.expand(-1, q.size(1), -1, -1, -1).flatten(0, 1) + bias
