"""Where a schedule's jobs run: inside `next()`, or ahead of it on threads or in processes."""

import copy
import functools
import sys
import time
import traceback
from collections import deque
from typing import Any, Literal, get_args

from granular.loading.batching import Batcher, Fetched
from granular.loading.schedule import Job, Schedule
from granular.loading.seeding import digest, draws_from_globals, on_main_thread, restoring
from granular.workers import Future, Pool, SendError, StartError, WorkerDiedError, cores
from granular.workers.messages import ATTEMPTS, PortableError

Executor = Literal["auto", "inline", "thread", "process"]

STORE_THREADS = 4  # So many threads start at once if they will wait for a store.
QUIET_FETCHES = 64  # After so many in a row from the disk cache, threads are not worth having.


class Prefetcher:
    """Delivers consecutive fetches of a schedule, in order.

    It starts a worker for each core, and adds more, up to `workers`, only while the consumer waits
    for workers that are themselves waiting for input.
    """

    def __init__(
        self,
        batcher: Batcher,
        schedule: Schedule,
        executor: Executor,
        workers: int,
        prefetch: int,
        context: Any,
        seed_globals: bool,
    ) -> None:
        self.batcher, self.schedule = batcher, schedule
        self.executor = _choose(executor, batcher, workers)
        self._most_workers, self._prefetch, self._context = workers, prefetch, context
        schedule.reads_ahead = batcher.remote and self.executor != "inline"
        # Threads that only help with requests stop once the disk cache has answered so many more
        # fetches, and start again at the next request. None if they never stop.
        self._until_quiet: int | None = None
        if executor == "auto" and self.executor == "thread":
            readers = batcher.reader.datasets
            if all(reader.quick_once_cached or not reader.releases_gil for reader in readers):
                self._until_quiet = 0
        self._pool: Pool[Job, Fetched] | None = None
        self._pending: deque[Future[Job, Fetched]] = deque()
        self.closed = False
        self._cores = 1
        self._submitted = 0  # The position after the pending jobs.
        self._job_size = 1  # How many batches the next job should have.
        self._singly_until = 0  # Jobs before this position have one batch, as workers died there.
        self._seeds_globals = seed_globals and bool(batcher.seeders)
        self._probed = False  # Whether the user's code is known to leave the globals alone.
        self._watched: list[tuple[Any, int]] = []  # Generators that threads must not move.
        batcher.seed_globals(self._seeds_globals)
        if self.executor == "thread":
            if self._seeds_globals:
                self._do_without_globals(0)
            self._watched = [(held, digest(held)) for held in batcher.stop_seeding()]

    @property
    def workers(self) -> int:
        """How many threads or processes are at work."""
        return self._pool.size if self._pool else 0

    def start(self, position: int) -> None:
        """Get ready to fetch from a position, unless workers are fetching already."""
        if self.closed:
            raise ValueError("The loader is closed. Make a new one, and load() this one's save().")
        if self.executor == "inline":
            if self._seeds_globals and on_main_thread():
                self.batcher.seed_globals(True)
            elif self._seeds_globals:
                self._do_without_globals(position)
            return
        running = self._pool and self._pool.running
        if not running and self._until_quiet != 0 and self.schedule.remaining(position, 1):
            self._pool, self._cores = self._new_pool(), cores()
            try:
                self.seek(position)
            except BaseException:
                self.stop()
                raise

    def fetch(self, position: int) -> Fetched | None:
        """Return one or more batches from where the last fetch ended, or None at the end."""
        self.start(position)
        pool, schedule = self._pool, self.schedule
        size = schedule.remaining(position, 1 if pool else self._job_size)
        if not size:
            return None
        fetched = self._collect(pool) if pool else self.batcher(schedule.job(position, size))
        self._job_size = fetched.next_job_size
        if any(digest(generator) != before for generator, before in self._watched):
            raise ValueError(
                "Something draws from a random generator that the source holds. Threads cannot "
                "seed it, so other ranks and resumed runs would repeat its numbers. Use the seed "
                "that Transform passes, or another executor."
            )
        if self._until_quiet is not None and fetched.error is None:
            left = max(self._until_quiet - 1, 0)
            self._until_quiet = QUIET_FETCHES if fetched.requested else left
            if self._until_quiet:
                self.start(position + fetched.count * schedule.stride)
            elif pool:
                self.stop()
        return fetched

    def seek(self, position: int) -> None:
        """Drop what was fetched ahead, and have any workers go on from a position."""
        self._pending, self._submitted = deque(), position
        self._job_size, self._singly_until = 1, 0
        if (pool := self._pool) and pool.running:
            waits_for_store = self.batcher.remote and self.executor == "thread"
            self._grow(pool, max(self._cores, STORE_THREADS) if waits_for_store else self._cores)
            self._submit(pool)

    def stop(self) -> None:
        """End the workers, until the next `start`."""
        pool, self._pool, self._pending, self._job_size = self._pool, None, deque(), 1
        if pool:
            pool.close()

    def __getstate__(self) -> dict[str, Any]:
        idle = {"_pool": None, "_pending": deque[Any]()}
        return vars(self) | idle | {"schedule": copy.copy(self.schedule)}

    def _new_pool(self) -> Pool[Job, Fetched]:
        if self.executor == "thread":
            return Pool(functools.partial(_timed, self.batcher), "loader")
        work, transform = functools.partial(_in_process, self.batcher), self.batcher.transform
        code = self.batcher.source._user_code() + ([transform.fn] if transform else [])
        try:
            return Pool(work, "loader", processes=True, user_code=code, context=self._context)
        except SendError as error:
            raise TypeError(
                f"The source cannot be sent to worker processes: {error}. Create locks, files and "
                "connections where they are used, or pass executor='thread' or executor='inline'."
            ) from error.__cause__

    def _grow(self, pool: Pool[Job, Fetched], size: int) -> None:
        jobs = len(self._pending) + self.schedule.remaining(self._submitted, size)
        pool.grow(min(size, self._most_workers, jobs))

    def _submit(self, pool: Pool[Job, Fetched]) -> None:
        while len(self._pending) < pool.size + self._prefetch:
            most = 1 if self._submitted < self._singly_until else self._job_size
            if not (size := self.schedule.remaining(self._submitted, most)):
                return
            self._pending.append(pool.submit(self.schedule.job(self._submitted, size)))
            self._submitted += size * self.schedule.stride

    def _collect(self, pool: Pool[Job, Fetched]) -> Fetched:
        """Wait for the oldest job, and submit more."""
        pending = self._pending
        job, waited = pending[0].job, not pending[0].done()
        try:
            fetched = pending[0].result()
        except WorkerDiedError as error:
            if job.size == 1:
                raise self._blame_deaths(job, error) from None
            # Take the job's batches one at a time, to deliver those before the one at fault.
            pending.clear()
            self.seek(job.position)
            self._singly_until = job.position + job.size * job.stride
            return self._collect(pool)
        except SendError as error:
            raise TypeError(
                f"A datapoint at or soon after step {job.first_step} cannot be sent from a "
                f"worker process: {error}. Return values that can be pickled, or pass "
                "executor='inline'."
            ) from None
        except StartError as error:
            error.add_note("To run the source in this process instead, pass executor='inline'.")
            raise
        if pending is not self._pending:
            raise ValueError("The loader was closed or moved during next().")
        pending.popleft()
        self._job_size = fetched.next_job_size
        if waited and fetched.core_share < 1 and not pool.starting:
            self._grow(pool, min(2 * pool.size, int(self._cores / fetched.core_share)))
        self._submit(pool)
        return fetched

    def _blame_deaths(self, job: Job, last: WorkerDiedError) -> RuntimeError:
        error = RuntimeError(
            f"A loader worker died {ATTEMPTS} times in a row on the batch that starts at step "
            f"{job.first_step}; the last one {last}. If memory ran out, lower batch or "
            "workers. To debug the source in this process, pass executor='inline'."
        )
        if self._context is not None or sys.platform == "win32":
            error.add_note(
                "With mp=, the script needs an `if __name__ == '__main__':` guard, and a fork can "
                "hang on another library's threads. Try without mp=."
            )
        return error

    def _do_without_globals(self, position: int) -> None:
        """Leave the global generators alone, and refuse the user's code if it draws from them."""
        batcher, schedule = self.batcher, self.schedule
        batcher.seed_globals(False)
        if self._probed or batcher.source._end == 0:
            return

        def probe() -> None:
            if seeder := batcher.reader.seeder:
                with restoring(seeder):
                    batcher.source(batcher.example_step)
            if batcher.transform and schedule.remaining(position, 1):
                batcher(schedule.job(position, 1))

        if draws_from_globals(probe):
            raise ValueError(
                "The source draws from a global random generator, which only the main thread can "
                "seed, so batches would differ between runs. Use the seed that Transform passes, "
                "executor='process', or seed_globals=False."
            )
        self._probed = True


