"""The loader's unit of work: read a run of batches, as one set of columns."""

import contextlib
import itertools
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bagfile import CorruptBagError, StoreError
from bagfile.columns import concurrently, requests_made
from granular.loading import collate, reading
from granular.loading.chain import Leaf, Route, Source, blame
from granular.loading.collate import Dense, Drift, Field, Nested, Uneven
from granular.loading.course import Job, Planned
from granular.loading.order import Steps
from granular.loading.plans import Plan
from granular.loading.seeding import Seeder, restoring
from granular.loading.signatures import takes_seed
from granular.ragged import Ragged

# A fetch grows until it meets one of these. Past them it gains little, falls out of the
# processor's cache, and makes the wait for some batches much longer than for others.
FETCH_BYTES = 4 << 20
FETCH_ROWS = 16384
FETCH_SECONDS = 0.02
# From a store, a fetch takes a few round trips however small it is, and a large one overlaps more.
REMOTE_BYTES = 16 << 20
REMOTE_SECONDS = 0.4

LOOK_AHEAD = 256  # How many steps to search for the type of a list that starts empty.


@dataclass
class Fetched:
    """The columns of `count` batches, and what stopped the next one, if anything did."""

    columns: dict[Any, Any]
    count: int
    error: BaseException | None = None
    advice: int = 1  # How many batches a fetch should have, judging by this one.
    load: float = 1.0  # The share of a core that the work needs. Low if it waits for input.
    requested: bool = False  # Whether this process asked a store for anything meanwhile.
    batches: list[Any] | None = None  # In place of `columns`, if they take more than slicing.
    skipped: dict[int, list[str]] = field(default_factory=dict)  # Each batch's damaged records.
    read_seconds: float = 0.0
    transform_seconds: float = 0.0


