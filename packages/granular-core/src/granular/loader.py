"""The loader: batches from a source, the same on any number of workers and ranks."""

import copy
import logging
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NoReturn, Self

from granular.loading.chain import as_source, whole
from granular.loading.collate import split
from granular.loading.course import Course, Planner
from granular.loading.fetch import BatchTransform, Fetcher
from granular.loading.order import derive
from granular.loading.plans import Bucket, Pack
from granular.loading.seeding import Seeder, draws_from_globals
from granular.loading.shared import SharedArray

if TYPE_CHECKING:
    from granular.loading.pool import Pool

__all__ = ["Bucket", "Loader", "Pack", "SharedArray"]

Executor = Literal["auto", "inline", "thread", "process"]

_POSITIONAL = ("prefetch", "workers", "recycle_after", "shard_id", "num_shards", "mp")
_QUIET_FETCHES = 64  # After so many in a row from the disk cache, threads are not worth having.
_NO_DATASET = "Iterate over it in place of torch's DataLoader, not inside one."


class Loader:
    """An iterator over batches of a source's datapoints, which must be dicts.

    Row `j` of a batch is the source at step `consumed + shard_id * batch + j`. Numbers and arrays
    come stacked, strings and other objects as lists, and dicts stay nested. Batches are
    writable, and the loader never touches one again. It ends if its source does.

    Args:
        source: A reader, a sequence, a function of the step, or one of `granular.sources`.
        batch: Rows in each of this shard's batches.
        prefetch: How many fetches of one or more batches to queue beyond one for each worker.
        workers: The most threads or processes to use. With 0, all work happens in `next()`.
        recycle_after: Accepted from upstream Granular's callers. Batches stay valid regardless.
        shard_id: This rank's number, below `num_shards`.
        num_shards: How many ranks share the stream.
        mp: A `multiprocessing` context to start worker processes with.
        ragged: Keys whose shape varies, to come as `Ragged`. Name a nested key `outer/inner`.
        executor: Where the work runs. Batches are the same for all four choices.
        seed_globals: Whether to seed Python's, NumPy's and torch's global generators from the
            step before running your code for a datapoint or a batch.
        plan: A `Bucket` or a `Pack`, to group examples by length instead of taking them in turn.
        batch_transform: A function that the workers apply to each whole batch. It gets `seed` if
            it takes one.
        skip_damaged: Whether to leave out, and count, datapoints that raise `CorruptBagError`.

    Upstream's `fns` and `shuffle`, which came before `prefetch`, are accepted if unset.
    """

    def __init__(
        self,
        source: Any,
        batch: int,
        *args: Any,
        prefetch: int = 8,
        workers: int = 32,
        recycle_after: int | bool = False,
        shard_id: int = 0,
        num_shards: int = 1,
        mp: Any = None,
        ragged: Iterable[str] = (),
        executor: Executor = "auto",
        seed_globals: bool = True,
        plan: Bucket | Pack | None = None,
        batch_transform: Callable[..., Any] | None = None,
        skip_damaged: bool = False,
        fns: Iterable[Any] | None = (),
        shuffle: bool | None = None,
    ) -> None:
        defaults = (8, 32, False, 0, 1, None, (), None)
        given = (prefetch, workers, recycle_after, shard_id, num_shards, mp, fns, shuffle)
        prefetch, workers, recycle_after, shard_id, num_shards, mp, fns, shuffle = _positional(
            args, given, defaults
        )
        if fns or shuffle is not None:
            raise TypeError(
                "Loader takes neither fns nor shuffle. Wrap the source instead: "
                "sources.Transform(sources.Epochs(reader, shuffle=True, seed=0), fn)."
            )
        batch, num_shards = whole("batch", batch, 1), whole("num_shards", num_shards, 1)
        shard_id = whole("shard_id", shard_id, 0)
        if shard_id >= num_shards:
            raise ValueError(f"shard_id must be below num_shards={num_shards}, not {shard_id}.")
        if recycle_after not in (None, False, True):
            whole("recycle_after", recycle_after, 0)
        if mp is not None and not hasattr(mp, "Process"):
            raise TypeError(f"mp must be like multiprocessing.get_context('spawn'), not {mp!r}.")
        if plan is not None and not isinstance(plan, Bucket | Pack):
            raise TypeError(f"plan must be like Bucket(key) or Pack(key, length), not {plan!r}.")
        if batch_transform is not None and not callable(batch_transform):
            raise TypeError(f"batch_transform must be a function, not {batch_transform!r}.")
        if not isinstance(skip_damaged, bool):
            raise TypeError(f"skip_damaged must be True or False, not {skip_damaged!r}.")
        self._prefetch, self._workers = whole("prefetch", prefetch, 0), whole("workers", workers, 0)
        self._mp = mp
        self._source = chain = as_source(source)
        self._seed = next((part._seed for part in chain._walk() if part._seed), 0)
        user_code = any(part._runs_user_code for part in chain._walk())
        seeder = Seeder(self._seed) if seed_globals and user_code else None
        self._warned = False
        if seeder:
            self._check_thread()  # Whatever the executor, step 0 is computed here.
        keys = (ragged,) if isinstance(ragged, str) else tuple(ragged)
        transform = None
        if batch_transform is not None:
            transform = BatchTransform(batch_transform, self._seed, seed_globals)
        self._order = chain._order()
        self._course = Course(chain, batch * num_shards)
        if plan is not None:
            self._order += f" in {plan._order(batch)}"
            self._course = Planner(chain, plan, batch, shard_id, num_shards, skip_damaged)
        self._fetcher = Fetcher(
            chain, batch, shard_id, num_shards, keys, seeder, plan, transform, skip_damaged
        )
        self._executor = self._choose(executor, user_code or transform is not None)
        self._course.background = self._fetcher.remote and self._executor != "inline"
        # How many more fetches must need no request before the threads rest, if they ever do.
        self._until_quiet: int | None = None
        if executor == "auto" and self._executor == "thread":
            readers = self._fetcher.readers
            if all(reader._quick_once_cached or not reader.releases_gil for reader in readers):
                self._until_quiet = 0
        self._seeds = seed_globals and (user_code or transform is not None)
        if self._executor == "thread" and self._seeds:
            self._stop_seeding()
        self._ready: deque[dict[Any, Any]] = deque()
        self._damage: dict[int, list[str]] = {}  # What each ready batch lacks, by its position.
        self._error: BaseException | None = None
        self._pool: Pool | None = None
        self._position, self._count = 0, 1
        self._closed = self._finished = False
        self._batches = self._skipped = 0
        self._seconds = dict.fromkeys(("startup", "wait", "read", "transform"), 0.0)
        self._first_time = self._last_time = 0.0  # When those two batches were delivered.

    def _stop_seeding(self) -> None:
        """Leave the global generators alone, unless the user's code turns out to need them."""
        fetcher, course, transform = self._fetcher, self._course, self._fetcher.transform
        draws = False
        if self._source._end != 0 and fetcher.seeder:
            draws = draws_from_globals(lambda: self._source(fetcher.first))
        fetcher.seeder = None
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

    def _check_thread(self, stacklevel: int = 3) -> None:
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

    def _choose(self, executor: Executor, user_code: bool) -> Executor:
        if executor not in ("auto", "inline", "thread", "process"):
            raise ValueError(
                f"executor must be 'auto', 'inline', 'thread' or 'process', not {executor!r}."
            )
        if executor in ("thread", "process") and not self._workers:
            raise ValueError(f"executor={executor!r} needs workers to be at least 1.")
        if executor != "auto":
            return executor
        if self._workers and user_code:
            return "process"
        if self._workers and any(reader.releases_gil for reader in self._fetcher.readers):
            return "thread"
        return "inline"

    @property
    def spec(self) -> dict[Any, Any]:
        """Each key's `(dtype, shape)` without the batch axis, taken from the source's step 0.

        The sizes of a ragged key are None, and a key that comes as a list has dtype `object`.
        """
        return copy.deepcopy(dict(self._fetcher.spec))

    @property
    def executor(self) -> Executor:
        """Where the work runs: `'inline'`, `'thread'` or `'process'`."""
        return self._executor

    @property
    def consumed(self) -> int:
        """How many steps all shards together have delivered. Assign to it to seek.

        Under a plan, it is the first step of the window that is being delivered.
        """
        return self._course.locate(self._position)[0]

    @consumed.setter
    def consumed(self, step: int) -> None:
        self._seek(step, step, 0)

    def _seek(self, step: int, stop: int, done: int, digest: str = "") -> None:
        step, stop, end = whole("step", step, 0), whole("stop", stop, step), self._source._end
        needed = stop if done else step  # A window that has not begun is planned afresh.
        if end is not None and needed > end:
            raise ValueError(f"Cannot go to step {needed}: the source ends after {end} steps.")
        if isinstance(self._course, Planner):
            self._course.seek(step, stop, done, digest)
            step = done
        self._ready.clear()
        self._damage.clear()
        self._position, self._count, self._error, self._finished = step, 1, None, False
        if self._pool is not None and self._pool.running:
            self._pool.seek(step)

    def __len__(self) -> int:
        """Count this shard's batches in a whole pass, wherever the loader is now."""
        if self._source._end is None:
            raise TypeError(
                "This loader never ends, so it has no length. To give it one, pass epochs= to "
                f"Epochs. {_NO_DATASET}"
            )
        return self._course.total(self._source._end)

    def __getitem__(self, index: object) -> NoReturn:
        # Torch's DataLoader calls this. If it iterated instead, its workers would repeat items.
        raise TypeError(f"A loader cannot be indexed. {_NO_DATASET}")

    def __bool__(self) -> bool:
        return True

    def stats(self) -> dict[str, float]:
        """Return counts and times for this shard, since the loader was made.

        `wait_share` is the part of the time from the first batch to the latest that was spent
        inside `next()`. Near 0, faster loading would not speed up training.
        """
        elapsed = self._last_time - self._first_time
        return {
            "batches": self._batches,
            "skipped": self._skipped,
            "workers": len(self._pool.crew.threads) if self._pool else 0,
            "wait_share": min(1.0, self._seconds["wait"] / elapsed) if elapsed > 0 else 0.0,
            **{f"{name}_seconds": seconds for name, seconds in self._seconds.items()},
            "plan_seconds": self._course.seconds,
        }

    def save(self) -> dict[str, Any]:
        """Return the position, as a dict that JSON can hold. It is the same on all shards."""
        step, stop, done = self._course.locate(self._position)
        fingerprint = f"{derive('order', self._order):016x}"
        state: dict[str, Any] = {"step": step, "seed": self._seed, "fingerprint": fingerprint}
        if isinstance(self._course, Planner):
            digest = self._course.digest(self._position)
            state["cursor"] = {"stop": stop, "done": done, "digest": digest}
        return state

    def load(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, with any workers, shards and (unless bucketed) batch.

        Raises ValueError if the state belongs to another order.
        """
        if not isinstance(state, Mapping) or "step" not in state:
            raise ValueError(f"load() needs a dict with a 'step', as from save(), not {state!r}.")
        ours = self.save()
        for key in ("seed", "fingerprint"):
            if key in state and state[key] != ours[key]:
                raise ValueError(
                    f"The state belongs to a different order: its {key} is {state[key]!r}, but "
                    f"this loader's is {ours[key]!r}, for {self._order}. Use the seeds, "
                    "weights and dataset lengths of the saved run. To go on in the new order, "
                    "set loader.consumed = state['step']."
                )
        if "fingerprint" not in state:
            warnings.warn(
                "The state has no fingerprint, so its order cannot be checked. If upstream "
                "Granular saved it, random orders differ here, and this epoch may repeat or miss "
                "some items.",
                stacklevel=2,
            )
        if "cursor" not in state and ("cursor" not in ours or "fingerprint" not in state):
            self.consumed = state["step"]
            return
        cursor = state.get("cursor")
        if not (isinstance(cursor, Mapping) and cursor and {*cursor} == {*ours.get("cursor", ())}):
            raise ValueError(
                f"The state's cursor is {cursor!r}, but this loader's is {ours.get('cursor')!r}. "
                "Load the whole dict from save(), with the plan of the saved run."
            )
        self._seek(
            state["step"], cursor["stop"], whole("done", cursor["done"], 0), cursor["digest"]
        )

    def state_dict(self) -> dict[str, Any]:
        """Return `save()`, under the name that PyTorch's checkpointing looks for."""
        return self.save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Call `load()`, under the name that PyTorch's checkpointing looks for."""
        self.load(state_dict)

    def __iter__(self) -> Self:
        """Start the workers, and return the loader, which goes on from where it is."""
        if self._finished:
            warnings.warn(
                "This loader has reached its end. For another pass, set loader.consumed = 0.",
                stacklevel=2,
            )
        elif not self._ready and self._error is None:
            self._start()
        return self

    def __next__(self) -> dict[Any, Any]:
        position = self._position
        try:
            if not self._ready:
                self._wait()
            if self._damage:
                self._report(self._damage.pop(position, []))
            self._last_time = time.perf_counter()
            self._batches += 1
            self._position = position + self._course.stride
            return self._ready.popleft()
        except BaseException:
            # Also for Ctrl-C at any point: the next call starts afresh at the same step.
            self._position = position
            self._stop()
            raise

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
        course, position = self._course, self._position
        course.forget(position)
        self._start()
        count = course.remaining(position, 1 if self._pool else self._count)
        if not count:
            if course.error is not None:
                raise course.error
            self._finished = True
            raise StopIteration
        if self._executor == "inline" and self._seeds:
            self._check_thread(stacklevel=5)
        results = self._pool.next() if self._pool else [self._fetcher(course.job(position, count))]
        for fetched in results:
            for number, damage in fetched.skipped.items():
                self._damage[position + (len(self._ready) + number) * course.stride] = damage
            if fetched.batches is None:
                self._ready.extend(split(fetched.columns, self._fetcher.batch, fetched.count))
            else:
                self._ready.extend(fetched.batches)
            self._count, self._error = fetched.advice, fetched.error
            self._seconds["read"] += fetched.read_seconds
            self._seconds["transform"] += fetched.transform_seconds
            if self._until_quiet is not None and fetched.error is None:
                left = max(self._until_quiet - 1, 0)
                self._until_quiet = _QUIET_FETCHES if fetched.requested else left
        if self._until_quiet == 0 and self._pool:
            pool, self._pool = self._pool, None
            pool.close()
        elif self._until_quiet and self._error is None:
            self._start()

    def _start(self) -> None:
        if self._closed:
            raise ValueError("The loader is closed. Make a new one, and load() this one's save().")
        if self._executor == "inline" or (self._pool and self._pool.running):
            return
        position = self._position + len(self._ready) * self._course.stride
        if self._until_quiet != 0 and self._course.remaining(position, 1):
            from granular.loading.pool import Pool  # Keeps `import granular` quick.

            processes = self._executor == "process"
            pool = Pool(
                self._fetcher, self._course, processes, self._workers, self._prefetch, self._mp
            )
            try:
                pool.seek(position)
            except BaseException:
                pool.close()
                raise
            self._pool = pool

    def _stop(self) -> None:
        self._ready.clear()
        self._damage.clear()
        self._count, self._error, self._course.error = 1, None, None
        if self._course.ahead:
            self._course.ahead.cancel()
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def close(self) -> None:
        """Stop the workers. That also happens at the source's end, and when the loader is freed."""
        self._closed = True
        self._stop()

    def __getstate__(self) -> dict[str, Any]:
        # A method used as a transform takes its owner's loaders along to the workers.
        return {**vars(self), "_pool": None, "_ready": deque(), "_error": None}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def _positional(args: tuple[Any, ...], given: tuple[Any, ...], defaults: tuple[Any, ...]) -> Any:
    """Merge positional arguments into the keyword ones, in the order of either upstream era."""
    values = dict(zip((*_POSITIONAL, "fns", "shuffle"), given, strict=True))
    unset = dict(zip(values, defaults, strict=True))
    older = bool(args) and not hasattr(args[0], "__index__")
    names = ("fns", "shuffle", *_POSITIONAL) if older else _POSITIONAL
    if len(args) > len(names):
        raise TypeError(f"Loader takes at most {len(names) + 2} positional arguments.")
    for name, value in zip(names, args, strict=False):
        if values[name] != unset[name]:
            raise TypeError(f"Loader got {name} both by position and by name.")
        values[name] = value
    return values.values()
