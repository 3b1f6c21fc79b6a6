"""Run a function on chunks in order, in the loader's worker processes once that pays."""

import collections
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import cloudpickle

from granular.cores import cores
from granular.importing.importer import Chunk
from granular.loading.fetch import Fetched
from granular.loading.process import Process

# Work that ends sooner than this is over before a process could start.
INLINE_SECONDS = 0.3

Task = tuple[Chunk, Callable[[Chunk], Any]]


@dataclass
class _Job:
    """A pickled task, in the form of a loader's job."""

    task: bytes
    size = 1

    def first_step(self) -> int:
        return 0


class _Runner:
    """What a worker has in place of a loader's fetcher."""

    remote = False

    def __call__(self, job: _Job) -> Fetched:
        try:
            chunk, function = pickle.loads(job.task)
            return Fetched({"result": pickle.dumps(function(chunk), 5)}, 1)
        except Exception as error:
            try:
                failure = pickle.dumps(pickle.loads(pickle.dumps(error)))
            except Exception:
                failure = pickle.dumps(RuntimeError(f"{type(error).__name__}: {error}"))
            return Fetched({"failure": failure}, 0)


class Workers:
    """Up to `count` processes, or by default one for each core if the work proves long."""

    def __init__(self, count: int | None) -> None:
        self._count = (cores() if cores() > 1 else 0) if count is None else count
        self._patience = INLINE_SECONDS if count is None else 0.0
        self._threads = ThreadPoolExecutor(max(self._count, 1), "granular-import")
        self._own = threading.local()
        # The user has no settings or classes here.
        payload = b"".join(map(pickle.dumps, ([], _Runner(), {})))
        self._processes = [Process(payload, None) for _ in range(self._count)]
        self._idle = list(self._processes)

    def map(self, tasks: Iterable[Task]) -> Iterator[tuple[Chunk, Any]]:
        """Yield each chunk with its function's result, holding few of either at a time."""
        ahead: collections.deque[tuple[Chunk, Future[Any]]] = collections.deque()
        for chunk, function in tasks:
            if not self._count or self._patience > 0:
                started = time.perf_counter()
                result = function(chunk)
                self._patience -= time.perf_counter() - started
                yield chunk, result
                continue
            job = _Job(cloudpickle.dumps((chunk, function)))
            ahead.append((chunk, self._threads.submit(self._ask, job)))
            if len(ahead) > self._count + 1:
                yield _answer(*ahead.popleft())
        while ahead:
            yield _answer(*ahead.popleft())

    def _ask(self, job: Any) -> list[Fetched]:
        # A worker dies with the thread that started it, so each thread keeps its own.
        if not hasattr(self._own, "process"):
            self._own.process = self._idle.pop()
        process: Process = self._own.process
        return process.fetch(job)

    def close(self) -> None:
        """End the processes, whatever they are doing."""
        for process in self._processes:
            process.cancel()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            process.close()


def _answer(chunk: Chunk, future: "Future[list[Fetched]]") -> tuple[Chunk, Any]:
    [fetched] = future.result()
    if fetched.error is not None:
        raise ChildProcessError(
            f"Worker processes keep dying on the rows from {chunk.where(0)}. If memory ran out, "
            "lower --workers. With --workers 0, the work runs in this process."
        )
    if "failure" in fetched.columns:
        raise pickle.loads(fetched.columns["failure"])
    return chunk, pickle.loads(fetched.columns["result"])
