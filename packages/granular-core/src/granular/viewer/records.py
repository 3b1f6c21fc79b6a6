"""Find a value's record and read parts of it, since the whole may be gigabytes."""

import contextlib
import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import msgpack

from bagfile import CorruptBagError, zstd
from granular import codecs
from granular.codecs import compression, optional
from granular.storage.legacy import find_old_decoder
from granular.storage.refs import REFS, Refs
from granular.storage.shard import Shard
from granular.storage.spec import is_sequence, item_type
from granular.utils import Closing

_BIN_WIDTHS = {b"\xc4": 1, b"\xc5": 2, b"\xc6": 4}


@dataclass(frozen=True)
class Part:
    """Some bytes that are read only when asked for, and checked as they are."""

    size: int
    fetch: Callable[[int, int], bytes | memoryview]
    start: int = 0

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
    if size < 0:  # The frame does not state it.
        content = zstd.decompress(frame.read(0, frame.size))
        return Part(len(content), lambda start, stop: content[start:stop])
    stream: Any = None

    def fetch(start: int, stop: int) -> bytes:
        nonlocal stream
        if stream is None or stream.tell() > start:
            stream = library.ZstdDecompressor().stream_reader(frame.file())
        stream.seek(start)
        data: bytes = stream.read(stop - start)
        if len(data) < stop - start:
            raise ValueError("The record is not a sound Zstandard frame: it ends too early.")
        return data

    return Part(size, fetch)


@dataclass(frozen=True)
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


@dataclass(frozen=True)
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

    def record(self, name: str, number: int) -> Part:
        if name not in self._views:
            bag = self.shard.bags[name]
            files = self.enter_context(bag.open())
            # Neighbouring records share blocks, which a remote file should send once.
            recent = functools.lru_cache(4)
            sums = recent(files.sums.read) if files.sums else None
            view = files.view(recent(files.data.read), recent(files.read_table), sums)
            if files.table_is_a_guess and bag.strict:
                view.check_order()
            self._views[name] = view
        start, stop = self._views[name].bounds(number, number + 1).tolist()
        return Part(stop - start, self._views[name].data.read, start)


class Lookup(Closing):
    """Finds the values of one key of any reader. What it finds is valid until the next `find`."""

    def __init__(self, reader: Any, key: str) -> None:
        super().__init__()
        while hasattr(reader, "_owners"):  # It is joined.
            reader = reader._owners[key]
        spec = reader.spec
        self._reader, self._key, self._type = reader, key, spec[key]
        self._refs, self._position = Refs([*map(is_sequence, spec.values())]), list(spec).index(key)
        self._table = reader._options.decoders
        if self._table is None:
            self._table = codecs.decoders
        self._open: _OpenShard | None = None

    def close(self) -> None:
        """Let go of the files."""
        if self._open:
            self._open.close()

    def find(self, index: int) -> Value | Items:
        """Locate the key in a datapoint, and read no more of it than tells its size."""
        if self._reader.closed:
            raise ValueError("The reader is closed.")
        number, row = self._reader._locate_one(index)
        shard = self._reader._shards[number]
        if not self._open or self._open.shard is not shard:
            self.close()
            self._open = _OpenShard(shard)
        record, bag, first, count = self._open.record, shard.bags[self._key], row, 1
        if shard.refs:
            references = record(REFS, row)
            first, count = self._refs.parse(references.read(0, references.size))[self._position]
        if first + count > bag.records:
            raise CorruptBagError(f"A reference points past the records of {bag.files.data}.")

        def stored(item: int) -> Value:
            part = record(self._key, first + item)
            return self._unwrap(item_type(self._type), part, bag.leading_zero)

        if is_sequence(self._type):
            return Items(count, stored)
        value = stored(0)
        if is_sequence(value.base) and value.content:  # It is optional, so in one record.
            length, at = _split(value.content)
            return Items(length, lambda item: self._unwrap(item_type(value.base), at(item), False))
        return value

    def _unwrap(self, name: str, part: Part, old: bool) -> Value:
        if name.endswith(compression.SUFFIX) and name not in self._table:
            return self._unwrap(name.removesuffix(compression.SUFFIX), _inflated(part), old)
        if name.endswith(optional.SUFFIX) and name not in self._table:
            name, start = name.removesuffix(optional.SUFFIX), part.read(0, 2)
            if start == optional.MISSING:
                return Value(name, None, lambda: None)
            if not start.startswith(optional.PRESENT):
                raise ValueError("The record is damaged, or was not written as an optional type.")
            return self._unwrap(name, Part(part.size - 1, part.read, 1), old)
        find = functools.partial(find_old_decoder, self._key) if old else codecs.find_decoder
        return Value(name, part, lambda: find(name, self._table).decode(part.read(0, part.size)))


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
