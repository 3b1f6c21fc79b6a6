"""Sources that take their datapoints from several others."""

import bisect
import warnings
from collections.abc import Hashable, Iterable
from typing import Any, Self

import numpy as np

from granular.arguments import whole
from granular.sources.base import Route, Source, Trail, as_source
from granular.sources.mean_lengths import mean_length
from granular.sources.order import MixOrder, Rotation, Steps, groups, proportions


class Combiner(Source):
    """Hands each step to one of several sources.

    A subclass implements `_deal`, `_deal_many`, `_taken` and `_order`.
    """

    def __init__(self, sources: Iterable[Any]) -> None:
        name = type(self).__name__
        if isinstance(sources, Source) or not isinstance(sources, Iterable):
            raise TypeError(f"{name} needs a list of sources, but got {type(sources).__name__}.")
        self._inner = [as_source(source) for source in sources]
        if not self._inner:
            raise ValueError(f"{name} needs at least one source.")

    def _at(self, step: int, trail: Trail | None = None) -> Any:
        source, own_step = self._deal(step)
        return self._inner[source]._at(own_step, (trail or Trail(step)).into(source))

    def _routes(self, steps: Steps, rows: Steps, trail: Trail | None = None) -> list[Route]:
        (sources, own_steps), trail = self._deal_many(steps), trail or Trail(steps)
        return [
            route
            for source, places in groups(sources)
            for route in self._inner[source]._routes(
                own_steps[places], rows[places], trail.into(source, places)
            )
        ]

    def _deal(self, step: Any) -> tuple[Any, Any]:
        """Return the number of the source that takes a step, and that source's own step."""
        raise NotImplementedError

    def _deal_many(self, steps: Steps) -> tuple[Steps, Steps]:
        raise NotImplementedError

    def _taken(self, steps: int) -> list[int]:
        """Return how many of the first so many steps each source takes."""
        raise NotImplementedError

    def _in_pass(self, number: int, span: int, total: int) -> Self:
        spans = zip(self._inner, self._taken(span), strict=True)
        return self._but(_inner=[source._in_pass(number, taken, total) for source, taken in spans])

    def _stream_ids(self) -> frozenset[Hashable]:
        return frozenset().union(*(source._stream_ids() for source in self._inner))

    def _orders(self, bounded: bool) -> str:
        return ", ".join(source._order(bounded) for source in self._inner)


class Concat(Combiner):
    """Give all datapoints of the first source, then of the next. Each must have a length."""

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

    def _deal(self, step: int) -> tuple[int, int]:
        source = bisect.bisect_right(self._starts, step) - 1
        return source, step - self._starts[source]

    def _deal_many(self, steps: Steps) -> tuple[Steps, Steps]:
        starts = np.array(self._starts, np.int64)
        sources = starts.searchsorted(steps, "right") - 1
        return sources, steps - starts[sources]

    def _taken(self, steps: int) -> list[int]:
        return [len(source) for source in self._inner]

    def _stream_ids(self) -> frozenset[Hashable]:
        return frozenset([tuple(source._stream_ids() for source in self._inner)])

    def _order(self, bounded: bool = False) -> str:
        return f"Concat([{self._orders(True)}], starts={self._starts})"


class Alternation(Combiner):
    """Reads each source at its own steps 0, 1, 2, ..., until the one that is due has none left."""

    def _take_turns(self, turns: MixOrder | Rotation) -> None:
        self._turns = turns
        self._length = self._end = turns.end([source._end for source in self._inner])

    def _deal(self, step: int) -> tuple[int, int]:
        return self._turns.at(step)

    def _deal_many(self, steps: Steps) -> tuple[Steps, Steps]:
        return self._turns.many(steps)

    def _taken(self, steps: int) -> list[int]:
        return self._turns.taken(steps)


class Interleave(Alternation):
    """Take one datapoint from each source in turn, until one of them has none left."""

    def __init__(self, sources: Iterable[Any]) -> None:
        super().__init__(sources)
        self._take_turns(Rotation(len(self._inner)))

    def _order(self, bounded: bool = False) -> str:
        return f"Interleave([{self._orders(bounded)}])"


class Mix(Alternation):
    """Draw from sources at random, in proportion to `weights`, until a source has nothing left.

    A source that is drawn gives its next datapoint, so none is skipped or repeated.

    Args:
        by_length: A key, such as `"tokens"`. The weights are then shares of that key's total
            stored length, instead of shares of the datapoints.
    """

    _shuffles = True

    def __init__(
        self,
        sources: Iterable[Any],
        weights: Iterable[float],
        seed: int = 0,
        *,
        by_length: str | None = None,
    ) -> None:
        super().__init__(sources)
        shares = proportions("Mix", weights)
        if len(shares) != len(self._inner):
            raise ValueError(f"Mix got {len(self._inner)} sources but {len(shares)} weights.")
        if not any(shares):
            raise ValueError("Mix needs at least one weight above zero.")
        self._seed = whole("seed", seed, 0, None)
        if by_length is not None:
            shares = self._shares_of_steps(shares, by_length)
        self._take_turns(MixOrder(shares, self._seed))
        self._warn_of_repeats([number for number, weight in enumerate(shares) if weight])

    def _shares_of_steps(self, shares: list[int], key: str) -> list[int]:
        """Return the shares of the steps that give the sources these shares of a key's length."""
        if not isinstance(key, str):
            raise TypeError(f"by_length must name a key, such as 'tokens', not be {key!r}.")
        weights = []
        for number, (source, share) in enumerate(zip(self._inner, shares, strict=True)):
            try:
                mean = mean_length(source, key) if share else 1
            except KeyError as error:
                error.add_note(
                    f"Mix needs the stored lengths of {key!r} in its source {number}. If a "
                    "Transform makes that key, name the one that it is made from."
                )
                raise
            if mean <= 0:
                raise ValueError(
                    f"Source {number} of this Mix has no {key!r}. Give it the weight 0."
                )
            weights.append(share / mean)
        return proportions("Mix", weights)

    def _warn_of_repeats(self, used: list[int]) -> None:
        owners: dict[Hashable, int] = {}
        for number in used:
            for stream in self._inner[number]._stream_ids():
                if (first := owners.setdefault(stream, number)) != number:
                    self._flaw = (
                        f"Sources {first} and {number} of this Mix read the same data in the same "
                        "order, each from the start, so one repeats the other's items. Give each "
                        "its own order, as in Epochs(data, seed=1) and Epochs(data, seed=2), or "
                        "use one Transform that picks a function by its seed."
                    )
                    # Loaders refuse it, unless they resume a run that has this order already.
                    warnings.warn(self._flaw, stacklevel=3)
                    return

    def _order(self, bounded: bool = False) -> str:
        weights = self._turns.weights
        return f"Mix([{self._orders(bounded)}], weights={weights}, seed={self._seed})"
