"""Find a value's record and read parts of it, since the whole may be gigabytes."""

import contextlib
import functools
import io
import json
import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import msgpack
import numpy as np

from bagfile import CorruptBagError, limits
from bagfile.format import zstd
from granular.codecs.builtin import arrays
from granular.codecs.suffixes import MISSING, PRESENT
from granular.codecs.type_names import COMPRESSED, OPTIONAL
from granular.datasets.format.references import REFS, Refs
from granular.datasets.format.shard import Shard
from granular.datasets.format.spec import is_sequence, item_type
from granular.tools.shards import Shards
from granular.tools.values import find_codec
from granular.utils import Closing

# So many bytes are quicker to decode than to look into.
SMALL = 1 << 16
_BIN_WIDTHS = {b"\xc4": 1, b"\xc5": 2, b"\xc6": 4}


@dataclass(slots=True)
class Part:
    """Some bytes that are read only when asked for, and checked as they are."""

    size: int
    fetch: Callable[[int, int], bytes | memoryview]
    start: int = 0

    @classmethod
    def held(cls, data: bytes) -> Self:
        """Wrap bytes that are in memory."""
        return cls(len(data), lambda start, stop: data[start:stop])

    def read(self, start: int, stop: int) -> bytes:
        """Return a range, or as much of it as there is."""
        stop = min(stop, self.size)
        return bytes(self.fetch(self.start + start, self.start + stop)) if start < stop else b""

    def file(self) -> io.RawIOBase:
        """Return the bytes as a file."""
        return _File(self)


class _File(io.RawIOBase):
    def __init__(self, part: Part) -> None:
        self._part, self._at = part, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, self._part.size)[whence], 0)
        return self._at

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._part.read(self._at, self._at + len(buffer))
        buffer[: len(data)] = data
        self._at += len(data)
        return len(data)


def _inflated(frame: Part) -> Part:
    """Return the content of a Zstandard frame, decompressed only as far as it is read."""
    library = zstd.library()
    size = library.frame_content_size(frame.read(0, 18)) if frame.size else 0
    if size <= SMALL >= frame.size or size < 0:  # A frame need not state its size.
        return Part.held(zstd.decompress(frame.read(0, frame.size)))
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

    return Part(size, fetch)


@dataclass(slots=True)
class Value:
    """One stored value, or one item of a sequence.

    Attributes:
        base: The type, without `[]`, `?` or `+zstd`.
        content: The bytes that the base type's codec takes, or None for a missing value.
        decode: Reads and decodes all of it.
    """

    base: str
    content: Part | None
    decode: Callable[[], Any]


@dataclass(slots=True)
class Items:
    """A sequence. `at` locates an item, and must be called in rising order."""

    length: int
    at: Callable[[int], Value]


class _OpenShard(contextlib.ExitStack):
    """Opens a shard's bags as they are needed. Unlike a reader, it fetches no table whole."""

    def __init__(self, shard: Shard) -> None:
        super().__init__()
        self.shard = shard
        self._views: dict[str, Any] = {}

    def records(self, name: str, first: int, stop: int) -> tuple[Part, list[int]]:
        bag = self.shard.bags[name]
        if stop > bag.records:
            raise CorruptBagError(f"A reference points past the records of {bag.files.data}.")
        if name not in self._views:
            files = self.enter_context(bag.open())
            # Neighbouring records share blocks, which a remote file should send once.
            recent = functools.lru_cache(4)
            sums = recent(files.sums.read) if files.sums else None
            view = files.view(recent(files.data.read), recent(files.read_table), sums)
            if files.table_is_a_guess and bag.strict:
                view.check_order()
            self._views[name] = view
        bounds = self._views[name].bounds(first, stop)
        start = int(bounds[0])
        run = Part(int(bounds[-1]) - start, self._views[name].data.read, start)
        return run, (bounds - start).tolist()


