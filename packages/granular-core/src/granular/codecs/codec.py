"""The `Codec` class, which is what a plugin provides for each type."""

import re
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from numpy.typing import NDArray

from bagfile import Records
from granular.codecs.byte_range import ByteRange
from granular.ragged import Ragged

# Brackets, parentheses and the like are kept for the syntax of a spec.
_NAME = re.compile(r"[a-z_][\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Header:
    """What a codec's `measure` learns of a record without decoding it.

    A subclass can keep whatever `decode_slice` needs, such as a table of key frames. Readers cache
    it and threads share it, so it must hold no open file and no reference to the record.

    Attributes:
        length: The `len` of the decoded value, or of a sound's samples.
        area: An image's decoded height times its width, by which `Bucket` goes.
    """

    length: int
    _: KW_ONLY
    area: int | None = None

    @property
    def nbytes(self) -> int:
        """The memory that a subclass's tables take, which counts against the reader's cache."""
        return 0


@dataclass(frozen=True)
class Codec:
    """How the values of one type are stored.

    >>> import ipaddress, operator
    >>> ip = Codec("ip", encode=operator.attrgetter("packed"), decode=ipaddress.ip_address)

    Attributes:
        name: The type's name in a spec.
        encode: Turns a value into `bytes`, and raises if it would not read back.
        decode: Turns those `bytes` into the value.
        encode_many: Optionally encodes a list, an array or a `Ragged` of one or more values at
            once, as `Records`. Record `j` must equal `encode` of item `j`. If it returns None or
            raises, each value goes to `encode`, as they do for a key that has options.
        decode_many: Optionally decodes one or more records at once, into a fresh, writable,
            C-contiguous array with a leading batch axis, a `Ragged` or a list. Item `j` must
            equal `decode` of record `j`. If it returns None, each record goes to `decode`.
        decode_part: Optionally returns `decode(record)[index]` with less work, given a
            `memoryview` of the record and a slice, or a tuple of ints, slices and `...`.
            The result must share no memory with the record.
        measure: Optionally returns a record's `Header`, given its bytes as a `ByteRange`.
        decode_slice: Optionally returns what `decode_part` would, given a `ByteRange`, the
            `Header` from `measure`, and the index. Only the bytes that it reads are fetched.
        check_options: Declares, as its keyword arguments, the options that a writer may pass
            to `encode`, and raises for bad values. Without it, the type has no options.
        with_options: Declares, as its keyword arguments, the options that a reader may pass.
            It raises for bad values, and returns the codec that decodes, slices and measures with
            them. It never gets None for an option.
        file_options: Optionally returns the reading options that describe a record as it is, such
            as its channels. Their values are strings or numbers.
        common_options: Takes a list of two or more different results of `file_options`, and
            returns the options with which all those files read alike and lose nothing. An import
            stores them as the key's defaults.
        prepare: Optionally called with "encode" as a writer opens and "decode" as a reader does,
            to raise `ImportError` early if a library is missing.
        releases_gil: Whether decoding mostly runs without the GIL, so that threads speed it up.
    """

    name: str
    _: KW_ONLY
    encode: Callable[[Any], bytes]
    decode: Callable[[bytes], Any]
    encode_many: Callable[[Any], Records | None] | None = None
    decode_many: Callable[[Records], NDArray[Any] | Ragged | list[Any] | None] | None = None
    decode_part: Callable[[memoryview, Any], Any] | None = None
    measure: Callable[[ByteRange], Header | None] | None = None
    decode_slice: Callable[[ByteRange, Any, Any], Any] | None = None
    check_options: Callable[..., object] | None = None
    with_options: "Callable[..., Codec] | None" = None
    file_options: Callable[[bytes], dict[str, Any]] | None = None
    common_options: Callable[[list[dict[str, Any]]], dict[str, Any]] | None = None
    prepare: Callable[[Literal["encode", "decode"]], object] | None = None
    releases_gil: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and _NAME.fullmatch(self.name)):
            raise ValueError(
                f"Cannot name a codec {self.name!r}. Start with a-z or '_', and go on with "
                "letters, digits, '_', '.' or '-'."
            )
        optional: tuple[str, ...]
        optional = (
            "encode_many",
            "decode_many",
            "decode_part",
            "check_options",
            "prepare",
        )
        optional += ("with_options", "file_options", "common_options", "measure", "decode_slice")
        for role in ("encode", "decode", *optional):
            function = getattr(self, role)
            if not callable(function) and (role not in optional or function is not None):
                raise TypeError(f"Codec {self.name!r}: {role} must be callable, not {function!r}.")
        if self.decode_slice and not self.measure:
            raise TypeError(f"Codec {self.name!r}: decode_slice needs a measure, for its header.")

    @property
    def installed(self) -> bool:
        """False if this only wraps a function from the caller's own encoders or decoders."""
        return True


@dataclass(frozen=True, kw_only=True)
class Derived(Codec):
    """A codec that a look-up builds: around an `inner` one, or from a function of the caller's."""

    inner: Codec | None = None

    def __post_init__(self) -> None:
        """Allow any name, such as one with a suffix, which no plugin may use."""

    @property
    def installed(self) -> bool:
        return self.inner is not None and self.inner.installed
