"""Dicts, sets and deques made under `@batch`.

One starts as a `Local`: an ordinary container that knows its examples. When they come to need
different keys or lengths it turns, in place, into a `Forked`: an ordinary container for each group.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, ItemsView, KeysView, MappingView, ValuesView
from functools import partial
from operator import getitem
from typing import Any

from matchbox import upcalls
from matchbox.flow.per_group import holders
from matchbox.flow.pipes import Mapped, Zipped
from matchbox.flow.streams import Counting, Stream, listed, stream
from matchbox.merge import merge
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import in_parts
from matchbox.values.base import PerExample, find, lanes_for, unpack
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Entries, LocalList, UnevenList, unreadable

LOCAL: dict[Any, Any] = {}  # By Python's own type. `flow.forking` makes these classes.
FORKED: dict[Any, Any] = {}


def plain(container: Any) -> Any:
    """A shallow copy, of Python's own type."""
    kind = getattr(container, "_kind", type(container))
    if kind is deque:
        return deque(container, container.maxlen)
    return kind(container.default_factory, container) if kind is defaultdict else kind(container)


def localize(value: Any) -> Any:
    """A container that nothing else refers to, as one that belongs to the running examples."""
    if type(value) is list:
        return listed(value)
    if type(value) is deque:
        return LOCAL[deque](value, value.maxlen)
    if type(value) is defaultdict:
        return LOCAL[defaultdict](value.default_factory, value)
    return LOCAL[type(value)](value) if type(value) in LOCAL else value


class Local:
    __slots__ = ()
    _kind: Any
    _held: Lanes | None
    _filled = False

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._held, self._filled = ACTIVE.get(), True

    def __reduce_ex__(self, protocol: Any) -> Any:
        mine = plain(self)
        return (dict, (mine,)) if type(mine) is dict else mine.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        mine = memo[id(self), "kept"] = plain(self)  # type: ignore[index]
        return localize(copy.deepcopy(mine, memo))

    def __copy__(self) -> Any:
        return localize(plain(self))

    def __repr__(self) -> str:
        return repr(plain(self))

    def _stream(self: Any) -> Stream:
        return _stream_of(self, list(self))  # It may fork while it is read.

    def _holders(self, lanes: Lanes) -> Lanes:
        return holders(self._held, lanes)

    def _fork(self: Any, lanes: Lanes) -> None:
        kind, self._held = self._kind, self._holders(lanes)
        self._groups = [(self._held, plain(self))]
        kind.clear(self)
        marker = unreadable()  # For C code that reads the storage.
        if issubclass(kind, dict):
            kind.__setitem__(self, marker, marker)
        else:
            (set.add if kind is set else deque.append)(self, marker)
        self.__class__ = FORKED[kind]


