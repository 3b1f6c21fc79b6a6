"""Image, video, audio and zarr codecs for Granular, which finds them through the entry point.

Any dataset loads this package, so its modules import their libraries on first use.
"""

from functools import partial

from granular import Codec, hookimpl
from granular_codecs import (
    any_audio,
    any_image,
    any_video,
    audio,
    video_decoding,
    video_encoding,
    zarr_decoding,
    zarr_encoding,
)
from granular_codecs import image_encoding as images
from granular_codecs.image_decoding import decode_image, decode_images

__all__ = ["granular_codecs"]


@hookimpl
def granular_codecs() -> list[Codec]:
    """Return every codec, whether or not its extra is installed."""
    image = partial(Codec, decode=decode_image, decode_many=decode_images, releases_gil=True)
    video = partial(
        Codec,
        decode=video_decoding.decode_video,
        decode_part=video_decoding.decode_part_video,
        prepare=video_decoding.prepare,
        releases_gil=True,
    )
    sound = partial(Codec, decode=audio.decode_audio, prepare=audio.prepare, releases_gil=True)
    return [
        image("jpg", encode=images.encode_jpg, check_options=images.check_jpg),
        image("png", encode=images.encode_png, check_options=images.check_png),
        image("webp", encode=images.encode_webp, check_options=images.check_webp),
        video("mp4", encode=video_encoding.encode_mp4, check_options=video_encoding.check_mp4),
        video("webm", encode=video_encoding.encode_webm, check_options=video_encoding.check_webm),
        sound("wav", encode=audio.encode_wav),
        sound("flac", encode=audio.encode_flac, check_options=audio.check_flac),
        image(
            "image",
            encode=any_image.encode,
            decode=any_image.decode,
            decode_many=any_image.decode_many,
        ),
        video(
            "video",
            encode=any_video.encode,
            decode=any_video.decode,
            decode_part=any_video.decode_part,
            check_options=video_encoding.check_mp4,
        ),
        sound("audio", encode=any_audio.encode, decode=any_audio.decode),
        Codec(
            "zarr",
            encode=zarr_encoding.encode_zarr,
            decode=zarr_decoding.decode_zarr,
            decode_part=zarr_decoding.decode_part_zarr,
            check_options=zarr_encoding.check_zarr,
            prepare=zarr_decoding.prepare,
            releases_gil=True,
        ),
    ]
