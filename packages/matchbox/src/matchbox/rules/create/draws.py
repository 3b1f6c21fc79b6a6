"""Random draws. One call fills the rows, so each example has its own numbers."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_static, store_as
from matchbox.masked.packing import like
from matchbox.rules.create.constructors import with_shape
from matchbox.rules.elementwise.conversions import host_size
from matchbox.rules.elementwise.pointwise import on_a_copy, unary
from matchbox.rules.operands.broadcasting import as_batch, broadcast_sizes, call, expanded, sizes_of
from matchbox.rules.operands.promotion import as_value
from matchbox.rules.reduce.segments import Segments, reduced
from matchbox.rules.reduce.sorting import keep_k
from matchbox.rules.table import decline_if, rule, varies
from matchbox.values.base import lanes_for
from matchbox.values.layout import Layout, index_tensor
from matchbox.values.number import Number

_DRAWS = frozenset(
    """rand randn randint randperm rand_like randn_like randint_like normal bernoulli multinomial
    poisson binomial gumbel_softmax normal_ uniform_ bernoulli_ exponential_ geometric_ cauchy_
    log_normal_ random_ kaiming_uniform_ _standard_gamma _sample_dirichlet native_dropout
    fractional_max_pool2d fractional_max_pool3d fractional_max_pool2d_with_indices
    fractional_max_pool3d_with_indices""".split()  # noqa: SIM905
)


def _argument(args: Any, kwargs: Any, position: int, *names: str) -> Any:
    given = [kwargs[name] for name in names if name in kwargs]
    return given[0] if given else args[position] if position < len(args) else None


def is_random(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call draws random numbers."""
    name = getattr(func, "__name__", "")
    if name in _DRAWS:
        return True
    if "dropout" in name:
        training = _argument(args, kwargs, 2, "training", "train")
        return bool(_argument(args, kwargs, 1, "p") and training)
    if name in ("rrelu", "rrelu_"):
        return bool(_argument(args, kwargs, 3, "training"))
    if name == "scaled_dot_product_attention":
        return bool(_argument(args, kwargs, 4, "dropout_p"))
    if name == "multi_head_attention_forward":
        return bool(_argument(args, kwargs, 10, "dropout_p") and kwargs.get("training", True))
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):  # `dropout, train` is the only float, bool.
        return any(type(p) is float and p > 0 and args[i + 1] for i, p in enumerate(args[:-1]))
    return False


_FILLS = "normal_ uniform_ exponential_ random_ geometric_ cauchy_ log_normal_"
rule(_FILLS, with_op=True)(on_a_copy)


