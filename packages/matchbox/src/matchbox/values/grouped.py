"""Values that cannot be vectorised: a partition of the examples, with a value for each group."""

import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from matchbox import upcalls
from matchbox.errors import disagreement
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.values.base import SHOWN_CLASS, PerExample, unpack

Parts = Sequence[tuple[Lanes, Any]]
OPERATORS = "add sub mul matmul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
_BY_VALUE = (bool, int, float, complex, str, bytes)


class Grouped(PerExample):
    """Strings, modules, `None` against a tensor... Whatever uses one runs once for each group."""

    __slots__ = ("_groups", "_held")
    __class__ = SHOWN_CLASS
    __array_ufunc__ = None  # NumPy must defer to our reflected operators.

    def __init__(self, groups: Parts) -> None:
        self._groups = groups
        self._held = Lanes.union(lanes for lanes, _ in groups)

    @classmethod
    def of(cls, parts: Parts) -> Any:
        """Group equal values. If there is only one, return it as it is."""
        groups: dict[Any, tuple[list[Lanes], Any]] = {}
        for lanes, value in parts:
            key = (type(value), repr(value)) if type(value) in _BY_VALUE else id(value)
            groups.setdefault(key, ([], value))[0].append(lanes)
        if len(groups) == 1:
            return parts[0][1]
        return cls([(Lanes.union(lanes), value) for lanes, value in groups.values()])

    @property
    def _lanes(self) -> Lanes:
        return self._held

    @property
    def _kind(self) -> type:
        """The running examples' class, unless C code would then read this object as one of its."""
        lanes = ACTIVE.get() or self._held
        kinds = {type(value) for part, value in self._groups if part.bits & lanes.bits}
        kind = kinds.pop() if len(kinds) == 1 else Grouped
        native = any(base.__module__.startswith(("torch._C", "numpy")) for base in kind.__mro__)
        return Grouped if native or kind.__module__ == "torch" else kind

    def _within(self, lanes: Lanes) -> list[tuple[Lanes, Any]]:
        self._held.require(lanes)
        return [(part & lanes, value) for part, value in self._groups if part.bits & lanes.bits]

    def _narrow(self, lanes: Lanes) -> Any:
        groups = self._within(lanes)
        if len(groups) != 1:
            return Grouped(groups)
        value = groups[0][1]
        return value._narrow(lanes) if isinstance(value, PerExample) else value

    def _unpack(self) -> list[Any]:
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
