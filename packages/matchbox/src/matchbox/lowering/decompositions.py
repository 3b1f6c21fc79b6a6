"""Ops that work along a length, spelt for one example in the few that `ops` lowers.

Those are `arange`, indexing, `sum`, `amax` and what is position-wise. A function here gets fake
tensors, and returns `NotImplemented` where the op can be lowered as it is.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.lowering.graphs import SYMBOLIC, is_symbolic
from matchbox.masked.gathering import HALVES

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # ATen's numbers for a loss's reduction.
OUT_OF_RANGE = 2**30
_DECOMPOSITIONS: dict[str, Callable[..., Any]] = {}


def decompose(op: Any, args: Any, kwargs: Any) -> Any:
    found = _DECOMPOSITIONS.get(op.__name__) or _DECOMPOSITIONS.get(op.overloadpacket.__name__)
    return found(op, *args, **kwargs) if found and op.namespace == "aten" else NotImplemented


def _decomposes(names: str) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _DECOMPOSITIONS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _dims(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    listed = [dims] if isinstance(dims, int) else dims or range(x.dim())
    return [dim % x.dim() for dim in listed] if x.dim() else []


def _is_along(x: Tensor, dims: int | Sequence[int] | None) -> bool:
    return any(is_symbolic(x.size(dim)) for dim in _dims(x, dims))


def _wide(x: Tensor) -> Tensor:
    return x.float() if x.dtype in HALVES else x


def _positions(x: Tensor, size: Any, after: int = 0) -> Tensor:
    return torch.arange(size, device=x.device).view(size, *[1] * after)


def _take(x: Tensor, dim: int, index: Tensor) -> Any:
    """`index_select`. Another length is indexed too, since its rows are not side by side."""
    others = [d for d in range(x.dim()) if d != dim and is_symbolic(x.size(d))]
    if len(others) != 1:
        return aten.index(x, [*[None] * dim, index])
    dims = (others[0], dim)
    return x.movedim(dims, (0, 1))[_positions(x, x.size(dims[0]), 1), index].movedim((0, 1), dims)


def _unwrapped(index: Tensor) -> Tensor:
    """For ops that raise for a negative index, where indexing counts from the end."""
    return torch.where(index < 0, OUT_OF_RANGE, index)


@_decomposes("add sub rsub mul div floor_divide remainder pow eq ne lt le gt ge")
def _promoted(op: Any, a: Any, b: Any, *rest: Any, **options: Any) -> Any:
    """A scalar has less say in a result's dtype than the rows of a batch of scalars would."""
    tensors = [x for x in (a, b) if isinstance(x, Tensor)]
    mixed = len({x.dtype for x in tensors}) > 1 and not all(x.dim() for x in tensors)
    if not tensors or not (mixed or isinstance(a, SYMBOLIC) or isinstance(b, SYMBOLIC)):
        return NotImplemented
    dtype = torch.result_type(*(private.hint(x) for x in (a, b)))
    compares = op.overloadpacket.__name__ in ("eq", "ne", "lt", "le", "gt", "ge")
    own = torch.float32 if dtype in HALVES and not compares else dtype
    device = max(tensors, key=Tensor.dim).device
    a, b = (
        x.to(device, own) if isinstance(x, Tensor) else torch.full((), x, dtype=own, device=device)
        for x in (a, b)
    )
    options |= {"alpha": rest[0]} if rest else {}
    out = op.overloadpacket(a, b, **options)
    return out if own is dtype else out.to(dtype)


@_decomposes("copy.default")
def _copy(op: Any, x: Tensor, source: Tensor, non_blocking: bool) -> Any:
    fits = isinstance(source, Tensor) and source.dim() <= x.dim()
    return source.to(x.device, x.dtype).expand(x.shape) if fits else NotImplemented


