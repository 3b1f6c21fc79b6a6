"""How the tools read each type: media as its file, and the rest through its codec."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

from granular import codecs
from granular.codecs import Codec, why_no_codec
from granular.datasets.format.early_types import find_old_decoder
from granular.datasets.format.spec import Spec, base_type, item_type

Progress = Callable[[int, int | None], None] | None

# The types whose records are files, and the kind of each.
MEDIA = {
    **dict.fromkeys(["image", "jpg", "jpeg", "png", "webp"], "image"),
    **dict.fromkeys(["audio", "wav", "flac"], "audio"),
    **dict.fromkeys(["video", "mp4", "webm"], "video"),
}


class Media(bytes):
    """The bytes of an image, audio or video file. `type` is the type that it was stored as."""

    type: str

    def __new__(cls, data: bytes, type: str = "") -> Self:
        media = super().__new__(cls, data)
        media.type = type
        return media


def find_codec(key: str, type_name: str, decoders: Mapping[str, Any], old: bool) -> Codec:
    """Return the codec for the records of a bag, which is `old` if its table starts with a zero."""
    if old:
        return find_old_decoder(key, item_type(type_name), decoders)
    return codecs.find_decoder(item_type(type_name), decoders)


def missing_codec(
    key: str, type_name: str, decoders: Mapping[str, Any], old: bool = False
) -> str | None:
    """Say why a key cannot be decoded here, if so."""
    try:
        find_codec(key, type_name, decoders, old)
    except KeyError:
        return why_no_codec(base_type(type_name))
    except ImportError as error:
        return str(error)
    return None


def is_undecodable(key: str, type_name: str) -> bool:
    """Tell whether no installed codec reads a type, in this era or an early one."""
    return all(missing_codec(key, type_name, codecs.decoders, old) for old in (False, True))


def plain_decoders(spec: Spec, keys: Iterable[str]) -> dict[str, Any]:
    """Return decoders that leave media, and types with no codec, as bytes. Warn about `keys`."""
    table = dict(codecs.decoders)
    for key, type_name in spec.items():
        if (base := base_type(type_name)) in MEDIA:
            table[base] = lambda record, *_, base=base: Media(record, base)
        elif is_undecodable(key, type_name):
            # Leave the fewest suffixes undone: `x+zstd?` may lack only zstandard.
            for name in (base, f"{base}+zstd", item_type(type_name)):
                if missing_codec(key, type_name, table):
                    table[name] = lambda record, *_: record
            if key in keys:
                reason = missing_codec(key, type_name, codecs.decoders)
                warnings.warn(f"The key {key!r} is given as stored bytes. {reason}", stacklevel=3)
    return table


def choose_keys(spec: Spec, keys: Iterable[str] | None) -> list[str]:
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
