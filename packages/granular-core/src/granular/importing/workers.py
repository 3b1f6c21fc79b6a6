"""Run functions on chunks in order, in worker processes once that pays."""

import collections
import functools
import operator
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from granular.importing.importer import Chunk
from granular.workers import Future, Pool, WorkerDiedError, cores

# Work that ends sooner than this is over before a process could start.
INLINE_SECONDS = 0.3

Task = tuple[Chunk, Callable[[Chunk], Any]]


class Workers:
    """Up to `count` processes, or by default one for each core if the work proves long."""

    def __init__(self, count: int | None) -> None:
        self._count = (cores() if cores() > 1 else 0) if count is None else count
        self._inline_seconds = INLINE_SECONDS if count is None else 0.0
        self._pool: Pool[Callable[[], Any], Any] | None = None

    def map(self, tasks: Iterable[Task]) -> Iterator[tuple[Chunk, Any]]:
        """Yield each chunk with its function's result, holding few of either at a time."""
        ahead: collections.deque[tuple[Chunk, Future[Any, Any]]] = collections.deque()
        for chunk, function in tasks:
            if not self._count or self._inline_seconds > 0:
                started = time.perf_counter()
                result = function(chunk)
                self._inline_seconds -= time.perf_counter() - started
                yield chunk, result
                continue
            self._pool = self._pool or Pool(operator.call, "import", processes=True)
            ahead.append((chunk, self._pool.submit(functools.partial(function, chunk))))
            self._pool.grow(min(len(ahead), self._count))
            if len(ahead) > self._count + 1:
                yield _answer(*ahead.popleft())
        while ahead:
            yield _answer(*ahead.popleft())

    def close(self) -> None:
        """End the processes, whatever they are doing."""
        if self._pool:
            self._pool.close()


def _answer(chunk: Chunk, future: Future[Any, Any]) -> tuple[Chunk, Any]:
    try:
        return chunk, future.result()
    except WorkerDiedError:
        raise ChildProcessError(
            f"Worker processes keep dying on the rows from {chunk.where(0)}. If memory ran out, "
            "lower --workers. With --workers 0, the work runs in this process."
        ) from None
