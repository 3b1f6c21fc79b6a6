"""One Zstandard frame for each record, as in bagz's `.bagz` files."""

import functools
import threading
from typing import Any

from bagfile.extras import require
from bagfile.settings import limits

_SMALL = 1 << 16
# The size that a frame states is trusted up to this, or up to 64 times the frame's own size.
_BELIEVED = 1 << 24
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
            _check(size)
        if size <= 0 or (size > _BELIEVED and size > len(frame) << 6):
            _count(own["reader"], frame, size)
        if size > 0:
            return bytes(own["reader"].decompress(frame, allow_extra_data=False))
        stream = own["reader"].decompressobj()
        content = bytes(stream.decompress(frame))
        if not stream.eof or stream.unused_data:
            raise zstandard.ZstdError("it ends too early or too late")
        return content
    except zstandard.ZstdError as error:
        raise ValueError(f"The record is not a sound Zstandard frame: {error}") from None


def _check(size: int) -> None:
    limits.check("decoded_bytes", size, "The size of a compressed record")


def _count(reader: Any, frame: bytes | memoryview, stated: int) -> None:
    """Unpack a frame without keeping it, to refuse it before its content takes any memory."""
    stream, size = reader.stream_reader(frame), 0
    while piece := len(stream.read(4 * _SMALL)):
        size += piece
        if size > stated >= 0:
            break
        if size > _SMALL:
            _check(size)
    if stated not in (-1, size):
        raise library().ZstdError(f"it states {stated} bytes, which it does not hold")
