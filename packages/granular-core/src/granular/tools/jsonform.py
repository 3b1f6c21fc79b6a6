"""Any value in strict JSON. docs/command-line.md lists the forms."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import msgpack
import numpy as np

from granular.tools.values import Media

_AS_THEY_ARE = frozenset([str, int, bool, type(None)])


def jsonable(value: Any, lossy: bool = False) -> Any:
    """Return a value in JSON's own types. If `lossy`, a plugin's own object becomes its text."""
    if type(value) in _AS_THEY_ARE:
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else json.dumps(value)
    if isinstance(value, np.ndarray | np.generic):
        return _array(np.asarray(value))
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


def _array(array: Any) -> Any:
    kind = array.dtype.kind
    if kind in "mM":  # `tolist` would give bare integers for some units.
        return np.array([str(time) for time in array.flat], object).reshape(array.shape).tolist()
    if kind in "fc" and array.dtype.char in "gG":  # More digits than a double has.
        return array.astype(str).tolist()
    if kind in "biuU" or (kind == "f" and np.isfinite(array).all()):
        return array.tolist()
    return jsonable(array.tolist())
