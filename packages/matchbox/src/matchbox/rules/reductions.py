"""Reductions and scans. Padding, where there is any, holds the op's neutral value."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from matchbox.layout import Size, index_tensor
from matchbox.masked import MaskedBatch, wrap
from matchbox.packing import like, normal_dim, numel, row_dim, split_sizes
from matchbox.rules.elementwise import broadcast, nary
from matchbox.rules.padding import Groups
from matchbox.rules.shapes import flatten, unsqueeze, without
from matchbox.rules.table import per_example, rule
from matchbox.values import rebuild


def _dims(x: MaskedBatch, dim: Any) -> list[int]:
    if dim is None:
        return list(range(x.dim()))
    dims = sorted(
        normal_dim(d, x.dim()) for d in (dim if isinstance(dim, (tuple, list)) else [dim])
    )
    if not dims or len(set(dims)) != len(dims):
        raise ValueError("The dimensions are missing or repeated.")
    return dims


def _each(result: Any, change: Any) -> Any:
    if isinstance(result, tuple):
        return rebuild(result, [change(item) for item in result])
    return change(result)


def _keep(x: MaskedBatch, dims: list[int], keepdim: bool) -> MaskedBatch:
    for dim in dims if keepdim else ():
        x = unsqueeze(x, dim)
    return x


@rule("sum")
def total(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dims = _dims(x, dim)
    rows = x._rows if dtype is None else x._rows.to(dtype)
    if dtype is None:
        dtype = rows.dtype if rows.is_floating_point() or rows.is_complex() else torch.int64
    static = [row_dim(x, d) for d in dims if d not in x._axes]
    if len(static) == len(dims):
        rows = rows.sum(static, dtype=dtype) if static else rows.to(dtype, copy=True)
        return _keep(without(x, rows, dims), dims, keepdim)
    # `index_add` adds in sequence, so it needs more precision than `sum` to be as accurate.
    wide = dtype
    if dtype.is_floating_point:
        wide = torch.float32 if dtype.itemsize < 4 or rows.device.type == "mps" else torch.float64
    rows = rows.sum(static, dtype=wide) if static else rows.to(wide)
    old = x._layout
    layout, axes, _ = split_sizes([s for d, s in enumerate(x._sizes()) if d not in dims], x._lanes)
    kept = tuple(i for i, axis in enumerate(x._axes) if axis not in dims)
    index = old.index(
        ("sum", kept), rows.device, lambda: layout.locate(old.owners, [old.coords[i] for i in kept])
    )
    rows = rows.new_zeros(layout.total, *rows.shape[1:]).index_add(0, index, rows)
    return _keep(wrap(rows.to(dtype), layout, axes), dims, keepdim)


def _divided(x: MaskedBatch, count: Size, dtype: torch.dtype) -> MaskedBatch:
    if isinstance(count, int):
        return like(x, (x._rows / count).to(dtype))
    divisor = index_tensor(count[x._layout.owners], x.device).view(-1, *[1] * (x._rows.dim() - 1))
    return like(x, (x._rows / divisor).to(dtype))


@rule("mean")
def mean(x: MaskedBatch, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dtype = dtype or x.dtype
    if not dtype.is_floating_point:
        return NotImplemented
    summed = total(x, dim, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return _divided(summed, numel([x._sizes()[d] for d in _dims(x, dim)]), dtype)


@rule("var std", generic=True)
def spread(
    op: Any,
    x: MaskedBatch,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: int | None = None,
) -> Any:
    dims = _dims(x, dim)
    correction = int(unbiased) if correction is None else correction
    if dims and not set(dims) & set(x._axes):
        rows = op(x._rows, [row_dim(x, d) for d in dims], correction=correction)
        return _keep(without(x, rows, dims), dims, keepdim)
    count = numel([x._sizes()[d] for d in dims]) - correction
    if np.any(count <= 0) or x.dtype not in (torch.float32, torch.float64):
        return NotImplemented
    squares = broadcast(lambda a, b: (a - b).square(), (x, mean(x, dims, True)), {})
    out = _divided(total(squares, dims, keepdim), count, x.dtype)
    if op.__name__ == "var":
        return out
    flat = out._rows == 0  # As in PyTorch, a deviation of zero has a gradient of zero.
    return like(out, out._rows.masked_fill(flat, 1).sqrt().masked_fill(flat, 0))


def _neutral(name: str, dtype: torch.dtype) -> Any:
    if name in ("any", "all", "prod"):
        return name != "any"
    lowest = "min" not in name
    if dtype == torch.bool:
        return not lowest
    if dtype.is_floating_point:
        return -torch.inf if lowest else torch.inf
    return torch.iinfo(dtype).min if lowest else torch.iinfo(dtype).max


@rule("amax amin argmax argmin max min any all prod logsumexp", generic=True)
def reduce(op: Any, x: MaskedBatch, dim: Any = None, keepdim: bool = False) -> Any:
    name = op.__name__
    if isinstance(dim, torch.Tensor):
        return nary(op, x, dim) if name in ("max", "min") else NotImplemented
    if dim is None:
        if keepdim or name == "logsumexp":
            return NotImplemented
        op = {"max": torch.amax, "min": torch.amin}.get(name, op)
        x, dim = flatten(x), 0
    dims, sizes = _dims(x, dim), x._sizes()

    def run(tensor: torch.Tensor, where: list[int]) -> Any:
        return op(tensor, where if isinstance(dim, (tuple, list)) else where[0])

    if not set(dims) & set(x._axes):
        result = run(x._rows, [row_dim(x, d) for d in dims])
        return _each(result, lambda rows: _keep(without(x, rows, dims), dims, keepdim))
    if name not in ("any", "all", "prod") and any(np.any(sizes[d] == 0) for d in dims):
        return NotImplemented
    if name == "logsumexp" and not x.dtype.is_floating_point:
        return NotImplemented
    groups = Groups.of(x._lanes, sizes, 1, x.device)
    pieces = groups.pad(x, _neutral(name, x.dtype))
    results = [run(piece, [d + 1 for d in dims]) for piece in pieces]
    left = [size for d, size in enumerate(sizes) if d not in dims]
    if isinstance(results[0], tuple):
        columns = [groups.unpad(column, left) for column in zip(*results, strict=True)]
        return rebuild(results[0], [_keep(column, dims, keepdim) for column in columns])
    return _keep(groups.unpad(results, left), dims, keepdim)


@rule("softmax log_softmax cumsum", generic=True)
def scan(op: Any, x: MaskedBatch, dim: int, dtype: Any = None, _stacklevel: int = 3) -> Any:
    dim = normal_dim(dim, x.dim())
    if dim not in x._axes:
        return like(x, op(x._rows, row_dim(x, dim), dtype=dtype))
    groups = Groups.of(x._lanes, x._sizes(), 1, x.device)
    pieces = groups.pad(x, 0 if op.__name__ == "cumsum" else -torch.inf)
    return groups.unpad([op(piece, dim + 1, dtype=dtype) for piece in pieces], x._sizes())


@rule("topk", generic=True)
def topk(op: Any, x: MaskedBatch, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    dim = normal_dim(dim, x.dim())
    if dim in x._axes or per_example(k):
        return NotImplemented
    return _each(op(x._rows, k, row_dim(x, dim), *args, **kwargs), lambda rows: like(x, rows))


@rule(F.normalize, F.glu, generic=True)
def along_static(op: Any, x: MaskedBatch, *, dim: int, **kwargs: Any) -> Any:
    dim = normal_dim(dim, x.dim())
    if dim in x._axes or per_example(*kwargs.values()):
        return NotImplemented
    return like(x, op(x._rows, dim=row_dim(x, dim), **kwargs))


@rule(torch.norm, torch.Tensor.norm)
def norm(x: MaskedBatch, p: Any = "fro", dim: Any = None, keepdim: bool = False, **kw: Any) -> Any:
    dims = _dims(x, dim)
    if p not in ("fro", 1, 2) or any(kw.values()) or not dims:
        return NotImplemented
    order = 2 if p == "fro" else p
    if not set(dims) & set(x._axes):
        rows = torch.linalg.vector_norm(x._rows, order, [row_dim(x, d) for d in dims])
        return _keep(without(x, rows, dims), dims, keepdim)
    groups = Groups.of(x._lanes, x._sizes(), 1, x.device)
    pieces = [torch.linalg.vector_norm(t, order, [d + 1 for d in dims]) for t in groups.pad(x, 0)]
    left = [size for d, size in enumerate(x._sizes()) if d not in dims]
    return _keep(groups.unpad(pieces, left), dims, keepdim)
