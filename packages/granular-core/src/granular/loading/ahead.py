"""Work that one thread does ahead of need."""

import os
import queue
import threading
import weakref
from collections.abc import Callable
from typing import Any

from bagfile.columns import stops


class Ahead:
    """Calls a function in the background. Its requests to a store end when this is freed."""

    def __init__(self, key: object, function: Callable[[], Any]) -> None:
        self._key = key, os.getpid()
        results: queue.SimpleQueue[tuple[bool, Any]] = queue.SimpleQueue()
        stop, self._results = threading.Event(), results
        self.cancel = weakref.finalize(self, stop.set)

        def work() -> None:
            stops.set((stop,))
            try:
                results.put((True, function()))
            except BaseException as error:
                results.put((False, error))

        try:
            threading.Thread(target=work, name="granular-plan", daemon=True).start()
        except RuntimeError:  # Python is exiting.
            self.cancel()

    def is_for(self, key: object) -> bool:
        """Tell whether it is still computing this, in this process."""
        return self._key == (key, os.getpid()) and self.cancel.alive

    def result(self) -> Any:
        """Wait for what the function returns or raises."""
        succeeded, value = self._results.get()
        if not succeeded:
            raise value
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A copy of a loader does the work again.
