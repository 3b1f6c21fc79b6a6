"""Make a forked process's requests in a fresh interpreter.

obstore's threads do not survive a fork, and it cannot start them again: any request would hang.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

from bagfile.cloud.client.faults import PassingFault
from bagfile.storage.concurrency import after_fork

_BOOT = """\
import sys
control, *sys.path[:] = sys.argv[1:]
from bagfile.cloud.client.fork_proxy import serve
serve(int(control))
"""


class _Proxy:
    """The helper process, and the connections to it that no thread is using."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[Connection] = []
        self._helper: tuple[subprocess.Popen[bytes], socket.socket] | None = None

    def _connect(self) -> Connection:
        with self._lock:
            if self._idle:
                return self._idle.pop()
            if self._helper is None or self._helper[0].poll() is not None:
                control, theirs = socket.socketpair()
                with theirs:
                    command = [sys.executable, "-P", "-c", _BOOT, str(theirs.fileno())]
                    command += [entry for entry in sys.path if isinstance(entry, str)]
                    child = subprocess.Popen(
                        command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()]
                    )
                self._helper = child, control
            ours, theirs = socket.socketpair()
            with theirs:
                ours.setblocking(True)
                theirs.setblocking(True)
                socket.send_fds(self._helper[1], [b"."], [theirs.fileno()])
            return Connection(ours.detach())

    def call(self, url: str, function: Callable[..., Any], *args: Any) -> Any:
        """Return `function(*args)`, which makes a request for `url`, from the helper."""
        try:
            link = self._connect()
            link.send((function, args))
            succeeded, result = link.recv()
        except (EOFError, ConnectionError):
            self._idle.clear()
            raise PassingFault(f"The process that requests {url} died") from None
        self._idle.append(link)
        if not succeeded:
            raise result
        return result


proxy = _Proxy()
after_fork(proxy.forget)


def serve(descriptor: int) -> None:
    """Answer on each connection that arrives, until the forked process ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    control = socket.socket(fileno=descriptor)
    control.setblocking(True)
    while links := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_answer, args=[Connection(links[0])], daemon=True).start()
    os._exit(0)


def _answer(link: Connection) -> None:
    try:
        while True:
            function, args = link.recv()
            try:
                answer = True, function(*args)
            except Exception as error:
                answer = False, error
            link.send(answer)
    except (EOFError, ConnectionError):
        pass
    finally:
        link.close()
