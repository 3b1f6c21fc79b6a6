"""What a piece of ordinary Python can reach by name, and may do. It reads bytecode."""

import dis
import functools
import gc
import sys
import weakref
from collections import deque
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

from matchbox.errors import is_library
from matchbox.flow import ledger
from matchbox.flow.ledger import Author
from matchbox.values.base import PerExample
from matchbox.values.grouped import Grouped

MUTATORS = frozenset(
    """append appendleft extend extendleft insert pop popleft popitem remove discard clear add
    update setdefault sort reverse rotate fill subtract move_to_end difference_update
    intersection_update symmetric_difference_update __setitem__ __delitem__""".split()  # noqa: SIM905
)
_EDITORS = MUTATORS | {"heappush", "heappop", "insort", "shuffle", "setitem"}
_ITEM_STORES = {"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"}
_ANY_NAME = {"setattr", "delattr", "__setattr__", "__dict__", "vars", "register_buffer"}
_TYPE_TESTS = {"isinstance", "type", "is_tensor", "__class__"}
_ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range, CodeType})
_CALLS = frozenset({"__call__", "forward", "_forward_hooks", "_forward_pre_hooks"})
_MAKING = frozenset({"__init__", "__new__", "__post_init__"})
_CHILDREN = {"modules", "children", "named_modules", "named_children", "apply"}
_HEAP = 1 << 9  # The flag of a class that a class statement made.
_MANY = 1000  # The items of a longer container, such as a vocabulary, are not looked into.
_WRAPPERS = (staticmethod, classmethod, MethodType, property, functools.partial)
_SPECIAL: "weakref.WeakKeyDictionary[type, frozenset[str] | None]" = weakref.WeakKeyDictionary()


def _is_foreign(filename: str) -> bool:
    """Installed code is not followed. By name, one class of a large package leads to all of it."""
    return "-packages" in filename or is_library(filename)


class Facts(NamedTuple):
    """About a function's code, with that of the functions inside it."""

    loads: frozenset[str]  # Attributes and globals.
    stores: frozenset[str]
    edits: bool  # Whether it may change a container.
    tests_types: bool
    looks_up: bool  # Whether it asks if a key is there, as for a cache.


@functools.lru_cache(maxsize=1024)
def facts(code: CodeType) -> Facts:
    ops = list(dis.get_instructions(code))
    inner = [facts(own) for own in code.co_consts if type(own) is CodeType]
    named = [op for op in ops if op.opcode in dis.hasname]
    loads = {op.argval for op in named if op.opname.startswith("LOAD")}
    if not loads.isdisjoint(("getattr", "hasattr")):
        loads |= {own for own in code.co_consts if type(own) is str}
    stores = {op.argval for op in named if op.opname.startswith(("STORE", "DELETE"))}
    kinds = {op.opname for op in ops}
    in_place = any(op.opname == "BINARY_OP" and op.argrepr.endswith("=") for op in ops)
    return Facts(
        frozenset(loads.union(*(own.loads for own in inner))),
        frozenset(stores.union(*(own.stores for own in inner))),
        bool(in_place or kinds & _ITEM_STORES or loads & _EDITORS) or any(x.edits for x in inner),
        bool("MATCH_CLASS" in kinds or loads & _TYPE_TESTS) or any(x.tests_types for x in inner),
        bool("CONTAINS_OP" in kinds or loads & {"get", "setdefault", "KeyError"}),
    )


def special_methods(kind: type) -> frozenset[str] | None:
    """The user's methods that Python calls with no name in sight. None if the class has no code."""
    if kind not in _SPECIAL:
        own = [
            name
            for base in kind.__mro__
            for name, member in vars(base).items()
            if type(member) is FunctionType and not _is_foreign(member.__code__.co_filename)
        ]
        special = frozenset(name for name in own if name.startswith("__")) - _MAKING - _CALLS
        _SPECIAL[kind] = special if own else None
    return _SPECIAL[kind]


