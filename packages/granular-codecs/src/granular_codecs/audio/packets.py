"""MP3, M4A and WebM files, which FFmpeg reads as packets.

libsndfile reads MP3 too, but stops early in one of varying bit rate that states no length.
"""

import array
import bisect
import contextlib
import itertools
import re
import struct
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np

from granular.codecs import ByteRange, file_format
from granular_codecs.audio.aac import noise_packet
from granular_codecs.audio.track import NAMES, Form, Samples, Track, check_size
from granular_codecs.checks import require_all, unreadable
from granular_codecs.ffmpeg import open_container

FORMATS = "mp3", "mp4", "webm"
_CODECS = "mp3", "aac", "opus", "vorbis"
# An MP3 frame may keep so many bytes in earlier ones, each of which has some that it cannot lend.
_RESERVOIR_BYTES, _MP3_HEADER_BYTES = 511, 38
# An MP3's first frame may state the numbers of frames and of bytes.
_MP3_SIZE = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")
_ID3V1_BYTES = 128


def is_cut_mp3(file: ByteRange, tag_bytes: int) -> bool:
    """Tell this of a file from whose start `tag_bytes` of tags were taken."""
    stated = _MP3_SIZE.search(file.read(0, 64))
    return bool(stated and file.size < int.from_bytes(stated[1]) - tag_bytes - _ID3V1_BYTES)


def first_form(file: ByteRange) -> Form:
    """Return a file's form, which only a decoded packet tells for sure."""
    with contextlib.closing(_decoded(file)) as frames:
        return _form(next(frames))


def decode(file: ByteRange) -> tuple[Samples, Form]:
    """Decode a whole file, without counting its samples first."""
    parts, length = [], 0
    for frame in _decoded(file):
        parts.append(_samples(frame))
        length += frame.samples
        check_size(length, parts[0].shape[1], np.float32)
    return np.ascontiguousarray(np.concatenate(parts)), _form(frame)


class Packets(Track):
    """A table of a file's packets, by which slices of MP3 and of most AAC seek.

    Other slices are decoded from the start. Opus builds on all earlier packets, and WebM's packets
    have no offsets of their own.
    """

    def __init__(self, file: ByteRange) -> None:
        # Each packet's offset and size, and the number of samples up to its end.
        self._offsets, self._sizes, self._stops = (array.array(code) for code in "qiq")
        with _opened(file) as (container, stream):
            context = stream.codec_context
            self._decoder, self._extradata = context.name, context.extradata
            counted = self._count(container.demux(stream), context.codec.canonical_name)
            plain_aac = context.profile == "LC" and context.frame_size == 1024
        if counted:
            self.length = self._stops[-1]
        else:
            self.form, self.length = first_form(file), sum(f.samples for f in _decoded(file))
        self._noise = noise_packet(self.form.channels) if plain_aac and self._extradata else None
        self._seeks = counted and file_format(file.read(0, 16)) != "webm"
        self._seeks &= bool(self._noise) or self._decoder.startswith("mp3")
        if not self._seeks:
            del self._offsets[:], self._sizes[:], self._stops[:]
        self.nbytes = 20 * len(self._stops)

    def _count(self, packets: Iterable[Any], codec: str) -> bool:
        """Fill the table, and tell whether the packets are regular enough to be counted so.

        Packets are decoded only until the encoder's delay is over.
        """
        sizes: dict[bytes, int] = {}
        total = before = 0
        for packet in packets:
            if not packet.size:
                continue
            head = bytes(memoryview(packet)[:2])
            if codec == "mp3" and not (head[0] == 0xFF and packet.size > 4):
                return False
            kind = _kind(codec, head)
            if (size := sizes.get(kind)) is None:
                size = sizes[kind] = self._samples_in(bytes(packet))
            if not total:
                for frame in packet.decode():
                    self.form, total = _form(frame), total + frame.samples
                self._begun = len(self._stops) + 1  # From here on, no packet is cut at its start.
            elif not packet.is_discard:
                count = (before + size) // 2 if codec == "vorbis" else size  # Its blocks overlap.
                skip, padding = _trimmed(packet)
                if skip:
                    return False
                total += count - padding if padding <= count else count
            before = size
            self._offsets.append(packet.pos or 0)
            self._sizes.append(packet.size)
            self._stops.append(total)
        return total > 0

    def _samples_in(self, packet: bytes) -> int:
        """Return how many samples a packet gives after one of its own kind."""
        frames = list(self._decode([packet, packet]))
        return frames[-1].samples if frames else 0

    def _decode(self, packets: Iterable[bytes]) -> Iterator[Any]:
        """Decode packets with a new decoder, which trims none of them."""
        import av

        context: Any = av.CodecContext.create(self._decoder, "r")
        context.extradata, context.thread_count = self._extradata, 1
        context.options = {"flags2": "+skip_manual"}
        for packet in packets:
            yield from context.decode(av.Packet(packet))

    def blocks(self, file: ByteRange, start: int, stop: int) -> Iterator[Samples]:
        if self._seeks and (first := self._first_packet(start)) >= self._begun:
            if not self._noise:
                return self._seek(file, first, start, stop)
            # AAC may code a band as noise, drawn from a generator that has run since the start.
            # If the samples are the same with that generator moved on, they have no such band.
            pairs = zip(
                self._seek(file, first, start, stop),
                self._seek(file, first, start, stop, self._noise),
                strict=True,
            )
            return self._while_equal(file, pairs, start, stop)
        return _between(file, start, stop)

    def _while_equal(
        self, file: ByteRange, pairs: Iterable[tuple[Samples, Samples]], start: int, stop: int
    ) -> Iterator[Samples]:
        for block, other in pairs:
            if not np.array_equal(block, other):
                yield from _between(file, start, stop)
                return
            yield block
            start += len(block)

    def _first_packet(self, sample: int) -> int:
        """Return the packet to start from, so that the decoder has its true state by a sample."""
        first = bisect.bisect_right(self._stops, sample) - 2  # For the overlap and the filters.
        lent = _RESERVOIR_BYTES if self._noise else 0
        while lent < _RESERVOIR_BYTES and first > 0:
            first -= 1
            lent += max(self._sizes[first] - _MP3_HEADER_BYTES, 1)
        return first

    def _seek(
        self, file: ByteRange, first: int, start: int, stop: int, *lead: bytes
    ) -> Iterator[Samples]:
        """Decode from the packet `first`, after any `lead` packets, whose samples are dropped."""
        import av

        rows = slice(first, bisect.bisect_left(self._stops, stop) + 1)
        places = zip(self._offsets[rows], self._sizes[rows], strict=True)
        frames = self._decode(itertools.chain(lead, (file.read(at, at + n) for at, n in places)))
        # The table says how many of each packet's samples a whole decode keeps.
        stops = self._stops[first - 1 : rows.stop]
        try:
            kept = zip(itertools.islice(frames, len(lead), None), stops, stops[1:], strict=False)
            for frame, low, high in kept:
                if high > max(low, start):
                    yield _samples(frame)[max(start - low, 0) : min(high, stop) - low]
                    start = high
        except av.FFmpegError as error:
            raise unreadable(NAMES, error) from None
        if start < stop:
            raise unreadable(NAMES, "it lacks some of its samples")

    def check(self, file: ByteRange) -> None:
        if (found := sum(frame.samples for frame in _decoded(file))) != self.length:
            raise unreadable(NAMES, f"its packets have {self.length} samples, but give {found}")


