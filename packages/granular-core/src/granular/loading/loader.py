"""The loader: its arguments, its position and passes, and the batches that it has ready."""

import contextlib
import copy
import logging
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sized
from typing import Any, Literal, NoReturn, Self

from granular.arguments import flag, whole
from granular.introspection import module_variables
from granular.loading import lightning
from granular.loading.batching import Batcher, BatchTransform, split_columns
from granular.loading.consumers import Consumers
from granular.loading.packing import Pack
from granular.loading.planned_schedule import PlannedSchedule
from granular.loading.plans import Bucket
from granular.loading.prefetch import Executor, Prefetcher
from granular.loading.ranks import Share
from granular.loading.resuming import resume, reweight
from granular.loading.schedule import Schedule
from granular.loading.seeding import Seeder, on_main_thread
from granular.sources.base import as_source

_NO_DATASET = "Iterate over it in place of torch's DataLoader, not inside one."


class Loader:
    """An iterator over batches of a source's datapoints, which must be dicts.

    A batch is a dict with the same keys. Numbers and arrays are stacked, strings and other objects
    come as lists, and nested dicts stay nested. You may change a batch and keep it.

    The loader ends when its source ends. The next loop over it then starts a new pass, in the next
    epoch's order. Threads may share a loader.

    Args:
        source: A reader, a sequence, a function of the step, or one of `granular.sources`.
        batch: How many rows each of this rank's batches has. Row `j` is the source's datapoint at
            step `consumed + shard_id * batch + j`, unless there is a plan.
        prefetch: How many tasks to queue in addition to one for each worker. A task is to read
            one large batch or several small batches.
        workers: The most threads or processes to use. With 0, all work happens in `next()`.
        recycle_after: Ignored, and accepted for upstream Granular's sake. Batches stay valid.
        shard_id: This rank's number, below `num_shards`, or `"auto"` to take both numbers from
            PyTorch's process group. In a group of several ranks, pass this or `num_shards=1`.
        num_shards: How many ranks share the batches, by default one.
        mp: A `multiprocessing` context to start worker processes with.
        ragged: The keys whose shape varies. Each comes as a `Ragged`. Write a nested key as
            `"outer/inner"`.
        executor: Where the work runs: `"inline"`, `"thread"` or `"process"`. With `"auto"`, the
            loader picks the cheapest for the source. The batches are the same with each.
        seed_globals: Whether to seed Python's, NumPy's and PyTorch's global generators from the
            step before running your code for a datapoint or a batch. Generators that your code
            holds are seeded regardless.
        plan: A `Bucket` or a `Pack`, which groups the datapoints by length.
        batch_transform: A function that the workers apply to each whole batch. If it has a
            parameter `seed`, it gets a list for `numpy.random.default_rng`.
        skip_damaged: Whether to leave out, and count, datapoints that raise `CorruptBagError`.
        drop_last: Whether to end a pass when too little is left to give each rank a full batch.
    """

    def __init__(
        self,
        source: Any,
        batch: int,
        prefetch: int = 8,
        workers: int = 32,
        recycle_after: int | bool = False,
        shard_id: int | Literal["auto"] | None = None,
        num_shards: int | None = None,
        mp: Any = None,
        *,
        ragged: Iterable[str] = (),
        executor: Executor = "auto",
        seed_globals: bool = True,
        plan: Bucket | Pack | None = None,
        batch_transform: Callable[..., Any] | None = None,
        skip_damaged: bool = False,
        drop_last: bool = False,
    ) -> None:
        if isinstance(prefetch, list | tuple):
            raise TypeError(
                "Loader's third argument is prefetch, not a list of functions. Wrap the source "
                "instead: sources.Transform(sources.Epochs(reader, shuffle=True, seed=0), fn)."
            )
        batch, self._share = whole("batch", batch, 1), Share(shard_id, num_shards)
        shard_id, num_shards = self._share.current()
        if recycle_after not in (None, False, True):
            whole("recycle_after", recycle_after, 0)
        if mp is not None and not hasattr(mp, "Process"):
            raise TypeError(f"mp must be like multiprocessing.get_context('spawn'), not {mp!r}.")
        if plan is not None and not isinstance(plan, Bucket | Pack):
            raise TypeError(f"plan must be like Bucket(key) or Pack(key, length), not {plan!r}.")
        if batch_transform is not None and not callable(batch_transform):
            raise TypeError(f"batch_transform must be a function, not {batch_transform!r}.")
        skip_damaged, drop_last = flag("skip_damaged", skip_damaged), flag("drop_last", drop_last)
        prefetch, workers = whole("prefetch", prefetch, 0), whole("workers", workers, 0)
        chain = as_source(source)
        seeder = None
        if chain._has_user_code():
            seeds_globals = seed_globals and on_main_thread()
            seeder = Seeder(chain._first_seed(), chain._user_code(), seeds_globals)
        if isinstance(ragged, bool):
            raise TypeError(f"ragged must list the keys whose shape varies, not be {ragged}.")
        keys = (ragged,) if isinstance(ragged, str) else tuple(ragged)
        transform = None
        if batch_transform is not None:
            transform = BatchTransform(batch_transform, chain, seed_globals)
        schedule = (
            PlannedSchedule(
                chain, plan, batch, shard_id, num_shards, drop_last, skip_damaged, seeder
            )
            if plan
            else Schedule(chain, batch, shard_id, num_shards, drop_last)
        )
        # The batcher runs the user's code on step 0, which may set up the user's modules.
        in_processes = workers and executor in ("auto", "process") and seeder
        trial = module_variables.trial_run(chain._user_code())
        with trial if in_processes else contextlib.nullcontext():
            batcher = Batcher(chain, batch, num_shards, keys, seeder, plan, transform, skip_damaged)
        self._prefetcher = Prefetcher(
            batcher, schedule, executor, workers, prefetch, mp, seed_globals
        )
        for each in batcher.seeders:
            each.move_on()
        self._consumers = Consumers()
        self._flaw = chain._refusal
        self._ready: deque[dict[Any, Any]] = deque()
        self._fetched_until = 0  # The position after the ready batches.
        self._sought = 0  # The position of the latest seek.
        self._damage: dict[int, list[str]] = {}  # What each ready batch lacks, by its position.
        self._error: BaseException | None = None  # What follows the ready batches.
        self._finished = False
        self._fetched_batches = self._skipped = 0  # The first counts delivered and ready ones.
        self._seconds = dict.fromkeys(("startup", "wait", "read", "transform"), 0.0)
        self._first_time = self._last_time = 0.0  # When those two batches were delivered.

    @property
    def spec(self) -> dict[Any, Any]:
        """Each key's `(dtype, shape)` without the batch axis, taken from the source's step 0.

        The sizes of a ragged key are None, and a key that comes as a list has dtype `object`.
        """
        return copy.deepcopy(self._prefetcher.batcher.spec)

    @property
    def executor(self) -> Executor:
        """Where the work runs: `'inline'`, `'thread'` or `'process'`."""
        return self._prefetcher.executor

    @property
    def batch(self) -> int:
        """The batch size that the loader was made with."""
        return self._prefetcher.batcher.batch

    @property
    def num_shards(self) -> int:
        """How many ranks share the batches."""
        return self._share.current()[1]

    @property
    def consumed(self) -> int:
        """How many datapoints all ranks together have had in this pass. Assign to it to seek.

        With `Bucket` or `Pack`, it is the first step of the current planning window.
        """
        with self._consumers.lock:
            return self._schedule.step_at(self._position)

    @consumed.setter
    def consumed(self, step: int) -> None:
        with self._consumers.lock:
            if self._has_run_out():
                self._prefetcher.stop()  # As at any end of a pass: new workers see new variables.
            self._move(self._schedule, self._schedule.seek(step))

    @property
    def at_end(self) -> bool:
        """Whether the current pass has no batch left."""
        with self._consumers.lock:
            if self._ready:
                return False
            return not self._schedule.remaining(self._position, 1) and self._schedule.error is None

    def has_examples_left(self) -> bool:
        """Say whether any example is left in this pass.

        This differs from `not at_end` only with `skip_damaged`, where all the remaining batches may
        be empty. To find that out, the loader waits for its next batches. With several ranks, the
        answer is always `not at_end`, so that the ranks agree.
        """
        with self._consumers.lock:
            schedule = self._schedule
            if not self._prefetcher.batcher.reader.skip_damaged or schedule.num_shards > 1:
                return not self.at_end
            while not any(map(_has_rows, self._ready)):
                if self._error is not None:
                    return True
                if not schedule.remaining(self._fetched_until, 1):
                    for position in list(self._damage):  # The caller may never take these.
                        self._report(self._damage.pop(position))
                    return schedule.error is not None
                try:
                    self._refill()
                except BaseException:
                    self._stop()
                    raise
            return True

    def __len__(self) -> int:
        """Count this shard's batches in a whole pass, wherever the loader is now."""
        if (end := self._schedule.source._end) is None:
            raise TypeError(
                "This loader never ends, so it has no length. To give it one, pass epochs= to "
                f"Epochs. {_NO_DATASET}"
            )
        with self._consumers.lock:
            self._take_share()
            return self._schedule.total(end)

    def __getitem__(self, index: object) -> NoReturn:
        # Torch's DataLoader calls this. If it iterated instead, its workers would repeat items.
        raise TypeError(f"A loader cannot be indexed. {_NO_DATASET}")

    def __bool__(self) -> bool:
        return True

    def stats(self) -> dict[str, float]:
        """Return a dict of counts and times for this rank, since the loader was made.

        Its `wait_share` is the share of the time from the first batch to the latest that was spent
        inside `next()`. If that is near 0, faster loading would not speed up training.
        """
        elapsed = self._last_time - self._first_time
        return {
            "batches": self._delivered,
            "skipped": self._skipped,
            "workers": self._prefetcher.workers,
            "wait_share": min(1.0, self._seconds["wait"] / elapsed) if elapsed > 0 else 0.0,
            **{f"{name}_seconds": seconds for name, seconds in self._seconds.items()},
            "plan_seconds": self._schedule.seconds,
        }

    def save(self) -> dict[str, Any]:
        """Return the position, as a dict that JSON can hold. It is the same on all ranks."""
        return self._save(0)

    def load(self, state: Mapping[str, Any], *, reweighted: bool = False) -> None:
        """Continue from a state that `save` returned, without reading the earlier data.

        The number of workers and ranks may differ from the saved run. So may the batch size, except
        with `Bucket`. A state from another order or another dataset raises `ValueError`.

        Args:
            reweighted: Whether a `Mix` may have other weights or more sources than in the saved
                run. Each source then continues from where it stood.
        """
        if not isinstance(state, Mapping) or "step" not in state:
            raise ValueError(f"load() needs a dict with a 'step', as from save(), not {state!r}.")
        with self._consumers.lock:
            self._take_share()
            try:
                schedule, position = resume(self._schedule, state)
                self._flaw = None  # A run that has begun keeps its order.
            except ValueError:
                if not reweighted or "fingerprint" not in state:
                    raise
                schedule, position = reweight(self._schedule, state)
            seeders = self._prefetcher.batcher.seeders
            for seeder, keys in zip(seeders, state.get("generators", ()), strict=False):
                if seeder.load(keys):
                    self._prefetcher.stop()  # The workers have the old keys.
            self._move(schedule, position)

    def next_pass(self) -> None:
        """Go to the start of the next pass. Any thread may call this, and then read that pass."""
        with self._consumers.lock:
            self._start_next_pass()

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of a pass, counted from 0, unless you have just loaded a state within it.

        A loader that never ends has no passes, and goes on from where it is.
        """
        epoch = whole("epoch", epoch, 0)
        with self._consumers.lock:
            if self._schedule.source._end is None:
                return
            schedule = self._schedule.in_pass(epoch)
            if schedule is not self._schedule or self._position != self._sought or self._finished:
                self._move(schedule, schedule.seek(0))

    def shard_by_default(self) -> None:
        """Act as with `shard_id="auto"`, unless the loader was given `shard_id` or `num_shards`.

        This is for a trainer that knows that each of its ranks needs a share.
        """
        with self._consumers.lock:
            self._share.default_to_automatic()
            self._take_share()

    def spread_last_batches(self) -> bool:
        """From now on, give a rank whose last batch would be empty half of another batch.

        Call it on all ranks, so that each has a loss to compute in the last step. Every example
        still comes once. A batch stays empty only if the last two steps have fewer examples than
        batches. Returns whether the loader is one of several ranks.
        """
        with self._consumers.lock:
            self._take_share()
            schedule = self._schedule
            if not schedule.spreads and schedule.num_shards > 1:
                self._stop()
                schedule.spreads, schedule.origin = True, self._position
            return schedule.num_shards > 1

    def state_dict(self) -> dict[str, Any]:
        """Return `save()`, under the name that PyTorch's checkpointing looks for."""
        return self._save(lightning.is_amid_batch(self))

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Call `load()`, under the name that PyTorch's checkpointing looks for."""
        self.load(state_dict)

    def __iter__(self) -> Self:
        """Return the loader, to go on from where it is or, if it has run out, in a new pass."""
        with self._consumers.lock:
            self._take_share()
            lightning.begin_loop(self)
            if not self._prefetcher.closed and self._has_run_out():
                if not self._consumers.may_restart():
                    return self
                self._start_next_pass()
            if not self._ready and self._error is None:
                self._refuse_flaws()
                self._prefetcher.start(self._fetched_until)
        return self

    def __next__(self) -> dict[Any, Any]:
        if self._ready and self._consumers.marks.quick:
            try:  # This needs no lock, since taking a batch is all that moves the position.
                self._last_time = time.perf_counter()
                return self._ready.popleft()
            except IndexError:
                pass
        with self._consumers.lock:
            try:
                while True:
                    if not self._ready:
                        self._wait()
                    if self._damage:
                        self._report(self._damage.pop(self._position, []))
                    self._last_time = time.perf_counter()
                    try:
                        batch = self._ready.popleft()
                    except IndexError:  # Another thread took it.
                        continue
                    batcher = self._prefetcher.batcher
                    complete = batcher.complete
                    self._consumers.join(quick=not (batcher.reader.skip_damaged or complete))
                    return complete(batch) if complete else batch
            except BaseException:
                self._stop()  # Also for Ctrl-C: the next call starts afresh at the same step.
                raise

    def close(self) -> None:
        """Stop the workers. That also happens at the source's end, and when the loader is freed."""
        self._prefetcher.closed = True
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        # A copy has its own position and no workers. Workers get one too, if the transform is a
        # method of an object that holds the loader.
        return vars(self) | {
            "_prefetcher": copy.copy(self._prefetcher),
            "_share": copy.copy(self._share),
            "_consumers": Consumers(),
            "_ready": deque(),
            "_damage": {},
            "_error": None,
            "_fetched_until": self._position,
            "_fetched_batches": self._delivered,
            "_seconds": dict(self._seconds),
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _schedule(self) -> Schedule:
        return self._prefetcher.schedule

    @property
    def _position(self) -> int:
        """Where the next batch is due."""
        return self._fetched_until - len(self._ready) * self._schedule.stride

    @property
    def _delivered(self) -> int:
        return self._fetched_batches - len(self._ready)

    def _save(self, back: int) -> dict[str, Any]:
        """Return the state from `back` batches ago, which may be 0 or 1."""
        with self._consumers.lock:
            keys = [seeder.save() for seeder in self._prefetcher.batcher.seeders]
            position = max(self._position - back * self._schedule.stride, self._sought)
            return self._schedule.save(position) | ({"generators": keys} if any(keys) else {})

    def _take_share(self) -> None:
        """Follow a process group that was made after the loader."""
        self._share.refuse_guess()
        schedule, share = self._schedule, self._share.current()
        if share != (schedule.shard_id, schedule.num_shards):
            self._stop()
            schedule.shard_id, schedule.num_shards = share
            schedule.origin = self._position
            self._prefetcher.batcher = copy.copy(self._prefetcher.batcher)
            self._prefetcher.batcher.num_shards = schedule.num_shards

    def _refuse_flaws(self) -> None:
        if self._flaw:
            raise ValueError(self._flaw)

    def _has_run_out(self) -> bool:
        # A loop that counts its batches stops before it meets the end, and has run out all the
        # same. After loading a state that is at the end, one loop must still meet it.
        if self._finished or self._ready or self._position == self._sought:
            return self._finished
        return self.at_end

    def _start_next_pass(self) -> None:
        if self._schedule.source._end is None:
            raise ValueError("This loader never ends, so it has no next pass.")
        schedule = self._schedule.in_pass(self._schedule.pass_number + 1)
        self._move(schedule, schedule.seek(0))

    def _move(self, schedule: Schedule, position: int) -> None:
        """Drop what is ready, and go on from a position that a schedule has returned."""
        prefetcher = self._prefetcher
        if schedule is not prefetcher.schedule:
            self._stop()
            batcher = copy.copy(prefetcher.batcher)  # Copies of the loader share the old one.
            batcher.source, batcher.shift = schedule.source, schedule.shift
            prefetcher.schedule, prefetcher.batcher = schedule, batcher
        self._drop_ready()
        self._consumers.reset()
        self._fetched_until = self._sought = position
        self._finished = False
        prefetcher.seek(position)

    def _wait(self) -> None:
        started = time.perf_counter()
        while not self._ready:
            self._refill()
        now = time.perf_counter()
        self._seconds["wait" if self._delivered else "startup"] += now - started
        if not self._delivered:
            self._first_time = now

    def _refill(self) -> None:
        if self._error is not None:
            raise self._error
        self._refuse_flaws()
        self._take_share()
        schedule, position = self._schedule, self._fetched_until
        schedule.forget(self._position - schedule.stride)  # Spreading needs the turn before.
        fetched = self._prefetcher.fetch(position)
        if fetched is None:
            if schedule.error is not None:
                raise schedule.error
            self._finished = True
            raise StopIteration
        for number, damage in fetched.skipped.items():
            self._damage[position + number * schedule.stride] = damage
        if (batches := fetched.batches) is None:
            batches = split_columns(fetched.columns, self._prefetcher.batcher.batch, fetched.count)
        self._fetched_until += len(batches) * schedule.stride
        self._fetched_batches += len(batches)
        self._ready.extend(batches)
        self._error = fetched.error
        self._seconds["read"] += fetched.read_seconds
        self._seconds["transform"] += fetched.transform_seconds

    def _report(self, damage: list[str]) -> None:
        for problem in damage:
            self._skipped += 1
            if self._skipped <= 10 or self._skipped.bit_count() == 1:  # Or the log would flood.
                logging.getLogger("granular").warning(
                    "Skipped a damaged datapoint (%d so far), at %s", self._skipped, problem
                )

    def _drop_ready(self) -> None:
        stride = self._schedule.stride
        while self._ready:
            try:
                self._fetched_until -= stride
                self._fetched_batches -= 1
                self._ready.pop()
            except IndexError:  # Another thread took it.
                self._fetched_until += stride
                self._fetched_batches += 1
        self._damage.clear()
        self._error = None

    def _stop(self) -> None:
        self._drop_ready()
        self._schedule.stop()
        self._prefetcher.stop()


def _has_rows(value: Any) -> bool:
    if isinstance(value, Mapping):
        return any(map(_has_rows, value.values()))
    return isinstance(value, Sized) and getattr(value, "ndim", 1) > 0 and len(value) > 0
