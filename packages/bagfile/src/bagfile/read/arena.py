"""One range of addresses that holds many files, so that NumPy can index them all at once.

Python's `mmap` can neither choose an address nor let go of its descriptor; libc's can.
"""

import contextlib
import ctypes
import errno
import mmap
import os
import pathlib
import sys
import weakref

import numpy as np

from bagfile.storage.files import File
from bagfile.storage.filesystem import UNSUPPORTED

# Regions start at multiples of this, which every page size divides.
ALIGN = 1 << 16
CAN_MAP = os.name == "posix" and sys.maxsize > 2**32

_MAP_FIXED = 0x10  # On Linux, macOS and the BSDs.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_COPY_STEP = 1 << 24
_HUGE_PAGE = 1 << 21


def _allowed_mappings() -> int:
    try:
        return int(pathlib.Path("/proc/sys/vm/max_map_count").read_bytes())
    except (OSError, ValueError):
        return 65_530


# Leave a part of them to everyone else.
MAX_MAPPINGS = _allowed_mappings() * 3 // 4

if CAN_MAP:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


def aligned(size: int) -> int:
    """Round up to the start of the next region."""
    return size + -size % ALIGN


class CannotMapError(OSError):
    """A file cannot be mapped, or not safely, though it can be read."""


class _Budget:
    """Counts the mappings that arenas hold or have reserved."""

    def __init__(self) -> None:
        # Unlike a sum, a list can be changed by any thread or finalizer without a lock.
        self._taken: list[None] = []

    def take(self, owner: object, count: int, limit: int) -> bool:
        """Count some mappings for as long as `owner` lives, unless they would pass `limit`."""
        if len(self._taken) + count > limit:
            return False
        self._taken.extend([None] * count)
        weakref.finalize(owner, self._taken.__delitem__, slice(-count, None)).atexit = False
        return True


_budget = _Budget()


class Arena:
    """Zeros, over which parts of files are laid. It is freed with its last view.

    A read-only one reserves mappings for its `regions`, and all of those may take half of what
    there is. A `writable` one needs none for a copy, and takes one for a file while they last.
    Raises MemoryError if the process cannot spare the addresses or the mappings.
    """

    def __init__(self, size: int, regions: int, writable: bool = False) -> None:
        self._writable = writable
        # The system merges small writable ones with their neighbours, so they count for nothing.
        sparse = writable and CAN_MAP and size >= _HUGE_PAGE
        try:
            if CAN_MAP:
                flags = mmap.MAP_PRIVATE | _MAP_NORESERVE * sparse
                access = mmap.PROT_READ | mmap.PROT_WRITE * writable
                self.memory = mmap.mmap(-1, size + ALIGN, flags, access)
            else:
                self.memory = mmap.mmap(-1, size + ALIGN)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"Cannot reserve {size} bytes of addresses.") from error
        if sparse and hasattr(mmap, "MADV_NOHUGEPAGE"):
            with contextlib.suppress(OSError):  # A small copy must not take a huge page.
                self.memory.madvise(mmap.MADV_NOHUGEPAGE)
        # Writable ones are the last resort, so they may go past what files can take.
        count, limit = (
            (2, MAX_MAPPINGS * 9 // 8) if writable else (2 * regions + 1, MAX_MAPPINGS // 2)
        )
        if (sparse or not writable) and not _budget.take(self.memory, count, limit):
            raise MemoryError("Too many files are mapped.")
        self.bytes = np.frombuffer(memoryview(self.memory).toreadonly(), np.uint8)

    def place(self, at: int, file: File, start: int, stop: int, copy: bool) -> tuple[int, int]:
        """Lay a range of a file into the region at `at`, and return the range that it got.

        The region needs `ALIGN` bytes to spare if `start` is not 0.
        """
        size = min(stop, file.size) - start
        if size <= 0:
            return at, at
        if copy or file.descriptor is None or not CAN_MAP:
            if CAN_MAP and not self._writable:
                self._map(at, size, mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0, file)
            done = 0
            while part := file.read(start + done, start + min(done + _COPY_STEP, size)):
                ctypes.memmove(self.bytes.ctypes.data + at + done, part, len(part))
                done += len(part)
            return at, at + done
        lead = start % mmap.PAGESIZE
        if self._writable and not _budget.take(self.memory, 2, MAX_MAPPINGS):
            raise CannotMapError(errno.ENOMEM, "Too many files are mapped", file.name)
        # FUSE with direct_io has only private mappings, which serve as well for reading.
        for flags in mmap.MAP_SHARED, mmap.MAP_PRIVATE:
            try:
                self._map(at, lead + size, 0, flags, file.descriptor, start - lead, file)
                return at + lead, at + lead + size
            except OSError as error:
                if error.errno not in {*UNSUPPORTED, errno.ENODEV, errno.EPERM, errno.ENOMEM}:
                    raise
        if self._writable:  # A refused mapping may have removed what was there.
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANON | _MAP_NORESERVE
            self._map(at, lead + size, mmap.PROT_WRITE, flags, -1, 0, file)
        raise CannotMapError(errno.ENODEV, "The file cannot be mapped", file.name)

    def _map(
        self, at: int, size: int, access: int, flags: int, descriptor: int, offset: int, file: File
    ) -> None:
        # A fixed mapping replaces whatever is there, so never leave the arena.
        if at + size > len(self.memory) - ALIGN:
            raise MemoryError(f"{file.name} does not fit the addresses reserved for it.")
        address = self.bytes.ctypes.data + at
        access |= mmap.PROT_READ
        if _libc.mmap(address, size, access, flags | _MAP_FIXED, descriptor, offset) != address:
            code = ctypes.get_errno()
            raise OSError(code, f"Cannot map the file: {os.strerror(code)}", file.name)
