"""What `Select` and `Window` keep of a datapoint, and how to read no more than that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from granular.codecs import TypeName
from granular.datasets import Reader
from granular.datasets.read.masks import cut, length_of, sound_key
from granular.sources.order import Steps

WORTH_SKIPPING = 4  # An array at least so many times as long as its window is decoded in part.


@dataclass(frozen=True)
class Selection:
    """Keeps only `keys` or, given a `size`, shortens them to one window of that many items."""

    keys: tuple[str, ...]
    size: int | None = None

    def check(self, present: Collection[str]) -> list[str]:
        """Return the keys as the datapoint names them, and refuse those that it lacks."""
        keys = [key if self.size is None else sound_key(key, present) for key in self.keys]
        for key in keys:
            if key not in present:
                owner = "Select" if self.size is None else "Window"
                raise KeyError(f"{owner} names the key {key!r}, but the keys are {list(present)}.")
        return keys

    def shortens(self, key: str) -> bool:
        """Tell whether this cuts a key to a window, under either of a sound's names."""
        names = {key, key.removesuffix("/samples"), f"{key}/samples"}
        return self.size is not None and not names.isdisjoint(self.keys)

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
        """Apply this to a datapoint that is in memory."""
        if not isinstance(point, Mapping):
            raise TypeError(f"Select and Window need dicts, but got {type(point).__name__}.")
        keys = self.check(point)
        if self.size is None:
            return {key: point[key] for key in self.keys}
        lengths = [np.array([length_of(point[key])]) for key in keys]
        start = int(self.place(lengths, np.array([draw], np.uint64))[0][0])
        return {**point, **{key: cut(point[key], slice(start, start + self.size)) for key in keys}}


# Selections to apply, innermost first. Each comes with a hash for each item, to place its window.
Selections = Sequence[tuple[Selection, Steps]]


class _Windows(NamedTuple):
    """Where each item's window lies within one key's stored value."""

    starts: Steps
    sizes: Steps
    stored: Steps  # The length of the whole value.


def _resolve(
    reader: Reader, indices: Steps, selections: Selections, part: slice
) -> tuple[list[str], dict[str, _Windows]]:
    """Return the keys that are left after all selections, and the windows of those with one."""
    keys = list(reader.spec)
    windows: dict[str, _Windows] = {}
    for selection, draws in selections:
        named = selection.check(keys)
        if selection.size is None:
            keys = named
            continue
        for key in named:
            if key not in windows:
                stored = reader.lengths(indices[part], key)
                windows[key] = _Windows(np.zeros_like(stored), stored, stored)
        starts, sizes = selection.place([windows[key].sizes for key in named], draws[part])
        for key in named:
            windows[key] = _Windows(windows[key].starts + starts, sizes, windows[key].stored)
    return keys, {key: found for key, found in windows.items() if key in keys}


def read_one(reader: Reader, indices: Steps, selections: Selections, place: int) -> dict[str, Any]:
    """Return what is selected of the datapoint at `indices[place]`."""
    keys, windows = _resolve(reader, indices, selections, slice(place, place + 1))
    slices = {key: slice(int(a[0]), int(a[0] + n[0])) for key, (a, n, _) in windows.items()}
    whole = [
        k for k in slices if not TypeName(reader.spec[k]).is_sequence and k not in reader.sliceable
    ]
    mask = {key: key in whole or slices.get(key, True) for key in keys}
    point: dict[str, Any] = reader[int(indices[place]), mask]
    return point | {key: cut(point[key], slices[key]) for key in whole}


def read_records(
    reader: Reader, indices: Steps, selections: Selections
) -> dict[str, tuple[str, list[Any]] | None]:
    """Return the type and the stored records of each selected key, or None if it must be cut."""
    keys, windows = _resolve(reader, indices, selections, slice(None))
    found: dict[str, tuple[str, list[Any]] | None] = dict.fromkeys(keys)
    for key in keys:
        type_name, window, spans = reader.spec[key], windows.get(key), None
        if window and TypeName(type_name).is_sequence:
            spans = np.stack([window.starts, window.starts + window.sizes], 1)
        elif window:
            continue
        if (records := reader.records(indices, key, spans)) is not None:
            found[key] = type_name, records
    return found


def read_columns(
    reader: Reader, indices: Steps, selections: Selections, part: slice, ragged: Collection[str]
) -> dict[str, Any]:
    """Return what is selected of the datapoints at `indices[part]`, as columns."""
    keys, windows = _resolve(reader, indices, selections, part)
    mask: dict[str, Any] = dict.fromkeys(keys, True)
    unsliced = {}  # The windows of keys that are read whole, and cut afterwards.
    for key, (starts, sizes, stored) in windows.items():
        name = TypeName(reader.spec[key])
        # A batch of whole arrays is decoded at once, which is quicker unless they are long.
        short = name.base == "array" and stored.sum() < WORTH_SKIPPING * sizes.sum()
        if name.is_sequence or (key in reader.sliceable and not short):
            mask[key] = np.stack([starts, starts + sizes], 1)
        elif (sizes < stored).any():
            unsliced[key] = map(slice, starts.tolist(), (starts + sizes).tolist())
    table = reader.take(indices[part], mask, ragged=[key for key in ragged if key in keys])
    for key, slices in unsliced.items():
        table[key] = list(map(cut, table[key], slices))
    return table
