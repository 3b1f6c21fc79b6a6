"""Tell MP4 from WebM, and a whole file from one cut short, which FFmpeg reads as a shorter clip."""

_EBML = b"\x1a\x45\xdf\xa3"
_SEGMENT = b"\x18\x53\x80\x67"


def container_of(file: bytes) -> str | None:
    """Return 'mp4', 'webm' or None."""
    return "mp4" if file[4:8] == b"ftyp" else "webm" if file[:4] == _EBML else None


def is_cut_short(file: bytes) -> bool:
    """Tell whether the outermost parts of an MP4 or WebM file claim more bytes than it has."""
    return (_mp4_end(file) if container_of(file) == "mp4" else _webm_end(file)) > len(file)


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
