"""What `Select`, `Window` and `Windows` keep of a datapoint, and how to read no more than that."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from granular.codecs import TypeName
from granular.datasets import Reader
from granular.datasets.read.masks import cut, length_of, sound_key
from granular.sources.order import Steps
from granular.sources.picks import Picks

WORTH_SKIPPING = 4  # An array at least so many times as long as its window is decoded in part.


@dataclass(frozen=True)
class Selection:
    """Keeps only `keys` or, given a `size`, shortens them to one window of that many items."""

    keys: tuple[str, ...]
    size: int | None = None
    owner = "Window"  # The source that messages name, if there is a size.

    def check(self, present: Collection[str]) -> list[str]:
        """Return the keys as the datapoint names them, and refuse those that it lacks."""
        keys = [key if self.size is None else sound_key(key, present) for key in self.keys]
        for key in keys:
            if key not in present:
                owner = "Select" if self.size is None else self.owner
                raise KeyError(f"{owner} names the key {key!r}, but the keys are {list(present)}.")
        return keys

    def shortens(self, key: str) -> bool:
        """Tell whether this cuts a key to a window, under either of a sound's names."""
        names = {key, key.removesuffix("/samples"), f"{key}/samples"}
        return self.size is not None and not names.isdisjoint(self.keys)

    def shortened(self, key: str, lengths: Steps) -> Steps:
        """Return the lengths that a key has after this, given those before."""
        return np.minimum(lengths, self.size or 0) if self.shortens(key) else lengths

    def measure(self, reader: Reader, indices: Steps, key: str, draws: Any) -> Steps:
        """Return the stored lengths of a key. A subclass may know them without a read."""
        return reader.lengths(indices, key)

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

    def __call__(self, point: Any, draw: Any) -> dict[Any, Any]:
        """Apply this to a datapoint that is in memory."""
        if not isinstance(point, Mapping):
            raise TypeError(f"Select and Window need dicts, but got {type(point).__name__}.")
        keys = self.check(point)
        if self.size is None:
            return {key: point[key] for key in self.keys}
        lengths = [np.array([length_of(point[key])]) for key in keys]
        start, size = (int(each[0]) for each in self.place(lengths, np.array([draw], np.uint64)))
        return {**point, **{key: cut(point[key], slice(start, start + size)) for key in keys}}


@dataclass(frozen=True, eq=False)
class Offsets(Selection):
    """Keeps each key's items at some offsets from a step.

    In place of a hash, each datapoint comes with that step and its length.
    """

    offsets: tuple[Steps, ...] = ()  # For each key.
    masks: tuple[str, ...] = ()  # The names of the keys' masks, if there is padding.
    owner = "Windows"

    def shortened(self, key: str, lengths: Steps) -> Steps:
        for own, offsets in zip(self.keys, self.offsets, strict=True):
            if Selection((own,), self.size).shortens(key):
                return np.full_like(lengths, len(offsets))
        return lengths

    def check(self, present: Collection[str]) -> list[str]:
        if taken := [name for name in self.masks if name in present]:
            raise ValueError(
                f"Windows would put a mask in {taken[0]!r}, but the datapoints have that key. "
                "Leave it out with Select, or rename it."
            )
        return super().check(present)

    def picks(self, present: Collection[str], draws: Steps) -> dict[str, Picks]:
        """Return what to pick of each key, under its name in the datapoint."""
        pairs = zip(self.check(present), self.offsets, strict=True)
        return {key: Picks(offsets, draws[:, 0], draws[:, 1]) for key, offsets in pairs}

    def __call__(self, point: Any, draw: Any) -> dict[Any, Any]:
        found, picks = dict(point), self.picks(point, np.array([draw]))
        for key, own in picks.items():
            if (length := length_of(point[key])) != draw[1]:
                raise ValueError(
                    f"The key {key!r} has length {length}, but Windows measured {draw[1]}. A "
                    "Transform that crops at random belongs outside Windows."
                )
            (start,), (size,) = own.spans()
            (found[key],) = own.from_spans([cut(point[key], slice(start, start + size))])
        masks = zip(self.masks, picks.values(), strict=False)
        return found | {name: own.mask(0) for name, own in masks}


# Selections to apply, innermost first. Each comes with a hash for each item, to place its window.
Selections = Sequence[tuple[Selection, Steps]]


class _Windows(NamedTuple):
    """Where each item's window lies within one key's stored value."""

    starts: Steps
    sizes: Steps
    stored: Steps  # The length of the whole value.
    picks: Picks | None = None  # Which items of the window are wanted, if not just all of them.

    def spans(self) -> Steps:
        return np.stack([self.starts, self.starts + self.sizes], 1)

    def item_by_item(self, indices: Steps, read: Callable[[Steps, Steps], Any]) -> Any:
        """Return a list of the picked items of each sequence, and read none between them."""
        assert self.picks
        places = self.picks.places() + (self.starts - self.picks.spans()[0])[:, None]
        width = places.shape[1]
        found = read(indices.repeat(width), places.reshape(-1, 1) + np.arange(2))
        starts = range(0, places.size, width)
        return found and [[item for (item,) in found[at : at + width]] for at in starts]


