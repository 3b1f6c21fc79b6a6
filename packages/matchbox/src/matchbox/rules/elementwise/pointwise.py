"""Arithmetic, comparisons and fills. They run on the packed rows as they are."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.gathering import HALVES
from matchbox.masked.packing import like
from matchbox.rules.index.indexing import nonzero
from matchbox.rules.operands.broadcasting import aligned, call, expanded, stretch
from matchbox.rules.operands.padded import read_padded
from matchbox.rules.operands.promotion import (
    as_value,
    autocasting,
    common_dtype,
    empty_stand_in,
    is_scalar,
    promote,
    stand_in,
)
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.values.base import find, rebuild
from matchbox.values.number import Number

UNARY = """abs absolute acos acosh angle arccos arccosh arcsin arcsinh arctan arctanh asin asinh
    atan atanh bitwise_not ceil celu conj_physical cos cosh deg2rad digamma elu erf erfc erfinv exp
    exp2 expm1 fix floor frac frexp gelu hardshrink hardsigmoid hardswish hardtanh i0 isfinite
    isinf isnan isneginf isposinf isreal leaky_relu lgamma log log10 log1p log2 logical_not logit
    logsigmoid mish mvlgamma nan_to_num neg negative positive rad2deg reciprocal relu relu6
    resolve_conj resolve_neg round rrelu rsqrt selu sgn sigmoid sign signbit silu sin sinc sinh
    softplus softshrink softsign sqrt square tan tanh tanhshrink threshold trunc
    __neg__ __pos__ __abs__ __invert__
    clone bool byte char short int long half bfloat16 float double cfloat cdouble cpu cuda
    zeros_like ones_like empty_like rand_like randn_like"""
NARY = """add sub subtract rsub mul multiply div divide true_divide floor_divide remainder fmod pow
    float_power atan2 arctan2 hypot copysign nextafter heaviside ldexp logaddexp logaddexp2 xlogy
    igamma igammac polygamma gcd lcm complex polar maximum minimum fmax fmin isclose
    eq ne not_equal lt less le less_equal gt greater ge greater_equal
    logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor bitwise_left_shift
    bitwise_right_shift addcmul addcdiv lerp clamp_min clamp_max"""
SPECIAL = sorted(set(torch.special.__all__) - {"softmax", "log_softmax", "logsumexp"})
_ARITHMETIC = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
OPERATORS = [f"__{name}__" for name in [*_ARITHMETIC, "eq", "ne", "lt", "le", "gt", "ge"]]
_REFLECTED = [f"__r{name}__" for name in [*_ARITHMETIC, "div"]]

# Beside half-precision values, these read a second, scalar operand in float32.
_SCALING = {"mul", "multiply", "div", "divide", "true_divide", "truediv", "floor_divide"}
_SCALING |= {"floordiv", "rmul", "rdiv", "rtruediv"}
# These are composites, or do not cast their operands to one dtype.
_OWN_PROMOTION = {"ldexp", "logical_and", "logical_or", "logical_xor"}


@rule(UNARY, with_op=True)
def unary(op: Any, /, input: MaskedBatch, *args: Any, **kwargs: Any) -> Any:
    if (args or kwargs) and find((args, kwargs)) is not None:
        raise UncoveredError
    rows = op(input._rows, *args, **kwargs)
    if isinstance(rows, tuple):
        return rebuild(rows, [like(input, part) for part in rows])
    return input if rows is input._rows else like(input, rows)


@rule(
    NARY,
    *OPERATORS,
    *_REFLECTED,
    *(getattr(operator, name) for name in OPERATORS),
    *(getattr(torch.special, name) for name in SPECIAL),
    with_op=True,
)
def nary(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    operands = (*args, *kwargs.values()) if kwargs else args
    if found := aligned(operands):
        return like(found[0], call(op, found[1], kwargs))
    if any(map(is_scalar, operands)):
        return _with_scalars(op, read_padded(operands), kwargs)
    return stretch(op, read_padded(operands), kwargs, any_rank=True)


def _with_scalars(op: Any, operands: Sequence[Any], names: Any) -> Any:
    # Not every op takes a number, or mixed dtypes. This raises if the loop would.
    result = call(op, [stand_in(x) for x in operands], names)
    name, dtype = op.__name__.strip("_"), common_dtype(operands)
    if not isinstance(result, Tensor) or (name in _OWN_PROMOTION and _dtypes_differ(operands)):
        raise UncoveredError
    halves = [x for x in operands if _is_half(x)]
    if halves and autocasting(halves[0].device.type):  # CUDA's widens `2 / x` and `x ** 2`.
        result = call(op, [empty_stand_in(x) for x in operands], names)
        dtype = torch.promote_types(dtype, result.dtype)
    whole = not (dtype.is_floating_point or dtype.is_complex)
    if name == "float_power" or (whole and result.is_floating_point()):
        dtype = result.dtype  # As in the division of integers.
    if name in ("pow", "rpow", "float_power"):
        named = dict(zip(reversed(names), reversed(operands), strict=False))
        if _special_exponent(named.get("exponent", operands[name != "rpow"]), dtype):
            raise UncoveredError
    halved = dtype in HALVES and name in _SCALING
    flipped = op in (operator.mul, operator.truediv) and isinstance(operands[0], Number)
    if halved and (flipped or is_scalar(operands[1])):
        out = stretch(op, promote(operands, operands, torch.float32), names, any_rank=True)
        return like(out, out._rows.to(dtype))
    out = stretch(op, promote(operands, operands, dtype), names, any_rank=True)
    if out.dtype != result.dtype:
        raise UncoveredError
    return out


def _is_half(x: Any) -> bool:
    return isinstance(x, Tensor) and not isinstance(x, Number) and x.dtype in HALVES


def _special_exponent(exponent: Any, dtype: torch.dtype) -> bool:
    """Whether PyTorch treats one of these numbers otherwise than a tensor of them."""
    if not isinstance(exponent, Number):
        return False
    if dtype.is_floating_point:  # Square roots differ from powers at -0.0 and -inf.
        return exponent.dtype == torch.bool or not {-0.5, 0.5, 1.5}.isdisjoint(exponent._numbers)
    return dtype.is_complex or min(exponent._numbers) < 0  # It raises for integers.


def _dtypes_differ(operands: Sequence[Any]) -> bool:
    return len({x.dtype for x in operands if isinstance(x, Tensor)}) > 1


@rule("clamp clip", with_op=True)
def clamp(op: Any, input: Tensor, min: Any = None, max: Any = None) -> Any:
    if min is None or max is None or not (isinstance(min, Number) or isinstance(max, Number)):
        return nary(op, input, min, max)
    decline_if(any(isinstance(x, Tensor) and not isinstance(x, Number) for x in (min, max)))
    # A number becomes a tensor, and PyTorch takes no tensor beside a plain bound.
    low = nary(op, input, min, None) if varies(input, min) else op(input, min, None)
    return nary(op, low, None, max)


@rule(torch.where)
def where(condition: Any, *args: Any, **kwargs: Any) -> Any:
    if not args and not kwargs:
        return nonzero(condition, as_tuple=True)
    return _where(condition, *args, **kwargs)


def _where(condition: Tensor, input: Any, other: Any) -> Any:
    if found := aligned((condition, input, other)):
        return like(found[0], torch.where(*found[1]))
    if isinstance(condition, Number):
        raise UncoveredError
    operands = read_padded((condition, input, other))
    if not condition.dim():
        operands[0] = promote([operands[0]], operands)[0]  # It may be on the CPU.
    dtype = torch.result_type(stand_in(input), stand_in(other))
    operands[1:] = promote(operands[1:], operands, dtype)
    return stretch(torch.where, operands, any_rank=True)


@rule(Tensor.where)
def where_method(x: Tensor, /, condition: Tensor, other: Any) -> Any:
    return _where(condition, x, other)


@rule("masked_fill")
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Any:
    if isinstance(input, Number) or isinstance(mask, Number) or mask.dtype != torch.bool:
        raise UncoveredError
    if varies(value):
        operands = read_padded((mask, as_value(value, input.dtype, input.device), input))
        return stretch(torch.where, operands, any_rank=True)
    if found := aligned((input, mask)):
        return like(found[0], found[1][0].masked_fill(found[1][1], value))
    return stretch(lambda x, m: x.masked_fill(m, value), read_padded((input, mask)), any_rank=True)


@rule(Tensor.copy_)
def copy(x: MaskedBatch, /, other: Any, non_blocking: bool = False) -> Any:
    if not isinstance(other, Tensor):
        return like(x, x._rows.clone().copy_(other))
    if isinstance(other, Number):
        other = as_value(other, x.dtype, x.device)
    new = expanded(read_padded((x, other))[1], x._sizes(), x._lanes)
    return like(new, new._rows.to(x.device, x.dtype, copy=True))


@rule(Tensor.fill_, torch.fill_, torch.fill)
def fill(input: MaskedBatch, value: Any) -> Any:
    if not varies(value):
        return like(input, torch.fill(input._rows, value))
    new = expanded(as_value(value, input.dtype, input.device), input._sizes(), input._lanes)
    # The loop keeps the old values in the graph, with a gradient of zero.
    return like(input, input._rows.clone(memory_format=torch.contiguous_format).copy_(new._rows))


@rule("zero_ celu_ elu_ selu_ hardtanh_ leaky_relu_ rrelu_ threshold_", with_op=True)
def on_a_copy(op: Any, x: MaskedBatch, /, *args: Any, **kwargs: Any) -> Any:
    """An in-place op that has no out-of-place method."""
    decline_if(any(isinstance(arg, Tensor) for arg in (*args, *kwargs.values())))
    return like(x, op(x._rows.clone(memory_format=torch.contiguous_format), *args, **kwargs))


@rule(torch.isin)
def isin(elements: MaskedBatch, test_elements: Any, *, invert: bool = False) -> Any:
    if varies(test_elements) or (not elements.dim() and _dtypes_differ((elements, test_elements))):
        raise UncoveredError
    return like(elements, torch.isin(elements._rows, test_elements, invert=invert))
