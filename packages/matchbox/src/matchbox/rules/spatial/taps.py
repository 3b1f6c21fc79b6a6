"""The *taps* of a resampling filter: the old positions that each new one reads, and their weights.

Each function takes columns: a position in the result, the old size and the new size. It returns
the positions read and their weights, with one column for each tap. An unused tap weighs NaN.
A weight of zero still spreads inf and NaN, so the taps are exactly those that PyTorch reads.
"""

from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numpy as np

from matchbox.state.lanes import Ints

Taps = tuple[Ints, Any]


class UnclearError(ValueError):
    """Only PyTorch's own kernel can tell the answer."""


@lru_cache(64, typed=True)  # The same function each time, since plans are kept under it.
def finder(
    mode: str, factor: float | None, align_corners: bool | None, antialias: bool, precision: Any
) -> Callable[[Ints, Ints, Ints], Taps]:
    """The taps of `F.interpolate`. PyTorch works positions out in `precision`."""
    if mode == "area":
        return area
    if "nearest" in mode:
        return partial(_nearest, 0.5 if mode == "nearest-exact" else 0.0, factor)
    return partial(_smooth, mode, factor, bool(align_corners), antialias, precision)


def area(at: Ints, old: Ints, new: Ints) -> Taps:
    start, stop = at * old // new, -(-(at + 1) * old // new)
    positions = start + np.arange((stop - start).max())
    return np.minimum(positions, stop - 1), np.where(positions < stop, 1 / (stop - start), np.nan)


def _step(factor: float | None, old: Ints, new: Ints, precision: Any) -> Any:
    return (old / new if factor is None else np.full(old.shape, 1 / factor)).astype(precision)


def _nearest(shift: float, factor: float | None, at: Ints, old: Ints, new: Ints) -> Taps:
    # PyTorch's kernels round in different ways, and some take short cuts.
    answers = [
        np.minimum(((at + shift) * _step(factor, old, new, kind)).astype(np.float32), old - 1)
        for kind in (np.float32, np.float64)
    ]
    positions, other = (answer.astype(np.int64) for answer in answers)
    short_cut = np.where(new == old, at, np.where(new == 2 * old, at // 2, positions))
    if (positions != other).any() or (positions != short_cut).any():
        raise UnclearError
    return positions, None


def _cubic(distance: Any, a: float) -> Any:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = ((distance - 5) * distance + 8) * distance * a - 4 * a
    return np.where(distance < 1, near, np.where(distance < 2, far, 0))


def _smooth(
    mode: str,
    factor: float | None,
    align_corners: bool,
    antialias: bool,
    precision: Any,
    at: Ints,
    old: Ints,
    new: Ints,
) -> Taps:
    cubic, step = mode == "bicubic", _step(factor, old, new, precision)
    if not (cubic or "linear" in mode) or (antialias and align_corners):
        raise UnclearError
    if not align_corners and ((old == new) & (step != 1)).any():  # Some kernels copy here.
        raise UnclearError
    if antialias:
        width = np.maximum(step, 1)
        centre, reach = (at + 0.5) * step, width * (1 + cubic)
        start = np.maximum((centre - reach + 0.5).astype(np.int64), 0)
        stop = np.minimum((centre + reach + 0.5).astype(np.int64), old)
        positions = start + np.arange((stop - start).max())
        distance = abs(positions + 0.5 - centre) / width
        weights = _cubic(distance, -0.5) if cubic else np.maximum(1 - distance, 0)
        used = np.where(old == new, positions == at, positions < stop)
        weights = np.where(used, weights, np.nan)
        return np.minimum(positions, stop - 1), weights / np.nansum(weights, 1, keepdims=True)
    if align_corners:
        centre = (at * ((old - 1) / np.maximum(new - 1, 1)).astype(precision)).astype(precision)
    else:
        centre = ((at + 0.5) * step - 0.5).astype(precision)
    if cubic:
        positions = np.floor(centre).astype(np.int64) + np.arange(-1, 3)
        return np.clip(positions, 0, old - 1), _cubic(abs(positions - centre), -0.75)
    centre = np.maximum(centre, 0)
    positions = np.floor(centre).astype(np.int64) + np.arange(2)
    return np.where(old == new, at, np.minimum(positions, old - 1)), 1 - abs(positions - centre)
