"""The types `jpg`, `png` and `webp`, and `image` and `mask`, which keep any supported format."""

from dataclasses import replace
from functools import partial
from typing import Any

from granular import Codec
from granular_codecs.image import decoding, encoding, modes
from granular_codecs.image.reading import Decoder


def _with_options(
    codec: Codec, decoder: Decoder, /, mode: Any = None, size: Any = None, lazy: Any = False
) -> Codec:
    new = decoder.with_options(mode, size, lazy)
    return replace(codec, decode=new.decode, decode_many=new.decode_many, measure=new.measure)


def _codec(name: str, decode: Any, **fields: Any) -> Codec:
    decoder = Decoder(decode, is_mask=name == "mask")
    codec = Codec(
        name,
        decode=decode,
        decode_many=decoder.decode_many,
        measure=decoder.measure,
        file_options=modes.mask_options if decoder.is_mask else modes.image_options,
        common_options=modes.common_mask_options if decoder.is_mask else modes.common_image_options,
        releases_gil=True,
        **fields,
    )
    return replace(codec, with_options=partial(_with_options, codec, decoder))


_image = partial(_codec, decode=decoding.decode_image)

CODECS = [
    _image("jpg", encode=encoding.encode_jpg, check_options=encoding.check_jpg),
    _image("png", encode=encoding.encode_png, check_options=encoding.check_png),
    _image("webp", encode=encoding.encode_webp, check_options=encoding.check_webp),
    _codec("image", decoding.decode_any, encode=encoding.encode_any),
    _codec("mask", decoding.decode_mask, encode=encoding.encode_mask),
]
