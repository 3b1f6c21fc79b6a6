"""Tell containers apart, and a whole file from a cut one, which FFmpeg reads as a shorter clip."""

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"


def container_of(file: bytes) -> str | None:
    """Return 'mp4', 'webm' or None."""
    return "mp4" if file[4:8] == b"ftyp" else "webm" if file[:4] == _EBML else None


def any_container_of(file: bytes) -> str | None:
    """Return FFmpeg's name for the reader of MP4 and MOV, of WebM and MKV, or of AVI, or None."""
    if file[4:8] in (b"moov", b"mdat", b"wide", b"free", b"skip"):  # QuickTime, before `ftyp`.
        return "mp4"
    return "avi" if file[:4] == b"RIFF" and file[8:12] == b"AVI " else container_of(file)


def is_cut_short(file: bytes, container: str) -> bool:
    """Tell whether the outermost parts of a file claim more bytes than it has."""
    end = {"mp4": _mp4_end, "webm": _webm_end, "avi": _avi_end}.get(container)
    return end is not None and end(file) > len(file)


def _avi_end(file: bytes) -> int:
    at = 0
    while file[at : at + 4] == b"RIFF":
        size = int.from_bytes(file[at + 4 : at + 8], "little")
        if size == 2**32 - 1:  # Written to a pipe.
            break
        at += 8 + size
    return at


def _mp4_end(file: bytes) -> int:
    at = 0
    while at + 8 <= len(file):
        size = int.from_bytes(file[at : at + 4])
        if size == 1:
            size = int.from_bytes(file[at + 8 : at + 16])
        # Size 0 runs to the end, and some cameras append data that is no box at all.
        if size < 8 or not file[at + 4 : at + 8].isalnum():
            break
        at += size
    return at


def _webm_end(file: bytes) -> int:
    at = 0
    for name in (_EBML, _SEGMENT):
        if file[at : at + 4] != name or at + 4 >= len(file):
            break
        width = 9 - file[at + 4].bit_length()  # The leading zeros tell how long the size is.
        unknown = (1 << 7 * width) - 1
        size = int.from_bytes(file[at + 4 : at + 4 + width]) & unknown
        if size == unknown:  # A live recording.
            break
        at += 4 + width + size
    return at
