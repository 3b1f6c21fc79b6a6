"""Give each example its own copy of what a finished call has made for all of them."""

import copy
from collections import deque
from types import MemberDescriptorType
from typing import Any

from torch import Tensor, nn

from matchbox.errors import BatchError
from matchbox.flow.containers.iterators import Stream
from matchbox.flow.containers.local import LocalContainer, plain_copy
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import Lanes
from matchbox.tracking.ownership import Scope, private_objects
from matchbox.values.base import PerExample, differs, fields_of, find, rebuild, unpack
from matchbox.values.columns import ATOMS
from matchbox.values.lists import LocalList


class Separator:
    """Unpacks each per-example value once, however many examples and places hold it."""

    def __init__(self, scope: Scope, lanes: Lanes, arguments: list[Any]) -> None:
        self._scope, self._lanes = scope, lanes
        self._columns: dict[int, tuple[Any, dict[int, Any]]] = {}
        # By id and lane, so that two names for one value still are. The original keeps its id.
        self._copies: dict[tuple[int, int], tuple[Any, Any]] = {}
        self._unfilled: list[Any] = []
        # A call looks through its arguments before it writes to one, so the walk is seldom needed.
        self._given = {} if scope.given else private_objects(arguments)

    def own(self, value: Any, lane: int) -> Any:
        """A value as the loop would have it for one example."""
        result = self._convert(value, lane)
        while self._unfilled:  # Not by recursion, since a linked list may be long.
            self._fill(self._unfilled.pop(), lane)
        return result

    def settle_examples(self) -> None:
        """Replace the batches that the call has left in the examples, as by `node.state = h`."""
        for holder, lanes in self._given.values():
            fields: Any = holder if isinstance(holder, (dict, list, deque)) else fields_of(holder)
            if fields is None:
                continue
            for key, item in list(fields.items() if type(fields) is dict else enumerate(fields)):
                if type(item) in ATOMS or id(item) in self._given:
                    continue
                is_made = _is_local(item) or id(item) in self._scope.objects
                if is_made or find(item) is not None:
                    fields[key] = self.own(item, int(lanes.ids[0]))

    def _convert(self, value: Any, lane: int) -> Any:
        if type(value) in ATOMS or id(value) in self._given:
            return value
        if (known := self._copies.get((id(value), lane))) is None:
            known = self._copies[id(value), lane] = value, self._copy(value, lane)
        return known[1]

    def _copy(self, value: Any, lane: int) -> Any:
        kind = type(value)
        if issubclass(kind, PerExample):
            column = self._column(value)
            if lane not in column:
                value._lanes.require(self._lanes.some(1 << lane))
            item = column[lane]
            if isinstance(item, Tensor) and item.requires_grad and item._base is not None:
                return item.clone()  # Autograd allows no write to one of an op's many views.
            return item if kind is MaskedBatch else self._convert(item, lane)
        if issubclass(kind, Tensor):
            return value.clone() if self._scope.made(value) else value
        if issubclass(kind, tuple):
            items = [self._convert(item, lane) for item in value]
            same = all(new is old for new, old in zip(items, value, strict=True))
            return value if same else rebuild(value, items)
        if issubclass(kind, Stream):
            raise BatchError(
                "The function returns an iterator, which cannot be split among the examples. "
                "Return a list of its items."
            )
        is_made = id(value) in self._scope.objects and not issubclass(kind, nn.Module)
        if _is_local(value):
            self._unfilled.append(value := list(value) if kind is LocalList else plain_copy(value))
        elif is_made or issubclass(kind, (list, dict, set, deque)) or differs(value):
            self._unfilled.append(value := copy.copy(value))
        return value

    def _column(self, value: PerExample) -> dict[int, Any]:
        if id(value) not in self._columns:
            lanes = value._lanes
            own = dict(zip(lanes.ids.tolist(), unpack(value, lanes), strict=True))
            self._columns[id(value)] = value, own
        return self._columns[id(value)][1]

    def _fill(self, holder: Any, lane: int) -> None:
        """Put the example's values in a shallow copy."""
        if isinstance(holder, (list, deque, dict)):
            for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
                holder[key] = self._convert(holder[key], lane)
        for name, item in _attributes(holder).items():
            if isinstance(item, PerExample) and lane not in self._column(item):
                object.__delattr__(holder, name)  # Only other examples set it.
            elif (own := self._convert(item, lane)) is not item:
                object.__setattr__(holder, name, own)


def _is_local(value: Any) -> bool:
    return issubclass(type(value), (LocalList, LocalContainer))


def _attributes(value: Any) -> dict[str, Any]:
    found = dict(getattr(value, "__dict__", ()))
    for base in type(value).__mro__:
        for name, slot in vars(base).items() if "__slots__" in vars(base) else ():
            if type(slot) is MemberDescriptorType and hasattr(value, name):
                found[name] = getattr(value, name)
    return found
