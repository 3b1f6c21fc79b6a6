"""The loader: batches from a source, the same on any number of workers and ranks."""

import contextlib
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NoReturn, Self

from granular.arguments import whole
from granular.loading import settings
from granular.loading.chain import as_source
from granular.loading.course import Course
from granular.loading.feed import Executor, Feed
from granular.loading.fetch import BatchTransform, Fetcher
from granular.loading.planner import Planner
from granular.loading.plans import Bucket, Pack
from granular.loading.seeding import Seeder, on_main_thread

__all__ = ["Bucket", "Loader", "Pack"]

_NO_DATASET = "Iterate over it in place of torch's DataLoader, not inside one."


class Loader:
    """An iterator over batches of a source's datapoints, which must be dicts.

    Row `j` of a batch is the source at step `consumed + shard_id * batch + j`. Numbers and arrays
    come stacked, strings and other objects as lists, and dicts stay nested. Batches are
    writable, and the loader never touches one again. It ends if its source does, and the next
    loop over it starts a new pass. Threads may share it.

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
            step before running your code for a datapoint or a batch. Generators that your code
            holds are seeded regardless.
        plan: A `Bucket` or a `Pack`, to group examples by length instead of taking them in turn.
        batch_transform: A function that the workers apply to each whole batch. It gets `seed` if
            it takes one.
        skip_damaged: Whether to leave out, and count, datapoints that raise `CorruptBagError`.
    """

    def __init__(
        self,
        source: Any,
        batch: int,
        prefetch: int = 8,
        workers: int = 32,
        recycle_after: int | bool = False,
        shard_id: int = 0,
        num_shards: int = 1,
        mp: Any = None,
        *,
        ragged: Iterable[str] = (),
        executor: Executor = "auto",
        seed_globals: bool = True,
        plan: Bucket | Pack | None = None,
        batch_transform: Callable[..., Any] | None = None,
        skip_damaged: bool = False,
    ) -> None:
        if isinstance(prefetch, list | tuple):
            raise TypeError(
                "Loader's third argument is prefetch, not a list of functions. Wrap the source "
                "instead: sources.Transform(sources.Epochs(reader, shuffle=True, seed=0), fn)."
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
        prefetch, workers = whole("prefetch", prefetch, 0), whole("workers", workers, 0)
        chain = as_source(source)
        seed = chain._first_seed()
        seeder = None
        if chain._has_user_code():
            seeder = Seeder(seed, chain._user_code(), seed_globals and on_main_thread())
        if isinstance(ragged, bool):
            raise TypeError(f"ragged must list the keys whose shape varies, not be {ragged}.")
        keys = (ragged,) if isinstance(ragged, str) else tuple(ragged)
        transform = None
        if batch_transform is not None:
            transform = BatchTransform(batch_transform, seed, seed_globals)
        course = (
            Planner(chain, plan, batch, shard_id, num_shards, skip_damaged, seeder)
            if plan
            else Course(chain, batch * num_shards)
        )
        processes = workers and executor in ("auto", "process") and seeder
        with settings.trial(chain._user_code()) if processes else contextlib.nullcontext():
            fetcher = Fetcher(
                chain, batch, shard_id, num_shards, keys, seeder, plan, transform, skip_damaged
            )
        self._feed = Feed(fetcher, course, executor, workers, prefetch, mp, seed_globals)

    @property
    def spec(self) -> dict[Any, Any]:
        """Each key's `(dtype, shape)` without the batch axis, taken from the source's step 0.

        The sizes of a ragged key are None, and a key that comes as a list has dtype `object`.
        """
        return copy.deepcopy(self._feed.fetcher.spec)

    @property
    def executor(self) -> Executor:
        """Where the work runs: `'inline'`, `'thread'` or `'process'`."""
        return self._feed.executor

    @property
    def consumed(self) -> int:
        """How many steps all shards together have delivered in this pass. Assign to it to seek.

        Under a plan, it is the first step of the window that is being delivered.
        """
        with self._feed.turns.lock:
            return self._feed.course.step_at(self._feed.position)

    @consumed.setter
    def consumed(self, step: int) -> None:
        self._feed.seek(step)

    def __len__(self) -> int:
        """Count this shard's batches in a whole pass, wherever the loader is now."""
        if (end := self._feed.course.source._end) is None:
            raise TypeError(
                "This loader never ends, so it has no length. To give it one, pass epochs= to "
                f"Epochs. {_NO_DATASET}"
            )
        with self._feed.turns.lock:
            return self._feed.course.total(end)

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
        return self._feed.stats()

    def save(self) -> dict[str, Any]:
        """Return the position, as a dict that JSON can hold. It is the same on all shards."""
        return self._feed.save()

    def load(self, state: Mapping[str, Any]) -> None:
        """Continue from a saved position, with any workers, shards and (unless bucketed) batch.

        Raises ValueError if the state belongs to another order or another dataset.
        """
        self._feed.load(state)

    def next_pass(self) -> None:
        """Go to the start of the next pass, for any thread to read."""
        self._feed.next_pass()

    def state_dict(self) -> dict[str, Any]:
        """Return `save()`, under the name that PyTorch's checkpointing looks for."""
        return self.save()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Call `load()`, under the name that PyTorch's checkpointing looks for."""
        self.load(state_dict)

    def __iter__(self) -> Self:
        """Return the loader, to go on from where it is or, if it has run out, in a new pass."""
        self._feed.warm_up()
        return self

    def __next__(self) -> dict[Any, Any]:
        return self._feed.next()

    def close(self) -> None:
        """Stop the workers. That also happens at the source's end, and when the loader is freed."""
        self._feed.close()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_feed": copy.copy(self._feed)}  # Each copy has its own position.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
