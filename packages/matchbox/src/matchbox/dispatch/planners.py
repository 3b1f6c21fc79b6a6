"""What `plans` runs for an op: a kernel on the rows, and its result's dynamic dimensions.

A planner takes the op and its arguments. It may look only at their forms, at keywords and, with
`by_value`, at constants. It declines as a rule does. Its kernel takes the positional arguments,
with rows for a batch, a list for a per-example number, and a list's items in place of the list.
Beside a ragged batch, a number or a static batch is repeated for each of its example's rows.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch
from matchbox.masked.axes import distinct_dims, normal_dim, row_dim
from matchbox.rules.elementwise.pointwise import NARY, OPERATORS, UNARY
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.operands.promotion import autocasting, common_dtype
from matchbox.rules.table import UncoveredError, decline_if, named
from matchbox.values.layout import index_tensor
from matchbox.values.lists import LocalList
from matchbox.values.number import Number

Plan = tuple[Callable[..., Any], tuple[int, ...]]
P = TypeVar("P", bound=Callable[..., Plan])

PLANNERS: dict[Any, Callable[..., Plan]] = {}
BY_VALUE: set[Any] = set()
SEQUENCES = frozenset({list, tuple, LocalList})

_PLAIN = (Tensor, torch.nn.Parameter)
_FLOATS = (torch.float32, torch.float64)  # Autocast and rounding treat narrower ones by their rank.
_ARITHMETIC = "add sub mul truediv lt le gt ge eq ne"
_PYTHONS = {getattr(operator, name) for name in _ARITHMETIC.split()}
# These take a number wherever they take a tensor, and cast both operands to one dtype.
_CASTING = {*_PYTHONS, *named(f"{_ARITHMETIC} div __truediv__ __eq__ __ne__")}
# These draw, or read no values.
_UNPLANNED = set(named("rrelu rand_like randn_like zeros_like ones_like empty_like"))


def _planner(*ops: Any, by_value: bool = False) -> Callable[[P], P]:
    def register(planner: P) -> P:
        for entry in ops:
            for op in set(named(entry) if isinstance(entry, str) else [entry]) - _UNPLANNED:
                PLANNERS[op] = planner
                if by_value:
                    BY_VALUE.add(op)
        return planner

    return register


def _bound(op: Any, options: dict[str, Any]) -> Any:
    return partial(op, **options) if options else op


def _require_batch(x: Any, *others: Any) -> None:
    """Decline unless `x` is a batch, and all examples share the other arguments."""
    decline_if(
        type(x) is not MaskedBatch or not {MaskedBatch, Number}.isdisjoint(map(type, others))
    )


@_planner(UNARY)
def _unary(op: Any, x: MaskedBatch, /, *rest: Any, **options: Any) -> Plan:
    _require_batch(x, *rest)
    return _bound(op, options), x._axes


@_planner(NARY, *OPERATORS, *_PYTHONS, "__rsub__", "clamp clip")
def _nary(op: Any, /, *operands: Any, **options: Any) -> Plan:
    decline_if(not SEQUENCES.isdisjoint(map(type, operands)))
    batches = [x for x in operands if type(x) is MaskedBatch]
    tensors = [x for x in operands if type(x) is MaskedBatch or type(x) in _PLAIN]
    rank, axes = max(x.dim() for x in tensors), max(x._axes for x in batches)
    for x in tensors if axes else ():
        if type(x) is MaskedBatch and x._axes:
            decline_if(x._axes != axes or x._rank != rank)
        else:
            decline_if(x.dim() >= rank - axes[-1])
    dtypes = {x.dtype for x in tensors}
    scalars = any(not x._rank for x in batches) and (rank or len(dtypes) > 1)
    dtype = None
    if scalars or Number in map(type, operands):  # As rows they would have too much say.
        decline_if(op not in _CASTING or options or len(operands) != 2)
        dtype = _common_dtype(op, operands, dtypes)
    changes = [_fitting(x, rank + 1 - len(axes), dtype) for x in operands]
    op = _bound(op, options)
    if not any(changes):
        return op, axes
    decline_if(len(operands) != 2)
    first, second = changes
    if not first:
        return lambda a, b: op(a, second(b, a)), axes
    if not second:
        return lambda a, b: op(first(a, b), b), axes
    return lambda a, b: op(first(a, b), second(b, a)), axes


def _common_dtype(op: Any, operands: tuple[Any, ...], dtypes: set[torch.dtype]) -> torch.dtype:
    kinds = {type(x._numbers[0]) for x in operands if type(x) is Number}
    decline_if(bool in kinds or torch.bool in dtypes)
    decline_if(type(operands[0]) is Number and op not in _PYTHONS)
    decline_if(float in kinds and dtypes.isdisjoint(_FLOATS))  # The default dtype may change.
    dtype = common_dtype(operands)
    decline_if(dtype not in (*_FLOATS, torch.int64))
    return dtype


def _fitting(x: Any, rank: int, dtype: torch.dtype | None) -> Any:
    """What gives an operand's rows this rank, and a scalar's this dtype. It also gets the other."""
    if type(x) is Number:
        host = np.float64 if type(x._numbers[0]) is float else np.int64
        shape = (-1, *[1] * (rank - 1))
        return lambda own, to: index_tensor(np.array(own, host).reshape(shape), to.device, dtype)
    if type(x) is not MaskedBatch:
        return None
    missing = rank - x._rows.dim()
    key = (slice(None), *[None] * missing)
    if not x._rank and dtype not in (None, x.dtype):
        return lambda rows, _: rows[key].to(dtype)
    if missing == 1:
        return lambda rows, _: rows.unsqueeze(1)
    return (lambda rows, _: rows[key]) if missing else None


@_planner(F.linear)
def _linear(op: Any, x: MaskedBatch, weight: Tensor, bias: Tensor | None = None, /) -> Plan:
    _require_batch(x, weight, bias)
    decline_if(not x._rank or x._rank - 1 in x._axes or (bias is not None and bias.dim() > 1))

    def flattened(rows: Tensor, *parameters: Any) -> Any:
        if rows.is_contiguous():  # PyTorch then flattens them itself.
            return op(rows, *parameters)
        out = op(rows.flatten(0, -2), *parameters)
        return out.view(*rows.shape[:-1], *out.shape[1:])

    return op if x._rows.dim() == 2 else flattened, x._axes


@_planner(Tensor.to)
def _conversion(op: Any, x: MaskedBatch, /, *targets: Any, **options: Any) -> Plan:
    _require_batch(x)
    decline_if(not {torch.dtype, torch.device}.issuperset(map(type, (*targets, *options.values()))))
    return _bound(op, options), x._axes


@_planner(torch.layer_norm, by_value=True)
def _layer_norm(op: Any, x: MaskedBatch, shape: tuple[int, ...], /, *rest: Any) -> Plan:
    _require_batch(x, *rest)
    decline_if(type(shape) is not tuple or not 0 < len(shape) < x._rank - max(x._axes, default=-1))
    return op, x._axes


@_planner(F.embedding)
def _embedding(op: Any, ids: MaskedBatch, weight: Tensor, /, **options: Any) -> Plan:
    _require_batch(ids, weight)
    decline_if(options.get("scale_grad_by_freq") or options.get("max_norm") is not None)
    return _bound(op, options), ids._axes


def _rows_times(rows: Tensor, shared: Tensor) -> Tensor:
    """One product. `matmul` makes one for each row if a dimension of size 1 has an odd stride."""
    return (rows.flatten(0, -2) @ shared).unflatten(0, rows.shape[:-1])  # type: ignore[no-any-return,no-untyped-call]


@_planner("matmul __matmul__", operator.matmul)
def _matmul(op: Any, a: MaskedBatch, b: Any, /) -> Plan:
    decline_if(type(a) is not MaskedBatch or type(b) not in (MaskedBatch, *_PLAIN))
    decline_if(a.dtype != b.dtype or a.dtype not in _FLOATS or not a._rank or not b.dim())
    product: Callable[[Tensor, Tensor], Tensor] = torch.matmul
    if type(b) is not MaskedBatch:
        decline_if(a._rank - 1 in a._axes or b.dim() > 2)
        product = _rows_times
    elif a._axes or b._axes or (a._rank != b._rank and max(a._rank, b._rank) > 2):
        raise UncoveredError
    elif min(a._rank, b._rank) == 1:
        product = _WITH_VECTORS[a._rank, b._rank]

    def kernel(a: Tensor, b: Tensor) -> Tensor:
        decline_if(autocasting(a.device.type))  # It treats each kind of product in its own way.
        return product(a, b)

    return kernel, a._axes


_WITH_VECTORS: dict[tuple[int, int], Callable[[Tensor, Tensor], Tensor]] = {
    (1, 1): lambda a, b: a.unsqueeze(1).bmm(b.unsqueeze(2)).view(-1),
    (1, 2): lambda a, b: a.unsqueeze(1).bmm(b).squeeze(1),
    (2, 1): lambda a, b: a.bmm(b.unsqueeze(2)).squeeze(2),
}


def _static_dim(x: MaskedBatch, dim: int) -> int:
    _require_batch(x)
    dim = normal_dim(dim, x._rank)
    decline_if(dim in x._axes)
    return row_dim(x, dim)


def _reduced(x: MaskedBatch, dim: Any, keepdim: bool) -> tuple[list[int], tuple[int, ...]]:
    """The dimensions of the rows that a reduction runs over, and its result's dynamic ones."""
    _require_batch(x)
    given = range(x._rank) if dim is None else dim if type(dim) is tuple else [dim]
    dims = distinct_dims(given, x._rank)
    decline_if(not dims or type(keepdim) is not bool)
    axes = x._axes if keepdim else tuple(a - sum(d < a for d in dims) for a in x._axes)
    return [_static_dim(x, dim) for dim in dims], axes


