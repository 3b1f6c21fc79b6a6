"""The source that keeps the datapoints for which a function is true."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from granular.sources.sampling import Subset
from granular.sources.scanning import Scan
from granular.sources.transforming import Select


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
        scan, start = Scan(source if keys is None else Select(source, keys)), 0
        kept = np.zeros(len(scan), bool)
        for pieces in scan:
            for piece in pieces:
                for row, datapoint in zip(piece.rows, piece.datapoints, strict=True):
                    try:
                        kept[start + row] = bool(predicate(datapoint))
                    except Exception as error:
                        error.add_note(f"Raised by Filter's predicate on datapoint {start + row}.")
                        raise
            start += sum(len(piece.rows) for piece in pieces)
        super().__init__(source, np.flatnonzero(kept))
