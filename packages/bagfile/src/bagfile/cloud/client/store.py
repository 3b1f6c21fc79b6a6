"""One bucket or web server: single attempts at requests through obstore, with our own errors."""

import errno
import pathlib
import re
from collections.abc import Callable
from typing import Any

from bagfile.cloud.client.credentials import CHECK_SETTINGS, clients
from bagfile.cloud.client.operations import copy, read, swap, upload, write
from bagfile.cloud.client.scheduler import PassingFault
from bagfile.errors import StoreError
from bagfile.settings import network

# A server is silent while it receives, and obstore cannot tell how far an upload has got. So one
# gets several timeouts, and more after each that ran out, but at most one for this many bytes.
_LEAST_BYTES, _FIRST_PATIENCE = 128 << 10, 8


_SLOW = frozenset([write, upload, copy])


def _size(operation: Any, args: tuple[Any, ...]) -> int:
    """Return the bytes that the server must take in before it answers."""
    if operation is write:
        return args[0].stat().st_size if isinstance(args[0], pathlib.Path) else len(args[0])
    return {upload: 128 << 20, copy: 2 << 20}.get(operation, 0)


class PastTheEnd(StoreError):
    """A range starts where the object has ended."""


class _Silence(PassingFault):
    """The server did not answer in time."""


class Unsupported(StoreError):
    """The server does not implement a request, or one of its headers."""


