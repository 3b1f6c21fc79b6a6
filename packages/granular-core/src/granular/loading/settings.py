"""Bringing a worker's imports of the user's own modules to the values that the script has."""

import contextlib
import dis
import enum
import hashlib
import importlib
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from granular.loading.copies import ATOMS
from granular.loading.reach import LOOK, Reach

SENT_BYTES = 16 << 20  # A larger value is data that each worker's import loads for itself.
_MISSING = object()

# The way from a module to a value: whether each step is by key or by attribute, and its name.
Path = tuple[tuple[bool, Any], ...]


class Setting(NamedTuple):
    """A value of the script's, or only a sketch of one that a worker must have by itself."""

    module: str
    path: Path
    value: Any
    sketch: str | None = None


def collect(reach: Reach, importable: Callable[[str], bool]) -> list[Setting]:
    """Return the variables that some code may use, of modules that a worker imports anew."""
    modules = {
        name: space
        for name, space in reach.modules.items()
        if name != "__main__" and "__file__" in space and name in sys.modules and importable(name)
    }
    # Plain values go whether mentioned or not, as `vars` and `getattr` can reach them.
    places: list[tuple[str, Path, Any]] = [
        (module, ((False, name),), value)
        for module, space in modules.items()
        for name, value in list(space.items())
        if (module, name) in reach.used or (type(value) in ATOMS and not name.startswith("__"))
    ]
    for owner in reach.code:
        if owner.__module__ in modules and not isinstance(owner, enum.EnumType):
            path = tuple((False, name) for name in owner.__qualname__.split("."))
            if _follow(sys.modules[owner.__module__], path) is owner:
                places += [(owner.__module__, (*path, (False, k)), v) for k, v in _slots(owner)]
    seen: set[int] = set()
    settings = [found for place in places for found in _sendable(*place, seen)]
    if any(setting.sketch for setting in settings):
        # What the code assigns itself, such as a file that it opens on first use, may differ.
        steps = (step for body in reach.bodies for step in dis.get_instructions(body))
        stored = {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR")}
        settings = [s for s in settings if not s.sketch or s.path[-1][1] not in stored]
    return settings


def apply(settings: list[Setting]) -> None:
    """In a worker, replace each value that differs from the script's."""
    for module, path, value, sketch in settings:
        owner = _follow(importlib.import_module(module), path[:-1])
        ours, (keyed, name) = _follow(owner, path[-1:]), path[-1]
        if owner is _MISSING or (sketch and keyed and ours is _MISSING):
            continue  # A cache that this process has yet to fill.
        if sketch and _sketch(ours) != sketch:
            where = "".join(f"[{step!r}]" if by_key else f".{step}" for by_key, step in path)
            raise ValueError(
                f"The script has changed {module}{where} to a value that is too large to send to "
                "workers, or cannot be pickled. Make it where the module is imported or where it "
                "is used, or pass it to your function with functools.partial."
            )
        if not sketch and (merged := _merged(ours, value)) is not ours:
            if keyed:
                owner[name] = merged
            elif isinstance(owner, type):
                setattr(owner, name, merged)
            else:
                object.__setattr__(owner, name, merged)  # It may be frozen.


def _slots(owner: Any) -> list[tuple[str, Any]]:
    """Return the attributes of a class or function that can hold settings."""
    found = [
        (name, value)
        for name, value in vars(owner).items()
        if not name.startswith(("__", "_abc_"))
        and (isinstance(value, types.FunctionType) or not hasattr(type(value), "__get__"))
    ]
    if not isinstance(owner, type):
        found += [("__defaults__", owner.__defaults__), ("__kwdefaults__", owner.__kwdefaults__)]
    return found


def _follow(value: Any, path: Path) -> Any:
    try:
        for keyed, name in path:
            value = value[name] if keyed else getattr(value, name)
    except (LookupError, AttributeError, TypeError):
        return _MISSING
    return value


def _sendable(module: str, path: Path, value: Any, seen: set[int]) -> Iterator[Setting]:
    """Yield a value whole, or else its sketch and those of its parts that can be sent."""
    if type(value) in (int, float, bool, type(None)) or _digest(value):
        yield Setting(module, path, value)
        return
    yield Setting(module, path, None, _sketch(value))
    keyed = isinstance(value, dict)
    parts = value if keyed else {}
    # The insides of a library's object, such as an open connection, belong to one process.
    plain = isinstance(value, types.SimpleNamespace) or hasattr(type(value), "named_parameters")
    if not keyed and (plain or Reach([type(value)]).code):
        parts = getattr(value, "__dict__", {})
    if id(value) not in seen and len(parts) <= LOOK:
        seen.add(id(value))
        for name, part in list(parts.items()):
            if type(name) in ATOMS:
                yield from _sendable(module, (*path, (keyed, name)), part, seen)


def _sketch(value: Any) -> str:
    """Describe a value cheaply, in the same way in each process."""
    details: Any = None
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        sample = value.flat[:: max(1, value.size // 256)].tobytes()
        details = value.dtype, value.shape, hashlib.blake2b(sample).hexdigest()
    elif getattr(sys.modules.get("torch"), "Tensor", None) in type(value).__mro__:
        details = value.shape, value.flatten()[:: max(1, value.numel() // 256)].tolist()
    elif isinstance(value, list | tuple | str | bytes | dict | set) and len(value) > LOOK:
        details = len(value)
    return f"{type(value).__qualname__} {details}"


def _merged(ours: Any, theirs: Any) -> Any:
    """Keep what is equal already, since code may know it by its identity."""
    if ours is theirs or (
        ours is not _MISSING and (same := _digest(ours)) and same == _digest(theirs)
    ):
        return ours
    if type(ours) is type(theirs) is tuple and len(ours) == len(theirs):
        return tuple(map(_merged, ours, theirs))
    return theirs


class _Digest(cloudpickle.Pickler):  # type: ignore[misc]
    """Hashes a pickle, and gives up on one that is too large."""

    def __init__(self) -> None:
        self.hash, self.room = hashlib.blake2b(), SENT_BYTES
        super().__init__(types.SimpleNamespace(write=self._write), protocol=5)

    def _write(self, data: Any) -> None:
        self.room -= memoryview(data).nbytes
        if self.room < 0:
            raise OverflowError
        self.hash.update(data.raw() if hasattr(data, "raw") else data)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, np.ndarray) and obj.nbytes > self.room:  # Before it is copied.
            raise OverflowError
        return super().reducer_override(obj)


def _digest(value: Any) -> bytes | None:
    with contextlib.suppress(Exception):
        pickler = _Digest()
        pickler.dump(value)
        return pickler.hash.digest()
    return None
