"""Image codecs for Granular datasets. Granular finds them through the entry point.

Any dataset loads this package, so its modules import the image libraries on first use.
"""

from granular.codecs import Codec, hookimpl
from granular_codecs.decoding import decode_image, decode_images
from granular_codecs.encoding import encode_jpg, encode_png

__all__ = ["granular_codecs"]


@hookimpl
def granular_codecs() -> list[Codec]:
    """Return the `jpg` and `png` codecs."""
    return [
        Codec(
            name, encode=encode, decode=decode_image, decode_many=decode_images, releases_gil=True
        )
        for name, encode in [("jpg", encode_jpg), ("png", encode_png)]
    ]
