"""Read a Zarr array from a ZIP archive, one chunk at a time.

zarr itself would run whichever codecs a record names, and allocate whatever a chunk claims. So
this reads only the one form that we write: format 3, plain numbers, a regular grid and Zstandard.
"""

import contextlib
import io
import itertools
import json
import math
import operator
import struct
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagfile import limits, zstd
from granular_codecs.checks import is_integer, require_all

DTYPES = (
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
METADATA = "zarr.json"
_MAX_METADATA = 1 << 16


def prepare(role: str) -> None:
    """Import the libraries that writing or reading needs, or say how to get them."""
    require_all("the type 'zarr'", *(["zarr"] if role == "encode" else []), "zstandard")


def check_size(shape: tuple[int, ...], chunks: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Refuse an array that is too large once its last chunks are filled up, as they are stored."""
    size = math.prod(-(-n // chunk) * chunk for n, chunk in zip(shape, chunks, strict=True))
    limits.check("decoded_bytes", size * dtype.itemsize, "The size of a zarr array's chunks")


def decode_zarr(record: bytes) -> NDArray[Any]:
    """Read the whole array."""
    array = _Array.open(memoryview(record))
    return array.read([range(size) for size in array.shape])


def decode_part_zarr(record: memoryview, index: Any) -> Any:
    """Read `array[index]`, from only the chunks that hold it."""
    array = _Array.open(record)
    items = index if isinstance(index, tuple) else (index,)
    for item in items:
        if not (item is ... or isinstance(item, slice) or is_integer(item, -(2**63), 2**63)):
            raise TypeError(f"Index a zarr array with integers, slices and '...', not {item!r}.")
    np.broadcast_to(False, array.shape)[items]  # Refuses what NumPy would, in its words.
    at = items.index(...) if ... in items else len(items)
    given = [item for item in items if item is not ...]
    given[at:at] = [slice(None)] * (len(array.shape) - len(given))
    picks = [range(size)[item] for size, item in zip(array.shape, given, strict=True)]
    block = array.read([range(p, p + 1) if isinstance(p, int) else p for p in picks])
    return block[
        tuple(i if i is ... else slice(None) if isinstance(i, slice) else 0 for i in items)
    ]


class _View(io.RawIOBase):
    """A record as a file. `BytesIO` would copy it, and `ByteRange.file` is slower."""

    def __init__(self, record: memoryview) -> None:
        self._record, self._at = record, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(offset + (0, self._at, len(self._record))[whence], 0)
        return self._at

    def read(self, size: int = -1) -> bytes:
        data = self._record[self._at : None if size < 0 else self._at + size].tobytes()
        self._at += len(data)
        return data


def _unreadable(fault: object) -> ValueError:
    return ValueError(
        f"Not a zarr array as Granular writes them ({fault}). It is damaged, or is of another type."
    )


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    """Report the many ways in which zipfile and JSON can object as one."""
    try:
        yield
    except (
        *(zipfile.BadZipFile, struct.error, EOFError, RuntimeError),
        *(AttributeError, LookupError, OverflowError, TypeError, ValueError),
    ) as error:
        raise _unreadable(f"{type(error).__name__}: {error}") from None


def _member(archive: zipfile.ZipFile, name: str) -> bytes:
    entry = archive.getinfo(name)
    if entry.compress_type != zipfile.ZIP_STORED:
        raise ValueError(f"{name} is compressed by ZIP")
    return archive.read(entry)


def _sizes(values: Any, least: int) -> tuple[int, ...]:
    if len(values) > 64 or not all(is_integer(value, least, 2**63 - 1) for value in values):
        raise ValueError("its shape or chunks are not sizes")
    return tuple(values)


def _check_form(meta: Any) -> None:
    names = [codec["name"] for codec in meta["codecs"]]
    if names != ["bytes", "zstd"]:
        raise ValueError(f"its codecs are {names}, but only ['bytes', 'zstd'] are read")
    keys = meta["chunk_key_encoding"]
    for what, usual in {
        "format": (meta["zarr_format"], meta["node_type"]) == (3, "array"),
        "data type": meta["data_type"] in DTYPES,
        "byte order": meta["codecs"][0].get("configuration", {}).get("endian") != "big",
        "grid": meta["chunk_grid"]["name"] == "regular",
        "naming of chunks": keys == {"name": "default", "configuration": {"separator": "/"}},
        "storage": not meta.get("storage_transformers"),
    }.items():
        if not usual:
            raise ValueError(f"its {what} differs")


@dataclass(frozen=True)
class _Array:
    archive: zipfile.ZipFile
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    chunks: tuple[int, ...]

    @classmethod
    def open(cls, record: memoryview) -> "_Array":
        prepare("decode")
        with _parsing():
            archive = zipfile.ZipFile(_View(record))
            if archive.getinfo(METADATA).file_size > _MAX_METADATA:
                raise ValueError(f"{METADATA} is too long")
            meta = json.loads(_member(archive, METADATA))
            _check_form(meta)
            dtype, shape = np.dtype(meta["data_type"]), _sizes(meta["shape"], 0)
            chunks = _sizes(meta["chunk_grid"]["configuration"]["chunk_shape"], 1)
            count = math.prod(-(-n // chunk) for n, chunk in zip(shape, chunks, strict=True))
        check_size(shape, chunks, dtype)
        # Zarr reads a missing chunk as zeros. We write them all, so that it shows as damage.
        if len(archive.filelist) != count + 1:
            raise _unreadable(f"it has {len(archive.filelist) - 1} of its {count} chunks")
        return cls(archive, dtype, shape, chunks)

    def read(self, picks: list[range]) -> NDArray[Any]:
        """Return the items at these positions along each axis."""
        out = np.empty([len(pick) for pick in picks], self.dtype)
        if out.size:
            for pieces in itertools.product(*map(_pieces, picks, self.chunks)):
                place, source, target = (
                    tuple(map(operator.itemgetter(n), pieces)) for n in range(3)
                )
                out[target] = self._chunk(place)[source]
        return out

    def _chunk(self, place: tuple[int, ...]) -> NDArray[Any]:
        name = "/".join(["c", *map(str, place)])
        size = math.prod(self.chunks) * self.dtype.itemsize
        zstandard = zstd.library()
        with _parsing():
            frame = _member(self.archive, name)
            try:
                stated = zstandard.frame_content_size(frame)
            except zstandard.ZstdError:
                stated = None
            if stated != size:
                raise ValueError(f"the chunk {name} does not hold {size} bytes")
            data = zstd.decompress(frame)
            return np.frombuffer(data, self.dtype.newbyteorder("<")).reshape(self.chunks)


def _pieces(pick: range, size: int) -> Iterator[tuple[int, slice, slice]]:
    """Split positions along one axis: a chunk's number, where in it, and where in the result."""
    done = 0
    while done < len(pick):
        chunk, start = divmod(pick[done], size)
        count = min(len(range(start, size if pick.step > 0 else -1, pick.step)), len(pick) - done)
        stop = start + count * pick.step
        yield chunk, slice(start, stop if stop >= 0 else None, pick.step), slice(done, done + count)
        done += count
