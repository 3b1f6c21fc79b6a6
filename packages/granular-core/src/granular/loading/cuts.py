"""What `Select` and `Window` leave of a datapoint."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from granular.loading.order import Steps


def key_names(owner: str, keys: str | Iterable[str]) -> tuple[str, ...]:
    """Return an argument as one or more distinct keys. One string is one key."""
    names = tuple(keys) if isinstance(keys, Iterable) and not isinstance(keys, str) else (keys,)
    if isinstance(keys, Mapping) or not all(isinstance(name, str) for name in names):
        raise TypeError(f"{owner} needs a key or a list of keys, but got {keys!r}.")
    if not names:
        raise ValueError(f"{owner} needs at least one key.")
    # Plain strings, as saved states hash their repr, which differs for NumPy's and an enum's.
    return tuple(dict.fromkeys(map(str.__str__, names)))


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
