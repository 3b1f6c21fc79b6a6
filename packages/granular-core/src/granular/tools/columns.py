"""Add, drop and rename the columns of a dataset."""

import collections
import contextlib
import dataclasses
import functools
import inspect
import pickle
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

import cloudpickle
from xxhash import xxh3_128_hexdigest

from bagfile.storage import AnyPath
from granular import datasets
from granular.datasets import ColumnChange, EncodedColumn, Reader, check_keys
from granular.tools.column_types import ColumnType, as_column
from granular.tools.plain_values import Progress
from granular.workers import Future, Pool, cores

# About how many stored bytes make a batch, unless 1,000 datapoints have fewer.
BATCH_BYTES = 4 << 20
# Processes take time to start, so they are for work that would take longer than this.
WORTH_PROCESSES_SECONDS = 3.0

Function = Callable[[dict[str, Any]], Mapping[str, Any]]
Encoded = dict[str, EncodedColumn]


@dataclasses.dataclass
class _Job:
    """Makes the new columns of a range of datapoints, in this process or another."""

    reader: Reader
    function: Function
    keys: list[str]
    options: Mapping[str, Mapping[str, Any]]
    types: dict[str, ColumnType] = dataclasses.field(default_factory=dict)

    def __call__(self, rows: range) -> Encoded:
        return self.encode(self.compute(rows), rows)

    def compute(self, rows: range) -> dict[str, Any]:
        batch = self.reader.take(rows, self.keys)
        try:
            result = self.function(batch)
        except Exception as error:
            error.add_note(f"Raised by the function on datapoints {rows[0]} to {rows[-1]}.")
            raise
        if not isinstance(result, Mapping) or not result:
            raise TypeError(f"The function must return a dict of new columns, not {result!r:.60}.")
        columns = {key: as_column(key, values) for key, values in result.items()}
        for key, column in columns.items():
            if len(column) != len(rows):
                raise ValueError(
                    f"The function got {len(rows)} datapoints, but gave {len(column)} values of "
                    f"the key {key!r}. To leave datapoints out, use sources.Filter."
                )
        return columns

    def encode(self, columns: dict[str, Any], rows: range) -> Encoded:
        where = f"datapoints {rows[0]} to {rows[-1]}"
        if columns.keys() != self.types.keys():
            raise ValueError(
                f"The function gave the keys {list(columns)} for {where}, but "
                f"{list(self.types)} for the first."
            )
        encoded = {}
        for key, kind in self.types.items():
            try:
                values = kind.convert(columns[key])
                encoded[key] = EncodedColumn(kind.name, values, options=self.options.get(key))
            except (TypeError, ValueError, OverflowError) as error:
                raise ValueError(
                    f"Cannot store the key {key!r} of {where} as {kind.name!r}. Give its type in "
                    f"spec=. {error}"
                ) from error
        return encoded


