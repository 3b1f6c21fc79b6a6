"""The list methods that compare or rearrange items, for `LocalList` and `UnevenList`.

Where the examples' lists differ, Python's own method runs on each example's list.
"""

import operator
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from matchbox import upcalls
from matchbox.flow.containers.iterators import to_list
from matchbox.flow.effects.sharing import visible_to
from matchbox.flow.forks.running import forked
from matchbox.flow.per_group import active, for_each, own, running_lane
from matchbox.masked import MaskedBatch
from matchbox.merge import merge_column
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import attempt, go_on, survivors
from matchbox.state.speculation import require_own
from matchbox.tracking.provenance import is_from_sizes
from matchbox.values.base import PerExample, find, lanes_for, leaves, unpack
from matchbox.values.columns import ATOMS
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Entries, Lists, LocalList, UnevenList, entries_of, from_lists
from matchbox.values.number import Number


def edit(items: Any, func: Callable[..., Any], *args: Any) -> Any:
    """`func(items, *args)`, which changes each example's list."""
    if not isinstance(items, UnevenList):
        _make_uneven(items)
    lanes = items._edit()
    lists = items._lists(lanes)
    try:
        return for_each(lambda: func(lists[running_lane()], *args), lanes)
    finally:
        items._log = None


def _make_uneven(items: Any) -> None:
    require_own(items._held, items)
    held = visible_to(items._held, active())
    entries = [(held, item) for item in items]
    items.__class__ = UnevenList
    items._become(entries, held)


def is_scalar(x: Any) -> bool:
    """Whether `x` is a batch with one real number for each example."""
    if type(x) is not MaskedBatch or x._axes or x.is_complex():
        return False
    return x._rows.numel() == x._lanes.count


def _compare_as_numbers(keys: list[Any]) -> bool:
    """Whether Python orders these as PyTorch does, which first rounds both sides to one dtype."""
    found = [x for key in keys for x in leaves(key._groups if type(key) is Grouped else key)]
    tensors = [x for x in found if isinstance(x, Tensor) and not isinstance(x, Number)]
    numbers = [n for x in found for n in (x._numbers if isinstance(x, Number) else [x])]
    dtypes = {x.dtype for x in tensors if x.dtype.is_floating_point}
    return len(dtypes | {torch.float64 for n in numbers if type(n) is float and n % 1 > 0}) < 2


def _column(key: Any, lanes: Lanes, as_numbers: bool) -> list[Any]:
    """Each example's value of a sort key, as Python numbers where possible, which compare fast."""
    if type(key) is tuple and key:
        return list(zip(*(_column(part, lanes, as_numbers) for part in key), strict=True))
    if type(key) is Grouped:
        found: dict[int, Any] = {}
        for part, value in key._within(lanes):
            found.update(zip(part.ids.tolist(), _column(value, part, as_numbers), strict=True))
        return [found[lane] for lane in lanes.ids.tolist()]
    if is_scalar(key) and as_numbers:
        key = attempt(lanes, key.item)[1]
    if isinstance(key, Number) or is_scalar(key):
        return unpack(key, lanes)
    return [key] * lanes.count


def _by_example(keyed: Entries, lanes: Lanes) -> Lists:
    as_numbers = _compare_as_numbers([value for _, value in keyed])
    keys: Lists = {lane: [] for lane in lanes.ids.tolist()}
    for part, value in keyed:
        if part:
            for lane, mine in zip(part.ids.tolist(), _column(value, part, as_numbers), strict=True):
                keys[lane].append(mine)
    return keys


def _keys(items: UnevenList, key: Any, lanes: Lanes) -> Lists:
    """`key` runs once for all items if it can, or else once for each position."""
    if key is None:
        if (
            items._packed is not None
            and items._held.are(lanes)
            and (numbers := items._packed.numbers()) is not None
        ):
            return dict(zip(lanes.ids.tolist(), numbers, strict=True))
        own = items._lists(lanes) if items._is_by_example() else None
        return own if own is not None and _are_atoms(own) else _by_example(items._entries, lanes)
    if (found := forked(items, lambda item: [[(active(), upcalls.call(key, item))]], key)) is None:
        keyed = []
        for part, item in items._aligned(lanes):
            if part := survivors(part):
                keyed.append(attempt(part, upcalls.call, key, item))
        return _by_example(keyed, lanes)
    return _keys(_uneven(found[0], lanes), None, lanes)


def _are_atoms(lists: Lists) -> bool:
    return ATOMS.issuperset(map(type, chain.from_iterable(lists.values())))


def _compare_plainly(keys: Lists) -> bool:
    """Whether no comparison can raise, or needs to know whose example is running."""
    kinds = set(map(type, chain.from_iterable(keys.values())))
    return kinds <= {int, float} or kinds == {str}


def _uneven(items: list[Any], lanes: Lanes) -> UnevenList:
    return items if type(items) is UnevenList else UnevenList(entries_of(items, lanes), lanes)


def _ranked(items: list[Any], key: Any) -> tuple[Lists, Lists]:
    """Each example's items and their keys."""
    lanes = active()
    uneven = _uneven(items, lanes)
    keys = _keys(uneven, key, lanes)
    go_on(lanes)
    return uneven._lists(lanes), keys


def sort(iterable: Any, /, *, key: Any = None, reverse: Any = False) -> list[Any]:
    """`sorted`."""
    items = to_list(iterable)
    if key is None and find((items, reverse)) is None and not _has_objects(items):
        return LocalList(sorted(items, reverse=reverse))
    (lists, keys), results = _ranked(items, key), {}

    def arrange(lane: int) -> None:
        order = sorted(range(len(keys[lane])), key=keys[lane].__getitem__, reverse=bool(reverse))
        results[lane] = [lists[lane][index] for index in order]

    if type(reverse) is bool and _compare_plainly(keys):
        for lane in active().ids.tolist():
            arrange(lane)
    else:
        for_each(lambda: arrange(running_lane()))
    first, *rest = results.values()
    if all(len(own) == len(first) and all(map(operator.is_, own, first)) for own in rest):
        return LocalList(first)
    return from_lists(results, active())