class Lookup(Closing):
    """Finds the values of one key. What it finds is valid until it is asked for more."""

    def __init__(self, shards: Shards, key: str) -> None:
        super().__init__()
        spec = shards[0].spec
        self.shards, self.key, self.type = shards, key, spec[key]
        self._refs, self._position = Refs([*map(is_sequence, spec.values())]), list(spec).index(key)
        self._codec = functools.cache(lambda name, old: find_codec(key, name, shards.decoders, old))
        self._open: _OpenShard | None = None

    def close(self) -> None:
        """Let go of the files."""
        if self._open:
            self._open.close()

    def records(self, shard: Shard, name: str, first: int, stop: int) -> tuple[Part, list[int]]:
        """Locate some consecutive records of a bag: their bytes, and their bounds in those."""
        if not self._open or self._open.shard is not shard:
            self.close()
            self._open = _OpenShard(shard)
        return self._open.records(name, first, stop)

    def find(self, index: int) -> Value | Items:
        """Locate the key in a datapoint, and read no more of it than tells its size."""
        ((shard, first, _),), count = self.shards.runs(index, index + 1), 1
        if shard.refs:
            references, _ = self.records(shard, REFS, first, first + 1)
            first, count = self._refs.parse(references.read(0, references.size))[self._position]

        def record(item: int) -> Part:
            return self.records(shard, self.key, first + item, first + item + 1)[0]

        if not is_sequence(self.type):
            return self.unpack(shard, record(0))
        old = shard.bags[self.key].leading_zero
        return Items(count, lambda item: self._unwrap(item_type(self.type), record(item), old))

    def unpack(self, shard: Shard, record: Part) -> Value | Items:
        """Look into the one record of a datapoint."""
        value = self._unwrap(self.type, record, shard.bags[self.key].leading_zero)
        if is_sequence(value.base) and value.content:  # It is optional, so in one record.
            length, at = _split(value.content)
            return Items(length, lambda item: self._unwrap(item_type(value.base), at(item), False))
        return value

    def _unwrap(self, name: str, part: Part, old: bool) -> Value:
        if name.endswith(COMPRESSED) and name not in self.shards.decoders:
            return self._unwrap(name.removesuffix(COMPRESSED), _inflated(part), old)
        if name.endswith(OPTIONAL) and name not in self.shards.decoders:
            name, start = name.removesuffix(OPTIONAL), part.read(0, 2)
            if start == MISSING:
                return Value(name, None, lambda: None)
            if not start.startswith(PRESENT):
                raise ValueError("The record is damaged, or was not written as an optional type.")
            return self._unwrap(name, Part(part.size - 1, part.read, 1), old)
        return Value(name, part, lambda: self._codec(name, old).decode(part.read(0, part.size)))


def _split(record: Part) -> tuple[int, Callable[[int], Part]]:
    """Step through a msgpack list of bytes by its headers. msgpack would read what it skips."""
    unpacker = msgpack.Unpacker()
    unpacker.feed(record.read(0, 5))
    length, file, passed = unpacker.read_array_header(), io.BufferedReader(record.file()), 0
    end = unpacker.tell()

    def at(item: int) -> Part:
        nonlocal end, passed
        while True:
            file.seek(end)
            width = _BIN_WIDTHS.get(file.read(1), 0)
            size = int.from_bytes(file.read(width))
            if not width or end + 1 + width + size > record.size:
                raise ValueError("The record of an optional sequence is not a list of records.")
            if passed == item:
                return Part(size, record.read, end + 1 + width)
            end, passed = end + 1 + width + size, passed + 1

    return length, at


def array_layout(content: Part) -> tuple[np.dtype[Any], tuple[int, ...], int] | None:
    """Return an array's dtype, shape and first byte of data, if it has the header that we write."""
    if not (head := content.read(0, 1024)).startswith(b"\x93"):
        return None
    unpacker = msgpack.Unpacker(use_list=False, max_buffer_size=1024)
    unpacker.feed(head[1:])
    dtype, shape = arrays.build_array(unpacker.unpack(), (0,), b"").dtype, unpacker.unpack()
    if not all(type(size) is int for size in shape):
        return None
    start = arrays.header(dtype, shape)
    sound = (
        head.startswith(start) and len(start) + math.prod(shape) * dtype.itemsize == content.size
    )
    return (dtype, shape, len(start)) if sound else None


def zarr_layout(content: Part) -> tuple[np.dtype[Any], tuple[int, ...]]:
    """Return the dtype and shape of a `zarr` record, which may be far smaller than its array."""
    with zipfile.ZipFile(content.file()) as archive, archive.open("zarr.json") as file:
        # zipfile would unpack bzip2 and LZMA without any bound.
        if archive.getinfo("zarr.json").compress_type != zipfile.ZIP_STORED:
            raise ValueError("Not a zarr array as Granular writes them: ZIP has compressed it.")
        meta = json.loads(file.read(1 << 16))
    return np.dtype(meta["data_type"]), tuple(map(int, meta["shape"]))