def _kind(codec: str, head: bytes) -> bytes:
    """Return the part of a packet's first two bytes that decides its number of samples."""
    if codec == "opus":
        return head if head[0] & 3 == 3 else head[:1]
    return {"mp3": head, "vorbis": head[:1]}.get(codec, b"")


def _trimmed(packet: Any) -> tuple[int, int]:
    """Return how many samples the container has FFmpeg drop at a packet's start and end."""
    if not packet.has_sidedata("skip_samples"):
        return 0, 0
    return struct.unpack_from("<II", packet.get_sidedata("skip_samples"))


@contextlib.contextmanager
def _opened(file: ByteRange) -> Iterator[tuple[Any, Any]]:
    require_all("the type 'audio' for MP3, M4A and WebM files", "av")
    with open_container(file, FORMATS, NAMES) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise unreadable(NAMES, "it has no sound that FFmpeg knows")
        stream = container.streams.audio[0]
        if (codec := stream.codec_context.codec.canonical_name) not in _CODECS:
            raise ValueError(f"Cannot read sound in {codec}. Convert it to FLAC.")
        yield container, stream


def _decoded(file: ByteRange) -> Generator[Any, None, None]:
    """Yield all of a file's frames: at least one, and all of one form."""
    first = None
    with _opened(file) as (container, stream):
        for frame in container.decode(stream):
            form = frame.sample_rate, frame.layout.nb_channels
            if form != (first := first or form):
                raise ValueError("The sound changes its rate or channels. Encode it again.")
            yield frame
    if not first:
        raise unreadable(NAMES, "it has no samples")


def _between(file: ByteRange, start: int, stop: int) -> Iterator[Samples]:
    """Decode a file from its start, and keep only the samples from `start` to `stop`."""
    at = 0
    with contextlib.closing(_decoded(file)) as frames:
        for frame in frames:
            if at + frame.samples > start:
                yield _samples(frame)[max(start - at, 0) : stop - at]
            if (at := at + frame.samples) >= stop:
                return
    raise unreadable(NAMES, "it lacks some of its samples")


def _form(frame: Any) -> Form:
    return Form(frame.sample_rate, frame.layout.nb_channels, "float32", 24)


def _samples(frame: Any) -> Samples:
    part: Samples = frame.to_ndarray()
    return part.T if frame.format.is_planar else part.reshape(frame.samples, -1)
