"""The source that keeps the datapoints for which a function is true."""

import array
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from granular.sources.sampling import Subset
from granular.sources.scanning import datapoints


class Filter(Subset):
    """Keep the datapoints for which `predicate` is true, in their order, and end.

    It reads the source once, as it is made, and then holds only indices. With `keys`, the
    predicate gets only those keys, and no other is read for it. The result has all keys.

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
