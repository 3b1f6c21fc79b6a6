"""The settings of this process and those that it starts: `limits` and `network`."""

import operator
import os
from typing import Self, overload

from bagfile.errors import LimitError


class Setting:
    """A number that lives in an environment variable, so that worker processes inherit it."""

    def __init__(self, default: int, owner: str = "limits", prefix: str = "GRANULAR_MAX_") -> None:
        self.default, self.owner, self.prefix = default, owner, prefix

    def __set_name__(self, _: type, name: str) -> None:
        self.name, self.variable = name, self.prefix + name.upper()

    @overload
    def __get__(self, limits: None, _: type) -> Self: ...

    @overload
    def __get__(self, limits: object, _: type) -> int: ...

    def __get__(self, limits: object, _: type) -> int | Self:
        if limits is None:
            return self
        text = os.environ.get(self.variable)
        if text is not None and not text.isdecimal():
            raise LimitError(f"{self.variable} must be a whole number, not {text!r}.")
        return self.default if text is None else int(text)

    def __set__(self, _: object, value: int) -> None:
        if operator.index(value) < 1:
            raise ValueError(f"{self.owner}.{self.name} must be at least 1, not {value}.")
        os.environ[self.variable] = str(operator.index(value))

    def __delete__(self, _: object) -> None:
        os.environ.pop(self.variable, None)


class Limits:
    """Limits on the size of one value, which stop a damaged file from using up all memory.

    Assign to an attribute to change that limit for this process and the processes that it starts.
    `del` restores the default. A value past a limit raises `LimitError`.

    Attributes:
        record_bytes: The size of a stored record. A record of up to 64 KiB always passes.
        decoded_bytes: The size of a record after decompression.
        pixels: The pixels of an image, or of all the video frames that one read returns.
        nesting: The depth of lists and dicts in one value.
    """

    __slots__ = ()

    record_bytes = Setting(1 << 33)
    decoded_bytes = Setting(1 << 33)
    pixels = Setting(1 << 31)
    nesting = Setting(200)

    def check(self, name: str, amount: int, what: str) -> None:
        """Raise `LimitError` if `amount` exceeds the limit called `name`.

        `what` describes the value for the error message.
        """
        if amount > (limit := getattr(self, name)):
            raise LimitError(
                f"{what}: {amount:,} is past the limit {name} of {limit:,}. If the data is sound, "
                f"raise granular.limits.{name}, or set GRANULAR_MAX_{name.upper()}."
            )


class Network:
    """Settings for reading from and writing to object stores.

    Assign to an attribute before the first request. `del` restores the default. You can also set
    each one with an environment variable, such as `GRANULAR_ATTEMPTS`.

    Attributes:
        attempts: How many times a request is tried before a temporary fault raises an error.
        timeout_seconds: How long a server may send nothing.
        connections: How many requests a process may have in flight.
        table_bytes: How much memory a process uses to cache indexes and checksums.
        cache_dir: A folder in which to cache the downloaded records, or None for no cache.
        cache_bytes: The size limit of that folder.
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


limits = Limits()
network = Network()
