"""The types `mp4` and `webm`, and `video`, which keeps a file of any supported format."""

from dataclasses import replace
from functools import partial
from typing import Any

from granular import Codec
from granular_codecs.video import decoding, encoding
from granular_codecs.video.packets import ANY, WEB, Allowed, prepare


def _with_options(codec: Codec, allowed: Allowed, /, size: Any = None, stride: Any = 1) -> Codec:
    new = decoding.with_options(allowed, size, stride)
    return replace(codec, decode=new.decode, measure=new.measure, decode_slice=new.decode_slice)


def _codec(name: str, allowed: Allowed, encode: Any, decode: Any, check_options: Any) -> Codec:
    decoder = decoding.Decoder(allowed)
    codec = Codec(
        name,
        encode=encode,
        decode=decode,
        measure=decoder.measure,
        decode_slice=decoder.decode_slice,
        check_options=check_options,
        prepare=prepare,
        releases_gil=True,
    )
    return replace(codec, with_options=partial(_with_options, codec, allowed))


CODECS = [
    _codec("mp4", WEB, encoding.encode_mp4, decoding.decode_video, encoding.check_mp4),
    _codec("webm", WEB, encoding.encode_webm, decoding.decode_video, encoding.check_webm),
    _codec("video", ANY, encoding.encode_any, decoding.decode_any, encoding.check_mp4),
]
