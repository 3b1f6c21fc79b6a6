"""The `.sum` side file: a hash for each 4 KiB block of a bag's data and of its table."""

import struct
from collections.abc import Callable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_digest

from bagfile.errors import CorruptBagError
from bagfile.storage.files import Buffer

BLOCK = 4096
DATA, TABLE = 0, 1
digest = xxh3_64_digest

_MAGIC = b"BAGSUMS"
_VERSION = 1
_SLOT = struct.Struct("<QQ8s8s")
_SLOT_SIZE = _SLOT.size + 8
HEADER = 8 + 2 * _SLOT_SIZE
# The header and the first page, which has the copy of a small bag's digest.
HEAD = HEADER + BLOCK
# One slot keeps the last sync, while flushes overwrite the other. A sync swaps their roles.
SLOT_OFFSETS = 8, 8 + _SLOT_SIZE
# Both lists of hashes grow, so they take turns in pages of this many.
_PAGE = 512

# Returns the bytes from a start to a stop, or fewer where they end.
Read = Callable[[int, int], Buffer]


def read_from(buffer: Buffer) -> Read:
    """Return a function that reads ranges of a buffer without copying them."""
    memory = memoryview(buffer)
    return lambda start, stop: memory[start:stop]


class Slot(NamedTuple):
    """What a flush committed, with the hashes of the two last, partial blocks."""

    records: int
    nbytes: int
    data_tail: bytes
    table_tail: bytes


def pack_slot(records: int, nbytes: int, data_tail: bytes, table_tail: bytes) -> bytes:
    """Encode a slot, given the bytes of the two partial blocks."""
    body = _SLOT.pack(records, nbytes, digest(data_tail), digest(table_tail))
    return body + digest(body)


def empty_file() -> bytes:
    """Return the checksums of a bag with no records."""
    return _MAGIC + bytes([_VERSION]) + 2 * pack_slot(0, 0, b"", b"")


def parse_slot(header: bytes, name: str) -> Slot:
    """Return the later of the slots that are sound, given the file's first bytes."""
    return max(parse_slots(header, name).values())


def parse_slots(header: bytes, name: str) -> dict[int, Slot]:
    """Return the slots that are sound, by their number."""
    slots = {}
    if len(header) == HEADER and header.startswith(_MAGIC):
        if header[7] != _VERSION:
            raise CorruptBagError(
                f"{name} has checksum format {header[7]}, but this release reads format "
                f"{_VERSION}. Upgrade bagfile, or delete that file to read without checksums."
            )
        for number, start in enumerate(SLOT_OFFSETS):
            body = header[start : start + _SLOT.size]
            if digest(body) == header[start + _SLOT.size : start + _SLOT_SIZE]:
                slots[number] = Slot(*_SLOT.unpack(body))
    if not slots:
        raise CorruptBagError(
            f"{name} does not start with a sound checksum header of {HEADER} bytes. "
            "Restore it from a copy, or delete it to read without checksums."
        )
    return slots


def whole_blocks(slot: Slot, records: int, nbytes: int, file_size: int) -> Slot:
    """Return a slot that covers only the whole blocks of a cut bag whose hashes are there."""
    sizes = []
    for stream, size in (DATA, min(slot.nbytes, nbytes)), (TABLE, 8 * min(slot.records, records)):
        ranges = hash_ranges(stream, 0, size // BLOCK)
        sizes.append(sum(max(min(stop, file_size) - start, 0) // 8 for start, stop in ranges))
    return Slot(sizes[TABLE] * BLOCK // 8, sizes[DATA] * BLOCK, b"", b"")


def hash_blocks(data: Buffer) -> bytes:
    """Hash each whole block of `data`."""
    view = memoryview(data)
    return b"".join([digest(view[end - BLOCK : end]) for end in range(BLOCK, len(view) + 1, BLOCK)])


def hash_offset(stream: int, block: int) -> int:
    """Return where the side file holds the hash of a block."""
    return HEADER + 8 * ((block // _PAGE * 2 + stream) * _PAGE + block % _PAGE)


def hash_ranges(stream: int, first: int, stop: int) -> Iterator[tuple[int, int]]:
    """Yield the ranges of the side file that hold the hashes of blocks `first` to `stop`."""
    while first < stop:
        start, count = hash_offset(stream, first), min(stop - first, _PAGE - first % _PAGE)
        yield start, start + 8 * count
        first += count


class Hashes:
    """The stored hashes of the first `size` bytes of a bag's data or table."""

    def __init__(self, name: object, read: Read, slot: Slot, stream: int) -> None:
        self.name = name
        self.size = 8 * slot.records if stream == TABLE else slot.nbytes
        self._tail = slot.table_tail if stream == TABLE else slot.data_tail
        self._read = read
        self._stream = stream

    def stored(self, start: int, stop: int) -> bytes | None:
        """Return the hash of exactly this range of one block, if there is one."""
        if stop % BLOCK:
            return self._tail if stop == self.size else None
        offset = hash_offset(self._stream, start // BLOCK)
        return bytes(self._read(offset, offset + 8)) if stop <= self.size else None

    def first_damage(self, start: int, data: Buffer) -> int | None:
        """Return the offset of the first block that does not match, if any.

        `data` starts at a block's start, and ends at a block's end or at `size`.
        """
        first, (whole, rest) = start // BLOCK, divmod(len(data), BLOCK)
        ranges = hash_ranges(self._stream, first, first + whole)
        stored = b"".join([self._read(*where) for where in ranges])
        found = hash_blocks(data)
        if found != stored:
            at = next(at for at in range(0, 8 * whole, 8) if found[at:][:8] != stored[at:][:8])
            return start + at // 8 * BLOCK
        if rest and digest(data[-rest:]) != self._tail:
            return start + whole * BLOCK
        return None
