"""What every format of audio gives: a sound's form and length, and any run of its samples."""

import abc
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from bagfile import limits
from granular.codecs import ByteRange

Samples = NDArray[Any]
"""An array of shape `(N, C)`, even for one channel."""

NAMES = "WAV, FLAC, AIFF, Ogg, MP3, M4A or WebM"


class Form(NamedTuple):
    """How a file stores its samples. `bits` is the precision that they need within `dtype`."""

    rate: int
    channels: int
    dtype: str
    bits: int


class Track(abc.ABC):
    """A parsed file. It holds none of the file's samples, and threads may share it."""

    form: Form
    length: int
    nbytes = 0  # Of any table that it keeps for seeking.

    @abc.abstractmethod
    def blocks(self, file: ByteRange, start: int, stop: int) -> Iterator[Samples]:
        """Yield exactly the samples from `start` to `stop`, a few megabytes at a time."""

    def read(self, file: ByteRange, start: int, stop: int) -> Samples:
        """Return the samples from `start` to `stop`, in memory of their own."""
        blocks = self.blocks(file, start, stop) if start < stop else ()
        return gathered(blocks, stop - start, self.form)

    def check(self, file: ByteRange) -> None:
        """Decode all of the file and keep nothing, to refuse one that is damaged."""
        for _ in self.blocks(file, 0, self.length) if self.length else ():
            pass


def gathered(blocks: Iterable[Samples], length: int, form: Form) -> Samples:
    """Copy blocks that have `length` samples in all into one array, if the limit allows it."""
    check_size(length, form.channels, form.dtype)
    samples, at = np.empty((length, form.channels), form.dtype), 0
    for block in blocks:
        samples[at : at + len(block)] = block
        at += len(block)
    return samples


def check_size(length: int, channels: int, dtype: DTypeLike) -> None:
    """Refuse to hold more samples than the limit allows."""
    size = length * channels * np.dtype(dtype).itemsize
    limits.check("decoded_bytes", size, "The size of a sound's samples")


def part_of(file: ByteRange, start: int, stop: int) -> ByteRange:
    """Return a range of a file as a file, without reading it."""
    return ByteRange(max(min(stop, file.size) - start, 0), file.read, start)
