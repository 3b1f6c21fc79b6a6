"""Run functions on chunks in order: on threads while Arrow does the work, or else in processes."""

import collections
import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from granular.importing.importer import Chunk
from granular.workers import Future, Pool, WorkerDiedError, cores

# Work that ends sooner than this is over before a process could start.
INLINE_SECONDS = 0.3


class Outcome(NamedTuple):
    """What a task gives, and whether it made Python objects for its values, which holds the GIL."""

    value: Any
    in_python: bool


Task = tuple[Chunk, Callable[[Chunk], Outcome]]


class Workers:
    """Up to `count` threads or processes. By default, one for each core once that pays."""

    def __init__(self, count: int | None) -> None:
        self._count = (cores() if cores() > 1 else 0) if count is None else count
        self._inline_seconds = INLINE_SECONDS if count is None else 0.0
        self._pools: dict[bool, Pool[Callable[[], Any], Any]] = {}
        self._in_python = 0  # How many of the latest tasks were, in a row.

    def map(self, tasks: Iterable[Task]) -> Iterator[tuple[Chunk, Any]]:
        """Yield each chunk with its function's value, holding few of either at a time."""
        ahead: collections.deque[tuple[Chunk, Future[Any, Any]]] = collections.deque()
        for chunk, function in tasks:
            processes = not chunk.threads or self._in_python > 1
            if not self._count or (processes and self._inline_seconds > 0):
                while ahead:
                    yield self._counted(*_answer(*ahead.popleft()))
                started = time.perf_counter()
                outcome = function(chunk)
                self._inline_seconds -= time.perf_counter() - started
                yield self._counted(chunk, outcome)
                continue
            if processes not in self._pools:
                self._pools[processes] = Pool(operator.call, "import", processes=processes)
            pool = self._pools[processes]
            ahead.append((chunk, pool.submit(functools.partial(function, chunk))))
            pool.grow(min(len(ahead), self._count))
            if len(ahead) > self._count + 1:
                yield self._counted(*_answer(*ahead.popleft()))
        while ahead:
            yield self._counted(*_answer(*ahead.popleft()))

    def _counted(self, chunk: Chunk, outcome: Outcome) -> tuple[Chunk, Any]:
        self._in_python = self._in_python + 1 if outcome.in_python else 0
        return chunk, outcome.value

    def close(self) -> None:
        """End the workers, whatever they are doing."""
        for pool in self._pools.values():
            pool.close()


def _answer(chunk: Chunk, future: Future[Any, Any]) -> tuple[Chunk, Any]:
    try:
        return chunk, future.result()
    except WorkerDiedError:
        raise ChildProcessError(
            f"Worker processes keep dying on the rows from {chunk.where(0)}. If memory ran out, "
            "lower --workers. With --workers 0, the work runs in this process."
        ) from None
