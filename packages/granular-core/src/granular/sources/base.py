"""What every source implements.

Sources wrap each other to form a chain, with the user's data in its leaves. A chain gives one
datapoint through `_at`. For the loader, `_routes` turns many steps at once into a `Route` for each
leaf, which says what to read there and what to apply afterwards. Both must give the same values.

The names start with an underscore to stay out of the way of users, who subclass sources.
"""

import contextlib
import copy
import functools
import operator
import pickle
import types
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Self, SupportsIndex

import numpy as np

from bagfile.lowlevel import one_index
from granular.codecs import TypeName
from granular.datasets import Reader
from granular.datasets.read.masks import area_of, holds_images, is_image, length_of, sound_key
from granular.sources.order import Steps, groups, hashed
from granular.sources.partial_reads import Offsets, Selection, read_columns, read_one

_NUMBERS = int, float, np.integer, np.floating


def blame(cause: Exception, step: int, what: str = "The source failed") -> Exception:
    """Return the error that reports a failure of a read or of the user's code."""
    # Never the user's own type: a StopIteration would end the loop in silence.
    error = RuntimeError(f"{what} at step {step}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


class Route(NamedTuple):
    """The part of a request that one leaf serves."""

    leaf: "Leaf"
    indices: Steps  # What to read from the leaf.
    rows: Steps  # Where in the request each item belongs, in rising order.
    # What to apply to each item, innermost first: a function of item and step, and the steps.
    transforms: tuple[tuple[Callable[[Any, int], Any], Steps], ...] = ()
    # What to keep of each item before that, innermost first, with a hash for each item.
    selections: tuple[tuple[Selection, Steps], ...] = ()

    def then(self, stage: Any, values: Steps) -> "Route":
        """Add a transform or a selection. `values` has its argument for each item."""
        before_reading = isinstance(stage, Selection) and not self.transforms
        if before_reading and stage.size is not None:  # Picked items are no run to cut again.
            before_reading = not any(isinstance(each, Offsets) for each, _ in self.selections)
        if before_reading:
            return self._replace(selections=(*self.selections, (stage, values)))
        return self._replace(transforms=(*self.transforms, (stage, values)))

    def read(self, place: int) -> Any:
        """Return one of the items, before its transforms."""
        if self.selections and self.leaf.columnar:
            return read_one(self.leaf.data, self.indices, self.selections, place)
        value = self.leaf._at(int(self.indices[place]))
        for selection, draws in self.selections:
            value = selection(value, draws[place].tolist())
        return value

    def take(self, part: slice = slice(None), ragged: Collection[str] = ()) -> dict[str, Any]:
        """Return some of the items of a columnar leaf as columns, before their transforms."""
        return read_columns(self.leaf.data, self.indices, self.selections, part, ragged)

    def lengths(self, key: str, part: slice, checked: bool, sizes: bool = False) -> Steps:
        """Return the stored lengths of a key in some of the items, or those of its windows.

        With `checked`, damage anywhere in a value raises, for a store as for a local disk. With
        `sizes`, an image counts its pixels, and a number is its own length.
        """
        data, indices = self.leaf.data, self.indices[part]
        stages = [stage for stage, _ in (*self.selections, *self.transforms)]
        windows = [each for each in stages if isinstance(each, Selection) and each.shortens(key)]
        area = sizes and key in self.leaf.image_keys
        if area and windows:  # They cut the rows.
            whole = self._replace(selections=(), transforms=())
            rows = np.maximum(whole.lengths(key, part, checked), 1)
            widths: Steps = whole.lengths(key, part, checked, sizes) // rows
            return widths * self.lengths(key, part, checked)
        if not self.leaf.fresh:
            at = data.__getitem__ if type(data) in (list, tuple) else self.leaf._at
            points = map(at, indices.tolist())
            values = (point[sound_key(key, point) if "/" in key else key] for point in points)
            found = _measured(key, values, sizes, area)
        elif sizes and _holds_numbers(data.spec.get(key)):
            column = data.take(indices, [key])[key]
            found = column if isinstance(column, np.ndarray) else _measured(key, column, sizes)
        elif checked and self.leaf.remote:
            found = data.checked_lengths(indices, key, area=area)
        else:
            found = data.lengths(indices, key, area=area)
        for window in windows:
            found = window.shortened(key, found)
        return found


def staged(routes: list[Route], rows: Steps, stage: Any, values: Steps) -> list[Route]:
    """Add a transform or a selection to a request's routes, with its argument for each row."""
    return [
        route.then(stage, values if len(routes) == 1 else values[rows.searchsorted(route.rows)])
        for route in routes
    ]


def read_step(source: "Source", step: int, trail: "Trail | None") -> Any:
    """Return a source's datapoint by way of its routes, so that no more is read than it keeps."""
    trail = trail and trail._replace(step=np.array([trail.step], np.int64))
    (route,) = source._routes(np.array([step], np.int64), np.zeros(1, np.int64), trail)
    value = route.read(0)
    for fn, steps in route.transforms:
        value = fn(value, steps[0].tolist())
    return value


def _holds_numbers(type_name: str | None) -> bool:
    name = TypeName(type_name or "bytes")
    return name.base in ("int", "i64", "u64", "float") and not name.is_sequence


def _measured(key: str, values: Iterable[Any], sizes: bool, area: bool = False) -> Steps:
    """Return the lengths of values in memory. With `sizes`, a number is its own length."""
    found, measure = [], area_of if area else length_of
    for value in values:
        try:
            found.append(value if sizes and isinstance(value, _NUMBERS) else measure(value))
        except TypeError as error:
            raise TypeError(f"The key {key!r} has no length. {error}") from error
    return np.array(found, None if found else np.int64)


class Trail(NamedTuple):
    """What a source is told of those above it, so that each branch and epoch gets its own seeds."""

    step: Any  # The step or steps that seeds are made from.
    branches: tuple[int, ...] = ()  # From 1, as NumPy ignores zeros at the end of a seed.
    suffix: tuple[int, ...] = ()  # What follows the step in a seed.
    epoch: Any = 0  # A hash of the epochs above, or one for each step. It is 0 in the first.

    def into(self, branch: int, places: Steps | None = None) -> "Trail":
        """Go into one of a combiner's sources, with all steps or those at some places."""
        step, epoch = self.step, self.epoch
        if places is not None:
            step, epoch = step[places], epoch if isinstance(epoch, int) else epoch[places]
        return Trail(step, (*self.branches, branch + 1), self.suffix, epoch)

    def chosen(self, index: Any, epoch: Any = None) -> "Trail":
        """Go below a sampler. Seeds then follow from the index, and from the branches above."""
        epoch = self.epoch if epoch is None else hashed(self.epoch, epoch)
        return Trail(index, self.branches, self.branches, epoch)


class Source:
    """A function from step to datapoint that can also resolve many steps at once."""

    _inner: "Sequence[Source]" = ()  # The sources that it wraps.
    _length: int | None = None  # How many items an outer source may choose from.
    _end: int | None = None  # The first step that has no datapoint.
    _epoch: int | None = None  # After so many steps, the same items come again.
    _seed = 0
    _runs_user_code = False
    _code: Any = None  # What of the user's this part holds: a function, or data.
    _varies_by_epoch = False  # Whether an item comes out differently in each outer epoch.
    _added_keys: tuple[str, ...] = ()  # Keys that it gives beside the stored ones.
    _shuffles = False  # Whether its order differs from that of upstream Granular.
    _flaw: str | None = None  # Why a new run should not use it.
    _shift = 0  # How many steps a loader's earlier passes took.
    _outer_epoch = 0  # Stands in for a trail's epoch, which cannot pass through an `Override`.

    def __call__(self, step: SupportsIndex) -> Any:
        """Return the datapoint at a step."""
        step = operator.index(step)
        if step < 0:
            raise IndexError(f"Steps count from 0, but got step {step}.")
        if self._end is not None and step >= self._end:
            raise IndexError(f"There is no step {step}: the source ends after {self._end} steps.")
        return self._at(step)

    def __getitem__(self, index: SupportsIndex) -> Any:
        """Return one of the first `len(self)` datapoints, as a list would."""
        if self._refusal:
            raise ValueError(self._refusal)
        if self._length is None and type(self).__getitem__ is not Source.__getitem__:
            return self(index)  # A loader reads through the override, even without an end.
        return self(one_index(index, len(self)))

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"This {type(self).__name__} never ends, so it has no length.")
        return self._length

    def __bool__(self) -> bool:
        return True

    @functools.cached_property
    def _refusal(self) -> str | None:
        """Why a new run should not use this chain, if it should not."""
        return next(filter(None, (part._flaw for part in self._walk(deep=True))), None)

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        """Return the datapoint at a step before the end."""
        raise NotImplementedError

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        """Resolve one or more steps, all before the end, without reading anything."""
        raise NotImplementedError

    def _order(self, bounded: bool = False) -> str:
        """Describe all that decides the order. Saved states hold a hash of this text.

        `bounded` says that an outer source has stated how many items it uses, so that it does
        not matter whether a dataset has grown since.
        """
        raise NotImplementedError

    def _stream_ids(self) -> frozenset[Hashable]:
        """Name each order of data that this source passes on. Equal names mean equal items."""
        raise NotImplementedError

    def _in_pass(self, number: int, span: int, total: int) -> Self:
        """Return this source as it goes on after so many passes of a loader.

        A pass has `total` steps, and takes `span` steps of this source.
        """
        return self

    def _in_epoch(self, epoch: int) -> Self:
        """Return this source as it is in an epoch of the sources above it."""
        inner = [source._in_epoch(epoch) for source in self._inner]
        return self._but(_outer_epoch=self._outer_epoch ^ epoch, _inner=inner)

    def _but(self, **changes: Any) -> Self:
        """Return a shallow copy in which some attributes differ."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def _walk(self, deep: bool = False) -> "Iterator[Source]":
        """Yield this chain's sources from the outside in, with `deep` also within an `Override`."""
        yield self
        for source in self._inner:
            yield from source._walk(deep)

    def _leaves(self) -> "list[Leaf]":
        return [part for part in self._walk() if isinstance(part, Leaf)]

    def _readers(self) -> list[Reader]:
        leaves = (part for part in self._walk(deep=True) if isinstance(part, Leaf))
        return [leaf.data for leaf in leaves if isinstance(leaf.data, Reader)]

    def _has_user_code(self) -> bool:
        return any(part._runs_user_code for part in self._walk())

    def _user_code(self) -> list[Any]:
        """Return the functions and data of the user's that make datapoints."""
        return [part._code for part in self._walk() if part._code is not None]

    def _first_seed(self) -> int:
        """Return the outermost seed that is not 0, which stands for the chain."""
        return next((part._seed for part in self._walk() if part._seed), 0)


