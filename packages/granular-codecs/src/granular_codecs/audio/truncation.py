"""Refuse audio files that were cut short, which the libraries would read as shorter sounds."""

import re
import struct
from collections.abc import Iterator

from granular_codecs.checks import unreadable

# The size of a WAV's data, if it was written to a pipe.
_UNKNOWN_SIZE = 2**32 - 1
# An MP3's first frame may state the numbers of frames and of bytes.
_MP3_SIZE = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x03\x07\x0b\x0f]....(....)")
_ID3V1_BYTES = 128


def wav_chunks(file: bytes) -> Iterator[tuple[bytes, int, int]]:
    """Yield the name of each chunk, where its content starts, and the size that it claims."""
    at = 12
    while at + 8 <= len(file):
        name, size = struct.unpack_from("<4sI", file, at)
        yield name, at + 8, size
        at += 8 + size + size % 2


def check_wav(file: bytes) -> None:
    """Refuse a WAV file that lacks some of its samples, and say how many bytes."""
    for name, start, size in wav_chunks(file):
        if name == b"data":
            if size != _UNKNOWN_SIZE and start + size > len(file):
                raise unreadable(
                    "WAV", f"it has {len(file) - start} of its {size} bytes of samples"
                )
            return
    raise unreadable("WAV", "it ends before its samples")


def is_cut_short(file: bytes, name: str | None, tag_bytes: int) -> bool:
    """Tell this of an Ogg, AIFF or MP3 file, from whose start `tag_bytes` of tags were taken."""
    if name == "ogg":
        return _is_cut_ogg(file)
    if name == "aiff":
        return len(file) < 8 + int.from_bytes(file[4:8]) - 1  # Some leave out a last pad byte.
    if name == "mp3" and (stated := _MP3_SIZE.search(file[:64])):
        return len(file) < int.from_bytes(stated[1]) - tag_bytes - _ID3V1_BYTES
    return False


def _is_cut_ogg(file: bytes) -> bool:
    """Look for the page that ends the stream. Of a chain, libsndfile would read only the first."""
    at, ended = 0, False
    while file[at : at + 4] == b"OggS" and at + 27 <= len(file):
        if ended:
            raise ValueError("The Ogg file holds several streams. Split it, or encode it again.")
        ended, table_end = bool(file[at + 5] & 4), at + 27 + file[at + 26]
        at = table_end + sum(file[at + 27 : table_end])
    return at > len(file) or not ended
