"""Add, drop and rename the columns of a dataset."""

import collections
import contextlib
import dataclasses
import functools
import math
import time
import uuid
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import cloudpickle

from bagfile.storage import AnyPath
from granular import datasets
from granular.datasets import ColumnChange, EncodedColumn, Reader, check_keys
from granular.ray.actors import Actors
from granular.tools.column_types import ColumnType, as_column
from granular.tools.plain_values import Progress
from granular.workers import Future, Pool, cores, files_read
from granular.workers import fingerprint as fingerprint_of

# About how many stored bytes make a batch, unless 1,000 datapoints have fewer.
BATCH_BYTES = 4 << 20
# Processes take time to start, so they are for work that would take longer than this.
WORTH_PROCESSES_SECONDS = 3.0
# About how many stored batches a call computes again, at most, before it goes on from them.
MAX_COMPARED = 16
# What a function holds may grow by this much in a batch, as a count or a log of its calls does.
MAX_GROWTH_BYTES = 32

Function = Callable[[dict[str, Any]], Mapping[str, Any]]
Encoded = dict[str, EncodedColumn]


class _Task(NamedTuple):
    """A range of datapoints, and the types of their new columns once those are known."""

    rows: range
    types: dict[str, ColumnType] | None


class _Result(NamedTuple):
    """A batch's new columns. The first also tells their types, and which files it has read."""

    encoded: Encoded
    types: dict[str, ColumnType]
    files: list[str]


Run = Callable[[Sequence[_Task]], Generator[_Result, None, None]]


