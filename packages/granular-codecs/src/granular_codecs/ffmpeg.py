"""Open a video or audio file with FFmpeg, so that it reads only that file, and only if whole."""

import contextlib
from collections.abc import Container, Iterator, Mapping
from typing import Any

from granular.codecs import ByteRange, file_format
from granular_codecs.checks import unknown_format, unreadable

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"


class UnreadableError(Exception):
    """What is wrong with a file. `open_container` words it for the user."""


@contextlib.contextmanager
def open_container(
    file: bytes | ByteRange,
    formats: Container[str],
    wanted: str,
    options: Mapping[str, str] | None = None,
) -> Iterator[Any]:
    """Open a file of one of some `formats`, and report its faults as `ValueError`."""
    import av

    content = file if isinstance(file, ByteRange) else ByteRange.held(file)
    name = file_format(start := content.read(0, 16))
    if name is None or name not in formats:
        raise unknown_format(wanted, start)
    # Left to guess the format, FFmpeg would follow a playlist to other files and to URLs.
    # It would also decode some frames of every stream, before we could check their codec or size.
    options = {**(options or {}), "protocol_whitelist": "none", "codec_whitelist": "none"}
    # Tags need not be UTF-8. From PyAV 19 they never raise, and this argument is gone.
    lenient: Any = {"metadata_errors": "ignore"} if av.__version__.startswith("18.") else {}
    try:
        # FFmpeg would read a cut file as a shorter one.
        if name in _STATED_SIZE and _STATED_SIZE[name](content) > content.size:
            raise UnreadableError("it was cut short")
        with av.open(content.file(), "r", name, options, **lenient) as container:
            yield container
    except (av.FFmpegError, OSError, UnreadableError) as error:
        raise unreadable(wanted, error) from None


def _avi_end(file: ByteRange) -> int:
    at = 0
    while (head := file.read(at, at + 8))[:4] == b"RIFF":
        size = int.from_bytes(head[4:], "little")
        if size == 2**32 - 1:  # Written to a pipe.
            break
        at += 8 + size
    return at


def mp4_boxes(
    file: ByteRange, at: int = 0, stop: int | None = None
) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name of each box in a range of an MP4, and where its content starts and stops."""
    stop = file.size if stop is None else stop
    while len(head := file.read(at, min(at + 16, stop))) >= 8:
        size, skip = int.from_bytes(head[:4]) or stop - at, 8  # Size 0 runs to the end.
        if size == 1:
            size, skip = int.from_bytes(head[8:]), 16
        if size < skip or not head[4:8].isalnum():  # Some cameras append data that is no box.
            break
        yield head[4:8], at + skip, at + size
        at += size


def _mp4_end(file: ByteRange) -> int:
    return max((stop for _, _, stop in mp4_boxes(file)), default=0)


def _webm_end(file: ByteRange) -> int:
    at = 0
    for name in (_EBML, _SEGMENT):
        if (head := file.read(at, at + 13))[:4] != name or len(head) < 5:
            break
        width = 9 - head[4].bit_length()  # The leading zeros tell how long the size is.
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(head[4 : 4 + width]) & unknown
        if size == unknown:  # A live recording.
            break
        at += 4 + width + size
    return at


# For each container: the bytes that a file's outermost parts claim to have.
_STATED_SIZE = {"mp4": _mp4_end, "mov": _mp4_end, "webm": _webm_end, "avi": _avi_end}
