"""Read a finite source from start to end, a batch at a time."""

import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from granular.datasets import DECODE_OPTIONS, Reader
from granular.sources.base import Leaf, Route, as_source
from granular.sources.combining import Combiner
from granular.sources.partial_reads import read_records
from granular.sources.sampling import Sampler
from granular.sources.transforming import Select

# About how many stored bytes make a batch. Decoded, they can be many times as much.
BATCH_BYTES = 1 << 20


class Piece:
    """The datapoints in one batch of a `Scan` that come from the same reader, list or function.

    Attributes:
        rows: The position of each datapoint within the batch.
    """

    def __init__(self, route: Route) -> None:
        self._route, self.rows = route, route.rows.tolist()

    def _read(self) -> list[Any]:
        """Return the datapoints before any transform."""
        route, leaf = self._route, self._route.leaf
        if not leaf.fresh or any(each.size is not None for each, _ in route.selections):
            return [route.read(place) for place in range(len(self.rows))]
        keys = tuple(leaf.data.spec)
        for selection, _ in route.selections:
            selection.check(keys)
            keys = selection.keys
        columns = leaf.data[route.indices, keys]
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    @functools.cached_property
    def datapoints(self) -> list[Any]:
        """The datapoints, as indexing the source gives them."""
        points = self._read()
        for function, steps in self._route.transforms:
            points = [function(*pair) for pair in zip(points, steps.tolist(), strict=True)]
        return points

    def stored(self) -> dict[str, tuple[str, list[Any]] | None]:
        """Return each key's stored type and `reader.records`, or None if it has none.

        A record is None where a transform has changed the value. Nothing is decoded unless there
        is a transform.
        """
        route, found = self._route, {}
        if route.leaf.fresh:
            found = read_records(route.leaf.data, route.indices, route.selections)
            if not route.transforms:
                return found
        points = self.datapoints
        for point in points:
            if not isinstance(point, Mapping):
                raise TypeError(f"A datapoint must be a dict, not {type(point).__name__}.")
            if point.keys() != points[0].keys():
                raise ValueError(
                    f"Datapoints must have the same keys, but one has {list(points[0])} and "
                    f"another {list(point)}. Give a missing value as None."
                )
        found = {key: found.get(key) for key in points[0]}
        # Read again, since a transform may change a value in place.
        for place, before in enumerate(self._read() if any(found.values()) else ()):
            for key, stored in found.items():
                if stored and not _same(before[key], points[place][key]):
                    stored[1][place] = None
        return found


def _same(old: Any, new: Any) -> bool:
    if type(old) is not type(new):
        return False
    if isinstance(old, np.ndarray):
        return (old.dtype, old.shape, old.tobytes()) == (new.dtype, new.shape, new.tobytes())
    if isinstance(old, dict):
        return list(old) == list(new) and _same([*old.values()], [*new.values()])
    if isinstance(old, list | tuple):
        return len(old) == len(new) and all(map(_same, old, new))
    return repr(old) == repr(new) if isinstance(old, float) else (old == new) is True


class Scan:
    """Read a whole source in batches, for a tool that saves, exports or summarises it.

    The source must have a length. Each batch is a list of `Piece`s.

    Attributes:
        attrs: The attributes of the source's readers, except those on which they disagree.
        spec: The reader's spec, if the source only chooses datapoints of one reader, or else None.
        reader: The reader, if the source gives one reader's values unchanged, or else None.
    """

    def __init__(self, source: Any) -> None:
        self._source = source = as_source(source)
        if source._length is None:
            raise TypeError(
                f"This {type(source).__name__} never ends. Use the data below it, or a Subset."
            )
        if source._refusal:
            raise ValueError(source._refusal)
        leaves = source._leaves()
        readers = [leaf.data for leaf in leaves if isinstance(leaf.data, Reader)]
        each = [reader.attrs for reader in readers]
        self.attrs = {
            name: value
            for attrs in each
            for name, value in attrs.items()
            if all(_same(value, other.get(name, value)) for other in each)
        }
        if not all(DECODE_OPTIONS in attrs for attrs in each):  # They may not suit the others.
            self.attrs.pop(DECODE_OPTIONS, None)
        self.spec = None
        others = (part for part in source._walk() if not isinstance(part, Sampler))
        if list(others) == leaves[:1] and leaves[0].fresh:
            self.spec = readers[0].spec
        choosing = all(isinstance(p, Sampler | Combiner | Select | Leaf) for p in source._walk())
        alone = all(leaf.columnar and leaf.data is leaves[0].data for leaf in leaves)
        self.reader: Reader | None = readers[0] if choosing and alone else None
        self._stored = [] if source._has_user_code() or len(readers) < len(leaves) else readers
        sizes = [reader.size for reader in readers]
        if isinstance(source, Select) and not source._has_user_code():  # No other key is read.
            keys = source._selection.keys
            sizes = [sum(r.stored(k).size(k) for k in keys if k in r.spec) for r in readers]
        rows = (
            BATCH_BYTES * len(r) // size for r, size in zip(readers, sizes, strict=True) if size
        )
        self._step = max(min([1024, *rows]), 1)

    def stored_type(self, key: str) -> str | None:
        """Return the type that all of a key's values were stored with, if no code changes them."""
        names = {reader.spec.get(key) for reader in self._stored}
        return names.pop() if len(names) == 1 else None

    def __len__(self) -> int:
        return len(self._source)

    def __iter__(self) -> Iterator[list[Piece]]:
        for start in range(0, len(self), self._step):
            steps = np.arange(start, min(start + self._step, len(self)))
            yield [Piece(route) for route in self._source._routes(steps, steps - start)]


def datapoints(source: Any, keys: str | Iterable[str] | None) -> Iterator[tuple[int, Any]]:
    """Yield each index of a source with its datapoint, or only some keys of that, in any order."""
    start = 0
    for pieces in Scan(source if keys is None else Select(source, keys)):
        for piece in pieces:
            yield from zip((start + row for row in piece.rows), piece.datapoints, strict=True)
        start += sum(len(piece.rows) for piece in pieces)
