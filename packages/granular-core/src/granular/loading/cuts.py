"""What `Select` and `Window` leave of a datapoint."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from granular.loading.order import Steps


@dataclass(frozen=True)
class Cut:
    """Keeps only `keys` or, given a `size`, shortens them to one window of that many items."""

    keys: tuple[str, ...]
    size: int | None = None

    def check(self, present: Collection[str]) -> None:
        """Refuse keys that the datapoint lacks."""
        for key in self.keys:
            if key not in present:
                owner = "Select" if self.size is None else "Window"
                raise KeyError(f"{owner} names the key {key!r}, but the keys are {list(present)}.")

    def place(self, lengths: list[Steps], draws: Any) -> tuple[Steps, Steps]:
        """Return the starts and sizes of windows, from each key's lengths and uint64 hashes."""
        for key, other in zip(self.keys, lengths, strict=True):
            if len(odd := np.flatnonzero(other != lengths[0])):
                raise ValueError(
                    f"Window cannot align {self.keys[0]!r}, of length {lengths[0][odd[0]]}, with "
                    f"{key!r}, of length {other[odd[0]]}. Name only keys of one length."
                )
        sizes = np.minimum(lengths[0], self.size or 0)
        return (draws % (lengths[0] - sizes + 1).astype(np.uint64)).astype(np.int64), sizes

    def __call__(self, point: Any, draw: int) -> dict[Any, Any]:
        """Cut a datapoint that is in memory."""
        if not isinstance(point, Mapping):
            raise TypeError(f"Select and Window need dicts, but got {type(point).__name__}.")
        self.check(point)
        if self.size is None:
            return {key: point[key] for key in self.keys}
        lengths = [np.array([len(point[key])]) for key in self.keys]
        start = int(self.place(lengths, np.array([draw], np.uint64))[0][0])
        return {**point, **{key: point[key][start : start + self.size] for key in self.keys}}
