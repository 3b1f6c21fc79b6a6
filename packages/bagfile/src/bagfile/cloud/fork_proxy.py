"""Make a forked process's requests in a fresh interpreter.

obstore's threads do not survive a fork, and it cannot start them again: any request would hang.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
from multiprocessing.connection import Connection
from typing import Any

from bagfile.cloud.calls import PassingFault
from bagfile.cloud.operations import read
from bagfile.cloud.store import Store
from bagfile.errors import StoreError

_BOOT = """\
import sys
control, *sys.path[:] = sys.argv[1:]
from bagfile.cloud.fork_proxy import serve
serve(int(control))
"""


class _Relay:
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

    def __call__(self, store: Store, operation: Any, key: str, args: tuple[Any, ...]) -> Any:
        if any(hasattr(arg, "__next__") for arg in args):
            raise StoreError(
                f"Cannot stream to {store.root}/{key} after a fork. Start this process with "
                "multiprocessing's 'spawn' method."
            )
        try:
            link = self._connect()
            link.send((store, operation, key, args))
            succeeded, result = link.recv()
        except (EOFError, ConnectionError):
            self._idle.clear()
            raise PassingFault(f"The process that requests {store.root}/{key} died") from None
        self._idle.append(link)
        if not succeeded:
            raise result
        return result


relay = _Relay()
os.register_at_fork(after_in_child=relay.forget)


def serve(descriptor: int) -> None:
    """Answer on each connection that arrives, until the forked process ends."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    control, stores = socket.socket(fileno=descriptor), dict[str, Store]()
    control.setblocking(True)
    while links := socket.recv_fds(control, 1, 1)[1]:
        threading.Thread(target=_answer, args=(Connection(links[0]), stores), daemon=True).start()
    os._exit(0)


def _answer(link: Connection, stores: dict[str, Store]) -> None:
    try:
        while True:
            store, operation, key, args = link.recv()
            store = stores.setdefault(f"{store.root} {store.options}", store)
            try:
                result = store.attempt(operation, key, *args)
                answer = True, (bytes(result[0]), result[1]) if operation is read else result
            except Exception as error:
                answer = False, error
            link.send(answer)
    except (EOFError, ConnectionError):
        pass
    finally:
        link.close()
