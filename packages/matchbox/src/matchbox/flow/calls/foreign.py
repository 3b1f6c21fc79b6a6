"""Calls of *foreign* code, which cannot take a batch, and so runs once for each example.

That is any compiled code of a third party, such as a tokenizer's. So is all of an installed package
that has compiled code and imports NumPy but not PyTorch, as SciPy and pandas do. The choice is made
before the call, so nothing runs twice.
"""

import array
import enum
import functools
import inspect
import sys
import time
import weakref
from importlib.machinery import EXTENSION_SUFFIXES
from types import (
    BuiltinFunctionType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import numpy as np
from torch import Tensor, nn

from matchbox import upcalls
from matchbox.diagnostics import report
from matchbox.errors import is_library, refusal
from matchbox.flow.calls.alone import call_alone, fingerprint, parts_of
from matchbox.flow.calls.tables import FIRST, IN_C, home
from matchbox.flow.containers.iterators import Stream
from matchbox.flow.containers.local import DictView
from matchbox.flow.per_group import active
from matchbox.flow.user_code import HEAP_TYPE, is_installed
from matchbox.outside import seeds
from matchbox.state.lanes import ACTIVE
from matchbox.tracking import ownership
from matchbox.values.base import PerExample, fields_of, leaves
from matchbox.values.columns import ATOMS, DECLINED
from matchbox.values.grouped import Grouped

_HANDLED = sys.stdlib_module_names | {"matchbox", "numpy", "torch", "__main__"}
# The parts of Python's own library that compute with what they are given, and have no handler.
_ALSO_FOREIGN = {"_struct", "binascii", "cmath", "difflib", "zlib"}
_SEARCH_DEPTH = 5
_RESETS = ("reset", "clear")
_REMEDY = "Put all uses of it into one function, and wrap that in matchbox.per_example."
# For each call, by the id of an object that the examples share: it, and what its methods have done.
_USES: "weakref.WeakKeyDictionary[Any, dict[int, tuple[Any, dict[str, bool]]]]"
_USES = weakref.WeakKeyDictionary()


def is_foreign_function(function: FunctionType) -> bool:
    return _is_foreign_package(home(function).partition(".")[0])


def leads_to_foreign_code(function: FunctionType) -> bool:
    """Whether a function only prepares for its package's compiled code, as Pillow's do."""
    return _imports(home(function).partition(".")[0]) is not None


def _is_foreign_package(package: str) -> bool:
    return package in _ALSO_FOREIGN or "numpy" in (_imports(package) or ())


@functools.cache
def _imports(package: str) -> set[str] | None:
    """What an installed package imports, if it has compiled code and makes no use of PyTorch."""
    loaded = [x for name, x in sys.modules.copy().items() if name.partition(".")[0] == package]
    files = [] if package in _HANDLED else [str(_names(x).get("__file__")) for x in loaded]
    if not any(file.endswith(tuple(EXTENSION_SUFFIXES)) and is_installed(file) for file in files):
        return None
    values = [value for module in loaded for value in list(_names(module).values())]
    imported = {str(_names(value).get("__name__")).partition(".")[0] for value in values}
    uses_torch = "torch" in imported or any(x is Tensor or x is nn.Module for x in values)
    return None if uses_torch else imported


def _names(module: Any) -> dict[str, Any]:
    """A module's variables, without waking one that loads lazily. Other objects have none."""
    is_module = issubclass(type(module), ModuleType)
    return object.__getattribute__(module, "__dict__") if is_module else {}


def _is_foreign(func: Any) -> bool:
    """For any callable but a Python function."""
    kind = type(func)
    if kind is MethodType:
        return type(func.__func__) is not FunctionType and _is_foreign(func.__func__)
    if issubclass(kind, type):
        if issubclass(func, (BaseException, enum.Enum)):
            return False
        package = str(func.__module__).partition(".")[0]
        return _is_foreign_package(package) or _is_compiled(func, "__new__", "__init__")
    if issubclass(kind, BuiltinFunctionType) and func.__module__ is not None:
        return _is_third_party(func.__module__)
    if issubclass(kind, BuiltinFunctionType):  # It may have been reached by `super()`.
        owner = func.__self__ if isinstance(func.__self__, type) else type(func.__self__)
        return any(_is_compiled(base, func.__name__) for base in owner.__mro__[:-1])
    if kind in (MethodDescriptorType, MethodWrapperType, WrapperDescriptorType):
        return _is_compiled(func.__objclass__, func.__name__)
    # A proxy shows the class of a function, to which it only passes the call on.
    return _is_compiled(kind, "__call__") and func.__class__ is kind


def _is_compiled(kind: type, *names: str) -> bool:
    """Whether a class has one of these methods from a third party's compiled code."""
    for base in kind.__mro__:
        if members := [vars(base)[name] for name in names if name in vars(base)]:
            if any(type(getattr(x, "__func__", x)) is FunctionType for x in members):
                return False
            if base.__module__ == "builtins":  # Also of a class in Rust that names no module.
                return bool(base.__flags__ & HEAP_TYPE)
            return _is_third_party(str(base.__module__))
    return False


def _is_third_party(module: str) -> bool:
    package = module.partition(".")[0]
    return package not in _HANDLED or package in _ALSO_FOREIGN


@FIRST.instance(object, when=_is_foreign)
def _call_native(func: Any, /, *args: Any, **kwargs: Any) -> Any:
    # An instance may take on a state later, so each example makes its own.
    makes_object = isinstance(func, type) and not hasattr(func, "__exit__")
    owner = getattr(func, "__self__", None) if hasattr(type(func), "__self__") else None
    is_method = not isinstance(func, BuiltinFunctionType) or func.__module__ is None
    return _call(func, owner if is_method else None, args, kwargs, makes_object)


@IN_C.function(bytes, array.array)
def _make_buffer(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _call(kind, None, args, kwargs) if reaches_batch([*args]) else DECLINED


def call_python(function: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    """The stand-in for a Python function in a foreign package."""
    owner = args[0] if args and function.__code__.co_varnames[:1] == ("self",) else None
    inner = inspect.unwrap(function)  # The package may only have lent a decorator.
    is_foreign = type(inner) is not FunctionType or is_foreign_function(inner)
    # It may draw, or make an object with a state. But after a seed, all examples draw the same.
    scope = ownership.current()
    always = scope is not None and not any(map(seeds.is_seeded, scope.seeded))
    if is_foreign and (result := _call(function, owner, args, kwargs, always)) is not DECLINED:
        return result
    own = function if is_library(function.__code__.co_filename) else upcalls.rewritten(function)
    return own(*args, **kwargs)


def _call(func: Any, owner: Any, args: Any, kwargs: Any, always: bool = False) -> Any:
    """Unless `always`, it declines a call that is the same for several examples."""
    if (lanes := ACTIVE.get()) is None:
        return DECLINED
    given = [*args, *kwargs.values()]
    differs = reaches_batch([func, *given])
    watch = _Watch(getattr(func, "__name__", type(func).__name__), owner, given, differs)
    if not (differs or always or lanes.count == 1):
        return DECLINED
    start = time.perf_counter()
    watch.start()
    result = call_alone(func, args, kwargs, watch.after_example)
    watch.finish()
    if differs and lanes.count > 1:
        report.record(watch.name, "it cannot take a batch", time.perf_counter() - start)
    return result if differs else _as_one(result)


def _as_one(result: Any) -> Any:
    """One array in place of equal ones, so that a window or a filter stays a plain tensor."""
    arrays = result._column(active()) if type(result) is Grouped else None
    if not arrays or any(type(x) is not np.ndarray or x.dtype.hasobject for x in arrays):
        return result
    if len({(x.dtype, x.strides, fingerprint(x)) for x in arrays}) > 1:
        return result
    if any(ownership.makers(x) is None for x in arrays):  # They are views of an older one.
        return result
    ownership.note_object(one := arrays[0].copy("K"))
    return one


def reaches_batch(values: list[Any], depth: int = _SEARCH_DEPTH) -> bool:
    """Whether a function that is given these could find a per-example value."""
    for value in () if ATOMS.issuperset(map(type, values)) else values:
        if issubclass(type(value), (PerExample, Stream)):
            return True
        parts = list(upcalls.call(list, value)) if type(value) is DictView else parts_of(value)
        if depth and reaches_batch(parts, depth - 1):
            return True
    return False


class _Watch:
    """Refuses a call that leaves an example's data where the others, or its next call, would look.

    In a loop, an example is done with `model.fit(x)` and `model.predict(x)` before the next starts.
    """

    def __init__(self, name: str, owner: Any, given: list[Any], differs: bool) -> None:
        self.name, self._owner, self._given = name, None, given
        self._memory: list[tuple[Any, Any]] = []
        self._has_data = differs or any(isinstance(x, (Tensor, np.ndarray)) for x in given)
        if owner is None or isinstance(owner, type) or not _is_shared(owner):
            return
        uses = _USES.setdefault(ownership.current(), {})
        self._owner, self._uses = uses.setdefault(id(owner), (owner, {}))
        for other, has_stored in self._uses.items():
            if other != name and (has_stored or (self._has_data and other.startswith(_RESETS))):
                raise self._refusal(f"call {other}() and then {name}() on")
        if name.startswith(_RESETS):  # Then it has a state, even if none can be seen.
            self._uses.setdefault(name, False)
        if self._has_data and ownership.makers(owner) is not None and not _can_copy(owner):
            raise self._refusal(f"call {name}() with different values on")

    def _refusal(self, action: str) -> Exception:
        kind = type(self._owner).__name__
        return refusal(f"The examples {action} one {kind}, which they share. {_REMEDY}")

    def _fields(self) -> dict[str, Any]:
        is_copied = ownership.makers(self._owner) is not None
        return {} if is_copied else dict(fields_of(self._owner) or {})

    def start(self) -> None:
        scope = ownership.current()
        for x in leaves(self._given) if active().total > 1 else ():
            is_outer = type(x) is Tensor and scope is not None and not scope.made(x)
            if is_outer or (type(x) is np.ndarray and ownership.makers(x) is None):
                self._memory.append((x, fingerprint(x)))
        self._before = {} if self._owner is None else self._fields()

    def after_example(self, result: Any) -> None:
        if self._owner is None:
            return
        before, self._before = self._before, self._fields()
        if self.name in self._uses and self._has_data:  # A first call may fill a cache.
            for key, now in self._before.items():
                old = before.get(key, now)
                if now is not old and not (type(now) is type(old) in ATOMS and now == old):
                    raise self._refusal(f"call {self.name}(), which changes .{key}, on")
        # A method that returns nothing, or its object, was called for its effect.
        has_stored = self._has_data and (result is None or result is self._owner)
        if has_stored and not _can_copy(self._owner):  # Even an attribute could show it.
            raise self._refusal(f"store different values with {self.name}() in")
        self._uses[self.name] = self._uses.get(self.name, False) or has_stored

    def finish(self) -> None:
        if any(fingerprint(x) != before for x, before in self._memory):
            raise refusal(
                f"{self.name}() writes to an array or a tensor that the examples share. Make that "
                "one under @matchbox.batch, as with np.empty or torch.empty."
            )


def _is_shared(owner: Any) -> bool:
    makers = ownership.makers(owner)
    is_own = isinstance(owner, PerExample) or (makers is not None and makers.count == 1)
    return active().total > 1 and not is_own


def _can_copy(owner: Any) -> bool:
    """Whether all of an object's state lies in its attributes."""
    compiled = (_is_compiled(base, "__new__", "__init__") for base in type(owner).__mro__)
    return fields_of(owner) is not None and not any(compiled)
