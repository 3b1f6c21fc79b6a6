"""Sources that change each datapoint of another, and keep its order."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Self

import numpy as np

from granular.arguments import key_names, whole
from granular.sources.base import Leaf, Override, Route, Source, Trail, as_source, read_step, staged
from granular.sources.lending import Lender
from granular.sources.order import Steps, derive, hashed
from granular.sources.partial_reads import Selection


class Wrapper(Source):
    """Changes each datapoint of another source, and has the same steps.

    A subclass implements `_at`, and `_routes` with `staged`. If it draws random numbers, it calls
    `_take_seed` and extends `_order`.
    """

    _random_kind: str | None = None  # The kind of random numbers that it uses, if any.
    _seeded = False  # Whether the user chose its seed.
    _layer = 0  # Goes into its seeds, to keep them apart from those of like wrappers below.

    def __init__(self, source: Any) -> None:
        inner = as_source(source)
        self._inner, self._length, self._end = (inner,), inner._length, inner._end
        self._epoch = inner._epoch

    def _take_seed(self, kind: str | None, seed: int | None) -> None:
        """Take a seed. Stacked sources share their numbers only if each was given the same one."""
        self._seed = 0 if seed is None else whole("seed", seed, 0, None)
        self._random_kind, self._seeded = kind, seed is not None
        alike = [
            part
            for part in self._inner[0]._walk(deep=True)
            if kind
            and isinstance(part, Wrapper)
            and (part._random_kind, part._seed) == (kind, self._seed)
        ]
        if twins := [part for part in alike if part._seeded and self._seeded]:
            self._layer = max(part._layer for part in twins)
        elif alike:
            self._layer = 1 + max(part._layer for part in alike)

    def _suffix(self, trail: Trail) -> tuple[int, ...]:
        """Return what follows the step in its seeds."""
        # Branches count from 1, and a batch transform's seed ends in 0, 1.
        return (*trail.suffix, 0, self._layer + 1) if self._layer else trail.suffix

    def _in_pass(self, number: int, span: int, total: int) -> Self:
        inner = self._inner[0]._in_pass(number, span, total)
        return self._but(_shift=number * total, _inner=(inner,))

    def _order(self, bounded: bool = False) -> str:
        return self._inner[0]._order(bounded)

    def _stream_ids(self) -> frozenset[Hashable]:
        return self._inner[0]._stream_ids()


class _Selecting(Wrapper):
    """Leaves out part of each datapoint, before it is read unless a transform is in the way."""

    def __init__(self, source: Any, selection: Selection) -> None:
        super().__init__(source)
        inner, self._selection = self._inner[0], selection
        if not inner._has_user_code():
            added = [key for part in inner._walk() for key in part._added_keys]
            for leaf in inner._leaves():
                if leaf.columnar:
                    selection.check([*leaf.data.spec, *added])

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        return read_step(self, step, trail)

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        way = trail or Trail(steps)
        outer = way.step
        if self._selection.size is not None:
            key = derive("window", self._seed, *self._suffix(way)) ^ self._outer_epoch ^ way.epoch
            outer = hashed(key, (outer + self._shift).astype(np.uint64))
        return staged(self._inner[0]._routes(steps, rows, trail), rows, self._selection, outer)


class Select(_Selecting):
    """Keep only some keys of each datapoint. The other keys are not read from a dataset."""

    def __init__(self, source: Any, keys: str | Iterable[str]) -> None:
        super().__init__(source, Selection(key_names("Select", keys)))


class Window(_Selecting):
    """Cut `keys` to the same random run of `size` items, such as a clip from an episode.

    All starts are equally likely, and values shorter than `size` stay whole. Only the chosen run of
    a sequence is read from a dataset. The run moves in each epoch, whether this source is inside
    `Epochs` or around it.
    """

    _varies_by_epoch = True

    def __init__(
        self, source: Any, keys: str | Iterable[str], size: int, seed: int | None = None
    ) -> None:
        super().__init__(source, Selection(key_names("Window", keys), whole("size", size, 1)))
        self._take_seed("window", seed)

    def _order(self, bounded: bool = False) -> str:
        keys, size = sorted(self._selection.keys), self._selection.size
        return f"Window({super()._order(bounded)}, {keys}, size={size}, seed={self._seed})"


class Transform(Wrapper):
    """Apply `fn` to each datapoint of a source. It may change the datapoint in place.

    If `fn` has a parameter `seed`, it gets a list such as `[seed, step]` to pass to
    `numpy.random.default_rng`. Put the transform outside `Epochs` to get new seeds in each epoch.

    Transforms in different branches of a `Mix` or an `Interleave` never share a seed. Transforms
    that wrap each other share their seeds only if you give them the same `seed`.
    """

    _runs_user_code = True

    def __init__(self, source: Any, fn: Callable[..., Any], seed: int | None = None) -> None:
        if not callable(fn):
            raise TypeError(f"Transform needs a function as its second argument, but got {fn!r}.")
        super().__init__(source)
        self._code = fn
        self._take_seed("seed" if takes_seed(fn) else None, seed)
        fresh = all(leaf.fresh for leaf in self._leaves())
        self._lender = None if fresh else Lender(_gives_held_items(self._inner[0]))

    def _apply(self, suffix: tuple[int, ...], value: Any, step: int) -> Any:
        fn = self._code
        if self._lender:
            if self._random_kind:
                fn = functools.partial(fn, seed=[self._seed, step + self._shift, *suffix])
            return self._lender.call(fn, value)
        if type(value) is dict:
            value = value.copy()  # The transform below may still hold it.
        if self._random_kind:
            return fn(value, seed=[self._seed, step + self._shift, *suffix])
        return fn(value)

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        way = trail or Trail(step)
        return self._apply(self._suffix(way), self._inner[0]._at(step, trail), way.step)

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        way = trail or Trail(steps)
        apply = functools.partial(self._apply, self._suffix(way))
        return staged(self._inner[0]._routes(steps, rows, trail), rows, apply, way.step)

    def _order(self, bounded: bool = False) -> str:
        inner = super()._order(bounded)
        return f"Transform({inner}, seed={self._seed})" if self._seed else inner


def _gives_held_items(source: Source) -> bool:
    """Say whether datapoints can come straight out of a sequence of the user's."""
    if isinstance(source, Override):
        return _gives_held_items(source.data)
    if isinstance(source, Leaf):
        return not source.fresh and not source.called
    return not isinstance(source, Transform) and any(map(_gives_held_items, source._inner))


def takes_seed(fn: Any) -> bool:
    """Say whether `fn` accepts the keyword `seed`, looking through what only passes it on."""
    seen = []
    while True:
        seen.append(fn)
        try:
            parameters = inspect.signature(fn, follow_wrapped=False).parameters.values()
        except (TypeError, ValueError):
            return False  # Compiled code. Given a seed, `dict` would make it a key.
        kinds = {parameter.kind for parameter in parameters}
        if any(parameter.name == "seed" for parameter in parameters):
            return True
        if inspect.Parameter.VAR_KEYWORD not in kinds:
            return False
        inner = _wrapped(fn, inspect.Parameter.VAR_POSITIONAL in kinds)
        if not callable(inner) or any(inner == earlier for earlier in seen):
            return True
        fn = inner


def _wrapped(fn: Any, passes_all: bool) -> Any:
    """Return the function that `fn` passes its arguments on to, if that can be told."""
    if isinstance(fn, functools.partial):
        return fn.func
    for wrapper in (fn, type(fn).__call__):
        if hasattr(wrapper, "__wrapped__"):
            return wrapper.__wrapped__
    # A torch module, or its bound `__call__`.
    return getattr(getattr(fn, "__self__", fn), "forward", None) if passes_all else None
