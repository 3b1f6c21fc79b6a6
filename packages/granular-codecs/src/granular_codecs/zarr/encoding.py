"""Write an array with zarr, and pack its files into a ZIP archive that `ZipStore` opens."""

import io
import math
import zipfile
from collections.abc import Sequence
from typing import Any

from granular_codecs.checks import as_array, check_integer, is_integer
from granular_codecs.zarr.decoding import DTYPES, check_size, prepare

_CHUNK_BYTES = 1 << 18


def check_zarr(chunks: Sequence[int] | None = None, level: int = 3) -> None:
    check_integer("The zarr level", level, 1, 22)
    if chunks is not None and not (
        isinstance(chunks, list | tuple)
        and all(is_integer(size, -1, 2**63 - 1) and size for size in chunks)
    ):
        raise ValueError(
            f"The chunks must be a tuple with a size for each axis, or -1 for all of an axis, "
            f"not {chunks!r}."
        )


def encode_zarr(value: Any, chunks: Sequence[int] | None = None, level: int = 3) -> bytes:
    """Store an array of numbers or booleans as chunks, each compressed by Zstandard."""
    check_zarr(chunks, level)
    array = as_array(value, "The type 'zarr' stores an unmasked array or a CPU tensor")
    if array.dtype.name not in DTYPES:
        raise TypeError(
            f"The type 'zarr' stores numbers and booleans, but got the dtype {array.dtype}. "
            "Convert it, or use the type 'array+zstd'."
        )
    if chunks is None:
        chunks = _even_chunks(array.shape, array.itemsize)
    if len(chunks) != array.ndim:
        raise ValueError(
            f"The chunks {tuple(chunks)} need a size for each axis of the shape {array.shape}."
        )
    grid = tuple(
        max(size if chunk < 0 else min(int(chunk), size), 1)
        for chunk, size in zip(chunks, array.shape, strict=True)
    )
    check_size(array.shape, grid, array.dtype)
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in sorted(_files(array, grid, int(level)).items()):
            entry = zipfile.ZipInfo(name)  # Dated 1980, so that equal arrays give equal bytes.
            archive.writestr(entry, content.to_bytes())
    return file.getvalue()


def _even_chunks(shape: tuple[int, ...], itemsize: int) -> list[int]:
    """Halve the longest side until a chunk is small, so that a slice along any axis is cheap."""
    chunks = list(shape)
    while math.prod(chunks) * itemsize > _CHUNK_BYTES:
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return chunks


def _files(array: Any, chunks: tuple[int, ...], level: int) -> dict[str, Any]:
    prepare("encode")
    import zarr
    from zarr.codecs import BytesCodec, ZstdCodec

    files: dict[str, Any] = {}
    # Every part of the form is spelt out, so that neither zarr's settings nor its release matter.
    stored = zarr.create_array(
        zarr.storage.MemoryStore(files),
        shape=array.shape,
        dtype=array.dtype.name,
        chunks=chunks,
        filters=(),
        serializer=BytesCodec(endian="little"),
        compressors=ZstdCodec(level=level),
        chunk_key_encoding={"name": "default", "separator": "/"},
        zarr_format=3,
        config={"write_empty_chunks": True, "order": "C"},
    )
    if array.size:
        stored[...] = array.astype(array.dtype.name, copy=False)
    return files
