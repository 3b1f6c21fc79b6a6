"""Measure, slice and decode an audio file, in the form that a reader asks for."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from granular.codecs import ByteRange, Header, file_format
from granular_codecs.audio import ogg, packets
from granular_codecs.audio.converting import AS_STORED, Options, convert, resampled_length
from granular_codecs.audio.flac import Flac
from granular_codecs.audio.pcm import Pcm
from granular_codecs.audio.track import NAMES, Form, Samples, Track, part_of
from granular_codecs.checks import unknown_format, unreadable

Sound = dict[str, Any]

_TRACKS: dict[str, Callable[[ByteRange], Track]] = {
    "wav": functools.partial(Pcm, name="WAV"),
    "aiff": functools.partial(Pcm, name="AIFF"),
    "flac": Flac,
    "ogg": ogg.Ogg,
    **dict.fromkeys(packets.FORMATS, packets.Packets),
}


@dataclass(frozen=True)
class SoundHeader(Header):
    """A parsed file, the form that it is read in, and the offset where it starts after any tags."""

    track: Track
    form: Form
    start: int

    @property
    def nbytes(self) -> int:
        return self.track.nbytes


def decode_audio(record: bytes, options: Options = AS_STORED) -> Sound:
    """Decode a WAV or FLAC file to `{"samples": array of shape (N,) or (N, C), "rate": int}`."""
    if file_format(record) not in ("wav", "flac"):
        raise unknown_format("WAV or FLAC", bytes(record[:16]))
    return decode_any(record, options)


def decode_any(record: bytes, options: Options = AS_STORED) -> Sound:
    """Decode a file as `decode_audio` does, or an AIFF, Ogg, MP3, M4A or WebM file."""
    file, name = _find(ByteRange.held(record))
    if name in packets.FORMATS:
        stored, old = packets.decode(file)
    elif name == "ogg":
        stored, old = ogg.decode(file)
    else:
        track = _TRACKS[name](file)
        stored, old = track.read(file, 0, track.length), track.form
    new = options.target(old)
    length = resampled_length(len(stored), old, new)
    return _sound(convert(lambda a, b: stored[a:b], len(stored), old, new, 0, length), new)


def measure(content: ByteRange, options: Options = AS_STORED) -> SoundHeader:
    """Count the samples that a whole decode would give."""
    file, name = _find(content)
    track = _TRACKS[name](file)
    new = options.target(track.form)
    length = resampled_length(track.length, track.form, new)
    return SoundHeader(length, track, new, content.size - file.size)


def decode_slice(content: ByteRange, header: Any, index: Any) -> Sound:
    """Return a sound with `samples[index]` of those that a whole decode would give."""
    track, new = header.track, header.form
    start, stop, within = _span(index, header.length, new.channels)
    file = part_of(content, header.start, content.size) if header.start else content
    read = functools.partial(track.read, file)
    sound = _sound(convert(read, track.length, track.form, new, start, stop), new)
    if within:
        sound["samples"] = sound["samples"][within].copy()
    return sound


def file_options(record: bytes) -> dict[str, Any]:
    """Describe a file's samples, for `common_options`."""
    file, name = _find(ByteRange.held(record))
    form = packets.first_form(file) if name in packets.FORMATS else _TRACKS[name](file).form
    return {"channels": form.channels, "dtype": form.dtype, "bits": form.bits}


def check_file(record: bytes) -> None:
    """Refuse a file that would not decode. It may be of any length, as no samples are kept."""
    file, name = _find(ByteRange.held(record))
    _TRACKS[name](file).check(file)


def _find(content: ByteRange) -> tuple[ByteRange, str]:
    """Return the file without its leading tags, and the name of its format."""
    at = _after_id3(content)
    file = part_of(content, at, content.size) if at else content
    name = file_format(start := file.read(0, 16))
    # For what it does not recognise, libsndfile would look for a resource fork on the disk.
    if name is None or name not in _TRACKS:
        raise unknown_format(NAMES, start)
    if name == "mp3" and packets.is_cut_mp3(file, tag_bytes=at):
        raise unreadable("MP3", "it was cut short")
    return file, name


def _sound(samples: Samples, form: Form) -> Sound:
    return {"samples": samples[:, 0] if form.channels == 1 else samples, "rate": form.rate}


def _span(index: Any, length: int, channels: int) -> tuple[int, int, tuple[Any, ...]]:
    """Return the run of samples that an index touches, and the index within it, if it needs one."""
    if isinstance(index, slice) and index.step in (None, 1):
        start, stop, _ = index.indices(length)
        return start, max(start, stop), ()
    shape = (length,) if channels == 1 else (length, channels)
    np.broadcast_to(0, shape)[index]  # Raises for a bad index.
    parts = list(index) if isinstance(index, tuple) else [index]
    if parts and parts[0] is ... and len(parts) > len(shape):  # It stands for no axis.
        parts = parts[1:]
    if not parts or parts[0] is ...:
        return 0, length, tuple(parts)
    rows = range(length)[parts[0]]
    if isinstance(rows, int):
        return rows, rows + 1, (0, *parts[1:])
    start, stop = (min(rows[0], rows[-1]), max(rows[0], rows[-1]) + 1) if rows else (0, 0)
    return start, stop, (slice(None, None, rows.step), *parts[1:])


def _after_id3(file: ByteRange) -> int:
    """Return the offset after any ID3 tags, and any zeros that pad them."""
    at = 0
    while len(head := file.read(at, at + 10)) == 10 and head.startswith(b"ID3"):
        size = sum(byte << 7 * place for place, byte in enumerate(head[:5:-1]))
        at += size + (20 if head[5] & 0x10 else 10)  # With or without a footer.
    while at and (block := file.read(at, at + 4096)).startswith(b"\0"):
        at += len(block) - len(block.lstrip(b"\0"))
    return at
