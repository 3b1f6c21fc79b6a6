"""Workers that fetch ahead: threads that do the work themselves, or that each drive a process."""

import os
import queue
import threading
import time
import weakref
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from bagfile.columns import stops
from granular.cores import cores
from granular.loading.course import Course, Job
from granular.loading.fetch import Fetched, Fetcher
from granular.loading.pickling import dump_for_worker
from granular.loading.process import Process
from granular.loading.worker import measured

STORE_THREADS = 4  # So many threads start at once if they will wait for a store.
PATIENCE = 5.0  # Seconds that closing waits for threads, which cannot be killed.


@dataclass
class _Task:
    job: Job
    fetcher: Fetcher | None  # None if a process does the work.
    wanted: bool = True
    results: "queue.SimpleQueue[list[Fetched]]" = field(default_factory=queue.SimpleQueue)


class _Crew:
    """The threads and processes.

    Running threads and a finalizer keep this alive. The source may lead back to the loader, so
    nothing here may hold on to it, or to results, beyond a fetch: the loader would never be freed.
    """

    def __init__(self) -> None:
        self.pid = os.getpid()
        self.todo: queue.SimpleQueue[weakref.ref[_Task] | None] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []
        self.processes: list[Process] = []
        self.started: list[None] = []  # One item for each worker that is ready.
        self.closed = False
        self.stop = threading.Event()  # Ends the threads' waits for a store.

    def add(self, process: Process | None) -> None:
        """Start a thread that drives a process, or that works by itself."""
        if process is not None:
            self.processes.append(process)
        thread = threading.Thread(
            target=self._work, args=(process,), name="granular-loader", daemon=True
        )
        thread.start()
        self.threads.append(thread)

    def close(self) -> None:
        """End all workers."""
        if os.getpid() != self.pid:
            return  # After a fork, they belong to the parent.
        self.closed = True
        self.stop.set()
        for _ in self.threads:
            self.todo.put(None)
        for process in self.processes:
            process.cancel()
        deadline = time.monotonic() + PATIENCE
        # The garbage collector may call this on one of our own threads.
        if threading.current_thread() not in self.threads:
            for thread in self.threads:
                thread.join(max(0, deadline - time.monotonic()))

    def _work(self, process: Process | None) -> None:
        stops.set((self.stop,))
        try:
            if process is not None:
                process.prepare()
            self.started.append(None)
            while (reference := self.todo.get()) is not None and not self.closed:
                _run(reference(), process)
        finally:
            if process is not None:
                process.close()


def _run(task: _Task | None, process: Process | None) -> None:
    if task is None or not task.wanted:
        return
    try:
        if process is not None:
            task.results.put(process.fetch(task.job))
        elif task.fetcher is not None:
            task.results.put([measured(task.fetcher, task.job)])
    except BaseException as error:  # The consumer must hear, or it would wait for ever.
        task.results.put([Fetched({}, 0, error)])


class Pool:
    """Delivers consecutive fetches in order.

    It starts with a worker for each core, and adds more, up to `limit`, only while the consumer
    waits for workers that are themselves waiting for input.
    """

    def __init__(
        self,
        fetcher: Fetcher,
        course: Course,
        processes: bool,
        limit: int,
        prefetch: int,
        context: Any,
    ) -> None:
        self.course = course
        self.fetcher, self.limit, self.prefetch, self.context = fetcher, limit, prefetch, context
        self.large: list[Any] = []
        self.payload = _payload(fetcher, self.large) if processes else None
        self.cores = cores()
        self.pending: deque[_Task] = deque()
        self.position, self.count = 0, 1
        self.crew = _Crew()
        self._finalizer = weakref.finalize(self, self.crew.close)

    @property
    def running(self) -> bool:
        """Whether the workers are ours and at work. A fork or the start of exit ends that."""
        return self.crew.pid == os.getpid() and not self.crew.closed

    def seek(self, position: int) -> None:
        """Drop what was fetched ahead, and start again at a position."""
        self._drop()
        self.position, self.count = position, 1
        waits = self.fetcher.remote and self.payload is None
        self._grow(max(self.cores, STORE_THREADS * waits))
        self._submit()

    def next(self) -> list[Fetched]:
        """Wait for the next fetch."""
        task = self.pending[0]
        waited = task.results.empty()
        results: list[Fetched] = []
        while not results:
            try:
                results = task.results.get(timeout=0.25)
            except queue.Empty:
                for process in self.crew.processes:
                    process.check()
            if not task.wanted or self.crew.closed:
                raise ValueError("Another thread closed or moved the loader during next().")
        self.pending.popleft()
        last = results[-1]
        self.count = last.advice
        if waited and last.load < 1 and len(self.crew.started) == len(self.crew.threads):
            self._grow(min(2 * len(self.crew.threads), int(self.cores / last.load)))
        self._submit()
        return results

    def close(self) -> None:
        """End all workers."""
        self._drop()
        self.crew.close()  # Not through the finalizer, which does nothing late in an exit.
        self._finalizer.detach()

    def _drop(self) -> None:
        while self.pending:
            self.pending.pop().wanted = False

    def _submit(self) -> None:
        while len(self.pending) < len(self.crew.threads) + self.prefetch:
            count = self.course.remaining(self.position, self.count)
            if not count:
                return
            job = self.course.job(self.position, count)
            task = _Task(job, self.fetcher if self.payload is None else None)
            self.pending.append(task)
            self.crew.todo.put(weakref.ref(task))
            self.position += count * self.course.stride

    def _grow(self, size: int) -> None:
        size = min(size, self.limit, len(self.pending) + self.course.remaining(self.position, size))
        while len(self.crew.threads) < size:
            if self.payload is None:
                self.crew.add(None)
            else:
                self.crew.add(Process(self.payload, self.context, self.large))


def _payload(fetcher: Fetcher, large: list[Any]) -> bytes:
    try:
        return dump_for_worker(fetcher, fetcher.code, large)
    except Exception as error:
        raise TypeError(
            f"The source cannot be sent to worker processes: {error}. Create locks, files and "
            "connections where they are used, or pass executor='thread' or executor='inline'."
        ) from error
