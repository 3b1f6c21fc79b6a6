"""Lower ATen's ops from one example to the parts of a `Region`.

A lowering takes the region, the op, the `Var` of its result and the op's arguments. It returns
the result's parts, or declines as a rule does. It never sees a length, only formulas of them.
"""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from matchbox import private
from matchbox.lowering.decompositions import OUT_OF_RANGE
from matchbox.lowering.graphs import Formula, Step, Var, mapped, settled
from matchbox.lowering.regions import Parts, Region, take
from matchbox.lowering.sizes import Sizes
from matchbox.masked.gathering import HALVES
from matchbox.rules.table import R, UncoveredError, decline_if
from matchbox.values.base import leaves

aten = torch.ops.aten
_LOWERINGS: dict[str, Callable[..., Any]] = {}
_ALL = slice(None)


def lowering_of(op: Any) -> Callable[..., Any] | None:
    if op.namespace != "aten" or private.is_in_place(op):
        return None
    found = _LOWERINGS.get(op.__name__) or _LOWERINGS.get(op.overloadpacket.__name__)
    return found or (_pointwise if torch.Tag.pointwise in op.tags else None)


def lower(region: Region, step: Step) -> None:
    """Add a step to a region, or raise `UncoveredError`."""
    op, (args, kwargs), outs = step.op, mapped(step[1:3], settled), list(leaves(step.out))
    given = list(leaves((args, kwargs)))
    decline_if(any(isinstance(x, (torch.Tensor, torch.Generator)) for x in given))
    decline_if(private.is_in_place(op) or not all(isinstance(x, Var) for x in outs))
    if not any(out.varies for out in outs):
        args, kwargs = mapped((args, kwargs), lambda x: region.rows(x) if type(x) is Var else x)
        parts = [region.call(op, *args, **kwargs)]
    else:
        lowering = lowering_of(op)
        decline_if(any(0 in out.shape for out in outs))
        if lowering is None:
            raise UncoveredError
        parts = lowering(region, op, step.out, *args, **kwargs)
    for at, out in enumerate(outs):
        region.parts[out] = parts if out is step.out else [part[at] for part in parts]


def _lowers(names: str) -> Callable[[R], R]:
    def register(function: R) -> R:
        _LOWERINGS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _shared(region: Region, values: Any) -> Any:
    """Arguments that must be the same for all examples."""

    def shared(x: Any) -> Any:
        decline_if(type(x) is Formula or (type(x) is Var and x.varies))
        return region.rows(x) if type(x) is Var else x

    return mapped(values, shared)


def _own(region: Region, x: Var) -> Parts:
    """The parts of a tensor, with a dimension in front even if it is shared."""
    return region.of(x) if x.varies else [region.rows(x).expand(region.shapes(x)[0])]


def _dims(x: Var, dims: Any) -> list[int]:
    decline_if(not x.rank)
    return [dim % x.rank for dim in ([dims] if isinstance(dims, int) else dims or range(x.rank))]


@_lowers("masked_fill.Scalar floor_divide log_sigmoid mse_loss smooth_l1_loss huber_loss")
@_lowers("gelu silu mish elu softplus leaky_relu hardtanh hardswish hardsigmoid threshold")
def _pointwise(region: Region, op: Any, out: Any, /, *args: Any, **kwargs: Any) -> Parts:
    tensors = [x for x in args if type(x) is Var]
    decline_if(type(out) is not Var or Formula in map(type, args))
    # In front of a scalar, a dimension would give it more say in the result's dtype.
    mixed = len({x.dtype for x in tensors} - {torch.bool}) > 1
    decline_if(mixed and any(x.varies and not x.rank for x in tensors))
    decline_if(op is aten.masked_fill.Tensor and args[2].varies)
    columns, kwargs = [region.aligned(x, out) for x in args], _shared(region, kwargs)
    return [region.call(op, *own, **kwargs) for own in zip(*columns, strict=True)]


@_lowers("alias lift_fresh clone positive")
def _same(region: Region, op: Any, out: Var, x: Var, **options: Any) -> Parts:
    return region.of(x) if x.varies else _expand(region, op, out, x)


