"""Dicts, sets and deques that are made under `@batch`.

One starts as a `LocalContainer`: an ordinary container that knows which examples made it. When
they come to need different keys or lengths, it becomes an `UnevenContainer`, which has
an ordinary container for each group of examples. It changes class in place, since other variables
and objects may refer to it.
"""

import copy
import itertools
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, ItemsView, KeysView, Mapping, MappingView, Set, ValuesView
from functools import partial
from operator import getitem
from typing import Any

from matchbox import upcalls
from matchbox.flow.containers.iterators import (
    Counting,
    Mapped,
    Stream,
    Zipped,
    needs_stream,
    stream,
    to_list,
)
from matchbox.flow.containers.tensor_keys import as_key, with_unified_keys
from matchbox.flow.effects.sharing import shared_change, visible_to
from matchbox.flow.per_group import by_group, for_each, own
from matchbox.merge import merge
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, among, running
from matchbox.state.raising import attempt, go_on, in_parts
from matchbox.state.speculation import require_own
from matchbox.values.base import PerExample, find, lanes_for, leaves, unpack
from matchbox.values.columns import ATOMS
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Entries, LocalList, UnevenList, unreadable
from matchbox.values.number import Number


def plain_copy(container: Any) -> Any:
    """A shallow copy, of Python's own type."""
    kind = getattr(container, "_kind", type(container))
    if kind is deque:
        return deque(container, container.maxlen)
    return kind(container.default_factory, container) if kind is defaultdict else kind(container)


def localize(value: Any) -> Any:
    """A container that nothing else refers to, as one that belongs to the running examples."""
    if type(value) is list:
        return to_list(value)
    if type(value) is deque:
        return LOCAL[deque](value, value.maxlen)
    if type(value) is defaultdict:
        return LOCAL[defaultdict](value.default_factory, value)
    return LOCAL[type(value)](value) if type(value) in LOCAL else value


class LocalContainer:
    """Mixed into `dict`, `set` and the rest. `_held` has the examples that made it."""

    __slots__ = ()
    _kind: Any
    _held: Lanes | None
    _filled = False

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._held, self._filled = ACTIVE.get(), True

    def __reduce_ex__(self, protocol: Any) -> Any:
        mine = plain_copy(self)
        return (dict, (mine,)) if type(mine) is dict else mine.__reduce__()

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        mine = memo[id(self), "kept"] = plain_copy(self)  # type: ignore[index]
        return localize(copy.deepcopy(mine, memo))

    def __copy__(self) -> Any:
        return localize(plain_copy(self))

    def __repr__(self) -> str:
        return repr(plain_copy(self))

    def _stream(self: Any) -> Stream:
        return _stream_of(self, list(self))  # It may become uneven while it is read.

    def _holders(self, lanes: Lanes) -> Lanes:
        return visible_to(self._held, lanes)

    def _make_uneven(self: Any, lanes: Lanes) -> None:
        kind, self._held = self._kind, self._holders(lanes)
        self._groups = [(self._held, plain_copy(self))]
        kind.clear(self)
        marker = unreadable()  # For C code that reads the storage.
        if issubclass(kind, dict):
            kind.__setitem__(self, marker, marker)
        else:
            (set.add if kind is set else deque.append)(self, marker)
        self.__class__ = _UNEVEN[kind]


