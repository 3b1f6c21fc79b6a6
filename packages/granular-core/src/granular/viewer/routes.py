"""What the server answers. A key is named by its position in the spec, so no path holds text."""

import http.server
import importlib.resources
import json
import re
import secrets
import urllib.parse
from http import HTTPStatus
from typing import Any

from granular.datasets import ByteRange, StoredDataset, StoredValue
from granular.utils import size_text
from granular.viewer import cells, media

MAX_CELLS = 100
_FIRST_ITEMS = 12
_SAMPLE_ROWS, _SAMPLE_BYTES, _BINS = 1000, 8 << 20, 12
_PIECE = 1 << 20
_STATIC = {
    "/": ("index.html", "text/html; charset=utf-8"),
    "/style.css": ("style.css", "text/css; charset=utf-8"),
    **{f"/{name}.js": (f"{name}.js", "text/javascript") for name in ("page", "cells", "shared")},
    "/icon.svg": ("icon.svg", "image/svg+xml"),
}
_HEADERS = {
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


class _RefusedError(Exception):
    """A request that gets a status and a message."""


class Handler(http.server.BaseHTTPRequestHandler):
    """Answers the requests of one connection."""

    server: Any
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    error_content_type = "text/plain; charset=utf-8"
    error_message_format = "%(code)d %(explain)s\n"

    def log_message(self, format: str, *args: Any) -> None:
        """Print nothing."""

    def end_headers(self) -> None:
        for name, text in _HEADERS.items():
            self.send_header(name, text)
        super().end_headers()

    def do_GET(self) -> None:
        """Answer a request, or say in JSON why not."""
        self._begun = False
        try:
            self._route()
        except Exception as error:
            if self._begun:  # Only a reply that is cut short can still tell the browser.
                self.close_connection = True
            elif isinstance(error, _RefusedError):
                self._json({"error": error.args[1]}, error.args[0])
            else:
                self._json({"error": cells.error_text(error)}, HTTPStatus.INTERNAL_SERVER_ERROR)

    do_HEAD = do_GET

    def _route(self) -> None:
        if not _OUR_HOST.fullmatch(",".join(self.headers.get_all("Host", []))):
            raise _RefusedError(HTTPStatus.FORBIDDEN, "Open the viewer at 127.0.0.1 or localhost.")
        path, _, query = self.path.partition("?")
        secret, slash, path = path.removeprefix("/").partition("/")
        known = secrets.compare_digest(secret.encode(), self.server.secret.encode())
        if not (known or self.server.redeem(secret, self.client_address[1])):
            raise _RefusedError(HTTPStatus.FORBIDDEN, _NO_SECRET)
        if not (known and slash):  # Without the slash, relative addresses would lose the secret.
            moved = {"Location": f"/{self.server.secret}/"}
            return self._send(
                ByteRange.held(b""), "text/plain", HTTPStatus.TEMPORARY_REDIRECT, moved
            )
        path = f"/{path}"
        self._query = dict(urllib.parse.parse_qsl(query))
        if path in _STATIC:
            name, kind = _STATIC[path]
            file = importlib.resources.files("granular.viewer") / "static" / name
            return self._send(ByteRange.held(file.read_bytes()), kind)
        if path == "/dataset":
            return self._json(self._dataset())
        if path not in ("/cells", "/lengths", "/value", "/file", "/converted"):
            raise _RefusedError(HTTPStatus.NOT_FOUND, "There is no such page.")
        spec = self.server.reader.spec
        key = list(spec)[self._number("key", len(spec))]
        with self.server.reader.stored(key) as stored:
            getattr(self, f"_{path[1:]}")(stored, key)

    def _number(self, name: str, limit: int, default: int | None = None) -> int:
        text = self._query.get(name, str(default))
        if not re.fullmatch(r"[0-9]{1,19}", text) or int(text) >= limit:
            message = f"{name} must be a whole number below {limit}."
            raise _RefusedError(HTTPStatus.BAD_REQUEST, message)
        return int(text)

    def _dataset(self) -> dict[str, Any]:
        reader = self.server.reader
        return {
            "name": self.server.name,
            "unfinished": self.server.unfinished,
            "length": len(reader),
            "size": size_text(reader.size),
            "shards": getattr(reader, "shards", None),
            "spec": list(reader.spec.items()),
        }

    def _cells(self, stored: StoredDataset, key: str) -> None:
        """Describe `rows` datapoints from `row`, with `items` of each sequence from `item`."""
        reader = self.server.reader
        first, count = self._number("row", len(reader)), self._number("rows", MAX_CELLS + 1, 1)
        items = self._number("item", 2**63, 0), self._number("items", MAX_CELLS + 1, _FIRST_ITEMS)
        rows = range(len(reader))[first : first + count]
        self._json([cells.of_datapoint(stored, key, row, *items) for row in rows])

    def _lengths(self, stored: StoredDataset, key: str) -> None:
        self._json(stored.lengths(key, _SAMPLE_ROWS, _SAMPLE_BYTES).histogram(_BINS))

    def _content(self, stored: StoredDataset, key: str) -> tuple[StoredValue, ByteRange]:
        found = stored.find(self._number("row", len(self.server.reader)), key)
        value = (
            found
            if isinstance(found, StoredValue)
            else found.at(self._number("item", found.length))
        )
        if value.content is None:
            raise _RefusedError(HTTPStatus.NOT_FOUND, "The value is missing.")
        return value, value.content

    def _value(self, stored: StoredDataset, key: str) -> None:
        self._json(cells.of_stored(self._content(stored, key)[0], cells.FULL))

    def _file(self, stored: StoredDataset, key: str) -> None:
        value, content = self._content(stored, key)
        self._ranged(content, media.media_type(content) if media.kind_of(value) else media.OPAQUE)

    def _converted(self, stored: StoredDataset, key: str) -> None:
        value, content = self._content(stored, key)
        if not (kind := media.kind_of(value)):
            raise _RefusedError(HTTPStatus.BAD_REQUEST, "The value is no image, sound or video.")
        if content.size > cells.FULL.whole:
            message = f"At {size_text(content.size)}, it is too large to convert."
            raise _RefusedError(HTTPStatus.UNPROCESSABLE_ENTITY, message)
        converted = ByteRange.held(media.convert(kind, value))
        self._ranged(converted, media.media_type(converted), converted.size)

    def _ranged(self, content: ByteRange, kind: str, most: int = 2 * _PIECE) -> None:
        """Send stored bytes, or the one range of them that was asked for."""
        headers, size = {"Accept-Ranges": "bytes"}, content.size
        if kind == media.OPAQUE:
            headers["Content-Disposition"] = "attachment"
        match = _RANGE.fullmatch(self.headers.get("Range", ""))
        if not match or not any(match.groups()):
            return self._send(content, kind, HTTPStatus.OK, headers)
        start = int(match[1]) if match[1] else max(size - int(match[2]), 0)
        # A player asks for all the rest. Sent whole, that would hold one of its six connections.
        last = int(match[2]) if match[2] else start + most - 1
        stop = min(last + 1, size) if match[1] else size
        if start >= stop:
            headers["Content-Range"] = f"bytes */{size}"
            return self._send(
                ByteRange.held(b""), kind, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE, headers
            )
        headers["Content-Range"] = f"bytes {start}-{stop - 1}/{size}"
        part = ByteRange(stop - start, content.read, start)
        self._send(part, kind, HTTPStatus.PARTIAL_CONTENT, headers)

    def _json(self, value: Any, status: int = HTTPStatus.OK) -> None:
        self._send(ByteRange.held(json.dumps(value).encode()), "application/json", status)

    def _send(
        self, body: ByteRange, kind: str, status: int = 200, headers: dict[str, str] | None = None
    ) -> None:
        first = body.read(0, _PIECE)  # Damage here can still get a status.
        self._begun = True
        self.send_response(status)
        own = {"Content-Type": kind, "Content-Length": str(body.size)}
        for name, text in (own | (headers or {})).items():
            self.send_header(name, text)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(first)
            for start in range(_PIECE, body.size, _PIECE):
                self.wfile.write(body.read(start, start + _PIECE))
