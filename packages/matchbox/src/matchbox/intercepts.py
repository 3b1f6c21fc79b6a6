"""What is put around parts of PyTorch when the first batch is built, since a batch cannot see them."""

import threading

from matchbox import compilers, private
from matchbox.rules import functions
from matchbox.values import Engine

_LOCK = threading.Lock()
_started = False


@private.never_compiled
def _start() -> None:
    global _started
    if not _started:
        with _LOCK:
            if not _started:
                functions.intercept()
                compilers.intercept(traced=__name__)
                _started = True


Engine.start = staticmethod(_start)
