"""The loader's unit of work: read a run of batches, as one set of columns."""

import contextlib
import functools
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from granular.loading import collate
from granular.loading.chain import Leaf, Route, Source
from granular.loading.collate import Drift, Field, Nested, Uneven
from granular.loading.order import Steps
from granular.loading.seeding import Seeder, restoring
from granular.ragged import Ragged

# A fetch grows until it meets one of these. Past them it gains little, falls out of the
# processor's cache, and makes the wait for some batches much longer than for others.
FETCH_BYTES = 4 << 20
FETCH_ROWS = 16384
FETCH_SECONDS = 0.02

LOOK_AHEAD = 256  # How many steps to search for the type of a list that starts empty.


@dataclass
class Fetched:
    """The columns of `count` batches, and what stopped the next one, if anything did."""

    columns: dict[Any, Any]
    count: int
    error: BaseException | None = None
    advice: int = 1  # How many batches a fetch should have, judging by this one.
    load: float = 1.0  # The share of a core that the work needs. Low if it waits for input.


class Fetcher:
    """Computes one shard's batches from the step alone, so that any worker can make any batch."""

    def __init__(
        self,
        source: Source,
        batch: int,
        shard_id: int,
        num_shards: int,
        ragged: Collection[str],
        seeder: Seeder | None,
    ) -> None:
        self.source = source
        self.batch, self.offset, self.stride = batch, shard_id * batch, num_shards * batch
        self.ragged = ragged
        self.seeder = seeder
        self.readers = [s.data for s in source._walk() if isinstance(s, Leaf) and s.columnar]
        self.stored = max((r.size // max(len(r), 1) for r in self.readers), default=0)
        self.root = self._infer()

    def __call__(self, step: int, count: int) -> Fetched:
        """Return `count` batches, the first of which is due when `step` items are consumed."""
        started = time.perf_counter()
        starts = step + self.offset + self.stride * np.arange(count, dtype=np.int64)
        steps = (starts[:, None] + np.arange(self.batch)).ravel()
        if self.source._end is not None and int(steps[-1]) >= self.source._end:
            steps = steps[steps < self.source._end]
        routes = self.source._routes(steps, np.arange(len(steps))) if len(steps) else []
        columns = self._by_column(routes, len(steps))
        fetched = self._by_row(routes, steps, count) if columns is None else Fetched(columns, count)
        size = max(collate.weigh(fetched.columns), self.stored * len(steps), 1)
        seconds = max(time.perf_counter() - started, 1e-6)
        room = min(4, FETCH_BYTES / size, FETCH_SECONDS / seconds)
        fetched.advice = max(1, min(int(count * room), FETCH_ROWS // self.batch))
        return fetched

    def remaining(self, step: int, most: int) -> int:
        """Count the batches from a step to the source's end, up to `most`."""
        end = self.source._end
        return most if end is None else max(0, min(most, -((step - end) // self.stride)))

    def _by_column(self, routes: list[Route], rows: int) -> dict[Any, Any] | None:
        if not routes or any(route.transforms or not route.leaf.columnar for route in routes):
            return None
        fields = self.root.fields
        try:
            tables = []
            for route in routes:
                reader = route.leaf.data
                if reader.spec.keys() != fields.keys():
                    return None
                ragged = [key for key in fields if key in self.ragged]
                tables.append(reader.take(route.indices, ragged=ragged))
                for key in ragged:
                    if reader.spec[key].endswith("[]"):
                        _shape_empty_sequences(fields[key], tables[-1][key])
            return {
                key: _join(field, [table[key] for table in tables], routes, rows)
                for key, field in fields.items()
            }
        except Exception:
            return None  # Going row by row finds the step at fault, and keeps those before it.

    def _by_row(self, routes: list[Route], steps: Steps, count: int) -> Fetched:
        put, finish = self.root.builder(len(steps))
        walkers: list[Any] = [None] * len(steps)
        for route in routes:
            walker = _Walker(route, max(1, FETCH_BYTES // 4 // max(self.stored, 1)), self.seeder)
            for row in route.rows.tolist():
                walkers[row] = walker
        with self._guard():
            for row, step in enumerate(steps.tolist()):
                try:
                    put(row, walkers[row].next(step))
                except Exception as cause:
                    done = row // self.batch
                    return Fetched(finish(done * self.batch), done, _blame(cause, step))
        return Fetched(finish(len(steps)), count)

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return restoring() if self.seeder else contextlib.nullcontext()

    def _datapoint(self, step: int) -> Any:
        with self._guard():
            if self.seeder:
                return self.seeder.run(step, lambda _: self.source._at(step))
            return self.source._at(step)

    def _infer(self) -> Nested:
        end = self.source._end
        if end == 0:
            return Nested("", {})
        try:
            example = self._datapoint(0)
            if not isinstance(example, Mapping):
                raise Drift(
                    "",
                    f"is of type {type(example).__name__}, but the Loader needs a dict. "
                    "Wrap the source: Transform(source, lambda value: {'key': value}).",
                )
            for step in range(1, min(LOOK_AHEAD, end or LOOK_AHEAD)):
                if not collate.has_gaps(example):
                    break
                with contextlib.suppress(Exception):  # It is reported when its turn comes.
                    example = collate.fill_gaps(example, self._datapoint(step))
            unsigned = {
                key
                for reader in self.readers
                for key, kind in reader.spec.items()
                if kind in ("u64", "u64[]")
            }
            fields = {
                key: collate.infer(value, self.ragged, unsigned, str(key))
                for key, value in example.items()
            }
        except Exception as cause:
            error = _blame(cause, 0)
            raise error from error.__cause__
        root = Nested("", fields)
        known = collate.names(root)
        if unknown := [name for name in self.ragged if name not in known]:
            raise ValueError(f"ragged= names {unknown}, but the datapoints have the keys {known}.")
        return root


def _blame(cause: Exception, step: int) -> Exception:
    if isinstance(cause, Drift):
        return cause.at(step)
    # Never the user's own type: a StopIteration would end the loop in silence.
    error = RuntimeError(f"The source failed at step {step}: {type(cause).__name__}: {cause}")
    error.__cause__ = cause
    return error


def _shape_empty_sequences(field: Field, column: Any) -> None:
    """Give empty rows the spec's inner shape. `take` gives that of whatever else it read."""
    if isinstance(field, Uneven) and field.fits(column):
        column.shapes[column.shapes[:, 0] == 0, 1:] = field.shape[1:]


def _join(field: Field, columns: list[Any], routes: list[Route], rows: int) -> Any:
    """Merge each route's column for one key."""
    fit = all(map(field.fits, columns))
    if fit and len(columns) == 1:
        return columns[0]
    if fit and isinstance(columns[0], np.ndarray):
        out = np.empty((rows, *columns[0].shape[1:]), columns[0].dtype)
        for route, column in zip(routes, columns, strict=True):
            out[route.rows] = column
        return out
    values: list[Any] = [None] * rows
    for route, column in zip(routes, columns, strict=True):
        for row, value in zip(route.rows.tolist(), column, strict=True):
            values[row] = value
    if fit:
        return Ragged.fromlist(values) if isinstance(columns[0], Ragged) else values
    put, finish = field.builder(rows)
    for row, value in enumerate(values):
        put(row, value)
    return finish(rows)


class _Walker:
    """Gives a route's datapoints one after another, with its transforms applied."""

    def __init__(self, route: Route, chunk: int, seeder: Seeder | None) -> None:
        self.leaf, self.indices = route.leaf, route.indices.tolist()
        self.transforms = [(fn, steps.tolist()) for fn, steps in route.transforms]
        self.seeder = seeder if route.transforms or route.leaf._runs_user_code else None
        self.taken = (
            _take_rows(route.leaf.data, route.indices, chunk) if self.leaf.columnar else None
        )
        self.place = -1

    def next(self, step: int) -> Any:
        self.place += 1
        return self.seeder.run(step, self._compute) if self.seeder else self._compute(False)

    def _compute(self, again: bool) -> Any:
        if self.taken is None or again:
            value = self.leaf._at(self.indices[self.place])
        else:
            value = next(self.taken)
        for fn, steps in self.transforms:
            value = fn(value, steps[self.place])
        return value


def _take_rows(reader: Any, indices: Steps, chunk: int) -> Iterator[dict[str, Any]]:
    """Yield what `reader[index]` would, down to the types, from one `take` for each chunk."""
    example = functools.cache(lambda: reader[int(indices[0])])
    for start in range(0, len(indices), chunk):
        part = indices[start : start + chunk]
        try:
            table = reader.take(part)
        except Exception:
            table = None
        if not table:  # Single reads raise at the record that is at fault.
            yield from (reader[index] for index in part.tolist())
            continue
        for key, column in table.items():
            if isinstance(column, np.ndarray) and column.ndim == 1:
                if isinstance(example()[key], np.ndarray):
                    table[key] = [column[row, ...] for row in range(len(column))]
                elif not isinstance(example()[key], np.generic):
                    table[key] = column.tolist()
        for values in zip(*table.values(), strict=True):
            yield dict(zip(table, values, strict=True))


def measured(fetcher: Fetcher, step: int, count: int) -> Fetched:
    """Fetch, and note whether the work mostly waited for something other than a core."""
    clocks = (time.perf_counter, time.thread_time, time.process_time, _waits)
    before = [clock() for clock in clocks]
    fetched = fetcher(step, count)
    wall, own, total, waits = (clock() - then for clock, then in zip(clocks, before, strict=True))
    # If the process was busy, the wait was probably for the GIL, and more threads would not help.
    if wall > max(2 * own, 1.25 * total, 0.002) and waits > 0:
        fetched.load = max(own / wall, 0.001)
    return fetched


def _waits() -> float:
    """Return a number that rises if we give up the core more often than it is taken from us."""
    if sys.platform == "win32":
        return time.perf_counter()
    import resource

    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_nvcsw - usage.ru_nivcsw
