"""One range of addresses that holds many files, so that NumPy can index them all at once.

Python's `mmap` can neither choose an address nor let go of its descriptor; libc's can.
"""

import ctypes
import mmap
import os
import sys
import weakref

import numpy as np

from bagfile.files import File

# Regions start at multiples of this, which every page size divides.
ALIGN = 1 << 16
# Linux allows a process 65,530 mappings. Leave a part of them to everyone else.
MAX_MAPPINGS = 48_000
CAN_MAP = os.name == "posix" and sys.maxsize > 2**32

_MAP_FIXED = 0x10  # On Linux, macOS and the BSDs.
_COPY_STEP = 1 << 24
_reserved: dict[int, int] = {}

if CAN_MAP:
    _libc = ctypes.CDLL(None, use_errno=True)
    _libc.mmap.restype = ctypes.c_void_p
    _libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_int64]


def aligned(size: int) -> int:
    """Round up to the start of the next region."""
    return size + -size % ALIGN


class Arena:
    """Read-only zeros, over which parts of files are laid. It is freed with its last view.

    Raises MemoryError if the process cannot spare the addresses, or mappings for `regions`.
    """

    def __init__(self, size: int, regions: int) -> None:
        mappings = 2 * regions + 1
        if sum(_reserved.copy().values()) + mappings > MAX_MAPPINGS:
            raise MemoryError("Too many files are mapped.")
        try:
            if CAN_MAP:
                self.memory = mmap.mmap(-1, size + ALIGN, mmap.MAP_PRIVATE, mmap.PROT_READ)
            else:
                self.memory = mmap.mmap(-1, size + ALIGN)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"Cannot reserve {size} bytes of addresses.") from error
        _reserved[id(self.memory)] = mappings
        weakref.finalize(self.memory, _reserved.pop, id(self.memory), None)
        self.bytes = np.frombuffer(memoryview(self.memory).toreadonly(), np.uint8)

    def place(self, at: int, file: File, start: int, stop: int, copy: bool) -> tuple[int, int]:
        """Lay a range of a file into the region at `at`, and return the range that it got.

        The region needs `ALIGN` bytes to spare if `start` is not 0.
        """
        size = min(stop, file.size) - start
        if size <= 0:
            return at, at
        if copy or file.descriptor is None or not CAN_MAP:
            if CAN_MAP:
                self._map(at, size, mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0, file)
            done = 0
            while part := file.read(start + done, start + min(done + _COPY_STEP, size)):
                ctypes.memmove(self.bytes.ctypes.data + at + done, part, len(part))
                done += len(part)
            return at, at + done
        lead = start % mmap.PAGESIZE
        self._map(at, lead + size, 0, mmap.MAP_SHARED, file.descriptor, start - lead, file)
        return at + lead, at + lead + size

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
