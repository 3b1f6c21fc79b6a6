"""Matrix products, over any dynamic dimensions."""

from typing import Any

import torch
from torch import Tensor

from matchbox.layout import Size, same_size
from matchbox.masked import MaskedBatch
from matchbox.packing import like, shared
from matchbox.rules.elementwise import sizes_of
from matchbox.rules.padding import Groups
from matchbox.rules.shapes import squeeze, unsqueeze
from matchbox.rules.table import per_example, rule
from matchbox.values import lanes_for


@rule("matmul __matmul__")
def matmul(a: Tensor, b: Tensor) -> Any:
    if not a.dim() or not b.dim():
        return NotImplemented
    if isinstance(a, MaskedBatch) and not per_example(b) and b.dim() <= 2:  # noqa: SIM102
        if a.dim() - 1 not in a._axes:
            return like(a, a._rows @ b)
    lanes = lanes_for((a, b))
    x, y = shared(a, lanes), shared(b, lanes)
    if x.dim() == 1:
        return squeeze(matmul(unsqueeze(x, 0), y), -2 if y.dim() > 1 else -1)
    if y.dim() == 1:
        return squeeze(matmul(x, unsqueeze(y, 1)), -1)
    while x.dim() != y.dim():
        x, y = (unsqueeze(x, 0), y) if x.dim() < y.dim() else (x, unsqueeze(y, 0))
    if not x._axes and not y._axes:
        return like(x, x._rows @ y._rows)
    left, right = x._sizes(), y._sizes()
    if not same_size(left[-1], right[-2]):
        raise ValueError("The inner sizes differ.")
    sizes = [*map(_outer_size, left[:-2], right[:-2]), left[-2], right[-1]]
    # A multiply-add is much cheaper than an element of an elementwise op.
    groups = Groups.of(lanes, [*sizes, left[-1]], 1 / 16, x.device)
    pairs = zip(groups.pad(x, 0), groups.pad(y, 0), strict=True)
    return groups.unpad([one @ two for one, two in pairs], sizes)


def _outer_size(a: Size, b: Size) -> Size:
    for one, other in ((a, b), (b, a)):
        if isinstance(one, int) and (one == 1 or same_size(one, other)):
            return other
    if not same_size(a, b):
        raise ValueError("The outer sizes differ.")
    return a


@rule(Tensor.__rmatmul__)
def reflected(b: Tensor, a: Tensor) -> Any:
    return matmul(a, b)


@rule("mm bmm", generic=True)
def fixed_rank(op: Any, a: Tensor, b: Tensor) -> Any:
    rank = 2 if op in (torch.mm, Tensor.mm) else 3
    if not a.dim() == b.dim() == rank or not all(map(same_size, sizes_of(a)[:-2], sizes_of(b))):
        return NotImplemented
    return matmul(a, b)


@rule("addmm")
def addmm(input: Tensor, mat1: MaskedBatch, mat2: Tensor, **scales: Any) -> Any:
    if (
        per_example(input, mat2, *scales.values())
        or input.dim() > 1
        or mat1._axes not in ((), (0,))
    ):
        return NotImplemented
    if mat1.dim() != 2:
        return NotImplemented
    rows = torch.addmm(input, mat1._rows.flatten(0, -2), mat2, **scales)
    return like(mat1, rows.view(*mat1._rows.shape[:-1], rows.size(-1)))
