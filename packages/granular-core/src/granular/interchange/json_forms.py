"""Values in the types of strict JSON, and what it takes to read them back exactly.

Several values may look alike in JSON, as a list and an array do. At each place within a key, the
first value with some look settles what that look means. A later one that means something else is
written as `{"$granular": meaning, "value": form}`. So one pass is enough, and nothing is guessed.
"""

import base64
import contextlib
import json
import math
from collections.abc import Mapping
from typing import Any, Self

import msgpack
import numpy as np

from granular.codecs import TypeName, build_array

TAG = "$granular"
# A dict may have new keys in every row. Past so many places, every look means itself.
MAX_PLACES = 2000

_JSON_TYPES = frozenset([str, int, bool, type(None)])
_NOT_FINITE = frozenset(["NaN", "Infinity", "-Infinity"])
_DICTS = {
    ("base64",): "base64",
    ("type", "base64"): "base64",
    ("pairs",): "pairs",
    ("real", "imag"): "complex",
    ("seconds", "nanoseconds"): "time",
    (TAG, "value"): TAG,
}


class Media(bytes):
    """The bytes of an image, audio or video file. `type` is the type that it was stored as."""

    type: TypeName

    def __new__(cls, data: bytes, type: str = "") -> Self:
        media = super().__new__(cls, data)
        media.type = TypeName(type)
        return media


def jsonable(value: Any, lossy: bool = False) -> Any:
    """Convert a value to one that standard JSON can hold, in the same way as `granular export`.

    An object that has no JSON form, such as one from a plugin's codec, raises `TypeError`. With
    `lossy=True`, it becomes its `str` instead.
    """
    if type(value) in _JSON_TYPES:
        return value
    if isinstance(value, list | tuple):
        return [jsonable(item, lossy) for item in value]
    if isinstance(value, Mapping):
        if all(isinstance(key, str) for key in value):
            return {key: jsonable(item, lossy) for key, item in value.items()}
        return {"pairs": jsonable(list(value.items()), lossy)}
    try:
        return _leaf(value)[0]
    except TypeError:
        if lossy:
            return str(value)
        raise


def _leaf(value: Any) -> tuple[Any, str]:
    """Return the form and the meaning of a value that holds no others."""
    if isinstance(value, np.ndarray | np.generic):
        array = np.asarray(value)
        hidden = 0 in array.shape[:-1]  # Lists do not show the sizes that follow a 0.
        words = "array", array.dtype.str, *(array.shape if hidden else ())
        return _nested_lists(array), " ".join(map(str, words))
    if isinstance(value, float):
        return (float(value), "") if math.isfinite(value) else (json.dumps(value), "float")
    if isinstance(value, bytes | bytearray | memoryview):
        form = {"base64": base64.b64encode(value).decode()}
        return {"type": value.type, **form} if isinstance(value, Media) else form, "bytes"
    if isinstance(value, complex):
        return {"real": jsonable(value.real), "imag": jsonable(value.imag)}, "complex"
    if isinstance(value, msgpack.Timestamp):
        return {"seconds": value.seconds, "nanoseconds": value.nanoseconds}, "timestamp"
    if isinstance(value, str | int):
        return value, ""
    raise TypeError(f"a {type(value).__name__} has no plain form")


def _nested_lists(array: Any) -> Any:
    kind = array.dtype.kind
    if kind in "mM":  # `tolist` would give bare integers for some units.
        return np.array([str(time) for time in array.flat], object).reshape(array.shape).tolist()
    if kind in "fc" and array.dtype.char in "gG":  # More digits than a double has.
        return array.astype(str).tolist()
    if kind in "biuU" or (kind == "f" and np.isfinite(array).all()):
        return array.tolist()
    return jsonable(array.tolist())


def _look(form: Any) -> str:
    """Name what a reader sees of a form, without looking into its items."""
    kind = type(form)
    if kind is list:
        return "gaps" if None in form else "list" if form else "empty"
    if kind is dict:
        return _DICTS.get(tuple(form), "dict") if len(form) < 3 else "dict"
    if kind is str:
        return "not finite" if form in _NOT_FINITE else "text"
    return "number"