@_lowers("detach")
def _detach(region: Region, op: Any, out: Var, x: Var) -> Parts:
    region.constants.add(out)
    return [part.detach() for part in region.of(x)]


@_lowers("_to_copy")
def _convert(region: Region, op: Any, out: Var, x: Var, **options: Any) -> Parts:
    return [part.to(out.device, out.dtype) for part in region.of(x)]


@_lowers("dropout")
def _dropout(region: Region, op: Any, out: Var, x: Var, p: Any, train: bool) -> Parts:
    return [F.dropout(part, _shared(region, p)) for part in _own(region, x)]


@_lowers("rand.default randn.default rand_like.default randn_like.default")
def _draw(region: Region, op: Any, out: Var, like: Any, **options: Any) -> Parts:
    draw = torch.randn if op.__name__.startswith("randn") else torch.rand
    shapes = region.shapes(out)
    return [region.call(draw, shape, dtype=out.dtype, device=out.device) for shape in shapes]


@_lowers("zeros ones full empty zeros_like ones_like full_like empty_like scalar_tensor")
@_lowers("new_zeros new_ones new_full new_empty fill.Scalar zero")
def _fill(region: Region, op: Any, out: Var, /, *args: Any, **options: Any) -> Parts:
    name = op.__name__
    value = args[-1] if any(word in name for word in ("full", "fill", "scalar")) else "ones" in name
    if type(value) is not Formula:
        one = region.call(torch.full, (), value, dtype=out.dtype, device=out.device)
        return [one.expand(shape) for shape in region.shapes(out)]
    each, key = region.map(out, Sizes.array, value, dtype=out.dtype), (_ALL, *[None] * out.rank)
    pairs = zip(region.owners(out), region.shapes(out), strict=True)
    return [each[owners][key].expand(shape) for owners, shape in pairs]


@_lowers("arange")
def _arange(region: Region, op: Any, out: Var, /, *args: Any, **options: Any) -> Parts:
    start, _, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    decline_if(not out.axes or type(step) is not int)
    positions = region.map(out, Sizes.positions, *out.lengths) * step
    if type(start) is Formula:
        start = region.map(out, Sizes.array, start)[region.owners(out)[0]]
    decline_if(type(start) is float)
    return [(positions + start).to(out.dtype)[:, None]]


@_lowers("expand")
def _expand(region: Region, op: Any, out: Var, x: Var, *sizes: Any, **options: Any) -> Parts:
    pairs = zip(region.aligned(x, out), region.shapes(out), strict=True)
    return [part.expand(shape) for part, shape in pairs]


def _blocks(x: Var) -> list[int]:
    """The number of elements before, between and after the lengths."""
    ends = itertools.pairwise((-1, *x.axes, x.rank))
    return [math.prod(x.shape[start + 1 : end]) for start, end in ends]  # type: ignore[arg-type]


@_lowers("view.default _unsafe_view _reshape_alias unsqueeze squeeze")
def _reshape(region: Region, op: Any, out: Var, x: Var, *rest: Any) -> Parts:
    decline_if(len(x.axes) != len(out.axes))
    if x.lengths != out.lengths or _blocks(x) != _blocks(out):
        # A length may still merge with what follows it, since that keeps the elements in order.
        decline_if(len(x.axes) != 1 or _blocks(x)[0] != 1 or _blocks(out)[0] != 1)
    if len(out.axes) > 1:
        return [own.reshape(s) for own, s in zip(region.of(x), region.shapes(out), strict=True)]
    static = [1 if isinstance(size, str) else size for size in out.shape]
    return [_own(region, x)[0].reshape(-1, *static)]


@_lowers("permute transpose.int t")
def _permute(region: Region, op: Any, out: Var, x: Var, *dims: Any) -> Parts:
    order = list(range(x.rank))
    if op is aten.permute.default:
        order = [order[dim] for dim in dims[0]]
    elif x.rank > 1:
        a, b = dims or (0, 1)
        order[a], order[b] = order[b], order[a]
    return [part.permute(0, *(1 + dim for dim in order)) for part in region.of(x)]