class Forked(PerExample):
    __slots__ = ()
    _kind: Any
    _held: Lanes
    _groups: Entries

    def __init__(self) -> None:
        """Defined so that `merge` does not take this for an ordinary dict, and copy it."""
        raise TypeError("Only a container made under @matchbox.batch can become one of these.")

    @property
    def _lanes(self) -> Lanes:
        return self._held

    def _within(self, lanes: Lanes) -> Entries:
        self._held.require(lanes)
        return [(part & lanes, mine) for part, mine in self._groups if part.bits & lanes.bits]

    def _narrow(self, lanes: Lanes) -> Any:
        self._held.require(lanes)
        return self

    def _unpack(self) -> list[Any]:
        return self._examples(self._held)

    def _examples(self, lanes: Lanes) -> list[Any]:
        found = {}
        for part, mine in self._within(lanes):
            items = list(mine.values() if isinstance(mine, dict) else mine)
            for lane, values in zip(part.ids.tolist(), unpack(items, part), strict=True):
                found[lane] = refill(mine, values)
        return [found[lane] for lane in sorted(found)]

    def _separate(self, lanes: Lanes) -> Entries:
        """The groups within `lanes`, each with a container that no other example has."""
        self._held.require(lanes)
        for index, (part, mine) in enumerate(self._groups):
            if part.bits & lanes.bits and part.bits & ~lanes.bits:
                self._groups[index] = part - lanes, mine
                self._groups.append((part & lanes, plain(mine)))
        return self._within(lanes)

    def _run(self, changes: bool, func: Callable[[Any], Any]) -> Any:
        lanes = lanes_for(self)
        groups = self._separate(lanes) if changes else self._within(lanes)
        return merge(in_parts([(part, partial(func, mine)) for part, mine in groups], lanes))

    def _length(self) -> Any:
        return self._run(False, len)

    def _drain(self, lanes: Lanes) -> Entries:
        return [(part, item) for part, mine in self._within(lanes) for item in mine]

    def _steps(self) -> UnevenList:
        return UnevenList(self._drain(lanes_for(self)), lanes_for(self))

    def _stream(self) -> Stream:
        return _stream_of(self, self._steps())

    def __len__(self) -> int:
        return int(self._length())

    def __bool__(self) -> bool:
        return bool(self._length())

    def __iter__(self) -> Any:
        return iter(self._steps())

    def __reversed__(self) -> Any:
        return reversed(self._steps())

    def __copy__(self) -> Any:
        return self._run(False, lambda mine: localize(plain(mine)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        lanes = ACTIVE.get() or self._held
        groups = [(part, copy.deepcopy(mine, memo)) for part, mine in self._within(lanes)]
        return _restore(self._kind, lanes, groups)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, (self._kind, self._held, self._groups)

    def __repr__(self) -> str:
        return repr(Grouped(self._groups))


# These follow each example by themselves.
TRACKED: Any = (LocalList, UnevenList, Local, Forked)


def _stream_of(container: Any, items: list[Any]) -> Stream:
    if not isinstance(container, deque):
        return stream(items)
    # Its items may be assigned during a loop over it.
    return Mapped(Zipped(Counting(0), items), lambda pair: _item(container, pair[0]))


def _item(container: Any, key: Any) -> Any:
    """Examples that have read different numbers of items ask for different keys."""
    return container[key] if find(key) is None else upcalls.call(getitem, container, key)


def _restore(kind: type, held: Lanes, groups: Entries) -> Any:
    container = localize(plain(groups[0][1]))
    container._fork(held)
    container._held, container._groups = held, groups
    return container


def refill(container: Any, values: list[Any]) -> Any:
    """An ordinary container like this one, with other values."""
    result = plain(container)
    if isinstance(result, dict):
        for key, value in zip(container, values, strict=True):
            result[key] = value
    elif isinstance(result, deque):
        result.clear()
        result.extend(values)
    return result


class View(MappingView):
    """`keys()`, `values()` or `items()`. Python's own would not follow a dict that forks."""

    __slots__ = ()
    _mapping: Any
    _kind: type

    def _stream(self) -> Stream:
        mapping = self._mapping
        keys = stream(listed(mapping))
        if isinstance(self, KeysView):
            return keys
        if isinstance(self, ItemsView):
            return Mapped(keys, lambda key: (key, _item(mapping, key)))
        return Mapped(keys, partial(_item, mapping))

    def _drain(self, lanes: Lanes) -> Entries:
        mapping, name = self._mapping, type(self).__name__[len("dict_") :]
        groups = mapping._within(lanes) if isinstance(mapping, Forked) else [(lanes, mapping)]
        return [(part, item) for part, mine in groups for item in getattr(mine, name)()]

    def __reversed__(self) -> Any:
        return reversed(listed(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"  # type: ignore[call-overload]


VIEWS: dict[str, Any] = {
    name: type(f"dict_{name}", (View, base), {"_kind": type(getattr({}, name)())})
    for name, base in (("keys", KeysView), ("values", ValuesView), ("items", ItemsView))
}
