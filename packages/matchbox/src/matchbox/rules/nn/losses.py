"""Losses. A reduction is over one example's positions, so each example has its own loss."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, make_static
from matchbox.masked.gathering import take
from matchbox.masked.packing import like
from matchbox.rules.elementwise.conversions import item
from matchbox.rules.elementwise.pointwise import nary
from matchbox.rules.index.positions import per_row
from matchbox.rules.operands.broadcasting import as_batch, broadcast, expanded, same_shape, sizes_of
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.operands.size_groups import SizeGroups
from matchbox.rules.reduce.scans import softmax
from matchbox.rules.reduce.segments import Segments
from matchbox.rules.reduce.sums import mean, total
from matchbox.rules.shape.dimensions import movedim, unsqueeze
from matchbox.rules.shape.reshapes import flatten
from matchbox.rules.table import UncoveredError, decline_if, rule, varies
from matchbox.state.lanes import Ints, Lanes
from matchbox.values.layout import Layout, index_tensor
from matchbox.values.number import Number, as_size, from_size


def _take_reduction(options: dict[str, Any], batchmean: bool = False) -> str:
    """Take the reduction out of the options, in its current or its legacy spelling."""
    average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    reduction: str = options.pop("reduction")
    if average is not None or reduce is not None:
        reduction = "mean" if average is None or average else "sum"
        reduction = reduction if reduce is None or reduce else "none"
        message = f"size_average and reduce args will be deprecated, please use {reduction=}."
        warnings.warn(message, stacklevel=1)
    if reduction not in ("none", "sum", "mean") and not (batchmean and reduction == "batchmean"):
        raise ValueError("This reduction has no rule.")
    return reduction


def _reduced(losses: MaskedBatch, reduction: str) -> Any:
    if reduction == "none":
        return losses
    return total(losses, dtype=losses.dtype) if reduction == "sum" else mean(losses)


def _weighted_mean(losses: MaskedBatch, weights: MaskedBatch) -> MaskedBatch:
    wide = torch.promote_types(losses.dtype, torch.float32)
    summed = total(losses, dtype=wide)
    return like(summed, (summed._rows / total(weights, dtype=wide)._rows).to(losses.dtype))


def _per_sample(
    op: Any, vectors: Sequence[MaskedBatch], labels: Sequence[MaskedBatch]
) -> MaskedBatch:
    """Run a loss of `[samples, features]` and `[samples]` tensors on all examples' samples."""
    vectors = [make_static(x, x.dim() - 1) for x in vectors]
    shapes = [x._sizes()[:-1] for x in vectors] + [x._sizes() for x in labels]
    if not vectors[0].dim() or not all(same_shape(shape, shapes[0]) for shape in shapes):
        raise ValueError("The shapes do not match.")
    axes = sorted({axis for x in (*vectors, *labels) for axis in x._axes})
    vectors = [make_dynamic(x, axes) for x in vectors]
    rows = op(
        *(x._rows.flatten(0, -2) for x in vectors),
        *(make_dynamic(x, axes)._rows.flatten() for x in labels),
    )
    return like(vectors[0], rows.view(vectors[0]._rows.shape[:-1]))


@rule(F.cross_entropy, F.nll_loss, with_op=True)
def classification_loss(op: Any, input: Tensor, target: Tensor, weight: Any, **options: Any) -> Any:
    reduction = _take_reduction(options)
    x, y = as_batch(input), as_batch(target)
    soft, classes = y.is_floating_point(), min(x.dim() - 1, 1)
    ignored = options["ignore_index"]
    if isinstance(ignored, Number) and (ignored.dtype, y.dtype) == (torch.int64, torch.int64):
        options["ignore_index"] = unused = torch.iinfo(torch.int64).min
        own = per_row(as_size(ignored), y._layout, y._rows)
        y = like(y, y._rows.masked_fill(y._rows == own, unused))
    if varies(*options.values()) or not (op is F.cross_entropy if soft else y.dtype == torch.int64):
        raise UncoveredError
    x, y = movedim(x, classes, -1), movedim(y, classes, -1) if soft else y
    if x.dim() - 1 in x._axes or varies(weight):
        losses, weights = _own_classes(op, x, y, weight, options)
    else:
        losses = _per_sample(
            lambda *pair: op(*pair, weight, reduction="none", **options),
            *(([x, y], []) if soft else ([x], [y])),
        )
        weights = None
    if reduction != "mean" or soft:
        return _reduced(losses, reduction)
    if weights is None:
        counted = y._rows != options["ignore_index"]
        own = counted if weight is None else weight[y._rows * counted].where(counted, 0)
        weights = like(y, own)
    out = _weighted_mean(losses, weights)
    # PyTorch divides the two terms apart, which matters if the weights add up to zero.
    return require_finite(out) if weight is not None and options.get("label_smoothing") else out


