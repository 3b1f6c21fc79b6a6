"""The mean, deviation and quantiles of a stream of numbers, in one pass and little memory."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray


class Summary:
    """Takes numbers a block at a time, and leaves out those that are not finite.

    Small integers are counted. Other numbers are kept until there are `room` of them. Then every
    second one in sorted order moves up a level, where it stands for twice as many. Each such
    halving shifts a rank by at most the weight of its level, which gives a bound on the error.
    """

    def __init__(self, room: int) -> None:
        self._room = room
        self.count = self.skipped = self.rank_error = 0
        self._mean = self._squares = 0.0  # The second is the sum of squared deviations.
        self._low, self._high = math.inf, -math.inf
        self._levels: list[NDArray[Any]] = []
        self._halvings: list[int] = []
        self._counts: dict[tuple[int, int], Any] = {}  # By their dtype's least number and range.

    def add(self, numbers: NDArray[Any]) -> None:
        """Take a one-dimensional array."""
        if numbers.dtype.kind in "iu" and 256**numbers.itemsize <= self._room:
            least = int(np.iinfo(numbers.dtype).min)
            counts = np.bincount(numbers.astype(np.intp) - least, minlength=256**numbers.itemsize)
            self._counts[least, len(counts)] = self._counts.get((least, len(counts)), 0) + counts
            present = np.flatnonzero(counts)
            self._add_moments(present + float(least), counts[present])
            return
        finite = numbers[np.isfinite(numbers)]
        self.skipped += len(numbers) - len(finite)
        self._add_moments(finite.astype(np.float64), None)
        self._keep(finite, 0)

    def _add_moments(self, values: NDArray[Any], weights: NDArray[Any] | None) -> None:
        if not len(values):
            return
        count = len(values) if weights is None else int(weights.sum())
        # Around the first value, so that a constant has exactly its mean and no deviation.
        mean = float(values[0] + np.average(values - values[0], weights=weights))
        gap, total = mean - self._mean, self.count + count
        self._squares += count * float(np.average((values - mean) ** 2, weights=weights))
        self._squares += gap * gap * (self.count * count / total)
        self._mean += gap * (count / total)
        self._low, self._high = min(self._low, values.min()), max(self._high, values.max())
        self.count = total

    def _keep(self, numbers: NDArray[Any], level: int) -> None:
        if level == len(self._levels):
            self._levels.append(numbers[:0])
            self._halvings.append(0)
        self._levels[level] = held = np.concatenate([self._levels[level], numbers])
        if len(held) > self._room:
            held.sort()
            even = len(held) // 2 * 2
            self._levels[level] = held[even:].copy()
            self._halvings[level] += 1  # Taking odd and even places in turn cancels most errors.
            self.rank_error += 2**level
            self._keep(held[self._halvings[level] % 2 : even : 2], level + 1)

    def result(self, quantiles: Sequence[float]) -> list[float | None]:
        """Return the mean, the deviation, the least and the greatest number, and the quantiles."""
        if not self.count:
            return [None] * (4 + len(quantiles))
        parts = [(held, np.full(len(held), 2**at)) for at, held in enumerate(self._levels)]
        parts += [(least + np.arange(size), own) for (least, size), own in self._counts.items()]
        values = np.concatenate([held.astype(np.float64) for held, _ in parts])
        order = np.argsort(values)
        stops = np.concatenate([weights for _, weights in parts])[order].cumsum()
        ranks = np.array(quantiles, np.float64) * (self.count - 1)
        below, above = (
            values[order[stops.searchsorted(near(ranks), "right")]] for near in (np.floor, np.ceil)
        )
        found = below + (above - below) * (ranks % 1)  # As NumPy's default interpolates.
        deviation = math.sqrt(self._squares / self.count)
        return [self._mean, deviation, float(self._low), float(self._high), *found.tolist()]