@_planner("sum mean any logsumexp amax amin", by_value=True)
def _reduction(op: Any, x: MaskedBatch, /, dim: Any = None, keepdim: bool = False) -> Plan:
    decline_if(dim is None and op.__name__ not in ("sum", "mean", "any"))
    dims, axes = _reduced(x, dim, keepdim)
    return lambda rows, *_: op(rows, dims, keepdim), axes


@_planner(*private.CHECKS)
def _check(op: Any, x: MaskedBatch, /) -> Plan:
    (dims, _), reduce = _reduced(x, None, False), private.CHECKS[op]
    decline_if(x.dtype != torch.bool)
    return lambda rows: reduce(rows, dims), ()


@_planner("max min argmax argmin", by_value=True)
def _extreme(op: Any, x: MaskedBatch, /, dim: Any = None, keepdim: bool = False) -> Plan:
    decline_if(type(dim) is not int and (dim is not None or "arg" not in op.__name__))
    (along,), axes = _reduced(x, dim, keepdim)
    return lambda rows, *_: op(rows, along, keepdim), axes


@_planner("prod", by_value=True)
def _product(op: Any, x: MaskedBatch, /, dim: Any = None, keepdim: bool = False) -> Plan:
    decline_if(type(dim) is tuple)
    (along,), axes = _reduced(x, dim, keepdim)

    def kernel(rows: Tensor, *_: Any) -> Any:
        out = op(rows, along, keepdim)
        return require_finite(out) if out.requires_grad else out  # As in its rule.

    return kernel, axes


