"""A server on loopback that starts, and stops without leaving a thread."""

import contextlib
import errno
import os
import pathlib
import secrets
import socket
import socketserver
import threading
import warnings
from typing import Any

from bagfile.columns import AnyPath, as_path, is_local
from granular import datasets
from granular.datasets import Reader, unfinished
from granular.utils import Closing
from granular.viewer.routes import Handler

_LOOPBACK = "127.0.0.1"


class _Server(socketserver.TCPServer):
    """A thread for each connection. `HTTPServer` would look this machine's name up in DNS."""

    # On Windows, that option would let two servers share a port.
    allow_reuse_address = os.name != "nt"
    request_queue_size = 64

    def __init__(self, port: int, reader: Reader, name: str, unfinished: str | None) -> None:
        self.reader, self.name, self.unfinished = reader, name, unfinished
        # Every user of the machine can reach the port. The page's own addresses are relative.
        self.secret = secrets.token_urlsafe(24)
        self.tickets: set[str] = set()
        self._connections: dict[threading.Thread, socket.socket] = {}
        super().__init__((_LOOPBACK, port), Handler)

    def process_request(self, request: Any, client_address: Any) -> None:
        def serve() -> None:
            try:
                with contextlib.suppress(ConnectionError):  # Browsers hang up when they please.
                    self.finish_request(request, client_address)
            finally:
                self.shutdown_request(request)

        thread = threading.Thread(target=serve, name="granular-view", daemon=True)
        self._connections = {t: s for t, s in self._connections.items() if t.is_alive()}
        thread.start()
        self._connections[thread] = request

    def redeem(self, ticket: str, port: int) -> bool:
        """Use a ticket up, unless Linux says that the connection from `port` is another user's."""
        if ticket not in self.tickets:
            return False
        ends = [f"{each:04X}" for each in (port, self.server_address[1])]
        for table in filter(os.path.exists, ["/proc/net/tcp", "/proc/net/tcp6"]):
            for row in map(str.split, pathlib.Path(table).read_text().splitlines()):
                if [row[1][-4:], row[2][-4:]] == ends and int(row[7]) not in (0, os.geteuid()):
                    return False
        self.tickets.discard(ticket)
        return True

    def server_close(self) -> None:
        super().server_close()
        for connection in self._connections.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for thread in self._connections:
            thread.join()


class Viewer(Closing):
    """A running page, at `url`, which holds a secret. Close it, or use it in a `with` statement."""

    def __init__(self, server: _Server, owns_reader: bool) -> None:
        super().__init__()
        self.url = f"http://{_LOOPBACK}:{server.server_address[1]}/{server.secret}/"
        self._server, self._owns_reader = server, owns_reader
        self._thread = threading.Thread(
            target=server.serve_forever, args=(0.05,), name="granular-view", daemon=True
        )
        self._thread.start()

    def _invite(self) -> str:
        """Return an address that leads to `url` once, for a command line, which others can read."""
        self._server.tickets.add(ticket := secrets.token_urlsafe(24))
        return self.url.replace(self._server.secret, ticket)

    def close(self) -> None:
        """End every connection and thread, and free the port. Closing again does nothing."""
        self.closed = True
        self._server.shutdown()
        self._thread.join()
        self._server.server_close()
        if self._owns_reader:
            self._server.reader.close()

    def __repr__(self) -> str:
        return f"<Viewer at {self.url}{', closed' * self.closed}>"


def view(dataset: AnyPath | Reader, *, port: int = 0, strict: bool = True) -> Viewer:
    """Serve a page that shows a dataset, on loopback and in the background.

    Args:
        dataset: A path, or an open reader, such as one with decoders of your own.
        port: The port to listen on. By default, any that is free.
        strict: Refuse a path that lacks a shard or has a file cut short.
    """
    if not 0 <= port <= 65535:
        raise ValueError(f"The port must be from 0 to 65535, not {port}.")
    with contextlib.ExitStack() as on_failure:
        if isinstance(dataset, Reader):
            reader, name = dataset, type(dataset).__name__
            notice = None
        else:  # Without decoders, so that a type with no codec fails only its own cells.
            path = as_path(dataset)  # It spells a URL without its password or signature.
            notice = unfinished(path)  # Asked first, as the import may end meanwhile.
            reader = datasets.open(path, None, strict=strict and not notice)
            name = str(dataset if is_local(path) else path)
            on_failure.callback(reader.close)
        try:
            server = _Server(port, reader, name, notice)
        except OSError as error:
            fault = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
            raise type(error)(
                f"Cannot listen on port {port}: {fault}. Choose another, or 0 for any free one."
            ) from None
        on_failure.pop_all()
    if notice:
        warnings.warn(notice, stacklevel=2)
    return Viewer(server, owns_reader=reader is not dataset)
