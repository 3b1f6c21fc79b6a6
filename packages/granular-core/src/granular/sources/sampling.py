"""Sources that choose which items of another come, and in what order."""

import functools
from collections.abc import Hashable
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from granular.arguments import whole
from granular.sources.base import Route, Source, Trail, as_source
from granular.sources.order import Shuffle, Steps, derive, digest, hashed


class Sampler(Source):
    """Chooses, at each step, one of the first `_items` items of another source.

    A subclass implements `_index` for one step, `_indices` for an array of them, and `_order`.
    """

    _key: int | None = None  # What the random choice follows from, if it is random.
    _period: int | None = None  # After so many steps it chooses anew, if it ever does.

    def __init__(self, source: Any, length: int | None, empty: bool = False) -> None:
        inner, name = as_source(source), type(self).__name__
        length = inner._length if length is None else whole("length", length, 0)
        if length is None:
            raise TypeError(f"{name} got a source with no length. Say how many items: length=n.")
        if inner._end is not None and length > inner._end:
            raise ValueError(f"{name} got length={length}, but the source has {inner._end} items.")
        if not length and not empty:
            raise ValueError(f"{name} needs at least one item, but the source is empty.")
        self._inner = (inner,)
        self._items = length

    @functools.cached_property
    def _tracks_epochs(self) -> bool:
        return any(part._varies_by_epoch for part in self._walk())

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        moved = step + self._shift
        index = self._index(moved if self._period else step)
        if self._tracks_epochs:
            trail = (trail or Trail(step)).chosen(index, moved // (self._period or len(self)))
        elif trail:
            trail = trail.chosen(index)
        return self._inner[0]._at(index, trail)

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        moved = steps + self._shift if self._shift else steps
        indices = self._indices(moved if self._period else steps)
        if self._tracks_epochs:
            epochs = moved // (self._period or len(self))
            trail = (trail or Trail(steps)).chosen(indices, epochs.astype(np.uint64))
        elif trail:
            trail = trail.chosen(indices)
        return self._inner[0]._routes(indices, rows, trail)

    def _in_pass(self, number: int, span: int, total: int) -> Self:
        # The sources below stay as they are, or an index would mean another item in each pass.
        return self._but(_shift=number * (self._end or span))

    def _stream_ids(self) -> frozenset[Hashable]:
        inner = self._inner[0]._stream_ids()
        return inner if self._key is None else frozenset([(self._key, inner)])

    def _index(self, step: int) -> int:
        return step % self._items

    def _indices(self, steps: Steps) -> Steps:
        return steps % self._items


class Epochs(Sampler):
    """Give each datapoint once in each epoch, in a new order each time.

    Shuffling takes constant memory and no time to start, however large the source is.

    Args:
        length: How many of the source's first datapoints to use, by default all of them.
        shuffle: Whether to shuffle. If not, every epoch is in the source's order.
        epochs: How many epochs to give before ending. By default there is no end.
    """

    def __init__(
        self,
        source: Any,
        length: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        *,
        epochs: int | None = None,
    ) -> None:
        super().__init__(source, length, empty=epochs is not None)
        seed = whole("seed", seed, 0, None)
        self._seed, self._epoch, self._period = seed, self._items, self._items
        self._shuffle = Shuffle(self._items, seed) if shuffle and self._items else None
        self._key = self._shuffle.key if self._shuffle else None
        self._shuffles = bool(self._shuffle)
        if epochs is not None:
            self._length = self._end = whole("epochs", epochs, 0) * self._items

    def _index(self, step: int) -> int:
        return self._shuffle.at(step) if self._shuffle else super()._index(step)

    def _indices(self, steps: Steps) -> Steps:
        return self._shuffle.many(steps) if self._shuffle else super()._indices(steps)

    def _order(self, bounded: bool = False) -> str:
        # Without the number of epochs, so that a finished run can be extended.
        return (
            f"Epochs({self._inner[0]._order(True)}, length={self._items}, "
            f"shuffle={bool(self._shuffle)}, seed={self._seed})"
        )


class Sample(Sampler):
    """Draw a random datapoint at each step, with replacement and without end.

    Args:
        length: How many of the source's first datapoints to draw from, by default all of them.
        weights: A number for each datapoint, in proportion to which it is drawn.
    """

    _period = 1

    def __init__(
        self, source: Any, length: int | None = None, seed: int = 0, *, weights: Any = None
    ) -> None:
        super().__init__(source, length)
        self._seed = whole("seed", seed, 0, None)
        self._key = derive("sample", self._items, self._seed)
        self._stops = None if weights is None else _stops(weights, self._items)
        self._name = "" if self._stops is None else f", weights={digest(self._stops)}"
        if self._name:
            self._key = derive(self._key, self._name)

    def _index(self, step: int) -> int:
        if self._stops is not None:
            return int(self._indices(np.array([step]))[0])
        return int(hashed(self._key, step) % self._items)

    def _indices(self, steps: Steps) -> Steps:
        hashes = hashed(self._key, steps.astype(np.uint64))
        if self._stops is not None:
            fractions = (hashes >> np.uint64(11)) / 2.0**53
            return np.asarray(self._stops.searchsorted(fractions * self._stops[-1], "right"))
        return np.asarray(hashes % np.uint64(self._items), np.int64)

    def _order(self, bounded: bool = False) -> str:
        inner = self._inner[0]._order(True)
        return f"Sample({inner}, length={self._items}, seed={self._seed}{self._name})"


def _stops(weights: Any, count: int) -> NDArray[np.float64]:
    """Return where each item's stretch ends, when the weights are laid end to end."""
    array = np.asarray(weights)
    if array.dtype.kind not in "biuf" or array.shape != (count,):
        raise ValueError(
            f"Sample needs a number for each of its {count} items, but got {array.dtype} of shape "
            f"{array.shape}. For a stored key, pass reader.take(slice(None), [key])[key]."
        )
    array = array.astype(np.float64)
    if len(odd := np.flatnonzero(~np.isfinite(array) | (array < 0))):
        raise ValueError(
            f"Sample needs finite weights of zero or more, but item {odd[0]} has {array[odd[0]]}."
        )
    if not array.any():
        raise ValueError("Sample needs at least one weight above zero.")
    return np.cumsum(array / array.max())


class Truncate(Sampler):
    """Repeat the first `limit` datapoints of a source, or all of them if there are fewer.

    It never ends, but its `len` is that number of datapoints, so that `Epochs` can shuffle them.

    Args:
        length: How many datapoints the source has, by default its `len`.
    """

    def __init__(self, source: Any, limit: int, length: int | None = None) -> None:
        inner, limit = as_source(source), whole("limit", limit, 1)
        length = inner._length if length is None else whole("length", length, 0)
        super().__init__(inner, limit if length is None else min(length, limit))
        self._length = self._epoch = self._period = self._items

    def _order(self, bounded: bool = False) -> str:
        return f"Truncate({self._inner[0]._order(True)}, limit={self._items})"


class Subset(Sampler):
    """Give the datapoints of a source at `indices`, in that order, and then end.

    The indices may repeat. A `range` takes no memory, however long it is.
    """

    def __init__(self, source: Any, indices: Any) -> None:
        inner = as_source(source)
        self._chosen: range | Steps
        if isinstance(indices, range):
            self._chosen, name = indices, repr(indices)
            bounds = [indices[0], indices[-1]] if indices else []
        else:
            array = np.asarray(indices)
            if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
                raise TypeError(
                    f"Subset needs a range or a list of integers, but got {array.dtype} of shape "
                    f"{array.shape}. Turn a mask into indices with np.flatnonzero(mask)."
                )
            bounds = [int(array.min()), int(array.max())] if array.size else []
            self._chosen = array.astype(np.int64)
            name = digest(self._chosen)
        for index in bounds:
            if index < 0 or (inner._end is not None and index >= inner._end):
                limit = "" if inner._end is None else f" and stay below {inner._end}"
                raise IndexError(f"Subset got the index {index}, but they must start at 0{limit}.")
            whole("An index", index, 0)
        self._inner, self._name, self._key = (inner,), name, derive("subset", name)
        self._length = self._end = self._items = len(self._chosen)

    def _index(self, step: int) -> int:
        return int(self._chosen[step])

    def _indices(self, steps: Steps) -> Steps:
        chosen = self._chosen
        return chosen.start + chosen.step * steps if isinstance(chosen, range) else chosen[steps]

    def _order(self, bounded: bool = False) -> str:
        return f"Subset({self._inner[0]._order(True)}, {self._name})"
