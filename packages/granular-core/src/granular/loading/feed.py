"""The batches that a loader has ready, and the workers that it starts and stops to get more."""

import copy
import logging
import threading
import time
import warnings
from collections import deque
from typing import TYPE_CHECKING, Any, Literal, get_args

from granular.loading.columns import split
from granular.loading.course import Course
from granular.loading.fetch import Fetched, Fetcher
from granular.loading.seeding import draws_from_globals

if TYPE_CHECKING:
    from granular.loading.pool import Pool

Executor = Literal["auto", "inline", "thread", "process"]

QUIET_FETCHES = 64  # After so many in a row from the disk cache, threads are not worth having.


class Feed:
    """Delivers a fetcher's batches along a course, one at a time."""

    def __init__(
        self,
        fetcher: Fetcher,
        course: Course,
        executor: Executor,
        workers: int,
        prefetch: int,
        context: Any,
    ) -> None:
        self.fetcher, self.course = fetcher, course
        self.executor = _choose(executor, fetcher, workers)
        self._workers, self._prefetch, self._context = workers, prefetch, context
        course.background = fetcher.remote and self.executor != "inline"
        # How many more fetches must need no request before the threads rest, if they ever do.
        self._until_quiet: int | None = None
        if executor == "auto" and self.executor == "thread":
            readers = fetcher.gather.readers
            if all(reader._quick_once_cached or not reader.releases_gil for reader in readers):
                self._until_quiet = 0
        self._warned = False
        if fetcher.gather.seeder:
            self._check_thread(stacklevel=4)  # Whatever the executor, step 0 was computed here.
        self._seeds = bool(
            fetcher.gather.seeder or (fetcher.transform and fetcher.transform.seeder)
        )
        if self.executor == "thread" and self._seeds:
            self._stop_seeding()
        self.position = 0
        self._count = 1  # How many batches the next inline fetch should have.
        self._ready: deque[dict[Any, Any]] = deque()
        self._damage: dict[int, list[str]] = {}  # What each ready batch lacks, by its position.
        self._error: BaseException | None = None
        self._pool: Pool | None = None
        self._closed = self._finished = False
        self._batches = self._skipped = 0
        self._seconds = dict.fromkeys(("startup", "wait", "read", "transform"), 0.0)
        self._first_time = self._last_time = 0.0  # When those two batches were delivered.

    def seek(self, position: int) -> None:
        """Drop what is ready, and go on from a position that the course has returned."""
        self._clear()
        self.position, self._finished = position, False
        if self._pool is not None and self._pool.running:
            self._pool.seek(position)

    def warm_up(self) -> None:
        """Start the workers ahead of the next batch."""
        if self._finished:
            warnings.warn(
                "This loader has reached its end. For another pass, set loader.consumed = 0.",
                stacklevel=3,
            )
        elif not self._ready and self._error is None:
            self._start()

    def next(self) -> dict[Any, Any]:
        """Return the batch at `position`, and move past it."""
        position = self.position
        try:
            if not self._ready:
                self._wait()
            if self._damage:
                self._report(self._damage.pop(position, []))
            self._last_time = time.perf_counter()
            self._batches += 1
            self.position = position + self.course.stride
            return self._ready.popleft()
        except BaseException:
            # Also for Ctrl-C at any point: the next call starts afresh at the same step.
            self.position = position
            self._stop()
            raise

    def stats(self) -> dict[str, float]:
        """Return what `Loader.stats` does."""
        elapsed = self._last_time - self._first_time
        return {
            "batches": self._batches,
            "skipped": self._skipped,
            "workers": len(self._pool.crew.threads) if self._pool else 0,
            "wait_share": min(1.0, self._seconds["wait"] / elapsed) if elapsed > 0 else 0.0,
            **{f"{name}_seconds": seconds for name, seconds in self._seconds.items()},
            "plan_seconds": self.course.seconds,
        }

    def close(self) -> None:
        """Stop the workers for good."""
        self._closed = True
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        # A method used as a transform takes its owner's loaders along to the workers.
        idle: dict[str, Any] = {"_pool": None, "_ready": deque(), "_damage": {}, "_error": None}
        return vars(self) | idle | {"course": copy.copy(self.course), "_seconds": {**self._seconds}}

    def _wait(self) -> None:
        started = time.perf_counter()
        while not self._ready:
            self._refill()
        now = time.perf_counter()
        self._seconds["wait" if self._batches else "startup"] += now - started
        if not self._batches:
            self._first_time = now

    def _report(self, damage: list[str]) -> None:
        for problem in damage:
            self._skipped += 1
            if self._skipped <= 10 or self._skipped.bit_count() == 1:  # Or the log would flood.
                logging.getLogger("granular").warning(
                    "Skipped a damaged datapoint (%d so far), at %s", self._skipped, problem
                )

    def _refill(self) -> None:
        if self._error is not None:
            raise self._error
        course, position = self.course, self.position
        course.forget(position)
        self._start()
        count = course.remaining(position, 1 if self._pool else self._count)
        if not count:
            if course.error is not None:
                raise course.error
            self._finished = True
            raise StopIteration
        if self.executor == "inline" and self._seeds:
            self._check_thread(stacklevel=6)
        results = self._pool.next() if self._pool else [self.fetcher(course.job(position, count))]
        for fetched in results:
            self._accept(fetched)
        if self._until_quiet == 0:
            self._close_pool()
        elif self._until_quiet and self._error is None:
            self._start()

    def _accept(self, fetched: Fetched) -> None:
        for number, damage in fetched.skipped.items():
            self._damage[self.position + (len(self._ready) + number) * self.course.stride] = damage
        if fetched.batches is None:
            self._ready.extend(split(fetched.columns, self.fetcher.batch, fetched.count))
        else:
            self._ready.extend(fetched.batches)
        self._count, self._error = fetched.advice, fetched.error
        self._seconds["read"] += fetched.read_seconds
        self._seconds["transform"] += fetched.transform_seconds
        if self._until_quiet is not None and fetched.error is None:
            left = max(self._until_quiet - 1, 0)
            self._until_quiet = QUIET_FETCHES if fetched.requested else left

    def _start(self) -> None:
        if self._closed:
            raise ValueError("The loader is closed. Make a new one, and load() this one's save().")
        if self.executor == "inline" or (self._pool and self._pool.running):
            return
        position = self.position + len(self._ready) * self.course.stride
        if self._until_quiet != 0 and self.course.remaining(position, 1):
            from granular.loading.pool import Pool  # Slow to import, and inline runs need none.

            processes = self.executor == "process"
            pool = Pool(
                self.fetcher, self.course, processes, self._workers, self._prefetch, self._context
            )
            try:
                pool.seek(position)
            except BaseException:
                pool.close()
                raise
            self._pool = pool

    def _clear(self) -> None:
        self._ready.clear()
        self._damage.clear()
        self._count, self._error = 1, None

    def _stop(self) -> None:
        self._clear()
        self.course.stop()
        self._close_pool()

    def _close_pool(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _stop_seeding(self) -> None:
        """Leave the global generators alone, unless the user's code turns out to need them."""
        fetcher, course, transform = self.fetcher, self.course, self.fetcher.transform
        draws = False
        if fetcher.source._end != 0 and fetcher.gather.seeder:
            draws = draws_from_globals(lambda: fetcher.source(fetcher.first))
        fetcher.gather.seeder = None
        if transform:
            transform.seeder = None
            if course.remaining(0, 1):
                draws = draws or draws_from_globals(lambda: fetcher(course.job(0, 1)))
        if draws:
            raise ValueError(
                "The source draws from a global random generator, which threads share, so "
                "batches would differ between runs. Use the seed that Transform passes, "
                "another executor, or seed_globals=False."
            )

    def _check_thread(self, stacklevel: int) -> None:
        if not self._warned and threading.current_thread() is not threading.main_thread():
            warnings.warn(
                "The loader is running your source on a background thread, where it seeds and "
                "restores the global random generators. If another thread draws from them "
                "meanwhile, its numbers repeat and the batches differ between runs. Make the "
                "loader on the main thread with executor='process', or pass seed_globals=False "
                "and use the seed that Transform passes.",
                stacklevel=stacklevel,
            )
            self._warned = True


def _choose(executor: Executor, fetcher: Fetcher, workers: int) -> Executor:
    if executor not in get_args(Executor):
        raise ValueError(
            f"executor must be 'auto', 'inline', 'thread' or 'process', not {executor!r}."
        )
    if executor in ("thread", "process") and not workers:
        raise ValueError(f"executor={executor!r} needs workers to be at least 1.")
    if executor != "auto":
        return executor
    if workers and (fetcher.transform or fetcher.source._has_user_code()):
        return "process"
    if workers and any(reader.releases_gil for reader in fetcher.gather.readers):
        return "thread"
    return "inline"
