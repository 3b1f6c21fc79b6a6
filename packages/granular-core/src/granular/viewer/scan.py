"""Run a query over a whole dataset, a moment at a time.

A scan has no thread. It works while a request waits for it, so a page cancels it by asking no more.
"""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from bagfile import Ints
from granular.viewer.fields import Aspect, Field, Unreadable, concatenate
from granular.viewer.query import Mask, Query

# How long one request works before it reports.
SECONDS = 0.25
# The most that a scan holds of its results and of the values that it sorts by.
MAX_BYTES = 256 << 20
# So many of the first results are found without sorting all.
_TOP = 1000


class _Column:
    """What has been read of one key, and waits for the other keys to get as far."""

    def __init__(self, parts: Iterator[Any]) -> None:
        self._parts = parts
        self.held: Any = pa.nulls(0)
        self.damage: str | None = None

    def refill(self) -> None:
        part = next(self._parts)
        self.damage = part.reason if isinstance(part, Unreadable) else None
        self.held = pa.nulls(1) if self.damage else part

    def take(self, count: int) -> Any:
        taken, self.held = self.held[:count], self.held[count:]
        return taken


class _Results:
    """The matches so far, in order. Those with no value to sort by come last."""

    def __init__(self, descending: bool) -> None:
        self._keys = [("value", "descending" if descending else "ascending"), ("row", "ascending")]
        self._values: list[Any] = []
        self._rows: list[Ints] = []
        self._rest: list[Ints] = []
        self._bytes = 0
        self._order: Ints | None = None
        self._limit: int | None = None
        self.found = 0

    @property
    def listed(self) -> int:
        """How many of the first results are known. The others did not fit in memory."""
        return self.found if self._limit is None else self._limit

    def add(self, rows: Ints, values: Any = None) -> None:
        if not len(rows):
            return
        self.found, self._order = self.found + len(rows), None
        self._bytes += rows.nbytes
        if values is not None and values.null_count < len(values):
            has_value = ~values.is_null(nan_is_null=True).to_numpy(zero_copy_only=False)
            self._values.append(values.filter(has_value))
            self._rows.append(rows[has_value])
            self._bytes += self._values[-1].nbytes
            rows = rows[~has_value]
        self._rest.append(rows)
        if self._bytes > MAX_BYTES:
            self._keep_first_half()

    def _table(self) -> Any:
        return pa.table({"value": concatenate(self._values), "row": np.concatenate(self._rows)})

    def _keep_first_half(self) -> None:
        held = sum(map(len, self._rows + self._rest))
        self._limit = kept = min(max(held // 2, 1), self.listed)
        if self._rows:
            table = self._table()
            table = table.take(pc.sort_indices(table, self._keys)[:kept])
            self._values, self._rows = table["value"].chunks, [table["row"].to_numpy()]
            kept -= len(table)
        self._rest = [np.concatenate(self._rest)[:kept].copy()]
        self._bytes = sum(part.nbytes for part in self._values + self._rows + self._rest)

    def page(self, wanted: range) -> list[int]:
        """Return the datapoints at some positions."""
        if not (wanted := range(self.listed)[wanted.start : wanted.stop]):
            return []
        if self._order is None or len(self._order) < wanted.stop:
            parts = self._rest
            if self._rows:
                table = self._table()
                if wanted.stop <= _TOP < len(table):
                    best = pc.select_k_unstable(table, _TOP, self._keys)
                    parts = [table["row"].take(best).to_numpy()]
                else:
                    parts = [
                        table["row"].take(pc.sort_indices(table, self._keys)).to_numpy(),
                        *parts,
                    ]
            self._order = np.concatenate(parts)
        rows: list[int] = self._order[wanted.start : wanted.stop].tolist()
        return rows


class Scan:
    """One query's progress through a dataset of this length."""

    def __init__(self, query: Query, length: int) -> None:
        self._length, self._scanned, self._unreadable = length, 0, 0
        self._reason: str | None = None
        self._lock = threading.Lock()

        def column(field: Field, aspect: Aspect, test: Callable[[Any], Mask] | None) -> _Column:
            return _Column(field.read(aspect, range(length), test))

        self._filters = [[column(*test) for test in tests] for tests in query.filters]
        self._columns = [each for columns in self._filters for each in columns]
        self._sorted_by = None
        if order := query.order:
            self._columns.append(sorted_by := column(order.field, order.aspect, None))
            self._sorted_by = sorted_by
        self._results = _Results(bool(order and order.descending))

    def advance(self, page: range) -> dict[str, Any]:
        """Scan for a moment, and return the progress with a page of the results so far."""
        with self._lock:
            results, deadline = self._results, time.monotonic() + SECONDS
            # Unsorted results are final, so a page that fills up is worth sending at once.
            fills = not self._sorted_by and results.listed < page.stop
            while self._scanned < self._length:
                self._step()
                if time.monotonic() >= deadline or (fills and results.listed >= page.stop):
                    break
            return {
                "rows": results.page(page),
                "found": results.found,
                "listed": results.listed,
                "scanned": self._scanned,
                "unreadable": self._unreadable,
                "reason": self._reason,
            }

    def _step(self) -> None:
        """Read one batch of one key or, if each key has some datapoints ready, judge those."""
        for column in self._columns:
            if not len(column.held):
                return column.refill()
        left = min(self._length - self._scanned, 1 << 16)
        count = min([left, *(len(column.held) for column in self._columns)])
        mask = np.ones(count, bool)
        for columns in self._filters:
            passed = np.zeros(count, bool)
            for column in columns:
                taken = column.take(count)
                passed |= False if column.damage else taken
            mask &= passed
        rows = np.flatnonzero(mask)
        values = self._sorted_by.take(count).take(rows) if self._sorted_by else None
        self._results.add(rows + self._scanned, values)
        self._scanned += count
        if reason := next((column.damage for column in self._columns if column.damage), None):
            self._unreadable, self._reason = self._unreadable + count, self._reason or reason
        return None
