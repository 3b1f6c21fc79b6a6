"""One bucket or web server: single attempts at requests through obstore, with our own errors."""

import errno
import importlib
import os
import re
import sys
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

from bagfile.errors import StoreError
from bagfile.remote.calls import PassingFault
from bagfile.remote.settings import network


class Version(NamedTuple):
    """What tells an object from another that had its name."""

    size: int
    etag: str | None
    modified: float  # 0 if there is an ETag.


class PastTheEnd(StoreError):
    """A range starts where the object has ended."""


def library() -> Any:
    """Import obstore."""
    try:
        return importlib.import_module("obstore")
    except ImportError:
        raise ImportError("URLs need a library: pip install obstore", name="obstore") from None


class _Clients:
    """This process's clients. None is ever freed: a fork that did so would break its parent's."""

    def __init__(self) -> None:
        self.made: dict[Any, Any] = {}
        self.lock = threading.RLock()
        self.inherited = False

    def after_fork(self) -> None:
        self.lock, self.inherited = threading.RLock(), "obstore" in sys.modules


_clients = _Clients()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_clients.after_fork)


class Store:
    """Where requests go. `options` may hold credentials, so only `root` is ever shown."""

    def __init__(self, root: str, options: dict[str, str]) -> None:
        self.root, self.options = root, options
        self.scheme, _, self.host = root.partition("://")
        # The same name on another server is another bucket.
        self.identity = f"{root} {options.get('endpoint') or options.get('base_url') or ''}"
        self._clients: dict[bool, Any] = {}
        self._has_worked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.root, self.options)

    def __repr__(self) -> str:
        return f"<Store {self.root}>"

    def attempt(self, operation: Callable[..., Any], key: str, *args: Any) -> Any:
        """Call one of the operations below, once."""
        if _clients.inherited:
            from bagfile.remote.relay import relay

            return relay(self, operation, key, args)
        client = self._client(retrying=operation is upload)
        try:
            result = operation(client, key, *args)
        except Exception as error:
            if not (type(error).__module__.startswith("obstore") or "Debug source" in str(error)):
                raise
            failure = self._explain(type(error).__name__, str(error), operation, key)
        else:
            self._has_worked = True
            return result
        raise failure  # With no context: the library's text quotes URLs and the server's answer.

    def _client(self, retrying: bool) -> Any:
        known = self._clients  # Another thread may replace it.
        if retrying not in known:
            from bagfile.remote.credentials import environment, make_client

            seconds, retries = network.timeout_seconds, min(network.attempts - 1, 3) * retrying
            key = self.root, *sorted(self.options.items()), environment(), seconds, retries
            with _clients.lock:
                if key not in _clients.made:
                    timeout = timedelta(seconds=seconds)
                    client = {"connect_timeout": timeout, "timeout": timedelta(days=1)}
                    # A server is silent for as long as an upload takes.
                    client["read_timeout"] = timeout * 15 if retrying else timeout
                    _clients.made[key] = make_client(self, client, {"max_retries": retries})
                known[retrying] = _clients.made[key]
        return known[retrying]

    def _explain(self, kind: str, text: str, operation: Any, key: str) -> Exception:
        url = f"{self.root}/{key}"
        where = f"Cannot {operation.__name__} {url}"
        status = int(found[1]) if (found := re.search(r"status(?: code)?: (\d{3})", text)) else 0
        code = found[1] if (found := re.search(r"<Code>([A-Za-z]{1,40})</Code>", text)) else ""
        answer = f"the server answered {status} {code}".rstrip()
        if re.search(r"/latest/api/token|/computeMetadata/|TokenRequest", text):
            return (PassingFault if self._has_worked else PermissionError)(
                f"{where}: no credentials were found or accepted. For a public bucket, set "
                f"{'AWS' if self.scheme == 's3' else 'GOOGLE'}_SKIP_SIGNATURE=true"
            )
        if operation is upload and status == 404 and code != "NoSuchBucket":
            # The request that ends an upload was repeated, as after an answer that got lost.
            return PassingFault(f"{where}: {answer}")
        if kind == "FileNotFoundError" or status in (404, 410):
            missing = "No such bucket" if code == "NoSuchBucket" else "No such object"
            return FileNotFoundError(errno.ENOENT, missing, url)
        if status in (401, 403) or "Token" in code:
            return PermissionError(
                f"{where}: {answer}. Check the credentials. Without the right to list a bucket, "
                "this is also the answer for an object that is missing."
            )
        if status in (408, 409, 429) or (status >= 500 and status != 501) or "Timeout" in code:
            return PassingFault(f"{where}: {answer}")
        if kind == "AlreadyExistsError":
            return FileExistsError(errno.EEXIST, "The object exists", url)
        if status == 416 or "StartTooLarge" in text:
            return PastTheEnd(f"{where}: it ends before the range that was asked for.")
        if re.search(r"NotPartial|RangeNotSupported|NoContentRange|UnexpectedRange", text):
            return StoreError(
                f"{where}: the server ignores requests for ranges. Use one that honours the "
                "Range header, or download the files."
            )
        if "BareRedirect" in text or status == 301 or "<Region>" in text:
            from bagfile.remote.credentials import find_region

            if self.scheme == "s3" and (region := find_region(self)):
                self.options, self._clients = self.options | {"region": region}, {}
                return PassingFault(f"{where}: the bucket is in {region}. Set AWS_REGION")
            return StoreError(f"{where}: the bucket is in another region. Set AWS_REGION.")
        if "InvalidCertificate" in text:
            return StoreError(f"{where}: the server's certificate is not trusted.")
        if status:
            return StoreError(f"{where}: {answer}.")
        if "HttpError" in text and not re.search("kind: (Builder|Redirect)", text):
            if re.search("Time(d)?[Oo]ut", text):
                return PassingFault(f"{where}: the server did not answer in time")
            if "kind: Connect" in text:
                return PassingFault(f"{where}: the server could not be reached")
            return PassingFault(f"{where}: the connection was cut")
        names = re.findall(r"(?m)^\s*(?:source: )?([A-Z][A-Za-z]+)(?: \{|\(|,)$", text)
        return StoreError(f"{where}: obstore reports {' > '.join([kind, *names[:4]])}.")


