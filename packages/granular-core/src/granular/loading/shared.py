"""An array in shared memory, for code that was written against upstream Granular."""

import importlib
import math
import mmap
import os
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from granular.arguments import whole


class SharedArray:
    """An array of zeros whose pickles, in any process on this machine, share its memory.

    Pickles can be loaded until the original is closed or freed. Arrays stay valid after that.
    """

    _array: NDArray[Any] | None
    _owner: "weakref.finalize[Any, Any] | None" = None  # Only the original removes the memory.

    def __init__(self, shape: Sequence[int], dtype: DTypeLike) -> None:
        from multiprocessing.shared_memory import SharedMemory  # Slow to import.

        shape, dtype = tuple(whole("Each size", size, 0) for size in shape), np.dtype(dtype)
        if dtype.hasobject:
            raise TypeError(f"Processes cannot share the objects in {dtype}. Use a plain dtype.")
        # Python's resource tracker removes it if we are killed.
        memory = SharedMemory(create=True, size=_size(shape, dtype))
        try:
            self.__setstate__((memory.name, shape, dtype))
        except BaseException:
            _remove(memory, os.getpid())
            raise
        self._owner = weakref.finalize(self, _remove, memory, os.getpid())

    @property
    def array(self) -> NDArray[Any]:
        """The array, to read and write."""
        if self._array is None:
            raise ValueError("The SharedArray is closed. Use the array that result() returned.")
        return self._array

    def result(self) -> NDArray[Any]:
        """Return the array, without a copy, and close this handle."""
        array = self.array
        self.close()
        return array

    def close(self) -> None:
        """Let go of the memory, which is freed with the last array that uses it."""
        self._array = None
        # Calling a finalizer does nothing late in an exit.
        if self._owner is not None and (pending := self._owner.detach()):
            _remove(*pending[2])

    def __getstate__(self) -> tuple[Any, ...]:
        return self._name, self.array.shape, self.array.dtype

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        name, shape, dtype = state
        self._name = name
        self._array = np.ndarray(shape, dtype, _map(name, _size(shape, dtype)))


def _size(shape: Sequence[int], dtype: np.dtype[Any]) -> int:
    return max(1, math.prod(shape) * dtype.itemsize)


def _map(name: str, size: int) -> mmap.mmap:
    # Not SharedMemory(name), which unmaps under live arrays, and before Python 3.13 removes the
    # memory when a process that multiprocessing did not start exits.
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=name)
    try:
        descriptor = importlib.import_module("_posixshmem").shm_open(f"/{name}", os.O_RDWR)
    except FileNotFoundError:
        raise FileNotFoundError(
            f"The SharedArray {name} is gone. Keep the original open until all processes have it."
        ) from None
    try:
        if sys.platform == "linux":
            os.posix_fallocate(descriptor, 0, size)  # An error now, rather than SIGBUS later.
        return mmap.mmap(descriptor, size)
    except OSError as error:
        error.add_note(f"A SharedArray needs {size} bytes of shared memory. Is /dev/shm too small?")
        raise
    finally:
        os.close(descriptor)


def _remove(memory: Any, pid: int) -> None:
    memory.close()
    if os.getpid() == pid:  # After a fork, it belongs to the parent.
        memory.unlink()
