"""Dicts, sets and deques made under `@batch`.

One starts as a `Local`: an ordinary container that knows its examples. When they come to need
different keys or lengths it turns, in place, into a `Forked`: an ordinary container for each group.
"""

from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, ItemsView, KeysView, Mapping, MappingView, Set, ValuesView
from typing import Any

from matchbox.flow.apart import attempt, by_group, for_each, own, shared_change
from matchbox.flow.streams import Mapped, Stream, is_followed, listed, stream
from matchbox.lanes import ACTIVE, Lanes
from matchbox.merge import merge
from matchbox.number import Number
from matchbox.raising import go_on
from matchbox.sequence import Entries, LocalList, Steps, unreadable
from matchbox.values import Engine, PerExample, find, lanes_for, leaves, unpack
from matchbox.varied import Varied


def _names(text: str) -> frozenset[str]:
    return frozenset(f"__{name[1:]}__" if name[0] == "_" else name for name in text.split())


# The first argument of these is a key or a position. They only store any other.
_KEYED = _names("""_getitem _setitem _delitem _contains get pop setdefault add discard remove insert
    rotate move_to_end""")
_BLIND = _names("append appendleft popleft popitem clear reverse copy _len")
# These read iterables, and may compare or add up the values.
_ABSORB = _names("""update subtract extend extendleft difference_update intersection_update
    symmetric_difference_update _ior _iand _isub _ixor _iadd""")
_MAKE = _names("""copy union intersection difference symmetric_difference _or _and _sub _xor _add
    _ror _rand _rsub _rxor _mul _rmul _pos _neg""")
_READ = _names("""_getitem _contains get copy _len index count issubset issuperset isdisjoint total
    most_common elements _eq _ne _lt _le _gt _ge""")
_CHANGE = (_KEYED | _BLIND | _ABSORB | {"__imul__"}) - _READ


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

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._held = None  # Until it is filled.
        super().__init__(*args, **kwargs)
        self._held = ACTIVE.get()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    def __copy__(self) -> Any:
        return localize(plain(self))

    def __repr__(self) -> str:
        return repr(plain(self))

    def _stream(self: Any) -> Stream:
        return stream(list(self))  # It may fork while it is read.

    def _holders(self, lanes: Lanes) -> Lanes:
        held = self._held or lanes
        return held if held.total == lanes.total else Lanes.all(lanes.total)

    def _fork(self: Any, lanes: Lanes) -> None:
        kind, self._held = self._kind, self._holders(lanes)
        self._groups = [(self._held, plain(self))]
        kind.clear(self)
        marker = unreadable()  # For C code that reads the storage.
        if issubclass(kind, dict):
            kind.__setitem__(self, marker, marker)
        else:
            (set.add if kind is set else deque.append)(self, marker)
        self.__class__ = _FORKED[kind]


