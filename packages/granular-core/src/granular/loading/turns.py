"""The threads that share a loader: they take turns, and one that comes late starts no new pass."""

import os
import threading
import weakref
from typing import Any

from granular.loading.seeding import on_main_thread

_all: "weakref.WeakSet[Turns]" = weakref.WeakSet()


class Turns:
    """A loader's lock, and who has taken part in its current pass."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.reset()
        _all.add(self)

    def reset(self) -> None:
        """Begin a pass."""
        self._readers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()
        self._count = 0  # Of readers, including those that have been freed.
        self._present: weakref.WeakSet[threading.Thread] | None = None

    def join(self) -> None:
        """Note that this thread reads the pass."""
        if (thread := threading.current_thread()) not in self._readers:
            self._readers.add(thread)
            self._count += 1

    def finish(self) -> None:
        """Note which threads exist as the pass ends, and may have been meant to share it."""
        if self._present is None:
            self._present = weakref.WeakSet(threading.enumerate())

    def may_restart(self) -> bool:
        """Say whether this thread's loop asks for a new pass, or is late for the finished one."""
        thread, shared = threading.current_thread(), self._count > 1
        late = thread in (self._present or ())
        if shared or self._present is None:
            late = late or any(reader.is_alive() for reader in self._readers)
        if not late or on_main_thread() or thread in self._readers:
            return True
        self.join()
        if not shared:
            raise RuntimeError(
                "Another thread has read this loader to its end, so a loop on this one could "
                "repeat its rows. For a new pass, call iter(loader) on the main thread first."
            )
        return False

    def __reduce__(self) -> tuple[Any, ...]:
        return Turns, ()


def _renew_locks() -> None:
    for turns in _all:  # The threads that held them do not exist in a fork.
        turns.lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
