"""Convolution and transposed convolution in one to three dimensions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import make_static
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.operands.size_groups import SizeGroups
from matchbox.rules.spatial.canvases import Pitch, Resize, lay_out
from matchbox.rules.spatial.checks import checked_rank, per_dim
from matchbox.rules.spatial.images import Images, as_rows, ends_static, run_on_rows
from matchbox.rules.spatial.pad import pad
from matchbox.rules.table import decline_if, rule, varies
from matchbox.state.lanes import Ints
from matchbox.values.base import find
from matchbox.values.layout import Size
from matchbox.values.number import as_size

# The number of multiply-adds that cost as much as one more call, and as moving one element.
_CALL_COST = {"cpu": 5_000_000}
_ACCELERATOR_CALL_COST = 2_000_000_000
_MOVE_COST = 32
# Elsewhere a kernel may use Winograd's method or an FFT, which spread a NaN along a strip.
_STRIP_DEVICES = {"cpu"}


def _input(op: Any, x: MaskedBatch, weight: Tensor, bias: Tensor | None) -> tuple[MaskedBatch, int]:
    """The input with static channels, and the number of spatial dimensions."""
    rank = checked_rank(op, x)
    if weight.dim() != rank + 2 or not weight.numel():
        raise ValueError(f"The weight must be one for {rank} dimensions.")
    return make_static(x, x.dim() - rank - 1), rank


def _extents(weight: Tensor, dilation: Sequence[int]) -> list[int]:
    return [d * (k - 1) + 1 for k, d in zip(weight.shape[2:], dilation, strict=True)]


def _added(padding: Any, extents: list[int]) -> list[int]:
    """By how much the padding makes each dimension longer."""
    if isinstance(padding, str):
        return [extent - 1 if padding == "same" else 0 for extent in extents]
    return [2 * amount for amount in per_dim(padding, len(extents))]


def _slid(sizes: Sequence[Size], added: Any, extents: Any, stride: Any) -> list[Size]:
    terms = zip(sizes, added, extents, stride, strict=True)
    return [(size + more - extent) // step + 1 for size, more, extent, step in terms]


def _call(op: Any, weight: Tensor, bias: Tensor | None, options: dict[str, Any], x: Tensor) -> Any:
    if max(weight.shape[2:]) == 1 < max(options["stride"]):
        # With the channels last, oneDNN's gradient of such a convolution can corrupt memory.
        x, weight = (t.clone(memory_format=torch.contiguous_format) for t in (x, weight))
    return op(x, weight, bias, **options)


def _pointwise(
    images: Images, weight: Tensor, bias: Tensor | None, stride: Sequence[int], sizes: list[Size]
) -> MaskedBatch:
    """A kernel of size one is a linear layer."""
    rows, old, new = images.rows, images.layout, images.layout_of(sizes)

    def sources() -> Ints:
        return old.locate(new.owners, list(map(np.multiply, new.coords, stride)))

    if max(stride) > 1:
        rows = rows.index_select(0, old.index(("strided", *stride), rows.device, sources))
    return images.batch(F.linear(rows, weight.flatten(1), bias), sizes)


def _slide(
    op: Any,
    images: Images,
    weight: Tensor,
    bias: Tensor | None,
    options: dict[str, Any],
    resize: Resize,
    pitch: Pitch,
    work: float,
) -> MaskedBatch:
    """Convolve the images. `work` is the number of multiply-adds for an input position."""
    sizes, device = resize(images.sizes), images.rows.device.type
    call = _CALL_COST.get(device, _ACCELERATOR_CALL_COST)
    moves = _MOVE_COST * (images.rows.size(1) + len(weight))
    unpad: Callable[[Sequence[Tensor]], Tensor]
    if images.layout.lanes.count == 1 or images.mean_size() * moves > call:
        canvases, unpad = images.split(), as_rows  # Large images are fastest where they lie.
    else:
        room = pitch if device in _STRIP_DEVICES else None
        window = (op, weight.shape[2:], *options.values(), room is None)
        canvases, unpad = lay_out(images, window, resize, call / (work + moves), 0, room)
    if len(sizes) == 1:  # PyTorch's 1-d kernels would copy the channels to the front.
        op = F.conv2d if op is F.conv1d else F.conv_transpose2d
        weight, canvases = weight.unsqueeze(2), [canvas.unsqueeze(2) for canvas in canvases]
        options = {
            name: (int("padding" not in name), *value) if isinstance(value, tuple) else value
            for name, value in options.items()
        }
    weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    results = [require_finite(_call(op, weight, bias, options, canvas)) for canvas in canvases]
    return images.batch(unpad(results), sizes)


def _with_own_weights(op: Any, input: Tensor, weight: Any, bias: Any, **options: Any) -> Any:
    """Examples of like sizes are padded with zeros, and become the groups of one convolution."""
    x, weight, bias = as_batch(input), as_batch(weight), None if bias is None else as_batch(bias)
    rank = checked_rank(op, x)
    decline_if(weight._axes or weight.dim() != rank + 2 or find(options) is not None)
    decline_if(bias is not None and (bias._axes or bias.dim() != 1))
    x, groups = make_static(x, x.dim() - rank - 1), options.pop("groups")
    outer, old = x._sizes()[: -rank - 1], x._sizes()[-rank:]
    stride, dilation = (per_dim(options[name], rank) for name in ("stride", "dilation"))
    extents, padding = _extents(weight, dilation), options["padding"]
    decline_if(min(stride) < 1)
    if "output_padding" in options:
        more = per_dim(options["output_padding"], rank)
        terms = zip(old, stride, extents, per_dim(padding, rank), more, strict=True)
        new = [(n - 1) * step + extent - 2 * less + add for n, step, extent, less, add in terms]
    else:
        new = _slid(old, _added(padding, extents), extents, stride)
    decline_if(any(np.any(size < 1) for size in (*outer, *old, *new)))
    unit = weight._rows.shape[1:].numel() / _MOVE_COST
    parts, pieces = SizeGroups.of(x._lanes, [*outer, *old], unit, x.device), []
    biases = [None] * len(parts.members) if bias is None else parts.pad(bias, 0)
    for images, kernels, offsets in zip(parts.pad(x, 0), parts.pad(weight, 0), biases, strict=True):
        # [examples, *outer, channels, *sizes] -> [*outer, examples * channels, *sizes]
        many, images = len(images), images.movedim(0, len(outer)).flatten(len(outer), -rank - 1)
        offsets = None if offsets is None else offsets.flatten()
        dense = (t.reshape(-1).view(t.shape) for t in (images, kernels.flatten(0, 1)))
        out = op(*dense, offsets, groups=many * groups, **options)
        pieces.append(require_finite(out).unflatten(len(outer), (many, -1)).movedim(len(outer), 0))
    return parts.unpad(pieces, [*outer, pieces[0].size(-rank - 1), *new])


@rule("conv1d conv2d conv3d", with_op=True)
def convolve(
    op: Any,
    input: MaskedBatch,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if varies(weight, bias):
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return _with_own_weights(op, input, weight, bias, **settings)
    x, rank = _input(op, input, weight, bias)
    stride, dilation = per_dim(stride, rank), per_dim(dilation, rank)
    extents = _extents(weight, dilation)
    padding = padding if isinstance(padding, str) else per_dim(padding, rank)
    added = _added(padding, extents)
    (groups,) = per_dim(groups, 1)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    if ends_static(x, rank):
        return run_on_rows(partial(_call, op, weight, bias, options), x, rank)
    decline_if(min(*stride, *dilation) < 1 or min(added) < 0)
    resize = partial(_slid, added=added, extents=extents, stride=stride)
    images = Images(x, rank)
    sizes = resize(images.sizes)
    decline_if(any(np.any(size < 1) for size in sizes))
    unpadded = padding in ("valid", (0,) * rank)
    if max(extents) == groups == 1 and unpadded and _is_plain(x, weight, bias):
        return _pointwise(images, weight, bias, stride, sizes)
    # One gap of zeros is the padding of both its neighbours.
    filled = images.layout.sizes[0] + (added[0] + 1) // 2
    pitch = Pitch(np.maximum(-(-filled // stride[0]), images.each(sizes[0])), stride[0], 1)
    work = weight.numel() / math.prod(stride)
    return _slide(op, images, weight, bias, options, resize, pitch, work)


def _is_plain(x: MaskedBatch, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether `linear` accepts nothing here that a convolution would refuse."""
    return x.is_floating_point() and (bias is None or bias.shape == weight.shape[:1])


