"""The type `zarr`: an array in compressed chunks, of which a slice decodes only those it needs."""

from granular import Codec
from granular_codecs.zarr import decoding, encoding

CODECS = [
    Codec(
        "zarr",
        encode=encoding.encode_zarr,
        decode=decoding.decode_zarr,
        decode_part=decoding.decode_part_zarr,
        check_options=encoding.check_zarr,
        prepare=decoding.prepare,
        releases_gil=True,
    )
]
