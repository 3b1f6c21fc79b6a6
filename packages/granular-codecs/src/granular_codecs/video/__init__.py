"""The types `mp4` and `webm`, and `video`, which keeps a file of any supported format."""

from functools import partial

from granular import Codec
from granular_codecs.video import decoding, encoding

_codec = partial(
    Codec,
    decode=decoding.decode_video,
    decode_part=decoding.decode_part_video,
    check_options=encoding.check_mp4,
    prepare=decoding.prepare,
    releases_gil=True,
)

CODECS = [
    _codec("mp4", encode=encoding.encode_mp4),
    _codec("webm", encode=encoding.encode_webm, check_options=encoding.check_webm),
    _codec(
        "video",
        encode=encoding.encode_any,
        decode=decoding.decode_any,
        decode_part=decoding.decode_part_any,
    ),
]
