"""What runs inside a worker process."""

import contextlib
import ctypes
import functools
import io
import multiprocessing
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from typing import Any

from granular.introspection import generators, module_variables
from granular.workers.messages import PortableError, SendError, StartError, receive, send
from granular.workers.pickling import dump_for_parent

PR_SET_PDEATHSIG = 1


def serve(link: socket.socket, parent: int) -> None:
    """Receive a function, then call it on each job until the parent hangs up or dies."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent to handle.
    _die_with(parent)
    link.setblocking(True)
    link.set_inheritable(False)
    with contextlib.suppress(EOFError, ConnectionError):
        classes: dict[int, type] = {}
        try:
            function = _load(link, classes)
        except Exception as error:
            send(link, [pickle.dumps(_start_error(error))])
            return
        # A fork or an import makes these alike in all workers.
        for generator in generators.global_ones().values():
            generators.seed(generator, int.from_bytes(os.urandom(8)))
        send(link, [pickle.dumps(None)])
        while True:
            send(link, _answer(function, receive(link)[0], classes))


def _load(link: socket.socket, classes: dict[int, type]) -> Any:
    """Receive what `dump_for_worker` made, and ask for the large variables that differ here."""

    @functools.cache
    def fetch(number: int) -> Any:
        send(link, [pickle.dumps(number)])
        return _load(link, classes)

    unpickler = pickle.Unpickler(io.BytesIO(receive(link)[0]))
    module_variables.apply(unpickler.load(), fetch)
    value = unpickler.load()
    classes.update(unpickler.load())
    return value


def _start_error(cause: Exception) -> StartError:
    if isinstance(cause, module_variables.UnsendableVariableError):
        return StartError(str(cause))
    return StartError(
        "A worker could not unpickle your code. Make what it uses importable.\n\n"
        f"In the worker process:\n{traceback.format_exc()}"
    )


def _answer(function: Any, job: memoryview, classes: dict[int, type]) -> list[Any]:
    """Return a pickle of whether the job succeeded and its result or error, then arrays' memory."""
    try:
        outcome = True, function(pickle.loads(job))
    except Exception as error:
        outcome = False, PortableError(error)
    buffers: list[pickle.PickleBuffer] = []
    try:
        pickled = dump_for_parent(outcome, classes, buffers.append)
    except Exception as problem:
        return [pickle.dumps((False, SendError(str(problem))))]
    return [pickled, *(buffer.raw() for buffer in buffers)]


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
