"""Tell the format of an image, audio or video file from its first 16 bytes."""

import re

# The first row that matches gives the format and its media type. A row has no media type if
# browsers do not read the format, or if other data, such as text, could well start that way.
_SIGNATURES = [
    (rb"\xff\xd8\xff", "jpg", "image/jpeg"),
    (rb"\x89PNG\r\n\x1a\n", "png", "image/png"),
    (rb"RIFF....WEBP", "webp", "image/webp"),
    (rb"GIF8[79]a", "gif", "image/gif"),
    (rb"BM....\0\0\0\0", "bmp", "image/bmp"),
    (rb"II\*\0\x08\0\0\0|MM\0\*\0\0\0\x08", "tiff", "image/tiff"),
    (rb"RIFF....WAVE", "wav", "audio/wav"),
    (rb"fLaC", "flac", "audio/flac"),
    (rb"OggS\0", "ogg", "audio/ogg"),
    (rb"ID3[\x02-\x04]\0", "mp3", "audio/mpeg"),
    (rb"....ftypavi[fs]", "mp4", "image/avif"),
    (rb"....ftypM4A ", "mp4", "audio/mp4"),
    (rb"....ftyp", "mp4", "video/mp4"),
    (rb"\x1a\x45\xdf\xa3", "webm", "video/webm"),  # Also Matroska.
    (rb"RIFF....AVI ", "avi", None),
    (rb"FORM....AIF[FC]", "aiff", None),
    (rb"II[*+]\0|MM\0[*+]", "tiff", None),
    (rb"P[1-6]\s", "pnm", None),
    (rb"....(?:moov|mdat|wide|free|skip)", "mov", None),  # QuickTime, from before `ftyp`.
    (rb"BM", "bmp", None),
    (rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]", "mp3", None),
]
# One group for each row, so that the number of the group that matched is the row's.
_ANY = re.compile(b"|".join(b"(%s)" % pattern for pattern, _, _ in _SIGNATURES), re.DOTALL)


def file_format(start: bytes) -> str | None:
    """Name the format of a file that starts with these bytes, or return None.

    The names are jpg, png, webp, gif, bmp, tiff and pnm; wav, flac, ogg, mp3 and aiff; and the
    containers mp4, webm, avi and mov.

    >>> file_format(b"GIF89a")
    'gif'
    """
    match = _ANY.match(start)
    return _SIGNATURES[match.lastindex - 1][1] if match and match.lastindex else None


def media_type(start: bytes) -> str | None:
    """Return a media type such as `image/png`, if a file that starts so is surely of that type.

    It is never a type that a browser would run scripts from.
    """
    match = _ANY.match(start)
    return _SIGNATURES[match.lastindex - 1][2] if match and match.lastindex else None
