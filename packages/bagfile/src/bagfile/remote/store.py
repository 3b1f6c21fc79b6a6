"""One bucket or web server: single attempts at requests through obstore, with our own errors."""

import errno
import re
from collections.abc import Callable
from typing import Any

from bagfile.errors import StoreError
from bagfile.remote.calls import PassingFault
from bagfile.remote.clients import CHECK_SETTINGS, clients
from bagfile.remote.operations import swap, upload
from bagfile.remote.settings import network


class PastTheEnd(StoreError):
    """A range starts where the object has ended."""


class Unsupported(StoreError):
    """The server does not implement a request, or one of its headers."""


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
        """Call one of the `operations`, once."""
        if clients.inherited:
            from bagfile.remote.relay import relay

            return relay(self, operation, key, args)
        client = self._client(uploading=operation is upload)
        try:
            result = operation(client, key, *args)
        except BaseException as error:
            package = type(error).__module__.partition(".")[0]
            if package not in ("obstore", "pyo3_runtime") and "Debug source" not in str(error):
                raise
            failure = self._explain(type(error).__name__, str(error), operation, key)
        else:
            self._has_worked = True
            return result
        raise failure  # With no context: the library's text quotes URLs and the server's answer.

    def _client(self, uploading: bool) -> Any:
        known = self._clients  # Another thread may replace it.
        if uploading not in known:
            known[uploading] = clients.get(self.root, self.options, uploading)
        return known[uploading]

    def _find_region(self) -> str | None:
        """Ask S3 where the bucket is. It tells anyone, in a header that obstore keeps back."""
        import urllib.error
        import urllib.request

        server = self._client(uploading=False).config.get("endpoint", "https://s3.amazonaws.com")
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

    def _explain(self, kind: str, text: str, operation: Any, key: str) -> Exception:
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
        if "BareRedirect" in facts or status == 301 or "<Region>" in report:
            if self.scheme == "s3" and (region := self._find_region()):
                self.options, self._clients = self.options | {"region": region}, {}
                return PassingFault(f"{where}: the bucket is in {region}. Set AWS_REGION")
            return StoreError(f"{where}: the bucket is in another region. Set AWS_REGION.")
        if "InvalidCertificate" in facts:
            return StoreError(
                f"{where}: the server's certificate is not trusted. If an authority of your own "
                "signed it, name that one's file in SSL_CERT_FILE."
            )
        if status:
            return (Unsupported if status == 501 else StoreError)(f"{where}: {answer}.")
        if "HttpError" in facts and not re.search("kind: (Builder|Redirect)", facts):
            if re.search("Time(d)?[Oo]ut", facts):
                return PassingFault(f"{where}: the server did not answer in time")
            if "kind: Connect" in facts:
                return PassingFault(f"{where}: the server could not be reached")
            return PassingFault(f"{where}: the connection was cut")
        names = re.findall(r"(?m)^\s*(?:source: )?([A-Z][A-Za-z]+)(?: \{|\(|,)$", facts)
        return StoreError(f"{where}: obstore reports {' > '.join([kind, *names[:4]])}.")
