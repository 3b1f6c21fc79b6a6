"""Measure a video, and list where its packets lie and in what order their frames are shown."""

import bisect
import contextlib
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from bagfile import Ints
from granular.codecs import ByteRange, Header, file_format
from granular_codecs.ffmpeg import UnreadableError, mp4_boxes, open_container
from granular_codecs.video.packets import Allowed, configure, decode_all, demux, video_stream
from granular_codecs.video.pixels import Layout

# The codecs whose frames may be shown in another order than they are decoded.
REORDERING = ("h264", "hevc", "mpeg4", "mpeg2video")
# What a container may tell a decoder that the packets do not.
_SETTINGS = (
    *("extradata", "codec_tag", "width", "height", "bits_per_coded_sample", "reorder_depth"),
    *("color_range", "colorspace", "color_primaries", "color_trc", "field_order"),
)
_IDENTITY = struct.pack(">9i", 1 << 16, 0, 0, 0, 1 << 16, 0, 0, 0, 1 << 30)
_NO_TIME = -(2**63)
# An MPEG-4 packet up to this size may be a placeholder that gives no frame.
_PLACEHOLDER = 8


class Table(NamedTuple):
    """A video's packets, in the order of decoding.

    Attributes:
        starts: Where each packet's bytes begin in the file.
        numbers: The frame that each gives, or -1 if it is hidden.
        packets: The packet that gives each frame.
        keys: The packets at which decoding can start.
        key_numbers: The first frame that each of those leads to.
        ordered: Whether the order of the frames is known. If not, `numbers` only counts packets.
    """

    starts: Ints
    sizes: Ints
    numbers: Ints
    packets: Ints
    keys: Ints
    key_numbers: Ints
    ordered: bool


@dataclass
class Decoding:
    """How to make a video's decoder.

    Attributes:
        may_turn: Whether the container may rotate the frames, which only its own decoder tells.
        layout: That of the first frame, once a slice has needed it.
    """

    name: str
    settings: dict[str, Any]
    may_turn: bool
    layout: Layout | None = None

    def decoder(self, strict: bool) -> Any:
        """Return a new decoder."""
        import av

        decoder = av.CodecContext.create(self.name, "r")
        for name, value in self.settings.items():
            if value:
                setattr(decoder, name, value)
        return configure(decoder, strict)


@dataclass(frozen=True)
class VideoHeader(Header):
    """Without a `table`, a video can only be decoded from its start."""

    table: Table | None
    decoding: Decoding = field(repr=False)

    @property
    def nbytes(self) -> int:
        return 4096 + sum(column.nbytes for column in (self.table or ())[:-1])


class _Packets(NamedTuple):
    starts: Ints
    sizes: Ints
    times: Ints
    keys: Ints
    hidden: Ints


def measure(content: ByteRange, allowed: Allowed, stride: int) -> VideoHeader:
    """Count a video's frames by its packets or, where those do not tell, by decoding it."""
    name = file_format(content.read(0, 16))
    hollow = name in ("mp4", "mov")
    file, unturned = _without_media(content) if hollow else (content, 0)
    # A parser would make nothing of a hollow file's packets.
    options = {"fflags": "+noparse+nofillin", "probesize": "32"} if hollow else {}
    with open_container(file, allowed.formats, allowed.names, options) as container:
        stream = video_stream(container, allowed)
        decoder, codec = stream.codec_context, stream.codec_context.codec.canonical_name
        may_turn = unturned <= len(container.streams)  # The movie has a matrix, as has each track.
        settings = {}
        for setting in _SETTINGS:
            with contextlib.suppress(UnicodeError):  # A tag may be any bytes.
                settings[setting] = getattr(decoder, setting)
        packets = _scan(container, stream, None if hollow else content, codec)
    if name == "avi":  # It stores no times.
        packets.times[:] = _NO_TIME
    frames, table = int(np.count_nonzero(packets.hidden == 0)), None
    if not _one_frame_each(packets, codec):
        with open_container(content, allowed.formats, allowed.names) as container:
            stream = video_stream(container, allowed)
            frames = sum(1 for _ in decode_all(stream, demux(container, stream)))
    elif codec != "gif" and packets.starts.min() >= 0:  # Each frame of a GIF paints over the last.
        table = _table(packets, codec)
    return VideoHeader(-(-frames // stride), table, Decoding(decoder.name, settings, may_turn))


def _without_media(file: ByteRange) -> tuple[ByteRange, int]:
    """Return an MP4 with zeros for its frames, so that FFmpeg lists them and fetches none.

    Also return how many of its display matrices change nothing.
    """
    starts, pieces, at = [], [], 0
    for name, start, stop in mp4_boxes(file):
        if name == b"mdat":
            starts.append(at)
            pieces.append(file.read(at, start))
            at = stop
    starts.append(at)
    pieces.append(file.read(at))

    def fetch(start: int, stop: int) -> memoryview:
        data = bytearray(stop - start)
        for place in range(bisect.bisect(starts, start) - 1, bisect.bisect_left(starts, stop)):
            first = max(starts[place], start)
            piece = pieces[place][first - starts[place] : stop - starts[place]]
            data[first - start : first - start + len(piece)] = piece
        return memoryview(data)

    return ByteRange(file.size, fetch), sum(piece.count(_IDENTITY) for piece in pieces)


def _scan(container: Any, stream: Any, content: ByteRange | None, codec: str) -> _Packets:
    """List the packets. With `content`, look for each in the block that FFmpeg points to."""
    rows = []
    for packet in demux(container, stream):
        start, size, hidden = packet.pos, packet.size, packet.is_discard
        # New parameters, as where two recordings were joined, would be missed by a seek.
        if start is None or any(x.data_type == "new_extradata" for x in packet.iter_sidedata()):
            start = -1
        elif content:
            data = bytes(packet)
            skip = content.read(start, start + size + 16).find(data)
            start = start + skip if skip >= 0 else -1
            hidden |= codec == "vp8" and not data[0] & 0x10  # A reference that is never shown.
        time = _NO_TIME if packet.pts is None else packet.pts
        rows.append((start, size, time, packet.is_keyframe, hidden))
    if not rows:
        raise UnreadableError("it has no frames")
    return _Packets(*np.array(rows, np.int64).T.copy())


def _one_frame_each(packets: _Packets, codec: str) -> bool:
    """Tell whether each packet that is not hidden is sure to give a frame."""
    times = packets.times[packets.hidden == 0]
    if not len(times) or (codec == "mpeg4" and packets.sizes.min() <= _PLACEHOLDER):
        return False
    # A recording that was cut may start with frames that refer to what came before.
    return codec == "gif" or bool(packets.keys[0] and times.min() >= packets.times[0])


def _table(packets: _Packets, codec: str) -> Table:
    shown, keys = np.flatnonzero(packets.hidden == 0), np.flatnonzero(packets.keys)
    key_numbers, times = shown.searchsorted(keys), packets.times[shown]
    ordered = codec not in REORDERING
    # Times that only rise may be made up, as when a raw stream was put into a container.
    if not ordered and (np.diff(times) < 0).any():
        order = times.argsort(kind="stable")
        times = times[order]
        if ordered := bool(times[0] > _NO_TIME and np.diff(times).all()):
            shown, key_numbers = shown[order], times.searchsorted(packets.times[keys])
    numbers = np.full(len(packets.sizes), -1)
    numbers[shown] = np.arange(len(shown))
    return Table(packets.starts, packets.sizes, numbers, shown, keys, key_numbers, ordered)
