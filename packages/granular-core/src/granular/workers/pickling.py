"""Pickling for worker processes, which cannot import all that their parent has loaded."""

import contextlib
import importlib
import io
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

import cloudpickle

from granular.introspection import generators, module_variables
from granular.introspection.reachable import Reach, is_installed
from granular.workers.messages import PortableError

_lock = threading.RLock()  # cloudpickle's list of modules to send by value is global.
_sent: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def _importable(name: str) -> bool:
    """Say whether a fresh interpreter with our `sys.path` would find this loaded module."""
    file = getattr(sys.modules.get(name), "__file__", None)
    if not isinstance(file, str) or not file.endswith(".py"):
        return True  # Compiled or made by other code, so there is no sending it by value.
    parts, path, spec = name.split("."), None, None
    for depth in range(1, len(parts) + 1):
        # Not importlib.util.find_spec, which answers from sys.modules.
        specs = (_find(finder, ".".join(parts[:depth]), path) for finder in sys.meta_path)
        spec = next(filter(None, specs), None)
        if spec is None:
            # An importable package may put its own submodules into sys.modules.
            return depth > 1 and is_installed(file)
        path = list(spec.submodule_search_locations or ())
    return spec is not None and (spec.origin in (file, "frozen") or is_installed(file))


def _find(finder: Any, name: str, path: list[str] | None) -> Any:
    try:
        return finder.find_spec(name, path)
    except (AttributeError, ImportError, KeyError):
        return None


def _global_generator(name: str) -> Any:
    if name == "torch":
        importlib.import_module(name)
    return generators.global_ones()[name]


class _ToWorker(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=5)
        self.seen = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        self.registered: list[types.ModuleType] = []
        self.classes: dict[int, type] = {}
        self.generators = {id(each): name for name, each in generators.global_ones().items()}

    def reducer_override(self, obj: Any) -> Any:
        # After `from random import random`, a copy of the global generator would go unseeded.
        if id(obj) in self.generators:
            return _global_generator, (self.generators[id(obj)],)
        if (mapped := module_variables.reduce_mapped_array(obj)) is not NotImplemented:
            return mapped
        name = None
        if isinstance(obj, type | types.FunctionType):
            name = obj.__module__
        elif isinstance(obj, types.ModuleType):
            name = obj.__name__
        if isinstance(name, str) and name not in self.seen:
            self.seen.add(name)
            if not _importable(name):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                self.registered.append(sys.modules[name])
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented:
            self.classes[id(obj)] = _sent[id(obj)] = obj
        return reduced


def dump_for_worker(value: Any, code: list[Any], large: list[Any]) -> bytes:
    """Pickle the variables that `code` uses, a value, and a dict of the classes that went by value.

    Code from modules that a worker could not import, such as pytest's test files, goes by value
    like that of `__main__`. Read all three pickles with one unpickler. Large variables are added to
    `large` instead, for a worker to ask for.
    """
    file = io.BytesIO()
    with _lock:
        pickler = _ToWorker(file)
        try:
            pickler.dump(module_variables.collect(Reach(code), _importable, large))
            pickler.dump(value)
            pickler.dump(dict(pickler.classes))
        finally:
            for module in pickler.registered:
                cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue()


def _original(token: int) -> type:
    return _sent[token]


def _rebuild_error(text: str, pickled: bytes, cause: bytes) -> BaseException:
    error: BaseException = RuntimeError(text)
    with contextlib.suppress(Exception):
        error = pickle.loads(pickled)
    with contextlib.suppress(Exception):
        error.__cause__ = pickle.loads(cause)
    return error


class _ToParent(cloudpickle.Pickler):  # type: ignore[misc]
    classes: dict[int, type]  # Those that came by value, by their ids in the parent.
    tokens: dict[int, int]  # From their ids here to those.

    def _attempt(self, value: Any) -> bytes:
        try:
            return dump_for_parent(value, self.classes)
        except Exception:
            return b""

    def reducer_override(self, obj: Any) -> Any:
        if type(obj) is PortableError:
            (error,) = obj.args
            text = f"{type(error).__name__}: {error}"
            return _rebuild_error, (text, self._attempt(error), self._attempt(error.__cause__))
        # Sent back by value, a class would overwrite the methods of the parent's own.
        if isinstance(obj, type) and id(obj) in self.tokens:
            return _original, (self.tokens[id(obj)],)
        return super().reducer_override(obj)


def dump_for_parent(
    value: Any, classes: dict[int, type], buffers: Callable[[Any], None] | None = None
) -> bytes:
    """Pickle a worker's answer, handing the memory of arrays to `buffers` if given."""
    file = io.BytesIO()
    pickler = _ToParent(file, protocol=5, buffer_callback=buffers)
    pickler.classes, pickler.tokens = classes, {id(cls): token for token, cls in classes.items()}
    pickler.dump(value)
    return file.getvalue()
