"""Constructors whose sizes or values differ between examples."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, store_as
from matchbox.masked.packing import like, split_sizes
from matchbox.rules.elementwise.conversions import host_size, host_value
from matchbox.rules.elementwise.pointwise import unary
from matchbox.rules.operands.broadcasting import as_batch, expanded
from matchbox.rules.operands.promotion import as_value, is_scalar, stand_in
from matchbox.rules.table import decline_if, rule, unwrap, varies
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.base import find, lanes_for, leaves, substitute, unpack
from matchbox.values.layout import Layout, Size, index_tensor
from matchbox.values.lists import UnevenList
from matchbox.values.number import DTYPES, Number, number


def _per_example(value: Any, lanes: Lanes) -> Any:
    """A real number for each example, as an array."""
    column = np.array(unpack(host_value(value), lanes))
    if column.dtype.kind not in "if":
        raise TypeError("Expected an int or a float.")
    return column


def with_shape(make: Any, shape: Any, options: dict[str, Any]) -> MaskedBatch:
    """Examples of this shape, from one call of `make(shape of the rows, **options)`."""
    if find(options) is not None:
        raise TypeError("An option differs between examples.")
    layout, axes, static = split_sizes([host_size(size) for size in shape], lanes_for(shape))
    return wrap(make((layout.total, *static), **options), layout, axes)


def _written(out: MaskedBatch, values: Any) -> MaskedBatch:
    """Put values in a new batch, which stays a leaf."""
    if not isinstance(values, Tensor):
        values = index_tensor(values, out.device, out.dtype)
    with torch.no_grad():
        out._rows.copy_(values)
    return out


def _filled_with(out: MaskedBatch, value: Any) -> MaskedBatch:
    if isinstance(value, MaskedBatch) and value.requires_grad:
        raise TypeError("The fill value has a gradient.")
    values = as_value(value, out.dtype, out.device)
    return _written(out, expanded(values, out._sizes(), out._lanes)._rows)


def _zero_of_kind(value: Any) -> Any:
    """A plain number of the kind that a per-example value has."""
    return type(stand_in(value) if isinstance(value, Number) else stand_in(value).item())(0)


@rule(torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn, with_op=True)
def construct(op: Any, *shape: Any, size: Any = None, **options: Any) -> Any:
    return with_shape(op, unwrap(shape) if size is None else size, options)


def _full_by(make: Any, size: Any, value: Any, options: dict[str, Any]) -> MaskedBatch:
    if not varies(value):
        return with_shape(make, size, {"fill_value": value, **options})
    out = with_shape(make, size, {"fill_value": _zero_of_kind(value), **options})
    return _filled_with(out, value)


@rule(torch.full)
def full(size: Any, fill_value: Any, **options: Any) -> Any:
    return _full_by(torch.full, size, fill_value, options)


@rule(torch.full_like)
def full_like(input: Tensor, fill_value: Any, **options: Any) -> Any:
    if not varies(fill_value):
        return unary(torch.full_like, input, fill_value, **options)  # type: ignore[arg-type]
    return _filled_with(unary(torch.empty_like, as_batch(input), **options), fill_value)


def _template(x: Tensor) -> Tensor:
    if isinstance(x, Number):
        raise TypeError("A number is not a tensor.")
    return x._rows if isinstance(x, MaskedBatch) else x


@rule("new_zeros new_ones new_empty", with_op=True, wide=True)
def new(op: Any, x: Tensor, /, *shape: Any, size: Any = None, **options: Any) -> Any:
    make = getattr(_template(x), op.__name__)
    if size is not None:
        return with_shape(make, size, options)
    shape = unwrap(shape)
    out = with_shape(make, [_size_from_tensor(own) for own in shape], options)
    # A batch's size is dynamic even if all examples agree on it.
    return make_dynamic(out, [dim for dim, own in enumerate(shape) if type(own) is MaskedBatch])


def _size_from_tensor(size: Any) -> Any:
    """A size that may come from `size_as_tensor`."""
    if type(size) not in (Tensor, MaskedBatch):
        return size
    if size.dtype != torch.int64 or size.dim() > 1:
        raise TypeError("A size is not one int64.")
    if not isinstance(size, MaskedBatch):
        return int(size)
    return number(store_as(size, ())._rows.view(size._lanes.count).tolist(), size._lanes)


@rule("new_full", wide=True)
def new_full(x: Tensor, /, size: Any, fill_value: Any, **options: Any) -> Any:
    return _full_by(_template(x).new_full, size, fill_value, options)


@rule(torch.tensor, torch.as_tensor, with_op=True)
def tensor(op: Any, data: Any, *args: Any, **options: Any) -> Any:
    lanes = lanes_for(data)
    if isinstance(data, MaskedBatch):
        rows = op(data._rows, *args, **options)
        return data if rows is data._rows else like(data, rows)
    if (found := _uneven_numbers(data, lanes)) is not None:
        return wrap(op(found[0], *args, **options), Layout.of(lanes, [found[1]]), (0,))
    entries = list(leaves(data))
    decline_if(not all(is_scalar(x) or isinstance(x, (bool, int, float)) for x in entries))
    devices = [x.device for x in entries if isinstance(x, MaskedBatch)]
    if not devices:
        return wrap(op(unpack(data, lanes), *args, **options), Layout.of(lanes))
    # One example with stand-ins shows the shape, dtype and device.
    one = op(substitute(data, stand_in), *args, **options)
    columns = [
        as_value(x, one.dtype, one.device)._rows if varies(x) else one.new_full((lanes.count,), x)
        for x in entries
    ]
    rows = torch.stack(columns, 1).view(lanes.count, *one.shape).detach()
    return wrap(rows.requires_grad_(one.requires_grad), Layout.of(lanes))


def _uneven_numbers(data: Any, lanes: Lanes) -> tuple[list[Any], Ints] | None:
    """If `data` is a list of numbers of one type: those of all examples, and how many each has."""
    if not isinstance(data, UnevenList):
        return None
    lists = (data._packed and data._packed.numbers()) or data._unpack()
    numbers, counts = [x for own in lists for x in own], np.array(list(map(len, lists)), np.int64)
    kinds = set(map(type, numbers))  # An empty list would have the default dtype.
    return (
        (numbers, counts) if len(kinds) == 1 and kinds <= DTYPES.keys() and counts.all() else None
    )


@rule("new_tensor", wide=True)
def new_tensor(x: Tensor, /, data: Any, **options: Any) -> Any:
    template = _template(x)
    options = {"dtype": template.dtype, "device": template.device} | {
        name: value for name, value in options.items() if value is not None
    }
    return tensor(torch.tensor, data, **options)


@rule(torch.scalar_tensor)
def scalar_tensor(s: Any, **options: Any) -> Any:
    return _filled_with(with_shape(torch.empty, (), options), s)


@rule(torch.eye)
def eye(n: Any, m: Any = None, **options: Any) -> Any:
    sizes = np.broadcast_arrays(host_size(n), host_size(n if m is None else m))
    lanes = lanes_for((n, m))
    layout, axes, _ = split_sizes([np.full(lanes.count, size) for size in sizes], lanes)
    out = wrap(torch.empty(layout.total, **options), layout, axes)
    return _written(out, np.equal(*layout.coords))


def _empty_vectors(counts: Size, lanes: Lanes, options: Any) -> tuple[MaskedBatch, Any, Any]:
    """Empty vectors of these lengths, and each element's example and position."""
    layout, axes, static = split_sizes([counts], lanes)
    out = wrap(torch.empty(layout.total, *static, **options), layout, axes)
    if isinstance(counts, int):
        return out, layout.owners[:, None], np.arange(counts)
    return out, layout.owners, layout.coords[0]


