"""Type promotion as the loop has it.

There, Python numbers and 0-d tensors have less say in the dtype than other tensors. As rows they
have one dimension, and so a full say. They are therefore cast ahead.
"""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.packing import like
from matchbox.values.layout import Layout, index_tensor
from matchbox.values.number import Number

_has_autocast = functools.cache(torch.amp.is_autocast_available)
_HALF_MAX = torch.finfo(torch.float16).max


def is_scalar(x: Any) -> bool:
    """Whether this is one value for each example: a number or a 0-d batch."""
    return isinstance(x, Number) or (isinstance(x, MaskedBatch) and not x.dim())


def stand_in(x: Any) -> Any:
    """A tiny operand that PyTorch checks and promotes as it would one example's."""
    if isinstance(x, Number):
        return x._numbers[0]
    if isinstance(x, Tensor):
        return torch.ones((1,) * min(x.dim(), 1), dtype=x.dtype, device="cpu")
    return x


def autocasting(device: str) -> bool:
    return _has_autocast(device) and torch.is_autocast_enabled(device)


def empty_stand_in(x: Any) -> Any:
    """A stand-in that its device's autocast sees. It is left empty, so as to cost no kernel."""
    if isinstance(x, Number) or not isinstance(x, Tensor):
        return stand_in(x)
    return torch.empty((0,) * min(x.dim(), 1), dtype=x.dtype, device=x.device)


def common_dtype(operands: Sequence[Any]) -> torch.dtype:
    tensors = [x for x in operands if isinstance(x, Tensor)]
    kinds = frozenset(
        (type(x._numbers[0]), False) if isinstance(x, Number) else (x.dtype, x.dim() > 0)
        for x in tensors
    )
    return _common_dtype(kinds, torch.get_default_dtype())


@functools.cache
def _common_dtype(kinds: frozenset[tuple[Any, bool]], default: torch.dtype) -> torch.dtype:
    weakest_first = sorted(kinds, key=lambda kind: (isinstance(kind[0], torch.dtype), kind[1]))
    tiers: dict[Any, torch.dtype] = {}
    for kind, ranked in weakest_first:
        dtype = {bool: torch.bool, int: torch.int64, float: default}.get(kind, kind)
        tier = dtype is kind, ranked
        tiers[tier] = torch.promote_types(tiers.get(tier, dtype), dtype)
    return functools.reduce(
        lambda weak, strong: torch.result_type(
            torch.empty((), dtype=weak, device="cpu"), torch.empty(1, dtype=strong, device="cpu")
        ),
        tiers.values(),
    )


def _number_rows(value: Number, dtype: torch.dtype, device: torch.device) -> MaskedBatch:
    """A number as a 0-d example. It must fit, since some ops wrap around and others raise."""
    numbers = np.array(value._numbers)
    if dtype.is_floating_point or dtype.is_complex:
        fits = np.abs(numbers[np.isfinite(numbers)]).max(initial=0).item() <= torch.finfo(dtype).max
    else:
        limits = torch.iinfo(torch.int64 if dtype == torch.bool else dtype)
        fits = limits.min <= numbers.min().item() and numbers.max().item() <= limits.max
    if not fits:
        raise ValueError(f"{dtype} does not hold the number.")
    return wrap(index_tensor(numbers, device, dtype), Layout.of(value._lanes))


def promote(operands: Sequence[Any], among: Sequence[Any], dtype: Any = None) -> list[Any]:
    """The operands with numbers as batches, and 0-d ones in the result's dtype and device."""
    if not any(map(is_scalar, operands)):
        return list(operands)
    dtype = dtype or common_dtype(operands)
    tensors = [x for x in among if isinstance(x, Tensor) and not isinstance(x, Number)]
    devices = [x.device for x in tensors if x.dim() or x.device.type != "cpu"]
    device = devices[0] if devices else torch.device("cpu")

    def cast(x: Any) -> Any:
        if isinstance(x, Number):
            return _number_rows(x, dtype, device)
        if not isinstance(x, Tensor) or x.dim():
            return x
        # Some ops refuse bools, and some take only a real weight beside complex values.
        keep = x.dtype in (torch.bool, dtype.to_real())
        rows = x._rows if isinstance(x, MaskedBatch) else x
        rows = rows.to(device if rows.is_cpu else rows.device, x.dtype if keep else dtype)
        return like(x, rows) if isinstance(x, MaskedBatch) else rows

    return [cast(x) for x in operands]


def as_value(value: Any, dtype: torch.dtype, device: torch.device) -> MaskedBatch:
    """A per-example value to fill a tensor of this dtype with."""
    if isinstance(value, Number):
        return _number_rows(value, dtype, device)
    if not isinstance(value, MaskedBatch) or value.dim():
        raise TypeError("A fill value must be a number or a 0-d tensor.")
    if torch.promote_types(value.dtype, dtype) != dtype:
        if value.is_complex() or not dtype.is_floating_point or dtype.itemsize < 2:
            raise TypeError(f"{dtype} may not hold the value.")
        # Only float16 has a range that is worth waiting for the device. Some ops raise beyond it.
        if dtype == torch.float16 and (value._rows.nan_to_num(0, 0, 0).abs() > _HALF_MAX).any():
            raise ValueError(f"{dtype} does not hold the value.")
    return like(value, value._rows.to(device, dtype))
