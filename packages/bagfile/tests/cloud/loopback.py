"""An S3 server on 127.0.0.1, and a proxy that records, delays and spoils requests.

Tests get both as fixtures. A benchmark puts this folder on `sys.path`:

    with s3_server() as server, proxy_process(server, delay=0.03) as endpoint:
        os.environ.update(environment(endpoint))
        url = f"s3://{make_bucket(server)}"
"""

import asyncio
import collections
import contextlib
import dataclasses
import http.client
import logging
import os
import random
import secrets
import socket
import subprocess
import sys
import threading
from urllib.parse import unquote, urlsplit

HOST = "127.0.0.1"
# Faults that a client should get over by trying again.
PASSING = ("error", "throttle", "cut", "short", "lost")
_REFUSALS = {
    "error": (500, "InternalError"),
    "throttle": (503, "SlowDown"),
    "forbid": (403, "AccessDenied"),
    "unknown": (501, "NotImplemented"),
}


def environment(endpoint):
    """Return the variables that point every S3 client at `endpoint`, and at nothing else."""
    return {
        "AWS_ACCESS_KEY_ID": "dummy-key-id",
        "AWS_SECRET_ACCESS_KEY": "dummy-secret-key",
        "AWS_SESSION_TOKEN": "dummy-session-token",
        "AWS_REGION": "us-east-1",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_ENDPOINT": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL_S3": endpoint,
        "AWS_ALLOW_HTTP": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "NO_PROXY": HOST,
        "no_proxy": HOST,
    }


def ray_environment(home):
    """Return the variables that keep Ray on 127.0.0.1. Set them before importing it."""
    # Even with usage statistics off, Ray asks three clouds' metadata servers where it runs,
    # unless it finds this file.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {
        "HOME": str(home),
        "USERPROFILE": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_DATA_USAGE_DISABLED": "1",
        # On any system, this stops it from finding its address by a route to a public server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


@contextlib.contextmanager
def _process(*arguments):
    """Run this file as a server, and give its URL. It ends when its input does, so with us."""
    command = [sys.executable, __file__, *map(str, arguments)]
    env = os.environ | environment(f"http://{HOST}:1")
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env) as child:
        try:
            url = child.stdout.readline().decode().strip()
            if not url:
                raise RuntimeError(f"{command} did not start.")
            yield url
        finally:
            child.kill()


def s3_server():
    """Run moto's S3 in a process of its own, and give its URL."""
    return _process("s3")


def proxy_process(server, delay):
    """Run a delaying proxy in a process of its own, clear of the caller's GIL. Give its URL."""
    return _process("proxy", server, delay)


def make_bucket(server):
    """Make an empty bucket, and return its name."""
    name = f"bucket-{secrets.token_hex(4)}"
    with contextlib.closing(http.client.HTTPConnection(urlsplit(server).netloc)) as connection:
        connection.request("PUT", f"/{name}")
        if (status := connection.getresponse().status) != 200:
            raise RuntimeError(f"{server} answered {status} when asked for a bucket.")
    return name


@dataclasses.dataclass
class Request:
    """One request. `status` and `received` stay 0 until it is answered."""

    method: str
    path: str  # "/bucket/key", unquoted.
    query: str
    headers: dict  # With names in lower case.
    sent: int  # The bytes of its body.
    fault: str | None = None
    status: int = 0
    received: int = 0  # The bytes of the answer's body.

    @property
    def range(self):
        return self.headers.get("range")


def at_random(rate, seed=0, kinds=PASSING):
    """Return a `Proxy.fault` that spoils a share of the requests, whatever order they come in."""
    tries = collections.Counter()

    def choose(request):
        # Without the bucket, whose name differs from run to run.
        key = request.method, request.path[1:].partition("/")[2], request.query, request.range
        tries[key] += 1
        rng = random.Random(repr((seed, key, tries[key])))
        return rng.choice(kinds) if rng.random() < rate else None

    return choose


