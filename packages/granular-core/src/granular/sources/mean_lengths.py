"""The mean length of a source's datapoints, for a `Mix` whose weights are shares of tokens.

The means decide the order that saved states point into, so no result here may ever change.
"""

from fractions import Fraction

import numpy as np

from granular.datasets import Reader
from granular.sources.base import Source
from granular.sources.order import Shuffle, Steps

ROUND = 2**16  # How many datapoints are measured at a time.
ROUNDS = 16
UNIT = 2**20  # Lengths are summed exactly, in these parts of 1, since a duration has fractions.
ERROR = Fraction(1, 400)  # The relative standard error at which a sample is large enough.


def mean_length(source: Source, key: str) -> Fraction:
    """Return the mean stored length of a key over an epoch, or over a sample of a long one."""
    for data in (leaf.data for leaf in source._leaves()):
        if not isinstance(data, Reader | Source | list | tuple):
            raise TypeError(
                "Mix needs stored lengths, so its sources must draw on readers or lists, not on a "
                f"{type(data).__name__}. Divide each weight by its source's mean length yourself."
            )
    period = source._epoch or source._end
    shuffle = Shuffle(period, 0) if period else None
    most = ROUND * ROUNDS if period is None else min(period, ROUND * ROUNDS)
    count = total = squares = 0
    while count < most:
        steps = np.arange(count, min(count + ROUND, most))
        lengths = _lengths(source, shuffle.many(steps) if shuffle else steps, key).tolist()
        count, total = count + len(lengths), total + sum(lengths)
        squares += sum(length * length for length in lengths)
        if total and count * squares - total**2 <= count * (ERROR * total) ** 2:
            break
    return Fraction(total, UNIT * (count or 1))


def _lengths(source: Source, steps: Steps, key: str) -> Steps:
    lengths = np.zeros_like(steps)
    for route in source._routes(steps, np.arange(len(steps))):
        distinct, which = np.unique(route.indices, return_inverse=True)
        found = route._replace(indices=distinct).lengths(key, slice(None), False, sizes=True)
        if len(odd := np.flatnonzero(~((found >= 0) & (found < 2**62 // UNIT)))):
            raise ValueError(f"Mix needs lengths, but {key!r} is {found[odd[0]]} in a datapoint.")
        lengths[route.rows] = np.rint(found * float(UNIT))[which]
    return lengths
