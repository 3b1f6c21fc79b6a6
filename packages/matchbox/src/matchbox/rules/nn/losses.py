"""Losses. A reduction is over one example's positions, so each example has its own loss."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox import private
from matchbox.errors import refusal
from matchbox.masked import MaskedBatch, wrap
from matchbox.masked.axes import make_dynamic, make_static
from matchbox.masked.packing import like, shared
from matchbox.rules.elementwise.pointwise import nary
from matchbox.rules.index.positions import per_row
from matchbox.rules.operands.broadcasting import broadcast, expanded, same_shape, sizes_of
from matchbox.rules.operands.finite import finite
from matchbox.rules.reduce.reductions import mean, total
from matchbox.rules.reduce.scans import softmax
from matchbox.rules.reduce.segments import Lines
from matchbox.rules.shape.dimensions import movedim, unsqueeze
from matchbox.rules.table import rule, varies
from matchbox.values.base import lanes_for
from matchbox.values.number import Number, as_size, from_size


def take_reduction(options: dict[str, Any], *more: str) -> str:
    """Take the reduction out of the options, in its current or its legacy spelling."""
    average, reduce = options.pop("size_average", None), options.pop("reduce", None)
    reduction: str = options.pop("reduction")
    if average is not None or reduce is not None:
        reduction = "mean" if average is None or average else "sum"
        reduction = reduction if reduce is None or reduce else "none"
        message = f"size_average and reduce args will be deprecated, please use {reduction=}."
        warnings.warn(message, stacklevel=1)
    if reduction not in ("none", "sum", "mean", *more):
        raise ValueError("This reduction has no rule.")
    return reduction


def _reduced(losses: MaskedBatch, reduction: str) -> Any:
    if reduction == "none":
        return losses
    return total(losses, dtype=losses.dtype) if reduction == "sum" else mean(losses)


def _ratio(losses: MaskedBatch, weights: MaskedBatch) -> MaskedBatch:
    wide = torch.promote_types(losses.dtype, torch.float32)
    summed = total(losses, dtype=wide)
    return like(summed, (summed._rows / total(weights, dtype=wide)._rows).to(losses.dtype))


def _batches(*tensors: Any) -> list[MaskedBatch]:
    if not all(isinstance(x, Tensor) and not isinstance(x, Number) for x in tensors):
        raise TypeError("A loss takes tensors.")
    return [shared(x, lanes_for(tensors)) for x in tensors]


def _samples(op: Any, vectors: Sequence[MaskedBatch], labels: Sequence[MaskedBatch]) -> MaskedBatch:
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


@rule(F.cross_entropy, F.nll_loss, generic=True)
def classify(op: Any, input: Tensor, target: Tensor, weight: Any, **options: Any) -> Any:
    reduction = take_reduction(options)
    x, y = _batches(input, target)
    soft, classes = y.is_floating_point(), min(x.dim() - 1, 1)
    ignored = options["ignore_index"]
    if isinstance(ignored, Number) and (ignored.dtype, y.dtype) == (torch.int64, torch.int64):
        options["ignore_index"] = unused = torch.iinfo(torch.int64).min
        own = per_row(as_size(ignored), y._layout, y._rows)
        y = like(y, y._rows.masked_fill(y._rows == own, unused))
    if varies(*options.values()) or not (op is F.cross_entropy if soft else y.dtype == torch.int64):
        return NotImplemented
    x, y = movedim(x, classes, -1), movedim(y, classes, -1) if soft else y
    if x.dim() - 1 in x._axes or varies(weight):
        losses, weights = _own_classes(op, x, y, weight, options)
    else:
        losses = _samples(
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
    out = _ratio(losses, weights)
    # PyTorch divides the two terms apart, which matters if the weights add up to zero.
    return finite(out) if weight is not None and options.get("label_smoothing") else out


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
    lines = Lines(logs, [last])
    weighted = lines.rows if scale is None else lines.rows * scale
    lines.require_elements()
    smoothing = options.get("label_smoothing", 0.0)
    if soft:
        share = make_dynamic(y, x._axes)._rows.to(dtype)
        if smoothing > 0:
            count = lines.count if lines.even else lines.spread(lines.count).to(dtype)
            share = share * (1 - smoothing) + smoothing / count
        return total(like(x, -weighted * share), last, dtype=dtype), None
    labels = make_dynamic(y, x._axes[:-1])._rows
    counted = labels != options["ignore_index"]
    labels = labels * counted
    # A class that an example lacks points past the rows, so that `gather` raises.
    index = (lines.starts + labels).where((labels >= 0) & (labels < lines.count), len(lines.rows))
    weights = counted if scale is None else scale.gather(0, index).where(counted, 0)
    losses = -lines.rows.gather(0, index) * weights
    if smoothing > 0:
        spread = mean(like(x, weighted), last)._rows
        losses = (1 - smoothing) * losses - smoothing * spread
    return (wrap(rows, lines.outer, x._axes[:-1]) for rows in (losses.where(counted, 0), weights))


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
    generic=True,
)
def compare(op: Any, *tensors: Tensor, **options: Any) -> Any:
    """The losses that have one term for each element."""
    unseen = op is F.l1_loss and "weight" not in options  # PyTorch does not hand it over.
    if unseen and private.variables_of(op).get("weight") is not None:
        raise refusal(
            "PyTorch does not pass the weight of l1_loss on to a batch. Use reduction='none', "
            "and weigh the result."
        )
    reduction = take_reduction(options, *["batchmean"] * (op is F.kl_div))
    x, *others = _batches(*tensors)
    sizes, lanes = x._sizes(), x._lanes
    weights = {name: value for name, value in options.items() if isinstance(value, Tensor)}
    if weights.keys() - {"weight", "pos_weight"} or Number in map(type, weights.values()):
        return NotImplemented
    exact = [*others, *(() if "binary" in op.__name__ else weights.values())]
    if not x.is_floating_point() or not all(same_shape(sizes, sizes_of(t)) for t in exact):
        return NotImplemented  # PyTorch raises, or warns as it broadcasts.
    if any(not t.dim() and t.dtype != x.dtype for t in (*others, *weights.values())):
        return NotImplemented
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
        return _ratio(losses, weights["weight"])  # type: ignore[arg-type]
    return _reduced(losses, reduction)


@rule(F.multilabel_soft_margin_loss)
def multilabel_soft_margin_loss(input: Tensor, target: Tensor, weight: Any, **options: Any) -> Any:
    reduction = take_reduction(options)
    x, *others = _batches(input, target, *([] if weight is None else [weight]))
    if not x.dim() or any(other.dtype != x.dtype and not other.dim() for other in others):
        return NotImplemented

    def terms(*rows: Any) -> Tensor:  # Each element is a sample with one class.
        columns: list[Any] = [own.unsqueeze(-1) for own in rows]
        return F.multilabel_soft_margin_loss(*columns, reduction="none")  # type: ignore[misc]

    operands = x, *(expanded(other, x._sizes(), x._lanes) for other in others)
    return _reduced(mean(broadcast(terms, operands, {}), -1), reduction)


@rule(F.gaussian_nll_loss)
def gaussian_nll_loss(input: Tensor, target: Tensor, var: Any, **options: Any) -> Any:
    reduction = take_reduction(options)
    x, y = _batches(input, target)
    sizes = x._sizes()
    if isinstance(var, Tensor):
        (var,) = _batches(var)
        var = unsqueeze(var, -1) if var.dim() == x.dim() - 1 else var
        own = var._sizes()
        if not same_shape(own[:-1], sizes[:-1]) or var.dim() != x.dim() or not x.dim():
            return NotImplemented
        var = expanded(var, sizes, x._lanes)
    if varies(*options.values()) or not same_shape(sizes, y._sizes()):
        return NotImplemented
    losses = broadcast(partial(F.gaussian_nll_loss, reduction="none", **options), (x, y, var), {})
    return _reduced(losses, reduction)


@rule(
    F.cosine_embedding_loss,
    F.triplet_margin_loss,
    F.multi_margin_loss,
    F.multilabel_margin_loss,
    generic=True,
)
def compare_vectors(op: Any, *tensors: Tensor, **options: Any) -> Any:
    """The losses that have one term for each vector along the last dimension."""
    reduction, vectors = take_reduction(options), _batches(*tensors)
    if varies(*options.values()) or (vectors[0].dim() > 2 and op is not F.triplet_margin_loss):
        return NotImplemented
    if any(isinstance(option, Tensor) and option.dim() > 1 for option in options.values()):
        return NotImplemented
    labels = [vectors.pop()] if op in (F.cosine_embedding_loss, F.multi_margin_loss) else []
    losses = _samples(lambda *args: op(*args, reduction="none", **options), vectors, labels)
    return _reduced(losses, reduction)
