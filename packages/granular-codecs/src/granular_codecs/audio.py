"""Read and write WAV and FLAC files, with libsndfile."""

import io
import reprlib
import struct
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bagfile import limits
from granular_codecs.checks import FILES, as_array, check_format, check_integer, require, unreadable

_NAMES = "WAV or FLAC"
_SUBTYPES = {"i2": "PCM_16", "i4": "PCM_32", "f4": "FLOAT", "f8": "DOUBLE"}
# The dtype that holds each kind of sample without loss.
DTYPES = {
    **dict.fromkeys(["PCM_S8", "PCM_U8", "PCM_16", "ULAW", "ALAW"], "int16"),
    **dict.fromkeys(["PCM_24", "PCM_32"], "int32"),
    "FLOAT": "float32",
    "DOUBLE": "float64",
}
# The size of a WAV's data, and the length of a FLAC, if it was written to a pipe.
_UNKNOWN_SIZE = 2**32 - 1
_UNKNOWN_LENGTH = 2**63 - 1


def prepare(_role: str) -> None:
    """Import soundfile, or say how to get it."""
    require("the types 'wav', 'flac' and 'audio'", "soundfile")


def check_flac(level: int = 5) -> None:
    """Check the options of `flac`."""
    check_integer("The FLAC level", level, 0, 8)


def encode_wav(value: Any) -> bytes:
    """Store `{"samples": array, "rate": int}` without loss, or keep a WAV file as it is."""
    if isinstance(value, FILES):
        return _checked_file(bytes(value), "wav")
    samples, rate = _sound(value, "wav", channels=1024)
    if samples.dtype.str[1:] not in _SUBTYPES:
        raise ValueError(
            f"The type 'wav' stores int16, int32, float32 or float64, but got {samples.dtype}. "
            "Convert the samples."
        )
    if samples.nbytes >= 2**32 - 2**16:
        raise ValueError(f"A WAV must be under 4 GiB, not {samples.nbytes} bytes. Split the sound.")
    file = _save(samples, rate, format="WAV", subtype=_SUBTYPES[samples.dtype.str[1:]])
    # libsndfile notes the time beside the peak of float samples. Equal sounds need equal bytes.
    for name, start, _ in _wav_chunks(file):
        if name == b"PEAK":
            return file[: start + 4] + bytes(4) + file[start + 8 :]
    return file


def encode_flac(value: Any, level: int = 5) -> bytes:
    """Compress `{"samples": array, "rate": int}` without loss, or keep a FLAC file as it is."""
    check_flac(level)
    if isinstance(value, FILES):
        return _checked_file(bytes(value), "flac")
    samples, rate = _sound(value, "flac", channels=8)
    kind = samples.dtype.str[1:]
    if not samples.size or not (kind == "i2" or (kind == "i4" and not (samples & 255).any())):
        raise ValueError(
            "The type 'flac' stores one or more samples of int16, or of int32 whose low 8 bits are "
            f"zero, but got {samples.dtype} of shape {samples.shape}. Use the type 'wav', or "
            "convert floats with (samples.clip(-1, 1) * 32767).round().astype('int16')."
        )
    subtype = "PCM_16" if kind == "i2" else "PCM_24"
    return _save(samples, rate, format="FLAC", subtype=subtype, compression_level=level / 8)


def decode_audio(record: bytes) -> dict[str, Any]:
    """Decode a WAV or FLAC file to `{"samples": array of shape (N,) or (N, C), "rate": int}`."""
    record = bytes(record)
    # For what it does not recognise, libsndfile looks for a resource fork on the disk.
    if format_of(record) is None:
        raise unreadable(_NAMES, f"it starts with {record[:12]!r}")
    return read_sound(record, _NAMES, DTYPES)


def read_sound(file: bytes, wanted: str, dtypes: Mapping[str, str]) -> dict[str, Any]:
    """Decode a file of a known format with libsndfile, if its samples are among `dtypes`."""
    prepare("decode")
    import soundfile

    if format_of(file) == "wav":
        _check_wav(file)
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


def format_of(file: bytes) -> str | None:
    """Return 'wav', 'flac' or None."""
    if file[:4] == b"RIFF" and file[8:12] == b"WAVE":
        return "wav"
    return "flac" if file[:4] == b"fLaC" else None


def _wav_chunks(file: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name of each chunk, where its content starts, and the size that it claims."""
    at = 12
    while at + 8 <= len(file):
        name, size = struct.unpack_from("<4sI", file, at)
        yield name, at + 8, size
        at += 8 + size + size % 2


def _check_wav(file: bytes) -> None:
    """Refuse a file that was cut short, which libsndfile would read as a shorter sound."""
    for name, start, size in _wav_chunks(file):
        if name == b"data":
            if size != _UNKNOWN_SIZE and start + size > len(file):
                raise unreadable(
                    "WAV", f"it has {len(file) - start} of its {size} bytes of samples"
                )
            return
    raise unreadable("WAV", "it ends before its samples")


def _checked_file(file: bytes, name: str) -> bytes:
    check_format(name, format_of(file), file, "Decode other formats, and pass their samples.")
    decode_audio(file)
    return file


def _sound(value: Any, name: str, channels: int) -> tuple[NDArray[Any], int]:
    if not isinstance(value, Mapping) or value.keys() != {"samples", "rate"}:
        raise TypeError(
            "A sound is {'samples': array, 'rate': samples a second} or the bytes of a file, "
            f"but got {type(value).__name__} {reprlib.repr(value)}."
        )
    samples = as_array(value["samples"], "Samples are an unmasked array or a CPU tensor")
    if samples.ndim != 1 and not (samples.ndim == 2 and 2 <= samples.shape[1] <= channels):
        raise ValueError(
            f"The type {name!r} stores samples of shape (N,), or (N, C) with 2 to {channels} "
            f"channels, but got {samples.shape}. Transpose or squeeze them."
        )
    check_integer(f"The rate of a {name} sound", value["rate"], 1, 2**31 - 1)
    limits.check("decoded_bytes", samples.nbytes, "The size of a sound's samples")
    return np.ascontiguousarray(samples, samples.dtype.newbyteorder("=")), int(value["rate"])


def _save(samples: NDArray[Any], rate: int, **options: Any) -> bytes:
    prepare("encode")
    import soundfile

    file = io.BytesIO()
    try:
        soundfile.write(file, samples, rate, **options)
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"Cannot write {options['format']} at the rate {rate}: {error.error_string} "
            "Resample the sound, or use the type 'wav'."
        ) from None
    return file.getvalue()
