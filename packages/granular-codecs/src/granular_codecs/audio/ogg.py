"""Vorbis and Opus in Ogg files."""

import io
import re
from collections.abc import Iterator
from typing import Any

from granular.codecs import ByteRange
from granular_codecs.audio import sndfile
from granular_codecs.audio.track import Form, Samples, Track, gathered
from granular_codecs.checks import unreadable

_PAGE_BYTES = 27 + 255 + 255 * 255  # The most that a page takes.
# A page's flags, and its granule position: the number of samples up to its end, or -1.
_PAGE = re.compile(rb"(?s)OggS\0([\0-\7])(.{8})")
_LAST = 4


def decode(file: ByteRange) -> tuple[Samples, Form]:
    """Decode a whole file, and open it only once, as its header is slow to parse."""
    _check_pages(file)
    with sndfile.opened(io.BytesIO(file.read()), "Ogg") as sound:
        form, length = sndfile.form_of(sound), sound.frames
        return gathered(sndfile.read_blocks(sound, "Ogg", form, 0, length), length, form), form


class Ogg(Track):
    """Slices of Vorbis seek. Opus builds on all earlier packets, so is decoded from its start."""

    def __init__(self, file: ByteRange) -> None:
        with sndfile.opened(_buffered(file), "Ogg") as sound:
            self.form, self.length = sndfile.form_of(sound), sound.frames
            self._seeks = sound.subtype == "VORBIS"

    def check(self, file: ByteRange) -> None:
        _check_pages(file)
        super().check(file)

    def blocks(self, file: ByteRange, start: int, stop: int) -> Iterator[Samples]:
        if self._seeks and start and (target := min(start, self._before_last_page(file))) > 0:
            source = _buffered(file)
            with sndfile.opened(source, "Ogg") as sound:
                if sound.seek(target) == target and _counts_samples(file, source.tell()):
                    yield from sndfile.read_blocks(
                        sound, "Ogg", self.form, start - target, stop - start
                    )
                    return
        with sndfile.opened(_buffered(file), "Ogg") as sound:
            yield from sndfile.read_blocks(sound, "Ogg", self.form, start, stop - start)

    def _before_last_page(self, file: ByteRange) -> int:
        """Return the last sample to seek to, as libsndfile misplaces those of the last page."""
        for size in 1 << 14, 2 * _PAGE_BYTES:
            pages = _pages(file.read(max(file.size - size, 0)))
            if len(pages) > 1:
                return self.length - (pages[-1][1] - pages[-2][1]) - 8192  # The largest block.
        return 0


def _buffered(file: ByteRange) -> Any:
    return io.BufferedReader(file.file())


def _pages(data: bytes) -> list[tuple[int, int]]:
    """Return the flags and granule position of each page that has one."""
    found = _PAGE.findall(data)
    pages = [(flags[0], int.from_bytes(at, "little", signed=True)) for flags, at in found]
    return [page for page in pages if page[1] >= 0]


def _counts_samples(file: ByteRange, at: int) -> bool:
    """Tell whether the pages before an offset have exact positions, by which libsndfile seeks.

    Those of a file that was remuxed from WebM are rounded to milliseconds. Exact ones are all
    multiples of a quarter of the short block.
    """
    step = max(1 << (file.read(56, 57)[0] & 15) >> 2, 1)
    pages = _pages(file.read(max(at - _PAGE_BYTES, 0), at))
    return all(flags & _LAST or position % step == 0 for flags, position in pages)


def _check_pages(file: ByteRange) -> None:
    """Look for the page that ends the stream. Of a chain, libsndfile would read only the first."""
    at, ended = 0, False
    while len(head := file.read(at, at + 27 + 255)) >= 27 and head.startswith(b"OggS"):
        if ended:
            raise ValueError("The Ogg file holds several streams. Split it, or encode it again.")
        ended = bool(head[5] & _LAST)
        at += 27 + head[26] + sum(head[27 : 27 + head[26]])
    if at > file.size or not ended:
        raise unreadable("Ogg", "it was cut short")
