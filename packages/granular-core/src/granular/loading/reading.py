"""Reading what a route points to, and of a reader only the keys and items that its cuts leave."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np

from bagfile import StoreError
from bagfile.columns import concurrently
from granular.datasets.format.spec import is_sequence
from granular.loading.chain import Route
from granular.loading.cuts import Cut
from granular.loading.order import Steps

ALL = slice(None)
WORTH_SKIPPING = 4  # Arrays so many times as long as their windows are decoded in part.


def _resolve(route: Route, part: slice) -> tuple[list[str], dict[str, tuple[Steps, Steps, Steps]]]:
    """Return a reader's wanted keys, and each window's starts, sizes and stored lengths."""
    reader, indices = route.leaf.data, route.indices[part]
    keys = list(reader.spec)
    spans: dict[str, tuple[Steps, Steps, Steps]] = {}
    for cut, draws in route.cuts:
        cut.check(keys)
        if cut.size is None:
            keys = list(cut.keys)
            continue
        for key in cut.keys:
            if key not in spans:
                stored = reader.lengths(indices, key)
                spans[key] = np.zeros_like(stored), stored, stored
        starts, sizes = cut.place([spans[key][1] for key in cut.keys], draws[part])
        spans |= {key: (spans[key][0] + starts, sizes, spans[key][2]) for key in cut.keys}
    return keys, {key: span for key, span in spans.items() if key in keys}


def one(route: Route, place: int) -> Any:
    """Return one of a route's items, before its transforms."""
    leaf, index = route.leaf, int(route.indices[place])
    if not route.cuts or not leaf.columnar:
        value = leaf._at(index)
        for cut, draws in route.cuts:
            value = cut(value, int(draws[place]))
        return value
    reader = leaf.data
    keys, spans = _resolve(route, slice(place, place + 1))
    parts = {key: slice(int(a[0]), int(a[0] + n[0])) for key, (a, n, _) in spans.items()}
    later = [k for k in parts if not is_sequence(reader.spec[k]) and k not in reader.sliceable]
    point = reader[index, {key: key in later or parts.get(key, True) for key in keys}]
    return point | {key: point[key][parts[key]] for key in later}


def take(route: Route, part: slice = ALL, ragged: Collection[str] = ()) -> dict[str, Any]:
    """Return some of the items of a route to a reader, as columns."""
    reader, indices = route.leaf.data, route.indices[part]
    keys, spans = _resolve(route, part)
    mask: dict[str, Any] = dict.fromkeys(keys, True)
    slices = {}
    for key, (starts, sizes, stored) in spans.items():
        if is_sequence(reader.spec[key]):
            mask[key] = np.stack([starts, starts + sizes], 1)
        elif (sizes < stored).any():
            slices[key] = list(map(slice, starts.tolist(), (starts + sizes).tolist()))
            mask[key] = key not in reader.sliceable or stored.sum() < WORTH_SKIPPING * sizes.sum()
    table = reader.take(indices, mask, ragged=[key for key in ragged if key in keys])
    for key, cuts in slices.items():
        if key in table:
            table[key] = [value[cut] for value, cut in zip(table[key], cuts, strict=True)]
        else:
            wanted = zip(indices.tolist(), [{key: cut} for cut in cuts], strict=True)
            each = concurrently if route.leaf.remote else map
            table[key] = [point[key] for point in each(reader.__getitem__, wanted)]
    return {key: table[key] for key in keys}


class Rows:
    """Gives what `one` would, down to the types, from one `take` for each chunk of a route."""

    def __init__(self, route: Route, chunk: int) -> None:
        self.route, self.chunk = route, chunk
        self.start = self.stop = 0
        self.table: dict[str, Any] = {}
        self.values: Iterator[tuple[Any, ...]] = iter(())

    def __call__(self, place: int) -> Any:
        """Return an item. Ask for each once, in order."""
        if place == self.stop:
            self.fill()
        if not self.table:
            return one(self.route, place)
        return dict(zip(self.table, next(self.values), strict=True))

    def fill(self) -> None:
        """Read the next chunk."""
        self.start, self.table = self.stop, {}
        size = min(self.chunk, len(self.route.indices) - self.start)
        while size:
            self.stop = self.start + size
            try:
                self.table = self._take()
                break
            except StoreError:
                raise
            except Exception:  # Single reads raise at the record at fault. A store's are slow.
                size = size // 4 if self.route.leaf.remote else 0
        self.values = zip(*self.table.values(), strict=True)

    def _take(self) -> dict[str, Any]:
        table = take(self.route, slice(self.start, self.stop))
        types = self.route.leaf.types
        flat = [key for key, x in table.items() if isinstance(x, np.ndarray) and x.ndim == 1]
        if any(key not in types for key in flat):
            point = one(self.route, self.start)
            types.update({key: type(point[key]) for key in flat})
        for key in flat:
            column = table[key]
            if issubclass(types[key], np.ndarray):
                table[key] = [column[row, ...] for row in range(len(column))]
            elif not issubclass(types[key], np.generic):
                table[key] = column.tolist()
        return table


def lengths(route: Route, key: str, part: slice = ALL, whole: bool = False) -> Steps:
    """Return the stored lengths of a key, or those of its windows.

    With `whole`, damage anywhere in a value raises for a store as it does for a local disk.
    """
    data, indices = route.leaf.data, route.indices[part]
    if not route.leaf.fresh:
        at = data.__getitem__ if type(data) in (list, tuple) else route.leaf._at
        values = [at(index)[key] for index in indices.tolist()]
        if any(issubclass(kind, Mapping) for kind in set(map(type, values))):
            raise TypeError(f"The key {key!r} holds a dict. Name one of sequences, arrays or text.")
        found = np.array(list(map(len, values)), np.int64)
    elif whole and route.leaf.remote:
        found = data.checked_lengths(indices, key)
    else:
        found = data.lengths(indices, key)
    for cut, _ in (*route.cuts, *route.transforms):
        if isinstance(cut, Cut) and cut.size is not None and key in cut.keys:
            found = np.minimum(found, cut.size)
    return found
