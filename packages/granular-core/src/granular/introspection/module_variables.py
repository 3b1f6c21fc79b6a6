"""Carrying a script's changes to its own modules, such as `config.SCALE = 10`, over to a worker.

A worker imports those modules anew. The script `collect`s the variables that its code uses, each
with a hash, and the worker `apply`s those that differ from what its own import made.
"""

import contextlib
import enum
import hashlib
import importlib
import io
import mmap
import os
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from granular.introspection import first_use
from granular.introspection.reachable import ATOMS, LOOK, Reach

SENT_BYTES = 1 << 20  # A larger value goes only to workers whose own import differs.
_MISSING = object()

# The way from a module to a value: whether each step is by key or by attribute, and its name.
Path = tuple[tuple[bool, Any], ...]

# The hashes of variables before and after the trial runs of loaders changed them.
_tried: dict[tuple[str, Path], tuple[bytes, bytes]] = {}


class UnsendableVariableError(Exception):
    """A worker cannot get a value that the script has."""


class Variable(NamedTuple):
    """A value of the script's, or what tells a worker whether it has that by itself."""

    module: str
    path: Path
    digest: bytes
    value: Any = None
    large: int | None = None  # The number by which to ask for the value.
    sendable: bool = True
    optional: bool = False  # Whether a worker can do without it, as the code makes its own.
    flags: frozenset[str] = frozenset()  # The names that tell the code that it has done so.
    untried: bytes | None = None  # The hash of the whole variable before a trial run changed it.
    depth: int = 0  # How much of the path leads to that variable.


@contextlib.contextmanager
def trial_run(code: list[Any]) -> Iterator[None]:
    """Note what a loader's own run of some code changes, which workers will do for themselves."""

    def hashes() -> dict[tuple[str, Path], bytes]:
        places = _used_variables(Reach(code), lambda _: True)
        return {(module, path): _hash_of_parts(value) for module, path, value in places}

    before = hashes()
    yield
    for place, after in hashes().items() if before else ():
        if (old := before.get(place, after)) != after:
            first, last = _tried.get(place, (old, old))
            _tried[place] = first if last == old else old, after


def collect(reach: Reach, importable: Callable[[str], bool], large: list[Any]) -> list[Variable]:
    """Return the variables that some code may use, and add the large values to a list."""
    variables: list[Variable] = []
    numbers: dict[int, int] = {}
    for module, root, whole in _used_variables(reach, importable):
        parts = list(_parts(root, whole, set()))
        before, after = _tried.get((module, root), (None, None))
        untried = before if after == b"".join(part[2] for part in parts) else None
        for path, value, digest, size in parts:
            variable = Variable(module, path, digest, untried=untried, depth=len(root))
            if size is None:
                optional, flags = first_use.remade(reach, path[-1], len(path) > len(root))
                variable = variable._replace(sendable=False, optional=optional, flags=flags)
            elif size > SENT_BYTES:
                if numbers.setdefault(id(value), len(large)) == len(large):
                    large.append(value)
                variable = variable._replace(large=numbers[id(value)])
            else:
                variable = variable._replace(value=value)
            variables.append(variable)
    return variables


def apply(variables: list[Variable], fetch: Callable[[int], Any]) -> None:
    """In a worker, replace each value that differs from the script's."""

    def own(module: str, path: Path) -> Any:
        return _follow(importlib.import_module(module), path)

    # A module's set-up is left to this process only if the script had no part in it.
    tried = {(s.module, s.path[: s.depth]): s.untried for s in variables if s.untried}
    touched = {place[0] for place, before in tried.items() if _hash_of_parts(own(*place)) != before}
    variables = [s for s in variables if not s.untried or s.module in touched]
    flags: set[str] = set()
    for variable in variables:
        module, path = variable[:2]
        if not variable.sendable and _describe(own(module, path)) != variable.digest:
            if not variable.optional and own(module, path[:-1]) is not _MISSING:
                where = "".join(f"[{step!r}]" if keyed else f".{step}" for keyed, step in path)
                raise UnsendableVariableError(
                    f"The script has changed {module}{where} to a value that cannot be pickled, "
                    "so workers cannot get it. Make it where the module is imported or where it "
                    "is used."
                )
            flags |= variable.flags
    for variable in variables:
        owner, (keyed, name) = own(variable.module, variable.path[:-1]), variable.path[-1]
        if not variable.sendable or name in flags or owner is _MISSING or owner is None:
            continue
        ours = _follow(owner, variable.path[-1:])
        if ours is not _MISSING and _digest(ours)[0] == variable.digest:
            continue
        value = _merged(ours, variable.value) if variable.large is None else fetch(variable.large)
        if keyed:
            owner[name] = value
        elif isinstance(owner, type):
            setattr(owner, name, value)
        else:
            object.__setattr__(owner, name, value)  # It may be frozen.