def _resolve(
    reader: Reader, indices: Steps, selections: Selections, part: slice
) -> tuple[list[str], dict[str, _Windows], dict[str, Any]]:
    """Return the keys that are left after all selections, their windows, and the masks."""
    keys = list(reader.spec)
    windows: dict[str, _Windows] = {}
    masks: dict[str, Any] = {}
    for selection, draws in selections:
        if isinstance(selection, Offsets):
            picks = selection.picks(keys, draws[part])
            for key, own in picks.items():
                before, _, stored, _ = windows.get(key) or (0, 0, own.lengths, None)
                starts, sizes = own.spans()
                windows[key] = _Windows(before + starts, sizes, stored, own)
            masks = dict(zip(selection.masks, map(Picks.mask, picks.values()), strict=False))
            keys += masks
            continue
        named = selection.check(keys)
        if selection.size is None:
            keys = named
            continue
        for key in named:
            if key not in windows:
                stored = selection.measure(reader, indices[part], key, draws[part])
                windows[key] = _Windows(np.zeros_like(stored), stored, stored)
        starts, sizes = selection.place([windows[key].sizes for key in named], draws[part])
        for key in named:
            windows[key] = _Windows(windows[key].starts + starts, sizes, windows[key].stored)
    windows = {key: found for key, found in windows.items() if key in keys}
    return keys, windows, {key: mask for key, mask in masks.items() if key in keys}


def _scattered(
    reader: Reader, indices: Steps, windows: dict[str, _Windows]
) -> dict[str, list[list[Any]]]:
    """Read the sequences whose offsets have gaps, since the items between may be costly."""

    def read(key: str) -> Any:
        return windows[key].item_by_item(
            indices, lambda rows, spans: reader.take(rows, {key: spans})[key]
        )

    return {
        key: read(key)
        for key, window in windows.items()
        if window.picks and TypeName(reader.spec[key]).is_sequence and window.picks.has_gaps
    }


def _finished(
    keys: list[str], windows: dict[str, _Windows], table: dict[str, Any], ready: dict[str, Any]
) -> dict[str, Any]:
    """Pick items from the windows in a table, and add the columns that need no more work."""
    for key, window in windows.items():
        if window.picks and key in table:
            table[key] = window.picks.from_spans(table[key])
    return {key: table[key] if key in table else ready[key] for key in keys}


def read_one(reader: Reader, indices: Steps, selections: Selections, place: int) -> dict[str, Any]:
    """Return what is selected of the datapoint at `indices[place]`."""
    part = slice(place, place + 1)
    keys, windows, ready = _resolve(reader, indices, selections, part)
    ready |= _scattered(reader, indices[part], windows)
    slices = {k: slice(*own.spans()[0].tolist()) for k, own in windows.items() if k not in ready}
    whole = [
        k for k in slices if not TypeName(reader.spec[k]).is_sequence and k not in reader.sliceable
    ]
    mask = {key: key in whole or slices.get(key, True) for key in keys if key not in ready}
    point = reader[int(indices[place]), mask]
    table = {key: [cut(x, slices[key]) if key in whole else x] for key, x in point.items()}
    return {key: column[0] for key, column in _finished(keys, windows, table, ready).items()}


def read_records(
    reader: Reader, indices: Steps, selections: Selections
) -> dict[str, tuple[str, list[Any]] | None]:
    """Return the type and the stored records of each selected key, or None if it must be cut."""
    keys, windows, masks = _resolve(reader, indices, selections, slice(None))

    def read(key: str) -> tuple[str, list[Any]] | None:
        window, records = windows.get(key), None
        if not window:
            records = reader.records(indices, key)
        elif TypeName(reader.spec[key]).is_sequence and window.picks:
            records = window.item_by_item(indices, lambda at, spans: reader.records(at, key, spans))
        elif TypeName(reader.spec[key]).is_sequence:
            records = reader.records(indices, key, window.spans())
        return None if records is None else (reader.spec[key], records)

    return {key: None if key in masks else read(key) for key in keys}


def read_columns(
    reader: Reader, indices: Steps, selections: Selections, part: slice, ragged: Collection[str]
) -> dict[str, Any]:
    """Return what is selected of the datapoints at `indices[part]`, as columns."""
    keys, windows, ready = _resolve(reader, indices, selections, part)
    ready |= _scattered(reader, indices[part], windows)
    mask: dict[str, Any] = {key: True for key in keys if key not in ready}
    unsliced = {}  # The windows of keys that are read whole, and cut afterwards.
    for key, window in windows.items():
        if key in ready:
            continue
        name, (starts, sizes, stored, _) = TypeName(reader.spec[key]), window
        # A plain array on a disk is cut in place. Others are quicker whole, unless they are long.
        whole = name.base == "array" and (reader.remote or name != "array")
        short = whole and stored.sum() < WORTH_SKIPPING * sizes.sum()
        if name.is_sequence or (key in reader.sliceable and not short):
            mask[key] = window.spans()
        elif (sizes < stored).any():
            unsliced[key] = map(slice, starts.tolist(), (starts + sizes).tolist())
    table = reader.take(indices[part], mask, ragged=[key for key in ragged if key in mask])
    for key, slices in unsliced.items():
        table[key] = list(map(cut, table[key], slices))
    return _finished(keys, windows, table, ready)
