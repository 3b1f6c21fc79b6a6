"""What the user's code can reach: its objects, and the variables of its own modules and classes."""

import functools
import gc
import itertools
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Iterable
from typing import Any

from granular.introspection import bytecode

ATOMS = frozenset({int, float, bool, complex, str, bytes, type(None), range, object})
LOOK = 512  # The first so many items of a container stand for the rest, which may be a dataset.
_OURS = ("granular", "granular_codecs", "bagfile", "matchbox")
_CONTAINERS = (list, tuple, set, frozenset, deque)


def is_installed(file: str) -> bool:
    """Say whether a file belongs to an installed package."""
    return "site-packages" in file or "dist-packages" in file


@functools.cache
def _is_own_file(file: str) -> bool:
    return not is_installed(file) and not file.startswith(sysconfig.get_path("stdlib"))


def is_own(space: Any) -> bool:
    """Say whether a module's variables are those of the user's program, and not of a library."""
    name = space.get("__name__", "__main__")
    if not isinstance(name, str) or name.partition(".")[0] in _OURS:
        return False
    file = space.get("__file__") or next(iter(space.get("__path__") or ()), None)
    return name not in sys.stdlib_module_names if file is None else _is_own_file(str(file))


class Reach:
    """A walk from some objects, which follows the user's code by the names that it mentions."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.objects: dict[int, Any] = {}  # All that was reached, by id.
        self.modules: dict[str, dict[str, Any]] = {}  # The variables of the user's own modules.
        self.used: set[tuple[str, str]] = set()  # Which of them the code mentions.
        self.code: list[Any] = []  # The user's own functions and classes.
        self.bodies: list[types.CodeType] = []  # The code of those functions.
        self.names: set[str] = set()  # The names and strings in that code.
        self._opened: list[dict[str, Any]] = []  # Modules that any code may take attributes of.
        self._todo = list(roots)
        while self._todo:
            while self._todo:
                value = self._todo.pop()
                if type(value) not in ATOMS and id(value) not in self.objects:
                    self.objects[id(value)] = value
                    self._visit(value)
            for space in self._opened:
                self._use(space, sorted(self.names))

    def _visit(self, value: Any) -> None:
        kind, todo = type(value), self._todo
        if kind is dict:
            todo.extend(list(itertools.islice(value.values(), LOOK)))
        elif kind in _CONTAINERS:
            todo.extend(list(itertools.islice(value, LOOK)))
        elif kind is types.FunctionType:
            todo += value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)
            if is_own(value.__globals__):
                self.code.append(value)
                self._read(value.__code__, value.__globals__)
        elif issubclass(kind, types.ModuleType):
            if is_own(space := object.__getattribute__(value, "__dict__")):
                self._opened.append(space)
        elif issubclass(kind, type):
            if is_own(getattr(sys.modules.get(value.__module__), "__dict__", {})):
                self.code.append(value)
                todo += *vars(value).values(), *value.__bases__
        elif str(kind.__module__).partition(".")[0] != "logging" and kind is not types.FrameType:
            # Unlike attributes, these include what compiled objects hold, and run no code.
            held = gc.get_referents(value)[:LOOK]
            todo += kind, *(x for x in held if type(x) is not dict or "__builtins__" not in x)

    def _read(self, code: types.CodeType, space: dict[str, Any]) -> None:
        self.bodies.append(code)
        texts = [constant for constant in code.co_consts if isinstance(constant, str)]
        self.names.update(code.co_names, texts)  # Text may be a name for getattr.
        self._use(space, [*code.co_names, *texts * ("globals" in code.co_names)])
        imported = texts if "import_module" in code.co_names else []
        self._todo += map(sys.modules.get, [*imported, *bytecode.imports(code, space)])
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._read(constant, space)

    def _use(self, space: dict[str, Any], names: Iterable[str]) -> None:
        module = space.get("__name__", "__main__")
        self.modules[module] = space
        for name in names:
            if name in space and not name.startswith("__"):
                self.used.add((module, name))
                if type(space[name]) not in ATOMS and id(space[name]) not in self.objects:
                    self._todo.append(space[name])