@_lowers("slice select.int split split_with_sizes unbind.int flip roll glu sort topk")
@_lowers("_softmax _log_softmax logsumexp cumprod prod.dim_int linalg_vector_norm mean.dim amin")
@_lowers("max.dim min.dim argmax argmin any.dim all.dim any.dims all.dims")
@_lowers("var.correction std.correction")
def _along(region: Region, op: Any, out: Any, x: Var, /, *args: Any, **kwargs: Any) -> Parts:
    """An op that works along the static dimensions which one of its arguments names."""
    names = private.parameters(op)[1:]
    given = dict(zip(names, _shared(region, args), strict=False)) | _shared(region, kwargs)
    name = "dims" if "dims" in names else "dim"
    dims = given.get(name, -1)
    decline_if(dims in (None, []) and op.__name__.startswith(("arg", "any", "all", "flip", "roll")))
    moved = [1 + dim for dim in _dims(x, dims)]
    decline_if(any(dim - 1 in x.axes for dim in moved))
    given[name] = moved[0] if isinstance(dims, int) else moved
    args = tuple(given.pop(name) for name in names[: len(args)])
    return [region.call(op, part, *args, **given) for part in region.of(x)]


@_lowers("linear layer_norm rms_norm constant_pad_nd")
def _layer(region: Region, op: Any, out: Var, x: Var, /, *args: Any) -> Parts:
    """An op on the last few dimensions, with shared weights."""
    count = 1 if op is aten.linear.default else len(args[0]) // (1 + ("pad" in op.__name__))
    decline_if(any(axis >= x.rank - count for axis in x.axes))
    function = F.linear if op is aten.linear.default else getattr(torch, op.overloadpacket.__name__)
    return [region.call(function, part, *_shared(region, args)) for part in region.of(x)]


@_lowers("embedding")
def _embedding(region: Region, op: Any, out: Var, table: Var, ids: Var, /, *args: Any) -> Parts:
    decline_if(any(args[1:]))  # Its gradient is sparse, or depends on each example's counts.
    weight, args = _shared(region, (table, args))
    return [region.call(op, weight, part, *args) for part in region.of(ids)]


@_lowers("cat")
def _cat(region: Region, op: Any, out: Var, tensors: list[Var], dim: int) -> Parts:
    dim %= out.rank
    decline_if(dim in out.axes or any(x.axes != out.axes or x.rank != out.rank for x in tensors))
    columns = zip(*(_own(region, x) for x in tensors), strict=True)
    return [torch.cat(parts, 1 + dim) for parts in columns]


@_lowers("gather")
def _gather(region: Region, op: Any, out: Var, x: Var, dim: int, index: Var, **flags: Any) -> Parts:
    (dim,) = _dims(x, dim)
    decline_if(any(flags.values()) or dim in x.axes or x.axes != index.axes)
    decline_if(x.lengths != index.lengths)
    pairs = zip(_own(region, x), _own(region, index), strict=True)
    return [own.gather(1 + dim, picks) for own, picks in pairs]


@_lowers("index.Tensor")
def _index(region: Region, op: Any, out: Var, x: Var, indices: list[Any]) -> Parts:
    keys = {dim: index for dim, index in enumerate(indices) if index is not None}
    decline_if(any(index.dtype not in (torch.int64, torch.int32) for index in keys.values()))
    decline_if(any(index.device != x.device for index in keys.values()))
    rank, rest = max(index.rank for index in keys.values()), [*range(x.rank)]
    rest = [dim for dim in rest if dim not in keys]
    if not any(index.varies for index in keys.values()) and set(x.axes) <= set(rest):
        key = (_ALL, *_shared(region, [*keys.values()]))
        order = [0, *(1 + dim for dim in (*keys, *rest))]
        parts = [take(part.permute(order), key, x.dtype) for part in region.of(x)]
    else:
        decline_if(len(x.axes) > 1 or not set(x.axes) <= set(keys))
        picks = {dim: region.aligned(index, out, rank) for dim, index in keys.items()}
        first = [_rows_at(region, out, x, rank, picks)] if x.varies else []
        order = [dim - sum(axis < dim for axis in x.axes) for dim in (*picks, *rest)]
        rows = region.rows(x).permute([0, *(1 + dim for dim in order)] if x.varies else order)
        parts = [take(rows, key, x.dtype) for key in zip(*first, *picks.values(), strict=True)]
    before = min(keys) if max(keys) - min(keys) < len(keys) else 0
    order = [*range(rank, rank + before), *range(rank), *range(rank + before, out.rank)]
    return [part.permute(0, *(1 + dim for dim in order)) for part in parts]


