"""Running a job: read its steps as one set of columns, and make batches of those.

The result is called a fetch. Any worker can make any fetch, since it follows from the job alone.
"""

import functools
import itertools
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bagfile.storage import requests_made
from granular.loading.plans import Plan
from granular.loading.read import StepReader
from granular.loading.schedule import Job, PlannedBatches
from granular.loading.seeding import Seeder, restoring
from granular.loading.spec_inference import infer_fields
from granular.ragged import Ragged
from granular.sources.base import Source, blame
from granular.sources.lending import Lender, copy_new_arrays
from granular.sources.order import Steps, edges_of
from granular.sources.transforming import takes_seed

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
    next_job_size: int = 1  # How many batches a job should have, judging by this one.
    core_share: float = 1.0  # How much of a core the work needs. Low if it waits for input.
    requested: bool = False  # Whether this process asked a store for anything meanwhile.
    # In place of `columns`, which are cheaper to send, if the batches take more than slicing.
    batches: list[Any] | None = None
    skipped: dict[int, list[str]] = field(default_factory=dict)  # Each batch's damaged records.
    read_seconds: float = 0.0
    transform_seconds: float = 0.0


class BatchTransform:
    """The user's function of a whole batch, with its seeds."""

    def __init__(self, fn: Callable[..., Any], source: Source, seed_globals: bool) -> None:
        self.fn, self.seed, self.takes_seed = fn, source._first_seed(), takes_seed(fn)
        self.lender = None if all(leaf.fresh for leaf in source._leaves()) else Lender(objects=True)
        self.seeder: Seeder | None = Seeder(self.seed, [fn], seed_globals, "batch globals")

    def __call__(self, batch: Any, step: int, reread: Callable[[], Any]) -> Any:
        """Transform the batch whose first row is from this step."""

        def run(again: bool) -> Any:
            given = reread() if again else batch  # The first run may have changed it in place.
            return self.lender.call(apply, given, _own_lists) if self.lender else apply(given)

        def apply(given: Any) -> Any:
            # No Transform's seed has a 0 in third place, as branches are numbered from 1.
            seed, before = [self.seed, step, 0, 1], dict(given)
            out = self.fn(given, seed=seed) if self.takes_seed else self.fn(given)
            if not isinstance(out, Mapping):
                raise TypeError(f"it must return a dict, but returned {type(out).__name__}.")
            return copy_new_arrays(out, before)

        return self.seeder.run(step, run) if self.seeder else run(False)


