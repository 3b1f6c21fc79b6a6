"""One Zstandard frame for each record, as in bagz's `.bagz` files."""

import functools
import threading
from typing import Any

from bagfile.extras import require
from bagfile.limit import limits

# A frame that does not state its size is fed in pieces, each of which gives at most 32 MiB.
_PIECE = 1024
_SMALL = 1 << 16
_contexts = threading.local()


@functools.cache
def library() -> Any:
    """Import zstandard, or say how to get it."""
    return require("zstandard", "use Zstandard records")


def compress(data: bytes, level: int = 3) -> bytes:
    """Return one frame, which states its size."""
    if len(data) > _SMALL:
        limits.check("decoded_bytes", len(data), "The size of a record to compress")
    own = vars(_contexts)
    if f"level {level}" not in own:
        own[f"level {level}"] = library().ZstdCompressor(level)
    return bytes(own[f"level {level}"].compress(data))


def decompress(frame: bytes | memoryview) -> bytes:
    """Return the content of exactly one frame. An empty record stays empty."""
    if not len(frame):
        return b""
    zstandard, own = library(), vars(_contexts)
    if "reader" not in own:
        own["reader"] = zstandard.ZstdDecompressor()
    try:
        size = zstandard.frame_content_size(frame)
        if size > _SMALL:
            limits.check("decoded_bytes", size, "The size of a compressed record")
        # No block gives more than 128 KiB from fewer than 4 bytes.
        if 0 < size <= len(frame) << 15:
            return bytes(own["reader"].decompress(frame, allow_extra_data=False))
        stream, parts, size = own["reader"].decompressobj(), [], 0
        for start in range(0, len(frame), _PIECE):
            parts.append(stream.decompress(frame[start : start + _PIECE]))
            size += len(parts[-1])
            limits.check("decoded_bytes", size, "The size of a compressed record")
        if not stream.eof or stream.unused_data:
            raise zstandard.ZstdError("it ends too early or too late")
        return b"".join(parts)
    except zstandard.ZstdError as error:
        raise ValueError(f"The record is not a sound Zstandard frame: {error}") from None
