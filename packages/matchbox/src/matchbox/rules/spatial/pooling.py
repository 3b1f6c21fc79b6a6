"""Pooling with a window that is fixed or covers the example, in one to three dimensions."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from matchbox.masked import MaskedBatch
from matchbox.masked.packing import like
from matchbox.rules.operands.broadcasting import same_shape
from matchbox.rules.spatial.canvases import lay_out
from matchbox.rules.spatial.checks import checked_rank, per_dim, trial_run
from matchbox.rules.spatial.images import Images, as_rows, ends_static, run_on_rows
from matchbox.rules.spatial.resampling import adaptive_avg_pool, adaptive_max_pool
from matchbox.rules.table import decline_if, rule, varies
from matchbox.values.base import find
from matchbox.values.layout import Size, index_tensor
from matchbox.values.number import as_size


class Window:
    """A sliding window, with each of its arguments for each spatial dimension."""

    def __init__(
        self, rank: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil_mode: bool
    ) -> None:
        self.kernel = per_dim(kernel, rank)
        self.stride = self.kernel if stride in (None, (), []) else per_dim(stride, rank)
        self.padding, self.dilation = per_dim(padding, rank), per_dim(dilation, rank)
        self.ceil_mode = ceil_mode
        self.dims = tuple(zip(self.kernel, self.stride, self.padding, self.dilation, strict=True))

    def resize(self, sizes: Sequence[Size]) -> list[Size]:
        out = []
        for size, (kernel, stride, padding, dilation) in zip(sizes, self.dims, strict=True):
            room = size + 2 * padding - dilation * (kernel - 1) - 1
            last = -(-room // stride) if self.ceil_mode else room // stride
            # A window that starts past the end does not count.
            out.append(last + 1 - (self.ceil_mode & (last * stride >= size + padding)))
        return out

    def lay_out(self, images: Images, fill: float) -> tuple[list[Tensor], Callable[..., Tensor]]:
        if images.mean_size() >= images.call_cost():
            return images.split(), as_rows
        return lay_out(images, (self.dims, self.ceil_mode), self.resize, images.call_cost(), fill)

    def arguments(self) -> list[tuple[int, ...]]:
        """Kernel, stride, padding and dilation for `_widened` canvases."""
        dims = self.dims if len(self.dims) > 1 else ((1, 1, 0, 1), *self.dims)
        return list(zip(*dims, strict=True))


def _is_global(x: MaskedBatch, rank: int, kernel: Any, stride: Any, padding: Any) -> bool:
    """Whether the window is each example's whole size, as in `max_pool1d(x, x.size(2))`."""
    if find(kernel) is None or any(per_dim(padding, rank)):
        return False
    kernel, stride = (n if isinstance(n, (tuple, list)) else [n] * rank for n in (kernel, stride))
    valid = len(stride) in (0, 1, rank) and all(n is None or np.all(as_size(n) > 0) for n in stride)
    return valid and same_shape([as_size(n) for n in kernel], x._sizes()[-rank:])


def _globally(op: Any, x: MaskedBatch, **options: Any) -> Any:
    adaptive = adaptive_max_pool if "max" in op.__name__ else adaptive_avg_pool
    return adaptive(getattr(F, f"adaptive_{op.__name__}"), x, 1, **options)


def _widened(canvas: Tensor) -> Tensor:
    """Only kernels for two and three dimensions keep the channels last."""
    return canvas.unsqueeze(2) if canvas.dim() == 3 else canvas


def _channels_first(x: Tensor) -> Tensor:
    """For volumes with the channels last, PyTorch gives a window of -inf the wrong index."""
    return x.clone(memory_format=torch.contiguous_format) if x.dim() == 5 else x


def _renumbered(indices: Tensor, old: Sequence[Any], new: Sequence[Any]) -> Tensor:
    """Flat positions in a box of sizes `old`, as those in a box of sizes `new`."""
    out, step = torch.zeros_like(indices), 1
    for before, after in zip(old[:0:-1], new[:0:-1], strict=True):
        out, indices, step = out + indices % before * step, indices // before, step * after
    return out + indices * step


