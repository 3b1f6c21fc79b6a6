"""The types `wav` and `flac`, and `audio`, which keeps a file of any supported format."""

import dataclasses
from functools import partial
from typing import Any

from granular import Codec
from granular_codecs.audio import converting, decoding, encoding, sndfile

_ENCODERS = {"wav": encoding.encode_wav, "flac": encoding.encode_flac, "audio": encoding.encode_any}
_DECODERS = dict.fromkeys(_ENCODERS, decoding.decode_audio) | {"audio": decoding.decode_any}


def _with_options(name: str, /, rate: Any = None, channels: Any = None, dtype: Any = None) -> Codec:
    options = converting.Options.checked(rate, channels, dtype)
    decode = partial(_DECODERS[name], options=options)
    measure = partial(decoding.measure, options=options)
    return dataclasses.replace(_codec(name), decode=decode, measure=measure)


def _codec(name: str) -> Codec:
    return Codec(
        name,
        encode=_ENCODERS[name],
        check_options=encoding.check_flac if name == "flac" else None,
        decode=_DECODERS[name],
        measure=decoding.measure,
        decode_slice=decoding.decode_slice,
        with_options=partial(_with_options, name),
        file_options=decoding.file_options,
        common_options=converting.common_options,
        prepare=sndfile.prepare,
        releases_gil=True,
    )


CODECS = list(map(_codec, _ENCODERS))