def _own_classes(op: Any, x: MaskedBatch, y: MaskedBatch, weight: Any, options: Any) -> Any:
    """The losses and their weights, if the number of classes, last in `x`, or `weight` differs."""
    soft, last, sizes = y.is_floating_point(), x.dim() - 1, x._sizes()
    if not same_shape(sizes if soft else sizes[:-1], y._sizes()):
        raise ValueError("The shapes do not match.")
    if weight is not None and not same_shape(sizes_of(weight), sizes[-1:]):
        raise ValueError("There must be one weight for each class.")
    if weight is not None and weight.requires_grad:
        raise ValueError("The weights have a gradient.")
    # A tiny call checks the dtypes and options, and shows what autocast does.
    label = x._rows.new_zeros((1,) * (1 + soft), dtype=y.dtype)
    unit = None if weight is None else x._rows.new_ones(1, dtype=weight.dtype)
    dtype = op(x._rows.new_zeros(1, 1), label, unit, **options).dtype
    x = make_dynamic(like(x, x._rows.to(dtype)), [*y._axes, last])
    logs = softmax(torch.log_softmax, x, last) if op is F.cross_entropy else x
    scale = None if weight is None else expanded(weight, x._sizes(), x._lanes)._rows.to(dtype)
    segments = Segments(logs, last)
    weighted = segments.rows if scale is None else segments.rows * scale
    segments.require_elements()
    smoothing = options.get("label_smoothing", 0.0)
    if soft:
        share = make_dynamic(y, x._axes)._rows.to(dtype)
        if smoothing > 0:
            count = segments.count if segments.even else segments.spread(segments.count).to(dtype)
            share = share * (1 - smoothing) + smoothing / count
        return total(like(x, -weighted * share), last, dtype=dtype), None
    labels = make_dynamic(y, x._axes[:-1])._rows
    counted = labels != options["ignore_index"]
    labels = labels * counted
    # A class that an example lacks points past the rows, so that `gather` raises.
    exists = (labels >= 0) & (labels < segments.count)
    index = (segments.starts + labels).where(exists, len(segments.rows))
    weights = counted if scale is None else scale.gather(0, index).where(counted, 0)
    losses = -segments.rows.gather(0, index) * weights
    if smoothing > 0:
        spread = mean(like(x, weighted), last)._rows
        losses = (1 - smoothing) * losses - smoothing * spread
    losses = losses.where(counted, 0)
    return (wrap(rows, segments.outer, x._axes[:-1]) for rows in (losses, weights))


@rule(
    F.mse_loss,
    F.l1_loss,
    F.smooth_l1_loss,
    F.huber_loss,
    F.binary_cross_entropy,
    F.binary_cross_entropy_with_logits,
    F.kl_div,
    F.poisson_nll_loss,
    F.hinge_embedding_loss,
    F.soft_margin_loss,
    F.margin_ranking_loss,
    with_op=True,
)
def elementwise_loss(op: Any, *tensors: Tensor, **options: Any) -> Any:
    """The losses that have one term for each element."""
    unseen = op is F.l1_loss and "weight" not in options  # PyTorch does not hand it over.
    if unseen and private.variables_of(op).get("weight") is not None:
        raise refusal(
            "PyTorch does not pass the weight of l1_loss on to a batch. Use reduction='none', "
            "and weigh the result."
        )
    reduction = _take_reduction(options, batchmean=op is F.kl_div)
    x, *others = map(as_batch, tensors)
    sizes, lanes = x._sizes(), x._lanes
    weights = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    decline_if(weights.keys() - {"weight", "pos_weight"} or Number in map(type, weights.values()))
    exact = [*others, *(() if "binary" in op.__name__ else weights.values())]
    # PyTorch raises, or warns as it broadcasts.
    decline_if(not x.is_floating_point() or not all(same_shape(sizes, sizes_of(t)) for t in exact))
    decline_if(any(not t.dim() and t.dtype != x.dtype for t in (*others, *weights.values())))
    weights = {name: expanded(value, sizes, lanes) for name, value in weights.items()}
    plain = {name: value for name, value in options.items() if name not in weights}
    losses = broadcast(
        lambda *args, **named: op(*args, reduction="none", **named, **plain), (x, *others), weights
    )
    if op is F.kl_div and reduction == "mean":
        warnings.warn("reduction: 'mean' divides by all elements; see 'batchmean'.", stacklevel=1)
    if reduction == "batchmean":
        return nary(torch.div, _reduced(losses, "sum"), from_size(sizes[0], lanes) if sizes else 1)
    if reduction == "mean" and weights and op in (F.mse_loss, F.l1_loss):
        return _weighted_mean(losses, weights["weight"])  # type: ignore[arg-type]
    return _reduced(losses, reduction)


