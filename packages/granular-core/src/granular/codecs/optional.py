"""Types spelt `name?`: a byte that says whether there is a value, then that value's record."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgpack

from bagfile import Records
from bagfile.columns import as_bytes
from granular.codecs.codec import Codec, Derived

SUFFIX = "?"
MISSING, PRESENT = b"\x00", b"\x01"


def _content(record: Any) -> Any:
    """Return the inner record, or None for a missing value."""
    if record[:1] == PRESENT:
        return record[1:]
    if record != MISSING:
        raise ValueError(
            "A record of an optional type is the byte 0, or starts with the byte 1. This one is "
            "damaged, or was written as another type."
        )
    return None


@dataclass(frozen=True)
class _Flagged:
    inner: Codec

    def encode(self, value: Any) -> bytes:
        return MISSING if value is None else PRESENT + as_bytes(self.inner.encode(value))

    def decode(self, record: bytes) -> Any:
        content = _content(record)
        return None if content is None else self.inner.decode(content)

    def decode_many(self, records: Records) -> list[Any]:
        # A list even if nothing is missing, so that all batches of a key are alike.
        return list(map(self.decode, records.tolist()))

    def decode_part(self, record: memoryview, index: Any) -> Any:
        content = _content(record)
        if content is None or self.inner.decode_part is None:
            return None
        return self.inner.decode_part(content, index)


def items(values: Any) -> Iterator[Any]:
    """Iterate over a sequence. Text would give its letters, and a dict only its keys."""
    if not isinstance(values, str | bytes | bytearray | memoryview | Mapping):
        with contextlib.suppress(TypeError):
            return iter(values)  # type: ignore[no-any-return]
    raise TypeError(f"Expected a sequence, but got one {type(values).__name__}.")


@dataclass(frozen=True)
class _Items:
    inner: Codec

    def encode(self, values: Any) -> bytes:
        record: bytes = msgpack.packb([as_bytes(self.inner.encode(v)) for v in items(values)])
        return record

    def decode(self, record: bytes) -> list[Any]:
        records = msgpack.unpackb(record)
        if type(records) is not list or not all(type(item) is bytes for item in records):
            raise ValueError("The record of an optional sequence is not a list of records.")
        return list(map(self.inner.decode, records))


def optional(inner: Codec) -> Codec:
    """Return a codec that stores None, or what `inner` does."""
    flagged = _Flagged(inner)
    return Derived(
        inner.name + SUFFIX,
        encode=flagged.encode,
        decode=flagged.decode,
        decode_many=flagged.decode_many,
        decode_part=inner.decode_part and flagged.decode_part,
        releases_gil=inner.releases_gil,
        inner=inner,
    )


def listed(inner: Codec) -> Codec:
    """Return a codec for a whole sequence in one record, as one that may be missing needs."""
    items = _Items(inner)
    return Derived(
        f"{inner.name}[]",
        encode=items.encode,
        decode=items.decode,
        releases_gil=inner.releases_gil,
        inner=inner,
    )
