"""Ops that treat each element alone. They run on the packed rows as they are."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.lanes import Lanes
from matchbox.layout import Layout, Size, same_size
from matchbox.masked import MaskedBatch, wrap
from matchbox.number import DTYPES, Number, number
from matchbox.packing import like, make_dynamic, shared, split_sizes, take
from matchbox.rules.padded_operands import read_padded
from matchbox.rules.table import per_example, rule
from matchbox.values import find, lanes_for

UNARY = """abs absolute acos acosh asin asinh atan atanh bitwise_not ceil celu cos cosh deg2rad
    digamma elu erf erfc erfinv exp exp2 expm1 floor frac gelu hardshrink hardsigmoid hardswish
    hardtanh isfinite isinf isnan isneginf isposinf leaky_relu lgamma log log10 log1p log2
    logical_not logit logsigmoid mish nan_to_num neg negative positive rad2deg reciprocal relu
    relu6 round rsqrt selu sigmoid sign signbit silu sin sinh softplus softshrink softsign sqrt
    square tan tanh tanhshrink threshold trunc __neg__ __pos__ __abs__ __invert__
    clone bool byte char short int long half bfloat16 float double cpu cuda
    zeros_like ones_like empty_like full_like rand_like randn_like"""
NARY = """add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow
    atan2 hypot copysign logaddexp xlogy maximum minimum fmax fmin eq ne lt le gt ge isclose
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor
    addcmul addcdiv lerp clamp clip clamp_min clamp_max"""
_ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
_COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
OPERATORS = [f"__{name}__" for name in _ARITHMETIC + _COMPARISONS]
REFLECTED = [f"__r{name}__" for name in [*_ARITHMETIC, "div"]]


@rule(UNARY, generic=True)
def unary(op: Any, x: MaskedBatch, /, *args: Any, **kwargs: Any) -> Any:
    if (args or kwargs) and find((args, kwargs)) is not None:
        return NotImplemented
    rows = op(x._rows, *args, **kwargs)
    return x if rows is x._rows else like(x, rows)


@rule("to type_as type", generic=True)
def convert(op: Any, x: Tensor, /, *args: Any, **kwargs: Any) -> Any:
    args = tuple(arg._rows if isinstance(arg, MaskedBatch) else arg for arg in args)
    if not isinstance(x, MaskedBatch):
        return NotImplemented if per_example(x) else op(x, *args, **kwargs)
    return unary(op, x, *args, **kwargs) if args or kwargs else op(x._rows)


@rule("detach", view=True)
def detach(x: MaskedBatch) -> MaskedBatch:
    return like(x, x._rows.detach())


@rule("item")
def item(x: MaskedBatch) -> Any:
    if (x._layout.counts != 1).any():
        return NotImplemented
    return number(x._rows.detach().reshape(x._lanes.count).tolist(), x._lanes)


def sizes_of(x: Tensor) -> list[Size]:
    return x._sizes() if isinstance(x, MaskedBatch) else list(x.shape)


def broadcast_sizes(shapes: Sequence[Sequence[Size]]) -> list[Size]:
    out: list[Size] = [1] * max(map(len, shapes))
    for shape in shapes:
        for dim, size in enumerate(shape, len(out) - len(shape)):
            old = out[dim]
            if isinstance(size, int) and isinstance(old, int):
                if size != old and 1 not in (size, old):
                    raise ValueError("The shapes do not broadcast.")
                out[dim] = size if old == 1 else old
            elif size is not old and not (isinstance(size, int) and size == 1):
                if isinstance(old, int) and old == 1:
                    out[dim] = size
                    continue
                if not np.all((old == size) | (old == 1) | (size == 1)):
                    raise ValueError("The shapes do not broadcast.")
                out[dim] = np.where(old == 1, size, old)
    return out


def rows_in(x: Tensor, layout: Layout, axes: tuple[int, ...], rank: int) -> Tensor:
    """`x` as rows that broadcast against those of a batch with this layout."""
    shift = rank - x.dim()
    sizes = [1] * shift + sizes_of(x)
    stretched = [axis for axis in axes if isinstance(sizes[axis], int) and sizes[axis] == 1]
    if not isinstance(x, MaskedBatch):
        if len(stretched) == len(axes):
            dropped = [axis - shift for axis in axes if axis >= shift]
            # It keeps a dimension, since a 0-d tensor has less say in type promotion.
            return x.squeeze(dropped).unsqueeze(0) if dropped else x
        x = shared(x, layout.lanes)
    x = make_dynamic(x, [axis - shift for axis in axes if axis not in stretched])
    own, rows = x._layout, x._rows
    static = [int(size) for dim, size in enumerate(sizes) if dim not in axes]
    if rows.dim() != len(static) + 1 or stretched:
        rows = rows.reshape(own.total, *static)
    if not stretched and own.matches(layout):
        return rows
    if not own.sizes:
        return rows.index_select(0, layout.index("owners", rows.device, lambda: layout.owners))
    coords = [
        layout.coords[axes.index(axis + shift)] * (size != 1)[layout.owners]
        for axis, size in zip(x._axes, own.sizes, strict=True)
    ]
    return take(rows, own.locate(layout.owners, coords))


def expanded(x: Tensor, sizes: Sequence[Size], lanes: Lanes) -> MaskedBatch:
    """`x` broadcast to these sizes, stored with the same dynamic dimensions as they have."""
    full = broadcast_sizes([sizes_of(x), sizes])
    if len(full) != len(sizes) or not all(map(same_size, full, sizes)):
        raise ValueError("The shapes do not broadcast.")
    layout, axes, static = split_sizes(full, lanes)
    return wrap(rows_in(x, layout, axes, len(full)).expand(layout.total, *static), layout, axes)


def _number_as_tensor(value: Number, operands: Sequence[Any]) -> MaskedBatch:
    """A number as a 0-d example that promotes as the Python number would."""
    tensors = [x for x in operands if isinstance(x, Tensor) and not isinstance(x, Number)]
    dtype = torch.result_type(_probe(tensors[-1]), value._numbers[0])
    if dtype not in (torch.float32, *DTYPES.values()):
        raise TypeError(f"{dtype} may not hold the number.")
    rows = torch.tensor(value._numbers, dtype=dtype).to(tensors[-1].device, non_blocking=True)
    return wrap(rows, Layout.of(value._lanes))


def _probe(x: Tensor) -> Tensor:
    return torch.empty((1,) * min(x.dim(), 1), dtype=x.dtype, device="meta")


def _promote(operands: list[Any], first: int) -> list[Any]:
    """Cast ahead where a 0-d example would promote otherwise, its rows being 1-d."""
    tensors = [x for x in operands[first:] if isinstance(x, Tensor)]
    if len({x.dtype for x in tensors}) == 1:
        return operands
    if not any(isinstance(x, MaskedBatch) and x.dim() == 0 for x in tensors):
        return operands
    one, two = tensors
    dtype = torch.result_type(_probe(one), _probe(two))
    if dtype.itemsize < 4 or torch.bool in (one.dtype, two.dtype):
        raise TypeError("A 0-d operand has another dtype.")  # Casting would change the answer.
    return operands[:first] + [
        like(x, x._rows.to(dtype)) if isinstance(x, MaskedBatch) else
        x.to(dtype) if isinstance(x, Tensor) else x
        for x in operands[first:]
    ]  # fmt: skip


def broadcast(op: Any, args: Sequence[Any], kwargs: dict[str, Any], first: int = 0) -> Any:
    """Run an elementwise op. Operands before `first` take no part in type promotion."""
    operands = [*args, *kwargs.values()]
    tensors = [x for x in operands if isinstance(x, Tensor)]
    lead = tensors[0]
    if isinstance(lead, MaskedBatch) and lead.dim() and all(_alike(lead, x) for x in tensors[1:]):
        layout, axes = lead._layout, lead._axes
        rows = [x._rows if isinstance(x, MaskedBatch) else x for x in operands]
    else:
        operands = [
            _number_as_tensor(x, operands) if isinstance(x, Number) else x for x in operands
        ]
        operands = _promote(operands, first)
        sizes = broadcast_sizes([sizes_of(x) for x in operands if isinstance(x, Tensor)])
        layout, axes, _ = split_sizes(sizes, lanes_for(operands))
        rows = [
            rows_in(x, layout, axes, len(sizes)) if isinstance(x, Tensor) else x for x in operands
        ]
    named = dict(zip(kwargs, rows[len(args) :], strict=True))
    return wrap(op(*rows[: len(args)], **named), layout, axes)


def _alike(x: MaskedBatch, other: Tensor) -> bool:
    return (
        isinstance(other, MaskedBatch)
        and other._axes == x._axes
        and other._rows.dim() == x._rows.dim()
        and other._layout.matches(x._layout)
    )


@rule(NARY, *OPERATORS, *REFLECTED, *(getattr(operator, name) for name in OPERATORS), generic=True)
def nary(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = read_padded([*args, *kwargs.values()])
    named = dict(zip(kwargs, operands[len(args) :], strict=True))
    return broadcast(op, operands[: len(args)], named)


@rule(torch.where)
def where(condition: Tensor, input: Any, other: Any) -> Any:
    if isinstance(input, Number) or isinstance(other, Number):
        return NotImplemented
    if not isinstance(input, Tensor) and not isinstance(other, Tensor):
        return unary(torch.where, condition, input, other)  # type: ignore[arg-type]
    return broadcast(torch.where, read_padded((condition, input, other)), {}, first=1)


@rule(Tensor.where)
def where_method(x: Tensor, condition: Tensor, other: Any) -> Any:
    return where(condition, x, other)


@rule("masked_fill")
def masked_fill(x: Tensor, mask: Tensor, value: Any) -> Any:
    pair = read_padded((x, mask))
    return broadcast(lambda x, mask: x.masked_fill(mask, _plain(value)), pair, {}, first=1)


def _plain(value: Any) -> Any:
    if per_example(value):
        raise TypeError("The value differs between examples.")
    return value


@rule(Tensor.copy_, Tensor.fill_, generic=True)
def overwrite(op: Any, x: MaskedBatch, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return like(x, op(x._rows.clone(), value))
    if isinstance(value, Number) or (op is Tensor.fill_ and value.dim()):
        return NotImplemented
    new = expanded(value, x._sizes(), x._lanes)
    return like(new, new._rows.to(x.device, x.dtype, copy=True))


@rule("zero_ normal_ uniform_ bernoulli_ exponential_ random_", generic=True)
def fill(op: Any, x: MaskedBatch, /, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())):
        return NotImplemented
    return like(x, op(x._rows.clone(memory_format=torch.contiguous_format), *args, **kwargs))
