"""Make obstore's clients, and keep one for each combination of settings."""

import sys
import threading
from datetime import timedelta
from typing import Any

from bagfile.cloud.client import credentials
from bagfile.extras import require
from bagfile.settings import network
from bagfile.storage.concurrency import after_fork


def library() -> Any:
    """Import obstore."""
    return require("obstore", "open URLs")


class _Clients:
    """This process's clients. None is ever freed: a fork that did so would break its parent's."""

    def __init__(self) -> None:
        self._made: dict[Any, Any] = {}
        self._lock = threading.RLock()
        self.inherited = False

    def after_fork(self) -> None:
        self._lock, self.inherited = threading.RLock(), "obstore" in sys.modules

    def get(self, root: str, options: dict[str, str], in_parts: bool, patience: int) -> Any:
        """Return a client for a bucket or a web server, which waits `patience` timeouts.

        Only one for uploads `in_parts` retries by itself.
        """
        seconds, retries = network.timeout_seconds, min(network.attempts - 1, 3) * in_parts
        key = root, *sorted(options.items()), credentials.environment(), seconds, retries, patience
        with self._lock:
            if key not in self._made:
                timeout = timedelta(seconds=seconds)
                client = {"connect_timeout": timeout, "timeout": timedelta(days=1)}
                client["read_timeout"] = timeout * patience
                self._made[key] = _make(root, dict(options), client, retries)
            return self._made[key]


clients = _Clients()
after_fork(clients.after_fork)


def _make(root: str, options: dict[str, Any], client: dict[str, Any], retries: int) -> Any:
    stores, (scheme, _, first) = library().store, root.partition("://")
    try:
        if scheme == "s3":
            kind = stores.S3Store
            credentials.add_s3_options(options, client)
        elif scheme == "gs":
            kind = stores.GCSStore
            credentials.add_gs_options(options)
        else:
            kind, first = stores.HTTPStore, f"{root}/{options.pop('query', '')}"
            client["default_headers"], options = options, {}
        server = options.get("endpoint") or options.get("base_url") or root
        client["allow_http"] = server.startswith("http://")
        return kind(first, client_options=client, retry_config={"max_retries": retries}, **options)
    except (ImportError, credentials.BadLogin):
        raise
    except Exception as error:
        name = type(error).__name__  # Its text may quote a credential.
    raise ValueError(f"Cannot make a client for {root} ({name}). {credentials.CHECK_SETTINGS}")
