"""The parent's handle on one worker process: start it, ask it, replace it, end it."""

import contextlib
import functools
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

from granular.workers.child import serve
from granular.workers.messages import ATTEMPTS, SendError, WorkerDiedError, receive, send
from granular.workers.pickling import dump_for_worker

# A fork can inherit a lock that another thread held, and then never answers.
FORK_SECONDS = 5.0

# A fresh interpreter that, unlike those of multiprocessing, never runs the user's script again.
BOOT = """\
import gc, signal, socket, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
link, parent, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
gc.disable()  # Imports make many objects, and little garbage.
from granular.workers.child import serve
gc.freeze()
gc.enable()
serve(socket.socket(fileno=int(link)), int(parent))
"""

ENVIRONMENT = {
    # The workers already fill the cores.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1"),
    # glibc would give each batch's memory back, and then take a fault on each page of the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}


def launcher(function: Any, code: list[Any], name: str, context: Any) -> "Callable[[], Process]":
    """Pickle a function once, and return what makes a worker for it."""
    large: list[Any] = []
    try:
        payload = dump_for_worker(function, code, large)
    except Exception as error:
        raise SendError(str(error)) from error
    return functools.partial(Process, payload, large, name, context)


class Process:
    """One worker. A single thread uses it; any thread may call `check` and `cancel`."""

    def __init__(self, payload: bytes, large: list[Any], name: str, context: Any) -> None:
        self.payload, self.large, self.name = payload, large, name
        if context is None and os.name != "posix":  # Elsewhere, subprocess cannot pass a socket.
            context = multiprocessing.get_context("spawn")
        self.context = context
        forks = hasattr(context, "get_start_method") and context.get_start_method() == "fork"
        self.start_seconds = FORK_SECONDS if forks else None
        self.child: Any = None
        self.link: socket.socket | None = None
        self.cancelled = False
        self.lock = threading.RLock()

    def prepare(self) -> None:
        """Start the worker ahead of its first task, which will report any failure."""
        try:
            self._start()
        except Exception:
            self.close()

    def call(self, job: bytes) -> Any:
        """Return the function's result for a pickled job, or raise its error."""
        status = ""
        for attempt in range(ATTEMPTS):
            if attempt:
                log = logging.getLogger("granular")
                log.warning("A worker of the %s %s; replacing it.", self.name, status)
            try:
                link = self.link or self._start()
                send(link, [job])
                pickled, *buffers = receive(link)
            except (EOFError, ConnectionError):
                status = self._cause_of_death()
                if self.cancelled:
                    break
            else:
                succeeded, value = pickle.loads(pickled, buffers=buffers)
                if not succeeded:
                    raise value
                return value
        raise WorkerDiedError(status)

    def check(self) -> None:
        """Wake the waiting thread if the worker is dead but its children keep the socket open."""
        with self.lock:
            if self.child is not None and self._status(0) is not None:
                self._hang_up()

    def cancel(self) -> None:
        """Kill the worker for good."""
        self.cancelled = True
        with self.lock:
            if self.child is not None:
                self.child.kill()
            self._hang_up()

    def close(self) -> None:
        """Kill the worker, and release what it held."""
        with self.lock:
            if self.child is not None:
                self.child.kill()
                self._status(None)
            if self.link is not None:
                self.link.close()
            self.child = self.link = None

    def _start(self) -> socket.socket:
        with self.lock:
            if self.cancelled:
                raise EOFError
            link, theirs = socket.socketpair()
            with theirs:
                try:
                    link.setblocking(True)  # Whatever the default timeout is.
                    with contextlib.suppress(OSError):
                        theirs.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4 << 20)
                    self.child = self._spawn(theirs)
                except BaseException:
                    link.close()
                    raise
            self.link = link
        link.settimeout(self.start_seconds)
        try:
            send(link, [self.payload])
            # The worker asks for large variables by number, and ends with None or a StartError.
            while isinstance(answer := pickle.loads(receive(link)[0]), int):
                send(link, [dump_for_worker(self.large[answer], [], [])])
        except TimeoutError:
            if self.start_seconds:
                self.start_seconds *= 2  # It may just be slow to load.
            raise EOFError from None
        link.settimeout(None)
        if answer:
            self.close()
            raise answer
        return link

    def _spawn(self, link: socket.socket) -> Any:
        if self.context is not None:
            child = self.context.Process(target=serve, args=(link, os.getpid()), daemon=True)
            child.start()
            return child
        path = [entry for entry in sys.path if isinstance(entry, str)]
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", BOOT, str(link.fileno()), str(os.getpid()), *path],
            stdin=subprocess.DEVNULL,
            pass_fds=[link.fileno()],
            env=ENVIRONMENT | dict(os.environ),
        )

    def _status(self, timeout: float | None) -> int | None:
        if self.context is not None:
            self.child.join(timeout)
            return None if self.child.exitcode is None else int(self.child.exitcode)
        try:
            return int(self.child.wait(timeout))
        except subprocess.TimeoutExpired:
            return None

    def _hang_up(self) -> None:
        if self.link is not None:
            with contextlib.suppress(OSError):
                self.link.shutdown(socket.SHUT_RDWR)

    def _cause_of_death(self) -> str:
        with self.lock:
            status = None if self.child is None else self._status(2)
            self.close()
        if status is None:
            return "closed its connection or did not answer"
        if status >= 0:
            return f"exited with status {status}"
        try:
            return f"was killed by {signal.Signals(-status).name}"
        except ValueError:
            return f"was killed by signal {-status}"
