import pytest

from granular.codecs import file_format, media_type


@pytest.mark.parametrize(
    ("start", "name", "served_as"),
    [
        (b"\xff\xd8\xff\xe0", "jpg", "image/jpeg"),
        (b"RIFF\n\0\0\0WAVEfmt ", "wav", "audio/wav"),
        (b"\0\0\0\x1cftypM4A ", "mp4", "audio/mp4"),
        (b"\0\0\0\x1cftypisom", "mp4", "video/mp4"),
        (b"\0\0\0\x08wide", "mov", None),
        (b"BMW makes cars", "bmp", None),
        (b"P1 is a name", "pnm", None),
        (b"<svg onload='1'/>", None, None),
        (b"", None, None),
    ],
)
def test_only_a_sure_signature_gives_a_media_type(start, name, served_as):
    assert (file_format(start), media_type(start)) == (name, served_as)
