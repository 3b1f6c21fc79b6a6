"""Reading any steps of a source into one set of columns: a column at a time, or else by row."""

import time
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from bagfile import CorruptBagError, Records, StoreError
from bagfile.storage import concurrently
from granular.codecs import TypeName
from granular.loading.collate import Dense, Field, Nested, Nullable, Uneven, explain
from granular.loading.seeding import Seeder, restoring
from granular.ragged import Ragged
from granular.sources.base import Route, Source, blame
from granular.sources.order import Steps

# So many stored bytes are read at once for a transform: what fits the processor's cache or, from a
# store, enough for many requests to overlap.
CHUNK_BYTES = 1 << 20
REMOTE_CHUNK_BYTES = 16 << 20


class Columns(NamedTuple):
    """The columns of the first `rows` steps, less the skipped ones, and what stopped the next."""

    columns: dict[Any, Any]
    rows: int
    error: Exception | None
    skipped: dict[int, str]  # What is wrong with each such row.
    transform_seconds: float


class StepReader:
    """Gives the datapoints of some steps as columns of the fields in `root`."""

    def __init__(
        self, source: Source, root: Nested, seeder: Seeder | None, skip_damaged: bool
    ) -> None:
        self.root, self.seeder, self.skip_damaged = root, seeder, skip_damaged
        self.datasets = [leaf.data for leaf in source._leaves() if leaf.columnar]
        self.remote = any(reader.remote for reader in self.datasets)
        self.row_bytes = max((r.size // max(len(r), 1) for r in self.datasets), default=0)

    def __call__(self, routes: list[Route], steps: Steps, shift: int) -> Columns:
        """Read the routes that these steps resolved to, in a pass that follows `shift` steps."""
        try:
            if (columns := self._by_column(routes, len(steps))) is not None:
                return Columns(columns, len(steps), None, {}, 0.0)
            return self._by_row(routes, steps, shift)
        except StoreError as cause:  # Going row by row would only wait out the retries again.
            return Columns({}, 0, blame(cause, int(steps[0])), {}, 0.0)

    def _by_column(self, routes: list[Route], rows: int) -> dict[Any, Any] | None:
        """Return the columns, if no code of the user's has to run and nothing goes wrong."""
        if not routes or any(route.transforms or not route.leaf.columnar for route in routes):
            return None
        fields = self.root.fields

        def take(route: Route) -> dict[str, Any]:
            spec = route.leaf.data.spec
            sequences = [key for key in fields if TypeName(spec.get(key, "")).is_sequence]
            ragged = [key for key in fields if isinstance(fields[key], Uneven)]
            even = [key for key in sequences if type(fields[key]) is Dense]
            table = route.take(ragged=ragged + even)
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

    def _by_row(self, routes: list[Route], steps: Steps, shift: int) -> Columns:
        put, finish = self.root.builder(len(steps))
        chunk = (REMOTE_CHUNK_BYTES if self.remote else CHUNK_BYTES) // max(self.row_bytes, 1)
        each = [_RouteRows(route, max(chunk, 1), self.seeder) for route in routes]
        if self.remote:
            stored = [rows for rows in each if rows.leaf.columnar and rows.leaf.remote]
            concurrently(_RouteRows.read_chunk, stored)
        by_row: list[Any] = [None] * len(steps)
        for rows in each:
            for row in rows.route.rows.tolist():
                by_row[row] = rows
        filled, error, skipped = 0, None, {}
        with restoring(self.seeder):
            for row, step in enumerate(steps.tolist()):
                try:
                    put(filled, by_row[row].next(step + shift))
                    filled += 1
                except Exception as cause:
                    if not (self.skip_damaged and isinstance(cause, CorruptBagError)):
                        error = explain(cause, step)
                        break
                    skipped[row] = f"step {step}: {cause}"
        seconds = sum(rows.seconds for rows in each)
        return Columns(finish(filled), filled + len(skipped), error, skipped, seconds)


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
    if fit and isinstance(columns[0], Ragged):
        return _reordered(columns, np.concatenate([route.rows for route in routes]).argsort())
    values: list[Any] = [None] * rows
    for route, column in zip(routes, columns, strict=True):
        for row, value in zip(route.rows.tolist(), column, strict=True):
            values[row] = value
    if fit:
        return values
    put, finish = field.builder(rows)
    for row, value in enumerate(values):
        put(row, value)
    return finish(rows)


def _reordered(columns: list[Ragged], order: Steps) -> Ragged:
    """Return the rows of several columns of one dtype and rank, in an order."""
    dtype, shapes = columns[0].dtype, np.concatenate([column.shapes for column in columns])
    parts = [np.ascontiguousarray(column.values).view(np.uint8) for column in columns]
    sizes = shapes.prod(1) * dtype.itemsize
    rows = Records(np.concatenate([*parts, np.zeros(8, np.uint8)]), sizes.cumsum() - sizes, sizes)
    return Ragged(rows[order].join().view(dtype), shapes[order])


class _RouteRows:
    """Gives a route's datapoints one after another, with its transforms applied.

    A columnar leaf is read with one `take` for each chunk of items. The datapoints are those that
    `Route.read` would give, down to the types.
    """

    def __init__(self, route: Route, chunk: int, seeder: Seeder | None) -> None:
        self.route, self.leaf, self.indices = route, route.leaf, route.indices.tolist()
        self.transforms = [(fn, steps.tolist()) for fn, steps in route.transforms]
        self.seeder = seeder if route.transforms or route.leaf._runs_user_code else None
        self.place = -1
        self.seconds = 0.0  # Spent in the transforms.
        self.chunk = chunk
        self.chunk_stop = 0 if route.leaf.columnar else None  # Where the next chunk starts.
        self.table: dict[str, Any] = {}  # The chunk's columns, unless it could not be read.
        self.values: Iterator[tuple[Any, ...]] = iter(())

    def next(self, step: int) -> Any:
        self.place += 1
        seeder = self.seeder
        return seeder.run(step, self._compute, self.leaf) if seeder else self._compute(False)

    def _compute(self, again: bool) -> Any:
        if self.place == self.chunk_stop and not again:
            self.read_chunk()
        if self.table and not again:
            value = dict(zip(self.table, next(self.values), strict=True))
        elif self.route.selections:
            value = self.route.read(self.place)
        else:
            value = self.leaf._at(self.indices[self.place])
        if self.transforms:
            started = time.perf_counter()
            for fn, steps in self.transforms:
                value = fn(value, steps[self.place])
            self.seconds += time.perf_counter() - started
        return value

    def read_chunk(self) -> None:
        start, self.table = self.chunk_stop or 0, {}
        size = min(self.chunk, len(self.indices) - start)
        while size:
            self.chunk_stop = start + size
            try:
                self.table = self._take(slice(start, self.chunk_stop))
                break
            except StoreError:
                raise
            except Exception:
                # Single reads will raise at the record at fault. A store's are slow, so first try
                # to get closer to it.
                size = size // 4 if self.leaf.remote else 0
        self.values = zip(*self.table.values(), strict=True)

    def _take(self, part: slice) -> dict[str, Any]:
        """Return a chunk's columns, with items of the types that single reads give."""
        table, types = self.route.take(part), self.leaf.types
        flat = [key for key, x in table.items() if isinstance(x, np.ndarray) and x.ndim == 1]
        if any(key not in types for key in flat):
            point = self.route.read(part.start)
            types.update({key: type(point[key]) for key in flat})
        for key in flat:
            column = table[key]
            if issubclass(types[key], np.ndarray):
                table[key] = [column[row, ...] for row in range(len(column))]
            elif not issubclass(types[key], np.generic):
                table[key] = column.tolist()
        return table
