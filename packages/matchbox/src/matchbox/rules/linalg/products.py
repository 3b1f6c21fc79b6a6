"""Matrix products and `einsum`. Each names its dimensions, and leaves the work to `contract`."""

import functools
import re
import string
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import normal_dim
from matchbox.masked.packing import like
from matchbox.rules.linalg.contraction import Labels, contract, from_end
from matchbox.rules.linalg.vectors import times_vector
from matchbox.rules.operands.broadcasting import broadcast, expanded, on_rows, sizes_of
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.table import Rule, UncoveredError, decline_if, rule, unwrap, varies
from matchbox.values.base import find, lanes_for
from matchbox.values.layout import same_size

_RANKS = {"mm": (2, 2), "bmm": (3, 3), "mv": (2, 1), "dot": (1, 1), "vdot": (1, 1)}
_RANKS |= {"addmm": (2, 2), "baddbmm": (3, 3), "addmv": (2, 1)}
_OPERANDS = ("input", "mat", "mat1", "batch1", "mat2", "batch2", "vec", "tensor", "other")


def _in_one_dtype(function: Rule, op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function(op, ...)` with tensors that all have the result's dtype."""
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    device, dtype = tensors[0].device.type, tensors[0].dtype
    if not autocasting(device):
        # PyTorch's own paths disagree on mixed dtypes, bools and narrow integers.
        wide = dtype.is_floating_point or dtype.is_complex or dtype == torch.int64
        if not wide or any(x.dtype != dtype for x in tensors):
            raise UncoveredError
        return function(op, *args, **kwargs)
    # Autocast treats each op in its own way, and `einsum` even by its sizes. So ask it.
    sizes = [s.clip(max=2).tolist() for x in tensors for s in sizes_of(x) if not isinstance(s, int)]
    kinds = {kind: example for example, kind in enumerate(zip(*sizes, strict=True))}
    probes = (functools.partial(_miniature, example) for example in kinds.values() or [0])
    dtype, *others = {_call_with_changed(op, probe, args, kwargs).dtype for probe in probes}
    if others:
        raise UncoveredError
    with torch.autocast(device, enabled=False):
        cast = functools.partial(on_rows, change=lambda rows: rows.to(dtype))
        return _call_with_changed(functools.partial(function, op), cast, args, kwargs)


def _one_dtype(function: Rule) -> Rule:
    return functools.partial(_in_one_dtype, function)


def _call_with_changed(function: Any, change: Any, args: Any, kwargs: Any) -> Any:
    def one(x: Any) -> Any:
        return change(x) if isinstance(x, Tensor) else x

    return function(*map(one, args), **{name: one(x) for name, x in kwargs.items()})


def _miniature(example: int, x: Tensor) -> Tensor:
    shape = [min(s if isinstance(s, int) else int(s[example]), 2) for s in sizes_of(x)]
    return torch.zeros(shape, dtype=x.dtype, device=x.device)


def _pair(a: Tensor, left: Labels, b: Tensor, right: Labels, out: Labels) -> Tensor:
    """The dimensions that are summed must be equal: unlike `einsum`'s, they do not broadcast."""
    sizes = dict(zip(right, sizes_of(b), strict=True))
    for label, size in zip(left, sizes_of(a), strict=True):
        if label not in out and not same_size(size, sizes[label]):
            raise ValueError("The inner sizes differ.")
    return contract([(a, left), (b, right)], out)


def is_rows_times_shared(a: Tensor, b: Tensor) -> bool:
    """Whether `a @ b` is the rows of `a` times one shared matrix or vector."""
    has_static_end = isinstance(a, MaskedBatch) and a.dim() - 1 not in a._axes
    return has_static_end and not varies(b) and b.dim() <= 2


def matmul(a: Any, b: Any) -> Any:
    if not a.dim() or not b.dim():
        raise ValueError("A 0-d tensor has no matrix product.")
    if is_rows_times_shared(a, b):
        return like(a, (a._rows.flatten(0, -2) @ b).unflatten(0, a._rows.shape[:-1]))
    if (small := times_vector(a, b)) is not None:
        return small
    rows, columns = ["row"] * (a.dim() > 1), ["column"] * (b.dim() > 1)
    left, right = [*from_end(a.dim() - 2), *rows, "inner"], [*from_end(b.dim() - 2), "inner"]
    out = [*from_end(max(a.dim(), b.dim()) - 2), *rows, *columns]
    return _pair(a, left, b, [*right, *columns], out)


@rule("matmul __matmul__ __rmatmul__", torch.linalg.matmul, with_op=True)
@_one_dtype
def matmul_any_rank(op: Any, input: Tensor, other: Tensor) -> Any:
    return matmul(other, input) if op is Tensor.__rmatmul__ else matmul(input, other)


def _in_order(args: Sequence[Tensor], named: dict[str, Tensor]) -> list[Any]:
    """The operands, however many came by name."""
    return [*args, *(named[name] for name in sorted(named, key=_OPERANDS.index))]


def _check_ranks(op: Any, a: Tensor, b: Tensor) -> None:
    if (a.dim(), b.dim()) != _RANKS[op.__name__]:
        raise ValueError("The ranks are not those of this product.")
    if a.dim() == 3 and not same_size(sizes_of(a)[0], sizes_of(b)[0]):
        raise ValueError("The batch sizes differ.")


@rule("mm bmm mv dot vdot", with_op=True)
@_one_dtype
def matmul_fixed_rank(op: Any, *args: Tensor, **named: Tensor) -> Any:
    a, b = _in_order(args, named)
    _check_ranks(op, a, b)
    return matmul(on_rows(a, torch.conj) if op.__name__ == "vdot" else a, b)


@rule("addmm baddbmm addmv", with_op=True)
@_one_dtype
def add_matmul(op: Any, *args: Tensor, beta: Any = 1, alpha: Any = 1, **named: Tensor) -> Any:
    input, a, b = _in_order(args, named)
    _check_ranks(op, a, b)
    decline_if(isinstance(beta, Tensor) or isinstance(alpha, Tensor) or alpha == 0)
    if b.dim() == 2 and is_rows_times_shared(a, b) and not varies(input) and input.dim() < 2:
        rows = torch.addmm(input, a._rows.flatten(0, -2), b, beta=beta, alpha=alpha)
        return like(a, rows.view(*a._rows.shape[:-1], rows.size(-1)))
    decline_if(not (input.is_floating_point() or input.is_complex()))
    # Then `addmv` does not broadcast its input.
    decline_if(b.dim() == 1 and any(np.any(size == 0) for size in sizes_of(a)))
    out = matmul(a, b) if varies(a, b) else a @ b
    if beta == 0:  # Then the input is not read, and may hold NaN.
        input = on_rows(input, lambda x: x.masked_fill(x.new_ones((), dtype=torch.bool), 0))
    elif beta != 1:
        input = on_rows(input, lambda x: x * beta)
    input = expanded(input, sizes_of(out), lanes_for((input, a, b)))
    return broadcast(torch.add, (input, out), {"alpha": alpha})


@rule("outer ger")
def outer(input: Tensor, vec2: Tensor) -> Any:
    decline_if((input.dim(), vec2.dim()) != (1, 1))
    return broadcast(torch.mul, (on_rows(input, lambda x: x.unsqueeze(-1)), vec2), {})


def _summed(a: Tensor, b: Tensor, dims_a: Sequence[int], dims_b: Sequence[int]) -> Tensor:
    left, right = [("a", dim) for dim in range(a.dim())], [("b", dim) for dim in range(b.dim())]
    for one, two in zip(dims_a, dims_b, strict=True):
        right[normal_dim(two, b.dim())] = left[normal_dim(one, a.dim())]
    out = [label for label in left + right if (label in left) != (label in right)]
    if len(out) != a.dim() + b.dim() - 2 * len(dims_a):
        raise ValueError("A dimension is repeated.")
    return _pair(a, left, b, right, out)


@rule("inner", with_op=True)
@_one_dtype
def inner(op: Any, input: Tensor, other: Tensor) -> Any:
    last = [-1] if input.dim() and other.dim() else []
    return _summed(input, other, last, last)


@rule(torch.tensordot, with_op=True)
@_one_dtype
def tensordot(op: Any, a: Tensor, b: Tensor, dims: Any = 2, out: None = None) -> Any:
    decline_if(out is not None or isinstance(dims, Tensor) or find(dims) is not None)
    if isinstance(dims, int):
        decline_if(dims < 0)
        return _summed(a, b, range(-dims, 0), range(dims))
    return _summed(a, b, *dims)


@rule(torch.linalg.vecdot, with_op=True)
@_one_dtype
def vecdot(op: Any, x: Tensor, y: Tensor, *, dim: int = -1) -> Any:
    out = from_end(max(x.dim(), y.dim()))
    del out[normal_dim(dim, len(out))]
    decline_if(x.dtype == torch.int64)
    x = on_rows(x, torch.conj)
    if x.dim() == y.dim() == 1:
        return matmul(x, y)
    return contract([(x, from_end(x.dim())), (y, from_end(y.dim()))], out)


_SUBSCRIPTS = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")


def _labels(subscripts: str, hidden: int) -> list[Hashable]:
    match = _SUBSCRIPTS.fullmatch(subscripts)
    if match is None:
        raise ValueError(f"{subscripts!r} are not subscripts.")
    return [*match[1], *from_end(hidden if match[2] else 0), *match[3]]


@functools.lru_cache(256)
def _parse(equation: str, ranks: tuple[int, ...]) -> tuple[list[Labels], Labels]:
    if re.search(r"[.-] +[.>]", equation):
        raise ValueError("A space breaks an arrow or an ellipsis.")
    left, arrow, right = equation.replace(" ", "").partition("->")
    parts = left.split(",")
    hidden = [rank - len(part.replace("...", "")) for part, rank in zip(parts, ranks, strict=True)]
    inputs: list[Labels] = list(map(_labels, parts, hidden))
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    out = _labels(right, max(hidden))
    known = {label for labels in inputs for label in labels}
    if tuple(map(len, inputs)) != ranks or len(known.intersection(out)) != len(out):
        raise ValueError("The equation does not fit the operands.")
    return inputs, out


def _einsum(op: Any, equation: str, *operands: Tensor) -> Any:
    inputs, out = _parse(equation, tuple(x.dim() for x in operands))
    # The result is a view, which the fallback keeps track of.
    decline_if(len(operands) == 1 and set(out) == set(inputs[0]))
    for x, labels in zip(operands, inputs, strict=True):
        sizes = sizes_of(x)
        if not all(same_size(sizes[labels.index(n)], sizes[d]) for d, n in enumerate(labels)):
            raise ValueError("The sizes of a diagonal differ.")
    return require_finite(contract(list(zip(operands, inputs, strict=True)), out))


@rule(torch.einsum)
def einsum(*args: Any) -> Any:
    """Bring the other ways to call it to the usual one."""
    if isinstance(args[0], str):
        return _in_one_dtype(_einsum, torch.einsum, args[0], *unwrap(args[1:]))
    inputs = ",".join(map(_subscripts, args[1::2]))
    out = "->" + _subscripts(args[-1]) if len(args) % 2 else ""
    return _in_one_dtype(_einsum, torch.einsum, inputs + out, *args[:-1:2])


def _subscripts(sublist: Sequence[Any]) -> str:
    letters = dict(enumerate(string.ascii_uppercase + string.ascii_lowercase))
    return "".join("..." if n is Ellipsis else letters.get(n, "?") for n in sublist)
