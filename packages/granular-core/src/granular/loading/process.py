"""The parent's handle on one worker process: start it, ask it, replace it, end it."""

import contextlib
import logging
import multiprocessing
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import Any

from granular.loading import worker
from granular.loading.course import Job
from granular.loading.fetch import Fetched
from granular.loading.pickling import dump_for_worker

ATTEMPTS = 3
# A fork can inherit a lock that another thread held, and then never answers.
FORK_SECONDS = 5.0

# A fresh interpreter that, unlike those of multiprocessing, never runs the user's script again.
BOOT = """\
import signal, socket, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)
link, parent, *sys.path[:] = sys.argv[1:]
del sys.argv[1:]
from granular.loading.worker import serve
serve(socket.socket(fileno=int(link)), int(parent))
"""

# The workers already fill the cores.
ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


class Process:
    """One worker. A single thread uses it; any thread may call `check` and `cancel`."""

    def __init__(self, payload: bytes, context: Any, large: Sequence[Any] = ()) -> None:
        self.payload, self.large = payload, large
        if context is None and os.name != "posix":  # Elsewhere, subprocess cannot pass a socket.
            context = multiprocessing.get_context("spawn")
        self.context = context
        forks = hasattr(context, "get_start_method") and context.get_start_method() == "fork"
        self.patience = FORK_SECONDS if forks else None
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

    def fetch(self, job: Job) -> list[Fetched]:
        """Return the batches, or those before a failure and then the failure."""
        status = ""
        for attempt in range(ATTEMPTS):
            if attempt:
                logging.getLogger("granular").warning("A loader worker %s; replacing it.", status)
            try:
                link = self.link or self._start()
                worker.send(link, [pickle.dumps(job)])
                parts = worker.receive(link)
            except (EOFError, ConnectionError):
                status = self._obituary()
            else:
                return [worker.unpack(parts)]
            if self.cancelled:
                return []
            if job.size > 1 and attempt:
                return self._fetch_singly(job)
        error = RuntimeError(
            f"A loader worker died {ATTEMPTS} times in a row on the batch that starts at step "
            f"{job.first_step()}; the last one {status}. If memory ran out, lower batch or "
            "workers. To debug the source in this process, pass executor='inline'."
        )
        if self.context is not None:
            error.add_note(
                "With mp=, the script needs an `if __name__ == '__main__':` guard, and a fork can "
                "hang on another library's threads. Try without mp=."
            )
        return [Fetched({}, 0, error)]

    def _fetch_singly(self, job: Job) -> list[Fetched]:
        results: list[Fetched] = []
        for single in job.singly():
            results += self.fetch(single)
            if self.cancelled or results[-1].error is not None:
                break
        return results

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
        link.settimeout(self.patience)
        try:
            worker.send(link, [self.payload])
            while isinstance(answer := pickle.loads(worker.receive(link)[0]), int):
                worker.send(link, [dump_for_worker(self.large[answer], [], [])])
        except TimeoutError:
            self.patience = self.patience and 2 * self.patience  # The source may just be slow.
            raise EOFError from None
        link.settimeout(None)
        if answer:
            self.close()
            raise RuntimeError(answer)
        return link

    def _spawn(self, link: socket.socket) -> Any:
        if self.context is not None:
            child = self.context.Process(target=worker.serve, args=(link, os.getpid()), daemon=True)
            child.start()
            return child
        path = [entry for entry in sys.path if isinstance(entry, str)]
        return subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", BOOT, str(link.fileno()), str(os.getpid()), *path],
            stdin=subprocess.DEVNULL,
            pass_fds=[link.fileno()],
            env=ONE_THREAD | dict(os.environ),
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

    def _obituary(self) -> str:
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
