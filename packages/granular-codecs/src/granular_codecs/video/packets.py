"""Find a video file's packets, and decode them from the first to the last.

This uses PyAV directly. imageio does not tell the size of a clip ahead of decoding it, or whether
a frame is damaged.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from bagfile import limits
from granular_codecs.checks import require_all
from granular_codecs.ffmpeg import UnreadableError


class Allowed(NamedTuple):
    """The containers and the codecs that a type hands to FFmpeg."""

    names: str
    formats: tuple[str, ...]
    codecs: tuple[str, ...]


WEB = Allowed("MP4 or WebM", ("mp4", "webm"), ("h264", "hevc", "mpeg4", "vp8", "vp9", "av1"))
ANY = Allowed(
    "MP4, MOV, WebM, MKV, AVI or GIF",
    (*WEB.formats, "mov", "avi", "gif"),
    (*WEB.codecs, "mpeg2video", "msmpeg4v3", "mjpeg", "prores", "ffv1", "gif"),
)


def prepare(role: str) -> None:
    """Import the libraries that writing or reading needs, or say how to get them."""
    require_all(
        "the types 'mp4', 'webm' and 'video'", "av", *(["imageio"] if role == "encode" else [])
    )


def video_stream(container: Any, allowed: Allowed) -> Any:
    """Return the first video stream, if its codec is allowed."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise UnreadableError("it has no video stream that FFmpeg knows")
    stream = container.streams.video[0]
    if (name := stream.codec_context.codec.canonical_name) not in allowed.codecs:
        known = ", ".join(allowed.codecs)
        raise ValueError(f"Cannot read video in {name}. Convert it to one of {known}.")
    return stream


def demux(container: Any, stream: Any) -> Iterator[Any]:
    """Yield a stream's packets, each of which gives at most one frame."""
    count, room = 0, 2 * container.size  # An MP4's table can name the same bytes many times over.
    for packet in container.demux(stream):
        room -= (size := packet.size)
        if packet.is_corrupt or room < 0:
            raise UnreadableError(f"packet {count} is unsound")
        if size:
            count += 1
            yield packet
    # Only an MP4 states its number of frames, and its index has those that its edit list keeps.
    if stream.frames and count < len(stream.index_entries):
        raise UnreadableError(f"it has {count} of its {stream.frames} frames")


def configure(decoder: Any, strict: bool) -> Any:
    """Set a decoder up before its first packet. A `strict` one raises at any sign of damage."""
    limits.check("pixels", decoder.width * decoder.height, "The pixels of a video's frame")
    decoder.thread_count = 1  # A loader decodes many clips at once.
    # A frame can claim any size. FFmpeg's count includes the padding of each row.
    most = min(limits.pixels + (1 << 20), 2**31 - 1)
    decoder.options = {"max_pixels": str(most)} | ({"err_detect": "explode"} if strict else {})
    return decoder


def decode_all(stream: Any, packets: Iterable[Any]) -> Iterator[Any]:
    """Yield the frames of all of a stream's packets, holding one at a time."""
    decoder, count, fed = stream.codec_context, 0, 0
    for packet in itertools.chain(packets, [None]):
        if not fed:
            # H.264 that was cut at an open GOP names frames from before the cut, yet is sound.
            cut = decoder.name == "h264" and packet is not None and not _has_idr(bytes(packet))
            configure(decoder, strict=not cut)
        fed += packet is not None
        for frame in decoder.decode(packet):
            if frame.is_corrupt or count == fed:
                raise UnreadableError(f"frame {count} is unsound")
            count += 1
            yield frame
    if not count:
        raise UnreadableError("it has no frames")


def _has_idr(packet: bytes) -> bool:
    """Tell whether an H.264 packet has a unit of type 5, which ends all earlier references."""
    if packet.startswith(b"\0\0\0\1"):  # Its units have start codes, and not sizes.
        return any(unit and unit[0] & 31 == 5 for unit in packet.split(b"\0\0\1")[1:])
    at = 0
    while at + 4 < len(packet) and packet[at + 4] & 31 != 5:
        at += 4 + int.from_bytes(packet[at : at + 4])
    return at + 4 < len(packet)
