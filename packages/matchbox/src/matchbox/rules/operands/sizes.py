"""Read a size that is given as a tensor."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.values.layout import Size
from matchbox.values.number import Number, as_size


def host_bound(value: Any) -> Size:
    """A size or a bound. It decides a shape, so a tensor must be read from its device."""
    if not isinstance(value, Tensor) or isinstance(value, Number):
        return as_size(value)
    if value.dtype not in (torch.int64, torch.int32):
        raise TypeError("A size is not an integer.")
    if not isinstance(value, MaskedBatch):
        return int(value)
    if (value._layout.counts != 1).any():
        raise ValueError("A size has several elements.")
    return value._rows.reshape(value._lanes.count).cpu().numpy().astype(np.int64)
