"""The keys and values that `show` and `export` give, with media as the bytes of a file."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from granular import codecs
from granular.codecs import TypeName
from granular.datasets import missing_codec
from granular.interchange.json_forms import Media

Progress = Callable[[int, int | None], None] | None


def plain_decoders(spec: Mapping[str, str], keys: Iterable[str]) -> dict[str, Any]:
    """Return decoders that leave media, and types with no codec, as bytes. Warn about `keys`."""
    table = dict(codecs.decoders)
    for key, type_name in spec.items():
        base, item = TypeName(type_name).base, TypeName(type_name).item
        if TypeName(type_name).media:
            table[base] = lambda record, *_, base=base: Media(record, base)
        elif reason := missing_codec(key, type_name):
            # Leave the fewest suffixes undone: `x+zstd?` may lack only zstandard.
            for name in (base, f"{base}+zstd", item):
                try:
                    codecs.find_decoder(item, table)
                except (KeyError, ImportError):
                    table[name] = lambda record, *_: record
            if key in keys:
                warnings.warn(f"The key {key!r} is given as stored bytes. {reason}", stacklevel=3)
    return table


def choose_keys(spec: Mapping[str, str], keys: Iterable[str] | None) -> list[str]:
    """Return the keys that were asked for, in that order, or else all."""
    chosen = list(spec if keys is None else [keys] if isinstance(keys, str) else keys)
    # `a,b` names two keys, as it does for `granular import`.
    chosen = [part for key in chosen for part in ([key] if key in spec else key.split(","))]
    chosen = list(dict.fromkeys(chosen))
    if unknown := [key for key in chosen if key not in spec]:
        raise ValueError(f"The dataset has no key {unknown[0]!r}. Its keys are {list(spec)}.")
    if spec and not chosen:
        raise ValueError(f"Name at least one of the keys {list(spec)}.")
    return chosen