@rule(torch.arange)
def arange(*bounds: Any, dtype: Any = None, **options: Any) -> Any:
    given = {name: options.pop(name) for name in ("start", "end", "step") if name in options}
    if len(bounds) + len(given) == 1 and (bounds or "end" in given):
        bounds = (0, *bounds)

    def read(start: Any, end: Any, step: Any = 1) -> list[Any]:
        return [_per_example(bound, lanes) for bound in (start, end, step)]

    lanes = lanes_for(bounds)
    start, end, step = read(*bounds, **given)
    whole = all(bound.dtype.kind == "i" for bound in (start, end, step))
    dtype = dtype or (torch.int64 if whole else torch.get_default_dtype())
    if dtype in (torch.int32, torch.int64) and not whole:  # As in arange(0, n, 1.0, dtype=int64).
        decline_if(
            any(((bound % 1 != 0) | (abs(bound) > 2**31)).any() for bound in (start, end, step))
        )
        (start, end, step), whole = (bound.astype(np.int64) for bound in (start, end, step)), True
    decline_if(not (dtype.is_floating_point or dtype in (torch.int32, torch.int64)))
    towards_end = (np.sign(end - start) * step >= 0) & (step != 0)
    decline_if(not np.all(np.isfinite(start + end + step) & towards_end))
    counts = -((start - end) // step) if whole else np.ceil((end - start) / step).astype(np.int64)
    out, owners, positions = _empty_vectors(counts, lanes, {"dtype": dtype, **options})

    def upload() -> Tensor:
        return index_tensor(start[owners] + positions * step[owners], out.device, dtype)

    key = "arange", out.device, dtype, *((x.dtype, x.tobytes()) for x in (start, step))
    return _written(out, out._layout.keep(key, upload))


@rule(torch.linspace, torch.logspace, with_op=True)
def linspace(op: Any, start: Any, end: Any, steps: Any, *base: Any, **options: Any) -> Any:
    lanes, steps = lanes_for((start, end, steps)), host_size(steps)
    if op is torch.logspace and not base:
        base = (options.pop("base", 10.0),)
    out, owners, positions = _empty_vectors(steps, lanes, options)
    decline_if(not out.is_floating_point() or len(base) != (op is torch.logspace))
    start, end = (_per_example(bound, lanes)[owners] for bound in (start, end))
    last = np.full(lanes.count, np.maximum(steps - 1, 1))[owners]
    with np.errstate(all="ignore"):
        step = (end - start) / last
        # Each half is counted from its own end, so that both ends are exact.
        from_start, from_end = start + positions * step, end - (last - positions) * step
        values = np.where(2 * positions < last, from_start, from_end)
        return _written(out, _per_example(base[0], lanes)[owners] ** values if base else values)
