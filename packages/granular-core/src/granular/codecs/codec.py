"""What a plugin provides: codecs, through one hook."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import pluggy
from numpy.typing import NDArray

from bagfile import Records
from granular.ragged import Ragged

hookimpl = pluggy.HookimplMarker("granular")
"""Marks a plugin's `granular_codecs()` function, which returns a list of `Codec`."""


@dataclass(frozen=True)
class Codec:
    """How the values of one type are stored.

    >>> import ipaddress, operator
    >>> ip = Codec("ip", encode=operator.attrgetter("packed"), decode=ipaddress.ip_address)

    Attributes:
        name: The type's name in a spec.
        encode: Turns a value into `bytes`, and raises if it would not read back.
        decode: Turns those `bytes` into the value.
        decode_many: Optionally decodes one or more records at once, into a fresh, writable,
            C-contiguous array with a leading batch axis, a `Ragged` or a list. Item `j` must
            equal `decode` of record `j`. If it returns None, each record goes to `decode`.
        releases_gil: Whether decoding mostly runs without the GIL, so that threads speed it up.
    """

    name: str
    _: KW_ONLY
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]
    decode_many: Callable[[Records], NDArray[Any] | Ragged | list[Any] | None] | None = None
    releases_gil: bool = False

    def __post_init__(self) -> None:
        # Brackets, parentheses and the like are kept for the syntax of a spec.
        if self.installed and not (
            isinstance(self.name, str) and re.fullmatch(r"[a-z_][\w.-]*", self.name, re.ASCII)
        ):
            raise ValueError(
                f"Cannot name a codec {self.name!r}. Start with a-z or '_', and go on with "
                "letters, digits, '_', '.' or '-'."
            )
        for role in ("encode", "decode", "decode_many"):
            function = getattr(self, role)
            if not callable(function) and (role != "decode_many" or function is not None):
                raise TypeError(f"Codec {self.name!r}: {role} must be callable, not {function!r}.")

    @property
    def installed(self) -> bool:
        """False if this only wraps a function from the caller's own encoders or decoders."""
        return True
