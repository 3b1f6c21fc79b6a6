"""What all sources share: a chain of them resolves steps into routes to the data."""

import contextlib
import operator
import pickle
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from bagfile.columns import one_index
from granular.loading.cuts import Cut
from granular.loading.order import Steps
from granular.storage.reader import Reader


def blame(cause: Exception, step: int) -> Exception:
    """Return the error that reports a failure of the source."""
    # Never the user's own type: a StopIteration would end the loop in silence.
    error = RuntimeError(f"The source failed at step {step}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


class Route(NamedTuple):
    """The part of a request that one leaf serves."""

    leaf: "Leaf"
    indices: Steps  # What to read from the leaf.
    rows: Steps  # Where in the request each item belongs, in rising order.
    # What to apply to each item, innermost first: a function of item and step, and the steps.
    transforms: tuple[tuple[Callable[[Any, int], Any], Steps], ...] = ()
    # What to leave of each item before that, innermost first, with a hash for each item.
    cuts: tuple[tuple[Cut, Steps], ...] = ()


class Trail(NamedTuple):
    """The way down through merged sources, which keeps their transforms' seeds apart."""

    step: Any  # The step or steps that seeds are made from.
    branches: tuple[int, ...] = ()  # From 1, as NumPy ignores zeros at the end of a seed.
    suffix: tuple[int, ...] = ()  # What follows the step in a seed.

    def into(self, branch: int, step: Any) -> "Trail":
        """Go into one of the sources of a merge."""
        return Trail(step, (*self.branches, branch + 1), self.suffix)

    def chosen(self, index: Any) -> "Trail":
        """Go on by an item's index, which other branches may use as well."""
        return Trail(index, self.branches, self.branches)


class Source:
    """A function from step to datapoint that can also resolve many steps at once."""

    _inner: "Sequence[Source]" = ()
    _length: int | None = None  # How many items an outer source may choose from.
    _end: int | None = None  # The first step that has no datapoint.
    _epoch: int | None = None  # After so many steps, the same items come again.
    _seed = 0
    _runs_user_code = False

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
        return self(one_index(index, len(self)))

    def __len__(self) -> int:
        if self._length is None:
            raise TypeError(f"This {type(self).__name__} never ends, so it has no length.")
        return self._length

    def __bool__(self) -> bool:
        return True

    def _at(self, step: int, trail: Trail | None = None) -> Any:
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

    def _streams(self) -> frozenset[Hashable]:
        """Name each order of data that this source passes on. Equal names mean equal items."""
        raise NotImplementedError

    def _walk(self) -> "Iterator[Source]":
        yield self
        for source in self._inner:
            yield from source._walk()

    def _leaves(self) -> "list[Leaf]":
        return [part for part in self._walk() if isinstance(part, Leaf)]

    def _has_user_code(self) -> bool:
        return any(part._runs_user_code for part in self._walk())

    def _first_seed(self) -> int:
        """Return the outermost seed that is not 0, which stands for the chain."""
        return next((part._seed for part in self._walk() if part._seed), 0)


class Leaf(Source):
    """The user's reader, sequence or function, at the bottom of a chain."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, Reader) and data.closed:
            data = data.copy()  # Granular's users load from a reader after its `with` block.
        self.data = data
        self.called = callable(data)
        if hasattr(data, "__len__"):
            # A subclass of one of our sources has __len__ whether it ends or not.
            self._length = data._length if isinstance(data, Source) else len(data)
        if isinstance(data, Source):
            self._end = data._end
        elif not self.called:
            self._end = self._length
        # `take` would bypass a subclass's __getitem__, and the seeding of a user's decoder.
        self.columnar = (
            isinstance(data, Reader)
            and not self.called
            and type(data).__getitem__.__module__.startswith("granular.")
            and not data.custom_decoders
        )
        self.remote = isinstance(data, Reader) and data._remote
        self.types: dict[str, type] = {}  # What a single read gives, for keys of flat columns.
        self._runs_user_code = not (self.columnar or type(data) in (list, tuple, range, np.ndarray))

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        return self.data(step) if self.called else self.data[step]

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        return [Route(self, steps, rows)]

    def _order(self, bounded: bool = False) -> str:
        if isinstance(self.data, Source):
            return self.data._order(bounded)
        return "data" if bounded or self._end is None else f"data({self._end})"

    def _streams(self) -> frozenset[Hashable]:
        data = self.data
        if isinstance(data, range):
            return frozenset([data])
        if isinstance(data, types.MethodType):  # A new object at each look-up.
            return frozenset([(id(data.__self__), data.__func__)])
        if isinstance(data, Reader):  # Its pickle says what it opened, and how.
            with contextlib.suppress(Exception):
                return frozenset([pickle.dumps(data)])
        return frozenset([id(data)])


def as_source(source: Any) -> Source:
    """Return one of our sources as it is, and anything else as a leaf."""
    if isinstance(source, Source) and type(source).__call__ is Source.__call__:
        return source
    usable = callable(source) or hasattr(source, "__getitem__")
    columns = isinstance(source, dict) and isinstance(next(iter(source), None), str)
    if not usable or columns or isinstance(source, str | bytes):
        raise TypeError(
            "A source must be a reader, a sequence or a function from step to datapoint, but got "
            f"{type(source).__name__}. Open a path with granular.open(), or put items in a list."
        )
    return Leaf(source)