def _rows_at(region: Region, out: Var, x: Var, rank: int, picks: dict[int, Parts]) -> Parts:
    """The rows of `x` to read. An index along its length is taken out of `picks`."""
    owners = [own[(_ALL, *[None] * rank)] for own in region.owners(out)]
    if not x.axes:
        return owners
    starts, sizes = (region.map(x, method, *x.lengths) for method in (Sizes.starts, Sizes.array))
    found = []
    for owner, index in zip(owners, picks.pop(x.axes[0]), strict=True):
        size = sizes[owner]
        row = starts[owner] + torch.where(index < 0, index + size, index)
        # A bad index must raise, and not reach a neighbour's rows.
        found.append(torch.where((index < size) & (index >= -size), row, OUT_OF_RANGE))
    return found


@_lowers("sum.dim_IntList amax")
def _reduce(
    region: Region, op: Any, out: Var, x: Var, dims: Any, keepdim: bool, **options: Any
) -> Parts:
    dims, adds = _dims(x, dims), op.overloadpacket is aten.sum
    if not set(dims) & set(x.axes):
        return _along(region, op, out, x, dims, keepdim, **options)
    decline_if(not adds and not x.dtype.is_floating_point)
    dtype, neutral = torch.float32 if out.dtype in HALVES else out.dtype, 0 if adds else -math.inf
    parts, moved = [part.to(out.dtype).to(dtype) for part in region.of(x)], [1 + d for d in dims]
    decline_if(dtype is torch.bool)
    if len(x.axes) > 1:
        decline_if(not adds and x not in region.constants)  # Padding could tie, and take a share.
        for dim in set(dims) & set(x.axes):
            pairs = zip(parts, region.real(x, dim), strict=True)
            parts = [torch.where(real, part, neutral) for part, real in pairs]
        parts = region.unpadded(out, [region.call(op, part, moved, keepdim) for part in parts])
        return [part.to(out.dtype) for part in parts]
    # All that tie for a maximum share its gradient, so it is found in one step.
    rows = parts[0].sum(moved, True) if adds else parts[0]
    count = math.prod(1 if adds or dim in x.axes else x.shape[dim] for dim in dims)
    shape = region.shapes(out)[0]
    rows = rows.permute(0, *moved, *(d for d in range(1, 1 + x.rank) if d not in moved))
    rows = rows.reshape(-1, *shape[1:])
    owners = region.owners(x)[0][:, None].expand(-1, count).reshape(-1)
    if adds:
        return [rows.new_zeros(shape).index_add(0, owners, rows).to(out.dtype)]
    owners = owners[(_ALL, *[None] * out.rank)].expand_as(rows)
    blank = rows.new_full(shape, math.nan)  # Any other value could tie too.
    return [blank.scatter_reduce(0, owners, rows, "amax", include_self=False).to(out.dtype)]


@_lowers("cumsum")
def _cumsum(region: Region, op: Any, out: Var, x: Var, dim: int, **options: Any) -> Parts:
    if _dims(x, dim)[0] not in x.axes:
        return _along(region, op, out, x, dim, **options)
    decline_if(len(x.axes) > 1 or out.dtype is not torch.int64)  # A float would lose digits.
    rows = region.of(x)[0].to(torch.int64)
    totals = rows.cumsum(0)
    starts = region.map(x, Sizes.starts, *x.lengths)[region.owners(x)[0]]
    return [totals - (totals - rows)[starts]]


