"""One bucket or web server: single attempts at requests through obstore, with our own errors."""

import functools
import pathlib
import re
from collections.abc import Callable
from typing import Any

from bagfile.cloud.client.clients import clients
from bagfile.cloud.client.faults import Silence, explain, is_obstores
from bagfile.cloud.client.operations import copy, read, upload, write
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
            if not is_obstores(error):
                raise
            relocate = functools.partial(self._relocate, client)
            failure = explain(error, operation, f"{self.root}/{key}", self._has_worked, relocate)
            if isinstance(failure, Silence) and patience >= self._patience:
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

    def _relocate(self, client: Any, moved: bool) -> str | None:
        """Send later requests to the bucket's region and return it, if `client` had it wrong."""
        region = self._find_region()
        if not region or not (moved or region != client.config.get("region", "us-east-1")):
            return None
        self.options, self._clients = self.options | {"region": region}, {}
        return region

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


# In a fork's proxy: one `Store` for each that is sent, so that it keeps what it has learnt.
_proxied: dict[str, Store] = {}


def _attempt_in_proxy(store: Store, operation: Any, key: str, args: tuple[Any, ...]) -> Any:
    store = _proxied.setdefault(f"{store.root} {store.options}", store)
    result = store.attempt(operation, key, *args)
    return (bytes(result[0]), result[1]) if operation is read else result  # So that it pickles.