@rule("bernoulli poisson binomial", with_op=True)
def draw(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A draw for each element of tensors that have one shape, or broadcast to the first's."""
    operands = [*args, *kwargs.values()]
    decline_if(any(isinstance(x, Number) for x in operands))
    first = as_batch(next(x for x in operands if isinstance(x, Tensor)))
    sizes, lanes = first._sizes(), first._lanes
    full = [expanded(x, sizes, lanes) if isinstance(x, Tensor) else x for x in operands]
    rows = [store_as(x, first._axes)._rows if isinstance(x, MaskedBatch) else x for x in full]
    return like(first, call(op, rows, kwargs))


@rule(Tensor.bernoulli_)
def bernoulli_(x: MaskedBatch, /, p: Any = 0.5, **options: Any) -> Any:
    return draw(
        lambda x, p: x.clone(memory_format=torch.contiguous_format).bernoulli_(p, **options), x, p
    )


@rule(torch.normal)
def normal(mean: Any, std: Any = 1.0, size: Any = None, **options: Any) -> Any:
    lanes = lanes_for((mean, std, size))
    tensors = [x for x in (mean, std) if isinstance(x, Tensor) and not isinstance(x, Number)]
    if size is not None:
        decline_if(tensors)
        if not varies(mean, std):
            return with_shape(partial(torch.normal, mean, std), size, options)
        decline_if(options.keys() - {"generator", "dtype", "device"})
        generator = options.pop("generator", None)
        tensors, options = [with_shape(torch.empty, size, options)], {"generator": generator}
    decline_if(len({x.dtype for x in tensors}) != 1)
    sizes = broadcast_sizes([sizes_of(x) for x in tensors])
    dtype, device = tensors[0].dtype, tensors[0].device
    pair = [as_value(x, dtype, device) if isinstance(x, Number) else x for x in (mean, std)]
    pair = [expanded(x, sizes, lanes) if isinstance(x, Tensor) else x for x in pair]
    rows = torch.normal(*(x._rows if isinstance(x, Tensor) else x for x in pair), **options)  # type: ignore[attr-defined]
    return like(next(x for x in pair if isinstance(x, MaskedBatch)), rows)


def _bounds(args: Any, options: dict[str, Any]) -> Any:
    given = [*args, *(options.pop(name) for name in ("low", "high") if name in options)]
    low, high = [0, *given] if len(given) == 1 else given
    return host_size(low), host_size(high)


def _integers(make: Any, low: Any, high: Any, options: dict[str, Any]) -> Any:
    """`make(low, high, **options)` draws a batch, given bounds that all examples share."""
    if isinstance(low, int) and isinstance(high, int):
        return make(low, high, **options)
    span = high - low
    decline_if(span.min() <= 0 or span.max() > 2**32 or options.get("requires_grad"))
    out = make(int(np.min(low)), int(np.max(high)), **options)  # Checks that the dtype holds them.
    # The remainder favours some values, by at most one part in 2**30.
    wide = make(0, 2**62, **options | {"dtype": torch.int64})._rows
    columns = np.stack(np.broadcast_arrays(low, span))[:, out._layout.owners]
    low, span = index_tensor(columns, out.device).view(2, len(wide), *[1] * (wide.dim() - 1))
    return like(out, (low + wide % span).to(out.dtype))


@rule(torch.randint)
def randint(*args: Any, **options: Any) -> Any:
    *bounds, size = (*args, options.pop("size")) if "size" in options else args

    def make(low: int, high: int, **options: Any) -> MaskedBatch:
        return with_shape(partial(torch.randint, low, high), size, options)

    return _integers(make, *_bounds(bounds, options), options)  # type: ignore[call-arg]


@rule(torch.randint_like)
def randint_like(input: Tensor, *bounds: Any, **options: Any) -> Any:
    low, high = _bounds(bounds, options)
    return _integers(partial(unary, torch.randint_like, as_batch(input)), low, high, options)


@rule(torch.randperm)
def randperm(n: Any, *, dtype: Any = torch.int64, **options: Any) -> Any:
    lanes, size = lanes_for(n), host_size(n)
    decline_if(np.any(size < 0) or dtype not in (None, torch.int32, torch.int64))
    layout = Layout.of(lanes, [np.full(lanes.count, size)])
    # Within one shuffle of all rows, each example's rows are in a random order of their own.
    order = torch.randperm(layout.total, **options)
    owners = layout.owner_index(order.device)
    positions = layout.index("positions", order.device, lambda: layout.coords[0])
    rows = positions[order[owners[order].argsort(stable=True)]].to(dtype or torch.int64)
    out = wrap(rows, layout, (0,))
    return make_static(out, 0) if isinstance(size, int) else out


@rule("multinomial")
def multinomial(input: Tensor, num_samples: Any, replacement: bool = False, **options: Any) -> Any:
    x = as_batch(input)
    decline_if(x.dim() not in (1, 2))

    def run(tensor: Tensor, count: int, dim: int) -> Tensor:
        weights = tensor.movedim(dim, -1)
        drawn = weights.flatten(0, -2).multinomial(count, replacement, **options)
        return drawn.view(*weights.shape[:-1], count).movedim(-1, dim)

    if type(num_samples) is int and num_samples == 1:  # Padding of weight 0 is never drawn.
        return reduced(x, -1, True, lambda t, dims: run(t, 1, dims[0]), 0)
    return keep_k(x, num_samples, -1, run)


@rule(F.gumbel_softmax)
def gumbel_softmax(logits: MaskedBatch, *, dim: int, **options: Any) -> Any:
    decline_if(any(isinstance(x, Tensor) and (x.dim() or varies(x)) for x in options.values()))
    segments = Segments(logits, [dim])
    # The padding would give the temperature a NaN gradient.
    decline_if(segments.ragged and isinstance(options["tau"], Tensor))
    return segments.scan(lambda t, dim: F.gumbel_softmax(t, dim=dim, **options), -torch.inf)
