"""The type `audio`: a file of any supported format, unchanged.

FFmpeg reads MP3, as libsndfile stops early in one of varying bit rate that states no length.
"""

import re
from typing import Any

import numpy as np

from bagfile import limits
from granular_codecs.audio import DTYPES, encode_wav, format_of, read_sound
from granular_codecs.checks import FILES, require, unreadable
from granular_codecs.containers import container_of
from granular_codecs.video_decoding import open_container

_NAMES = "WAV, FLAC, AIFF, Ogg, MP3, M4A or WebM"
_DTYPES = DTYPES | dict.fromkeys(["VORBIS", "OPUS"], "float32")
_CODECS = ("mp3", "aac", "opus", "vorbis")


def encode(value: Any) -> bytes:
    """Keep an audio file as it is, or store a sound without loss, as `wav` does."""
    if not isinstance(value, FILES):
        return encode_wav(value)
    file = bytes(value)
    decode(file)
    return file


def decode(record: bytes) -> dict[str, Any]:
    """Decode an audio file to `{"samples": array of shape (N,) or (N, C), "rate": int}`."""
    file = _without_id3(bytes(record))
    if file[:4] == b"OggS":
        _check_ogg(file)
    elif file[:4] == b"FORM" and file[8:12] in (b"AIFF", b"AIFC"):
        _check_size(file, 8 + int.from_bytes(file[4:8]) - 1)  # Some leave out a last pad byte.
    elif re.match(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", file):
        # The first frame may state the numbers of frames and of bytes.
        if stated := re.search(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)", file[:64]):
            _check_size(file, int.from_bytes(stated[1]) - (len(record) - len(file)) - 128)
        return _read_with_ffmpeg(file, "mp3")
    elif format_of(file) is None:
        return _read_with_ffmpeg(file, container_of(file))
    return read_sound(file, _NAMES, _DTYPES)


def _without_id3(file: bytes) -> bytes:
    at = 0
    while file[at : at + 3] == b"ID3" and len(file) >= at + 10:
        size = sum(byte << 7 * place for place, byte in enumerate(file[at + 9 : at + 5 : -1]))
        at += size + (20 if file[at + 5] & 0x10 else 10)  # With or without a footer.
    return file[at:].lstrip(b"\0") if at else file


def _check_size(file: bytes, stated: int) -> None:
    if len(file) < stated:
        raise unreadable(_NAMES, "it was cut short")


def _check_ogg(file: bytes) -> None:
    """Refuse a file that libsndfile would read as a shorter sound: a cut one, or a chain."""
    at = flags = 0
    while file[at : at + 4] == b"OggS" and at + 27 <= len(file):
        if flags & 4:
            raise ValueError("The Ogg file holds several streams. Split it, or encode it again.")
        flags, table = file[at + 5], at + 27 + file[at + 26]
        at = table + sum(file[at + 27 : table])
    if at > len(file) or not flags & 4:
        raise unreadable(_NAMES, "it was cut short")


def _read_with_ffmpeg(file: bytes, name: str | None) -> dict[str, Any]:
    if name is None:
        raise unreadable(_NAMES, f"it starts with {file[:12]!r}")
    require("the type 'audio' for MP3, M4A and WebM files", "av")
    parts, forms, size = [], set(), 0
    with open_container(file, name, _NAMES) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise unreadable(_NAMES, "it has no sound that FFmpeg knows")
        stream = container.streams.audio[0]
        if (codec := stream.codec_context.codec.canonical_name) not in _CODECS:
            raise ValueError(f"Cannot read sound in {codec}. Convert it to FLAC.")
        for frame in container.decode(stream):
            channels = frame.layout.nb_channels
            forms.add((frame.sample_rate, channels))
            if len(forms) > 1:
                raise ValueError("The sound changes its rate or channels. Encode it again.")
            size += 4 * frame.samples * channels
            limits.check("decoded_bytes", size, "The size of a sound's samples")
            part = frame.to_ndarray()
            parts.append(part.T if frame.format.is_planar else part.reshape(-1, channels))
    if not parts:
        raise unreadable(_NAMES, "it has no samples")
    rate, channels = forms.pop()
    samples = np.ascontiguousarray(np.concatenate(parts))
    return {"samples": samples[:, 0] if channels == 1 else samples, "rate": rate}
