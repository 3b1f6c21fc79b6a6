"""An HTTP server on loopback that admits only who knows its secret, and stops without a trace.

It is built on `http.server`. werkzeug's server opens a connection for each request, looks this
machine's name up in DNS, and leaves threads behind for idle connections.
"""

import contextlib
import http.server
import json
import os
import pathlib
import re
import secrets
import socket
import socketserver
import threading
import urllib.parse
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from http import HTTPStatus
from typing import Any, Self

from granular.codecs import ByteRange
from granular.preview import error_text

_LOOPBACK = "127.0.0.1"
# A body is read and sent in pieces of this size, since a record may be gigabytes.
_PIECE = 1 << 20
_SECURITY_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "media-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
        "frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",  # Another dataset may have this port tomorrow.
}
# Any other name is a site that has pointed its DNS at us. A tunnel may change the port.
_OUR_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:[0-9]+)?", re.IGNORECASE)
_NO_SECRET = "Open the whole address that the viewer printed. Its secret is new at each start."
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
_EMPTY = ByteRange.held(b"")


class RefusedError(Exception):
    """A request is at fault. The arguments are an HTTP status and a message."""


@dataclass(frozen=True)
class Reply:
    """The answer to a request. Its body is read only as it is sent.

    If `open_range` is set, ranges may be asked for, and one with no end gets so many bytes. A
    player asks for all the rest of a file, and would hold one of the browser's six connections.
    """

    body: ByteRange
    content_type: str
    status: HTTPStatus = HTTPStatus.OK
    headers: Mapping[str, str] = field(default_factory=dict)
    open_range: int | None = None

    @classmethod
    def json(cls, value: Any, status: HTTPStatus = HTTPStatus.OK) -> Self:
        return cls(ByteRange.held(json.dumps(value).encode()), "application/json", status)

    def ranged(self, header: str) -> Self:
        """Keep only what a `Range` header asks for, if it asks for one range."""
        if (most := self.open_range) is None:
            return self
        size, headers = self.body.size, {**self.headers, "Accept-Ranges": "bytes"}
        first, last = match.groups() if (match := _RANGE.fullmatch(header)) else ("", "")
        if first:
            start, stop = int(first), min(int(last) + 1 if last else int(first) + most, size)
        elif last:  # The last so many bytes.
            start, stop = max(size - int(last), 0), size
        else:
            return replace(self, headers=headers)
        if start < stop:
            body = ByteRange(stop - start, self.body.read, start)
            status, span = HTTPStatus.PARTIAL_CONTENT, f"{start}-{stop - 1}"
        else:
            body, status, span = _EMPTY, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, "*"
        headers["Content-Range"] = f"bytes {span}/{size}"
        return replace(self, body=body, status=status, headers=headers)


# Takes the path after the secret, the query, and a stack that stays open until the reply is sent.
Answer = Callable[[str, Mapping[str, str], contextlib.ExitStack], Reply]


class Server(socketserver.TCPServer):
    """Listens at `url`, with a thread for each connection, until `stop`."""

    # On Windows, that option would let two servers share a port.
    allow_reuse_address = os.name != "nt"
    request_queue_size = 64

    def __init__(self, port: int, answer: Answer) -> None:
        self.answer = answer
        # Every user of the machine can reach the port. The page's own addresses are relative.
        self.secret = secrets.token_urlsafe(24)
        self._tickets: set[str] = set()
        self._connections: dict[threading.Thread, socket.socket] = {}
        super().__init__((_LOOPBACK, port), _Handler)
        self.url = f"http://{_LOOPBACK}:{self.server_address[1]}/{self.secret}/"
        self._listener = _start_thread(lambda: self.serve_forever(poll_interval=0.05))

    def process_request(self, request: Any, client_address: Any) -> None:
        def serve() -> None:
            try:
                with contextlib.suppress(ConnectionError):  # Browsers hang up when they please.
                    self.finish_request(request, client_address)
            finally:
                self.shutdown_request(request)

        self._connections = {t: s for t, s in self._connections.items() if t.is_alive()}
        self._connections[_start_thread(serve)] = request

    def one_time_url(self) -> str:
        """Return an address with a ticket in place of the secret."""
        self._tickets.add(ticket := secrets.token_urlsafe(24))
        return self.url.replace(self.secret, ticket)

    def redeem(self, ticket: str, client_port: int) -> bool:
        """Use a ticket up, and tell whether it admits the client."""
        if ticket not in self._tickets or _is_another_user(client_port, self.server_address[1]):
            return False
        self._tickets.discard(ticket)
        return True

    def stop(self) -> None:
        """End every connection and thread, and free the port."""
        self.shutdown()
        self._listener.join()
        self.server_close()
        for connection in self._connections.values():
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for thread in self._connections:
            thread.join()