def _has_objects(items: Any) -> bool:
    """Whether comparing the items may look at values that `find` does not see."""
    return any(hasattr(x, "__dict__") and not isinstance(x, Tensor) for x in leaves(items))


def extreme(pick: Any, *args: Any, key: Any = None, **options: Any) -> Any:
    """`min` or `max`."""
    if len(args) != 1 and (options or not args):
        return pick(*args, **options)  # Python's own complaint.
    items = to_list(args[0]) if len(args) == 1 else list(args)
    if key is None and find(items) is None and not _has_objects(items):
        return pick(items, **options)
    lists, keys = _ranked(items, key)

    def choose(lane: int) -> Any:
        if not (mine := keys[lane]):
            return pick(mine, **options)
        return lists[lane][pick(range(len(mine)), key=mine.__getitem__)]

    lanes = active()
    if _compare_plainly(keys) and (
        options.keys() == {"default"} or (not options and all(keys.values()))
    ):
        from_sizes = key is None and is_from_sizes((items, options))
        return merge_column(list(map(choose, lanes.ids.tolist())), lanes, from_sizes)
    return for_each(lambda: choose(running_lane()))


def _sort(self: list[Any], /, **options: Any) -> None:
    if ACTIVE.get() is None and not isinstance(self, UnevenList):
        list.sort(self, **options)
    else:
        self[:] = sort(self, **options)


def _set(self: UnevenList, index: Any, item: Any) -> None:
    if isinstance(index, slice):
        items = to_list(item) if ACTIVE.get() else item
        edit(self, lambda mine: mine.__setitem__(own(index), items))
    else:
        self._assign(index, item)


def _repeat(self: Any, count: Any) -> Any:
    if not isinstance(self, UnevenList) and not isinstance(count, PerExample):
        return LocalList(list(self) * count)
    lanes, results = lanes_for((count, self)), {}
    for_each(
        lambda: results.update({running_lane(): list(iter(self)) * operator.index(own(count))}),
        lanes,
    )
    return from_lists(results, go_on(lanes))._as(getattr(self, "_kind", list))


def _repeat_in_place(self: UnevenList, count: Any) -> Any:
    if self._kind is tuple:
        return self * count
    edit(self, lambda mine: mine.__imul__(own(count)).__len__())
    return self


def _editor(name: str) -> Callable[..., Any]:
    """A method of `UnevenList` that changes each example's list."""

    def change(mine: list[Any], *args: Any) -> Any:
        return getattr(mine, name)(*own(args[:1]), *args[1:])  # The rest is only stored.

    return lambda self, *args: edit(self, change, *args)


def _reader(func: Callable[..., Any]) -> Callable[..., Any]:
    """A method of `UnevenList` that only reads each example's list."""
    return lambda self, *args: for_each(lambda: func(own(self), *own(args)), lanes_for(self))


def _mutator(name: str) -> Callable[..., Any]:
    """A method of `LocalList`. The list becomes uneven unless all its examples change it alike."""
    native = getattr(list, name)

    def method(self: Any, *args: Any) -> Any:
        require_own(self._held, self)
        lanes = ACTIVE.get()
        if lanes is not None and name in ("extend", "__iadd__"):
            args = (to_list(*args),)
        elif lanes is not None and name == "__setitem__" and isinstance(args[0], slice):
            args = (args[0], to_list(args[1]))
        even = lanes is None or isinstance(self, UnevenList)
        if not even and (lanes != visible_to(self._held, active()) or _decides(name, self, args)):
            _make_uneven(self)
        if isinstance(self, UnevenList):  # Perhaps since the method was looked up.
            return getattr(self, name)(*args)
        return native(self, *args)

    method.__name__ = name
    return method


def _decides(name: str, items: list[Any], args: tuple[Any, ...]) -> bool:
    """Whether per-example values decide the list's length, or which item changes."""
    if name == "append":
        return False
    if name == "remove":
        return find((items, args)) is not None
    if name in ("extend", "__iadd__"):
        return isinstance(args[0], UnevenList)
    sliced = (
        name == "__setitem__" and isinstance(args[0], slice) and isinstance(args[1], UnevenList)
    )
    return sliced or find(args[:1]) is not None


def _comparison(name: str) -> Callable[..., Any]:
    native = getattr(list, name)
    return lambda self, other: (
        NotImplemented if isinstance(other, UnevenList) else native(self, other)
    )


_EDITS = ("insert", "remove", "clear", "reverse", "__delitem__")
_ORDERS = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__")
_BOTH = {"sort": _sort, "__mul__": _repeat, "__rmul__": _repeat}
_METHODS: dict[type, dict[str, Any]] = {
    UnevenList: {
        **_BOTH,
        "__setitem__": _set,
        "__imul__": _repeat_in_place,
        "index": _reader(lambda mine, *args: mine.index(*args)),
        "count": _reader(operator.countOf),
        **{name: _editor(name) for name in _EDITS},
        **{name: _reader(getattr(operator, name)) for name in (*_ORDERS, "__contains__")},
    },
    LocalList: {
        **_BOTH,
        **{name: _comparison(name) for name in _ORDERS},
        **{name: _mutator(name) for name in (*_EDITS, "append", "extend", "pop", "__setitem__")},
        **{name: _mutator(name) for name in ("__iadd__", "__imul__")},
    },
}
for _class, _methods in _METHODS.items():
    for _name, _method in _methods.items():
        setattr(_class, _name, _method)
