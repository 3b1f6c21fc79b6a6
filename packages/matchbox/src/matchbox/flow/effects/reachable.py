"""Find the objects and variables that code which is not rewritten may read or change."""

import functools
import gc
from collections import deque
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

from torch import Tensor, nn

from matchbox.flow import bytecode
from matchbox.flow.effects import changes, slots
from matchbox.flow.effects.changes import Author
from matchbox.flow.user_code import (
    CALL_METHODS,
    CONSTRUCTORS,
    HEAP_TYPE,
    is_installed,
    is_users_class,
    special_methods,
)
from matchbox.values.base import PerExample
from matchbox.values.grouped import Grouped

_ANY_NAME = {"setattr", "delattr", "__setattr__", "__dict__", "vars", "register_buffer"}
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, CodeType})
_CHILDREN = {"modules", "children", "named_modules", "named_children", "apply"}
_MANY = 1000  # The items of a longer container, such as a vocabulary, are not looked into.
_WRAPPERS = (staticmethod, classmethod, MethodType, property, functools.partial)


class Reachable:
    """All that some values lead to, through the names in the functions among them.

    `inert` is an object whose methods may run, but which is not itself called. Installed code is
    not followed, since by name one class of a large package leads to all of it.
    """

    def __init__(self, roots: Iterable[Any], inert: Any = None) -> None:
        self.codes: dict[CodeType, bytecode.Facts] = {}
        self.loads: set[str] = set()
        self.stores: set[str] = set()
        self.objects: list[Any] = []
        self.classes: dict[int, type] = {}  # Of the objects. They hold attributes too.
        self.cells: list[CellType] = []
        self.containers: list[Any] = []
        self.variables: list[tuple[dict[str, Any], bytecode.Facts]] = []  # Globals, and a user.
        self.owned = False  # Whether it reaches something that this call made and can change.
        self._seen: dict[int, Any] = {}
        waiting, asked = list(roots), dict[int, int]()
        while waiting:
            while waiting:
                waiting += self._visit(waiting.pop())
            for value in self.objects:  # Again whenever new code has brought new names.
                if asked.get(id(value)) != len(self.loads) + len(self.stores):
                    asked[id(value)] = len(self.loads) + len(self.stores)
                    waiting += self._members(value, value is not inert)

    def _visit(self, value: Any) -> Iterable[Any]:
        kind = type(value)
        if kind in _ATOMS or id(value) in self._seen or issubclass(kind, Tensor):
            return ()
        self._seen[id(value)] = value
        if kind is FunctionType:
            return self._enter(value)
        if kind is CellType:
            self.cells.append(value)
            self.owned |= slots.makers(value) is not None
            return [slots.get(value, "cell_contents")]
        if kind is GeneratorType or issubclass(kind, _WRAPPERS):
            return gc.get_referents(value)
        if kind is Grouped:
            return [own for _, own in value._groups]
        tracked, container = _is_tracked(kind), slots.container_of(value)
        self.owned |= tracked
        if container is not None:
            self.containers.append(container)
        items = value if tracked or issubclass(kind, tuple) else container
        sized = isinstance(items, (tuple, list, dict, set, deque))
        if issubclass(kind, PerExample) or not sized or len(items) > _MANY:
            items = ()
        if kind is ModuleType and is_installed(getattr(value, "__file__", None) or "<frozen"):
            return ()
        ours = kind.__module__.startswith("matchbox.")
        if not ours and not tracked and (kind.__flags__ & HEAP_TYPE or kind.__dictoffset__):
            self.objects.append(value)
            self.owned |= slots.makers(value) is not None
        return list(dict.values(items) if isinstance(items, dict) else items)

    def _enter(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        if is_installed(code.co_filename):
            return [function.__dict__.get("__wrapped__")]
        own = self.codes[code] = bytecode.facts(code)
        self.loads |= own.loads
        self.stores |= own.stores
        self.variables.append((function.__globals__, own))
        named = map(function.__globals__.get, own.loads)
        return [*named, *(function.__closure__ or ()), *(function.__defaults__ or ())]

    def _members(self, value: Any, called: bool) -> list[Any]:
        kind = value if isinstance(value, type) else type(value)
        names = self.loads | self.stores | (special_methods(kind) or set())
        names |= CONSTRUCTORS if kind is value else CALL_METHODS if called else set()
        classes = [base for base in kind.__mro__ if is_users_class(base)]
        found = []
        for table in (*slots.attribute_dicts(value), *map(vars, classes)):
            found += [table[name] for name in table.keys() & names]
        if not slots.attribute_dicts(value):
            found += [slots.get(value, name) for name in names]
        if isinstance(value, nn.Module) and (self.loads & _CHILDREN or (called and not classes)):
            found += value.children()
        self.classes |= {id(base): base for base in classes}
        return found

    def values(self) -> list[Any]:
        return list(self._seen.values())

    def has(self, fact: str) -> bool:
        """Whether a field of `bytecode.Facts` is true of any function that was reached."""
        return any(getattr(own, fact) for own in self.codes.values())

    def authors(self) -> set[Author]:
        """The functions that may change a container."""
        return {changes.author(code) for code, own in self.codes.items() if own.edits}

    def slots(self, stored: bool) -> list[tuple[Any, Any]]:
        """The variables and attributes that the code may assign, or else those that it reads."""
        names = self.stores if stored else self.loads
        found: list[tuple[Any, Any]] = [(cell, "cell_contents") for cell in self.cells]
        for variables, own in self.variables:
            found += [(variables, (name,)) for name in (own.stores if stored else own.loads)]
        for holder in {**self.classes, **{id(x): x for x in self.objects}}.values():
            own_tables = slots.attribute_dicts(holder)
            if stored or not own_tables:
                found += [(holder, name) for name in names]
            else:
                found += [(holder, name) for table in own_tables for name in table.keys() & names]
        return found

    def every_slot(self) -> list[tuple[Any, str]]:
        """All attributes, if the code can assign one without naming it."""
        if self.loads.isdisjoint(_ANY_NAME):
            return []
        holders = (*self.classes.values(), *self.objects)
        return [(x, name) for x in holders for table in slots.attribute_dicts(x) for name in table]


def _is_tracked(kind: type) -> bool:
    return issubclass(kind, (list, dict, set, deque)) and hasattr(kind, "_kind")
