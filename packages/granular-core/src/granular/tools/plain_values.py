"""The values that `show` and `export` give: media as the bytes of a file, and anything as JSON."""

import base64
import json
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self

import msgpack
import numpy as np

from granular import codecs
from granular.codecs import TypeName
from granular.datasets import missing_codec

Progress = Callable[[int, int | None], None] | None

_JSON_TYPES = frozenset([str, int, bool, type(None)])


class Media(bytes):
    """The bytes of an image, audio or video file. `type` is the type that it was stored as."""

    type: TypeName

    def __new__(cls, data: bytes, type: str = "") -> Self:
        media = super().__new__(cls, data)
        media.type = TypeName(type)
        return media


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


def jsonable(value: Any, lossy: bool = False) -> Any:
    """Return a value in the types of strict JSON, in the forms that `granular export` writes.

    A plugin's own object raises `TypeError` or, if `lossy`, becomes its text.
    """
    if type(value) in _JSON_TYPES:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, np.ndarray | np.generic):
        return _jsonable_array(np.asarray(value))
    if isinstance(value, bytes | bytearray | memoryview):
        form = {"base64": base64.b64encode(value).decode()}
        return {"type": value.type, **form} if isinstance(value, Media) else form
    if isinstance(value, list | tuple):
        return [jsonable(item, lossy) for item in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: jsonable(item, lossy) for key, item in value.items()}
        return {"pairs": jsonable(list(value.items()), lossy)}
    if isinstance(value, complex):
        return {"real": jsonable(value.real), "imag": jsonable(value.imag)}
    if isinstance(value, msgpack.Timestamp):
        return {"seconds": value.seconds, "nanoseconds": value.nanoseconds}
    if isinstance(value, str | int):
        return value
    if lossy:
        return str(value)
    raise TypeError(f"a {type(value).__name__} has no plain form")


def _jsonable_array(array: Any) -> Any:
    kind = array.dtype.kind
    if kind in "mM":  # `tolist` would give bare integers for some units.
        return np.array([str(time) for time in array.flat], object).reshape(array.shape).tolist()
    if kind in "fc" and array.dtype.char in "gG":  # More digits than a double has.
        return array.astype(str).tolist()
    if kind in "biuU" or (kind == "f" and np.isfinite(array).all()):
        return array.tolist()
    return jsonable(array.tolist())
