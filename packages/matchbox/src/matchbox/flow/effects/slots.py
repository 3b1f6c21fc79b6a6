"""Read and write a slot without running any of the user's code, such as a property.

A *slot* is a place that holds one value: an attribute, a variable or an item. It is named by its
holder and a key, which is the attribute's name or, for an item, the tuple `(index,)`.
"""

import array
import contextlib
from collections import UserDict, UserList, deque
from types import CellType, MemberDescriptorType
from typing import Any

import numpy as np
from torch import nn

from matchbox.merge import UNSET
from matchbox.state.lanes import Lanes
from matchbox.tracking import ownership

KEYED = (dict, set)
BUFFERS = (np.ndarray, bytearray, array.array)
_CONTAINERS = (list, deque, *KEYED, *BUFFERS)


def container_of(value: Any) -> Any:
    """The ordinary container that `value` is or wraps. None for one of ours, or no container."""
    kind = type(value)
    if issubclass(kind, _CONTAINERS):
        return None if hasattr(kind, "_kind") else value
    return vars(value).get("data") if UserDict in kind.__mro__ or UserList in kind.__mro__ else None


def attribute_dicts(holder: Any) -> list[Any]:
    """The dicts in which an object keeps its attributes."""
    own = getattr(holder, "__dict__", None) if type(holder).__dictoffset__ else None
    if own is None or not isinstance(holder, nn.Module):
        return [] if own is None else [own]
    inner = (own.get(name, {}) for name in ("_buffers", "_parameters", "_modules"))
    return [own, *(x if isinstance(x, dict) else {} for x in inner)]  # TorchScript has its own.


def get(holder: Any, key: Any) -> Any:
    """What a slot holds, or `UNSET`."""
    if type(key) is tuple:
        if isinstance(holder, KEYED):
            return (
                dict.get(holder, key[0], UNSET)
                if isinstance(holder, dict)
                else key[0] in holder or UNSET
            )
        if isinstance(holder, BUFFERS):
            return snapshot(holder)[0]
        return holder[key[0]] if key[0] < len(holder) else UNSET
    for table in attribute_dicts(holder):
        if key in table:
            return table[key]
    if type(holder) is CellType:
        with contextlib.suppress(ValueError):
            return holder.cell_contents
    elif not isinstance(holder, type) and type(inherited(holder, key)) is MemberDescriptorType:
        with contextlib.suppress(AttributeError):
            return object.__getattribute__(holder, key)
    return UNSET


def inherited(holder: Any, name: str) -> Any:
    """An attribute as the holder's class defines it, or `UNSET`."""
    for base in (holder if isinstance(holder, type) else type(holder)).__mro__:
        if name in vars(base):
            return vars(base)[name]
    return UNSET


def put(holder: Any, key: Any, value: Any) -> None:
    """Assign a slot, or empty it if `value` is `UNSET`."""
    found = attribute_dicts(holder)
    if type(key) is tuple:
        kind: Any = next(base for base in _CONTAINERS if isinstance(holder, base))
        if value is UNSET:
            holder.pop(*key, None)
        else:
            kind.__setitem__(holder, *key, value)
    elif isinstance(holder, type) or not found:
        kind = type if isinstance(holder, type) else object
        if value is not UNSET or (type(holder) is CellType and not _is_undeclared(holder)):
            kind.__setattr__(holder, key, value)
        elif get(holder, key) is not UNSET:
            kind.__delattr__(holder, key)
    elif value is not UNSET:
        next((table for table in found[1:] if key in table), found[0])[key] = value
    else:
        for table in found:
            table.pop(key, None)


def _is_undeclared(cell: CellType) -> bool:
    """Whether a variable is from outside the call. See `variables.declare_cells`."""
    scope = ownership.current()
    return scope is None or id(cell) not in scope.cells


def makers(holder: Any) -> Lanes | None:
    """The examples that made an object or a variable in this call. None if it is from outside."""
    if type(holder) is CellType and not _is_undeclared(holder):
        return ownership.current().cells[id(holder)][1]  # type: ignore[union-attr]
    return ownership.makers(holder)


def snapshot(container: Any) -> Any:
    """A shallow copy to compare with later: a list, or a dict from keys to items."""
    if isinstance(container, BUFFERS):
        small = not isinstance(container, np.ndarray) or container.nbytes <= 2**20
        return {0: getattr(container, "tobytes", lambda: bytes(container))() if small else b""}
    if isinstance(container, set):
        return dict.fromkeys(container, True)
    return dict(dict.items(container)) if isinstance(container, dict) else list(container)