class Places:
    """What each look means at one place within a key, and the places within that.

    Args:
        room: How many places may be added. With none, all but plain JSON is tagged.
    """

    def __init__(self, room: int = MAX_PLACES) -> None:
        self._meanings: dict[str, str] = {}
        self._inner: dict[str, Places] = {}
        self._room = [room]  # Shared by all places of a key.
        self._is_kept = room > 0

    def _within(self, name: str) -> "Places":
        if (inner := self._inner.get(name)) is None:
            if self._room[0] <= 0:
                return NOWHERE
            self._room[0] -= 1
            inner = self._inner[name] = Places()
            inner._room = self._room
        return inner

    def write(self, value: Any) -> Any:
        """Return a value's form: that of `jsonable`, with a tag wherever one is needed."""
        form: Any
        meaning, must_tag = "", False
        if value is None:
            return None
        if type(value) in _JSON_TYPES:
            form = value
        elif isinstance(value, list | tuple):
            form = [*map(self._within("[]").write, value)]
            meaning = "extension" if isinstance(value, msgpack.ExtType) else ""
        elif not isinstance(value, Mapping):
            form, meaning = _leaf(value)
            if meaning.startswith("array") and not _reads_back(np.asarray(value), form, meaning):
                form, must_tag = jsonable(value.tobytes()), True
                meaning = " ".join(map(str, ["buffer", value.dtype.str, *value.shape]))
        elif all(isinstance(key, str) for key in value):
            form = {key: self._within(f".{key}").write(item) for key, item in value.items()}
        else:
            keys, items = self._within("<>").write, self._within("[]").write
            form, meaning = {"pairs": [[keys(k), items(v)] for k, v in value.items()]}, "pairs"
        look = _look(form)
        if not must_tag and look != TAG:
            usual = self._meanings.setdefault(look, meaning) if self._is_kept else ""
            if usual == meaning:
                return form
        return {TAG: meaning, "value": form}

    def read(self, form: Any) -> Any:
        """Return the value for which `write` gave a form."""
        if form is None:
            return None
        look = _look(form)
        meaning = self._meanings.get(look)
        if look == TAG:
            meaning, form = form[TAG], form["value"]
        if meaning == "pairs":
            keys, items = self._within("<>").read, self._within("[]").read
            return {_hashable(keys(key)): items(item) for key, item in form["pairs"]}
        if meaning and meaning != "extension":
            return _read_leaf(form, meaning)
        if type(form) is list:
            values = [*map(self._within("[]").read, form)]
            return msgpack.ExtType(*values) if meaning else values
        if type(form) is dict:
            return {key: self._within(f".{key}").read(item) for key, item in form.items()}
        return form

    def as_json(self) -> dict[str, Any]:
        """Return the meanings that are not plain JSON's own, here and within."""
        meanings = {look: meaning for look, meaning in self._meanings.items() if meaning}
        inner = {name: found for name, place in self._inner.items() if (found := place.as_json())}
        return {name: part for name, part in [("means", meanings), ("in", inner)] if part}

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> Self:
        """Return places for reading, from what `as_json` gave."""
        places = cls(0)
        places._meanings = described.get("means", {})
        places._inner = {name: cls.from_json(d) for name, d in described.get("in", {}).items()}
        return places


NOWHERE = Places(0)
"""Writes forms that need no description to be read back."""


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if type(key) is list else key


def _read_leaf(form: Any, meaning: str) -> Any:
    kind, *words = meaning.split(" ")
    if kind == "float":
        return float(form)
    if kind == "bytes":
        return base64.b64decode(form["base64"])
    if kind == "complex":
        return complex(float(form["real"]), float(form["imag"]))
    if kind == "timestamp":
        return msgpack.Timestamp(form["seconds"], form["nanoseconds"])
    shape = tuple(map(int, words[1:]))
    if kind == "buffer" or shape:
        return build_array(words[0], shape, _read_leaf(form, "bytes") if kind == "buffer" else b"")
    dtype = build_array(words[0], (0,), b"").dtype  # Only a plain dtype passes.
    return np.array(form if dtype.kind in "biufUM" else _items(form, dtype.kind), dtype)


def _items(form: Any, kind: str) -> Any:
    """Read the items of an array that NumPy cannot read from their forms."""
    if type(form) is list:
        return [_items(item, kind) for item in form]
    if type(form) is dict:
        return _read_leaf(form, "complex" if kind == "c" else "bytes")
    return int(form.split()[0]) if kind == "m" and form != "NaT" else form


def _reads_back(array: Any, form: Any, meaning: str) -> bool:
    """Tell whether nested lists hold an array exactly. They do not for some rare dtypes."""
    if array.dtype.kind in "biuS" or array.dtype.char in "efdFD":
        return True
    with contextlib.suppress(ValueError, TypeError, OverflowError):
        json.dumps(form, ensure_ascii=False).encode()  # It may hold half of a surrogate pair.
        again = _read_leaf(form, meaning)
        return bool(again.shape == array.shape and again.tobytes() == array.tobytes())
    return False