def _start_thread(target: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=target, name="granular-view", daemon=True)
    thread.start()
    return thread


def _is_another_user(client_port: int, server_port: int) -> bool:
    """Tell whether Linux lists this connection as that of a user other than us or root."""
    ports = [f"{client_port:04X}", f"{server_port:04X}"]
    for table in filter(os.path.exists, ["/proc/net/tcp", "/proc/net/tcp6"]):
        for row in map(str.split, pathlib.Path(table).read_text().splitlines()):
            local, remote, user = row[1], row[2], row[7]
            if [local[-4:], remote[-4:]] == ports and int(user) not in (0, os.geteuid()):
                return True
    return False


class _Handler(http.server.BaseHTTPRequestHandler):
    """Answers the requests of one connection."""

    server: Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    error_content_type = "text/plain; charset=utf-8"
    error_message_format = "%(code)d %(explain)s\n"

    def log_message(self, format: str, *args: Any) -> None:
        """Print nothing."""

    def end_headers(self) -> None:
        for name, text in _SECURITY_HEADERS.items():
            self.send_header(name, text)
        super().end_headers()

    def do_GET(self) -> None:
        """Answer a request, or say in JSON why not."""
        self._reply_begun = False
        try:
            with contextlib.ExitStack() as resources:
                self._send(self._reply(resources))
        except RefusedError as error:
            self._send(Reply.json({"error": error.args[1]}, error.args[0]))
        except Exception as error:
            if self._reply_begun:  # Only a reply that is cut short can still tell the browser.
                self.close_connection = True
            else:
                status = HTTPStatus.INTERNAL_SERVER_ERROR
                self._send(Reply.json({"error": error_text(error)}, status))

    do_HEAD = do_GET

    def _reply(self, resources: contextlib.ExitStack) -> Reply:
        if not _OUR_HOST.fullmatch(",".join(self.headers.get_all("Host", []))):
            raise RefusedError(HTTPStatus.FORBIDDEN, "Open the viewer at 127.0.0.1 or localhost.")
        path, _, query = self.path.partition("?")
        secret, slash, route = path.removeprefix("/").partition("/")
        has_secret = secrets.compare_digest(secret.encode(), self.server.secret.encode())
        if not (has_secret or self.server.redeem(secret, self.client_address[1])):
            raise RefusedError(HTTPStatus.FORBIDDEN, _NO_SECRET)
        if not (has_secret and slash):  # Without the slash, relative addresses lose the secret.
            moved = {"Location": f"/{self.server.secret}/"}
            return Reply(_EMPTY, "text/plain", HTTPStatus.TEMPORARY_REDIRECT, moved)
        reply = self.server.answer(route, dict(urllib.parse.parse_qsl(query)), resources)
        return reply.ranged(self.headers.get("Range", ""))

    def _send(self, reply: Reply) -> None:
        first = reply.body.read(0, _PIECE)  # Damage here can still get a status.
        self._reply_begun = True
        self.send_response(reply.status)
        own = {"Content-Type": reply.content_type, "Content-Length": str(reply.body.size)}
        for name, text in {**own, **reply.headers}.items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(first)
            for start in range(_PIECE, reply.body.size, _PIECE):
                self.wfile.write(reply.body.read(start, start + _PIECE))