class Batcher:
    """Makes the batches of a job. Each worker process has a copy."""

    shift = 0  # How many steps earlier passes took.

    def __init__(
        self,
        source: Source,
        batch: int,
        num_shards: int,
        ragged: Collection[str],
        seeder: Seeder | None,
        plan: Plan | None,
        transform: BatchTransform | None,
        skip_damaged: bool,
    ) -> None:
        self.source, self.batch, self.num_shards = source, batch, num_shards
        self.plan, self.transform = plan, transform
        uneven = {"Pack": plan._packed if plan else (), "ragged=": ragged}
        self.root, self.example_step = infer_fields(source, uneven, seeder, skip_damaged)
        self.spec = plan._spec(self.root) if plan and source._end != 0 else self.root.spec()
        self.reader = StepReader(source, self.root, seeder, skip_damaged)
        self.remote = self.reader.remote
        # What is left to do to each batch as it is delivered.
        self.complete = plan._complete if plan and plan._segments and not transform else None

    @property
    def seeders(self) -> list[Seeder]:
        """The seeders of the datapoints and of the batches, as far as there are any."""
        both = self.reader.seeder, self.transform.seeder if self.transform else None
        return [seeder for seeder in both if seeder]

    def seed_globals(self, wanted: bool) -> None:
        """Switch the seeding of the global generators on or off."""
        for seeder in self.seeders:
            seeder.seeds_globals = wanted

    def stop_seeding(self) -> list[Any]:
        """Leave all generators alone, as threads must. Return those that the user's code holds."""
        held = [generator for seeder in self.seeders for generator, _ in seeder.held]
        self.reader.seeder = None
        if self.transform:
            self.transform.seeder = None
        return held

    def __call__(self, job: Job) -> Fetched:
        """Return a job's batches, or those before a fault."""
        started, requests = time.perf_counter(), requests_made() if self.remote else 0
        steps, edges = job.steps(self.batch, self.source._end)
        fetched, size = self._read(job, steps, edges)
        if self.transform:
            self._transform(self.transform, job, fetched, steps, edges)
            size = max(size, _weigh(fetched.batches))
        seconds = max(time.perf_counter() - started, 1e-6)
        fetched.read_seconds = seconds - fetched.transform_seconds
        fetched.requested = self.remote and requests_made() != requests
        time_allowed = REMOTE_SECONDS if fetched.requested else FETCH_SECONDS
        room = min(4, FETCH_BYTES / max(size, 1), time_allowed / seconds)
        # Under a plan, each batch ahead means keeping the plan for all shards' batches.
        rows = self.num_shards * len(steps) // job.size if self.plan else self.batch
        fetched.next_job_size = max(1, min(int(job.size * room), FETCH_ROWS // max(rows, 1)))
        return fetched

    def _read(self, job: Job, steps: Steps, edges: Steps) -> tuple[Fetched, int]:
        """Return the batches as a batch transform gets them, and about how many bytes they took."""
        routes = self.source._routes(steps, np.arange(len(steps))) if len(steps) else []
        if self.plan and job.planned:
            routes = self.plan._narrow(routes, job.planned)
        table, rows, error, skipped, seconds = self.reader(routes, steps, self.shift)
        count = job.size if error is None else _batch_of(rows, edges)
        fetched = Fetched(table, count, error, transform_seconds=seconds)
        for row, problem in skipped.items():
            fetched.skipped.setdefault(_batch_of(row, edges), []).append(problem)
        if job.planned or self.transform or skipped:
            kept = np.ones(len(steps), bool)
            kept[list(skipped)] = False
            self._make_batches(job, fetched, edges, kept)
        reads_all = not all(route.selections for route in routes)
        stored = self.reader.row_bytes * len(steps) if reads_all else 0
        return fetched, max(_weigh(fetched.batches or fetched.columns), stored)

    def _make_batches(self, job: Job, fetched: Fetched, edges: Steps, kept: Any) -> None:
        """Replace the columns by batches, which may differ in size."""
        table, fetched.columns = fetched.columns, {}
        bounds = edges_of(kept)[edges] if fetched.skipped else edges
        arranged = {}
        if self.plan and job.planned and fetched.count:
            planned = job.planned.part(0, fetched.count)
            if fetched.skipped:
                whole = planned.whole.keeping(kept[: edges[fetched.count]])
                planned = planned._replace(whole=whole)
            arranged = self._arrange(self.plan, table, planned, bounds, fetched)
        rows = itertools.pairwise(bounds[: fetched.count + 1].tolist())
        rest = {key: column for key, column in table.items() if key not in arranged}
        keys = dict.fromkeys(table)  # So that they keep their order.
        fetched.batches = [
            keys | _rows_of(rest, slice(*each)) if rest else {**keys} for each in rows
        ]
        for key, parts in arranged.items():
            for batch, part in zip(fetched.batches, parts, strict=True):
                batch[key] = part

    def _arrange(
        self, plan: Plan, table: Any, planned: PlannedBatches, bounds: Steps, fetched: Fetched
    ) -> dict[Any, list[Any]]:
        """Have the plan arrange all batches at once, up to any that it finds a fault in."""
        table = _rows_of(table, slice(bounds[fetched.count]))
        if fault := plan._fault(table, planned.whole, self.root):
            fetched.count, fetched.error = _batch_of(fault[0], bounds), fault[1]
            table = _rows_of(table, slice(bounds[fetched.count]))
        return (
            plan._arrange(table, planned.part(0, fetched.count), self.root) if fetched.count else {}
        )

    def _transform(
        self, transform: BatchTransform, job: Job, fetched: Fetched, steps: Steps, edges: Steps
    ) -> None:
        started, batches = time.perf_counter(), fetched.batches or []
        with restoring(transform.seeder):
            for number, batch in enumerate(batches):
                empty = edges[number] == edges[number + 1]
                step = (self.source._end or 0) if empty else int(steps[edges[number]])
                reread = functools.partial(self._reread, job, number)
                try:
                    batches[number] = transform(self._whole(batch), step + self.shift, reread)
                except Exception as cause:
                    culprit = "batch_transform failed on the batch that starts"
                    fetched.count, fetched.error = number, blame(cause, step, culprit)
                    break
        del batches[fetched.count :]
        fetched.transform_seconds += time.perf_counter() - started

    def _reread(self, job: Job, number: int) -> Any:
        """Return one of a job's batches as the batch transform gets it."""
        single = job.single(number)
        fetched, _ = self._read(single, *single.steps(self.batch, self.source._end))
        if not fetched.batches:
            raise fetched.error or ValueError("The job has no batch.")
        return self._whole(fetched.batches[0])

    def _whole(self, batch: dict[Any, Any]) -> dict[Any, Any]:
        return self.plan._complete(batch) if self.plan and self.plan._segments else batch


def _own_lists(column: Any, lend: Callable[[Any], Any]) -> Any:
    """Copy the objects in a batch's lists, which may be those of the user's data."""
    if type(column) is dict:
        return {key: _own_lists(inner, lend) for key, inner in column.items()}
    return lend(column) if type(column) is list else column


def _batch_of(row: int, edges: Steps) -> int:
    return int(edges.searchsorted(row, "right")) - 1


def split_columns(columns: dict[Any, Any], size: int, count: int) -> list[dict[Any, Any]]:
    """Cut columns into `count` batches of `size` rows, which do not overlap."""
    batches: list[dict[Any, Any]] = [{} for _ in range(count)]
    starts = range(0, count * size, size)
    for key, column in columns.items():
        parts: Any
        if type(column) is dict:
            parts = split_columns(column, size, count)
        elif isinstance(column, Ragged):
            parts = column._split(size, count)
        else:
            parts = [column[start : start + size] for start in starts]
        for batch, part in zip(batches, parts, strict=True):
            batch[key] = part
    return batches


def _rows_of(columns: dict[Any, Any], rows: slice) -> dict[Any, Any]:
    return {
        key: _rows_of(column, rows) if type(column) is dict else column[rows]
        for key, column in columns.items()
    }


def _weigh(column: Any) -> int:
    """Estimate the bytes that a column holds, from a sample if it is a list."""
    if isinstance(column, np.ndarray):
        return column.nbytes
    if isinstance(column, Ragged):
        return column.values.nbytes + column.shapes.nbytes
    if isinstance(column, dict):
        return sum(map(_weigh, column.values()))
    if isinstance(column, list | tuple) and column:
        sample = column[:: -(-len(column) // 8)]
        return sum(map(_weigh, sample)) * len(column) // len(sample)
    return 32 + (len(column) if isinstance(column, str | bytes) else 0)