@dataclasses.dataclass
class _Job:
    """Makes the new columns of a range of datapoints, in this process or another."""

    reader: Reader
    function: Function
    keys: list[str]
    spec: Mapping[str, str]
    options: Mapping[str, Mapping[str, Any]]

    def __call__(self, task: _Task) -> _Result:
        rows, types = task
        batch = self.reader.take(rows, self.keys)
        if types:
            return _Result(self.encode(self.compute(batch, rows), rows, types), types, [])
        with files_read() as files:
            columns = self.compute(batch, rows)
        if unknown := [key for key in [*self.spec, *self.options] if key not in columns]:
            raise ValueError(f"The function gave no key {unknown[0]!r}, but only {list(columns)}.")
        types = {key: ColumnType.of(values, self.spec.get(key)) for key, values in columns.items()}
        return _Result(self.encode(columns, rows, types), types, files)

    def compute(self, batch: dict[str, Any], rows: range) -> dict[str, Any]:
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

    def encode(self, columns: dict[str, Any], rows: range, types: dict[str, ColumnType]) -> Encoded:
        where = f"datapoints {rows[0]} to {rows[-1]}"
        if columns.keys() != types.keys():
            raise ValueError(
                f"The function gave the keys {list(columns)} for {where}, but "
                f"{list(types)} for the first."
            )
        encoded = {}
        for key, kind in types.items():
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
    ray: bool | Mapping[str, Any] = False,
    fingerprint: str | None = None,
    progress: Progress = None,
) -> dict[str, str]:
    """Add the columns that a function computes to a dataset, and return their types.

    The dataset changes in one step at the end, and no other column is rewritten. If the call is
    interrupted, the same call continues where it stopped.

    Args:
        dataset: The dataset's path or URL.
        function: Takes a batch as a dict of columns, as `reader.take` returns it. Returns a dict of
            new columns, each with one value for each datapoint.
        keys: The keys that the function gets. By default it gets all keys.
        spec: The types of some or all new keys. Other types are inferred from the first batch.
        options: For each new key, how to encode it.
        overwrite: Whether a new column may replace an existing column.
        batch_size: How many datapoints the function gets in one call. The default is 1,000, or
            fewer if they are large.
        workers: The number of processes, or 0 to work in this process. By default there is one for
            each core, if the job is long and the function can be pickled.
        ray: Whether to run the function on a Ray cluster, by default in as many workers as fit. A
            dict gives the options of their actors, such as `{"num_gpus": 1}`.
        fingerprint: A string that names this version of the function. The work of an interrupted
            call is kept only if its fingerprint was the same. By default, the function's code and
            the values that it uses are hashed, and some stored batches are computed again and
            compared.
        progress: Called with the number of rows done and the total.
    """
    if (workers is not None and workers < 0) or (batch_size is not None and batch_size < 1):
        raise ValueError("workers must be 0 or more, and batch_size 1 or more.")
    on_ray = isinstance(ray, Mapping) or ray
    if on_ray and workers == 0:
        raise ValueError("On Ray, workers must be 1 or more.")
    keys = keys if keys is None or isinstance(keys, str) else list(keys)
    code = fingerprint if fingerprint is not None else fingerprint_of(function) or uuid.uuid4().hex
    request = [keys, spec, options]
    with ColumnChange(dataset, repr([code, request])) as change, contextlib.ExitStack() as stack:
        if change.recovered:
            return change.recovered
        reader = stack.enter_context(datasets.open(change.directory))
        if not (length := len(reader)):
            raise ValueError(f"{dataset} has no datapoints to compute a column from.")
        size = batch_size or min(max(BATCH_BYTES * length // reader.size, 1), 1000)
        batches = [range(start, min(start + size, length)) for start in range(0, length, size)]
        wanted = check_keys(reader.spec if keys is None else keys, reader.spec)
        job = _Job(reader, function, wanted, spec or {}, options or {})
        run: Run = functools.partial(_run, job, workers=0)
        if on_ray:
            actors = Actors(job, workers, ray if isinstance(ray, Mapping) else {})
            run = stack.enter_context(actors).map
        [(first, types, files)] = run([_Task(batches[0], None)])
        if (taken := [key for key in types if key in change.spec]) and not overwrite:
            raise ValueError(
                f"{dataset} has the key {taken[0]!r} already. Return only new keys, or pass "
                "overwrite=True to replace it."
            )
        added = {key: kind.name for key, kind in types.items()}
        tasks = [_Task(rows, types) for rows in batches]
        head = [first]
        if fingerprint is not None:
            done = change.begin(added, repr([code, request, size, types]))
        else:
            # Looked at again, since a first call may set the function up, as it does a tokeniser.
            state = fingerprint_of(function)
            name = repr([state or code, files, request, size, types])
            if done := change.begin(added, name):
                stored = tasks[: math.ceil(done / size)]
                head += (result.encoded for result in run(stored[1:2]))
                if not _can_go_on(change, run, function, state, stored, head):
                    change.discard()
                    done = 0
        for rows, encoded in zip(batches, head, strict=False):
            change.extend_encoded(encoded, rows.start)
            done = max(done, rows.stop)
        if progress:
            progress(done, length)
        rest = tasks[done // size :] if done < length else []
        results = run(rest) if on_ray else _run(job, rest, workers)
        stack.callback(results.close)
        for (rows, _), result in zip(rest, results, strict=True):
            change.extend_encoded(result.encoded, rows.start)
            if progress:
                progress(rows.stop, length)
        stack.close()
        change.commit({key: key for key in change.spec if key not in added})
    return added


def _can_go_on(
    change: ColumnChange,
    run: Run,
    function: Function,
    before: tuple[str, int] | None,
    stored: Sequence[_Task],
    head: Sequence[Encoded],
) -> bool:
    """Tell whether a function would give the stored batches, of which it has just made the `head`.

    Args:
        before: Its fingerprint after the first batch.
    """

    def agree(tasks: Sequence[_Task], found: Iterable[Encoded]) -> bool:
        pairs = zip(tasks, found, strict=False)
        return all(change.matches(encoded, task.rows.start) for task, encoded in pairs)

    state = fingerprint_of(function)
    # One that gathers what it sees, as to find duplicates, has to see every batch.
    if not (before and state) or state[1] > before[1] + MAX_GROWTH_BYTES or not agree(stored, head):
        return False
    sample = stored[: len(head) - 1 : -max(len(stored) // MAX_COMPARED, 16)]
    if agree(sample, [result.encoded for result in run(sample)]):
        return True
    if fingerprint_of(function) != state:  # It has now seen batches out of turn.
        change.discard()
        raise ValueError(
            "The function keeps state between batches, so it cannot go on from where it was "
            "stopped. Those rows are deleted now: run the program again."
        )
    return False


def _can_pickle(function: Function) -> bool:
    try:
        cloudpickle.dumps(function)
    except Exception:
        return False
    return True


def _run(job: _Job, tasks: Sequence[_Task], workers: int | None) -> Generator[_Result, None, None]:
    """Yield the results in order, holding few of them at a time."""
    done, started = 0, time.monotonic()
    while not workers and done < len(tasks):
        yield job(tasks[done])
        done, spent = done + 1, time.monotonic() - started
        is_long = spent > 0.2 and spent / done * (len(tasks) - done) > WORTH_PROCESSES_SECONDS
        if workers is None and is_long:
            workers = cores() if cores() > 1 and _can_pickle(job.function) else 0
    if not workers or done == len(tasks):
        return
    pool = Pool(job, "add_columns", processes=True, user_code=[job.function])
    with contextlib.closing(pool):
        pool.grow(min(workers, len(tasks) - done))
        ahead: collections.deque[Future[_Task, _Result]] = collections.deque()
        for task in tasks[done:]:
            ahead.append(pool.submit(task))
            if len(ahead) > 2 * workers:
                yield ahead.popleft().result()
        while ahead:
            yield ahead.popleft().result()


def drop_columns(dataset: AnyPath, keys: str | Iterable[str]) -> None:
    """Delete some keys of a dataset, in one step. No other column is rewritten."""
    keys = [keys] if isinstance(keys, str) else list(keys)
    with ColumnChange(dataset, f"drop {sorted(keys)}") as change:
        if change.recovered is not None:
            return
        dropped = check_keys(keys, change.spec)
        if not (kept := {key: key for key in change.spec if key not in dropped}):
            raise ValueError(f"A dataset needs a key. To delete all of {dataset}, delete it.")
        change.commit(kept)


def rename_columns(dataset: AnyPath, names: Mapping[str, str]) -> None:
    """Rename keys of a dataset in one step, given a dict from old name to new name."""
    with ColumnChange(dataset, f"rename {sorted(names.items())}") as change:
        if change.recovered is not None:
            return
        check_keys(names, change.spec)
        kept: dict[str, str] = {}
        for key in change.spec:
            if (other := kept.setdefault(names.get(key, key), key)) != key:
                raise ValueError(
                    f"The keys {other!r} and {key!r} would both be named {names.get(key, key)!r}. "
                    "Drop one of them first, or choose another name."
                )
        change.commit(kept)