def _choose(executor: Executor, batcher: Batcher, workers: int) -> Executor:
    if executor not in get_args(Executor):
        raise ValueError(
            f"executor must be 'auto', 'inline', 'thread' or 'process', not {executor!r}."
        )
    if executor in ("thread", "process") and not workers:
        raise ValueError(f"executor={executor!r} needs workers to be at least 1.")
    if executor != "auto":
        return executor
    if workers and (batcher.transform or batcher.source._has_user_code()):
        return "process"
    if workers and any(reader.releases_gil for reader in batcher.reader.datasets):
        return "thread"
    return "inline"


def _in_process(batcher: Batcher, job: Job) -> Fetched:
    """Run a job in a worker process, whose tracebacks reach the parent only as text."""
    fetched = _timed(batcher, job, alone=True)
    if fetched.error is not None and (cause := fetched.error.__cause__) is not None:
        trace = "".join(traceback.format_exception(cause)).rstrip()
        error = RuntimeError(f"{fetched.error}\n\nIn the worker process:\n{trace}")
        error.__cause__ = cause
        fetched.error = PortableError(error)
    return fetched


def _timed(batcher: Batcher, job: Job, alone: bool = False) -> Fetched:
    """Run a job, and note whether it mostly waited for something other than a core.

    If it is `alone` in its process, the threads that make its requests count as its own.
    """
    clocks = (time.perf_counter, time.thread_time, time.process_time, _waits)
    before = [clock() for clock in clocks]
    fetched = batcher(job)
    wall, own, total, waits = (clock() - then for clock, then in zip(clocks, before, strict=True))
    own = total if alone and batcher.remote else own
    # If the process was busy, the wait was probably for the GIL, and more threads would not help.
    if wall > max(2 * own, 1.25 * total, 0.002) and waits > 0:
        fetched.core_share = max(own / wall, 0.001)
    return fetched


def _waits() -> float:
    """Return a number that rises if we give up the core more often than it is taken from us."""
    if sys.platform == "win32":
        return time.perf_counter()
    import resource

    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_nvcsw - usage.ru_nivcsw
