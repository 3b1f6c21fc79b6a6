"""Normalisation. Only real positions count towards a mean or a variance."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.errors import refusal
from matchbox.masked import MaskedBatch, unused
from matchbox.masked.axes import make_static
from matchbox.masked.packing import like, numel
from matchbox.rules.nn.feedforward import channels_second, probe
from matchbox.rules.operands.broadcasting import as_batch, broadcast, same_shape, sizes_of
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.reduce.sums import mean
from matchbox.rules.shape.reshapes import reshaped
from matchbox.rules.spatial.images import Images, as_rows, ends_static
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.values.layout import index_tensor, same_size
from matchbox.values.number import as_size


def _wide(x: MaskedBatch) -> MaskedBatch:
    return like(x, x._rows.to(torch.promote_types(x.dtype, torch.float32)))


def _centred(x: MaskedBatch, dims: Sequence[int]) -> tuple[MaskedBatch, MaskedBatch]:
    centre = mean(x, dims, True)
    return broadcast(torch.sub, (x, centre), {}), centre


def _scaled(x: MaskedBatch, dims: Sequence[int], eps: float) -> tuple[MaskedBatch, MaskedBatch]:
    """`x` with a mean square of one, and the mean square that it had."""
    square = mean(like(x, x._rows.square()), dims, True)
    return broadcast(torch.mul, (x, like(square, (square._rows + eps).rsqrt())), {}), square


def _affine(
    x: MaskedBatch, weight: Any, bias: Any, dtype: torch.dtype, check: bool = True
) -> MaskedBatch:
    for op, operand in ((torch.mul, weight), (torch.add, bias)):
        x = x if operand is None else broadcast(op, (x, operand), {})
    return like(x, (require_finite(x._rows) if check else x._rows).to(dtype))


def _over_last(op: Any, x: Tensor, shape: Any, operands: Sequence[Any], eps: Any) -> Any:
    x = as_batch(x)
    sizes = [as_size(size) for size in shape]
    if varies(eps) or not 0 < len(sizes) <= x.dim():
        raise UncoveredError
    if ends_static(x, len(sizes)) and not varies(*shape, *operands):
        return like(x, op(x._rows, shape, *operands, eps))
    for own in (x._sizes()[-len(sizes) :], *(sizes_of(t) for t in operands if t is not None)):
        if not same_shape(own, sizes):
            raise UncoveredError
    dims = list(range(x.dim() - len(sizes), x.dim()))
    if not varies(*operands) and all(same_size(s, int(np.max(s))) for s in sizes):
        for dim in dims:
            x = make_static(x, dim)
        return like(x, op(x._rows, [int(np.max(s)) for s in sizes], *operands, eps))
    dtype = op(probe(x, 2), [2], *(probe(t, 2) for t in operands), eps).dtype
    if not dtype.is_floating_point:
        raise UncoveredError
    x = _wide(x)
    if (
        ends_static(x, len(sizes)) and not varies(*shape) and eps
    ):  # Only the weights are each one's own.
        weight, bias = (*operands, None)[:2]
        return _affine(like(x, op(x._rows, shape, eps=eps)), weight, bias, dtype)
    if op is F.layer_norm:
        return _affine(_scaled(_centred(x, dims)[0], dims, eps)[0], *operands, dtype)  # type: ignore[call-arg]
    eps = torch.finfo(x.dtype).eps if eps is None else eps
    return _affine(_scaled(x, dims, eps)[0], operands[0], None, dtype)


@rule("layer_norm")
def layer_norm(
    input: Tensor,
    normalized_shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Any:
    return _over_last(F.layer_norm, input, normalized_shape, (weight, bias), eps)


@rule("rms_norm")
def rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Any:
    return _over_last(F.rms_norm, input, normalized_shape, (weight,), eps)


def _by_channel(x: MaskedBatch, values: Tensor | None) -> Tensor | None:
    if isinstance(values, MaskedBatch):
        return reshaped(values, [*values._sizes(), *[1] * (x.dim() - 2)])
    return None if values is None else values.view(-1, *[1] * (x.dim() - 2))


def _with_own_weights(normalise: Any, input: Tensor, weight: Any, bias: Any) -> MaskedBatch:
    """A norm over channels, whose weight or bias is each example's own."""
    x, given = as_batch(input), [t for t in (weight, bias) if t is not None]
    decline_if(not all(same_shape(sizes_of(t), x._sizes()[1:2]) for t in given))
    decline_if(any(t.dtype != x.dtype for t in given) and not autocasting(x.device.type))
    out = normalise(x)  # It may update running statistics, so nothing may decline after it.
    return _affine(_wide(out), _by_channel(x, weight), _by_channel(x, bias), out.dtype, False)


