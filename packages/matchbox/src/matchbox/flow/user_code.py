"""Tell the classes and methods that the user wrote from those of libraries."""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from types import FunctionType
from typing import Any

from torch import Tensor

from matchbox.errors import is_library
from matchbox.values.base import PerExample

CALL_METHODS = frozenset({"__call__", "forward", "_forward_hooks", "_forward_pre_hooks"})
CONSTRUCTORS = frozenset({"__init__", "__new__", "__post_init__"})
HEAP_TYPE = 1 << 9  # The flag of a class that a class statement made.
_MOST_FACTS = 1024
_SPECIAL: "weakref.WeakKeyDictionary[type, frozenset[str] | None]" = weakref.WeakKeyDictionary()


class Facts(dict[Any, bool]):
    """The answers of a test of classes, by key. They are dropped in time, so a class can die."""

    def __init__(self, test: Callable[[Any], bool]) -> None:
        self._test = test

    def __missing__(self, key: Any) -> bool:
        if len(self) >= _MOST_FACTS:
            self.clear()
        answer = self[key] = self._test(key)
        return answer


def _is_ordinary(kind: type) -> bool:
    is_ours = any(str(base.__module__).startswith("matchbox.") for base in kind.__mro__)
    return not is_ours and not issubclass(kind, (PerExample, Tensor, tuple, list, dict, set, deque))


# Whether a class's instances are the same object to every example, and are no containers.
IS_ORDINARY = Facts(_is_ordinary)


def is_installed(filename: str) -> bool:
    """Whether a file belongs to Python or to an installed package, and not to the user."""
    return "-packages" in filename or is_library(filename)


def is_users_class(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    filename = getattr(home, "__file__", None)
    if filename is not None:
        return not is_installed(filename)
    return bool(kind.__flags__ & HEAP_TYPE) and (
        kind.__module__ not in sys.stdlib_module_names or special_methods(kind) is not None
    )


def users_method(value: Any, name: str) -> FunctionType | None:
    """The method `name` of a value's class, if the user wrote it."""
    method = getattr(type(value), name, None)
    if type(method) is not FunctionType:
        return None
    filename = method.__code__.co_filename
    return None if is_library(filename) or filename == "<string>" else method


def special_methods(kind: type) -> frozenset[str] | None:
    """The user's dunder methods, other than constructors and `__call__`.

    None if the user wrote no method of this class at all.
    """
    if kind not in _SPECIAL:
        own = [
            name
            for base in kind.__mro__
            for name, member in vars(base).items()
            if type(member) is FunctionType and not is_installed(member.__code__.co_filename)
        ]
        special = (
            frozenset(name for name in own if name.startswith("__")) - CONSTRUCTORS - CALL_METHODS
        )
        _SPECIAL[kind] = special if own else None
    return _SPECIAL[kind]
