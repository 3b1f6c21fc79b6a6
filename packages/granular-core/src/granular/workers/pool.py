"""The pool: threads that take jobs from one queue, and run them or pass them to a process each."""

import functools
import os
import queue
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from cloudpickle import dumps

from bagfile.storage import stops

if TYPE_CHECKING:
    from granular.workers.process import Process

Job = TypeVar("Job")
Result = TypeVar("Result")

JOIN_SECONDS = 5.0  # How long closing waits for threads, which cannot be killed.


class Pool(Generic[Job, Result]):
    """Calls one function on jobs, in the order of their submission. It has no workers until `grow`.

    The workers end at `close`, when the pool is freed, and when this process dies. A worker process
    that dies is replaced, and its job is tried again.

    Args:
        function: What to call with each job. Processes get both through cloudpickle.
        name: What the workers are for, to show in thread names and messages.
        processes: Whether to run the function in fresh interpreters, instead of on threads.
        user_code: The user's functions and objects that `function` runs. Processes get the
            current values of the module variables that those use.
        context: A `multiprocessing` context to start the processes with.
    """

    def __init__(
        self,
        function: Callable[[Job], Result],
        name: str,
        *,
        processes: bool = False,
        user_code: Iterable[Any] = (),
        context: Any = None,
    ) -> None:
        self._function = function
        self._new_process: Callable[[], Process] | None = None
        if processes:
            from granular.workers.process import launcher  # Slow to import, and threads need none.

            self._new_process = launcher(function, list(user_code), name, context)
        self._workers = _Workers(name)
        self._finalizer = weakref.finalize(self, self._workers.close)

    @property
    def size(self) -> int:
        """The number of workers."""
        return len(self._workers.threads)

    @property
    def starting(self) -> bool:
        """Whether some worker is not yet ready for its first job."""
        return len(self._workers.ready) < self.size

    @property
    def running(self) -> bool:
        """Whether the pool can take jobs. It cannot once closed, in a fork, or late in an exit."""
        return self._workers.pid == os.getpid() and not self._workers.closed.is_set()

    def grow(self, size: int) -> None:
        """Start workers until there are at least so many."""
        while self.size < size:
            self._workers.add(self._new_process() if self._new_process else None)

    def submit(self, job: Job) -> "Future[Job, Result]":
        """Queue a job. To cancel one that no worker has begun, let go of its future."""
        # While a process works, its thread must not hold the function: see `_Workers`.
        work = dumps(job) if self._new_process else functools.partial(self._function, job)
        future: Future[Job, Result] = Future(job, work, self._workers)
        self._workers.todo.put(weakref.ref(future))
        return future

    def close(self) -> None:
        """End the workers. Processes are killed, and threads stop waiting for object stores."""
        self._workers.close()  # Not through the finalizer, which does nothing late in an exit.
        self._finalizer.detach()


class Future(Generic[Job, Result]):
    """A job that `Pool.submit` has queued, which `job` holds."""

    def __init__(self, job: Job, work: Any, workers: "_Workers") -> None:
        self.job, self._workers = job, workers
        self._work = work  # The pickled job for a process, or else what to call.
        self._outcome: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()

    def done(self) -> bool:
        """Say whether `result` would return at once."""
        return not self._outcome.empty()

    def result(self) -> Result:
        """Wait for the function's result, and return it or raise its error. Call this only once.

        A process may also give a `StartError`, a `SendError` or a `WorkerDiedError`.
        """
        outcome = None
        while outcome is None:
            try:
                outcome = self._outcome.get(timeout=0.25)
            except queue.Empty:
                for process in self._workers.processes:
                    process.check()
            if self._workers.closed.is_set():
                raise ValueError(
                    f"Another thread closed the {self._workers.name} during this wait."
                )
        succeeded, value = outcome
        if not succeeded:
            raise value
        result: Result = value
        return result

    def _run(self, process: "Process | None") -> None:
        try:
            result = process.call(self._work) if process else self._work()
            self._outcome.put((True, result))
        except BaseException as error:  # The consumer must hear, or it would wait for ever.
            self._outcome.put((False, error))


class _Workers:
    """A pool's threads and processes.

    Running threads and a finalizer keep this alive. The function may lead back to the pool's owner,
    so nothing here may hold it, or a result, beyond one job: the pool would never be freed.
    """

    def __init__(self, name: str) -> None:
        self.name, self.pid = name, os.getpid()
        self.todo: queue.SimpleQueue[weakref.ref[Future[Any, Any]] | None] = queue.SimpleQueue()
        self.threads: list[threading.Thread] = []
        self.processes: list[Process] = []
        self.ready: list[None] = []  # One item for each worker that has started up.
        self.closed = threading.Event()

    def add(self, process: "Process | None") -> None:
        """Start a thread that drives a process, or that works by itself."""
        if process is not None:
            self.processes.append(process)
        thread = threading.Thread(
            target=self._work, args=(process,), name=f"granular-{self.name}", daemon=True
        )
        thread.start()
        self.threads.append(thread)

    def close(self) -> None:
        if os.getpid() != self.pid:
            return  # After a fork, they belong to the parent.
        self.closed.set()
        for _ in self.threads:
            self.todo.put(None)
        for process in self.processes:
            process.cancel()
        deadline = time.monotonic() + JOIN_SECONDS
        # The garbage collector may call this on one of our own threads.
        if threading.current_thread() not in self.threads:
            for thread in self.threads:
                thread.join(max(0, deadline - time.monotonic()))

    def _work(self, process: "Process | None") -> None:
        stops.set((self.closed,))
        try:
            if process is not None:
                process.prepare()
            self.ready.append(None)
            while (reference := self.todo.get()) is not None and not self.closed.is_set():
                if future := reference():
                    future._run(process)
                del future  # Not held while this thread waits for the next.
        finally:
            if process is not None:
                process.close()
