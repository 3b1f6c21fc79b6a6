"""Read several datasets of one length as one, side by side."""

import collections
import contextlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np
from xxhash import xxh3_128_hexdigest

from bagfile import Ints
from bagfile.storage import AnyPath, concurrently
from granular.datasets.format.key_attrs import joined_attrs
from granular.datasets.format.spec import check_keys
from granular.datasets.read import dataset_readers, overrides
from granular.datasets.read.base import Datapoint, Reader, Run
from granular.datasets.read.masks import Window
from granular.datasets.records.stored_dataset import StoredDataset
from granular.interchange.batches import Batch, side_by_side


def _joined_id(ids: Iterable[str]) -> str:
    return xxh3_128_hexdigest(" ".join(ids).encode())


class JoinedReader(Reader):
    """Reads each key from the last part that has it, and closes the parts that it opened."""

    def __init__(self, parts: list[Reader], own: list[Reader]) -> None:
        super().__init__()
        self._parts, self._own = parts, own
        owners = {key: part for part in parts for key in part.spec}
        self._owners = dict(sorted(owners.items()))
        self._spec = {key: part.spec[key] for key, part in self._owners.items()}
        self.sliceable = {key for key, part in owners.items() if key in part.sliceable}
        self._options = {k: part._options[k] for k, part in owners.items() if k in part._options}
        self.remote = any(part.remote for part in owners.values())
        self.quick_once_cached = self.remote and all(
            part.quick_once_cached or not part.releases_gil for part in owners.values()
        )

    @property
    def id(self) -> str:
        return _joined_id(part.id for part in self._parts)

    @property
    def attrs(self) -> dict[str, Any]:
        return joined_attrs([(part.attrs, part.spec) for part in self._parts])

    def decode_options(self, key: str) -> dict[str, Any]:
        check_keys([key], self._spec)
        return self._owners[key].decode_options(key)

    def store_stats(self, stats: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        return {key: self._owners[key].store_stats({key: stats[key]})[key] for key in stats}

    def versions(self) -> set[tuple[int, str]]:
        known: list[dict[int, list[str]]] = [collections.defaultdict(list) for _ in self._parts]
        for ids, part in zip(known, self._parts, strict=True):
            for length, id in part.versions():
                ids[length].append(id)
        return {
            (length, _joined_id(ids))
            for length in list(known[0])
            for ids in itertools.product(*(own[length] for own in known))
        }

    def growth(self) -> list[Run] | None:
        # A part that was written later has no record of earlier appends, so follow the oldest.
        known = [runs for part in self._parts if (runs := part.growth()) is not None]
        return min(known, key=lambda runs: sum(run.first for run in runs), default=None)

    @property
    def size(self) -> int:
        return sum(part.size for part in self._parts)

    @property
    def releases_gil(self) -> bool:
        return any(part.releases_gil for part in self._owners.values())

    @property
    def custom_decoders(self) -> bool:
        return any(part.custom_decoders or part.overridden for part in self._owners.values())

    def __len__(self) -> int:
        return len(self._parts[0])

    def stored(self, key: str) -> StoredDataset:
        check_keys([key], self._spec)
        return self._owners[key].stored(key)

    def _gather(self, read: Any, windows: dict[str, Window]) -> Datapoint:
        """Call `read(part, its_windows)` for each part that has a wanted key, and merge."""
        if self.closed:
            raise ValueError("This joined reader is closed.")

        def of(part: Reader) -> Datapoint:
            own = {key: window for key, window in windows.items() if self._owners[key] is part}
            return read(part, own) if own else {}

        found: Datapoint = {}
        for values in concurrently(of, self._parts) if self.remote else map(of, self._parts):
            found |= values
        return {key: found[key] for key in windows}

    def available(self, index: int) -> dict[str, bool | range]:
        def read(part: Reader, keys: dict[str, Window]) -> Datapoint:
            return {key: mask for key, mask in part.available(index).items() if key in keys}

        return self._gather(read, dict.fromkeys(self._spec))

    def _one(self, index: int, windows: dict[str, Window]) -> Datapoint:
        def read(part: Reader, own: dict[str, Window]) -> Datapoint:
            if not part.overridden:
                return part._one(index, own)
            return {key: column[0] for key, column in _by_row(part, [index], own, None).items()}

        return self._gather(read, windows)

    def _many(
        self, indices: Ints, windows: dict[str, Window], ragged: list[str] | None
    ) -> Datapoint:
        def read(part: Reader, own: dict[str, Window]) -> Datapoint:
            if not part.overridden:
                return part._many(indices, own, ragged)
            return _by_row(part, indices.tolist(), own, ragged and [k for k in ragged if k in own])

        return self._gather(read, windows)

    def _records(self, indices: Ints, key: str, window: Window) -> list[Any] | None:
        found = self._gather(lambda part, _: {key: part.records(indices, key, window)}, {key: None})
        records: list[Any] | None = found[key]
        return records

    def record_batches(self, keys: Iterable[str], rows: range | None = None) -> Iterator[Batch]:
        if self.closed:
            raise ValueError("This joined reader is closed.")
        owned: dict[int, list[str]] = {}
        for key in check_keys(keys, self._spec):
            owned.setdefault(id(self._owners[key]), []).append(key)
        return side_by_side(
            [self._owners[own[0]].record_batches(own, rows) for own in owned.values()]
        )

    def _lengths(self, indices: Ints, key: str, whole: bool, area: bool) -> Ints:
        if self._owners[key].overridden:
            return self._owners[key].lengths(indices, key, area=area)
        found = self._gather(
            lambda part, _: {key: part._lengths(indices, key, whole, area)}, {key: None}
        )
        lengths: Ints = found[key]
        return lengths

    def close(self) -> None:
        self.closed = True
        for part in self._own:
            part.close()

    def __copy__(self) -> Self:
        parts = [part.copy() for part in self._parts]
        return type(self)(parts, parts)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._parts, self._parts)


