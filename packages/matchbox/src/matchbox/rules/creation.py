"""Constructors with per-example sizes, and random draws, which each example makes for itself."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox.layout import Layout, index_tensor
from matchbox.masked import MaskedBatch, wrap
from matchbox.number import Number, as_size
from matchbox.packing import like, split_sizes
from matchbox.rules.table import per_example, rule, unwrap
from matchbox.values import find, lanes_for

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
        return bool(
            _argument(args, kwargs, 1, "p") and _argument(args, kwargs, 2, "training", "train")
        )
    if name in ("rrelu", "rrelu_"):
        return bool(_argument(args, kwargs, 3, "training"))
    if name == "scaled_dot_product_attention":
        return bool(_argument(args, kwargs, 4, "dropout_p"))
    if name == "multi_head_attention_forward":
        return bool(_argument(args, kwargs, 10, "dropout_p") and kwargs.get("training", True))
    if name in ("lstm", "gru", "rnn_tanh", "rnn_relu"):  # `dropout, train` is the only float, bool.
        return any(type(p) is float and p > 0 and args[i + 1] for i, p in enumerate(args[:-1]))
    return False


def _filled(make: Any, shape: Any, kwargs: Any) -> Any:
    if find(kwargs) is not None:
        return NotImplemented
    layout, axes, static = split_sizes([as_size(size) for size in shape], lanes_for(shape))
    return wrap(make((layout.total, *static), **kwargs), layout, axes)


@rule(torch.zeros, torch.ones, torch.empty, torch.rand, torch.randn, generic=True)
def construct(op: Any, *shape: Any, size: Any = None, **kwargs: Any) -> Any:
    return _filled(op, unwrap(shape) if size is None else size, kwargs)


@rule(torch.full)
def full(size: Any, fill_value: Any, **kwargs: Any) -> Any:
    return _filled(torch.full, size, {"fill_value": fill_value, **kwargs})


@rule(torch.randint)
def randint(*args: Any, **kwargs: Any) -> Any:
    *bounds, size = (*args, kwargs.pop("size")) if "size" in kwargs else args
    if per_example(*bounds):
        return NotImplemented
    return _filled(lambda shape, **kw: torch.randint(*bounds, shape, **kw), size, kwargs)  # type: ignore[call-overload]


def _template(x: Tensor) -> Tensor:
    return x._rows if isinstance(x, MaskedBatch) else x


@rule("new_zeros new_ones new_empty", generic=True)
def new(op: Any, x: Tensor, *shape: Any, size: Any = None, **kwargs: Any) -> Any:
    shape = unwrap(shape) if size is None else size
    return _filled(getattr(_template(x), op.__name__), shape, kwargs)


@rule("new_full")
def new_full(x: Tensor, size: Any, fill_value: Any, **kwargs: Any) -> Any:
    return _filled(_template(x).new_full, size, {"fill_value": fill_value, **kwargs})


@rule(torch.tensor, torch.as_tensor, generic=True)
def tensor(op: Any, data: Any, **kwargs: Any) -> Any:
    if not isinstance(data, Number):
        return NotImplemented
    return wrap(op(data._numbers, **kwargs), Layout.of(data._lanes))


@rule(torch.arange)
def arange(*bounds: Any, dtype: Any = None, device: Any = None) -> Any:
    given = [as_size(bound) for bound in bounds]
    start, stop, step = [0, *given, 1] if len(given) == 1 else [*given, 1][:3]
    if not isinstance(step, int) or step == 0 or np.any((stop - start) * step < 0):
        return NotImplemented
    lanes = lanes_for(bounds)
    layout = Layout.of(lanes, [np.full(lanes.count, -((start - stop) // step))])
    values = layout.coords[0] * step + np.broadcast_to(start, lanes.count)[layout.owners]
    rows = index_tensor(values, torch.device(device or torch.get_default_device()))
    return wrap(rows.to(dtype or torch.int64), layout, (0,))


@rule("bernoulli", generic=True)
def bernoulli(op: Any, x: MaskedBatch, *, generator: Any = None) -> MaskedBatch:
    return like(x, op(x._rows, generator=generator))


@rule("multinomial", generic=True)
def multinomial(op: Any, x: MaskedBatch, num_samples: int, *args: Any, **kwargs: Any) -> Any:
    if x.dim() not in (1, 2) or x.dim() - 1 in x._axes or per_example(num_samples):
        return NotImplemented
    drawn = op(x._rows.flatten(0, -2), num_samples, *args, **kwargs)
    return like(x, drawn.view(*x._rows.shape[:-1], num_samples))