class UnevenContainer(PerExample):
    """Mixed into `dict`, `set` and the rest. `_groups` has each group's ordinary container."""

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
        return among(self._groups, lanes)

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
                self._groups.append((part & lanes, plain_copy(mine)))
        return self._within(lanes)

    def _run(self, changes: bool, func: Callable[[Any], Any]) -> Any:
        """`func` of each group's container. If it `changes` them, shared ones are copied first."""
        lanes = lanes_for(self)
        groups = self._separate(lanes) if changes else self._within(lanes)
        return merge(in_parts([(part, partial(func, mine)) for part, mine in groups], lanes))

    def _column(self, lanes: Lanes) -> list[Any]:
        """Each lane's ordinary container."""
        self._held.require(lanes)
        count, found = vars(self).get("_by_lane", (0, {}))
        if count != len(self._groups):  # Groups only ever split.
            found = {lane: mine for part, mine in self._groups for lane in part.ids.tolist()}
            vars(self)["_by_lane"] = len(self._groups), found
        return list(map(found.__getitem__, lanes.owners(self._held).tolist()))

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
        return self._run(False, lambda mine: localize(plain_copy(mine)))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        lanes = ACTIVE.get() or self._held
        groups = [(part, copy.deepcopy(mine, memo)) for part, mine in self._within(lanes)]
        return restore_uneven(self._kind, lanes, groups)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return restore_uneven, (self._kind, self._held, self._groups)

    def __repr__(self) -> str:
        return repr(Grouped(self._groups))


# The containers that keep the examples apart by themselves.
TRACKED: Any = (LocalList, UnevenList, LocalContainer, UnevenContainer)


def _stream_of(container: Any, items: list[Any]) -> Stream:
    if not isinstance(container, deque):
        return stream(items)
    # Its items may be assigned during a loop over it.
    return Mapped(Zipped(Counting(0), items), lambda pair: _item(container, pair[0]))


def _item(container: Any, key: Any) -> Any:
    """Examples that have read different numbers of items ask for different keys."""
    return container[key] if find(key) is None else upcalls.call(getitem, container, key)


def restore_uneven(kind: type, held: Lanes, groups: Entries) -> Any:
    """Pickles name this function."""
    container = localize(plain_copy(groups[0][1]))
    container._make_uneven(held)
    container._held, container._groups = held, groups
    return container


def refill(container: Any, values: list[Any]) -> Any:
    """An ordinary container like this one, with other values."""
    result = plain_copy(container)
    if isinstance(result, dict):
        for key, value in zip(container, values, strict=True):
            result[key] = value
    elif isinstance(result, deque):
        result.clear()
        result.extend(values)
    return result


