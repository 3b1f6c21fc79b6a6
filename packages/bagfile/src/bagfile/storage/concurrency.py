"""Wait for a storage on many threads at once, and stop waiting when nobody wants the result."""

import contextvars
import os
import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

T = TypeVar("T")

stops: contextvars.ContextVar[tuple[threading.Event, ...]] = contextvars.ContextVar(
    "stops", default=()
)
"""Once one of these events is set, this thread's waits for a store raise `Cancelled`."""
_requests = 0


class Cancelled(BaseException):
    """Nobody wants this thread's result any more."""


def check_stops() -> None:
    """Raise `Cancelled` if this thread should stop. A storage calls this while it waits."""
    if any(stop.is_set() for stop in stops.get()):
        raise Cancelled


def after_fork(reset: Callable[[], object]) -> None:
    """Have each forked child call `reset`, to forget its parent's locks, threads and files."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def count_requests() -> None:
    """Note that a thread is about to wait for some requests."""
    global _requests
    _requests += 1


def requests_made() -> int:
    """Return a number that rises whenever this process waits for a request."""
    return _requests


def concurrently(function: Callable[[Any], T], items: Iterable[Any], threads: int = 32) -> list[T]:
    """Return `[function(item) for item in items]`, for a function that waits for requests."""
    todo = list(items)
    if len(todo) < 2:
        return [function(item) for item in todo]
    stop, outer, places = threading.Event(), stops.get(), iter(range(len(todo)))
    done: queue.SimpleQueue[tuple[int, bool, Any]] = queue.SimpleQueue()

    def work() -> None:
        stops.set((*outer, stop))
        for at in places:
            try:
                check_stops()
                done.put((at, True, function(todo[at])))
            except BaseException as error:
                done.put((at, False, error))
                return

    try:
        for _ in range(min(threads, len(todo))):
            try:
                threading.Thread(target=work, name="granular-task", daemon=True).start()
            except RuntimeError:  # Python is exiting, or the system has no more threads.
                contextvars.copy_context().run(work)
                break
        finished: dict[int, tuple[bool, Any]] = {}
        results = []
        for wanted in range(len(todo)):  # In order, so that the error is always the same one.
            while wanted not in finished:
                at, succeeded, value = done.get()
                finished[at] = succeeded, value
            succeeded, value = finished.pop(wanted)
            if not succeeded:
                raise value
            results.append(value)
        return results
    finally:
        stop.set()