class BatchTransform:
    """The user's function of a whole batch, with its seeds."""

    def __init__(self, fn: Callable[..., Any], seed: int, seed_globals: bool) -> None:
        self.fn, self.seed, self.takes_seed = fn, seed, takes_seed(fn)
        self.seeder = Seeder(seed, "batch globals") if seed_globals else None

    def __call__(self, batch: dict[Any, Any], step: int) -> Any:
        """Transform the batch whose first row is from this step."""
        # No Transform's seed has a 0 in third place, as branches are numbered from 1.
        out = self.fn(batch, seed=[self.seed, step, 0, 1]) if self.takes_seed else self.fn(batch)
        if not isinstance(out, Mapping):
            raise TypeError(f"it must return a dict, but returned {type(out).__name__}.")
        return out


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
        plan: Plan | None,
        transform: BatchTransform | None,
        skip: bool,
    ) -> None:
        self.source = source
        self.batch, self.offset, self.num_shards = batch, shard_id * batch, num_shards
        self.ragged = (*ragged, *(plan._packed if plan else ()))
        self.seeder, self.plan, self.transform, self.skip = seeder, plan, transform, skip
        self.readers = [s.data for s in source._walk() if isinstance(s, Leaf) and s.columnar]
        self.remote = any(reader._remote for reader in self.readers)
        self.stored = max((r.size // max(len(r), 1) for r in self.readers), default=0)
        self.first = 0  # The step that the spec comes from.
        self.root = self._infer()
        self.spec = plan._spec(self.root) if plan and source._end != 0 else self.root.spec()

    def __call__(self, job: Job) -> Fetched:
        """Return a job's batches, or those before a fault."""
        started, requests = time.perf_counter(), requests_made()
        steps, edges = self._steps(job)
        routes = self.source._routes(steps, np.arange(len(steps))) if len(steps) else []
        try:
            fetched = self._read(job, routes, steps, edges)
        except StoreError as cause:  # Going row by row would only wait out the retries again.
            return Fetched({}, 0, blame(cause, int(steps[0])))
        stored = 0 if all(route.cuts for route in routes) else self.stored * len(steps)
        size = max(collate.weigh(fetched.batches or fetched.columns), stored, 1)
        if self.transform:
            self._transform(self.transform, job, fetched, steps, edges)
            size = max(size, collate.weigh(fetched.batches))
        seconds = max(time.perf_counter() - started, 1e-6)
        fetched.read_seconds = seconds - fetched.transform_seconds
        room = min(4, FETCH_BYTES / size, FETCH_SECONDS / seconds)
        fetched.requested = self.remote and requests_made() != requests
        if fetched.requested:
            room = min(4, FETCH_BYTES / size, REMOTE_SECONDS / seconds)
        # Under a plan, each batch ahead means keeping the plan for all shards' batches.
        rows = self.num_shards * len(steps) // job.size if self.plan else self.batch
        fetched.advice = max(1, min(int(job.size * room), FETCH_ROWS // max(rows, 1)))
        return fetched

    def _steps(self, job: Job) -> tuple[Steps, Steps]:
        """Return a job's steps, and where among them each batch starts and the last one stops."""
        if job.planned is not None:
            parts = [planned.steps for planned in job.planned]
            return np.concatenate(parts), np.cumsum([0, *map(len, parts)])
        starts = job.position + self.offset + job.stride * np.arange(job.size, dtype=np.int64)
        steps = (starts[:, None] + np.arange(self.batch)).ravel()
        if self.source._end is not None and int(steps[-1]) >= self.source._end:
            steps = steps[steps < self.source._end]
        return steps, np.minimum(np.arange(job.size + 1) * self.batch, len(steps))

    def _read(self, job: Job, routes: list[Route], steps: Steps, edges: Steps) -> Fetched:
        kept = np.ones(len(steps), bool)
        if (columns := self._by_column(routes, len(steps))) is not None:
            fetched = Fetched(columns, job.size)
        else:
            fetched = self._by_row(routes, steps, edges, kept)
        if not (self.plan or self.transform or fetched.skipped):
            return fetched
        columns, fetched.columns, fetched.batches = fetched.columns, {}, []
        bounds = np.concatenate([[0], kept.cumsum()])[edges] if fetched.skipped else edges
        for number, rows in enumerate(itertools.pairwise(bounds[: fetched.count + 1].tolist())):
            batch = collate.rows_of(columns, slice(*rows))
            if self.plan and job.planned:
                planned = job.planned[number]
                if number in fetched.skipped:
                    planned = _without(planned, kept[edges[number] : edges[number + 1]])
                try:
                    batch = self.plan._finish(batch, *planned, self.root)
                except ValueError as error:
                    fetched.count, fetched.error = number, error
                    break
            fetched.batches.append(batch)
        return fetched

    def _transform(
        self, transform: BatchTransform, job: Job, fetched: Fetched, steps: Steps, edges: Steps
    ) -> None:
        started, batches = time.perf_counter(), fetched.batches or []

        def run(again: bool) -> Any:
            # The first run may have changed the batch in place.
            return transform(self.plain([*job.singly()][number]) if again else batch, step)

        with restoring() if transform.seeder else contextlib.nullcontext():
            for number, batch in enumerate(batches):  # noqa: B007
                empty = edges[number] == edges[number + 1]
                step = (self.source._end or 0) if empty else int(steps[edges[number]])
                try:
                    seeder = transform.seeder
                    batches[number] = seeder.run(step, run) if seeder else run(False)
                except Exception as cause:
                    fetched.count, fetched.error = number, _blame_batch(cause, step)
                    break
        del batches[fetched.count :]
        fetched.transform_seconds += time.perf_counter() - started

    def plain(self, job: Job) -> Any:
        """Return a job's one batch as the batch transform gets it."""
        steps, edges = self._steps(job)
        routes = self.source._routes(steps, np.arange(len(steps))) if len(steps) else []
        fetched = self._read(job, routes, steps, edges)
        if not fetched.batches:
            raise fetched.error or ValueError("The job has no batch.")
        return fetched.batches[0]

    def _by_column(self, routes: list[Route], rows: int) -> dict[Any, Any] | None:
        if not routes or any(route.transforms or not route.leaf.columnar for route in routes):
            return None
        fields = self.root.fields

        def take(route: Route) -> dict[str, Any]:
            spec = route.leaf.data.spec
            sequences = [key for key in fields if spec[key].endswith("[]")]
            ragged = [key for key in fields if key in self.ragged]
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

    def _by_row(self, routes: list[Route], steps: Steps, edges: Steps, kept: Any) -> Fetched:
        """Read one datapoint after another, and clear `kept` for those that are skipped."""
        put, finish = self.root.builder(len(steps))
        chunk = max(1, (REMOTE_BYTES if self.remote else FETCH_BYTES // 4) // max(self.stored, 1))
        each = [_Walker(route, chunk, self.seeder) for route in routes]
        if self.remote:
            concurrently(reading.Rows.fill, [w.rows for w in each if w.rows and w.leaf.remote])
        walkers: list[Any] = [None] * len(steps)
        for walker in each:
            for row in walker.route.rows.tolist():
                walkers[row] = walker
        fetched, filled = Fetched({}, len(edges) - 1), 0
        with self._guard():
            for row, step in enumerate(steps.tolist()):
                try:
                    put(filled, walkers[row].next(step))
                    filled += 1
                except Exception as cause:
                    number = int(edges.searchsorted(row, "right")) - 1
                    if not self._skips(cause):
                        fetched.count, fetched.error = number, _blame(cause, step)
                        filled = int(kept[: edges[number]].sum())
                        break
                    kept[row] = False
                    fetched.skipped.setdefault(number, []).append(f"step {step}: {cause}")
        fetched.columns = finish(filled)
        fetched.transform_seconds = sum(walker.seconds for walker in each)
        return fetched

    def _skips(self, cause: Exception) -> bool:
        return self.skip and isinstance(cause, CorruptBagError)

    def _guard(self) -> contextlib.AbstractContextManager[None]:
        return restoring() if self.seeder else contextlib.nullcontext()

    def _datapoint(self, step: int) -> Any:
        with self._guard():
            if self.seeder:
                return self.seeder.run(step, lambda _: self.source._at(step))
            return self.source._at(step)

    def _first_datapoint(self) -> Any:
        """Return step 0's datapoint or, if damage is to be skipped, an early one that is sound."""
        while True:
            try:
                return self._datapoint(self.first)
            except Exception as cause:
                # Damage comes in runs, so take ever longer strides.
                step = self.first + 1 + self.first // 16
                if not self._skips(cause) or step >= min(self.source._end or 2**32, 2**32):
                    raise
                self.first = step

    def _infer(self) -> Nested:
        end = self.source._end
        if end == 0:
            return Nested("", {})
        try:
            example = self._first_datapoint()
            if not isinstance(example, Mapping):
                raise Drift(
                    "",
                    f"is of type {type(example).__name__}, but the Loader needs a dict. "
                    "Wrap the source: Transform(source, lambda value: {'key': value}).",
                )
            for step in range(self.first + 1, min(self.first + LOOK_AHEAD, end or 2**62)):
                if not collate.has_gaps(example):
                    break
                try:
                    example = collate.fill_gaps(example, self._datapoint(step))
                except StoreError:  # The spec must not depend on the network.
                    raise
                except Exception:  # It is reported when its turn comes.
                    continue
            unsigned = {
                key
                for reader in self.readers
                for key, kind in reader.spec.items()
                if kind in ("u64", "u64[]")
            }
            specs = [item for reader in self.readers for item in reader.spec.items()]
            optional = {key for key, kind in specs if "?" in kind and key not in self.ragged}
            fields = {
                key: collate.Nullable(key)
                if key in optional
                else collate.infer(value, self.ragged, unsigned, str(key))
                for key, value in example.items()
            }
        except Exception as cause:
            error = _blame(cause, self.first)
            raise error from error.__cause__
        root = Nested("", fields)
        known = collate.names(root)
        if unknown := [name for name in self.ragged if name not in known]:
            owner = "Pack" if self.plan and unknown[0] in self.plan._packed else "ragged="
            raise ValueError(f"{owner} names {unknown}, but the datapoints have the keys {known}.")
        return root


def _blame(cause: Exception, step: int) -> Exception:
    return cause.at(step) if isinstance(cause, Drift) else blame(cause, step)


def _blame_batch(cause: Exception, step: int) -> Exception:
    error = RuntimeError(
        f"batch_transform failed on the batch that starts at step {step}: "
        f"{type(cause).__name__}: {cause}"
    )
    error.__cause__ = cause
    return error


def _without(planned: Planned, kept: Any) -> Planned:
    """Return what is left of a planned batch after some examples were skipped."""
    groups = np.arange(len(planned.counts)).repeat(planned.counts)
    counts = np.bincount(groups[kept], minlength=len(planned.counts)).astype(np.int64)
    return Planned(planned.steps[kept], planned.lengths[kept], counts)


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
        return self.seeder.run(step, self._compute) if self.seeder else self._compute(False)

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


def measured(fetcher: Fetcher, job: Job, alone: bool = False) -> Fetched:
    """Fetch, and note whether the work mostly waited for something other than a core.

    If this is `alone` in its process, the threads that make its requests count as its own.
    """
    clocks = (time.perf_counter, time.thread_time, time.process_time, _waits)
    before = [clock() for clock in clocks]
    fetched = fetcher(job)
    wall, own, total, waits = (clock() - then for clock, then in zip(clocks, before, strict=True))
    own = total if alone and fetcher.remote else own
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
