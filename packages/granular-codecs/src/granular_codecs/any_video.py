"""The type `video`: a file of any supported format, unchanged."""

from typing import Any

from granular_codecs.checks import FILES
from granular_codecs.pixels import Pixels
from granular_codecs.video_decoding import ANY, check_video, decode_part_video, decode_video
from granular_codecs.video_encoding import encode_mp4


def encode(value: Any, fps: float = 20, codec: str = "h264", crf: int | None = None) -> bytes:
    """Keep a video file as it is, or compress frames as `mp4` does."""
    if not isinstance(value, FILES):
        return encode_mp4(value, fps, codec, crf)
    file = bytes(value)
    check_video(file, ANY)
    return file


def decode(record: bytes) -> Pixels:
    """Decode an MP4, MOV, WebM, MKV or AVI file to uint8 RGB frames of shape (T, H, W, 3)."""
    return decode_video(record, ANY)


def decode_part(record: memoryview, index: Any) -> Any:
    """Return `decode(record)[index]`, keeping no other frames."""
    return decode_part_video(record, index, ANY)