def add_columns(
    dataset: AnyPath,
    function: Function,
    *,
    keys: str | Iterable[str] | None = None,
    spec: Mapping[str, str] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    overwrite: bool = False,
    batch_size: int | None = None,
    workers: int | None = None,
    fingerprint: str | None = None,
    progress: Progress = None,
) -> dict[str, str]:
    """Add the columns that a function computes to a local dataset, and return their types.

    The dataset changes in one step at the end, and no other column is rewritten. If the call
    is stopped, the same call goes on from where it was.

    Args:
        function: Takes a dict of columns, as `reader.take` gives, and returns a dict of new ones.
        keys: The keys that the function gets. By default all.
        spec: The types of some new keys. The others' follow from the first batch.
        options: Each new key's options for its encoder.
        overwrite: Let a new column replace one that exists.
        batch_size: How many datapoints the function gets. By default 1,000, or fewer large ones.
        workers: The number of processes: with 0 none, and by default one for each core if the
            work is long and the function can be pickled.
        fingerprint: A text that names this version of the function. A stopped call's work is
            kept if the text is the same. By default it follows from the function's code, what
            it holds, and its result for the first batch.
        progress: Called with the rows done, and their total.
    """
    if (workers is not None and workers < 0) or (batch_size is not None and batch_size < 1):
        raise ValueError("workers must be 0 or more, and batch_size 1 or more.")
    pickled = _hash(function)
    with ColumnChange(dataset) as change, datasets.open(change.directory) as reader:
        if not (length := len(reader)):
            raise ValueError(f"{dataset} has no datapoints to compute a column from.")
        size = batch_size or min(max(BATCH_BYTES * length // reader.size, 1), 1000)
        batches = [range(start, min(start + size, length)) for start in range(0, length, size)]
        wanted = check_keys(reader.spec if keys is None else keys, reader.spec)
        job, given = _Job(reader, function, wanted, options or {}), spec or {}
        columns = job.compute(batches[0])
        if unknown := [key for key in [*given, *job.options] if key not in columns]:
            raise ValueError(f"The function gave no key {unknown[0]!r}, but only {list(columns)}.")
        if (taken := [key for key in columns if key in change.spec]) and not overwrite:
            raise ValueError(
                f"{dataset} has the key {taken[0]!r} already. Return only new keys, or pass "
                "overwrite=True to replace it."
            )
        job.types = {key: ColumnType.of(values, given.get(key)) for key, values in columns.items()}
        added = {key: kind.name for key, kind in job.types.items()}
        first = job.encode(columns, batches[0])
        if fingerprint is None:
            fingerprint = (pickled or uuid.uuid4().hex) + xxh3_128_hexdigest(pickle.dumps(first))
        done = change.begin(added, repr([fingerprint, wanted, size, job.types, job.options]))
        change.extend_encoded(first, 0)
        done = max(done, len(batches[0]))
        if progress:
            progress(done, length)
        rest = batches[done // size :] if done < length else []
        with contextlib.closing(_run(job, rest, workers if pickled else workers or 0)) as results:
            for rows, encoded in results:
                change.extend_encoded(encoded, rows.start)
                if progress:
                    progress(rows.stop, length)
        reader.close()
        change.commit({key: key for key in change.spec if key not in added})
    return added


def _hash(function: Any) -> str | None:
    """Hash what a function is and holds, or return None if it cannot be pickled."""
    try:
        content = cloudpickle.dumps(function)
    except Exception:
        return None
    while isinstance(function, functools.partial):
        function = function.func
    # What can be imported is pickled as its name alone.
    module = inspect.getmodule(function)
    with contextlib.suppress(OSError, TypeError):
        if module and module.__name__ != "__main__":
            content += inspect.getsource(module).encode()
    return xxh3_128_hexdigest(content)


def _run(
    job: _Job, batches: Sequence[range], workers: int | None
) -> Generator[tuple[range, Encoded], None, None]:
    """Yield each batch with its result, in order, holding few results at a time."""
    done, started = 0, time.monotonic()
    while not workers and done < len(batches):
        yield batches[done], job(batches[done])
        done, spent = done + 1, time.monotonic() - started
        is_long = spent > 0.2 and spent / done * (len(batches) - done) > WORTH_PROCESSES_SECONDS
        if workers is None and is_long and cores() > 1:
            workers = cores()
    if not workers or done == len(batches):
        return
    pool = Pool(job, "add_columns", processes=True, user_code=[job.function])
    with contextlib.closing(pool):
        pool.grow(min(workers, len(batches) - done))
        ahead: collections.deque[Future[range, Encoded]] = collections.deque()
        for rows in batches[done:]:
            ahead.append(pool.submit(rows))
            if len(ahead) > 2 * workers:
                yield ahead[0].job, ahead.popleft().result()
        while ahead:
            yield ahead[0].job, ahead.popleft().result()


def drop_columns(dataset: AnyPath, keys: str | Iterable[str]) -> None:
    """Delete some keys of a local dataset, in one step. No other column is rewritten."""
    with ColumnChange(dataset) as change:
        dropped = check_keys(keys, change.spec)
        if not (kept := {key: key for key in change.spec if key not in dropped}):
            raise ValueError(f"A dataset needs a key. To delete all of {dataset}, delete it.")
        change.commit(kept)


def rename_columns(dataset: AnyPath, names: Mapping[str, str]) -> None:
    """Rename keys of a local dataset in one step, given a dict from old name to new name."""
    with ColumnChange(dataset) as change:
        check_keys(names, change.spec)
        kept: dict[str, str] = {}
        for key in change.spec:
            if (other := kept.setdefault(names.get(key, key), key)) != key:
                raise ValueError(
                    f"The keys {other!r} and {key!r} would both be named {names.get(key, key)!r}. "
                    "Drop one of them first, or choose another name."
                )
        change.commit(kept)
