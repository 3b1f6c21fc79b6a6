"""The batches that a loader has ready, and the workers that it starts and stops to get more."""

import copy
import logging
import time
from collections import deque
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, get_args

from granular.loading import generators
from granular.loading.columns import split
from granular.loading.course import Course
from granular.loading.fetch import Fetched, Fetcher
from granular.loading.seeding import draws_from_globals, on_main_thread
from granular.loading.turns import Turns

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
        seed_globals: bool,
    ) -> None:
        self.fetcher, self.course = fetcher, course
        self.executor = _choose(executor, fetcher, workers)
        self._workers, self._prefetch, self._context = workers, prefetch, context
        course.background = fetcher.remote and self.executor != "inline"
        # How many more fetches must need no request before the threads rest, if they ever do.
        self._until_quiet: int | None = None
        if executor == "auto" and self.executor == "thread":
            readers = fetcher.gather.readers
            if all(reader.quick_once_cached or not reader.releases_gil for reader in readers):
                self._until_quiet = 0
        self.turns = Turns()
        self._ready: deque[dict[Any, Any]] = deque()
        self._ahead = self._sought = 0  # The first is the position after the ready batches.
        self._seeds = seed_globals and bool(fetcher.seeders)
        self._share_globals(self._seeds)
        self._probed = False  # Whether the user's code is known to leave the globals alone.
        self._watched: list[tuple[Any, int]] = []  # Generators that threads must not move.
        if self.executor == "thread":
            self._stop_seeding()
        for seeder in fetcher.seeders:
            seeder.move_on()
        self._flaw = fetcher.source._refusal
        self._count = 1  # How many batches the next inline fetch should have.
        self._damage: dict[int, list[str]] = {}  # What each ready batch lacks, by its position.
        self._error: BaseException | None = None
        self._pool: Pool | None = None
        self._closed = self._finished = False
        self._accepted = self._skipped = 0  # The first counts delivered and ready batches.
        self._seconds = dict.fromkeys(("startup", "wait", "read", "transform"), 0.0)
        self._first_time = self._last_time = 0.0  # When those two batches were delivered.

    @property
    def position(self) -> int:
        """Where the next batch is due."""
        return self._ahead - len(self._ready) * self.course.stride

    @property
    def _batches(self) -> int:
        return self._accepted - len(self._ready)

    def seek(self, step: int) -> None:
        """Go on from a step of the current pass."""
        with self.turns.lock:
            if self._has_run_out():
                self._close_pool()  # As at any end of a pass, so that new settings get through.
            self._move(self.course, self.course.seek(step))

    def save(self) -> dict[str, Any]:
        """Return the state that `load` takes."""
        with self.turns.lock:
            keys = [seeder.save() for seeder in self.fetcher.seeders]
            return self.course.save(self.position) | ({"generators": keys} if any(keys) else {})

    def load(self, state: Mapping[str, Any]) -> None:
        """Go on from a saved state."""
        with self.turns.lock:
            course = self.course.of_state(state)
            position = course.load(state)
            for seeder, keys in zip(
                self.fetcher.seeders, state.get("generators", ()), strict=False
            ):
                if seeder.load(keys):
                    self._close_pool()
            self._flaw = None  # A run that has begun keeps its order.
            self._move(course, position)

    def next_pass(self) -> None:
        """Go to the start of the pass after this one."""
        with self.turns.lock:
            if self.course.source._end is None:
                raise ValueError("This loader never ends, so it has no next pass.")
            course = self.course.in_pass(self.course.number + 1)
            self._move(course, course.seek(0))

    def warm_up(self) -> None:
        """Start a new pass if this one has run out, and the workers ahead of the next batch."""
        with self.turns.lock:
            if not self._closed and self._has_run_out():
                if not self.turns.may_restart():
                    return
                self.next_pass()
            if not self._ready and self._error is None:
                self._start()

    def next(self) -> dict[Any, Any]:
        """Return the batch at `position`, and move past it."""
        if self._ready and self.turns.marks.quick:
            try:  # This needs no lock, since taking a batch is all that moves the position.
                self._last_time = time.perf_counter()
                return self._ready.popleft()
            except IndexError:
                pass
        with self.turns.lock:
            try:
                while True:
                    if not self._ready:
                        self._wait()
                    if self._damage:
                        self._report(self._damage.pop(self.position, []))
                    self._last_time = time.perf_counter()
                    try:
                        batch = self._ready.popleft()
                    except IndexError:  # Another thread took it.
                        continue
                    self.turns.join(quick=not self.fetcher.gather.skip)
                    return batch
            except BaseException:
                self._stop()  # Also for Ctrl-C: the next call starts afresh at the same step.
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
        own = {"course": copy.copy(self.course), "turns": Turns(), "_seconds": {**self._seconds}}
        return vars(self) | idle | own | {"_ahead": self.position, "_accepted": self._batches}

    def _move(self, course: Course, position: int) -> None:
        """Drop what is ready, and go on from a position that a course has returned."""
        if course is not self.course:
            self._stop()
            self.course, self.fetcher = course, self.fetcher.in_pass(course.source, course.shift)
        self._clear()
        self.turns.reset()
        self._ahead = self._sought = position
        self._finished = False
        if self._pool is not None and self._pool.running:
            self._pool.seek(position)

    def _has_run_out(self) -> bool:
        # A loop that counts batches never meets the end. A state that was loaded there must.
        if self._finished or self._ready or self.position == self._sought:
            return self._finished
        course = self.course
        return not course.remaining(self.position, 1) and course.error is None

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
        results = self._pool.next() if self._pool else [self.fetcher(course.job(position, count))]
        if any(generators.digest(generator) != before for generator, before in self._watched):
            raise ValueError(
                "Something draws from a random generator that the source holds. Threads cannot "
                "seed it, so other ranks and resumed runs would repeat its numbers. Use the seed "
                "that Transform passes, or another executor."
            )
        for fetched in results:
            self._accept(fetched)
        if self._until_quiet == 0:
            self._close_pool()
        elif self._until_quiet and self._error is None:
            self._start()

    def _accept(self, fetched: Fetched) -> None:
        for number, damage in fetched.skipped.items():
            self._damage[self._ahead + number * self.course.stride] = damage
        batches = fetched.batches
        if batches is None:
            batches = list(split(fetched.columns, self.fetcher.batch, fetched.count))
        count = len(batches)
        self._ahead += count * self.course.stride
        self._accepted += count
        self._ready.extend(batches)
        self._count, self._error = fetched.advice, fetched.error
        self._seconds["read"] += fetched.read_seconds
        self._seconds["transform"] += fetched.transform_seconds
        if self._until_quiet is not None and fetched.error is None:
            left = max(self._until_quiet - 1, 0)
            self._until_quiet = QUIET_FETCHES if fetched.requested else left

    def _start(self) -> None:
        if self._closed:
            raise ValueError("The loader is closed. Make a new one, and load() this one's save().")
        if self._flaw:
            raise ValueError(self._flaw)
        if self.executor == "inline" and self._seeds:
            if not on_main_thread():
                self._do_without_globals()
            self._share_globals(on_main_thread())
        if self.executor == "inline" or (self._pool and self._pool.running):
            return
        position = self._ahead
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
        while self._ready:
            try:
                self._ahead -= self.course.stride
                self._accepted -= 1
                self._ready.pop()
            except IndexError:  # Another thread took it.
                self._ahead += self.course.stride
                self._accepted += 1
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

    def _share_globals(self, shared: bool) -> None:
        for seeder in self.fetcher.seeders:
            seeder.shared = shared

    def _stop_seeding(self) -> None:
        """Leave all generators alone, as threads must, and watch those that the source holds."""
        fetcher = self.fetcher
        if self._seeds:
            self._do_without_globals()
        held = [generator for seeder in fetcher.seeders for generator, _ in seeder.held]
        self._watched = [(generator, generators.digest(generator)) for generator in held]
        fetcher.gather.seeder = None
        if fetcher.transform:
            fetcher.transform.seeder = None

    def _do_without_globals(self) -> None:
        """Leave the global generators alone, unless the user's code turns out to need them."""
        fetcher, course = self.fetcher, self.course
        self._share_globals(False)
        if self._probed or fetcher.source._end == 0:
            return

        def probe() -> None:
            if seeder := fetcher.gather.seeder:
                with seeder.restoring():
                    fetcher.source(fetcher.first)
            if fetcher.transform and course.remaining(self.position, 1):
                fetcher(course.job(self.position, 1))

        if draws_from_globals(probe):
            raise ValueError(
                "The source draws from a global random generator, which only the main thread can "
                "seed, so batches would differ between runs. Use the seed that Transform passes, "
                "executor='process', or seed_globals=False."
            )
        self._probed = True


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
