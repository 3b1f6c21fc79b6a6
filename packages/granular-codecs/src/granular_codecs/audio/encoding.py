"""Write WAV and FLAC files, with libsndfile."""

import io
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from granular.codecs import ByteRange
from granular_codecs.audio.decoding import check_file
from granular_codecs.audio.pcm import chunks
from granular_codecs.audio.sndfile import prepare
from granular_codecs.audio.track import check_size
from granular_codecs.checks import FILES, as_array, check_integer, checked_file

_SUBTYPES = {"i2": "PCM_16", "i4": "PCM_32", "f4": "FLOAT", "f8": "DOUBLE"}
_CONVERT = "Decode other formats, and pass their samples."


def check_flac(level: int = 5) -> None:
    check_integer("The FLAC level", level, 0, 8)


def encode_wav(value: Any) -> bytes:
    """Store `{"samples": array, "rate": int}` without loss, or keep a WAV file as it is."""
    if isinstance(value, FILES):
        return checked_file(value, check_file, "wav", _CONVERT)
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
    for name, start, _ in chunks(ByteRange.held(file)):
        if name == b"PEAK":
            return file[: start + 4] + bytes(4) + file[start + 8 :]
    return file


def encode_flac(value: Any, level: int = 5) -> bytes:
    """Compress `{"samples": array, "rate": int}` without loss, or keep a FLAC file as it is."""
    check_flac(level)
    if isinstance(value, FILES):
        return checked_file(value, check_file, "flac", _CONVERT)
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


def encode_any(value: Any) -> bytes:
    """Keep an audio file as it is, or store a sound without loss, as `wav` does."""
    return checked_file(value, check_file) if isinstance(value, FILES) else encode_wav(value)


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
    check_size(samples.size, 1, samples.dtype)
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
