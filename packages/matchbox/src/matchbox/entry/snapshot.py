"""A copy of all that a call of a module may change, so that the call can be undone."""

import operator
import random
from collections import deque
from types import BuiltinMethodType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from matchbox import private
from matchbox.flow.effects import slots
from matchbox.flow.effects.reachable import Reachable
from matchbox.masked import MaskedBatch
from matchbox.outside import caches, journal, seeds
from matchbox.values.base import PerExample, fields_of

_CONTAINERS = (list, dict, set, deque)
_MANY = 1000  # The items of a longer container, such as a dataset, are not looked into.
_SEEDING = frozenset({"manual_seed", "Generator", "default_rng", "Random", "RandomState"})


class Snapshot:
    """A module, its arguments, and what their attributes and code lead to."""

    def __init__(self, module: nn.Module, given: list[Any]) -> None:
        self._module, self._reachable = module, Reachable([module, *given])
        stored = [
            at for at in self._reachable.slots(stored=True) if not isinstance(at[0], nn.Module)
        ]
        self._slots = [(holder, key, slots.get(holder, key)) for holder, key in stored]
        self._journal = (record := journal.current()) and record.bookmark()
        self._containers: dict[int, tuple[Any, Any]] = {}
        self._tensors: list[tuple[Tensor, Any]] = []
        self.generators = list(seeds.shared())
        with private.unobserved():
            self._walk([module, *given, *self._reachable.values()])
            buffers = [x for x in module.buffers() if _is_ordinary(x)]
            self._buffers = {id(x): (x, x.detach().clone()) for x in buffers}
            self._states = [(x, seeds.save(x)) for x in (*self.generators, *seeds.pytorchs())]

    def _walk(self, waiting: list[Any]) -> None:
        seen: dict[int, Any] = {}
        while waiting:
            value = waiting.pop()
            kind = type(value)
            if id(value) in seen:
                continue
            seen[id(value)] = value
            if issubclass(kind, Tensor):
                self._tensors += () if is_lazy(value) else [(value, _stamp(value))]
            elif issubclass(kind, seeds.FOREIGN):
                if kind is not random.SystemRandom:
                    self.generators.append(value)
            elif kind in (MethodType, BuiltinMethodType):
                waiting.append(value.__self__)
            elif issubclass(kind, nn.Module):  # A lazy one stays as its first input has made it.
                waiting += () if private.is_lazy(value) else [vars(value)]
            elif issubclass(kind, (tuple, *_CONTAINERS)) and not issubclass(kind, PerExample):
                items = dict(value.items()) if isinstance(value, dict) else list(value)
                if not isinstance(value, tuple):
                    self._containers[id(value)] = value, items
                if len(items) <= _MANY:
                    waiting += items.values() if isinstance(items, dict) else items
            elif not issubclass(kind, PerExample) and type(fields := fields_of(value)) is dict:
                waiting.append(fields)

    def may_seed(self) -> bool:
        return not self._reachable.loads.isdisjoint(_SEEDING)

    def has_filled_a_dict(self) -> bool:
        """Whether the module has put a table into a dict of its own, as into a cache."""
        own = [x for x in vars(self._module).values() if isinstance(x, dict)]
        pairs = [self._containers.get(id(x), (x, {})) for x in own]
        added = [
            value
            for now, before in pairs
            if not private.is_registry(self._module, now)
            for key, value in now.items()
            if before.get(key) is not value
        ]
        return self._reachable.has("looks_up") and any(map(caches.is_table, added))

    def restore(self) -> bool:
        """Undo what has happened since, unless a write to a tensor rules that out."""
        with private.unobserved():
            own = [(x, old) for x, old in self._tensors if id(x) not in self._buffers]
            if any(
                x._rows is not old if type(x) is MaskedBatch else _stamp(x) != old for x, old in own
            ):
                return False
            if self._journal:
                self._journal()
            for buffer, old in self._buffers.values():
                if buffer.shape != old.shape:
                    buffer.data = old.clone()
                elif not buffer.equal(old):
                    buffer.data.copy_(old)
            for generator, state in self._states:
                seeds.load(generator, state)
        for holder, key, old in self._slots:
            if slots.get(holder, key) is not old:
                slots.put(holder, key, old)
        for container, items in self._containers.values():
            if not _holds(container, items):
                container.clear()
                fill = getattr(container, "extend", None) or container.update
                fill(items)
        return True


def _is_ordinary(x: Tensor) -> bool:
    return type(x) is Tensor and x.layout is torch.strided and not x.is_meta


def _stamp(x: Tensor) -> Any:
    if type(x) is MaskedBatch:
        return x._rows
    return private.version(x) if type(x) in (Tensor, nn.Parameter) else None


def _holds(container: Any, items: Any) -> bool:
    now, then = ([*x, *x.values()] if isinstance(x, dict) else list(x) for x in (container, items))
    return len(now) == len(then) and all(map(operator.is_, now, then))