@rule(F.multilabel_soft_margin_loss)
def multilabel_soft_margin_loss(input: Tensor, target: Tensor, weight: Any, **options: Any) -> Any:
    reduction = _take_reduction(options)
    x, *others = map(as_batch, (input, target) if weight is None else (input, target, weight))
    decline_if(not x.dim() or any(other.dtype != x.dtype and not other.dim() for other in others))

    def terms(*rows: Any) -> Tensor:  # Each element is a sample with one class.
        columns: list[Any] = [own.unsqueeze(-1) for own in rows]
        return F.multilabel_soft_margin_loss(*columns, reduction="none")  # type: ignore[misc]

    operands = x, *(expanded(other, x._sizes(), x._lanes) for other in others)
    return _reduced(mean(broadcast(terms, operands, {}), -1), reduction)


@rule(F.gaussian_nll_loss)
def gaussian_nll_loss(input: Tensor, target: Tensor, var: Any, **options: Any) -> Any:
    reduction = _take_reduction(options)
    x, y = as_batch(input), as_batch(target)
    sizes = x._sizes()
    if isinstance(var, Tensor):
        var = as_batch(var)
        var = unsqueeze(var, -1) if var.dim() == x.dim() - 1 else var
        own = var._sizes()
        decline_if(not same_shape(own[:-1], sizes[:-1]) or var.dim() != x.dim() or not x.dim())
        var = expanded(var, sizes, x._lanes)
    decline_if(varies(*options.values()) or not same_shape(sizes, y._sizes()))
    losses = broadcast(partial(F.gaussian_nll_loss, reduction="none", **options), (x, y, var), {})
    return _reduced(losses, reduction)


@rule(
    F.cosine_embedding_loss,
    F.triplet_margin_loss,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    with_op=True,
)
def vector_loss(op: Any, *tensors: Tensor, **options: Any) -> Any:
    """The losses that have one term for each vector along the last dimension."""
    reduction, vectors = _take_reduction(options), list(map(as_batch, tensors))
    if varies(*options.values()) or (vectors[0].dim() > 2 and op is not F.triplet_margin_loss):
        raise UncoveredError
    decline_if(any(isinstance(option, Tensor) and option.dim() > 1 for option in options.values()))
    labels = [vectors.pop()] if op in (F.cosine_embedding_loss, F.multi_margin_loss) else []
    losses = _per_sample(lambda *args: op(*args, reduction="none", **options), vectors, labels)
    return _reduced(losses, reduction)


def _lengths(value: Any, lanes: Lanes) -> Ints:
    """Each example's one length. PyTorch too reads a tensor of lengths on the host."""
    if isinstance(value, (tuple, list)):
        (value,) = value
    elif isinstance(value, Number) or value.dim() > 1:
        raise TypeError("Lengths come as a tuple or a tensor.")
    else:
        value = item(value) if isinstance(value, MaskedBatch) else value.item()
    return np.full(lanes.count, as_size(value))


@rule(F.ctc_loss)
def ctc_loss(
    log_probs: Tensor, targets: Tensor, input_lengths: Any, target_lengths: Any, **options: Any
) -> Any:
    """The kernel takes lengths, so it never reads padding."""
    x, y = as_batch(log_probs), as_batch(targets)
    reduction, lanes = _take_reduction(options), x._lanes
    decline_if(x.dim() not in (2, 3) or y.dim() not in (1, 2) or varies(*options.values()))
    decline_if(isinstance(input_lengths, Tensor) != isinstance(target_lengths, Tensor))
    # Only cuDNN's gradient is repeatable, and it takes no padded targets.
    for_cudnn = not x.is_cpu and y.dim() == 1 and y.dtype == torch.int32
    decline_if(for_cudnn and torch.are_deterministic_algorithms_enabled())
    frames, labels = _lengths(input_lengths, lanes), _lengths(target_lengths, lanes)
    (steps, *one, _), (*row, room) = x._sizes(), y._sizes()
    fits = (frames >= 0) & (frames <= steps) & (steps > 0) & (labels >= 0)
    fits &= labels <= room if row else labels == room
    decline_if(not fits.all() or any(np.any(size != 1) for size in (*one, *row)))
    x = flatten(make_static(x, x.dim() - 1), 0, -2)
    groups = SizeGroups.of(lanes, x._sizes(), 2, x.device)
    pieces = zip(groups.members, groups.pad(x, 0), groups.pad(flatten(y), 0), strict=True)
    parts = []
    for members, own, wanted in pieces:
        lengths = frames[members].tolist(), labels[members].tolist()
        parts.append(F.ctc_loss(own.transpose(0, 1), wanted, *lengths, reduction="none", **options))
    rows = take(torch.cat(parts), np.argsort(np.concatenate(groups.members)))
    if reduction == "mean":
        rows = rows / index_tensor(np.maximum(labels, 1), rows.device)
    return wrap(rows[:, None] if one and reduction == "none" else rows, Layout.of(lanes))