@rule("conv_transpose1d conv_transpose2d conv_transpose3d", with_op=True)
def convolve_transposed(
    op: Any,
    input: MaskedBatch,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Any:
    if varies(weight, bias):
        settings = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
        return _with_own_weights(op, input, weight, bias, output_padding=output_padding, **settings)
    x, rank = _input(op, input, weight, bias)
    if isinstance(output_padding, (tuple, list)) and varies(*output_padding):
        # A module's `output_size` leads here. Make the most that any example wants, and crop.
        wanted = [as_size(amount) for amount in output_padding]
        most = [int(np.max(amount)) for amount in wanted]
        out = convolve_transposed(op, x, weight, bias, stride, padding, most, groups, dilation)
        decline_if(len(most) != rank or any(np.any(n < 0) for n in wanted))
        crops = [n for own, top in zip(output_padding, most, strict=True) for n in (own - top, 0)]
        out = pad(out, crops[::-1])
        decline_if(not out._layout.counts.all())
        return out
    stride, dilation = per_dim(stride, rank), per_dim(dilation, rank)
    padding, output_padding = per_dim(padding, rank), per_dim(output_padding, rank)
    options = {"stride": stride, "padding": padding, "output_padding": output_padding}
    options |= {"dilation": dilation, "groups": per_dim(groups, 1)[0]}
    if ends_static(x, rank):
        return run_on_rows(partial(_call, op, weight, bias, options), x, rank)
    decline_if(min(*stride, *dilation) < 1 or min(*padding, *output_padding) < 0)
    terms = zip(_extents(weight, dilation), padding, output_padding, strict=True)
    added = [extent - 2 * less + more for extent, less, more in terms]

    def resize(sizes: Sequence[Size]) -> list[Size]:
        return [(n - 1) * step + more for n, step, more in zip(sizes, stride, added, strict=True)]

    images = Images(x, rank)
    sizes = resize(images.sizes)
    decline_if(any(np.any(size < 1) for size in sizes))
    # What `padding` crops from an image's result must fall into the gap.
    reach = images.each(sizes[0]) + padding[0]
    pitch = Pitch(np.maximum(-(-reach // stride[0]), images.layout.sizes[0]), 1, stride[0])
    return _slide(op, images, weight, bias, options, resize, pitch, weight.numel())
