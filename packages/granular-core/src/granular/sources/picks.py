"""The items that `Windows` picks from a value: those at some offsets from a step."""

import copy
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from granular.ragged import Ragged
from granular.sources.order import Steps


class Picks(NamedTuple):
    """One key's offsets, with a step and an episode's length for each row."""

    offsets: Steps
    steps: Steps
    lengths: Steps

    @property
    def has_gaps(self) -> bool:
        """Whether the offsets are anything but consecutive."""
        return bool((np.diff(self.offsets) != 1).any())

    def spans(self) -> tuple[Steps, Steps]:
        """Return the start and size of each row's shortest run that has all of its items."""
        first = np.clip(self.steps + self.offsets.min(), 0, self.lengths - 1)
        last = np.clip(self.steps + self.offsets.max(), 0, self.lengths - 1)
        return first, last + 1 - first

    def places(self, rows: Any = slice(None)) -> Steps:
        """Return the items of some rows. Beyond an end of the episode, they repeat that end."""
        places: Steps = self.steps[rows, None] + self.offsets
        return places.clip(0, self.lengths[rows, None] - 1, out=places)

    def mask(self, rows: Any = slice(None)) -> NDArray[np.bool_]:
        """Return whether each item of some rows lies within its episode."""
        steps = self.steps[rows, None]
        return (self.offsets >= -steps) & (self.offsets < self.lengths[rows, None] - steps)

    def from_spans(self, column: Any) -> Any:
        """Return each row's items, given a column of the rows' spans."""
        starts, sizes = self.spans()
        rows = np.flatnonzero((sizes != len(self.offsets)) | self.has_gaps)
        if not len(rows):
            return column
        places = self.places(rows) - starts[rows, None]
        values = list(column)
        for row, own, inside in zip(rows.tolist(), places, self.mask(rows), strict=True):
            values[row] = _pick(values[row], own, inside)
        return Ragged.fromlist(values) if isinstance(column, Ragged) else values


def _pick(value: Any, places: Steps, inside: NDArray[np.bool_]) -> Any:
    if isinstance(value, Mapping):  # A sound is padded with silence.
        samples = _pick(value["samples"], places, inside)
        if isinstance(samples, np.ndarray):
            samples[~inside] = 0
        return {**value, "samples": samples}
    if isinstance(value, str | bytes):
        return value[:0].join(value[at : at + 1] for at in places.tolist())  # type: ignore[misc]
    if not isinstance(value, list | tuple | range):
        return value[places]
    # Padding is copied, since a transform may change each item in place.
    pairs = zip(places.tolist(), inside.tolist(), strict=True)
    return [value[at] if real else copy.deepcopy(value[at]) for at, real in pairs]
