"""A reader's options for decoding: those that the caller gives, over those that are stored."""

from collections.abc import Mapping
from typing import Any

from granular.datasets.format.key_attrs import DECODE_OPTIONS
from granular.datasets.format.key_codecs import Decoders, find_codec
from granular.datasets.format.spec import Spec, check_keys

KeyOptions = Mapping[str, Mapping[str, Any]]
"""From a key to its options for reading."""


def given_options(
    options: KeyOptions | None, spec: Spec, decoders: Decoders
) -> dict[str, dict[str, Any]]:
    """Return a copy of the caller's options, without the keys that have none."""
    options = {} if options is None else options
    if not isinstance(options, Mapping) or not all(
        isinstance(o, Mapping) for o in options.values()
    ):
        raise TypeError(
            "options must have a dict for each key, as in {'image': {'mode': 'RGB'}}, but got "
            f"{options!r}."
        )
    if spec:
        check_keys(options, spec)
    given = {key: dict(own) for key, own in options.items() if own}
    if given and decoders is None:
        raise ValueError("With decoders=None nothing is decoded, so leave options out.")
    return given


def stored_options(
    attrs: Mapping[str, Any], key: str, type_name: str, decoders: Decoders
) -> dict[str, Any]:
    """Return the defaults that a dataset has for a key. They are not for the caller's decoders."""
    stored = attrs.get(DECODE_OPTIONS)
    own = stored.get(key) if isinstance(stored, dict) else None
    if not (own and isinstance(own, dict)):
        return {}
    try:
        codec = find_codec(key, type_name, decoders, early=False)
    except KeyError:  # The column reports this, with the key.
        return {}
    while inner := getattr(codec, "inner", None):
        codec = inner
    return own if codec.with_options else {}
