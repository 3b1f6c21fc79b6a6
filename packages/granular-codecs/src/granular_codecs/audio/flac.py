"""FLAC files, whose frames decode alone, and each say which sample they start at."""

import contextlib
import functools
import io
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from granular.codecs import ByteRange
from granular_codecs.audio import sndfile
from granular_codecs.audio.pcm import is_placeholder
from granular_codecs.audio.track import Form, Samples, Track
from granular_codecs.checks import require_all, unreadable

_MOST_SAMPLES = 2**36 - 1
_HEADER_BYTES = 16  # The most that a frame's header takes.
_ID3V1_BYTES = 128
_FEW_SAMPLES = 1 << 21  # So many are decoded in one piece.
_BLOCK_SIZES = [0, 192, 576, 1152, 2304, 4608, 0, 0, *(256 << shift for shift in range(8))]


class _Frame(NamedTuple):
    at: int  # Its offset in the file.
    start: int  # Its first sample.
    stop: int


class Flac(Track):
    """A slice finds its frames by a search, and decodes only those."""

    def __init__(self, file: ByteRange) -> None:
        head, at, last = file.read(0, 42), 4, False
        while not last:
            block = file.read(at, at + 4)
            at += 4 + int.from_bytes(block[1:])
            if len(block) < 4 or at > file.size:
                raise unreadable("FLAC", "it ends before its samples")
            last = block[0] >= 0x80
        if len(head) < 42 or head[4] & 0x7F:
            raise unreadable("FLAC", "it does not describe its samples")
        fields = int.from_bytes(head[18:26])
        rate, channels, bits = fields >> 44, (fields >> 41 & 7) + 1, (fields >> 36 & 31) + 1
        if bits not in (8, 16, 24) or not rate:
            raise unreadable("FLAC", f"it has {bits} bits at the rate {rate}, not 8, 16 or 24 bits")
        self.form = Form(rate, channels, *(("int32", 24) if bits == 24 else ("int16", 16)))
        self._sizes, self._fields = head[8:12], fields & ~_MOST_SAMPLES
        self._block = int.from_bytes(head[10:12])
        # All frames start alike, and no encoder makes one much larger than its raw samples.
        self._like = file.read(at, at + _HEADER_BYTES)
        self._frame_bytes = self._block * channels * (bits + 1) // 8 + 64
        # Frames that were copied out of a longer file keep their numbers.
        self._first = self._parse(self._like, at) or _Frame(at, 0, 0)
        self.length = fields & _MOST_SAMPLES
        width = channels * bits // 8
        if self.length == _MOST_SAMPLES or is_placeholder(self.length * width, width):
            self.length = self._count(file)

    def blocks(self, file: ByteRange, start: int, stop: int) -> Iterator[Samples]:
        first, end = self._first, self._first.start + self.length
        start, stop = first.start + start, first.start + stop
        if stop - start < self.length:
            known = [first, _Frame(file.size, end, end)]
            low = self._search(file, known, start)[0]
            high = self._search(file, known, stop - 1, self._block)[1]
            # One search in millions takes samples for a header. The frame's checksum then fails.
            with contextlib.suppress(ValueError):
                if high.at < file.size and high.start - low.start <= _FEW_SAMPLES:
                    yield self._decode_few(file, low, high)[start - low.start : stop - low.start]
                    return
                for block in self._decode(file, low, high.at, start, stop):
                    yield block
                    start += len(block)
                return
        yield from self._decode(file, first, file.size, start, stop)

    def _decode(
        self, file: ByteRange, first: _Frame, end: int, start: int, stop: int
    ) -> Iterator[Samples]:
        """Have libsndfile decode the frames from `first` to the offset `end`, as a file."""
        head = b"fLaC\x80\0\0\x22" + self._info(stop - first.start)
        with sndfile.opened(io.BytesIO(head + file.read(first.at, end)), "FLAC") as sound:
            skip = start - first.start
            yield from sndfile.read_blocks(sound, "FLAC", self.form, skip, stop - start)

    def _decode_few(self, file: ByteRange, low: _Frame, high: _Frame) -> Samples:
        """Decode the frames from `low` up to `high` with FFmpeg, which is the faster."""
        av, idle = _ffmpeg(self._info(0))
        try:
            context = idle.pop()
        except IndexError:
            context = av.CodecContext.create("flac", "r")
            context.extradata, context.thread_count = self._info(0), 1
            context.options = {"err_detect": "crccheck+explode"}
        try:
            frames = context.decode(av.Packet(file.read(low.at, high.at)))
        except av.FFmpegError as error:
            raise unreadable("FLAC", error) from None
        idle.append(context)
        _, channels, dtype, _ = self.form
        parts = [np.frombuffer(f.planes[0], dtype, f.samples * channels) for f in frames]
        return np.concatenate(parts).reshape(high.start - low.start, channels)

    def _info(self, length: int) -> bytes:
        """Return the block that describes the samples, for so many of them and with no MD5."""
        fields = self._fields | min(length, _MOST_SAMPLES)
        return self._sizes + bytes(6) + fields.to_bytes(8) + bytes(16)

    def _search(
        self, file: ByteRange, known: list[_Frame], sample: int, slack: int = 0
    ) -> tuple[_Frame, _Frame]:
        """Return the frame that holds a sample and a later one, and add those met to `known`.

        With a `slack`, it is the second that matters, which may start twice so many samples late.
        """
        low = max(frame for frame in known if frame.start <= sample)
        high = min(frame for frame in known if frame.start > sample)
        end = high.at  # No frame starts from here to `high`.
        for tries in itertools.count():
            found = high.start - sample <= 2 * slack if slack else sample < low.stop
            if found or low.at + 1 >= end:
                break
            # Aim just before the frame. Halving as well bounds the work where the bit rate varies.
            aim = sample + (slack // 2 if slack else -self._block) - low.start
            at = low.at + aim * (high.at - low.at) // (high.start - low.start)
            if tries > 3 and tries % 2:
                at = (low.at + end) // 2
            at = max(min(at, end - self._frame_bytes // 2), low.at + 1)
            frames = (f for f in self._frames(file, at, end) if low.stop <= f.start < high.start)
            if frame := next(frames, None):
                known.append(frame)
            if frame and frame.start <= sample:
                low = frame
            else:
                high, end = frame or high, at
        return low, high

    def _frames(self, file: ByteRange, start: int, stop: int) -> Iterator[_Frame]:
        """Yield the frames that start within a range of bytes."""
        for at in range(start, stop, self._frame_bytes):
            size = min(self._frame_bytes, stop - at)
            data, place = file.read(at, at + size + _HEADER_BYTES), -1
            while (place := data.find(self._like[:2], place + 1, size + 1)) >= 0:
                if frame := self._parse(data[place : place + _HEADER_BYTES], at + place):
                    yield frame

    def _parse(self, head: bytes, at: int) -> _Frame | None:
        """Read a frame's header, unless these bytes only happen to start as one does."""
        like = self._like
        if min(len(head), len(like)) < 6 or (head[2] ^ like[2]) & 15 or (head[3] ^ like[3]) & 15:
            return None
        # The frame's number, or its first sample's, is coded as in UTF-8.
        ones = 8 - (head[4] ^ 0xFF).bit_length()
        number, end = head[4] & (0x7F >> ones), 4 + max(ones, 1)
        for byte in head[5:end]:
            number = number << 6 | byte & 0x3F
        code = head[2] >> 4
        size = _BLOCK_SIZES[code]
        if code in (6, 7):
            size, end = int.from_bytes(head[end : end + code - 5]) + 1, end + code - 5
        end += {12: 1, 13: 2, 14: 2}.get(head[2] & 15, 0)  # An uncommon rate.
        if end >= len(head) or not size or _crc(head[: end + 1], 8, 0x07):
            return None
        # Early encoders numbered the samples without saying so, where the sizes of blocks varied.
        numbered = head[1] & 1 or self._sizes[:2] != self._sizes[2:]
        start = number if numbered else number * self._block
        return _Frame(at, start, start + size)

    def _count(self, file: ByteRange) -> int:
        """Return the length of a file that was written to a pipe, from its last frame."""
        if file.size == self._first.at:
            return 0
        start = max(self._first.at, file.size - self._frame_bytes - _ID3V1_BYTES)
        tail = file.read(start)
        if tail[-_ID3V1_BYTES:].startswith(b"TAG"):
            tail = tail[:-_ID3V1_BYTES]
        for frame in reversed(list(self._frames(file, start, file.size))):
            if frame.start >= self._first.start and not _crc(tail[frame.at - start :], 16, 0x8005):
                return frame.stop - self._first.start
        raise unreadable("FLAC", "it was cut short")


@functools.lru_cache(16)
def _ffmpeg(_info: bytes) -> tuple[Any, list[Any]]:
    """Return PyAV, and the decoders for one kind of file that no thread is using."""
    require_all("slices of FLAC files", "av")
    import av

    return av, []


def _crc(data: bytes, bits: int, polynomial: int) -> int:
    """Return a checksum, which is 0 if the data ends with its own."""
    table, mask, crc = _crc_table(bits, polynomial), (1 << bits) - 1, 0
    for byte in data:
        crc = (crc << 8 & mask) ^ table[crc >> bits - 8 ^ byte]
    return crc


@functools.cache
def _crc_table(bits: int, polynomial: int) -> list[int]:
    table = [byte << bits - 8 for byte in range(256)]
    for _ in range(8):
        table = [(crc << 1 ^ polynomial * (crc >> bits - 1)) % (1 << bits) for crc in table]
    return table
