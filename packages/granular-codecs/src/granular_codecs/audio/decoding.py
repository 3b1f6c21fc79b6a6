"""Read audio files, with libsndfile or FFmpeg.

FFmpeg reads MP3, as libsndfile stops early in one of varying bit rate that states no length.
"""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from bagfile import limits
from granular.codecs import file_format
from granular_codecs.audio.truncation import check_wav, is_cut_short
from granular_codecs.checks import require_all, unknown_format, unreadable
from granular_codecs.ffmpeg import open_container

_NAMES, _ALL_NAMES = "WAV or FLAC", "WAV, FLAC, AIFF, Ogg, MP3, M4A or WebM"
_FFMPEG_FORMATS, _FFMPEG_CODECS = ("mp3", "mp4", "webm"), ("mp3", "aac", "opus", "vorbis")
# The dtype that holds each kind of sample without loss.
_DTYPES = {
    **dict.fromkeys(["PCM_S8", "PCM_U8", "PCM_16", "ULAW", "ALAW"], "int16"),
    **dict.fromkeys(["PCM_24", "PCM_32"], "int32"),
    "FLOAT": "float32",
    "DOUBLE": "float64",
}
_ALL_DTYPES = _DTYPES | dict.fromkeys(["VORBIS", "OPUS"], "float32")
# The length of a FLAC, if it was written to a pipe.
_UNKNOWN_LENGTH = 2**63 - 1


def prepare(_role: str) -> None:
    """Import soundfile, or say how to get it."""
    require_all("the types 'wav', 'flac' and 'audio'", "soundfile")


def decode_audio(record: bytes) -> dict[str, Any]:
    """Decode a WAV or FLAC file to `{"samples": array of shape (N,) or (N, C), "rate": int}`."""
    record = bytes(record)
    # For what it does not recognise, libsndfile looks for a resource fork on the disk.
    if file_format(record) not in ("wav", "flac"):
        raise unknown_format(_NAMES, record)
    return _read_with_libsndfile(record, _NAMES, _DTYPES)


def decode_any(record: bytes) -> dict[str, Any]:
    """Decode a file as `decode_audio` does, or an AIFF, Ogg, MP3, M4A or WebM file."""
    file = _without_id3(bytes(record))
    name = file_format(file)
    if is_cut_short(file, name, tag_bytes=len(record) - len(file)):
        raise unreadable(_ALL_NAMES, "it was cut short")
    if name in ("wav", "flac", "aiff", "ogg"):
        return _read_with_libsndfile(file, _ALL_NAMES, _ALL_DTYPES)
    if name in _FFMPEG_FORMATS:
        return _read_with_ffmpeg(file)
    raise unknown_format(_ALL_NAMES, file)


def _without_id3(file: bytes) -> bytes:
    at = 0
    while file[at : at + 3] == b"ID3" and len(file) >= at + 10:
        size = sum(byte << 7 * place for place, byte in enumerate(file[at + 9 : at + 5 : -1]))
        at += size + (20 if file[at + 5] & 0x10 else 10)  # With or without a footer.
    return file[at:].lstrip(b"\0") if at else file


def _read_with_libsndfile(file: bytes, wanted: str, dtypes: Mapping[str, str]) -> dict[str, Any]:
    """Decode a file of a known format with libsndfile, if its samples are among `dtypes`."""
    prepare("decode")
    import soundfile

    if file_format(file) == "wav":
        check_wav(file)
    try:
        with soundfile.SoundFile(io.BytesIO(file)) as sound:
            if sound.subtype not in dtypes:
                raise ValueError(f"Cannot read samples in {sound.subtype}. Convert them to PCM.")
            if sound.frames == _UNKNOWN_LENGTH:
                raise ValueError("The file does not state its length. Encode it again, to a file.")
            dtype = dtypes[sound.subtype]
            size = sound.frames * sound.channels * np.dtype(dtype).itemsize
            limits.check("decoded_bytes", size, "The size of a sound's samples")
            samples = sound.read(sound.frames, dtype)
            if len(samples) != sound.frames:
                raise unreadable(wanted, f"it has {len(samples)} of its {sound.frames} samples")
            return {"samples": samples, "rate": sound.samplerate}
    except soundfile.LibsndfileError as error:
        raise unreadable(wanted, error.error_string.rstrip(".")) from None


def _read_with_ffmpeg(file: bytes) -> dict[str, Any]:
    require_all("the type 'audio' for MP3, M4A and WebM files", "av")
    parts, forms, size = [], set(), 0
    with open_container(file, _FFMPEG_FORMATS, _ALL_NAMES) as container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise unreadable(_ALL_NAMES, "it has no sound that FFmpeg knows")
        stream = container.streams.audio[0]
        if (codec := stream.codec_context.codec.canonical_name) not in _FFMPEG_CODECS:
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
        raise unreadable(_ALL_NAMES, "it has no samples")
    rate, channels = forms.pop()
    samples = np.ascontiguousarray(np.concatenate(parts))
    return {"samples": samples[:, 0] if channels == 1 else samples, "rate": rate}