@_lowers("matmul")
def _matmul(region: Region, op: Any, out: Var, a: Var, b: Var) -> Parts:
    inner = isinstance(a.shape[-1], str)
    is_small = not b.varies or not {out.rank - 2, out.rank - 1} & set(out.axes)
    if not inner and is_small:
        pairs = zip(region.aligned(a, out), region.aligned(b, out), strict=True)
        return [left @ right for left, right in pairs]
    lefts, rights = region.padded(a, out.rank), region.padded(b, out.rank)
    if inner:  # Zeros on both sides, since zero times inf is NaN.
        reals = [own[(_ALL, *[None] * (out.rank - a.rank))] for own in region.real(a, a.rank - 1)]
        lefts = [torch.where(real, x, 0) for real, x in zip(reals, lefts, strict=True)]
        rights = [torch.where(real.mT, x, 0) for real, x in zip(reals, rights, strict=True)]
    return region.unpadded(out, [left @ right for left, right in zip(lefts, rights, strict=True)])


@_lowers("scaled_dot_product_attention")
def _attention(
    region: Region, op: Any, out: Var, q: Var, k: Var, v: Var, mask: Any, *args: Any, **options: Any
) -> Parts:
    (dropout, causal), options = _shared(region, (args, options))
    decline_if(not 2 < q.rank == k.rank == v.rank or (causal and mask is not None))
    decline_if(
        any(x.axes not in ((), (q.rank - 2,)) or x.shape[:-3] != q.shape[:-3] for x in (q, k, v))
    )
    decline_if(k.shape[-3] != v.shape[-3] or out.shape[:-2] != q.shape[:-2])
    decline_if(k.shape[-3] != q.shape[-3] and not options.get("enable_gqa"))
    decline_if(mask is not None and mask.rank > q.rank)
    is_ragged = any(x.axes for x in (q, k, v))

    def operand(x: Var) -> Parts:
        """With the four dimensions of the fused kernels."""
        shape = [*q.shape[:-3], *([1] * 3 + x.shape)[-3:]]
        if is_ragged:
            shapes = [region.padded_shape(q, shape, group) for group in region.groups]
        else:
            shapes = [[region.owners(out)[0].size(0), *shape]]
        parts = region.padded(x, q.rank) if is_ragged else region.aligned(x, out)
        return [own.expand(s).flatten(0, -4) for own, s in zip(parts, shapes, strict=True)]

    queries = operand(q)
    masks = [None] * len(queries) if mask is None else operand(mask)
    # Under a causal mask, a real query does not look as far as the padding.
    if k.axes and not (causal and q.shape[-2] == k.shape[-2]):
        copies = math.prod(q.shape[:-3])
        for group, (own, given) in enumerate(zip(queries, masks, strict=True)):
            real = region.map(k, Sizes.real, k.shape[-2], group)[:, None, None, None]
            real = real.expand(-1, copies, -1, -1, -1).flatten(0, 1)
            if causal:
                real = real & real.new_ones(own.size(2), real.size(3)).tril()
            if given is not None and mask.dtype is not torch.bool:
                masks[group] = torch.where(real, given, -math.inf)
            else:
                masks[group] = real if given is None else real & given
        causal = False
    if is_ragged and q.device.type == "cpu":  # See `matchbox.rules.operands.finite`.
        rows = [region.rows(x).detach() for x in (q, k, v)]
        is_alike = q.shape == k.shape == v.shape and q.varies == k.varies == v.varies
        region.must_be_finite += [rows[0] + rows[1] + rows[2]] if is_alike else rows
    parts = [
        region.call(F.scaled_dot_product_attention, *own, dropout, causal, **options)
        for own in zip(queries, operand(k), operand(v), masks, strict=True)
    ]
    parts = [part.unflatten(0, (-1, *q.shape[:-3])) for part in parts]
    return region.unpadded(out, parts) if is_ragged else parts