@_decomposes("slice")
def _slice(op: Any, x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Any:
    dim %= x.dim()
    if not any(map(is_symbolic, (x.size(dim), start, end, step))):
        return NotImplemented
    with private.untraced():
        size = op(x, dim, start, end, step).size(dim)
    if private.expression(size) == private.expression(x.size(dim)):
        return x
    start = start or 0
    first = torch.sym_max(start + x.size(dim), 0) if start < 0 else start  # type: ignore[no-untyped-call]
    return _take(x, dim, _positions(x, size) * step + first)


@_decomposes("select.int")
def _select(op: Any, x: Tensor, dim: int, index: Any) -> Any:
    if not is_symbolic(x.size(dim)) and not is_symbolic(index):
        return NotImplemented
    index = torch.full((1,), index, dtype=torch.int64, device=x.device)
    return _take(x, dim % x.dim(), index).squeeze(dim)


@_decomposes("index_select")
def _index_select(op: Any, x: Tensor, dim: int, index: Tensor) -> Any:
    if not x.dim() or index.dim() != 1:
        return NotImplemented
    if is_symbolic(x.size(dim)) or is_symbolic(index.size(0)):
        return _take(x, dim % x.dim(), _unwrapped(index))
    return aten.index(x, [*[None] * (dim % x.dim()), _unwrapped(index)])


@_decomposes("gather")
def _gather(op: Any, x: Tensor, dim: int, index: Tensor, sparse_grad: bool = False) -> Any:
    if sparse_grad or not x.dim() or not (is_symbolic(x.size(dim)) or is_symbolic(index.size(dim))):
        return NotImplemented
    keys = [_positions(x, size, x.dim() - 1 - d) for d, size in enumerate(index.shape)]
    keys[dim] = _unwrapped(index)
    return aten.index(x, keys)


@_decomposes("flip")
def _flip(op: Any, x: Tensor, dims: list[int]) -> Any:
    if not dims or not _is_along(x, dims):
        return NotImplemented
    for dim in _dims(x, dims):
        x = _take(x, dim, -1 - _positions(x, x.size(dim)))
    return x


@_decomposes("roll")
def _roll(op: Any, x: Tensor, shifts: list[Any], dims: list[int]) -> Any:
    if not dims or not _is_along(x, dims):
        return NotImplemented
    for dim, shift in zip(_dims(x, dims), shifts, strict=True):
        x = _take(x, dim, (_positions(x, x.size(dim)) - shift) % x.size(dim))
    return x


def _placed(x: Tensor, dim: int, start: Any, size: Any, around: Any) -> Tensor:
    """`x` from `start` on, in a dimension of `size`."""
    index = _positions(x, size) - start
    inside = (index >= 0) & (index < x.size(dim))
    own = _take(x, dim, index * inside)
    return torch.where(inside.view(size, *[1] * (x.dim() - 1 - dim)), own, around)


@_decomposes("cat")
def _cat(op: Any, tensors: list[Tensor], dim: int) -> Any:
    dtype = functools.reduce(torch.promote_types, [x.dtype for x in tensors])
    parts = [x for x in tensors if 0 not in map(private.expression, x.shape)]
    if not parts or (len(parts) == len(tensors) and not any(_is_along(x, dim) for x in parts)):
        return NotImplemented
    parts, dim = [x.to(dtype) for x in parts], dim % parts[0].dim()
    if len(parts) == 1 or not any(_is_along(x, dim) for x in parts):
        return parts[0].clone() if len(parts) == 1 else torch.cat(parts, dim)
    out, start, size = parts[0].new_zeros(()), 0, sum(x.size(dim) for x in parts)
    for x in parts:
        out, start = _placed(x, dim, start, size, out), start + x.size(dim)
    return out


@_decomposes("stack")
def _stack(op: Any, tensors: list[Tensor], dim: int) -> Any:
    return torch.cat([x.unsqueeze(dim) for x in tensors], dim)


@_decomposes("constant_pad_nd")
def _pad(op: Any, x: Tensor, pad: list[Any], value: Any) -> Any:
    dims = range(x.dim() - 1, x.dim() - 1 - len(pad) // 2, -1)
    if not any(map(is_symbolic, pad)) and not any(is_symbolic(x.size(dim)) for dim in dims):
        return NotImplemented
    for dim, before, after in zip(dims, pad[::2], pad[1::2], strict=True):
        if private.expression(before) or private.expression(after):
            x = _placed(x, dim, before, before + x.size(dim) + after, x.new_full((), value))
    return x


@_decomposes("tril triu")
def _triangle(op: Any, x: Tensor, diagonal: Any) -> Any:
    above = _positions(x, x.size(-1)) - _positions(x, x.size(-2), 1)
    kept = above <= diagonal if op is aten.tril.default else above >= diagonal
    return torch.where(kept, x, x.new_zeros(()))


@_decomposes("sum.default mean.default any.default all.default")
def _of_all(op: Any, x: Tensor, **options: Any) -> Any:
    reduce = getattr(torch, op.overloadpacket.__name__)
    return reduce(x if x.dim() else x[None], list(range(x.dim() or 1)), **options)


@_decomposes("mean.dim")
def _mean(op: Any, x: Tensor, dims: Any, keepdim: bool, dtype: Any = None) -> Any:
    if not _is_along(x, dims):
        return NotImplemented
    x, dims = x.to(dtype or x.dtype), _dims(x, dims)
    return (_wide(x).sum(dims, keepdim) / math.prod(map(x.size, dims))).to(x.dtype)


@_decomposes("amin")
def _amin(op: Any, x: Tensor, dims: Any, keepdim: bool) -> Any:
    along = x.is_floating_point() and _is_along(x, dims)
    return -(-x).amax(dims, keepdim) if along else NotImplemented


@_decomposes("max.dim min.dim argmax argmin")
def _extreme(op: Any, x: Tensor, dim: int | None, keepdim: bool) -> Any:
    """The first of those that tie, or the first NaN."""
    if dim is None or not x.is_floating_point() or not _is_along(x, dim):
        return NotImplemented
    dim, own = dim % x.dim(), (x if "max" in op.__name__ else -x).detach()
    hits = (own == own.amax(dim, True)) | own.isnan()
    places = _positions(x, x.size(dim), x.dim() - 1 - dim).float()
    index = -torch.where(hits, -places, -math.inf).detach().amax(dim, True).long()
    found = [y if keepdim else y.squeeze(dim) for y in (x.gather(dim, index), index)]
    return found[1] if op.__name__.startswith("arg") else found


@_decomposes("any.dim any.dims all.dim all.dims")
def _any(op: Any, x: Tensor, dims: Any, keepdim: bool) -> Any:
    if dims == [] or x.dtype is not torch.bool or not _is_along(x, dims):
        return NotImplemented
    return x.sum(dims, keepdim) > 0 if op.overloadpacket is aten.any else ~(~x).any(dims, keepdim)


@_decomposes("var.correction std.correction")
def _variance(
    op: Any, x: Tensor, dims: Any, *, correction: Any = None, keepdim: bool = False
) -> Any:
    if x.is_complex() or not _is_along(x, dims):
        return NotImplemented
    count = math.prod(map(x.size, _dims(x, dims))) - (1 if correction is None else correction)
    if not count > 0:
        return NotImplemented
    out = (_wide(x) - _wide(x).mean(dims, True)).square().sum(dims, keepdim) / count
    if op.overloadpacket is aten.std:  # At zero, its gradient is zero.
        out = torch.where(out == 0, 0, torch.where(out == 0, 1, out).sqrt())
    return out.to(x.dtype)


@_decomposes("_softmax _log_softmax")
def _softmax(op: Any, x: Tensor, dim: int, half_to_float: bool) -> Any:
    if not _is_along(x, dim):
        return NotImplemented
    shifted = _wide(x) - _wide(x).detach().amax(dim, True)
    powers = shifted.exp()
    total = powers.sum(dim, True)
    out = shifted - total.log() if "log" in op.__name__ else powers / total
    return out if half_to_float else out.to(x.dtype)


@_decomposes("logsumexp")
def _logsumexp(op: Any, x: Tensor, dims: Any, keepdim: bool) -> Any:
    if not x.is_floating_point() or not _is_along(x, dims):
        return NotImplemented
    peak = _wide(x).detach().amax(dims, True).nan_to_num(0, 0, 0)
    out = ((_wide(x) - peak).exp().sum(dims, True).log() + peak).to(x.dtype)
    return out if keepdim else out.squeeze(_dims(x, dims))


@_decomposes("mm bmm mv dot matmul")
def _product(op: Any, a: Tensor, b: Tensor) -> Any:
    if b.dim() == 1:
        return (a @ b[:, None]).squeeze(-1)
    if a.dim() == 1:
        return (a[None] @ b).squeeze(-2)
    return NotImplemented if op is aten.matmul.default else a @ b


@_decomposes("addmm.default baddbmm.default")
def _product_and_sum(
    op: Any, x: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1
) -> Any:
    out = a @ b if alpha == 1 else a @ b * alpha
    return out if beta == 0 else out.add(x, alpha=beta)


@_decomposes("nll_loss nll_loss_nd")
def _nll_loss(op: Any, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: int) -> Any:
    dim = int(x.dim() > 1)
    if target.dim() != x.dim() - 1 or target.dtype is not torch.int64:
        return NotImplemented
    kept = target != ignored
    classes = target * kept
    losses = -_wide(x.gather(dim, classes.unsqueeze(dim)).squeeze(dim))
    shares = kept if weight is None else _wide(weight)[classes] * kept
    losses = torch.where(kept, losses if weight is None else losses * shares, 0)
    if reduction != _NONE:
        losses = losses.sum() / shares.sum() if reduction == _MEAN else losses.sum()
    return losses.to(x.dtype).contiguous()


@_decomposes("mse_loss smooth_l1_loss huber_loss")
def _distance(op: Any, x: Tensor, target: Tensor, reduction: int, *rest: Any) -> Any:
    if reduction == _NONE:
        return NotImplemented
    losses = op(x, target, _NONE, *rest)
    return losses.mean() if reduction == _MEAN else losses.sum()


@_decomposes("binary_cross_entropy_with_logits")
def _logistic_loss(
    op: Any, x: Tensor, y: Tensor, weight: Any, positive: Any, reduction: int
) -> Any:
    fit = F.logsigmoid(x) if positive is None else F.logsigmoid(x) * ((positive - 1) * y + 1)
    losses = (1 - y) * x - fit
    losses = (losses if weight is None else losses * weight).to(y.dtype)
    return losses if reduction == _NONE else losses.mean() if reduction == _MEAN else losses.sum()