class Leaf(Source):
    """The user's reader, sequence or function, at the bottom of a chain."""

    fresh = False  # Whether each read makes new values, which nobody else holds.
    columnar = False  # Whether to read by column. A user's decoder needs a seed for each item.
    remote = False  # Whether reads wait for an object store.

    def __init__(self, data: Any) -> None:
        if isinstance(data, Reader) and data.closed:
            data = data.copy()  # Granular's users load from a reader after its `with` block.
        self.data = data
        self.called = callable(data)  # Otherwise it is indexed.
        self._length = len(data) if hasattr(data, "__len__") else None
        self._end = None if self.called else self._length
        if isinstance(data, Reader):
            self.fresh = not self.called and not data.overridden
            self.columnar = self.fresh and not data.custom_decoders
            self.remote = data.remote
        self.types: dict[str, type] = {}  # What a single read gives, for keys of flat columns.
        self._code = None if self.columnar else data
        self._runs_user_code = not (self.columnar or type(data) in (list, tuple, range, np.ndarray))

    @functools.cached_property
    def image_keys(self) -> set[str]:
        """The keys that hold images, by their stored type or by a list's first datapoint."""
        data = self.data
        if isinstance(data, Reader):
            return {key for key, name in data.spec.items() if holds_images(name)}
        if isinstance(data, Source):
            return {key for leaf in data._leaves() for key in leaf.image_keys}
        first = data[0] if isinstance(data, list | tuple) and data else None
        return {k for k, v in first.items() if is_image(v)} if isinstance(first, Mapping) else set()

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        return self.data(step) if self.called else self.data[step]

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        return [Route(self, steps, rows)]

    def _order(self, bounded: bool = False) -> str:
        return "data" if bounded or self._end is None else f"data({self._end})"

    def _stream_ids(self) -> frozenset[Hashable]:
        data = self.data
        if isinstance(data, range):
            return frozenset([data])
        if isinstance(data, types.MethodType):  # A new object at each look-up.
            return frozenset([(id(data.__self__), data.__func__)])
        if isinstance(data, Reader):  # Its pickle says what it opened, and how.
            with contextlib.suppress(Exception):
                return frozenset([pickle.dumps(data)])
        return frozenset([id(data)])


