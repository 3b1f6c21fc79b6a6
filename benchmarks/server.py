"""Serve a folder on loopback as S3 or plain HTTP would, for reading, with a delay.

It is far cheaper than moto, so that the clients set the pace. Run: server.py FOLDER SECONDS.
It prints its port, and `GET /count` gives the number of requests so far.
"""

import asyncio
import functools
import os
import sys
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

ROOT, DELAY = Path(sys.argv[1]), float(sys.argv[2])
MODIFIED = "2020-01-01T00:00:00.000Z"


@functools.cache
def content(path):
    file = ROOT / unquote(path).lstrip("/")
    return memoryview(file.read_bytes()) if file.is_file() else None


def listing(bucket, prefix):
    folder, _, start = prefix.rpartition("/")
    parts = ["<ListBucketResult><IsTruncated>false</IsTruncated>"]
    for path in sorted((ROOT / bucket / folder).glob(f"{start}*"), key=lambda p: (p.is_dir(), p)):
        key = path.relative_to(ROOT / bucket)
        parts.append(
            f"<CommonPrefixes><Prefix>{key}/</Prefix></CommonPrefixes>"
            if path.is_dir()
            else f"<Contents><Key>{key}</Key><Size>{path.stat().st_size}</Size>"
            f"<LastModified>{MODIFIED}</LastModified></Contents>"
        )
    return "".join([*parts, "</ListBucketResult>"]).encode()


class Connection(asyncio.Protocol):
    count = 0

    def connection_made(self, transport):
        self.transport, self.received = transport, b""

    def data_received(self, data):
        self.received += data
        if self.received.endswith(b"\r\n\r\n"):
            request, self.received = self.received.decode(), b""
            asyncio.get_running_loop().call_later(DELAY, self.answer, request)

    def answer(self, request):
        method, target, _ = request.split(" ", 2)
        url, span = urlsplit(target), request.lower().partition("\nrange: bytes=")[2]
        status, headers = "200 OK", ""
        Connection.count += url.path != "/count"
        if url.path == "/count":
            body = str(self.count).encode()
        elif "list-type" in url.query:
            body = listing(url.path.strip("/"), parse_qs(url.query).get("prefix", [""])[0])
        elif (body := content(url.path)) is None:
            status, body = "404 Not Found", b""
        elif span:
            first, last = span.split()[0].split("-")
            size, start = len(body), int(first)
            status, body = "206 Partial Content", body[start : int(last or size) + 1]
            headers = f"Content-Range: bytes {start}-{start + len(body) - 1}/{size}\r\n"
            if not body:
                status, headers = "416 Range Not Satisfiable", ""
        head = (
            f'HTTP/1.1 {status}\r\nContent-Length: {len(body)}\r\nETag: "1"\r\n{headers}'
            "Accept-Ranges: bytes\r\nLast-Modified: Wed, 01 Jan 2020 00:00:00 GMT\r\n\r\n"
        )
        if not self.transport.is_closing():
            self.transport.write(head.encode() + (b"" if method == "HEAD" else body))


async def main():
    loop = asyncio.get_running_loop()
    server = await loop.create_server(Connection, "127.0.0.1", 0, backlog=1024)
    print(server.sockets[0].getsockname()[1], flush=True)
    await loop.run_in_executor(None, os.read, 0, 1)  # Until the parent closes the pipe, or dies.


asyncio.run(main())
