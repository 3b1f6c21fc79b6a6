"""Look into a record without reading all of it, since it may be gigabytes."""

import functools
import io
import json
import zipfile
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import msgpack
import numpy as np

from bagfile import limits, zstd
from granular.codecs.builtin import arrays
from granular.codecs.byte_range import ByteRange
from granular.codecs.codec import Codec, Header
from granular.codecs.suffixes import MISSING, PRESENT
from granular.codecs.type_names import COMPRESSED, OPTIONAL, SEQUENCE, TypeName

# A record of up to this size is quicker to decode than to read in parts.
SMALL = 1 << 16
_BIN_WIDTHS = {b"\xc4": 1, b"\xc5": 2, b"\xc6": 4}


def _inflated(frame: ByteRange) -> ByteRange:
    """Return the content of a Zstandard frame, decompressed only as far as it is read."""
    library = zstd.library()
    size = library.frame_content_size(frame.read(0, 18)) if frame.size else 0
    if size < 0 or max(size, frame.size) <= SMALL:  # The size is -1 if the frame omits it.
        return ByteRange.held(zstd.decompress(frame.read()))
    stream: Any = None

    def fetch(start: int, stop: int) -> bytes:
        nonlocal stream
        if stop - start > SMALL:
            limits.check("decoded_bytes", stop - start, "The size of a compressed record")
        if stream is None or stream.tell() > start:
            stream = library.ZstdDecompressor().stream_reader(frame.file())
        stream.seek(start)
        data: bytes = stream.read(stop - start)
        if len(data) < stop - start:
            raise ValueError("The record is not a sound Zstandard frame: it ends too early.")
        return data

    return ByteRange(size, fetch)


class ArrayHeader(NamedTuple):
    """`start` is the offset of the first element, or None if the elements are stored in chunks."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    start: int | None


@dataclass(slots=True)
class StoredValue:
    """One value, or one item of a sequence, that has been located but not read.

    Attributes:
        base: The type, without `[]`, `?` or `+zstd`.
        content: The bytes that the base type's codec takes, or None for a missing value.
        decode: Reads and decodes all of it.
        codec: Finds the base type's codec, or raises as `find_decoder` does.
    """

    base: str
    content: ByteRange | None
    decode: Callable[[], Any]
    codec: Callable[[], Codec] | None = None

    def header(self, most: int) -> Header | None:
        """Return what its codec measures, unless that fails or reads more than `most` bytes."""
        if not (self.codec and (content := self.content)):
            return None

        def fetch(start: int, stop: int) -> bytes:
            nonlocal most
            if (most := most - (stop - start)) < 0:
                raise ValueError("The header is too large.")
            return content.read(start, stop)

        try:
            measure = self.codec().measure
            header = measure(ByteRange(content.size, fetch)) if measure else None
        except (KeyError, ImportError, ValueError):
            return None
        return header if most >= 0 else None

    def array_header(self) -> ArrayHeader | None:
        """Return the `dtype`, `shape` and `start` of an `array` or `zarr`, if its header tells."""
        read = {"array": _array_header, "zarr": _zarr_header}.get(self.base)
        return read(self.content) if read and self.content else None


@dataclass(slots=True)
class StoredItems:
    """A sequence that has been located but not read.

    Attributes:
        length: The number of items.
        at: Locates the item at a position. Ask for positions in rising order.
    """

    length: int
    at: Callable[[int], StoredValue]


@dataclass(frozen=True)
class Unwrapper:
    """Undoes what the suffixes of a type have done to a record.

    Attributes:
        own_types: The types that have a decoder of their own, and so keep their suffixes.
        codec: Returns the codec of a type. It is called only to decode.
    """

    own_types: Container[str]
    codec: Callable[[str], Codec]

    def unwrap(self, type_name: str, record: ByteRange) -> StoredValue | StoredItems:
        """Return what a record holds. An optional sequence has all its items in one record."""
        value = self.value(type_name, record)
        if value.base.endswith(SEQUENCE) and value.content:
            length, at = _split(value.content)
            return StoredItems(length, lambda item: self.value(TypeName(value.base).item, at(item)))
        return value

    def value(self, name: str, record: ByteRange) -> StoredValue:
        """Take off `+zstd` and `?`, last first."""
        if name.endswith(COMPRESSED) and name not in self.own_types:
            return self.value(name.removesuffix(COMPRESSED), _inflated(record))
        if name.endswith(OPTIONAL) and name not in self.own_types:
            name, start = name.removesuffix(OPTIONAL), record.read(0, 2)
            if start == MISSING:
                return StoredValue(name, None, lambda: None)
            if not start.startswith(PRESENT):
                raise ValueError("The record is damaged, or was not written as an optional type.")
            return self.value(name, ByteRange(record.size - 1, record.read, 1))
        codec = functools.partial(self.codec, name)
        return StoredValue(name, record, lambda: codec().decode(record.read()), codec)


def _split(record: ByteRange) -> tuple[int, Callable[[int], ByteRange]]:
    """Step through a msgpack list of bytes by its headers. msgpack would read what it skips."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(record.read(0, 5))
    length, file, passed = unpacker.read_array_header(), io.BufferedReader(record.file()), 0
    end = unpacker.tell()

    def at(item: int) -> ByteRange:
        nonlocal end, passed
        while True:
            file.seek(end)
            width = _BIN_WIDTHS.get(file.read(1), 0)
            size = int.from_bytes(file.read(width))
            if not width or end + 1 + width + size > record.size:
                raise ValueError("The record of an optional sequence is not a list of records.")
            if passed == item:
                return ByteRange(size, record.read, end + 1 + width)
            end, passed = end + 1 + width + size, passed + 1

    return length, at


def _array_header(content: ByteRange) -> ArrayHeader | None:
    layout = arrays.parse_header(content.read(0, arrays.MAX_HEADER), content.size)
    return layout and ArrayHeader(layout[0], layout[1], len(layout[2]))


def _zarr_header(content: ByteRange) -> ArrayHeader:
    with zipfile.ZipFile(content.file()) as archive, archive.open("zarr.json") as file:
        # zipfile would unpack bzip2 and LZMA without any bound.
        if archive.getinfo("zarr.json").compress_type != zipfile.ZIP_STORED:
            raise ValueError("Not a zarr array as Granular writes them: ZIP has compressed it.")
        meta = json.loads(file.read(1 << 16))
    return ArrayHeader(np.dtype(meta["data_type"]), tuple(map(int, meta["shape"])), None)
