"""Sources: pure functions from a step number to a datapoint.

Each class here wraps readers, sequences, functions of the step or other sources. A seed gives
the same order on every machine and in every release.
"""

import bisect
import functools
import hashlib
import itertools
import math
import numbers
import warnings
from collections.abc import Callable, Hashable, Iterable
from fractions import Fraction
from typing import Any

import numpy as np

from granular.loading import reading
from granular.loading.chain import Leaf, Route, Source, Trail, as_source, whole
from granular.loading.cuts import Cut, key_names
from granular.loading.order import Schedule, Shuffle, Steps, derive, groups, hashed, integer_weights
from granular.loading.signatures import takes_seed

__all__ = [
    "Concat",
    "Epochs",
    "Interleave",
    "Mix",
    "Sample",
    "Select",
    "Subset",
    "Transform",
    "Truncate",
    "Window",
    "split",
]


class _Choice(Source):
    """Chooses, at each step, one of the first `_items` items of another source."""

    _key: int | None = None  # What the random choice follows from, if it is random.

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

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        index = self._index(step)
        return self._inner[0]._at(index, trail and trail.chosen(index))

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        indices = self._indices(steps)
        return self._inner[0]._routes(indices, rows, trail and trail.chosen(indices))

    def _streams(self) -> frozenset[Hashable]:
        inner = self._inner[0]._streams()
        return inner if self._key is None else frozenset([(self._key, inner)])

    def _index(self, step: int) -> int:
        return step % self._items

    def _indices(self, steps: Steps) -> Steps:
        return steps % self._items


class Epochs(_Choice):
    """Visit each of the first `length` items once an epoch, in a new order each time.

    `length` defaults to all items. The source ends after `epochs` passes, or never. Shuffling
    takes constant memory and no time to start, whatever the length.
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
        self._seed, self._epoch = seed, self._items
        self._shuffle = Shuffle(self._items, seed) if shuffle and self._items else None
        self._key = self._shuffle.key if self._shuffle else None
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


class Sample(_Choice):
    """Draw one of the first `length` items at each step, with replacement, without end."""

    def __init__(self, source: Any, length: int | None = None, seed: int = 0) -> None:
        super().__init__(source, length)
        self._seed = whole("seed", seed, 0, None)
        self._key = derive("sample", self._items, self._seed)

    def _index(self, step: int) -> int:
        return int(hashed(self._key, step) % self._items)

    def _indices(self, steps: Steps) -> Steps:
        hashes = hashed(self._key, steps.astype(np.uint64))
        return np.asarray(hashes % np.uint64(self._items), np.int64)

    def _order(self, bounded: bool = False) -> str:
        return f"Sample({self._inner[0]._order(True)}, length={self._items}, seed={self._seed})"


class Truncate(_Choice):
    """Repeat the first `limit` items of a source, or all `length` if there are fewer.

    It never ends, but its `len` is that number of items, so that `Epochs` can shuffle them.
    """

    def __init__(self, source: Any, limit: int, length: int | None = None) -> None:
        inner, limit = as_source(source), whole("limit", limit, 1)
        length = inner._length if length is None else whole("length", length, 0)
        super().__init__(inner, limit if length is None else min(length, limit))
        self._length = self._epoch = self._items

    def _order(self, bounded: bool = False) -> str:
        return f"Truncate({self._inner[0]._order(True)}, limit={self._items})"


class Subset(_Choice):
    """Give the items of a source at `indices`, in that order, and end.

    The indices may repeat. A `range` takes no memory, however long.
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
            name = hashlib.blake2b(array.astype("<i8").tobytes(), digest_size=8).hexdigest()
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


class _Part(_Choice):
    """A run of one fixed shuffle of a source."""

    def __init__(self, source: Source, seed: int, start: int, stop: int) -> None:
        super().__init__(source, None)
        self._seed, self._start = seed, start
        # Not the shuffle of an Epochs with this seed.
        self._shuffle = Shuffle(self._items, derive("split", seed))
        self._key = derive(self._shuffle.key, start)
        self._length = self._end = stop - start

    def _index(self, step: int) -> int:
        return self._shuffle.at(self._start + step)

    def _indices(self, steps: Steps) -> Steps:
        return self._shuffle.many(self._start + steps)

    def _order(self, bounded: bool = False) -> str:
        return (
            f"split({self._inner[0]._order(True)}, length={self._items}, seed={self._seed}, "
            f"start={self._start}, size={self._end})"
        )


