"""Reading any steps of a source into one set of columns: a column at a time, or else by row."""

import contextlib
import time
from typing import Any, NamedTuple

import numpy as np

from bagfile import CorruptBagError, StoreError
from bagfile.columns import concurrently
from granular.datasets.format.spec import is_sequence
from granular.loading import reading
from granular.loading.chain import Route, Source, blame
from granular.loading.collate import Dense, Field, Nested, Nullable, Uneven, explain
from granular.loading.order import Steps
from granular.loading.seeding import Seeder
from granular.ragged import Ragged

# So many stored bytes are read at once for a transform: what fits the processor's cache or, from a
# store, enough for many requests to overlap.
CHUNK_BYTES = 1 << 20
REMOTE_CHUNK_BYTES = 16 << 20


class Gathered(NamedTuple):
    """The columns of the first `rows` steps, less the skipped ones, and what stopped the next."""

    columns: dict[Any, Any]
    rows: int
    error: Exception | None
    skipped: dict[int, str]  # What is wrong with each such row.
    transform_seconds: float


class Gatherer:
    """Gives the datapoints of some steps as columns of the fields in `root`."""

    shift = 0  # How many steps earlier passes took.

    def __init__(self, source: Source, root: Nested, seeder: Seeder | None, skip: bool) -> None:
        self.root, self.seeder, self.skip = root, seeder, skip
        self.readers = [leaf.data for leaf in source._leaves() if leaf.columnar]
        self.remote = any(reader.remote for reader in self.readers)
        self.row_bytes = max((r.size // max(len(r), 1) for r in self.readers), default=0)

    def __call__(self, routes: list[Route], steps: Steps) -> Gathered:
        """Read the routes that these steps resolved to."""
        try:
            if (columns := self._by_column(routes, len(steps))) is not None:
                return Gathered(columns, len(steps), None, {}, 0.0)
            return self._by_row(routes, steps)
        except StoreError as cause:  # Going row by row would only wait out the retries again.
            return Gathered({}, 0, blame(cause, int(steps[0])), {}, 0.0)

    def _by_column(self, routes: list[Route], rows: int) -> dict[Any, Any] | None:
        if not routes or any(route.transforms or not route.leaf.columnar for route in routes):
            return None
        fields = self.root.fields

        def take(route: Route) -> dict[str, Any]:
            spec = route.leaf.data.spec
            sequences = [key for key in fields if is_sequence(spec[key])]
            ragged = [key for key in fields if isinstance(fields[key], Uneven)]
            even = [key for key in sequences if type(fields[key]) is Dense]
            table = reading.take(route, ragged=ragged + even)
            for key in sequences:
                table[key] = _shape_sequences(fields[key], table[key])
            return table

        try:
            tables = concurrently(take, routes) if self.remote else list(map(take, routes))
            if any(table.keys() != fields.keys() for table in tables):
                return None
            return {
                key: _join(field, [table[key] for table in tables], routes, rows)
                for key, field in fields.items()
            }
        except StoreError:
            raise
        except Exception:
            return None  # Going row by row finds the step at fault, and keeps those before it.

    def _by_row(self, routes: list[Route], steps: Steps) -> Gathered:
        put, finish = self.root.builder(len(steps))
        chunk = (REMOTE_CHUNK_BYTES if self.remote else CHUNK_BYTES) // max(self.row_bytes, 1)
        each = [_Walker(route, max(chunk, 1), self.seeder) for route in routes]
        if self.remote:
            concurrently(reading.Rows.fill, [w.rows for w in each if w.rows and w.leaf.remote])
        walkers: list[Any] = [None] * len(steps)
        for walker in each:
            for row in walker.route.rows.tolist():
                walkers[row] = walker
        filled, error, skipped = 0, None, {}
        with self.seeder.restoring() if self.seeder else contextlib.nullcontext():
            for row, step in enumerate(steps.tolist()):
                try:
                    put(filled, walkers[row].next(step + self.shift))
                    filled += 1
                except Exception as cause:
                    if not (self.skip and isinstance(cause, CorruptBagError)):
                        error = explain(cause, step)
                        break
                    skipped[row] = f"step {step}: {cause}"
        seconds = sum(walker.seconds for walker in each)
        return Gathered(finish(filled), filled + len(skipped), error, skipped, seconds)


def _shape_sequences(field: Field, column: Any) -> Any:
    """Give a reader's column of sequences the form that the spec asks for, if it can have it."""
    if isinstance(field, Uneven) and field.fits(column):
        # `take` gives empty rows the inner shape of whatever else it read.
        column.shapes[column.shapes[:, 0] == 0, 1:] = field.shape[1:]
    elif type(field) is Dense and isinstance(column, Ragged):
        shapes = column.shapes
        if shapes.shape[1] == len(field.shape) and (shapes == field.shape).all():
            return column.values.reshape(len(column), *field.shape)
    return column


def _join(field: Field, columns: list[Any], routes: list[Route], rows: int) -> Any:
    """Merge each route's column for one key."""
    fit = all(map(field.fits, columns))
    if fit and len(columns) == 1:
        return columns[0]
    if not fit and isinstance(field, Nullable):
        raise TypeError("An array's items are not of the types that single reads give.")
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
        self.route, self.leaf, self.indices = route, route.leaf, route.indices.tolist()
        self.transforms = [(fn, steps.tolist()) for fn, steps in route.transforms]
        self.seeder = seeder if route.transforms or route.leaf._runs_user_code else None
        self.rows = reading.Rows(route, chunk) if route.leaf.columnar else None
        self.place = -1
        self.seconds = 0.0  # Spent in the transforms.

    def next(self, step: int) -> Any:
        self.place += 1
        seeder = self.seeder
        return seeder.run(step, self._compute, self.leaf) if seeder else self._compute(False)

    def _compute(self, again: bool) -> Any:
        if self.rows is not None and not again:
            value = self.rows(self.place)
        elif self.route.cuts:
            value = reading.one(self.route, self.place)
        else:
            value = self.leaf._at(self.indices[self.place])
        if self.transforms:
            started = time.perf_counter()
            for fn, steps in self.transforms:
                value = fn(value, steps[self.place])
            self.seconds += time.perf_counter() - started
        return value
