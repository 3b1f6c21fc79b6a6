"""The loader: batches from a source, the same on any number of workers and ranks."""

import threading
import warnings
from collections import deque
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, Self

from granular.loading.chain import as_source, whole
from granular.loading.collate import split
from granular.loading.fetch import Fetcher
from granular.loading.order import derive
from granular.loading.seeding import Seeder, draws_from_globals
from granular.loading.shared import SharedArray

if TYPE_CHECKING:
    from granular.loading.pool import Pool

__all__ = ["Loader", "SharedArray"]

Executor = Literal["auto", "inline", "thread", "process"]

_POSITIONAL = ("prefetch", "workers", "recycle_after", "shard_id", "num_shards", "mp")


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
            step before running your code for a datapoint.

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
        self._fetcher = Fetcher(chain, batch, shard_id, num_shards, keys, seeder)
        self._executor = self._choose(executor, user_code)
        if self._executor == "thread" and seeder:
            if chain._end != 0 and draws_from_globals(lambda: chain(0)):
                raise ValueError(
                    "The source draws from a global random generator, which threads share, so "
                    "batches would differ between runs. Use the seed that Transform passes, "
                    "another executor, or seed_globals=False."
                )
            self._fetcher.seeder = None
        self._ready: deque[dict[Any, Any]] = deque()
        self._error: BaseException | None = None
        self._pool: Pool | None = None
        self._consumed, self._count = 0, 1
        self._closed = self._finished = False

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
        return dict(self._fetcher.root.spec())

    @property
    def executor(self) -> Executor:
        """Where the work runs: `'inline'`, `'thread'` or `'process'`."""
        return self._executor

    @property
    def consumed(self) -> int:
        """How many steps all shards together have delivered. Assign to it to seek."""
        end = self._source._end
        return self._consumed if end is None else min(self._consumed, end)

    @consumed.setter
    def consumed(self, step: int) -> None:
        step, end = whole("step", step, 0), self._source._end
        if end is not None and step > end:
            raise ValueError(f"Cannot go to step {step}: the source ends after {end} steps.")
        self._ready.clear()
        self._consumed, self._count, self._error, self._finished = step, 1, None, False
        if self._pool is not None and self._pool.running:
            self._pool.seek(step)

    def save(self) -> dict[str, Any]:
        """Return the position, as a dict that JSON can hold. It is the same on all shards."""
        fingerprint = f"{derive('order', self._source._order()):016x}"
        return {"step": self.consumed, "seed": self._seed, "fingerprint": fingerprint}

    def load(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, with any batch size and any workers and shards.

        Raises ValueError if the state belongs to another order.
        """
        if not isinstance(state, Mapping) or "step" not in state:
            raise ValueError(f"load() needs a dict with a 'step', as from save(), not {state!r}.")
        ours = self.save()
        for key in ("seed", "fingerprint"):
            if key in state and state[key] != ours[key]:
                raise ValueError(
                    f"The state belongs to a different order: its {key} is {state[key]!r}, but "
                    f"this loader's is {ours[key]!r}, for {self._source._order()}. Use the seeds, "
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
        self.consumed = state["step"]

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
        step = self._consumed
        try:
            while not self._ready:
                self._refill()
            self._consumed = step + self._fetcher.stride
            return self._ready.popleft()
        except BaseException:
            # Also for Ctrl-C at any point: the next call starts afresh at the same step.
            self._consumed = step
            self._stop()
            raise

    def _refill(self) -> None:
        if self._error is not None:
            raise self._error
        self._start()
        count = self._fetcher.remaining(self._consumed, self._count)
        if not count:
            self._finished = True
            raise StopIteration
        if self._executor == "inline" and self._fetcher.seeder:
            self._check_thread(stacklevel=4)
        results = self._pool.next() if self._pool else [self._fetcher(self._consumed, count)]
        for fetched in results:
            self._ready.extend(split(fetched.columns, self._fetcher.batch, fetched.count))
            self._count, self._error = fetched.advice, fetched.error

    def _start(self) -> None:
        if self._closed:
            raise ValueError("The loader is closed. Make a new one, and load() this one's save().")
        if self._executor == "inline" or (self._pool and self._pool.running):
            return
        if self._fetcher.remaining(self._consumed, 1):
            from granular.loading.pool import Pool  # Keeps `import granular` quick.

            processes = self._executor == "process"
            pool = Pool(self._fetcher, processes, self._workers, self._prefetch, self._mp)
            try:
                pool.seek(self._consumed)
            except BaseException:
                pool.close()
                raise
            self._pool = pool

    def _stop(self) -> None:
        self._ready.clear()
        self._count, self._error = 1, None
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