@_planner(torch.norm, Tensor.norm, by_value=True)
def _norm(
    op: Any, x: MaskedBatch, /, p: Any = "fro", dim: Any = None, keepdim: bool = False, **rest: Any
) -> Plan:
    dims, axes = _reduced(x, dim, keepdim)
    p = 2 if p == "fro" and (dim is None or len(dims) <= 2) else p
    decline_if(type(p) not in (int, float) or any(value is not None for value in rest.values()))
    return lambda rows, *_: torch.linalg.vector_norm(rows, p, dims, keepdim), axes


@_planner("softmax log_softmax", by_value=True)
def _softmax(op: Any, x: MaskedBatch, /, dim: int, **options: Any) -> Plan:
    decline_if(options.get("dtype") is not None or options.keys() - {"dtype", "_stacklevel"})
    along, native = _static_dim(x, dim), getattr(torch, op.__name__)
    return lambda rows, *_: native(rows, along), x._axes


@_planner("topk", by_value=True)
def _topk(op: Any, x: MaskedBatch, /, k: int, dim: int = -1, **options: Any) -> Plan:
    decline_if(type(k) is not int)
    along = _static_dim(x, dim)
    return lambda rows, *_: op(rows, k, along, **options), x._axes


@_planner(torch.cat, torch.concat, torch.stack, by_value=True)
def _join(op: Any, tensors: Any, /, dim: int = 0) -> Plan:
    decline_if(type(tensors) not in SEQUENCES or {MaskedBatch} != set(map(type, tensors)))
    first, count = tensors[0], len(tensors)
    decline_if(any(x._axes != first._axes or x._rank != first._rank for x in tensors))
    if op is not torch.stack:
        along, axes = _static_dim(first, dim), first._axes
    else:
        dim = normal_dim(dim, first._rank + 1)
        along, axes = row_dim(first, dim), tuple(axis + (axis >= dim) for axis in first._axes)
    return lambda *given: op(given[:count], along), axes


