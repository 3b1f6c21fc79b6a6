"""The types `wav` and `flac`, and `audio`, which keeps a file of any supported format."""

from functools import partial

from granular import Codec
from granular_codecs.audio import decoding, encoding

_codec = partial(Codec, decode=decoding.decode_audio, prepare=decoding.prepare, releases_gil=True)

CODECS = [
    _codec("wav", encode=encoding.encode_wav),
    _codec("flac", encode=encoding.encode_flac, check_options=encoding.check_flac),
    _codec("audio", encode=encoding.encode_any, decode=decoding.decode_any),
]
