"""Ops that trade an image's positions for channels."""

import math
from typing import Any

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import make_static
from matchbox.masked.gathering import HALVES, reread
from matchbox.rules.elementwise.conversions import host_size
from matchbox.rules.operands.broadcasting import as_batch
from matchbox.rules.operands.promotion import autocasting
from matchbox.rules.spatial.checks import check_images, per_dim, trial_run
from matchbox.rules.spatial.images import Images, ends_static, run_on_rows
from matchbox.rules.spatial.pad import pad
from matchbox.rules.spatial.pooling import Window
from matchbox.rules.table import decline_if, rule
from matchbox.state.lanes import Ints
from matchbox.values.layout import Layout, same_size


def _under_windows(pixels: Layout, positions: Layout, window: Window, device: Any) -> Tensor:
    """The rows of the pixels under each position of a window without padding."""

    def make() -> Ints:
        offsets = np.indices(window.kernel).reshape(2, -1)
        terms = zip(positions.coords, window.stride, offsets, window.dilation, strict=True)
        coords = [coord[:, None] * step + offset * gap for coord, step, offset, gap in terms]
        return pixels.locate(positions.owners[:, None], coords).ravel()

    return pixels.index(("patches", window.dims), device, make)


def _patches(x: MaskedBatch, window: Window, flat: bool) -> MaskedBatch:
    """The values under each position of a window without padding, as channels."""
    images = Images(x, 2)
    sizes = window.resize(images.sizes)
    old, new = images.layout, images.layout_of(sizes)

    rows = reread(images.rows, _under_windows(old, new, window, x.device))
    rows = rows.view(new.total, -1, rows.size(1)).mT.flatten(1)
    return images.batch(rows, [sizes[0] * sizes[1]] if flat else sizes)


def _static_channels(x: MaskedBatch) -> MaskedBatch:
    check_images(x, 2)
    return make_static(x, x.dim() - 3)


@rule(F.unfold)
def unfold(
    input: MaskedBatch, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    x, (tall, wide) = _static_channels(input), per_dim(padding, 2)
    window = Window(2, kernel_size, stride, 0, dilation, False)

    def run(images: Any) -> Any:
        return F.unfold(images, kernel_size, dilation, padding, stride)

    if ends_static(x, 2):
        return run_on_rows(run, x, 2)
    trial_run(run, x, 2)
    return _patches(pad(x, (wide, wide, tall, tall)) if tall or wide else x, window, True)


@rule(F.fold)
def fold(
    input: Tensor,
    output_size: Any,
    kernel_size: Any,
    dilation: Any = 1,
    padding: Any = 0,
    stride: Any = 1,
) -> Any:
    """The transpose of `unfold`: each patch is added to the pixels that it would be read from."""
    x, (tall, wide) = as_batch(input), per_dim(padding, 2)
    check_images(x, 1)
    window = Window(2, kernel_size, stride, 0, dilation, False)
    decline_if(min(*window.kernel, *window.stride, *window.dilation) < 1 or min(tall, wide) < 0)
    decline_if(not x.is_floating_point() or autocasting(x.device.type))
    given = output_size if isinstance(output_size, (tuple, list)) else [output_size] * 2
    height, width = map(host_size, given)
    sizes = [height + 2 * tall, width + 2 * wide]
    images, steps = Images(make_static(x, x.dim() - 2), 1), window.resize(sizes)
    decline_if(any(np.any(size < 1) for size in (height, width, *steps)))
    decline_if(not same_size(steps[0] * steps[1], images.sizes[0]))
    pixels = images.layout_of(sizes)
    index = _under_windows(pixels, images.layout_of(steps), window, x.device)
    rows = images.rows.unflatten(1, (-1, math.prod(window.kernel))).mT.flatten(0, 1)  # type: ignore[no-untyped-call]
    rows = rows.float() if rows.dtype in HALVES else rows
    sums = rows.new_zeros(pixels.total, rows.size(1)).index_add(0, index, rows)
    out = images.batch(sums.to(x.dtype), sizes)
    return pad(out, (-wide, -wide, -tall, -tall)) if tall or wide else out


@rule("pixel_unshuffle")
def pixel_unshuffle(input: MaskedBatch, downscale_factor: int) -> Any:
    x, (factor,) = _static_channels(input), per_dim(downscale_factor, 1)
    if ends_static(x, 2):
        return run_on_rows(lambda images: F.pixel_unshuffle(images, factor), x, 2)
    decline_if(factor < 1 or any(np.any(size % factor) for size in x._sizes()[-2:]))
    return _patches(x, Window(2, factor, factor, 0, 1, False), False)


@rule("pixel_shuffle")
def pixel_shuffle(input: MaskedBatch, upscale_factor: int) -> Any:
    x, (factor,) = _static_channels(input), per_dim(upscale_factor, 1)
    if ends_static(x, 2):
        return run_on_rows(lambda images: F.pixel_shuffle(images, factor), x, 2)
    decline_if(factor < 1)
    images = Images(x, 2)
    rows = images.rows.unflatten(1, (-1, factor**2)).mT.flatten(0, 1)  # type: ignore[no-untyped-call]
    sizes = [size * factor for size in images.sizes]
    old, new = images.layout, images.layout_of(sizes)

    def sources() -> Ints:
        (row, down), (column, across) = (np.divmod(coord, factor) for coord in new.coords)
        return (old.locate(new.owners, [row, column]) * factor + down) * factor + across

    index = old.index(("shuffle", factor), x.device, sources)
    return images.batch(rows.index_select(0, index), sizes)
