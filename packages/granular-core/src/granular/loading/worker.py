"""What runs inside a worker process, and the messages between it and its parent.

Arrays cross a socket as raw bytes, straight into memory that the receiver owns. Unlike shared
memory, that cannot outlive a killed process, run out in a container or change under a batch.
"""

import contextlib
import ctypes
import functools
import io
import multiprocessing
import os
import pickle
import signal
import socket
import struct
import sys
import threading
import time
import traceback
from typing import Any

import numpy as np

from granular.loading import generators, settings
from granular.loading.course import Job
from granular.loading.fetch import Fetched, Fetcher
from granular.loading.pickling import dump_for_parent

HEADER = struct.Struct("<Q")  # The number of parts in a message.
SMALL = 32 << 10  # Parts below this travel together, as a copy costs less than a system call.
PR_SET_PDEATHSIG = 1


def send(link: socket.socket, parts: list[Any]) -> None:
    """Send a list of buffers as one message."""
    views = [memoryview(part) for part in parts]
    sizes = struct.pack(f"<{len(views)}Q", *(view.nbytes for view in views))
    small = [view for view in views if view.nbytes < SMALL]
    link.sendall(b"".join([HEADER.pack(len(views)), sizes, *small]))
    for view in views:
        if view.nbytes >= SMALL:
            link.sendall(view)


def receive(link: socket.socket) -> list[memoryview]:
    """Return a message's buffers, writable and aligned. Raises EOFError if the peer is gone.

    Each has memory of its own, so that keeping one column does not keep the others.
    """
    (count,) = HEADER.unpack(_read(link, HEADER.size))
    sizes = struct.unpack(f"<{count}Q", _read(link, 8 * count))
    small = np.asarray(_read(link, sum(size for size in sizes if size < SMALL)))
    parts = []
    for size in sizes:
        if size < SMALL:
            parts.append(small[:size].copy().data)
            small = small[size:]
        else:
            parts.append(_read(link, size))
    return parts


def _read(link: socket.socket, size: int) -> memoryview:
    view, done = np.empty(size, np.uint8).data, 0
    while done < size:
        # In one call where possible, as each return has to wait for the GIL.
        got = link.recv_into(view[done:], 0, getattr(socket, "MSG_WAITALL", 0))
        if not got:
            raise EOFError
        done += got
    return view


def serve(link: socket.socket, parent: int) -> None:
    """Receive a fetcher, then answer requests until the parent hangs up or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    _die_with(parent)
    link.setblocking(True)
    link.set_inheritable(False)
    with contextlib.suppress(EOFError, ConnectionError):
        classes: dict[int, type] = {}
        try:
            fetcher = _load(link, classes)
        except Exception as error:
            problem = (
                "A loader worker could not unpickle the source. Make what it uses importable, or "
                f"pass executor='inline'.\n\nIn the worker process:\n{traceback.format_exc()}"
            )
            refused = isinstance(error, settings.RefusedError)
            send(link, [pickle.dumps(str(error) if refused else problem)])
            return
        for generator in generators.shared().values():  # A fork or an import makes them all alike.
            generators.seed(generator, int.from_bytes(os.urandom(8)))
        send(link, [pickle.dumps(None)])
        while True:
            job = pickle.loads(receive(link)[0])
            send(link, _pack(measured(fetcher, job, alone=True), classes, job.first_step()))


def _load(link: socket.socket, classes: dict[int, type]) -> Any:
    """Receive what `dump_for_worker` made, and ask for the large settings that differ here."""

    @functools.cache
    def fetch(number: int) -> Any:
        send(link, [pickle.dumps(number)])
        return _load(link, classes)

    unpickler = pickle.Unpickler(io.BytesIO(receive(link)[0]))
    settings.apply(unpickler.load(), fetch)
    value = unpickler.load()
    classes.update(unpickler.load())
    return value


def _pack(fetched: Fetched, classes: dict[int, type], step: int) -> list[Any]:
    """Return the pickled result, the pickled cause of its error, and the arrays' memory."""
    cause = b""
    if fetched.error is not None and (original := fetched.error.__cause__) is not None:
        trace = "".join(traceback.format_exception(original)).rstrip()
        fetched.error = RuntimeError(f"{fetched.error}\n\nIn the worker process:\n{trace}")
        with contextlib.suppress(Exception):
            cause = dump_for_parent(original, classes)
    buffers: list[pickle.PickleBuffer] = []
    try:
        result = dump_for_parent(fetched, classes, buffers.append)
    except Exception as problem:
        error = TypeError(
            f"A datapoint at or soon after step {step} cannot be sent from a worker process: "
            f"{problem}. Return values that can be pickled, or pass executor='inline'."
        )
        return [pickle.dumps(Fetched({}, 0, error)), b""]
    return [result, cause, *(buffer.raw() for buffer in buffers)]


def unpack(parts: list[memoryview]) -> Fetched:
    """Rebuild a worker's answer in the parent."""
    fetched: Fetched = pickle.loads(parts[0], buffers=parts[2:])
    if fetched.error is not None and len(parts[1]):
        with contextlib.suppress(Exception):  # Many exceptions do not survive pickling.
            fetched.error.__cause__ = pickle.loads(parts[1])
    return fetched


def measured(fetcher: Fetcher, job: Job, alone: bool = False) -> Fetched:
    """Fetch, and note whether the work mostly waited for something other than a core.

    If this is `alone` in its process, the threads that make its requests count as its own.
    """
    clocks = (time.perf_counter, time.thread_time, time.process_time, _waits)
    before = [clock() for clock in clocks]
    fetched = fetcher(job)
    wall, own, total, waits = (clock() - then for clock, then in zip(clocks, before, strict=True))
    own = total if alone and fetcher.remote else own
    # If the process was busy, the wait was probably for the GIL, and more threads would not help.
    if wall > max(2 * own, 1.25 * total, 0.002) and waits > 0:
        fetched.load = max(own / wall, 0.001)
    return fetched


def _waits() -> float:
    """Return a number that rises if we give up the core more often than it is taken from us."""
    if sys.platform == "win32":
        return time.perf_counter()
    import resource

    usage = resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF))
    return usage.ru_nvcsw - usage.ru_nivcsw


def _die_with(parent: int) -> None:
    if sys.platform == "linux":
        # Works even while the user's code holds the GIL. It follows the thread that started
        # us, which lives for as long as it needs us.
        with contextlib.suppress(OSError, AttributeError):
            ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    starter = multiprocessing.parent_process()

    def watch() -> None:
        while starter.is_alive() if starter else os.getppid() == parent:
            time.sleep(0.25)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
