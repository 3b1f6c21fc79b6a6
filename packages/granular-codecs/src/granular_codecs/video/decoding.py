"""Decode a video file, or a slice of one, with a reader's options."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from granular.codecs import ByteRange
from granular_codecs.checks import is_integer, unreadable
from granular_codecs.ffmpeg import open_container
from granular_codecs.image.resizing import Size, checked_size
from granular_codecs.video import index, seeking
from granular_codecs.video.index import VideoHeader
from granular_codecs.video.packets import (
    ANY,
    WEB,
    Allowed,
    decode_all,
    demux,
    prepare,
    video_stream,
)
from granular_codecs.video.pixels import Layout, Pixels


@dataclass(frozen=True)
class Decoder:
    """Gives every `stride`-th frame, upright and scaled to `size`, as uint8 of (T, H, W, 3)."""

    allowed: Allowed
    size: Size | None = None
    stride: int = 1

    def measure(self, content: ByteRange) -> VideoHeader:
        prepare("decode")
        return index.measure(content, self.allowed, self.stride)

    def decode(self, record: bytes) -> Pixels:
        prepare("decode")
        with open_container(bytes(record), self.allowed.formats, self.allowed.names) as container:
            stream = video_stream(container, self.allowed)
            packets = list(demux(container, stream))
            most = -(-sum(not packet.is_discard for packet in packets) // self.stride)
            frames = decode_all(stream, packets)
            layout = Layout.of(first := next(frames))
            out, count = layout.allocate(most, self.size), 0
            for frame in itertools.islice(itertools.chain([first], frames), 0, None, self.stride):
                layout.convert(frame, out[count])
                count += 1
        return out if count == most else out[:count].copy()

    def decode_slice(self, content: ByteRange, header: VideoHeader, where: Any) -> Any:
        items = where if isinstance(where, tuple) else (where,)
        # An ellipsis stands for the frames too, unless four indices follow it.
        if len(items) == 5 and items[0] is ...:
            items = items[1:]
        first, rest = (
            (slice(None), items) if not items or items[0] is ... else (items[0], items[1:])
        )
        np.broadcast_to(False, header.length)[first]  # Refuses what NumPy would, in its words.
        picked = range(0, header.length * self.stride, self.stride)[first]
        if isinstance(picked, int):
            return self._frames(content, header, range(picked, picked + 1))[0, *rest].copy()
        frames = self._frames(content, header, picked)
        return frames[:, *rest].copy() if rest else frames

    def check(self, file: bytes) -> None:
        """Raise whatever decoding would, while holding one frame at a time."""
        content = ByteRange.held(file)
        stated, count, layout = self.measure(content).length, 0, None
        with self._from_start(content) as frames:
            for frame in frames:
                layout = layout or Layout.of(frame)
                layout.check(frame)
                count += 1
        if count != stated:
            raise ValueError(
                f"The video lists {stated} frames, but {count} can be decoded, so its slices would "
                "be misplaced. Encode it again, as with `ffmpeg -i old.mp4 new.mp4`."
            )

    @contextlib.contextmanager
    def _from_start(self, content: ByteRange) -> Iterator[Iterator[Any]]:
        with open_container(content, self.allowed.formats, self.allowed.names) as container:
            stream = video_stream(container, self.allowed)
            yield decode_all(stream, demux(container, stream))

    def _layout(self, content: ByteRange, header: VideoHeader) -> Layout:
        """Decode the first frame, which decides the size and rotation of all."""
        import av

        if header.table and not header.decoding.may_turn:
            with contextlib.suppress(IndexError, av.FFmpegError):  # The code below words the fault.
                decoder = header.decoding.decoder(strict=True)
                (packet,) = seeking.read_packets(content, header.table, 0, 1)
                return Layout.of([*decoder.decode(packet), *decoder.decode(None)][0])
        with self._from_start(content) as frames:
            return Layout.of(next(frames))

    def _frames(self, content: ByteRange, header: VideoHeader, wanted: range) -> Pixels:
        table, decoding = header.table, header.decoding
        layout = decoding.layout = decoding.layout or self._layout(content, header)
        out = layout.allocate(len(wanted), self.size)

        def deliver(number: int, frame: Any) -> None:
            layout.convert(frame, out[wanted.index(number)])

        rising = np.array(sorted(wanted))
        if not wanted or (table and seeking.seek(content, table, decoding, rising, deliver)):
            return out
        with self._from_start(content) as frames:
            for number, frame in enumerate(frames):
                if number in wanted:
                    deliver(number, frame)
                if number == rising[-1]:
                    return out
        raise unreadable(self.allowed.names, f"it lists frame {rising[-1]}, but ends before it")


def with_options(allowed: Allowed, size: Any, stride: Any) -> Decoder:
    """Check a reader's options, and return their decoder."""
    if not is_integer(stride, 1, 2**31):
        raise ValueError(f"A video's stride must be an integer of at least 1, not {stride!r}.")
    return Decoder(allowed, None if size is None else checked_size(size), int(stride))


def decode_video(record: bytes) -> Pixels:
    """Decode an MP4 or WebM file to upright uint8 RGB frames of shape (T, H, W, 3)."""
    return Decoder(WEB).decode(record)


def decode_any(record: bytes) -> Pixels:
    """Decode a file as `decode_video` does, with more formats and codecs."""
    return Decoder(ANY).decode(record)
