"""The threads that share a loader: they take turns, and one that comes late starts no new pass."""

import inspect
import os
import threading
import weakref
from typing import Any

from granular.loading.seeding import on_main_thread

_all: "weakref.WeakSet[Consumers]" = weakref.WeakSet()


class _Marks(threading.local):
    read = False  # Whether this thread has had a batch of the pass.
    task: Any = None  # In which task of a thread pool, if any.
    quick = False  # Whether it may take further ones without the lock.


class Consumers:
    """A loader's lock, and who has taken part in its current pass."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        """Begin a pass."""
        self.marks = _Marks()  # Unlike a thread's number, a mark is never passed on.
        self._count = 0  # How many threads have had a batch of the pass.

    def join(self, quick: bool) -> None:
        """Note that this thread gets a batch of the pass."""
        self._count += not self.marks.read
        self.marks.read, self.marks.task, self.marks.quick = True, _pool_task(), quick

    def may_restart(self) -> bool:
        """Say whether this thread's loop asks for a new pass, or is late for the finished one."""
        if (self.marks.read and self.marks.task == _pool_task()) or not self._count:
            return True
        if self._count == 1:
            raise RuntimeError(
                "Another thread or task has read this loader to its end, so this loop could "
                "repeat its rows. For a new pass, call loader.next_pass() first. To share one "
                "pass, call next(loader, None) in each thread until it returns None."
            )
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Consumers, ()


def _pool_task() -> Any:
    """Identify the running task of a `ThreadPoolExecutor`, whose thread may run a late one next.

    Only the stack tells: the executor gives its tasks neither a context nor a name of their own.
    """
    frame = None if on_main_thread() else inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == "_WorkItem.run":
            return weakref.ref(frame.f_locals["self"])
    return None


def _renew_locks() -> None:
    for consumers in _all:  # The threads that held them do not exist in a fork.
        consumers.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