def _by_row(
    part: Reader, indices: list[int], windows: dict[str, Window], ragged: list[str] | None
) -> Datapoint:
    """Read a part through its own `__getitem__`."""
    points = part.__getitems__(indices)
    if any(not isinstance(point, dict) or point.keys() != part.spec.keys() for point in points):
        raise TypeError(
            f"To be joined, {type(part).__name__}.__getitem__ must return the keys of its spec, "
            f"{list(part.spec)}. Add or drop keys in a Transform over the joined reader."
        )
    return overrides.columns(part, points, windows, ragged)


def _require_match(parts: list[Reader], key: str) -> None:
    """Refuse parts that lack a key, or that differ in it at some datapoint."""
    for number, part in enumerate(parts):
        if key not in part.spec:
            raise KeyError(f"Dataset {number} of the join has no key {key!r}: {list(part.spec)}.")
    for start in range(0, len(parts[0]), 4096):
        first, *others = (part.take(slice(start, start + 4096), [key])[key] for part in parts)
        for number, other in enumerate(others, 1):
            if _equal(first, other):
                continue
            row = next(row for row in range(len(first)) if not _equal(first[row], other[row]))
            raise ValueError(
                f"Cannot join on {key!r}: datapoint {start + row} has {first[row]!s:.60} in "
                f"dataset 0, but {other[row]!s:.60} in dataset {number}. Write both in one order."
            )


def _equal(one: Any, other: Any) -> bool:
    one, other = (v.tolist() if isinstance(v, np.ndarray | np.generic) else v for v in (one, other))
    with contextlib.suppress(ValueError):  # They hold arrays.
        if one == other:
            return True
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(_equal, one, other))
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(_equal(one[key], other[key]) for key in one)
    return bool(one != one and other != other)  # Both are NaN.


def join(
    first: Reader | AnyPath, *others: Reader | AnyPath, on: str | Iterable[str] = ()
) -> Reader:
    """Return a reader whose datapoint `i` merges datapoint `i` of several datasets.

    The datasets may be readers or paths, and must have the same length. If two have the same key,
    the later dataset's values are used. So you can add or replace a column without rewriting
    anything, by storing it as a separate dataset in the same order.

    Args:
        on: Keys, such as an id, to check the order with. They are read now, and the join is refused
            unless all datasets have the same values in them at every index.
    """
    given = first, *others
    parts = [each if isinstance(each, Reader) else dataset_readers.open(each) for each in given]
    if len(set(map(len, parts))) > 1:
        raise ValueError(
            f"Joined datasets must have one length, but these have {[*map(len, parts)]} "
            "datapoints. Append the missing ones to the shorter."
        )
    for key in [on] if isinstance(on, str) else on:
        _require_match(parts, key)
    return JoinedReader(parts, [p for p, each in zip(parts, given, strict=True) if p is not each])
