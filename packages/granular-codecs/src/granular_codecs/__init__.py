"""Image, video, audio and zarr codecs for Granular, which finds them through the entry point.

Any dataset loads this package, so its modules import their libraries on first use.
"""

from granular import Codec, hookimpl
from granular_codecs import audio, image, video, zarr

__all__ = ["granular_codecs"]


@hookimpl
def granular_codecs() -> list[Codec]:
    """Return every codec, whether or not its extra is installed."""
    return [*image.CODECS, *video.CODECS, *audio.CODECS, *zarr.CODECS]
