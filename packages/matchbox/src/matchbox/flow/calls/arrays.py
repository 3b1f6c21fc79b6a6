"""Turn a column of NumPy arrays into a batch, with one copy in place of a call for each example."""

from typing import Any

import numpy as np
import torch

from matchbox import private
from matchbox.flow.per_group import active
from matchbox.masked.packing import from_flat
from matchbox.tracking import ownership
from matchbox.tracking.twins import Loan
from matchbox.values.base import find
from matchbox.values.columns import DECLINED, column

_CONVERTERS = (torch.tensor, torch.as_tensor, torch.from_numpy)


def as_batch(func: Any, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """`func(array, **options)` for each running example, or `DECLINED`."""
    if len(args) != 1 or not any(func is converter for converter in _CONVERTERS):
        return DECLINED
    lanes = active()
    arrays = column(args[0], lanes)
    if not arrays or not options.keys() <= {"dtype", "device"} or find(options) is not None:
        return DECLINED
    if set(map(type, arrays)) != {np.ndarray} or not _are_alike(arrays):
        return DECLINED
    flat = np.concatenate([x.reshape(-1) for x in arrays])
    try:
        values = func(flat, **options)
    except (TypeError, RuntimeError):
        return DECLINED  # Each example gets its own error.
    shapes = np.array([x.shape for x in arrays], np.int64).reshape(len(arrays), -1)
    sizes = [int(own[0]) if (own == own[0]).all() else own.copy() for own in shapes.T]
    with private.unobserved():
        shares_memory = values.data_ptr() == flat.ctypes.data
        if shares_memory and any(map(ownership.makers, arrays)):
            return DECLINED  # The call may yet write to an array that it has made.
        batch = from_flat(values.clone(), sizes, lanes)
    return Loan([]).cover(batch) if shares_memory else batch  # A write would miss the arrays.


def _are_alike(arrays: list[Any]) -> bool:
    kinds = {(x.dtype, x.ndim, x.flags.c_contiguous) for x in arrays}
    dtype, _, is_dense = kinds.pop()
    return not kinds and is_dense and dtype.isnative and dtype.kind in "biufc"
