"""Leave inf and NaN to the loop, in rules that equal it for finite values only.

Zeros of padding, or another order of operations, make NaN in other places than PyTorch's kernel
does. Where the kernel does so depends on the sizes, so only the kernel itself can tell.
"""

import cmath
from typing import TypeVar

from torch import Tensor

from matchbox.masked import MaskedBatch

T = TypeVar("T", bound=Tensor)

_CHECKED_DEVICES = {"cpu"}  # On any other, the check would wait for the device.


def require_finite(x: T) -> T:
    """`x` itself. If it holds inf or NaN, the rule declines."""
    rows = x._rows if isinstance(x, MaskedBatch) else x
    if rows.device.type in _CHECKED_DEVICES:
        rows = rows.detach() if rows.requires_grad else rows
        # A sum is several times quicker than `isfinite`, but may overflow.
        if not cmath.isfinite(rows.sum().item()) and not rows.isfinite().all():
            raise ValueError("It met inf or NaN.")
    return x