# The operations. Errors quote their names.


def _version(meta: dict[str, Any]) -> Version:
    etag = meta["e_tag"]
    return Version(meta["size"], etag, 0 if etag else meta["last_modified"].timestamp())


def find(client: Any, key: str) -> Version:
    return _version(client.head(key))


def read(client: Any, key: str, span: tuple[int, int] | None) -> tuple[Any, Version]:
    result = client.get(key, options={"range": span} if span else None)
    version = _version(result.meta)
    return result.bytes(), version


def write(client: Any, key: str, data: Any, exclusive: bool) -> None:
    client.put(key, data, mode="create" if exclusive else "overwrite", use_multipart=False)


def upload(client: Any, key: str, data: Any, part: int) -> None:
    client.put(key, data, use_multipart=True, chunk_size=part, max_concurrency=8)


def copy(client: Any, key: str, target: str) -> None:
    client.copy(key, target)


def delete(client: Any, key: str) -> None:
    client.delete(key)


def browse(client: Any, key: str) -> list[str]:
    found = client.list_with_delimiter(key or None)
    paths = [*found["common_prefixes"], *(meta["path"] for meta in found["objects"])]
    return sorted({path.rpartition("/")[2] for path in paths if path != key})


def search(client: Any, key: str, most: int | None) -> list[tuple[str, Version]]:
    stream = client.list(key or None, chunk_size=most or 1000)
    found: list[Any] = next(iter(stream), []) if most else stream.collect()
    return [(meta["path"], _version(meta)) for meta in found]
