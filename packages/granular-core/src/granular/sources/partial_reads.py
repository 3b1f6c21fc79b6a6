"""What `Select` and `Window` keep of a datapoint, and how to read no more than that."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from bagfile.storage import concurrently
from granular.codecs import TypeName
from granular.datasets import Reader
from granular.sources.order import Steps

WORTH_SKIPPING = 4  # An array at least so many times as long as its window is decoded in part.


@dataclass(frozen=True)
class Selection:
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
        """Apply this to a datapoint that is in memory."""
        if not isinstance(point, Mapping):
            raise TypeError(f"Select and Window need dicts, but got {type(point).__name__}.")
        self.check(point)
        if self.size is None:
            return {key: point[key] for key in self.keys}
        lengths = [np.array([len(point[key])]) for key in self.keys]
        start = int(self.place(lengths, np.array([draw], np.uint64))[0][0])
        return {**point, **{key: point[key][start : start + self.size] for key in self.keys}}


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
        selection.check(keys)
        if selection.size is None:
            keys = list(selection.keys)
            continue
        for key in selection.keys:
            if key not in windows:
                stored = reader.lengths(indices[part], key)
                windows[key] = _Windows(np.zeros_like(stored), stored, stored)
        starts, sizes = selection.place([windows[key].sizes for key in selection.keys], draws[part])
        for key in selection.keys:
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
    return point | {key: point[key][slices[key]] for key in whole}


def read_records(
    reader: Reader, indices: Steps, selections: Selections
) -> dict[str, tuple[str, list[Any]] | None]:
    """Return the type and the stored records of each selected key, or None if it must be cut."""
    keys, windows = _resolve(reader, indices, selections, slice(None))
    found: dict[str, tuple[str, list[Any]] | None] = dict.fromkeys(keys)
    for key in keys:
        type_name, cut, spans = reader.spec[key], windows.get(key), None
        if cut and TypeName(type_name).is_sequence:
            spans = np.stack([cut.starts, cut.starts + cut.sizes], 1)
        elif cut:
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
    unsliced = {}  # The windows of keys that `take` cannot slice, as they are no sequences.
    for key, (starts, sizes, stored) in windows.items():
        if TypeName(reader.spec[key]).is_sequence:
            mask[key] = np.stack([starts, starts + sizes], 1)
        elif (sizes < stored).any():
            unsliced[key] = list(map(slice, starts.tolist(), (starts + sizes).tolist()))
            mask[key] = key not in reader.sliceable or stored.sum() < WORTH_SKIPPING * sizes.sum()
    table = reader.take(indices[part], mask, ragged=[key for key in ragged if key in keys])
    for key, slices in unsliced.items():
        if key in table:
            table[key] = [value[window] for value, window in zip(table[key], slices, strict=True)]
        else:
            wanted = zip(indices[part].tolist(), [{key: window} for window in slices], strict=True)
            each = concurrently if reader.remote else map
            table[key] = [point[key] for point in each(reader.__getitem__, wanted)]
    return {key: table[key] for key in keys}
