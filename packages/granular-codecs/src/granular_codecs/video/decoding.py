"""Read video files.

This uses PyAV directly. imageio does not tell the size of a clip ahead of decoding it, or whether
a frame is damaged.
"""

import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from bagfile import limits
from granular_codecs.checks import require_all
from granular_codecs.ffmpeg import UnreadableError, open_container

Pixels = NDArray[Any]


class Allowed(NamedTuple):
    """The containers and the codecs that a type hands to FFmpeg."""

    names: str
    formats: tuple[str, ...]
    codecs: tuple[str, ...]


WEB = Allowed("MP4 or WebM", ("mp4", "webm"), ("h264", "hevc", "mpeg4", "vp8", "vp9", "av1"))
ANY = Allowed(
    "MP4, MOV, WebM, MKV or AVI",
    (*WEB.formats, "mov", "avi"),
    (*WEB.codecs, "mpeg2video", "msmpeg4v3", "mjpeg", "prores", "ffv1"),
)


def prepare(role: str) -> None:
    """Import the libraries that writing or reading needs, or say how to get them."""
    require_all(
        "the types 'mp4', 'webm' and 'video'", "av", *(["imageio"] if role == "encode" else [])
    )


def decode_video(record: bytes, allowed: Allowed = WEB) -> Pixels:
    """Decode a video file to upright uint8 RGB frames of shape (T, H, W, 3)."""
    return _decode(bytes(record), allowed, slice(None))


def decode_part_video(record: memoryview, index: Any, allowed: Allowed = WEB) -> Any:
    """Return `decode_video(record)[index]`, keeping no other frames and decoding no later ones."""
    first, *rest = index if isinstance(index, tuple) and index else (index,)
    if isinstance(first, slice):
        bounds = [n for n in (first.start, first.stop, first.step) if n is not None]
        if min(bounds, default=0) >= 0:
            frames = _decode(bytes(record), allowed, first)
            return frames[:, *rest].copy() if rest else frames
    elif type(first) is int and first >= 0:
        frames = _decode(bytes(record), allowed, slice(first, first + 1))
        if len(frames):
            return frames[0, *rest].copy()
    # Only decoding tells where the end is, as a file may hide some of its frames.
    return decode_video(bytes(record), allowed)[index].copy()


def decode_any(record: bytes) -> Pixels:
    """Decode a file as `decode_video` does, with more formats and codecs."""
    return decode_video(record, ANY)


def decode_part_any(record: memoryview, index: Any) -> Any:
    """Return `decode_any(record)[index]`, keeping no other frames."""
    return decode_part_video(record, index, ANY)


def check_video(file: bytes, allowed: Allowed = WEB) -> None:
    """Raise whatever decoding would, while holding one frame at a time."""
    _decode(file, allowed, slice(0), to_the_end=True)


def _decode(file: bytes, allowed: Allowed, wanted: slice, to_the_end: bool = False) -> Pixels:
    prepare("decode")
    with open_container(file, allowed.formats, allowed.names) as container:
        packets = _packets(container, allowed.codecs)
        stream = container.streams.video[0]
        keep = range(len(packets))[wanted]
        last = keep[-1] if keep else 0
        context = stream.codec_context
        limits.check("pixels", len(packets) * context.width * context.height, "A video's pixels")
        out, count = None, 0
        for number, frame in enumerate(_frames(stream, packets)):
            if out is None:
                # The first frame may be larger than the headers said.
                pixels = len(packets) * frame.width * frame.height
                limits.check("pixels", pixels, "A video's pixels")
                convert = _converter(frame)
                out = np.empty((len(keep), *convert(frame).shape), np.uint8)
            if number in keep:
                out[count] = convert(frame)
                count += 1
            if number == last < len(packets) - 1 and not to_the_end:
                break
        if out is None:
            raise UnreadableError("it has no frames")
    return out if count == len(out) else out[:count].copy()


def _packets(container: Any, codecs: tuple[str, ...]) -> list[Any]:
    """Return the first video stream's packets, each of which gives at most one frame."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise UnreadableError("it has no video stream that FFmpeg knows")
    stream = container.streams.video[0]
    if (name := stream.codec_context.codec.canonical_name) not in codecs:
        raise ValueError(f"Cannot read video in {name}. Convert it to one of {', '.join(codecs)}.")
    packets: list[Any] = []
    size = 0
    for packet in container.demux(stream):
        size += packet.size
        # An MP4's table can name the same bytes many times over.
        if packet.is_corrupt or size > 2 * container.size:
            raise UnreadableError(f"packet {len(packets)} is unsound")
        if packet.size:
            packets.append(packet)
    # Only an MP4 states its number of frames, and its index has those that its edit list keeps.
    if stream.frames and len(packets) < len(stream.index_entries):
        raise UnreadableError(f"it has {len(packets)} of its {stream.frames} frames")
    return packets


def _frames(stream: Any, packets: list[Any]) -> Iterator[Any]:
    decoder = stream.codec_context
    decoder.thread_count = 1  # A loader decodes many clips at once.
    # A frame can claim any size. FFmpeg's count includes the padding of each row.
    most = min(limits.pixels + (1 << 20), 2**31 - 1)
    decoder.options = {"err_detect": "explode", "max_pixels": str(most)}
    size, count = None, 0
    for packet in [*packets, None]:
        for frame in decoder.decode(packet):
            if frame.is_corrupt or count == len(packets):
                raise UnreadableError(f"frame {count} is unsound")
            size = size or (frame.height, frame.width)
            if (frame.height, frame.width) != size:
                raise ValueError(
                    f"Frame {count} has the size {frame.height, frame.width}, but the first has "
                    f"{size}. Scale the video to one size."
                )
            count += 1
            yield frame


def _converter(first: Any) -> Any:
    """Return a function from a frame to its pixels, turned the way that a player would."""
    from av.video.reformatter import VideoReformatter

    # PyAV's shared one keeps threads, which a forked process would wait on for ever.
    reformatter = VideoReformatter()
    matrix = first.side_data.get("DISPLAYMATRIX")
    a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix)) if matrix else (1, 0, 0, 0, 1)
    swap = abs(b) > abs(a)
    columns, rows = (-1 if n < 0 else 1 for n in ((c, b) if swap else (a, d)))

    def convert(frame: Any) -> Any:
        pixels = reformatter.reformat(frame, format="rgb24").to_ndarray()
        return (pixels.swapaxes(0, 1) if swap else pixels)[::rows, ::columns]

    return convert
