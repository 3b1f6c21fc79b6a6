"""Codecs turn the values of one type into records and back. Plugins add more.

`find_encoder` and `find_decoder` give the `Codec` for a `TypeName`, from the installed ones or the
caller's own functions. `StoredValue`, `StoredItems` and `ByteRange` look into a record without
reading all of it.
"""

from granular.codecs.builtin import BUILTIN
from granular.codecs.builtin.arrays import build_array
from granular.codecs.byte_range import ByteRange
from granular.codecs.codec import Codec, Header
from granular.codecs.lazy_values import StoredItems, StoredValue
from granular.codecs.lookup import find_decoder, find_encoder
from granular.codecs.registry import absent_codecs, decoders, encoders, installed_codecs
from granular.codecs.signatures import file_format, media_type
from granular.codecs.type_names import TypeName

__all__ = [
    "BUILTIN",
    "ByteRange",
    "Codec",
    "Header",
    "StoredItems",
    "StoredValue",
    "TypeName",
    "absent_codecs",
    "build_array",
    "decoders",
    "encoders",
    "file_format",
    "find_decoder",
    "find_encoder",
    "installed_codecs",
    "media_type",
]