class DictView(MappingView):
    """`keys()`, `values()` or `items()`. Python's own would not follow an uneven dict."""

    __slots__ = ()
    _mapping: Any
    _kind: type

    def _stream(self) -> Stream:
        mapping = self._mapping
        keys = stream(to_list(mapping))
        if isinstance(self, KeysView):
            return keys
        if isinstance(self, ItemsView):
            return Mapped(keys, lambda key: (key, _item(mapping, key)))
        return Mapped(keys, partial(_item, mapping))

    def _drain(self, lanes: Lanes) -> Entries:
        mapping, name = self._mapping, type(self).__name__[len("dict_") :]
        groups = (
            mapping._within(lanes) if isinstance(mapping, UnevenContainer) else [(lanes, mapping)]
        )
        return [(part, item) for part, mine in groups for item in getattr(mine, name)()]

    def __reversed__(self) -> Any:
        return reversed(to_list(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"  # type: ignore[call-overload]


VIEWS: dict[str, Any] = {
    name: type(f"dict_{name}", (DictView, base), {"_kind": type(getattr({}, name)())})
    for name, base in (("keys", KeysView), ("values", ValuesView), ("items", ItemsView))
}


def _names(text: str) -> frozenset[str]:
    """Method names. `_len` is short for `__len__`."""
    return frozenset(f"__{name[1:]}__" if name[0] == "_" else name for name in text.split())


# The first argument of these is a key or a position. They only store any other.
_KEYED = _names("""_getitem _setitem _delitem _contains get pop setdefault add discard remove insert
    rotate move_to_end""")
# These never look at an item.
_BLIND = _names("append appendleft popleft popitem clear reverse copy _len")
# These read iterables, and may compare or add up the values.
_ABSORB = _names("""update subtract extend extendleft difference_update intersection_update
    symmetric_difference_update _ior _iand _isub _ixor _iadd""")
# These return a new container.
_MAKE = _names("""copy union intersection difference symmetric_difference _or _and _sub _xor _add
    _ror _rand _rsub _rxor _mul _rmul _pos _neg""")
# These change nothing.
_READ = _names("""_getitem _contains get copy _len index count issubset issuperset isdisjoint total
    most_common elements _eq _ne _lt _le _gt _ge""")
_CHANGE = (_KEYED | _BLIND | _ABSORB | {"__imul__"}) - _READ


def _is_keyed(name: str, container: Any) -> bool:
    searches = isinstance(container, deque) and name in ("remove", "__contains__")
    return name in _KEYED and not searches


def _differing_key(container: Any, key: Any) -> Any:
    """The per-example value in a key, if there is one that makes the keys differ."""
    for leaf in leaves(key):
        positional = isinstance(container, deque) and isinstance(leaf, PerExample)
        if positional or isinstance(leaf, (Number, Grouped, UnevenList)):
            return leaf
    return None


class _RightOperand:
    """An uneven set on the right of an operator. A `frozenset` would read its storage."""

    def __init__(self, uneven: UnevenContainer, in_place: bool) -> None:
        self.uneven, self.in_place = uneven, in_place


def _reflected(name: str) -> Callable[..., Any]:
    def method(self: _RightOperand, left: Any) -> Any:
        if self.in_place and isinstance(left, set):
            raise shared_change("change", left)
        if isinstance(left, Set) and not isinstance(left, (set, frozenset)):
            left = set(left)
        return getattr(self.uneven, name)(left)

    return method


for _name in _names("_ror _rand _rsub _rxor"):
    setattr(_RightOperand, _name, _reflected(_name))


def set_operand(value: Any, in_place: bool = False) -> Any:
    """The right side of `|`, `&`, `-` or `^`."""
    return _RightOperand(value, in_place) if type(value) is _UNEVEN_SET else value


def _whole_argument(value: Any) -> Any:
    """An argument that a method reads whole. An iterator is read for all examples together."""
    if isinstance(value, _RightOperand):
        return value.uneven
    if isinstance(value, Grouped):
        keyed = any(isinstance(mine, (Mapping, Set)) for _, mine in value._groups)
        return value if keyed else to_list(value)
    whole = isinstance(value, (LocalContainer, UnevenContainer, LocalList, Mapping))
    return to_list(value) if needs_stream(value) and not whole else value


def _keys_differ(container: Any, value: Any) -> bool:
    """Whether the examples would not take the same keys or number of items from `value`."""
    if isinstance(value, PerExample):
        return True
    if isinstance(container, deque) or not isinstance(value, (list, tuple, deque)):
        return False
    if isinstance(container, dict) and not isinstance(container, Counter):
        return any(
            isinstance(pair, PerExample)
            or (isinstance(pair, (tuple, list)) and _differing_key(container, pair[:1]) is not None)
            for pair in value
        )
    return _differing_key(container, list(value)) is not None


def _own_operand(container: Any, value: Any) -> Any:
    """An argument as the one running example has it. What is only stored stays as it is."""
    while isinstance(value, (Grouped, UnevenContainer)):
        value = value._within(lanes_for(value))[0][1]
    if isinstance(value, dict) or not isinstance(value, (list, tuple, deque)):
        return value
    if isinstance(container, deque):
        return deque(iter(value)) if isinstance(value, deque) else list(iter(value))
    if isinstance(container, dict) and not isinstance(container, Counter):
        return [(own(key), item) for key, item in value]
    return own(value)


def _compares(self: Any, name: str, args: tuple[Any, ...]) -> bool:
    """Whether a method looks at per-example values, so that each example must run it alone."""
    uneven = isinstance(self, UnevenContainer)
    if name in _BLIND or _is_keyed(name, self):
        return False
    if name not in _ABSORB and name not in _MAKE:
        return uneven or find((self, list(self), args)) is not None
    if isinstance(self, Counter) and (uneven or find((self, args)) is not None):
        return True
    return any(_keys_differ(self, arg) for arg in args)


def _method(name: str) -> Callable[..., Any]:
    """The method `name` of both kinds of container. It first makes its key one for all."""

    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_usual = type(self) is LocalDict and name in _KEYED and args and type(args[0]) is str
        if is_usual and self._held is ACTIVE.get() and CALL.get().speculation is None:
            return getattr(dict, name)(self, *args, **kwargs)
        lanes = lanes_for(self) if isinstance(self, UnevenContainer) else ACTIVE.get()
        if lanes is None or not (isinstance(self, UnevenContainer) or self._filled):
            return getattr(self._kind, name)(self, *args, **kwargs)
        is_dict_union = name == "__or__" and self._kind is dict
        if is_dict_union and isinstance(args[0], (defaultdict, OrderedDict)):
            return NotImplemented  # Python asks a subclass first.
        key = None
        if keyed := args and _is_keyed(name, self):
            args = as_key(self, args[0]), *args[1:]
            key = _differing_key(self, args[0])
        if isinstance(key, UnevenList):
            return for_each(lambda: method(self, own(args[0]), *args[1:], **kwargs), lanes)
        if key is not None:
            return by_group(key, lambda mine: method(self, mine, *args[1:], **kwargs), args[:1])
        if name in _ABSORB or name in _MAKE:
            args = tuple(map(_whole_argument, args))
        if args and not keyed:
            result = with_unified_keys(lambda *mine: method(self, *mine, **kwargs), self, args)
            if result is not NotImplemented:
                return result
        return _apply(self, name, lanes, args, kwargs)

    method.__name__ = name
    return method


def _is_plain_key(key: Any) -> bool:
    return type(key) in ATOMS or (type(key) is tuple and ATOMS.issuperset(map(type, key)))


def _apply(self: Any, name: str, lanes: Lanes, args: tuple[Any, ...], kwargs: Any) -> Any:
    """Run Python's own method, after making the container uneven if the examples need their own."""
    native, changes, alone = getattr(self._kind, name), name in _CHANGE, _compares(self, name, args)
    if changes:
        require_own(self._held, self)
    if (
        name == "__setitem__"
        and self._kind is dict
        and type(self) is not LocalDict
        and _is_plain_key(args[0])
    ):
        for _, mine in self._separate(lanes):
            mine[args[0]] = args[1]
        return None
    if changes and isinstance(self, LocalContainer):
        others = self._holders(lanes) - lanes
        if others and name == "__setitem__" and isinstance(self, dict) and args[0] in self:
            args = args[0], merge([(lanes, args[1]), (others, self[args[0]])])
        elif others or alone:
            self._make_uneven(lanes)

    def run(mine: Any) -> Any:
        given = [_own_operand(self, x) if alone else x for x in args]
        if name in _ABSORB:  # It may have become uneven since its arguments were read.
            given = [mine if x is self else x for x in given]
        result = native(mine, *given, **kwargs)
        if name.startswith("__i"):
            return result if result is NotImplemented else self
        return localize(result) if name in _MAKE or name == "most_common" else result

    def run_groups() -> Any:
        return self._run(changes, run) if isinstance(self, UnevenContainer) else run(self)

    return for_each(run_groups, lanes) if alone else run_groups()


def _missing(self: Any, key: Any) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    value = self[key] = upcalls.call(self.default_factory)
    return value


def _get_or_make(self: Any, key: Any) -> Any:
    """A `defaultdict` makes the item for the examples that lack it."""
    key = as_key(self, key)
    differing = _differing_key(self, key)
    if differing is not None and not isinstance(differing, UnevenList):
        return by_group(differing, self.__getitem__, (key,))
    lanes = lanes_for(self)
    if lacking := Lanes.union(part for part, mine in self._within(lanes) if key not in mine):
        attempt(lacking, _missing, self, key)
        go_on(lanes)
    return self._run(False, lambda mine: mine[key])


def _subclass(mixin: type, kind: type, names: frozenset[str], **extra: Any) -> Any:
    methods = {
        name: _method(name)
        for name in names
        if hasattr(kind, name)
        and name != "__len__"
        and any(name in vars(base) for base in kind.__mro__)
    }
    title = mixin.__name__.removesuffix("Container") + kind.__name__.title()
    return type(title, (mixin, kind), {**methods, **extra, "_kind": kind, "__module__": __name__})


def _extras(kind: type) -> dict[str, Any]:
    if not issubclass(kind, dict):
        return {}
    views = {name: lambda self, view=view: view(self) for name, view in VIEWS.items()}
    return {**views, "__getitem__": _get_or_make} if kind is defaultdict else views


_KINDS = (dict, set, deque, defaultdict, Counter, OrderedDict)
# The classes, by Python's own type.
LOCAL = {kind: _subclass(LocalContainer, kind, _CHANGE | _MAKE) for kind in _KINDS}
_UNEVEN = {
    kind: _subclass(UnevenContainer, kind, _CHANGE | _MAKE | _READ, **_extras(kind))
    for kind in _KINDS
}
LOCAL[defaultdict].__missing__ = _missing
LOCAL[Counter].most_common = _method("most_common")
LocalDict, _UNEVEN_SET = LOCAL[dict], _UNEVEN[set]


def _as_sets(op: Callable[[Any, Any], Any], flipped: bool) -> Callable[..., Any]:
    """An operator of `keys()` or `items()`."""

    def method(self: Any, other: Any) -> Any:
        pair = make_set(self), make_set(other)
        return op(*reversed(pair)) if flipped else op(*pair)

    return method


for _name, _view in itertools.product(("or", "and", "sub", "xor"), (VIEWS["keys"], VIEWS["items"])):
    setattr(_view, f"__{_name}__", _as_sets(getattr(operator, f"__{_name}__"), False))
    setattr(_view, f"__r{_name}__", _as_sets(getattr(operator, f"__{_name}__"), True))


def make_container(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of one of the containers' types."""
    if kind is deque:
        return _make_deque(*args, **kwargs)
    if kind is dict and not args:
        return local_dict(kwargs)
    container = LOCAL[kind](*args[:1]) if kind is defaultdict else LOCAL[kind]()
    args = args[1:] if kind is defaultdict else args
    if len(args) > 1 or (kwargs and kind is set):
        return kind(*args, **kwargs)  # Python's own complaint.
    if args or kwargs:
        container.update(*args, **kwargs)
    return container


def _make_deque(iterable: Any = (), maxlen: Any = None) -> Any:
    if isinstance(maxlen, PerExample):
        return by_group(maxlen, lambda mine: _make_deque(iterable, mine))
    container = LOCAL[deque]((), maxlen)
    container.extend(iterable)
    return container


def local_dict(items: dict[Any, Any]) -> Any:
    """`LocalDict(items)`, in fewer steps. Each call of a function with `**kwargs` makes one."""
    result: Any = dict.__new__(LocalDict)
    dict.update(result, items)
    result._held, result._filled = ACTIVE.get(), True
    return result


def make_set(items: Any) -> Any:
    return make_container(set, items)


def make_dict(*parts: Any) -> Any:
    """A display or a comprehension. Each part is a mapping or a sequence of pairs."""
    container = LocalDict()
    for part in parts:
        entries = part._entries if type(part) is UnevenList else []
        if entries and all(type(pair) is tuple and _is_plain_key(pair[0]) for _, pair in entries):
            for lanes, pair in among(entries, lanes_for(part)):  # Equal keys then share a dict.
                with running(lanes):
                    container[pair[0]] = pair[1]
        else:
            container.update(part)
    return container
