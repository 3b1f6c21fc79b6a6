"""The state that a compiled call reads. Rewritten code never sees it, but the guards list it."""

import contextlib
import re
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor

from matchbox import private
from matchbox.lowering.graphs import Uncompiled
from matchbox.outside.places import WHOLE
from matchbox.values.base import PerExample, leaves
from matchbox.values.columns import ATOMS

_REGISTRIES = re.compile(r"(\._(modules|parameters|buffers|\w+_hooks\w*)|\.__dict__)$")


class Reads:
    """Each source is an expression for a value, its key in its owner, and that owner's."""

    def __init__(self, sources: Iterable[tuple[str, Any, str]], globals_: Any, given: Any) -> None:
        self._globals = globals_
        self._owners: dict[Any, set[str]] = defaultdict(set)
        for name, key, owner in sources:
            self._owners[key].add(_REGISTRIES.sub("", owner))
            value = self._value(name, given)
            if issubclass(type(value), PerExample):
                raise Uncompiled("it reads a per-example value that is not among its arguments")
            if issubclass(type(value), (list, dict, deque)) and not _REGISTRIES.search(name):
                self._owners[WHOLE].add(name)

    def of(self, given: Any) -> tuple[Any, Callable[[Any, Any], bool]]:
        """For one call: a name for what it has read, and a test for an owner and a key."""

        def has_read(owner: Any, key: Any) -> bool:
            names = self._owners.get(WHOLE if isinstance(owner, (list, deque)) else key, ())
            found = (self._value(name, given) for name in names)
            return any(x is owner or getattr(x, "__dict__", None) is owner for x in found)

        function, *arguments = leaves(given)
        objects = [x for x in arguments if type(x) not in ATOMS and type(x) is not Tensor]
        return (self, id(getattr(function, "__self__", function)), *map(id, objects)), has_read

    def _value(self, name: str, given: Any) -> Any:
        with contextlib.suppress(Exception):  # Some guards are on what is absent.
            return private.guarded_value(name, self._globals, given)
        return None
