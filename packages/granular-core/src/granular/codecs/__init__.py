"""Codecs turn the values of one type into records and back. Plugins add more.

`find_encoder` and `find_decoder` give the `Codec` for a `TypeName`, from the installed ones or the
caller's own functions. `StoredValue`, `StoredItems` and `ByteRange` look into a record without
reading all of it.
"""

from granular.codecs.builtin import BUILTIN
from granular.codecs.builtin.arrays import build_array
from granular.codecs.codec import Codec
from granular.codecs.lazy_values import ByteRange, StoredItems, StoredValue
from granular.codecs.lookup import find_decoder, find_encoder
from granular.codecs.registry import (
    PLUGIN_TYPES,
    decoders,
    encoders,
    installed_codecs,
    why_no_codec,
)
from granular.codecs.signatures import file_format, media_type
from granular.codecs.suffixes import sequence_items
from granular.codecs.type_names import TypeName
from granular.plugins import hookimpl

__all__ = [
    "BUILTIN",
    "PLUGIN_TYPES",
    "ByteRange",
    "Codec",
    "StoredItems",
    "StoredValue",
    "TypeName",
    "build_array",
    "decoders",
    "encoders",
    "file_format",
    "find_decoder",
    "find_encoder",
    "hookimpl",
    "installed_codecs",
    "media_type",
    "sequence_items",
    "why_no_codec",
]