class Store:
    """Where requests go. `options` may hold credentials, so only `root` is ever shown."""

    def __init__(self, root: str, options: dict[str, str]) -> None:
        self.root, self.options = root, options
        self.scheme, _, self.host = root.partition("://")
        self.is_web = self.scheme.startswith("http")  # It can be neither listed nor written.
        # The same name on another server is another bucket.
        self.identity = f"{root} {options.get('endpoint') or options.get('base_url') or ''}"
        self._clients: dict[tuple[bool, int], Any] = {}
        self._patience = _FIRST_PATIENCE
        self._has_worked = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.root, self.options)

    def __repr__(self) -> str:
        return f"<Store {self.root}>"

    def attempt(self, operation: Callable[..., Any], key: str, *args: Any) -> Any:
        """Call one of the `operations`, once."""
        if clients.inherited:
            return self._attempt_after_fork(operation, key, args)
        patience = self._patience_for(operation, args) if operation in _SLOW else 1
        client = self._client(operation is upload, patience)
        try:
            result = operation(client, key, *args)
        except BaseException as error:
            package = type(error).__module__.partition(".")[0]
            if package not in ("obstore", "pyo3_runtime") and "Debug source" not in str(error):
                raise
            failure = self._explain(type(error).__name__, str(error), operation, key, client)
            if isinstance(failure, _Silence) and patience >= self._patience:
                self._patience *= 2
        else:
            self._has_worked = True
            return result
        raise failure  # With no context: the library's text quotes URLs and the server's answer.

    def _attempt_after_fork(self, operation: Any, key: str, args: tuple[Any, ...]) -> Any:
        from bagfile.cloud.client.fork_proxy import proxy

        if any(hasattr(arg, "__next__") for arg in args):
            raise StoreError(
                f"Cannot stream to {self.root}/{key} after a fork. Start this process with "
                "multiprocessing's 'spawn' method."
            )
        return proxy.call(f"{self.root}/{key}", _attempt_in_proxy, self, operation, key, args)

    def _patience_for(self, operation: Any, args: tuple[Any, ...]) -> int:
        """Return how many timeouts to wait: a power of two, since each needs its own client."""
        most = 1 << (_size(operation, args) // (_LEAST_BYTES + 1)).bit_length()
        return min(self._patience * (1 if operation is write else 2), most)

    def _client(self, in_parts: bool = False, patience: int = 1) -> Any:
        known, key = self._clients, (in_parts, patience)  # Another thread may replace the first.
        if key not in known:
            known[key] = clients.get(self.root, self.options, in_parts, patience)
        return known[key]

    def _find_region(self) -> str | None:
        """Ask S3 where the bucket is. It tells anyone, in a header that obstore keeps back."""
        import urllib.error
        import urllib.request

        server = self._client().config.get("endpoint", "https://s3.amazonaws.com")
        request = urllib.request.Request(f"{server}/{self.host}", method="HEAD")
        try:
            answer = urllib.request.urlopen(request, timeout=network.timeout_seconds)
        except urllib.error.HTTPError as refusal:
            answer = refusal
        except (OSError, ValueError):
            return None
        with answer:
            region: str = answer.headers.get("x-amz-bucket-region", "")
        return region if re.fullmatch(r"[a-z0-9-]{1,40}", region) else None

    def _explain(self, kind: str, text: str, operation: Any, key: str, client: Any) -> Exception:
        """Turn obstore's error into ours. Only its text tells one fault from another."""
        url = f"{self.root}/{key}"
        where = f"Cannot {operation.__name__} {url}"
        report = text.partition("\nDebug source:\n")[2]
        # Without keys, URLs and the server's page, any of which may hold the words sought here.
        facts = re.sub(r'"(?:\\.|[^"\\])*"|\w+://\S+', "", report)
        status = int(found[1]) if (found := re.search(r"status: (\d{3})", facts)) else 0
        code = found[1] if (found := re.search(r"<Code>([A-Za-z]{1,40})</Code>", report)) else ""
        answer = f"the server answered {status} {code}".rstrip()
        if kind == "PanicException":  # As for a space in an endpoint.
            return ValueError(f"{where}: obstore cannot form the request. {CHECK_SETTINGS}")
        metadata = re.search(r"://[^/\s]+/(latest/api/token|computeMetadata/v1/)", report)
        if metadata or re.search("TokenRequest|PyErr", facts):
            return (PassingFault if self._has_worked else PermissionError)(
                f"{where}: no credentials were found, or they have expired. For a public bucket, "
                f"set {'AWS' if self.scheme == 's3' else 'GOOGLE'}_SKIP_SIGNATURE=true"
            )
        # S3 answers 200 before it has copied or joined anything, and then tells in the body.
        if (status == 200 and code) or "InvalidMultipartResponse" in facts:
            return PassingFault(f"{where}: the server answered 200, but then {code or 'failed'}")
        if operation is upload and status == 404 and code != "NoSuchBucket":
            # The request that ends an upload was repeated, as after an answer that got lost.
            return PassingFault(f"{where}: {answer}")
        if kind == "FileNotFoundError" or status in (404, 410):
            missing = "No such bucket" if code == "NoSuchBucket" else "No such object"
            return FileNotFoundError(errno.ENOENT, missing, url)
        moved = "BareRedirect" in facts or status == 301 or "<Region>" in report
        # For a region that accounts must opt in to, S3 answers 400, and to a HEAD without a code.
        if self.scheme == "s3" and (moved or (status == 400 and "Timeout" not in code)):
            region = self._find_region()
            if region and (moved or region != client.config.get("region", "us-east-1")):
                self.options, self._clients = self.options | {"region": region}, {}
                return PassingFault(f"{where}: the bucket is in {region}. Set AWS_REGION")
        if moved or code == "IllegalLocationConstraintException":
            return StoreError(f"{where}: the bucket is in another region. Set AWS_REGION.")
        if status in (401, 403) or "Token" in code:
            return PermissionError(
                f"{where}: {answer}. Check the credentials. Without the right to list a bucket, "
                "this is also the answer for an object that is missing."
            )
        if status in (408, 409, 429) or (status >= 500 and status != 501) or "Timeout" in code:
            return PassingFault(f"{where}: {answer}")
        if operation is swap and (status == 412 or kind == "PreconditionError"):
            return PassingFault(f"{where}: it keeps changing")
        if kind == "AlreadyExistsError":
            return FileExistsError(errno.EEXIST, "The object exists", url)
        if status == 416 or "StartTooLarge" in facts:
            return PastTheEnd(f"{where}: it ends before the range that was asked for.")
        if re.search(r"NotPartial|RangeNotSupported|NoContentRange|UnexpectedRange", facts):
            return StoreError(
                f"{where}: the server ignores requests for ranges. Use one that honours the "
                "Range header, or download the files."
            )
        if "InvalidCertificate" in facts:
            return StoreError(
                f"{where}: the server's certificate is not trusted. If an authority of your own "
                "signed it, name that one's file in SSL_CERT_FILE."
            )
        if status:
            return (Unsupported if status == 501 else StoreError)(f"{where}: {answer}.")
        if "HttpError" in facts and not re.search("kind: (Builder|Redirect)", facts):
            if re.search("Time(d)?[Oo]ut", facts):
                return _Silence(f"{where}: the server did not answer in time")
            if "kind: Connect" in facts:
                return PassingFault(f"{where}: the server could not be reached")
            return PassingFault(f"{where}: the connection was cut")
        names = re.findall(r"(?m)^\s*(?:source: )?([A-Z][A-Za-z]+)(?: \{|\(|,)$", facts)
        return StoreError(f"{where}: obstore reports {' > '.join([kind, *names[:4]])}.")


# In a fork's proxy: one `Store` for each that is sent, so that it keeps what it has learnt.
_proxied: dict[str, Store] = {}


def _attempt_in_proxy(store: Store, operation: Any, key: str, args: tuple[Any, ...]) -> Any:
    store = _proxied.setdefault(f"{store.root} {store.options}", store)
    result = store.attempt(operation, key, *args)
    return (bytes(result[0]), result[1]) if operation is read else result  # So that it pickles.
