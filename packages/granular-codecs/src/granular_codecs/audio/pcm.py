"""WAV and AIFF files, in which each sample has a fixed place."""

import functools
import io
import re
import struct
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np

from granular.codecs import ByteRange
from granular_codecs.audio import sndfile
from granular_codecs.audio.track import Form, Samples, Track, part_of
from granular_codecs.checks import unreadable

Order = Literal["little", "big"]

_WIDTHS = {"PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}  # The rest have 1.
_PLAIN = "PCM_16", "PCM_32", "FLOAT", "DOUBLE"  # These are stored as NumPy holds them.
_CHUNK_NAME = re.compile(rb"[A-Za-z_(][ -~]{3}")
_FORMAT_BYTES = 1024  # More than any chunk needs that describes the samples.


def chunks(
    file: ByteRange, order: Order = "little", at: int = 12
) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name of each chunk, where its content starts, and the size that it claims."""
    while at + 8 <= file.size:
        head = file.read(at, at + 8)
        size = int.from_bytes(head[4:], order)
        yield head[:4], at + 8, size
        at += 8 + size + size % 2


def is_placeholder(size: int, frame_bytes: int) -> bool:
    """Tell whether programs state this many bytes of samples when they cannot know the number.

    They use 0, or a size at or just under 2 or 4 GiB. sox has its own for AIFF.
    """
    near = 2**16 + frame_bytes
    return (
        size == 0
        or any(top - near <= size <= top for top in (2**31, 2**32))
        or 0 <= 0x7F000000 - size < frame_bytes
    )


class Pcm(Track):
    """A WAV or AIFF file. libsndfile reads its header, and the samples that NumPy cannot."""

    def __init__(self, file: ByteRange, name: Literal["WAV", "AIFF"]) -> None:
        self._name = name
        order: Order = "little" if name == "WAV" else "big"
        wanted = (b"fmt ", b"data") if name == "WAV" else (b"COMM", b"SSND")
        found: dict[bytes, tuple[int, int]] = {}
        for chunk, start, size in chunks(file, order):
            if chunk in wanted:
                found.setdefault(chunk, (start, size))
            if len(found) == 2:
                break
        else:
            raise unreadable(name, "it ends before its samples")
        (at, size), (start, stated) = found[wanted[0]], found[wanted[1]]
        description = file.read(at, at + min(size, _FORMAT_BYTES))
        if name == "AIFF":  # Its samples follow an offset, a block size and that many bytes.
            lead = 8 + int.from_bytes(file.read(start, start + 4))
            start, stated = start + lead, max(stated - lead, 0)
        # arecord keeps 24 bits in 4 bytes, which libsndfile tells from the samples themselves.
        channels, _, _, align, bits = struct.unpack("<2xHIIHH", description[:16].ljust(16))
        if name == "WAV" and bits == 24 and align == 4 * channels:
            first = file.read(start, start + (1 << 20))
            self.form, self._raw = _probe.__wrapped__(b"WAVE", description, first)
        else:
            self.form, self._raw = _probe(file.read(8, 12), description, b"")

        self._frame_bytes = self.form.channels * _WIDTHS.get(self._raw["subtype"], 1)
        if is_placeholder(stated, self._frame_bytes):
            if not _only_chunks(file, order, start + stated + stated % 2):
                stated = max(file.size - start, 0)
        elif start + stated > file.size:
            raise unreadable(name, f"it has {file.size - start} of its {stated} bytes of samples")
        self._start, self.length = start, stated // self._frame_bytes

    def blocks(self, file: ByteRange, start: int, stop: int) -> Iterator[Samples]:
        first, last = (self._start + at * self._frame_bytes for at in (start, stop))
        if self._raw["subtype"] in _PLAIN:
            dtype = np.dtype(self.form.dtype).newbyteorder(self._raw["endian"].lower())
            step = self._frame_bytes << 16
            for at in range(first, last, step):
                data = file.read(at, min(at + step, last))
                yield np.frombuffer(data, dtype).reshape(-1, self.form.channels)
            return
        with sndfile.opened(part_of(file, first, last).file(), self._name, **self._raw) as sound:
            yield from sndfile.read_blocks(sound, self._name, self.form, 0, stop - start)


def _only_chunks(file: ByteRange, order: Order, at: int) -> bool:
    """Tell whether the file goes on from `at` with whole chunks, such as tags, and no samples."""
    for name, start, size in chunks(file, order, at):
        if not _CHUNK_NAME.fullmatch(name):
            return False
        if file.size in (start + size, start + size + size % 2):
            return True
    return at == file.size


@functools.lru_cache(64)
def _probe(kind: bytes, description: bytes, samples: bytes) -> tuple[Form, dict[str, Any]]:
    """Return the form that a chunk describes, and soundfile's arguments for such raw samples."""
    order: Order = "little" if kind == b"WAVE" else "big"

    def chunk(name: bytes, content: bytes) -> bytes:
        return name + len(content).to_bytes(4, order) + content + bytes(len(content) % 2)

    if kind == b"WAVE":
        file = chunk(b"RIFF", kind + chunk(b"fmt ", description) + chunk(b"data", samples))
    else:
        file = chunk(b"FORM", kind + chunk(b"COMM", description) + chunk(b"SSND", bytes(8)))
    with sndfile.opened(io.BytesIO(file), "WAV" if kind == b"WAVE" else "AIFF") as sound:
        form = sndfile.form_of(sound)
        raw = {"format": "RAW", "samplerate": form.rate, "channels": form.channels}
        endian = order if sound.endian == "FILE" else sound.endian
        return form, raw | {"subtype": sound.subtype, "endian": endian}