def split(source: Any, weights: Iterable[float], seed: int = 0) -> list[Source]:
    """Deal a source's items at random into parts, in proportion to `weights`.

    Each item is in exactly one part. The parts follow from the seed and the source's length, and
    take no memory.

    >>> [len(part) for part in split(range(50), [0.9, 0.1])]
    [45, 5]
    """
    inner, seed = as_source(source), whole("seed", seed, 0, None)
    if inner._length is None:
        raise TypeError("split needs a source with a length. Split the data, then wrap the parts.")
    if not isinstance(weights, Iterable):
        raise TypeError(f"split needs a weight for each part, as in [0.9, 0.1], not {weights!r}.")
    exact = [_weight(weight, "split") for weight in weights]
    if len(exact) < 2 or not all(exact):
        raise ValueError("split needs two or more weights above zero, as in [0.9, 0.1].")
    sums = list(itertools.accumulate(integer_weights(exact), initial=0))
    edges = [(2 * inner._length * part + sums[-1]) // (2 * sums[-1]) for part in sums]
    if len(set(edges)) < len(edges):
        raise ValueError(
            f"split would make parts of {np.diff(edges).tolist()} items. Give the empty one more "
            "weight."
        )
    return [_Part(inner, seed, start, stop) for start, stop in itertools.pairwise(edges)]


class _Narrowed(Source):
    """Leaves out part of each datapoint, before it is read unless a transform is in the way."""

    def __init__(self, source: Any, cut: Cut) -> None:
        inner = as_source(source)
        self._inner, self._length, self._end = (inner,), inner._length, inner._end
        self._epoch, self._cut = inner._epoch, cut
        if not any(part._runs_user_code for part in inner._walk()):
            for part in inner._walk():
                if isinstance(part, Leaf) and part.columnar:
                    cut.check(part.data.spec)

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        trail = trail and trail._replace(step=np.array([trail.step], np.int64))
        (route,) = self._routes(np.array([step], np.int64), np.zeros(1, np.int64), trail)
        value = reading.one(route, 0)
        for fn, steps in route.transforms:
            value = fn(value, int(steps[0]))
        return value

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        outer, _, suffix = trail or Trail(steps)
        if self._cut.size is not None:
            outer = hashed(derive("window", self._seed, *suffix), outer.astype(np.uint64))
        routes = []
        for route in self._inner[0]._routes(steps, rows, trail):
            draws = outer if len(route.rows) == len(rows) else outer[rows.searchsorted(route.rows)]
            if route.transforms:
                routes.append(route._replace(transforms=(*route.transforms, (self._cut, draws))))
            else:
                routes.append(route._replace(cuts=(*route.cuts, (self._cut, draws))))
        return routes

    def _streams(self) -> frozenset[Hashable]:
        return self._inner[0]._streams()


class Select(_Narrowed):
    """Keep only some keys of each datapoint. A reader below does not read the others."""

    def __init__(self, source: Any, keys: str | Iterable[str]) -> None:
        super().__init__(source, Cut(key_names("Select", keys)))

    def _order(self, bounded: bool = False) -> str:
        return self._inner[0]._order(bounded)


class Window(_Narrowed):
    """Cut `keys` to the same random run of `size` items, such as a clip from an episode.

    All starts are equally likely, and shorter values stay whole. A reader below reads only that
    run of a sequence. Wrap it around `Epochs` for new windows in each epoch.
    """

    def __init__(self, source: Any, keys: str | Iterable[str], size: int, seed: int = 0) -> None:
        super().__init__(source, Cut(key_names("Window", keys), whole("size", size, 1)))
        self._seed = whole("seed", seed, 0, None)

    def _order(self, bounded: bool = False) -> str:
        inner, keys, size = self._inner[0]._order(bounded), self._cut.keys, self._cut.size
        return f"Window({inner}, {sorted(keys)}, size={size}, seed={self._seed})"


class Transform(Source):
    """Apply `fn` to each datapoint of a source, keeping its length.

    If `fn` takes the keyword `seed`, it gets the list `[seed, step]`, ready for
    `numpy.random.default_rng`. Under a `Mix` or an `Interleave`, the step is theirs, so that no
    two branches share a seed.
    """

    _runs_user_code = True

    def __init__(self, source: Any, fn: Callable[..., Any], seed: int = 0) -> None:
        if not callable(fn):
            raise TypeError(f"Transform needs a function as its second argument, but got {fn!r}.")
        inner = as_source(source)
        self._inner, self._length, self._end = (inner,), inner._length, inner._end
        self._epoch, self._fn = inner._epoch, fn
        self._seed = whole("seed", seed, 0, None)
        self._takes_seed = takes_seed(fn)

    def _apply(self, suffix: tuple[int, ...], value: Any, step: int) -> Any:
        if type(value) is dict:
            value = value.copy()  # Assigning to a key must not change the user's list.
        if self._takes_seed:
            return self._fn(value, seed=[self._seed, step, *suffix])
        return self._fn(value)

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        outer, _, suffix = trail or Trail(step)
        return self._apply(suffix, self._inner[0]._at(step, trail), outer)

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        outer, _, suffix = trail or Trail(steps)
        apply = functools.partial(self._apply, suffix)
        return [
            route._replace(
                transforms=(*route.transforms, (apply, outer[rows.searchsorted(route.rows)]))
            )
            for route in self._inner[0]._routes(steps, rows, trail)
        ]

    def _streams(self) -> frozenset[Hashable]:
        return self._inner[0]._streams()

    def _order(self, bounded: bool = False) -> str:
        inner = self._inner[0]._order(bounded)
        return f"Transform({inner}, seed={self._seed})" if self._seed else inner


class _Merge(Source):
    """Hands each step to one of several sources."""

    def __init__(self, sources: Iterable[Any]) -> None:
        name = type(self).__name__
        if isinstance(sources, Source) or not isinstance(sources, Iterable):
            raise TypeError(f"{name} needs a list of sources, but got {type(sources).__name__}.")
        self._inner = [as_source(source) for source in sources]
        if not self._inner:
            raise ValueError(f"{name} needs at least one source.")

    def _hand(self, source: int, step: int, trail: Trail) -> Any:
        return self._inner[source]._at(step, trail.into(source, trail.step))

    def _dispatch(self, sources: Steps, steps: Steps, rows: Steps, trail: Trail) -> list[Route]:
        return [
            route
            for source, places in groups(sources)
            for route in self._inner[source]._routes(
                steps[places], rows[places], trail.into(source, trail.step[places])
            )
        ]

    def _streams(self) -> frozenset[Hashable]:
        return frozenset().union(*(source._streams() for source in self._inner))

    def _orders(self, bounded: bool) -> str:
        return ", ".join(source._order(bounded) for source in self._inner)


class Concat(_Merge):
    """Give all items of one source after another, and end. Each must have a length."""

    def __init__(self, sources: Iterable[Any]) -> None:
        super().__init__(sources)
        self._starts = [0]
        for number, source in enumerate(self._inner):
            if source._length is None:
                raise TypeError(
                    f"Source {number} of this Concat has no length. Concatenate the data, and put "
                    "Epochs around that."
                )
            self._starts.append(self._starts[-1] + source._length)
        self._length = self._end = self._starts[-1]

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        source = bisect.bisect_right(self._starts, step) - 1
        return self._hand(source, step - self._starts[source], trail or Trail(step))

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        starts = np.array(self._starts, np.int64)
        sources = starts.searchsorted(steps, "right") - 1
        return self._dispatch(sources, steps - starts[sources], rows, trail or Trail(steps))

    def _streams(self) -> frozenset[Hashable]:
        return frozenset([tuple(source._streams() for source in self._inner)])

    def _order(self, bounded: bool = False) -> str:
        return f"Concat([{self._orders(True)}], starts={self._starts})"


class Interleave(_Merge):
    """Take one datapoint from each source in turn, until one of them has none left."""

    def __init__(self, sources: Iterable[Any]) -> None:
        super().__init__(sources)
        count = len(self._inner)
        ends = [s._end * count + turn for turn, s in enumerate(self._inner) if s._end is not None]
        self._length = self._end = min(ends, default=None)

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        position, source = divmod(step, len(self._inner))
        return self._hand(source, position, trail or Trail(step))

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        positions, sources = np.divmod(steps, len(self._inner))
        return self._dispatch(sources, positions, rows, trail or Trail(steps))

    def _order(self, bounded: bool = False) -> str:
        return f"Interleave([{self._orders(bounded)}])"


class Mix(_Merge):
    """Draw from sources at random, in proportion to `weights`, until one has nothing left.

    Each source is read at its own steps 0, 1, 2, ..., so none skips or repeats an item.
    """

    def __init__(self, sources: Iterable[Any], weights: Iterable[float], seed: int = 0) -> None:
        super().__init__(sources)
        exact = [_weight(weight, "Mix") for weight in weights]
        if len(exact) != len(self._inner):
            raise ValueError(f"Mix got {len(self._inner)} sources but {len(exact)} weights.")
        if not any(exact):
            raise ValueError("Mix needs at least one weight above zero.")
        self._seed = whole("seed", seed, 0, None)
        self._schedule = Schedule(integer_weights(exact), self._seed)
        ends = [
            self._schedule.step_of(number, source._end)
            for number, source in enumerate(self._inner)
            if exact[number] and source._end is not None
        ]
        self._length = self._end = min(ends, default=None)
        self._warn_of_repeats([number for number, weight in enumerate(exact) if weight])

    def _warn_of_repeats(self, used: list[int]) -> None:
        owners: dict[Hashable, int] = {}
        for number in used:
            for stream in self._inner[number]._streams():
                if (first := owners.setdefault(stream, number)) != number:
                    warnings.warn(
                        f"Sources {first} and {number} of this Mix read the same data in the same "
                        "order, each from the start, so one repeats the other's items. Give each "
                        "its own order, as in Epochs(data, seed=1) and Epochs(data, seed=2), or "
                        "use one Transform that picks a function by its seed.",
                        stacklevel=3,
                    )
                    return

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        source, position = self._schedule.at(step)
        return self._hand(source, position, trail or Trail(step))

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        return self._dispatch(*self._schedule.many(steps), rows, trail or Trail(steps))

    def _order(self, bounded: bool = False) -> str:
        weights = self._schedule.weights
        return f"Mix([{self._orders(bounded)}], weights={weights}, seed={self._seed})"


def _weight(weight: Any, owner: str) -> Fraction:
    if not isinstance(weight, numbers.Real):
        raise TypeError(f"{owner} needs numbers as weights, but got {weight!r}.")
    if not math.isfinite(weight) or weight < 0:
        raise ValueError(f"{owner} needs finite weights of zero or more, but got {weight}.")
    return Fraction(float(weight))
