"""The types `jpg`, `png` and `webp`, and `image`, which keeps a file of any supported format."""

from functools import partial

from granular import Codec
from granular_codecs.image import decoding, encoding

_codec = partial(
    Codec, decode=decoding.decode_image, decode_many=decoding.decode_images, releases_gil=True
)

CODECS = [
    _codec("jpg", encode=encoding.encode_jpg, check_options=encoding.check_jpg),
    _codec("png", encode=encoding.encode_png, check_options=encoding.check_png),
    _codec("webp", encode=encoding.encode_webp, check_options=encoding.check_webp),
    _codec(
        "image",
        encode=encoding.encode_any,
        decode=decoding.decode_any,
        decode_many=decoding.decode_many_any,
    ),
]