class Forked(PerExample):
    __slots__ = ()
    _kind: Any
    _held: Lanes
    _groups: Entries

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
        results = [attempt(part, func, mine) for part, mine in groups]
        go_on(lanes)
        return merge([result for result in results if result[0]])

    def _length(self) -> Any:
        return self._run(False, len)

    def _drain(self, lanes: Lanes) -> Entries:
        return [(part, item) for part, mine in self._within(lanes) for item in mine]

    def _steps(self) -> Steps:
        return Steps(self._drain(lanes_for(self)), lanes_for(self))

    def _stream(self) -> Stream:
        return stream(self._steps())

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

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _restore, (self._kind, self._held, self._groups)

    def __repr__(self) -> str:
        return repr(Varied(self._groups))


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

    def _stream(self) -> Stream:
        mapping = self._mapping
        keys = stream(listed(mapping))
        if isinstance(self, KeysView):
            return keys
        pairs = isinstance(self, ItemsView)
        return Mapped(keys, lambda key: (key, mapping[key]) if pairs else mapping[key])

    def _drain(self, lanes: Lanes) -> Entries:
        mapping, name = self._mapping, type(self).__name__[len("dict_") :]
        groups = mapping._within(lanes) if isinstance(mapping, Forked) else [(lanes, mapping)]
        return [(part, item) for part, mine in groups for item in getattr(mine, name)()]

    def __reversed__(self) -> Any:
        return reversed(listed(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({list(self)})"  # type: ignore[call-overload]


VIEWS: dict[str, Any] = {
    name: type(f"dict_{name}", (View, base), {})
    for name, base in (("keys", KeysView), ("values", ValuesView), ("items", ItemsView))
}


def _is_keyed(name: str, container: Any) -> bool:
    return name in _KEYED and not (
        isinstance(container, deque) and name in ("remove", "__contains__")
    )


def _differing_key(container: Any, key: Any) -> Any:
    for leaf in leaves(key):
        positional = isinstance(container, deque) and isinstance(leaf, PerExample)
        if positional or isinstance(leaf, (Number, Varied, Steps)):
            return leaf
    return None


class _Right:
    """A forked set on the right of an operator. A `frozenset` would read its storage."""

    def __init__(self, forked: Forked, in_place: bool) -> None:
        self.forked, self.in_place = forked, in_place


def _reflected(name: str) -> Callable[..., Any]:
    def method(self: _Right, left: Any) -> Any:
        if self.in_place and isinstance(left, set):
            raise shared_change("change", left)
        return getattr(self.forked, name)(left)

    return method


for _name in _names("_ror _rand _rsub _rxor"):
    setattr(_Right, _name, _reflected(_name))


def operand(value: Any, in_place: bool = False) -> Any:
    """The right side of `|`, `&`, `-` or `^`."""
    return _Right(value, in_place) if type(value) is _FORKED_SET else value


def _operand(value: Any) -> Any:
    """An argument that is read whole. An iterator is read for all examples together."""
    if isinstance(value, _Right):
        return value.forked
    if isinstance(value, Varied):
        keyed = any(isinstance(mine, (Mapping, Set)) for _, mine in value._groups)
        return value if keyed else listed(value)
    whole = isinstance(value, (Local, Forked, LocalList, Mapping))
    return listed(value) if is_followed(value) and not whole else value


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
    while isinstance(value, (Varied, Forked)):
        value = value._within(lanes_for(value))[0][1]
    if isinstance(value, dict) or not isinstance(value, (list, tuple, deque)):
        return value
    if isinstance(container, deque):
        return deque(iter(value)) if isinstance(value, deque) else list(iter(value))
    if isinstance(container, dict) and not isinstance(container, Counter):
        return [(own(key), item) for key, item in value]
    return own(value)


def _method(name: str) -> Callable[..., Any]:
    changes = name in _CHANGE

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        native, forked = getattr(self._kind, name), isinstance(self, Forked)
        lanes = lanes_for(self) if forked else ACTIVE.get()
        if lanes is None or self._held is None:
            return native(self, *args, **kwargs)
        alone = False
        if _is_keyed(name, self) and args:
            key = _differing_key(self, args[0])
            if isinstance(key, Steps):
                return for_each(lambda: method(self, own(args[0]), *args[1:], **kwargs), lanes)
            if key is not None:
                return by_group(lambda mine: method(self, mine, *args[1:], **kwargs), args[:1], key)
        elif name in _ABSORB or name in _MAKE:
            args = tuple(map(_operand, args))
            alone = any(_keys_differ(self, arg) for arg in args)
            alone |= (
                isinstance(self, Counter)
                and (forked or find((self, args)) is not None)
                and name != "copy"
            )
        elif (name not in _BLIND and name not in _KEYED) or name in ("remove", "__contains__"):
            alone = forked or find((list(self), args)) is not None
        if not isinstance(self, Forked):
            others = self._holders(lanes) - lanes if changes else None
            if others and name == "__setitem__" and isinstance(self, dict) and args[0] in self:
                args, others = (args[0], merge([(lanes, args[1]), (others, self[args[0]])])), None
            if not alone and not others:
                result = native(self, *args, **kwargs)
                return localize(result) if name in _MAKE else result
            if changes:
                self._fork(lanes)

        def run(mine: Any) -> Any:
            given = [_own_operand(self, arg) for arg in args] if alone else args
            result = native(mine, *given, **kwargs)
            if name.startswith("__i"):
                return result if result is NotImplemented else self
            return localize(result) if name in _MAKE or name == "most_common" else result

        def run_groups() -> Any:
            return self._run(changes, run) if isinstance(self, Forked) else run(self)

        return for_each(run_groups, lanes) if alone else run_groups()

    method.__name__ = name
    return method


def _missing(self: Any, key: Any) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    value = self[key] = Engine.call(self.default_factory)
    return value


def _get_or_make(self: Any, key: Any) -> Any:
    """A `defaultdict` makes the item for the examples that lack it."""
    if (differing := _differing_key(self, key)) is not None and not isinstance(differing, Steps):
        return by_group(self.__getitem__, (key,), differing)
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
    title = mixin.__name__ + kind.__name__.title()
    return type(title, (mixin, kind), {**methods, **extra, "_kind": kind, "__module__": __name__})


def _extras(kind: type) -> dict[str, Any]:
    if not issubclass(kind, dict):
        return {}
    views = {name: lambda self, view=view: view(self) for name, view in VIEWS.items()}
    return {**views, "__getitem__": _get_or_make} if kind is defaultdict else views


_KINDS = (dict, set, deque, defaultdict, Counter, OrderedDict)
LOCAL: dict[Any, Any] = {kind: _subclass(Local, kind, _CHANGE | _MAKE) for kind in _KINDS}
LOCAL[defaultdict].__missing__ = _missing
LOCAL[Counter].most_common = _method("most_common")
_FORKED = {
    kind: _subclass(Forked, kind, _CHANGE | _MAKE | _READ, **_extras(kind)) for kind in _KINDS
}
LocalDict, _FORKED_SET = LOCAL[dict], _FORKED[set]


def make(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call of one of the containers' types."""
    if kind is deque:
        return _make_deque(*args, **kwargs)
    container = LOCAL[kind](*args[:1]) if kind is defaultdict else LOCAL[kind]()
    args = args[1:] if kind is defaultdict else args
    if len(args) > 1 or (kwargs and kind is set):
        return kind(*args, **kwargs)  # Python's own complaint.
    if args or kwargs:
        container.update(*args, **kwargs)
    return container


def _make_deque(iterable: Any = (), maxlen: Any = None) -> Any:
    if isinstance(maxlen, PerExample):
        return by_group(lambda mine: _make_deque(iterable, mine), (maxlen,), maxlen)
    container = LOCAL[deque]((), maxlen)
    container.extend(iterable)
    return container


def make_set(items: Any) -> Any:
    return make(set, items)


def make_dict(*parts: Any) -> Any:
    """A display or a comprehension. Each part is a mapping or a sequence of pairs."""
    container = LocalDict()
    for part in parts:
        container.update(part)
    return container
