"""Attention on packed rows, with no padding, by PyTorch's variable-length flash kernel."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.masked.gathering import HALVES
from matchbox.masked.packing import like
from matchbox.rules.nn.bands import Window, window_of
from matchbox.rules.operands.promotion import autocasting

_ALIGNMENT = 8  # The kernel loads 16 bytes at a time.


def runs_flash(q: Tensor, k: Tensor, v: Tensor, dropout: float) -> bool:
    """Whether the device and the user's `sdpa_kernel` allow it, for `[rows, heads, width]`."""
    dense = [x.transpose(0, 1).unsqueeze(0) for x in (q, k, v)]
    grouped = q.size(1) != k.size(1)
    params = torch.backends.cuda.SDPAParams(*dense, None, dropout, False, grouped)  # type: ignore[arg-type,call-arg]
    return torch.backends.cuda.can_use_flash_attention(params)


def has_flash(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip


def attend(
    q: Any,
    k: Any,
    v: Any,
    causal: bool,
    scale: float | None,
    dropout: float = 0.0,
    mask: Any = None,
) -> Any:
    """Attention with no mask or a sliding window, or None where the kernel cannot give it.

    The tensors have one rank, and `k` and `v` have as many heads as `q` or a divisor of that.
    """
    if not has_flash(q.device) or not all(isinstance(x, MaskedBatch) for x in (q, k, v)):
        return None
    if any(x._axes != (q.dim() - 2,) for x in (q, k, v)):
        return None
    queries, keys = q._layout.sizes[0], k._layout.sizes[0]
    if ((queries == 0) != (keys == 0)).any():
        return None
    if not np.ptp(queries) and not np.ptp(keys):
        return None  # A rectangle already, for which PyTorch has more kernels to choose from.
    if causal and (queries != keys).any():
        return None  # The kernel aligns the last query and key, where PyTorch aligns the first.
    shape, width = q._rows.shape, q._rows.size(-1)
    (dtype, *others) = {_dtype(x) for x in (q, k, v)}
    if others or dtype not in HALVES or width % _ALIGNMENT or not 0 <= dropout < 1:
        return None
    if k._rows.shape != v._rows.shape or k._rows.shape[1:-2] != shape[1:-2] or not shape.numel():
        return None
    if len(shape) > 2 and shape[-2] % k._rows.size(-2):
        return None
    longest = int(queries.max()), int(keys.max())
    query, key, value = (_operand(x._rows.to(dtype)) for x in (q, k, v))
    if longest[0] == 1:  # With grouped queries, the kernel would take a route meant for inference.
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))
    if not runs_flash(query, key, value, dropout):
        return None
    window: Window | None = (None, 0 if causal else None)
    if mask is not None and (window := window_of(mask, queries, keys)) is None:
        return None
    offsets = _offsets(q), _offsets(k)
    out = private.flash_attention(query, key, value, *offsets, *longest, dropout, scale, window)
    return like(q, out.reshape(shape))


def _dtype(x: Tensor) -> torch.dtype:
    """The dtype that autocast would hand to attention. It does not know this kernel."""
    cast = x.is_floating_point() and x.dtype != torch.float64 and autocasting(x.device.type)
    return torch.get_autocast_dtype(x.device.type) if cast else x.dtype


def _operand(rows: Tensor) -> Tensor:
    """`[rows, heads, width]`, copied only if its memory must be realigned."""
    width = rows.size(-1)
    rows = rows.reshape(len(rows), -1, width)
    step, *inner = rows.stride()
    aligned = step > 0 and not step % _ALIGNMENT and not rows.storage_offset() % _ALIGNMENT
    if aligned and inner == [width, 1]:
        return rows
    return rows.clone(memory_format=torch.contiguous_format)


def _offsets(x: MaskedBatch) -> Tensor:
    """Where each example that has any rows starts, and where the last one ends."""
    layout = x._layout
    return layout.index(
        "varlen",
        x.device,
        lambda: np.append(layout.starts[layout.counts > 0], layout.total).astype(np.int32),
    )