@rule("max_pool1d max_pool2d max_pool3d", with_op=True)
@rule("max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices", with_op=True)
def max_pool(
    op: Any,
    input: MaskedBatch,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    **options: Any,
) -> Any:
    rank = checked_rank(op, input)
    decline_if(varies(ceil_mode, *options.values()))
    dense = set(per_dim(dilation, rank)) == {1}
    if dense and _is_global(input, rank, kernel_size, stride, padding):
        return _globally(op, input, **options)
    window = Window(rank, kernel_size, stride, padding, dilation, ceil_mode)

    def run(x: Tensor) -> Any:
        x = _channels_first(x)
        return op(x, kernel_size, window.stride, padding, dilation, ceil_mode, **options)

    if ends_static(input, rank):
        return run_on_rows(run, input, rank)
    sample = trial_run(run, input, rank)
    with_indices = isinstance(sample, tuple)
    dtype = (sample[0] if with_indices else sample).dtype
    images = Images(like(input, input._rows.to(dtype)), rank)
    for size, (_, _, padded, gap) in zip(images.sizes, window.dims, strict=True):
        decline_if(padded and np.any(size < gap))  # A window may miss the example altogether.
    # Padding comes last in a window, so it wins no tie.
    lowest = -math.inf if input.is_floating_point() else torch.iinfo(input.dtype).min
    canvases, unpad = window.lay_out(images, lowest)
    pool: Any = F.max_pool3d_with_indices if rank == 3 else F.max_pool2d_with_indices
    results = [pool(_widened(_channels_first(c)), *window.arguments(), ceil_mode) for c in canvases]
    sizes = window.resize(images.sizes)
    values = images.batch(unpad([result[0] for result in results]), sizes)
    if not with_indices:
        return values
    box, owners = [int(np.max(size)) for size in images.sizes], images.layout_of(sizes).owners
    pairs = zip(results, canvases, strict=True)
    indices = unpad([_renumbered(result[1], canvas.shape[2:], box) for result, canvas in pairs])
    own = [index_tensor(size[owners, None], input.device) for size in images.layout.sizes]
    return values, images.batch(_renumbered(indices, box, own), sizes)


@rule("avg_pool1d avg_pool2d avg_pool3d", with_op=True)
def avg_pool(
    op: Any,
    input: MaskedBatch,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Any:
    rank = checked_rank(op, input)
    decline_if(varies(ceil_mode, count_include_pad, divisor_override))
    if divisor_override is None and _is_global(input, rank, kernel_size, stride, padding):
        return _globally(op, input)
    window = Window(rank, kernel_size, stride, padding, 1, ceil_mode)
    override = () if divisor_override is None else (divisor_override,)

    def run(x: Tensor) -> Any:
        return op(x, kernel_size, window.stride, padding, ceil_mode, count_include_pad, *override)

    if ends_static(input, rank):
        return run_on_rows(run, input, rank)
    dtype = trial_run(run, input, rank).dtype
    # Whether every window has the same divisor, however far its canvas reaches.
    uniform = override or (not ceil_mode and (count_include_pad or not any(window.padding)))
    if not uniform:
        decline_if(not dtype.is_floating_point)
        input = like(input, input._rows.to(torch.promote_types(dtype, torch.float32)))
    images = Images(input, rank)
    canvases, unpad = window.lay_out(images, 0)
    pool: Any = F.avg_pool3d if rank == 3 else F.avg_pool2d
    arguments = (*window.arguments()[:3], ceil_mode, True, divisor_override if uniform else 1)
    rows = unpad([pool(_widened(canvas), *arguments) for canvas in canvases])
    sizes = window.resize(images.sizes)
    if not uniform:
        out, counts = images.layout_of(sizes), 1
        for coord, size, dim in zip(out.coords, images.layout.sizes, window.dims, strict=True):
            kernel, step, padded, _ = dim
            start, counted = coord * step - padded, padded if count_include_pad else 0
            stop = np.minimum(start + kernel, size[out.owners] + counted)
            counts = counts * (stop - np.maximum(start, -counted))
        rows = rows / index_tensor(counts, rows.device)[:, None]
    return images.batch(rows.to(dtype), sizes)


@rule("lp_pool1d lp_pool2d lp_pool3d", with_op=True)
def lp_pool(
    op: Any,
    input: MaskedBatch,
    norm_type: float,
    kernel_size: Any,
    stride: Any = None,
    ceil_mode: bool = False,
) -> Any:
    rank = checked_rank(op, input)
    decline_if(varies(norm_type, ceil_mode) or not math.isfinite(norm_type) or not norm_type)
    window = Window(rank, kernel_size, stride, 0, 1, ceil_mode)
    trial_run(lambda x: op(x, norm_type, kernel_size, stride, ceil_mode), input, rank)
    powers = like(input, input._rows.pow(norm_type))
    out = avg_pool(getattr(F, f"avg_pool{rank}d"), powers, kernel_size, stride, 0, ceil_mode)
    # As in PyTorch, a sum of zero has a gradient of zero.
    sums = out._rows.sign() * out._rows.abs().relu() * math.prod(window.kernel)
    return like(out, sums.pow(1 / norm_type))
