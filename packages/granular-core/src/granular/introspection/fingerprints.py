"""Tell whether the user's function is the one that ran before, in another process."""

import builtins
import contextlib
import functools
import io
import os
import pickle
import stat
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

from xxhash import xxh3_128

from granular.introspection.reachable import Reach, is_own

# What these hold has no bearing on a result, and they cannot be pickled.
_LOCKS = type(threading.Lock()), type(threading.RLock())
# What Python itself keeps in a class, and may fill in later.
_BOOKKEEPING = {"__dict__", "__weakref__", "__slotnames__", "__dataclass_fields__", "_abc_impl"}
_CACHED = type(functools.cache(len))
# A larger file is known by its size and time, and not by its content.
_MAX_HASHED_BYTES = 16 << 20


def _release(module: Any) -> tuple[str, str]:
    package = sys.modules.get(str(module).partition(".")[0])
    return str(module), str(getattr(package, "__dict__", {}).get("__version__"))


def _describe(value: Any) -> Any:
    """Return what stands for an object that a pickle would only name, or None for any other."""
    if isinstance(value, types.CodeType):
        return value.co_code, value.co_consts, value.co_names, value.co_exceptiontable
    if isinstance(value, types.FunctionType):
        held = value.__closure__, value.__defaults__, value.__kwdefaults__
        if is_own(value.__globals__):
            return value.__code__, held
        return _release(value.__module__), value.__qualname__, held
    if isinstance(value, types.CellType):
        with contextlib.suppress(ValueError):  # It is empty.
            return [value.cell_contents]
        return []
    if isinstance(value, types.MethodType):
        return value.__func__, value.__self__
    if isinstance(value, types.ModuleType):
        return _release(value.__name__)
    if isinstance(value, type) and value.__module__ != "builtins":
        if not is_own(getattr(sys.modules.get(value.__module__), "__dict__", {})):
            return _release(value.__module__), value.__qualname__
        members = {name: each for name, each in vars(value).items() if name not in _BOOKKEEPING}
        return value.__qualname__, value.__bases__, members
    if isinstance(value, staticmethod | classmethod | _CACHED):
        return [value.__wrapped__]
    if isinstance(value, property | functools.cached_property):
        return [value.fget if isinstance(value, property) else value.func]
    if isinstance(value, io.IOBase) and not hasattr(value, "getvalue"):
        is_input = not value.closed and not value.writable()
        return [_hash_file(getattr(value, "name", ""))] if is_input else []
    if isinstance(value, _LOCKS):
        return []
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        # Its pickle has its address.
        data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        return str(value.dtype), tuple(value.shape), xxh3_128(data).digest()
    return None


class _Hasher(pickle.Pickler):
    """Pickles into a hash, so that equal code and values give the same in any process."""

    def __init__(self) -> None:
        self.hash, self.size = xxh3_128(), 0
        super().__init__(types.SimpleNamespace(write=self._take), 5)

    def _take(self, data: Any) -> None:
        self.hash.update(data)
        self.size += memoryview(data).nbytes

    def persistent_id(self, value: Any) -> Any:
        if type(value) in (set, frozenset):  # Their order differs between processes.
            return sorted(repr(item) if type(item) is str else _hash(item)[0] for item in value)
        return None

    def reducer_override(self, value: Any) -> Any:
        # As the state of an object, a description may refer back to the value.
        state = _describe(value)
        return NotImplemented if state is None else (object, (), [state])


def _hash(value: Any) -> tuple[str, int]:
    hasher = _Hasher()
    hasher.dump(value)
    return hasher.hash.hexdigest(), hasher.size


def fingerprint(function: Any) -> tuple[str, int] | None:
    """Return the hash and the size of all that a function can reach, or None if some is opaque.

    That is the code of the user's own functions and classes, the variables that this code names,
    the objects that those hold, and the versions of the libraries that they come from.
    """
    try:
        reach = Reach([function])
        variables = [(name, reach.modules[module][name]) for module, name in sorted(reach.used)]
        return _hash([function, variables])
    except Exception:
        return None


def _hash_file(path: Any) -> str:
    with contextlib.suppress(OSError, TypeError, ValueError):
        found = os.stat(path)
        if stat.S_ISREG(found.st_mode) and found.st_size <= _MAX_HASHED_BYTES:
            with io.FileIO(path) as file:
                return xxh3_128(file.readall()).hexdigest()
        return repr([found.st_size, found.st_mtime_ns])
    return ""


@contextlib.contextmanager
def files_read() -> Iterator[list[str]]:
    """Give a list that gets a hash of each file that the block reads with `open`, at its end.

    The user's own modules count too, if the block imports them.
    """
    paths: set[Any] = set()
    modules, original = set(sys.modules), builtins.open

    def watched(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        opened = original(file, mode, *args, **kwargs)
        if not set(mode) & set("wax+") and not isinstance(file, int):
            paths.add(os.path.abspath(os.fsdecode(file)))
        return opened

    # An audit hook would see the same, but could never be removed.
    before, hashes = io.open, list[str]()
    builtins.open = io.open = watched
    try:
        yield hashes
    finally:
        builtins.open, io.open = original, before
    for name in sys.modules.keys() - modules:
        if is_own(space := getattr(sys.modules[name], "__dict__", {})):
            paths.add(space.get("__file__") or "")
    hashes += sorted(_hash_file(p) for p in paths if not p.startswith(("/proc/", "/sys/", "/dev/")))
