"""Write MP4 and WebM files, with imageio's PyAV plugin."""

import functools
import numbers
from typing import Any

import numpy as np

from bagfile import limits
from granular_codecs.checks import FILES, as_array, check_integer, checked_file
from granular_codecs.video.decoding import Decoder
from granular_codecs.video.packets import ANY, WEB, prepare
from granular_codecs.video.pixels import Pixels

# For each codec: FFmpeg's encoder, and the largest constant rate factor.
_ENCODERS = {"h264": ("libx264", 51), "vp9": ("libvpx-vp9", 63), "mpeg4": ("mpeg4", None)}
_ALIASES = {encoder: codec for codec, (encoder, _) in _ENCODERS.items()}


def check_mp4(
    fps: float = 20, codec: str = "h264", crf: int | None = None, gop: int | None = None
) -> None:
    if isinstance(fps, bool) or not isinstance(fps, numbers.Real) or not 0.01 <= fps <= 1000:
        raise ValueError(f"A video's fps must be a number from 0.01 to 1000, not {fps!r}.")
    if not isinstance(codec, str) or _ALIASES.get(codec, codec) not in _ENCODERS:
        raise ValueError(f"An MP4's codec must be one of {', '.join(_ENCODERS)}, not {codec!r}.")
    if gop is not None:
        check_integer("A video's gop", gop, 1, 2**30)
    if crf is not None:
        _, highest = _ENCODERS[_ALIASES.get(codec, codec)]
        if highest is None:
            raise ValueError(f"The codec {codec!r} has no crf. Leave it out, or use 'h264'.")
        check_integer(f"The crf of {codec}", crf, 0, highest)


def check_webm(fps: float = 20, crf: int | None = None, gop: int | None = None) -> None:
    check_mp4(fps, "vp9", crf, gop)


def encode_mp4(
    value: Any, fps: float = 20, codec: str = "h264", crf: int | None = None, gop: int | None = None
) -> bytes:
    """Compress uint8 frames of shape (T, H, W, 3), or keep an MP4 file as it is."""
    check_mp4(fps, codec, crf, gop)
    return _encode(value, "mp4", fps, _ALIASES.get(codec, codec), crf, gop)


def encode_webm(
    value: Any, fps: float = 20, crf: int | None = None, gop: int | None = None
) -> bytes:
    """Compress uint8 frames of shape (T, H, W, 3) as VP9, or keep a WebM file as it is."""
    check_webm(fps, crf, gop)
    return _encode(value, "webm", fps, "vp9", crf, gop)


def encode_any(
    value: Any, fps: float = 20, codec: str = "h264", crf: int | None = None, gop: int | None = None
) -> bytes:
    """Keep a video file as it is, or compress frames as `mp4` does."""
    if isinstance(value, FILES):
        return checked_file(value, Decoder(ANY).check)
    return encode_mp4(value, fps, codec, crf, gop)


def _encode(
    value: Any, container: str, fps: float, codec: str, crf: int | None, gop: int | None
) -> bytes:
    if isinstance(value, FILES):
        return checked_file(value, Decoder(WEB).check, container, "Decode it, and pass its frames.")
    frames = _frames(value, container)
    prepare("encode")
    import av

    try:
        return _save(frames, container, float(fps), codec, crf, gop)
    except av.FFmpegError as error:
        raise ValueError(
            f"Cannot encode frames of shape {frames.shape} as {codec} ({error}). "
            "Scale them down, or use the type 'zarr'."
        ) from None


def _frames(value: Any, name: str) -> Pixels:
    wanted = "A video is an unmasked array, a CPU tensor, a list of frames or the bytes of a file"
    if isinstance(value, list | tuple):
        value = np.stack([as_array(frame, wanted) for frame in value]) if value else np.empty(0)
    frames = as_array(value, wanted)
    if frames.dtype != np.uint8 or frames.shape[3:] != (3,) or not frames.size:
        raise ValueError(
            f"The type {name!r} stores uint8 of shape (T, H, W, 3) with at least one pixel, but "
            f"got {frames.dtype} of shape {frames.shape}. Convert it, or use the type 'zarr'."
        )
    limits.check("pixels", frames[0].size // 3, "The pixels of a video's frame")
    return frames


@functools.cache
def _plugin() -> Any:
    from imageio.plugins.pyav import PyAVPlugin

    class Plugin(PyAVPlugin):
        def close(self) -> None:
            """Skip a full garbage collection for each clip. `write` has closed the container."""

    return Plugin


def _save(
    frames: Pixels, container: str, fps: float, codec: str, crf: int | None, gop: int | None
) -> bytes:
    import imageio.v3 as iio

    _, height, width, _ = frames.shape
    # H.264 cannot halve the colour planes of an odd size, so there they stay whole.
    layout = "yuv444p" if codec == "h264" and (height % 2 or width % 2) else "yuv420p"
    writer = iio.imopen(
        "<bytes>",
        "w",
        plugin=_plugin(),
        extension=f".{container}",
        container=container,
        container_options={"fflags": "+bitexact"},  # Or each WebM gets a random identifier.
    )
    writer.init_video_stream(_ENCODERS[codec][0], fps=fps, pixel_format=layout)
    stream = writer._video_stream  # imageio has no way to pass an encoder's options.
    stream.codec_context.thread_count = 1  # Or the bytes depend on the number of cores.
    if gop is not None:
        stream.codec_context.gop_size = int(gop)
    if crf is not None:
        stream.codec_context.options = {"crf": str(crf), "b": "0"}
    return bytes(writer.write(frames))
