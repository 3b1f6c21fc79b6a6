"""Values that cannot be vectorised: a partition of the examples, with a value for each group."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import BuiltinMethodType, MethodType
from typing import Any

import numpy as np
from torch import Tensor

from matchbox import upcalls
from matchbox.errors import disagreement
from matchbox.state.lanes import ACTIVE, Lanes, among
from matchbox.values.base import SHOWN_CLASS, PerExample, unpack

Parts = Sequence[tuple[Lanes, Any]]
OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_BY_VALUE = (bool, int, float, complex, str, bytes)


def key_of(value: Any) -> Any:
    """Equal for values that nothing tells apart."""
    kind = type(value)
    if kind in _BY_VALUE:
        return kind, repr(value) if kind in (float, complex) else value
    if kind is MethodType:  # Each look-up makes a new one.
        return id(value.__self__), id(value.__func__)
    return value if kind is BuiltinMethodType else id(value)


def partition(values: list[Any], lanes: Lanes, key: Callable[[Any], Any] = key_of) -> Any:
    """From a value for each lane, `(lanes, value)` for each distinct one."""
    found: dict[Any, tuple[list[int], Any]] = {}
    for lane, value in zip(lanes.ids.tolist(), values, strict=True):
        if (group := found.get(name := key(value))) is None:
            found[name] = [lane], value
        else:
            group[0].append(lane)
    if len(found) == 1:
        return [(lanes, values[0])]
    parts = []
    for ids, value in found.values():
        part = lanes.having(ids) if len(ids) > 32 else lanes.some(sum([1 << i for i in ids]))
        vars(part)["ids"] = np.array(ids)
        parts.append((part, value))
    return parts


class Grouped(PerExample):
    """Strings, trees, `None` against a tensor... Whatever uses one runs once for each group.

    If it holds no tensors, it also has a *column* of each example's value, on which `columns` does
    the simplest things in one pass. Each form is made from the other on demand.
    """

    __slots__ = ("_groups", "_held", "_is_column", "_values")
    _values: list[Any] | None
    _is_column: bool  # Whether that is the form that it was made in.
    __class__ = SHOWN_CLASS
    __array_ufunc__ = None  # NumPy must defer to our reflected operators.

    def __init__(self, groups: Parts) -> None:
        self._groups = groups
        self._held = Lanes.union(lanes for lanes, _ in groups)

    @classmethod
    def of_column(cls, values: list[Any], lanes: Lanes) -> Any:
        """From a value for each lane. If all have one value, return it as it is."""
        first = values[0]
        key = key_of(first)
        if all(value is first or key_of(value) == key for value in values):
            return first
        self = cls.__new__(cls)
        self._values, self._held, self._is_column = values, lanes, True
        return self

    @classmethod
    def of(cls, parts: Parts) -> Any:
        """Group equal values. If there is only one, return it as it is."""
        groups: dict[Any, tuple[list[Lanes], Any]] = {}
        for lanes, value in parts:
            groups.setdefault(key_of(value), ([], value))[0].append(lanes)
        if len(groups) == 1:
            return parts[0][1]
        return cls([(Lanes.union(lanes), value) for lanes, value in groups.values()])

    @property
    def _lanes(self) -> Lanes:
        return self._held

    @property
    def _kind(self) -> type:
        """The running examples' class, unless C code would then read this object as one of its."""
        lanes = (ACTIVE.get() or self._held) & self._held
        values = self._column(lanes) or [value for _, value in among(self._groups, lanes)]
        kinds = set(map(type, values))
        kind = kinds.pop() if len(kinds) == 1 else Grouped
        native = any(base.__module__.startswith(("torch._C", "numpy")) for base in kind.__mro__)
        return Grouped if native or kind.__module__ == "torch" else kind

    def _within(self, lanes: Lanes) -> list[tuple[Lanes, Any]]:
        self._held.require(lanes)
        return among(self._groups, lanes)

    def _column(self, lanes: Lanes) -> list[Any] | None:
        """Each lane's value, unless there are tensors among them. Do not change the list."""
        values = self._values
        if values is None or self._held.are(lanes):
            return values
        return [values[at] for at in self._held.positions(lanes).tolist()]

    def _make_column(self) -> list[Any] | None:
        values: dict[int, Any] = {}
        for lanes, value in self._groups:
            if getattr(type(value), "_is_number", False):
                values.update(zip(lanes.ids.tolist(), unpack(value, lanes), strict=True))
            elif issubclass(type(value), (PerExample, Tensor)):
                return None
            else:
                values.update(dict.fromkeys(lanes.ids.tolist(), value))
        return [values[lane] for lane in self._held.ids.tolist()]

    def _narrow(self, lanes: Lanes) -> Any:
        if lanes and self._is_column:
            return (
                self if self._held.are(lanes) else upcalls.merge_column(self._column(lanes), lanes)
            )
        groups = self._within(lanes)
        if len(groups) != 1:
            return Grouped(groups)
        value = groups[0][1]
        return value._narrow(lanes) if isinstance(value, PerExample) else value

    def _unpack(self) -> list[Any]:
        if self._is_column:
            values = self._values or []
            if not any(
                issubclass(kind, (tuple, list, dict, slice)) for kind in set(map(type, values))
            ):
                return list(values)
        found: dict[int, Any] = {}
        for lanes, value in self._groups:
            found.update(zip(lanes.ids.tolist(), unpack(value, lanes), strict=True))
        return [found[lane] for lane in sorted(found)]

    def _single(self) -> Any:
        value = self._here()
        if isinstance(value, Grouped):
            raise disagreement(f"A value ({self!r})")
        return value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return upcalls.dispatch(func, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name == "_is_column":
            return False
        if name == "_values":
            self._values = self._make_column()
            return self._values
        if name == "_groups":
            self._groups = groups = partition(self._values or [], self._held)
            numbers = [group for group in groups if type(group[1]) in (int, float)]
            if len(numbers) > 2:  # Those of one type are one group.
                joined = upcalls.merge(numbers)
                own = joined._groups if type(joined) is Grouped else [(joined._lanes, joined)]
                self._groups = [*own, *(x for x in groups if type(x[1]) not in (int, float))]
            return self._groups
        if name.startswith("__") and name != "__name__":
            raise AttributeError(name)
        return upcalls.dispatch(getattr, (self, name), {})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return upcalls.dispatch(operator.call, (self, *args), kwargs)

    def __bool__(self) -> bool:
        return bool(self._single())

    def __len__(self) -> int:
        return len(self._single())

    def __iter__(self) -> Iterator[Any]:
        lanes = ACTIVE.get()
        rows = self._column(lanes) if lanes else None
        if rows and set(map(type, rows)) <= {tuple, list} and len(set(map(len, rows))) == 1:
            return iter([upcalls.merge_column(list(own), lanes) for own in zip(*rows, strict=True)])
        items: Iterable[Any] = upcalls.dispatch(tuple, (self,), {})
        return iter(items._single() if isinstance(items, Grouped) else items)

    def __hash__(self) -> int:
        return hash(self._single())

    def __format__(self, spec: str) -> str:
        return format(self._single(), spec)

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return self._single().__array__(*args, **kwargs)

    def __repr__(self) -> str:
        groups = (f"{lanes.ids.tolist()}: {value!r}" for lanes, value in self._groups[:4])
        return f"PerExample({', '.join(groups)}{', ...' if len(self._groups) > 4 else ''})"


def _forward(op: Callable[..., Any], flipped: bool = False) -> Callable[..., Any]:
    return lambda *args: upcalls.dispatch(op, args[::-1] if flipped else args, {})


for _name in OPERATORS:
    setattr(Grouped, f"__{_name}__", _forward(getattr(operator, f"__{_name}__")))
    setattr(Grouped, f"__i{_name}__", _forward(getattr(operator, f"__i{_name}__")))
    setattr(Grouped, f"__r{_name}__", _forward(getattr(operator, f"__{_name}__"), True))
for _name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert", "getitem"):
    setattr(Grouped, f"__{_name}__", _forward(getattr(operator, _name)))