class Proxy:
    """Passes HTTP/1.1 requests on to `server`, from a thread. Its attributes may be set any time.

    Attributes:
        url: Where it listens.
        requests: Each `Request`, in the order of arrival.
        peak: The most requests that were in flight at once.
        delay: Seconds added to each request.
        fault: None, or a function from a `Request` to None or one of:
            "error", "throttle", "forbid", "unknown": answer 500, 503, 403 or 501 by itself.
            "cut": close the connection, without asking the server.
            "stall": never answer, without asking the server.
            "lost": let the server act, then close the connection.
            "short": let the server act, then send half of its answer's body and close.
            "late": hold the request until the attribute `released` is set.
            "whole": drop the Range header, like a server that ignores it.
    """

    def __init__(self, server, delay=0.0, fault=None):
        self.requests, self.peak, self.delay, self.fault = [], 0, delay, fault
        self.released = threading.Event()
        self._server, self._idle, self._active = urlsplit(server), [], 0
        self._socket = socket.create_server((HOST, 0), backlog=1024)
        self.url = f"http://{HOST}:{self._socket.getsockname()[1]}"
        self._ready = threading.Event()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)

    def __enter__(self):
        self._thread.start()
        self._ready.wait()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def reset(self):
        """Forget the requests so far, and stop delaying and spoiling."""
        self.requests, self.peak, self.delay, self.fault = [], 0, 0.0, None

    async def _run(self):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        listener = await asyncio.start_server(
            self._serve, sock=self._socket, backlog=1024, limit=1 << 22
        )
        self._ready.set()
        await self._stop.wait()
        listener.close()
        for _, writer in self._idle:
            writer.close()

    async def _serve(self, reader, writer):
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        writer.transport.set_write_buffer_limits(0)
        try:
            while await self._answer(reader, writer):
                pass
        except (OSError, EOFError, asyncio.CancelledError):
            pass  # The client has gone, or the proxy is stopping.
        finally:
            with contextlib.suppress(OSError):  # A forked child may hold a copy of the socket.
                connection.shutdown(socket.SHUT_RDWR)
            writer.close()

    async def _answer(self, reader, writer):
        """Deal with one request. Return whether the connection stays open."""
        line, headers = await _read_head(reader)
        if headers.pop("expect", None):
            writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = await _read_body(reader, headers)
        method, target, _ = line.split(" ")
        path, _, query = target.partition("?")
        request = Request(method, unquote(path), query, dict(headers), len(body))
        request.fault = fault = self.fault(request) if self.fault else None
        self.requests.append(request)
        while fault == "late" and not self.released.is_set():
            await asyncio.sleep(0.005)
        if fault == "stall":
            await reader.read()
        if fault in ("cut", "stall"):
            return False
        if fault == "whole":
            headers.pop("range", None)
        self._active += 1
        self.peak = max(self.peak, self._active)
        try:
            if self.delay:
                await asyncio.sleep(self.delay)
            if fault in _REFUSALS:
                line, headers, body = _refusal(method, *_REFUSALS[fault])
            else:
                line, headers, body = await self._ask(method, line, headers, body)
        finally:
            self._active -= 1
        request.status, request.received = int(line.split(" ")[1]), len(body)
        if fault == "lost" or (fault == "short" and not body):
            return False
        writer.write(_head(line, headers) + (body[: len(body) // 2] if fault == "short" else body))
        await writer.drain()
        return fault != "short" and request.headers.get("connection", "").lower() != "close"

    async def _ask(self, method, line, headers, body):
        """Return the server's answer, framed so that the client's connection can stay open."""
        reader, writer = (
            self._idle.pop()
            if self._idle
            else await asyncio.open_connection(
                self._server.hostname, self._server.port, limit=1 << 22
            )
        )
        try:
            headers.pop("connection", None)
            writer.write(_head(line, headers | {"content-length": len(body)}) + body)
            line, headers = await _read_head(reader)
            version, status = line.split(" ", 1)
            keep = headers.pop("connection", "").lower() != "close" and version == "HTTP/1.1"
            body = b""
            if method != "HEAD" and status[:3] not in ("204", "304"):
                framed = "content-length" in headers or "transfer-encoding" in headers
                body = await (_read_body(reader, headers) if framed else reader.read())
                headers["content-length"] = len(body)
        except BaseException:
            writer.close()
            raise
        if keep:
            self._idle.append((reader, writer))
        else:
            writer.close()
        return f"HTTP/1.1 {status}", headers, body


async def _read_head(reader):
    line, *fields = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    pairs = (field.split(":", 1) for field in fields)
    return line, {name.lower(): value.strip() for name, value in pairs}


async def _read_body(reader, headers):
    if not headers.pop("transfer-encoding", None):
        return await reader.readexactly(int(headers.get("content-length", 0)))
    chunks = []
    while size := int((await reader.readuntil(b"\r\n")).split(b";")[0], 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
    while await reader.readuntil(b"\r\n") != b"\r\n":
        pass
    return b"".join(chunks)


def _head(line, headers):
    fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{line}\r\n{fields}\r\n".encode("latin-1")


def _refusal(method, status, code):
    body = f"<Error><Code>{code}</Code><Message>Injected.</Message></Error>".encode()
    headers = {"content-type": "application/xml", "content-length": len(body)}
    return f"HTTP/1.1 {status} {code}", headers, b"" if method == "HEAD" else body


def _start_s3():
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto, lock = create_backend_app("s3"), threading.Lock()

    def app(environ, start_response):
        # S3 checks a condition and writes in one step. Moto's threads could come between.
        conditional = environ["REQUEST_METHOD"] != "GET" and "HTTP_IF_NONE_MATCH" in environ
        with lock if conditional else contextlib.nullcontext():
            return moto(environ, start_response)

    server = make_server(HOST, 0, app, threaded=True)
    server.socket.listen(1024)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return f"http://{HOST}:{server.port}"


if __name__ == "__main__":
    if sys.argv[1] == "s3":
        print(_start_s3(), flush=True)
    else:
        print(Proxy(sys.argv[2], float(sys.argv[3])).__enter__().url, flush=True)
    sys.stdin.read()