def _used_variables(reach: Reach, importable: Callable[[str], bool]) -> list[tuple[str, Path, Any]]:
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
    return places


def _slots(owner: Any) -> list[tuple[str, Any]]:
    """Return the attributes of a class or function that a script may assign."""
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


def _parts(path: Path, value: Any, seen: set[int]) -> Iterator[tuple[Path, Any, bytes, int | None]]:
    """Yield a value with its hash and size or, if it cannot be pickled, its parts as well."""
    digest, size = _digest(value)
    yield path, value, digest, size
    if size is not None:
        return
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
                yield from _parts((*path, (keyed, name)), part, seen)


def _hash_of_parts(value: Any) -> bytes:
    return b"".join(part[2] for part in _parts((), value, set()))


def _describe(value: Any) -> bytes:
    """Describe a value that cannot be pickled, in the same way in each process."""
    long = isinstance(value, list | tuple | dict | set) and len(value) > LOOK
    file = value.name if isinstance(value, io.IOBase) and hasattr(value, "name") else None
    name = file if isinstance(file, str) and not file.startswith("<") else None
    return f"{type(value).__qualname__} {long and len(value)} {name!r}".encode()


def _merged(ours: Any, theirs: Any) -> Any:
    """Keep the equal items of a tuple of defaults, since code may know them by their identity."""
    if type(ours) is type(theirs) is tuple and len(ours) == len(theirs):
        pairs = zip(ours, theirs, strict=True)
        return tuple(a if _digest(a) == _digest(b) else _merged(a, b) for a, b in pairs)
    return theirs


def reduce_mapped_array(value: Any) -> Any:
    """Reduce a mapped array to its place in its file, which may be larger than memory."""
    root = value
    while isinstance(root, np.ndarray) and isinstance(root.base, np.ndarray):
        root = root.base
    if not isinstance(root, np.memmap) or not isinstance(root.base, mmap.mmap):
        return NotImplemented
    if root.mode == "c" or not root.filename or not os.path.exists(root.filename):
        return NotImplemented
    mode, start = "r" if root.mode == "r" else "r+", value.ctypes.data - root.ctypes.data
    file = str(root.filename), np.uint8, mode, root.offset, root.nbytes
    return _mapped, (file, value.shape, value.dtype, start, value.strides)


def _mapped(file: Any, shape: Any, dtype: Any, start: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(*file), start, strides)


class _Digest(cloudpickle.Pickler):  # type: ignore[misc]
    """Hashes and measures a pickle, without keeping it."""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is getattr(sys.modules.get("torch"), "Tensor", None):
            with contextlib.suppress(TypeError, RuntimeError):  # Its pickle holds an address.
                return tuple, (("tensor", obj.numpy()),)
        if (reduced := reduce_mapped_array(obj)) is not NotImplemented:
            return reduced
        return super().reducer_override(obj)


def _digest(value: Any) -> tuple[bytes, int | None]:
    """Return the hash and the size of a value's pickle, or else its description and None."""
    if type(value) in (int, float, bool, type(None)):
        return f"{value:x};".encode() if type(value) is int else f"{value} ".encode(), 0
    hasher, sizes = hashlib.sha256(), []

    def write(data: Any) -> None:
        hasher.update(data.raw() if hasattr(data, "raw") else data)
        sizes.append(memoryview(data).nbytes)

    try:
        _Digest(types.SimpleNamespace(write=write), protocol=5).dump(value)
    except Exception:
        return _describe(value), None
    return hasher.digest(), sum(sizes)
