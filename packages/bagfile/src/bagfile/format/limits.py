"""Bounds on what one record may make a reader allocate."""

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
    """Assign to a limit to change it for this process and those it starts; `del` resets it.

    Attributes:
        record_bytes: The size of a stored record. Those up to 64 KiB always pass.
        decoded_bytes: The size of a record after decompression.
        pixels: The pixels of an image, or of all frames of a video.
        nesting: The depth of lists and dicts in one value.
    """

    __slots__ = ()

    record_bytes = Setting(1 << 33)
    decoded_bytes = Setting(1 << 33)
    pixels = Setting(1 << 31)
    nesting = Setting(200)

    def check(self, name: str, amount: int, what: str) -> None:
        """Raise `LimitError` if `amount`, which measures `what`, is past the limit `name`."""
        if amount > (limit := getattr(self, name)):
            raise LimitError(
                f"{what}: {amount:,} is past the limit {name} of {limit:,}. If the data is sound, "
                f"raise granular.limits.{name}, or set GRANULAR_MAX_{name.upper()}."
            )


limits = Limits()
