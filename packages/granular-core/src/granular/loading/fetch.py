"""The loader's unit of work: read a run of batches, as one set of columns."""

import contextlib
import copy
import itertools
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np

from bagfile.columns import requests_made
from granular.loading import columns
from granular.loading.chain import Source
from granular.loading.copies import Guard, renew
from granular.loading.course import Job, Planned
from granular.loading.gather import Gatherer
from granular.loading.inference import infer, names
from granular.loading.order import Steps
from granular.loading.plans import Plan
from granular.loading.seeding import Seeder
from granular.loading.signatures import takes_seed

# A fetch grows until it meets one of these. Past them it gains little, falls out of the
# processor's cache, and makes the wait for some batches much longer than for others.
FETCH_BYTES = 4 << 20
FETCH_ROWS = 16384
FETCH_SECONDS = 0.02
# From a store, a fetch takes a few round trips however small it is, and a large one overlaps more.
REMOTE_SECONDS = 0.4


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
        self.guard = Guard(objects=True)
        self.seeder: Seeder | None = Seeder(seed, [fn], seed_globals, "batch globals")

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
        self.plan, self.transform = plan, transform
        packed = plan._packed if plan else ()
        self.root, self.first = infer(source, (*ragged, *packed), seeder, skip)
        self.spec: dict[Any, Any] = {}
        if source._end != 0:
            known = names(self.root)
            for owner, keys in ("Pack", packed), ("ragged=", ragged):
                if unknown := [key for key in keys if key not in known]:
                    raise ValueError(
                        f"{owner} names {unknown}, but the datapoints have the keys {known}."
                    )
            self.spec = plan._spec(self.root) if plan else self.root.spec()
        self.gather = Gatherer(source, self.root, seeder, skip)
        self.remote = self.gather.remote
        self.fresh = all(leaf.fresh for leaf in source._leaves())

    @property
    def code(self) -> list[Any]:
        """What of the user's makes the batches."""
        return self.source._user_code() + ([self.transform.fn] if self.transform else [])

    @property
    def seeders(self) -> list[Seeder]:
        """Those of the datapoints and of the batches."""
        both = self.gather.seeder, self.transform.seeder if self.transform else None
        return [seeder for seeder in both if seeder]

    def in_pass(self, source: Source, shift: int) -> Self:
        """Return a fetcher for the source of a pass that follows so many steps."""
        later = copy.copy(self)
        later.source, later.gather = source, copy.copy(self.gather)
        later.gather.shift = shift
        return later

    def __call__(self, job: Job) -> Fetched:
        """Return a job's batches, or those before a fault."""
        started, requests = time.perf_counter(), requests_made()
        steps, edges = self._steps(job)
        fetched, size = self._read(job, steps, edges)
        if self.transform:
            self._transform(self.transform, job, fetched, steps, edges)
            size = max(size, columns.weigh(fetched.batches))
        seconds = max(time.perf_counter() - started, 1e-6)
        fetched.read_seconds = seconds - fetched.transform_seconds
        fetched.requested = self.remote and requests_made() != requests
        time_allowed = REMOTE_SECONDS if fetched.requested else FETCH_SECONDS
        room = min(4, FETCH_BYTES / max(size, 1), time_allowed / seconds)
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

    def _read(self, job: Job, steps: Steps, edges: Steps) -> tuple[Fetched, int]:
        """Return the batches as a batch transform gets them, and about how many bytes they took."""
        routes = self.source._routes(steps, np.arange(len(steps))) if len(steps) else []
        table, rows, error, skipped, seconds = self.gather(routes, steps)
        count = job.size if error is None else _batch_of(rows, edges)
        fetched = Fetched(table, count, error, transform_seconds=seconds)
        for row, problem in skipped.items():
            fetched.skipped.setdefault(_batch_of(row, edges), []).append(problem)
        if self.plan or self.transform or skipped:
            kept = np.ones(len(steps), bool)
            kept[list(skipped)] = False
            self._cut(job, fetched, edges, kept)
        stored = 0 if all(route.cuts for route in routes) else self.gather.row_bytes * len(steps)
        return fetched, max(columns.weigh(fetched.batches or fetched.columns), stored)

    def _cut(self, job: Job, fetched: Fetched, edges: Steps, kept: Any) -> None:
        """Replace the columns by batches, which may differ in size."""
        table, fetched.columns, fetched.batches = fetched.columns, {}, []
        bounds = np.concatenate([[0], kept.cumsum()])[edges] if fetched.skipped else edges
        for number, rows in enumerate(itertools.pairwise(bounds[: fetched.count + 1].tolist())):
            batch = columns.rows_of(table, slice(*rows))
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

    def _transform(
        self, transform: BatchTransform, job: Job, fetched: Fetched, steps: Steps, edges: Steps
    ) -> None:
        started, batches = time.perf_counter(), fetched.batches or []

        def run(again: bool) -> Any:
            # The first run may have changed the batch in place.
            given = self._reread(job, number) if again else batch
            return apply(given) if self.fresh else transform.guard.call(apply, given, _own_lists)

        def apply(given: Any) -> Any:
            mine = dict(given)
            return renew(transform(given, step + shift), mine)

        shift, seeder = self.gather.shift, transform.seeder
        with seeder.restoring() if seeder else contextlib.nullcontext():
            for number, batch in enumerate(batches):  # noqa: B007
                empty = edges[number] == edges[number + 1]
                step = (self.source._end or 0) if empty else int(steps[edges[number]])
                try:
                    batches[number] = seeder.run(step + shift, run) if seeder else run(False)
                except Exception as cause:
                    fetched.count, fetched.error = number, _blame_batch(cause, step)
                    break
        del batches[fetched.count :]
        fetched.transform_seconds += time.perf_counter() - started

    def _reread(self, job: Job, number: int) -> Any:
        """Return one of a job's batches as the batch transform gets it."""
        single = [*job.singly()][number]
        fetched, _ = self._read(single, *self._steps(single))
        if not fetched.batches:
            raise fetched.error or ValueError("The job has no batch.")
        return fetched.batches[0]


def _own_lists(column: Any, lend: Callable[[Any], Any]) -> Any:
    """Copy the objects in a batch's lists, which may be those of the user's data."""
    if type(column) is dict:
        return {key: _own_lists(inner, lend) for key, inner in column.items()}
    return lend(column) if type(column) is list else column


def _batch_of(row: int, edges: Steps) -> int:
    return int(edges.searchsorted(row, "right")) - 1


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