@rule("group_norm")
def group_norm(
    input: MaskedBatch,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Any:
    decline_if(varies(num_groups, eps) or input.dim() < 2 or num_groups < 1)
    if varies(weight, bias):
        return _with_own_weights(lambda x: group_norm(x, num_groups, eps=eps), input, weight, bias)
    x = make_static(input, 1)
    count, channels, *rest = x._sizes()
    decline_if(np.any(count * (channels // num_groups) * numel(rest) < 2))

    def run(images: Tensor) -> Tensor:
        # The kernel for channels last is less accurate.
        return F.group_norm(images.contiguous(), num_groups, weight, bias, eps)

    if ends_static(x, len(rest)):
        return like(x, run(channels_second(x)).view(x._rows.shape))
    images = Images(x, len(rest))
    if images.mean_size() >= images.call_cost():
        return images.batch(as_rows([run(image) for image in images.split()]), rest)
    dtype = run(x._rows.new_zeros(1, int(channels), 2)).dtype
    grouped = reshaped(_wide(x), [count, num_groups, channels // num_groups, *rest])
    dims = list(range(2, grouped.dim()))
    out = reshaped(_scaled(_centred(grouped, dims)[0], dims, eps)[0], x._sizes())
    return _affine(out, _by_channel(x, weight), _by_channel(x, bias), dtype)


@rule(F.batch_norm)
def batch_norm(
    input: MaskedBatch,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    decline_if(varies(running_mean, running_var))
    if varies(weight, bias):  # Then each example has a model, and so statistics, of its own.
        decline_if(varies(training, momentum, eps))
        options = running_mean, running_var, None, None, training, momentum, eps
        normalise = _each_batch_norm if training else batch_norm
        return _with_own_weights(lambda x: normalise(x, *options), input, weight, bias)
    try:
        if varies(training, momentum, eps):
            raise ValueError("training, momentum and eps must be the same for all examples")
        if input.dim() < 2:
            raise ValueError("The input has no dimension for channels")
        x = make_static(input, 1)
        tensors = (channels_second(x), running_mean, running_var, weight, bias)
        rows = F.batch_norm(*tensors, training, momentum, eps).reshape(x._rows.shape)
        return like(x, unused.pooled(rows) if training and x._lanes.count > 1 else rows)
    except (TypeError, ValueError, IndexError, RuntimeError) as error:
        if training is False or isinstance(error, torch.OutOfMemoryError):
            raise
        # The fallback would take each example's own statistics, and so give other numbers.
        raise refusal(
            f"batch_norm in training pools the positions of all running examples, and cannot "
            f"here: {str(error).rstrip('.')}. Change its arguments, or use eval() or GroupNorm."
        ) from error


def _each_batch_norm(x: MaskedBatch, running_mean: Any, running_var: Any, *options: Any) -> Any:
    *_, momentum, eps = options
    x = make_static(x, 1)
    count, channels, *rest = x._sizes()
    positions = np.broadcast_to(count * numel(rest), x._lanes.count)
    decline_if(positions.min() < 2 or eps <= 0 or (running_mean is None) != (running_var is None))
    decline_if(any(t is not None and t.shape != (channels,) for t in (running_mean, running_var)))
    dims = [0, *range(2, x.dim())]
    centred, centre = _centred(_wide(x), dims)
    out, variance = _scaled(centred, dims, eps)
    out = _affine(out, None, None, x.dtype)
    _track(running_mean, centre, momentum, 1)
    _track(running_var, variance, momentum, positions / (positions - 1))
    return out


@rule(torch.batch_norm)
def batch_norm_weight_first(
    input: MaskedBatch,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Any:
    if varies(running_mean, running_var) and training is not False:
        # The fallback cannot see this op write to them.
        raise refusal("torch.batch_norm cannot update per-example statistics. Use F.batch_norm.")
    return batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


@rule(F.instance_norm)
def instance_norm(
    input: MaskedBatch,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    decline_if(varies(running_mean, running_var, use_input_stats, momentum, eps))
    if varies(weight, bias):
        options = running_mean, running_var, None, None, use_input_stats, momentum, eps
        return _with_own_weights(lambda x: instance_norm(x, *options), input, weight, bias)
    x = make_static(input, 1)
    count, channels, *rest = x._sizes()
    decline_if(not np.all(count) or np.any(numel(rest) < 1 + use_input_stats))
    centres, spreads = (None if t is None else t.clone() for t in (running_mean, running_var))
    sample = x._rows.new_zeros(1, int(channels), 2)
    dtype = F.instance_norm(sample, centres, spreads, weight, bias, use_input_stats, momentum).dtype
    if not use_input_stats:
        return batch_norm(x, running_mean, running_var, weight, bias, False, momentum, eps)
    # The gradient of PyTorch's group_norm fails for a bias without a weight.
    if running_mean is running_var is None and (weight is not None or bias is None):  # noqa: SIM102
        if dtype.itemsize >= 4:
            return require_finite(group_norm(x, int(channels), weight, bias, eps))
    dims = list(range(2, x.dim()))
    centred, centre = _centred(_wide(x), dims)
    out, variance = _scaled(centred, dims, eps)
    out = _affine(out, _by_channel(x, weight), _by_channel(x, bias), dtype)
    positions = np.broadcast_to(numel(rest), x._lanes.count)
    _track(running_mean, centre, momentum, 1)
    _track(running_var, variance, momentum, positions / (positions - 1))
    return out


@torch.no_grad()
def _track(running: Tensor | None, own: MaskedBatch, momentum: float, factors: Any) -> None:
    """Update a running statistic as the examples would, one after another."""
    if running is not None:
        rows, count = mean(own, [0, *range(2, own.dim())])._rows, own._lanes.count
        shares = factors * momentum * (1.0 - momentum) ** np.arange(count)[::-1]
        weights = index_tensor(shares, rows.device, rows.dtype)
        running.copy_(running * (1 - momentum) ** count + (rows * weights[:, None]).sum(0))


@rule(F.local_response_norm)
def local_response_norm(
    input: MaskedBatch, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Any:
    decline_if(varies(size, alpha, beta, k) or input.dim() < 3)
    x = make_static(input, 1)
    rows = channels_second(x)
    shaped = rows.reshape(*rows.shape[:2], 1, math.prod(rows.shape[2:]))
    # PyTorch pools with another kernel, which takes other dtypes, for more than three dimensions.
    out = F.local_response_norm(shaped if x.dim() > 3 else shaped[:, :, 0], size, alpha, beta, k)
    return like(x, out.reshape(x._rows.shape))
