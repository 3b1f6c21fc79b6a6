"""What passes between a worker process and its parent: buffers over a socket, and errors.

Arrays cross as raw bytes, straight into memory that the receiver owns. Unlike shared memory, that
cannot outlive a killed process, run out in a container or change while it is in use.
"""

import socket
import struct
from typing import Any

import numpy as np

ATTEMPTS = 3  # So many workers must die on one job before the pool gives it up.
HEADER = struct.Struct("<Q")  # The number of parts in a message.
SMALL = 32 << 10  # Parts below this travel together, as a copy costs less than a system call.


class SendError(TypeError):
    """The function, or one of its results, cannot be pickled. The message says why."""


class StartError(RuntimeError):
    """A worker process could not load the function, or a variable that it uses."""


class WorkerDiedError(ChildProcessError):
    """Workers kept dying on one job. The message says how, as in 'exited with status 7'."""


class PortableError(Exception):
    """Wraps an error in a worker, and arrives in the parent as that error, with its cause.

    Many exceptions do not survive pickling. Such an error arrives as a RuntimeError with its text,
    and such a cause is left out.
    """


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

    Each has memory of its own, so that keeping one array does not keep the others.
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