class Override(Leaf):
    """The user's subclass of a source, read through its own `__call__` or `__getitem__`."""

    data: Source
    _runs_user_code = True

    def __init__(self, data: Source) -> None:
        kind = type(data)
        self.data = self._code = data
        self.called = kind.__getitem__ is Source.__getitem__
        self._length, self._end = data._length, data._end
        self._varies_by_epoch = any(part._varies_by_epoch for part in data._walk())
        if kind.__len__ is not Source.__len__ and not self.called:
            self._length = self._end = len(data)
        if kind.__call__ is Source.__call__:  # Saved states depend on this condition.
            self._seed, self._epoch = data._first_seed(), data._epoch

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        if self._varies_by_epoch and trail and trail.epoch:
            return self._in_epoch(trail.epoch)._at(step)
        if self.called:
            return self.data(step)
        # A Truncate goes round, but its indices do not.
        return self.data[step % self._length if self._end is None and self._length else step]

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        if not self._varies_by_epoch or trail is None or not np.any(trail.epoch):
            return [Route(self, steps, rows)]
        epochs = np.broadcast_to(np.asarray(trail.epoch, np.uint64), steps.shape)
        distinct, labels = np.unique(epochs, return_inverse=True)
        return [
            Route(self._in_epoch(int(distinct[label])), steps[places], rows[places])
            for label, places in groups(labels)
        ]

    def _order(self, bounded: bool = False) -> str:
        return self.data._order(bounded)

    def _in_pass(self, number: int, span: int, total: int) -> Self:
        data = self.data._in_pass(number, span, total)
        return self._but(data=data, _code=data)

    def _in_epoch(self, epoch: int) -> Self:
        return self._but(data=self.data._in_epoch(epoch))

    def _walk(self, deep: bool = False) -> Iterator[Source]:
        yield self
        if deep:
            yield from self.data._walk(deep)


def as_source(source: Any) -> Source:
    """Return one of our sources as it is, and anything else as a leaf."""
    if isinstance(source, Source):
        kind = type(source)
        ours = kind.__call__ is Source.__call__ and kind.__getitem__ is Source.__getitem__
        return source if ours else Override(source)
    usable = callable(source) or hasattr(source, "__getitem__")
    columns = isinstance(source, dict) and isinstance(next(iter(source), None), str)
    if not usable or columns or isinstance(source, str | bytes):
        raise TypeError(
            "A source must be a reader, a sequence or a function from step to datapoint, but got "
            f"{type(source).__name__}. Open a path with granular.open(), or put items in a list."
        )
    return Leaf(source)
