"""Find the codec that decodes a key's records, or say why there is none."""

from collections.abc import Mapping
from typing import Any

from granular import codecs
from granular.codecs import Codec, TypeName, why_no_codec
from granular.datasets.format.early_types import find_old_decoder

Decoders = Mapping[str, Any] | None
"""From type name to a function that takes bytes. None leaves all records undecoded."""


def find_codec(key: str, type_name: str, decoders: Mapping[str, Any], early: bool) -> Codec:
    """Return the codec for a bag. An `early` bag, from before Granular 0.20, has a leading zero."""
    if early:
        return find_old_decoder(key, TypeName(type_name).item, decoders)
    return codecs.find_decoder(TypeName(type_name).item, decoders)


def try_codec(key: str, type_name: str, decoders: Mapping[str, Any], early: bool) -> Codec | str:
    """Like `find_codec`, but return the reason if there is none."""
    try:
        return find_codec(key, type_name, decoders, early)
    except KeyError:
        return why_no_codec(TypeName(type_name).base)
    except ImportError as error:
        return str(error)


def missing_codec(key: str, type_name: str) -> str | None:
    """Say why no installed codec can decode a key of this type, or return None if one can."""
    reason = try_codec(key, type_name, codecs.decoders, early=False)
    if isinstance(reason, str):
        early = try_codec(key, type_name, codecs.decoders, early=True)
        return reason if isinstance(early, str) else None
    return None