class Reach:
    """All that some values lead to, through the names in the functions among them.

    `inert` is an object whose methods may run, but which is not itself called.
    """

    def __init__(self, roots: Iterable[Any], inert: Any = None) -> None:
        self.codes: dict[CodeType, Facts] = {}
        self.loads: set[str] = set()
        self.stores: set[str] = set()
        self.objects: list[Any] = []
        self.classes: dict[int, type] = {}  # Of the objects. They hold attributes too.
        self.cells: list[CellType] = []
        self.containers: list[Any] = []
        self.variables: list[tuple[dict[str, Any], Facts]] = []  # Globals, and who uses them.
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
            self.owned |= ledger.makers(value) is not None
            return [ledger.get(value, "cell_contents")]
        if kind is GeneratorType or issubclass(kind, _WRAPPERS):
            return gc.get_referents(value)
        if kind is Grouped:
            return [own for _, own in value._groups]
        tracked, container = _is_tracked(kind), ledger.container_of(value)
        self.owned |= tracked
        self.containers += [] if container is None else [container]
        items = value if tracked or issubclass(kind, tuple) else container
        sized = not issubclass(kind, PerExample) and isinstance(
            items, (tuple, list, dict, set, deque)
        )
        if not sized or len(items) > _MANY:
            items = ()
        if kind is ModuleType and _is_foreign(getattr(value, "__file__", None) or "<frozen"):
            return ()
        ours = kind.__module__.startswith("matchbox.")
        if not ours and not tracked and (kind.__flags__ & _HEAP or kind.__dictoffset__):
            self.objects.append(value)
            self.owned |= ledger.makers(value) is not None
        return list(dict.values(items) if isinstance(items, dict) else items)

    def _enter(self, function: FunctionType) -> list[Any]:
        code = function.__code__
        if _is_foreign(code.co_filename):
            return [function.__dict__.get("__wrapped__")]
        own = self.codes[code] = facts(code)
        self.loads |= own.loads
        self.stores |= own.stores
        self.variables.append((function.__globals__, own))
        named = map(function.__globals__.get, own.loads)
        return [*named, *(function.__closure__ or ()), *(function.__defaults__ or ())]

    def _members(self, value: Any, called: bool) -> list[Any]:
        kind = value if isinstance(value, type) else type(value)
        names = self.loads | self.stores | (special_methods(kind) or set())
        names |= _MAKING if kind is value else _CALLS if called else set()
        classes = [base for base in kind.__mro__ if _is_users(base)]
        found = []
        for table in (*ledger.tables(value), *map(vars, classes)):
            found += [table[name] for name in table.keys() & names]
        if not ledger.tables(value):
            found += [ledger.get(value, name) for name in names]
        if isinstance(value, nn.Module) and (self.loads & _CHILDREN or (called and not classes)):
            found += value.children()
        self.classes |= {id(base): base for base in classes}
        return found

    def values(self) -> list[Any]:
        return list(self._seen.values())

    def has(self, fact: str) -> bool:
        return any(getattr(own, fact) for own in self.codes.values())

    def authors(self) -> set[Author]:
        return {ledger.author(code) for code, own in self.codes.items() if own.edits}

    def slots(self, stored: bool) -> list[tuple[Any, Any]]:
        """The variables and attributes that the code may assign, or else those that it reads."""
        names = self.stores if stored else self.loads
        found: list[tuple[Any, Any]] = [(cell, "cell_contents") for cell in self.cells]
        for variables, own in self.variables:
            found += [(variables, (name,)) for name in (own.stores if stored else own.loads)]
        for holder in {**self.classes, **{id(x): x for x in self.objects}}.values():
            own_tables = ledger.tables(holder)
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
        return [(x, name) for x in holders for table in ledger.tables(x) for name in table]


def _is_tracked(kind: type) -> bool:
    return issubclass(kind, (list, dict, set, deque)) and hasattr(kind, "_kind")


def _is_users(kind: type) -> bool:
    home = sys.modules.get(kind.__module__)
    filename = getattr(home, "__file__", None)
    if filename is not None:
        return not _is_foreign(filename)
    return bool(kind.__flags__ & _HEAP) and (
        kind.__module__ not in sys.stdlib_module_names or special_methods(kind) is not None
    )
