"""Decode samples with libsndfile."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

from granular_codecs.audio.track import Form, Samples
from granular_codecs.checks import require_all, unreadable

# For each kind of sample, the dtype that holds it without loss, and its precision.
_KINDS = {
    **dict.fromkeys(["PCM_S8", "PCM_U8", "PCM_16", "ULAW", "ALAW"], ("int16", 16)),
    **dict.fromkeys(["FLOAT", "VORBIS", "OPUS"], ("float32", 24)),
    "PCM_24": ("int32", 24),
    "PCM_32": ("int32", 32),
    "DOUBLE": ("float64", 53),
}
_BLOCK_VALUES = 1 << 19


def prepare(_role: str) -> None:
    """Import soundfile, or say how to get it."""
    require_all("the types 'wav', 'flac' and 'audio'", "soundfile")


@functools.cache
def _library() -> tuple[Any, type[Exception]]:
    import soundfile

    class SoundFile(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Keep soundfile from seeking after each read, which is slow, and upsets decoders."""
            return False

    return SoundFile, soundfile.LibsndfileError


@contextlib.contextmanager
def opened(file: Any, name: str, **raw: Any) -> Iterator[Any]:
    """Open a file object of the format `name`, and report its faults as `ValueError`."""
    prepare("decode")
    sound_file, failure = _library()
    try:
        with sound_file(file, **raw) as sound:
            yield sound
    except failure as error:
        raise unreadable(name, error.error_string.rstrip(".")) from None  # type: ignore[attr-defined]


def form_of(sound: Any) -> Form:
    """Return the form of an open file, and refuse kinds of samples that we do not read."""
    if sound.subtype not in _KINDS:
        raise ValueError(f"Cannot read samples in {sound.subtype}. Convert them to PCM.")
    return Form(sound.samplerate, sound.channels, *_KINDS[sound.subtype])


def read_blocks(sound: Any, name: str, form: Form, skip: int, count: int) -> Iterator[Samples]:
    """Decode `skip` samples of an open file, and then yield `count` more."""
    left = skip + count
    while left:
        block = np.empty((min(left, _BLOCK_VALUES // form.channels), form.channels), form.dtype)
        if sound.buffer_read_into(block, form.dtype) != len(block):
            raise unreadable(name, "it lacks some of its samples")
        left -= len(block)
        if left < count:
            yield block[max(len(block) + left - count, 0) :]
