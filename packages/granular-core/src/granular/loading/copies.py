"""Copies of datapoints, so that a transform that works in place leaves the user's data alone."""

import copy
import sys
from typing import Any

import numpy as np

from granular.storage.reader import Reader

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), range, object})
# A larger array, such as a mapped file that a transform takes a crop from, is locked instead.
COPIED_BYTES = 16 << 20


def detach(value: Any, objects: bool) -> Any:
    """Copy containers, arrays and tensors, and with `objects` all else that can be copied."""
    kind = type(value)
    if kind in ATOMS:
        return value
    if kind is dict:
        return {k: v if type(v) in ATOMS else detach(v, objects) for k, v in value.items()}
    if kind is list or kind is tuple:
        if ATOMS.issuperset(map(type, value)):
            return kind(value)
        return kind([detach(item, objects) for item in value])
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        if value.nbytes <= COPIED_BYTES:
            return value.copy("K")
        locked = value.view()
        locked.flags.writeable = False
        return locked
    if getattr(sys.modules.get("torch"), "Tensor", None) in kind.__mro__:
        return value.clone()
    if objects and not callable(value) and not isinstance(value, Reader):
        try:
            return copy.deepcopy(value)
        except (TypeError, RuntimeError, ValueError, copy.Error):  # It holds a file or a lock.
            if not isinstance(value, dict):
                return value
    if isinstance(value, dict):
        other = copy.copy(value)
        other.update(detach(dict(value), objects))
        return other
    return value


def renew(out: Any, given: Any) -> Any:
    """Copy the arrays that a batch transform made, since its next call may write to them again."""
    if out is given:
        return out
    if type(out) is dict and type(given) is dict:
        return {key: renew(value, given.get(key)) for key, value in out.items()}
    return out.copy("K") if isinstance(out, np.ndarray) else detach(out, False)
