"""How this process, and those that it starts, use object stores."""

import os

from bagfile.format.limits import Setting


class Network:
    """Assign to a setting before the first request; `del` resets it.

    Each lives in an environment variable, such as `GRANULAR_ATTEMPTS`.

    Attributes:
        attempts: How often a request is made before its passing fault is an error.
        timeout_seconds: How long a server may be silent.
        connections: The most requests that a process has in flight.
        table_bytes: The memory in which a process keeps tables and checksums.
        cache_dir: A folder in which to keep the records that were fetched, or None.
        cache_bytes: The most that the folder may hold.
    """

    __slots__ = ()

    attempts = Setting(10, "network", "GRANULAR_")
    timeout_seconds = Setting(20, "network", "GRANULAR_")
    connections = Setting(128, "network", "GRANULAR_")
    table_bytes = Setting(256 << 20, "network", "GRANULAR_")
    cache_bytes = Setting(10 << 30, "network", "GRANULAR_")

    @property
    def cache_dir(self) -> str | None:
        """The folder of the disk cache, or None for no cache."""
        return os.environ.get("GRANULAR_CACHE_DIR") or None

    @cache_dir.setter
    def cache_dir(self, folder: "str | os.PathLike[str] | None") -> None:
        if folder is not None and "://" in os.fspath(folder):
            raise ValueError("network.cache_dir must be a local folder, not a URL.")
        absolute = "" if folder is None else os.path.abspath(os.path.expanduser(folder))
        os.environ["GRANULAR_CACHE_DIR"] = absolute

    @cache_dir.deleter
    def cache_dir(self) -> None:
        os.environ.pop("GRANULAR_CACHE_DIR", None)


network = Network()