@_planner("item")
def _item(op: Any, x: MaskedBatch, /) -> Plan:
    _require_batch(x)
    decline_if(x._axes)
    return (lambda rows: rows.reshape(len(rows)).tolist()) if x._rank else Tensor.tolist, ()


def _reduction_of(options: dict[str, Any]) -> Any:
    """Take it out of a loss's options. Its older spellings are left to the rule, which warns."""
    decline_if(options["size_average"] is not None or options["reduce"] is not None)
    reduction, options["reduction"] = options["reduction"], "none"
    decline_if(reduction not in ("none", "sum", "mean"))
    return reduction


@_planner(F.cross_entropy, F.nll_loss)
def _classification_loss(op: Any, x: MaskedBatch, y: MaskedBatch, /, **options: Any) -> Plan:
    _require_batch(x)
    _require_batch(y)
    decline_if(x._axes or y._axes or x._rank > 2 or x._rank != y._rank + 1)
    decline_if(x.dtype not in _FLOATS or y.dtype != torch.int64)
    reduction, several = _reduction_of(options), x._rank == 2

    def kernel(scores: Tensor, labels: Tensor) -> Any:
        if several:
            decline_if(scores.shape[:2] != labels.shape)
            losses = op(scores.flatten(0, 1), labels.flatten(), **options).view(labels.shape)
            losses = losses if reduction == "none" else losses.sum(1, dtype=losses.dtype)
        else:
            losses = op(scores, labels, **options)
        if reduction != "mean":
            return losses
        counted = labels != options["ignore_index"]
        return losses / (counted.sum(1) if several else counted)

    return kernel, ()


@_planner(F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy_with_logits)
def _elementwise_loss(op: Any, x: MaskedBatch, y: MaskedBatch, /, **options: Any) -> Plan:
    _require_batch(x)
    _require_batch(y)
    decline_if(x._axes or y._axes or x.dtype not in _FLOATS or x.dtype != y.dtype)
    reduction, dims = _reduction_of(options), list(range(1, x._rank + 1))

    def kernel(rows: Tensor, targets: Tensor) -> Any:
        decline_if(rows.shape != targets.shape)
        losses = op(rows, targets, **options)
        return losses if reduction == "none" or not dims else getattr(losses, reduction)(dims)

    return kernel, ()
