"""Sources that change each datapoint of another, and keep its order."""

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from granular.arguments import key_names, whole
from granular.loading import reading
from granular.loading.chain import Route, Source, Trail, as_source
from granular.loading.cuts import Cut
from granular.loading.order import Steps, derive, hashed
from granular.loading.signatures import takes_seed


class _Change(Source):
    """Has the steps of another source."""

    def __init__(self, source: Any) -> None:
        inner = as_source(source)
        self._inner, self._length, self._end = (inner,), inner._length, inner._end
        self._epoch = inner._epoch

    def _streams(self) -> frozenset[Hashable]:
        return self._inner[0]._streams()


class _Narrowed(_Change):
    """Leaves out part of each datapoint, before it is read unless a transform is in the way."""

    def __init__(self, source: Any, cut: Cut) -> None:
        super().__init__(source)
        inner, self._cut = self._inner[0], cut
        if not inner._has_user_code():
            for leaf in inner._leaves():
                if leaf.columnar:
                    cut.check(leaf.data.spec)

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


class Transform(_Change):
    """Apply `fn` to each datapoint of a source, keeping its length.

    If `fn` takes the keyword `seed`, it gets the list `[seed, step]`, ready for
    `numpy.random.default_rng`. Under a `Mix` or an `Interleave`, the step is theirs, so that no
    two branches share a seed.
    """

    _runs_user_code = True

    def __init__(self, source: Any, fn: Callable[..., Any], seed: int = 0) -> None:
        if not callable(fn):
            raise TypeError(f"Transform needs a function as its second argument, but got {fn!r}.")
        super().__init__(source)
        self._fn, self._seed = fn, whole("seed", seed, 0, None)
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

    def _order(self, bounded: bool = False) -> str:
        inner = self._inner[0]._order(bounded)
        return f"Transform({inner}, seed={self._seed})" if self._seed else inner
