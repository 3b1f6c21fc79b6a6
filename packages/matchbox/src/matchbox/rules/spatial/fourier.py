"""Fourier transforms. Padding would change them, so lines of one length run together."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, fft

from matchbox.masked import MaskedBatch
from matchbox.masked.axes import distinct_dims, make_dynamic, make_static, row_dim
from matchbox.masked.packing import like
from matchbox.rules.operands.finite import require_finite
from matchbox.rules.rearrange.flips_and_repeats import roll, unfold
from matchbox.rules.reduce.segments import Segments
from matchbox.rules.reduce.sorting import resized_lines
from matchbox.rules.shape.dimensions import movedim, squeeze, unsqueeze
from matchbox.rules.spatial.pad import pad
from matchbox.rules.table import decline_if, op_name, rule, unwrap, varies
from matchbox.values.layout import Size
from matchbox.values.number import as_size

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
# These give, and those take, only half of the spectrum along their last dimension.
_TO_HALF, _FROM_HALF = ("rfft", "ihfft"), ("irfft", "hfft")


def _each(suffix: str) -> list[Any]:
    return [getattr(fft, kind + suffix) for kind in _KINDS]


@rule(*_each(""), with_op=True, restrides=True)
def along_one(op: Any, x: MaskedBatch, n: Any = None, dim: int = -1, norm: Any = None) -> Any:
    decline_if(n is not None and np.any(as_size(n) < 1))
    return along_many(op, x, None if n is None else [n], [dim], norm)


@rule(*_each("2"), with_op=True, restrides=True)
def along_two(op: Any, x: MaskedBatch, s: Any = None, dim: Any = (-2, -1), norm: Any = None) -> Any:
    decline_if(dim is None)
    return along_many(op, x, s, dim, norm)


@rule(*_each("n"), with_op=True, restrides=True)
def along_many(op: Any, x: MaskedBatch, s: Any = None, dim: Any = None, norm: Any = None) -> Any:
    kind, sizes = op_name(op).removeprefix("fft_").rstrip("2n"), x._sizes()
    last = range(x.dim() - (x.dim() if s is None else len(s)), x.dim())
    decline_if(last.start < 0)
    dims = distinct_dims(last if dim is None else unwrap((dim,)), x.dim())
    decline_if(not dims or not all(np.all(size) for size in sizes))
    lengths = [sizes[dim] for dim in dims]
    if kind in _FROM_HALF:
        lengths[-1] = 2 * (lengths[-1] - 1)
    for at, given in zip(range(len(dims)), s, strict=True) if s is not None else ():
        if type(given) is not int or given != -1:
            lengths[at] = as_size(given)
        else:
            decline_if(kind in _FROM_HALF)
    decline_if(any(np.any(length < 1) for length in lengths))
    for at, dim in enumerate(dims):
        if dim in x._axes and np.ptp(lengths[at]) == 0:
            lengths[at] = length = int(np.max(lengths[at]))
            read = length // 2 + 1 if kind in _FROM_HALF and dim == dims[-1] else length
            x = _with_size(x, dim, read)
    return _transform(kind, x, dims, lengths, norm)


def _with_size(x: MaskedBatch, dim: int, size: int) -> MaskedBatch:
    """`x` cut or filled with zeros along a dimension, which is then static."""
    padded: MaskedBatch = pad(x, [0, 0] * (x.dim() - 1 - dim) + [0, size - x.size(dim)])
    return make_static(padded, dim)


def _transform(kind: str, x: MaskedBatch, dims: list[int], lengths: list[Size], norm: Any) -> Any:
    op, x = getattr(fft, f"{kind}n"), require_finite(x)
    uneven = [at for at, length in enumerate(lengths) if not isinstance(length, int)]
    if not uneven:
        return like(x, op(x._rows, lengths, [row_dim(x, dim) for dim in dims], norm).resolve_conj())
    decline_if(len(uneven) > 1)  # Two images seldom have both sizes in common.
    (at,) = uneven
    x = make_dynamic(x, [dims[at]])
    places = [1 if dim == dims[at] else 1 + row_dim(x, dim) for dim in dims]

    def run(lines: Tensor, length: int) -> Any:
        return op(lines, [*lengths[:at], length, *lengths[at + 1 :]], places, norm).resolve_conj()

    halved = kind in _TO_HALF and at == len(dims) - 1
    new = lengths[at] // 2 + 1 if halved else lengths[at]
    return resized_lines(Segments(x, [dims[at]]), lengths[at], new, run)


@rule(fft.fftshift, fft.ifftshift, with_op=True)
def shift(op: Any, x: MaskedBatch, dim: Any = None) -> Any:
    dims = distinct_dims(range(x.dim()) if dim is None else unwrap((dim,)), x.dim())
    decline_if(not dims)
    return roll(x, [(x.size(dim) + (op is fft.ifftshift)) // 2 for dim in dims], dims)


@rule("stft", restrides=True)
def stft(
    input: MaskedBatch,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    *more: Any,
    align_to_window: Any = None,
    **options: Any,
) -> Any:
    """Each frame is a signal of its own, of which PyTorch makes one column."""
    decline_if(varies(n_fft, win_length, window, *more, *options.values()))
    decline_if(input.dim() > 2 or not input._rows.numel() or align_to_window is not None)
    x = require_finite(input)
    if center:
        x = pad(x if x.dim() > 1 else unsqueeze(x, 0), [n_fft // 2] * 2, pad_mode)
        x = x if input.dim() > 1 else squeeze(x, 0)
    frames = unfold(x, -1, n_fft, n_fft // 4 if hop_length is None else hop_length)
    rows, settings = frames._rows, (n_fft, n_fft, win_length, window, False, pad_mode)
    columns = torch.stft(rows.reshape(-1, n_fft), *settings, *more, **options).squeeze(2)
    out = like(frames, columns.reshape(*rows.shape[:-1], *columns.shape[1:]))
    return movedim(out, input.dim() - 1, input.dim())
