"""The source that keeps the datapoints for which a function is true."""

import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from granular.sources.sampling import Subset
from granular.sources.scanning import datapoints


class Filter(Subset):
    """Keep the datapoints for which `predicate` is true, in their order.

    It reads the whole source once, when you make it, and afterwards holds only indices.

    Args:
        keys: The keys that the predicate needs. Only those are read for it, but the datapoints that
            are kept have all their keys.

    >>> list(Filter(range(10), lambda number: number % 4 == 0))
    [0, 4, 8]
    """

    def __init__(
        self, source: Any, predicate: Callable[[Any], Any], keys: str | Iterable[str] | None = None
    ) -> None:
        if not callable(predicate):
            raise TypeError(f"Filter needs a function as its second argument, not {predicate!r}.")
        kept = array.array("q")
        for index, datapoint in datapoints(source, keys):
            try:
                if predicate(datapoint):
                    kept.append(index)
            except Exception as error:
                error.add_note(f"Raised by Filter's predicate on datapoint {index}.")
                raise
        super().__init__(source, np.sort(kept))
