"""Make a video file of one episode's frames, by copying packets and never by encoding again."""

import contextlib
import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from bagfile import require
from granular.codecs import file_format
from granular.importing.formats._file_rows import read_bytes
from granular.importing.importer import File

# FFmpeg must follow no link to another file, and decode nothing before the file is checked.
# Only MPEG-4's frames, which cannot be large, must be looked at to learn their size.
_OPTIONS = {"protocol_whitelist": "none", "codec_whitelist": "mpeg4"}


class Clip(NamedTuple):
    """The frames of one episode: a whole file, or those from and to some seconds."""

    file: File
    frames: int
    span: tuple[float, float] | None
    fps: float


class ClipError(ValueError):
    """Why an episode cannot have its video."""


def read_clip(clip: Clip) -> bytes:
    """Return a file that has a frame for each step."""
    content = _cut(clip, *clip.span) if clip.span else read_bytes(clip.file)
    with _opened(io.BytesIO(content), clip.file) as container:
        count = sum(not packet.is_discard for packet in _packets(container))
    if count != clip.frames:
        raise ClipError(f"it has {clip.frames} steps, but {count} frames in {clip.file.name}")
    return content


@contextlib.contextmanager
def _opened(handle: Any, file: File) -> Iterator[Any]:
    av = require("av", "import LeRobot's videos")
    name = file_format(handle.read(4096))
    handle.seek(0)
    if name not in ("mp4", "mov", "webm", "avi"):
        raise ClipError(f"{file.name} is no video")
    try:
        with av.open(handle, "r", name, _OPTIONS) as container:
            if not container.streams.video:
                raise ClipError(f"{file.name} is no video")
            yield container
    except av.FFmpegError as error:
        raise ClipError(f"{file.name} cannot be read ({error.strerror})") from None


def _packets(container: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(video=0) if packet.size)


def _cut(clip: Clip, start: float, stop: float) -> bytes:
    inexact = f"its frames cannot be cut out of {clip.file.name} unchanged, since"
    with clip.file.path.open("rb") as raw:
        # Each read of a URL is a request.
        handle = io.BufferedReader(raw, 1 << 20) if isinstance(raw, io.RawIOBase) else raw
        with _opened(handle, clip.file) as container:
            if len(container.streams) > 1:
                raise ClipError(f"{inexact} that file also has sound or another stream")
            stream = container.streams.video[0]
            low, high = ((time - 0.5 / clip.fps) / stream.time_base for time in (start, stop))
            container.seek(max(int(low), 0), stream=stream)
            packets: list[Any] = []
            # Packets come in the order of decoding, and none is shown before it is decoded.
            for packet in itertools.takewhile(lambda p: (p.dts or 0) < high, _packets(container)):
                if packet.is_keyframe and packet.pts < low + 1 / clip.fps / stream.time_base:
                    packets = [each for each in packets if each.pts >= low]
                packets.append(packet)
            while packets and not low <= packets[-1].pts < high:
                packets.pop()
            if not packets:
                raise ClipError(f"{clip.file.name} has no frames from {start:g} s to {stop:g} s")
            if any(packet.is_corrupt for packet in packets):
                raise ClipError(f"{clip.file.name} is damaged or was cut short")
            first = min(packet.pts for packet in packets if packet.pts >= low)
            if not packets[0].is_keyframe or packets[0].pts > first:
                raise ClipError(f"{inexact} no key frame comes before them")
            if any(packet.pts >= high for packet in packets):
                raise ClipError(f"{inexact} some depend on frames of the next episode")
            return _muxed(stream, packets, first)


def _muxed(stream: Any, packets: list[Any], first: int) -> bytes:
    """Return an MP4 that starts at `first`. Its edit list hides any earlier frames."""
    import av

    options = {"fflags": "+bitexact", "movie_timescale": str(stream.time_base.denominator)}
    with av.open(file := io.BytesIO(), "w", "mp4", options) as container:
        copy = container.add_stream_from_template(stream, opaque=True)
        copy.time_base = stream.time_base
        for packet in packets:
            packet.pts, packet.dts, packet.stream = packet.pts - first, packet.dts - first, copy
            container.mux(packet)
    return file.getvalue()
