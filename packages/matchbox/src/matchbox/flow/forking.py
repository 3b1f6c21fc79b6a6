"""The methods of `Local` and `Forked` containers, and the calls that make them."""

import itertools
import operator
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Set
from typing import Any

from matchbox import upcalls
from matchbox.flow.containers import FORKED, LOCAL, VIEWS, Forked, Local, localize
from matchbox.flow.keys import as_key, with_keys
from matchbox.flow.per_group import by_group, for_each, own, shared_change
from matchbox.flow.streams import is_followed, listed
from matchbox.merge import merge
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import attempt, go_on
from matchbox.values.base import PerExample, find, lanes_for, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number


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


def _is_keyed(name: str, container: Any) -> bool:
    return name in _KEYED and not (
        isinstance(container, deque) and name in ("remove", "__contains__")
    )


def _differing_key(container: Any, key: Any) -> Any:
    for leaf in leaves(key):
        positional = isinstance(container, deque) and isinstance(leaf, PerExample)
        if positional or isinstance(leaf, (Number, Grouped, UnevenList)):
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
        left = (
            left if isinstance(left, (set, frozenset)) or not isinstance(left, Set) else set(left)
        )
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
    if isinstance(value, Grouped):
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
    while isinstance(value, (Grouped, Forked)):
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
    forked = isinstance(self, Forked)
    if name in _BLIND or _is_keyed(name, self):
        return False
    if name not in _ABSORB and name not in _MAKE:
        return forked or find((self, list(self), args)) is not None
    if isinstance(self, Counter) and (forked or find((self, args)) is not None):
        return True
    return any(_keys_differ(self, arg) for arg in args)


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        lanes = lanes_for(self) if isinstance(self, Forked) else ACTIVE.get()
        if lanes is None or not (isinstance(self, Forked) or self._filled):
            return getattr(self._kind, name)(self, *args, **kwargs)
        if (
            name == "__or__"
            and self._kind is dict
            and isinstance(args[0], (defaultdict, OrderedDict))
        ):
            return NotImplemented  # Python asks a subclass first.
        key = None
        if keyed := args and _is_keyed(name, self):
            args = as_key(self, args[0]), *args[1:]
            key = _differing_key(self, args[0])
        if isinstance(key, UnevenList):
            return for_each(lambda: method(self, own(args[0]), *args[1:], **kwargs), lanes)
        if key is not None:
            return by_group(lambda mine: method(self, mine, *args[1:], **kwargs), args[:1], key)
        if name in _ABSORB or name in _MAKE:
            args = tuple(map(_operand, args))
        if args and not keyed:
            result = with_keys(lambda *mine: method(self, *mine, **kwargs), self, args)
            if result is not NotImplemented:
                return result
        return _apply(self, name, lanes, args, kwargs)

    method.__name__ = name
    return method


def _apply(self: Any, name: str, lanes: Lanes, args: tuple[Any, ...], kwargs: Any) -> Any:
    native, changes, alone = getattr(self._kind, name), name in _CHANGE, _compares(self, name, args)
    if changes and isinstance(self, Local):
        others = self._holders(lanes) - lanes
        if others and name == "__setitem__" and isinstance(self, dict) and args[0] in self:
            args = args[0], merge([(lanes, args[1]), (others, self[args[0]])])
        elif others or alone:
            self._fork(lanes)

    def run(mine: Any) -> Any:
        given = [_own_operand(self, x) if alone else x for x in args]
        if name in _ABSORB:  # It may have forked since its arguments were read.
            given = [mine if x is self else x for x in given]
        result = native(mine, *given, **kwargs)
        if name.startswith("__i"):
            return result if result is NotImplemented else self
        return localize(result) if name in _MAKE or name == "most_common" else result

    def run_groups() -> Any:
        return self._run(changes, run) if isinstance(self, Forked) else run(self)

    return for_each(run_groups, lanes) if alone else run_groups()


def _missing(self: Any, key: Any) -> Any:
    if self.default_factory is None:
        raise KeyError(key)
    value = self[key] = upcalls.call(self.default_factory)
    return value


def _get_or_make(self: Any, key: Any) -> Any:
    """A `defaultdict` makes the item for the examples that lack it."""
    key = as_key(self, key)
    if (differing := _differing_key(self, key)) is not None and not isinstance(
        differing, UnevenList
    ):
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
for _kind in _KINDS:
    LOCAL[_kind] = _subclass(Local, _kind, _CHANGE | _MAKE)
    FORKED[_kind] = _subclass(Forked, _kind, _CHANGE | _MAKE | _READ, **_extras(_kind))
LOCAL[defaultdict].__missing__ = _missing
LOCAL[Counter].most_common = _method("most_common")
LocalDict, _FORKED_SET = LOCAL[dict], FORKED[set]


def _as_sets(op: Callable[[Any, Any], Any], flipped: bool) -> Callable[..., Any]:
    """An operator of `keys()` or `items()`."""

    def method(self: Any, other: Any) -> Any:
        pair = make_set(self), make_set(other)
        return op(*reversed(pair)) if flipped else op(*pair)

    return method


for _name, _view in itertools.product(("or", "and", "sub", "xor"), (VIEWS["keys"], VIEWS["items"])):
    setattr(_view, f"__{_name}__", _as_sets(getattr(operator, f"__{_name}__"), False))
    setattr(_view, f"__r{_name}__", _as_sets(getattr(operator, f"__{_name}__"), True))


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
