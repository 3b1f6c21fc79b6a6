"""The codecs for a type's suffixes, each of which wraps the codec of what comes before it.

| Type | Record |
|---|---|
| `T+zstd` | `T`'s record, as one Zstandard frame |
| `T?` | A byte that says whether there is a value, then `T`'s record |
| `T[]?` | The same byte, then a msgpack list of `T`'s records |
"""

import contextlib
import numbers
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import msgpack
import numpy as np

from bagfile import Records, zstd
from bagfile.lowlevel import as_bytes
from granular.codecs.byte_range import ByteRange
from granular.codecs.codec import Codec, Derived, Header
from granular.codecs.type_names import COMPRESSED, OPTIONAL, SEQUENCE

LEVEL_OPTION = "zstd_level"
MISSING, PRESENT = b"\x00", b"\x01"


def _derive(wrapper: Any, suffix: str, many: Any = None, part: Any = None) -> Codec:
    """Make a codec of a wrapper's methods. Unlike closures, those pickle."""
    return Derived(
        wrapper.inner.name + suffix,
        encode=wrapper.encode,
        decode=wrapper.decode,
        encode_many=wrapper.inner.encode_many and getattr(wrapper, "encode_many", None),
        decode_many=many,
        decode_part=wrapper.inner.decode_part and part,
        measure=wrapper.inner.measure and getattr(wrapper, "measure", None),
        decode_slice=wrapper.inner.decode_slice and getattr(wrapper, "decode_slice", None),
        releases_gil=wrapper.inner.releases_gil,
        inner=wrapper.inner,
    )


@dataclass(frozen=True)
class _Frames:
    inner: Codec
    level: int

    def encode(self, value: Any) -> bytes:
        return zstd.compress(as_bytes(self.inner.encode(value)), self.level)

    def decode(self, frame: bytes) -> Any:
        return self.inner.decode(zstd.decompress(frame))

    def decode_many(self, frames: Records) -> Any:
        records = [zstd.decompress(frame) for frame in frames]
        values = self.inner.decode_many(Records.of(records)) if self.inner.decode_many else None
        # If we returned None, the caller would decompress every frame again.
        return list(map(self.inner.decode, records)) if values is None else values

    def decode_part(self, frame: memoryview, index: Any) -> Any:
        record = zstd.decompress(frame)
        if self.inner.decode_part is None:
            return self.inner.decode(record)[index]
        return self.inner.decode_part(memoryview(record), index)

    def measure(self, frame: ByteRange) -> Header | None:
        record = ByteRange.held(zstd.decompress(frame.read()))
        return self.inner.measure(record) if self.inner.measure else None

    def decode_slice(self, frame: ByteRange, header: Header, index: Any) -> Any:
        record = ByteRange.held(zstd.decompress(frame.read()))
        return self.inner.decode_slice and self.inner.decode_slice(record, header, index)


def compressed(inner: Codec, level: Any) -> Codec:
    """Return `inner` with compression, and with each of its fast paths."""
    is_integer = isinstance(level, numbers.Integral) and not isinstance(level, bool)
    if not (is_integer and 1 <= level <= 22):
        raise ValueError(
            f"The option {LEVEL_OPTION} must be an integer from 1 to 22, not {level!r}."
        )
    zstd.library()
    frames = _Frames(inner, int(level))
    return _derive(frames, COMPRESSED, inner.decode_many and frames.decode_many, frames.decode_part)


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

    def encode_many(self, values: Any) -> Records | None:
        present = np.ones(len(values), bool)
        if isinstance(values, list):
            present = np.array([value is not None for value in values])
            values = [value for value in values if value is not None]
        found = self.inner.encode_many(values) if self.inner.encode_many and len(values) else None
        if found is None:
            return None
        sizes = np.zeros(len(present), np.int64)
        sizes[present] = found.sizes
        contents = Records.cut(found.end_to_end(), sizes)
        return contents.behind(Records.cut(present, 1))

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

    def measure(self, record: ByteRange) -> Header | None:
        if _content(record.read(0, 2)) is None or self.inner.measure is None:
            return None
        return self.inner.measure(ByteRange(record.size - 1, record.read, 1))

    def decode_slice(self, record: ByteRange, header: Header, index: Any) -> Any:
        content = ByteRange(record.size - 1, record.read, 1)  # Only a value has a header.
        return self.inner.decode_slice and self.inner.decode_slice(content, header, index)


def optional(inner: Codec) -> Codec:
    """Return a codec that stores None, or what `inner` does."""
    flagged = _Flagged(inner)
    return _derive(flagged, OPTIONAL, flagged.decode_many, flagged.decode_part)


def sequence_items(values: Any) -> Iterator[Any]:
    """Iterate over the value of a sequence type. Text, bytes and dicts raise `TypeError`."""
    # Text would give its letters, and a dict only its keys.
    if not isinstance(values, str | bytes | bytearray | memoryview | Mapping):
        with contextlib.suppress(TypeError):
            return iter(values)  # type: ignore[no-any-return]
    raise TypeError(f"Expected a sequence, but got one {type(values).__name__}.")


@dataclass(frozen=True)
class _Items:
    inner: Codec

    def encode(self, values: Any) -> bytes:
        records = [as_bytes(self.inner.encode(value)) for value in sequence_items(values)]
        record: bytes = msgpack.packb(records)
        return record

    def decode(self, record: bytes) -> list[Any]:
        records = msgpack.unpackb(record)
        if type(records) is not list or not all(type(item) is bytes for item in records):
            raise ValueError("The record of an optional sequence is not a list of records.")
        return list(map(self.inner.decode, records))


def listed(inner: Codec) -> Codec:
    """Return a codec that stores a whole sequence in one record, as `T[]?` needs."""
    return _derive(_Items(inner), SEQUENCE)
