"""Notice nested values that differ in form, which a `Loader` could not stack into one batch."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np

from granular.importing.lossless import MAX_EXACT_INT

_SCALARS = {bool: "bool", int: "int64", float: "float64"}
_HUGE = "past int64"  # In place of a dtype.
_EMPTY, _LIST, _OBJECT = "an empty list", "another list", "another object"


class Numbers(NamedTuple):
    """The form of a number, an array, or lists that make one."""

    dtype: str
    rank: int


@dataclass
class Layout:
    """The forms of a column's values. Only a whole value's length may differ, for a `Ragged`.

    Attributes:
        forms: What was seen at each place within the values, until they proved uneven.
        uneven: Whether no one dtype and rank could hold some place.
        inner: The arrays' sizes after the first axis, with 0 for those that vary.
        large: Whether some array has an integer that a double may not hold.
    """

    forms: dict[tuple[Any, ...], set[Any]] = field(default_factory=dict)
    uneven: bool = False
    inner: tuple[int, ...] | None = None
    large: bool = False

    @classmethod
    def of(cls, values: Iterable[Any]) -> Self:
        """Look at the values of one chunk."""
        layout = cls()
        for value in values:
            if value is not None and not layout.uneven:
                layout._add((), value)
        return layout

    def _add(self, place: tuple[Any, ...], value: Any) -> None:
        form: Any
        if isinstance(value, dict):
            form = frozenset(value)
            for key, item in value.items():
                self._add((*place, key), item)
        elif isinstance(value, list | tuple) and not value:
            form = _EMPTY
        elif found := _as_array(value):
            form = found if place else Numbers(found[0], len(found[1]))
            self.uneven |= found[0] == _HUGE
            if type(value) is np.ndarray and found[0] == "int64" and value.size:
                self.large |= max(int(value.max()), -int(value.min())) > MAX_EXACT_INT
        else:
            form = _LIST if isinstance(value, list | tuple) else _OBJECT
        if form not in (seen := self.forms.setdefault(place, set())):
            seen.add(form)
            self.uneven |= _differ(seen)

    def add_shapes(self, shapes: Iterable[tuple[int, ...]]) -> None:
        """Count the sizes after the first axis of some arrays."""
        for shape in shapes:
            pairs = zip(shape if self.inner is None else self.inner, shape, strict=False)
            self.inner = tuple(a if a == b else 0 for a, b in pairs)

    def merge(self, other: Self) -> None:
        """Count another chunk. Arrays whose dtype differs only between chunks can share one."""
        self.add_shapes([] if other.inner is None else [other.inner])
        self.uneven |= other.uneven
        self.large |= other.large
        for place, forms in () if self.uneven else other.forms.items():
            seen = self.forms.setdefault(place, set())
            seen |= forms
            self.uneven |= _differ(seen) and not (place == () and self.shared_array())

    def shared_array(self) -> Numbers | None:
        """Return the dtype and rank that hold all the values, if they are arrays of numbers."""
        forms = self.forms.get((), set()) - {_EMPTY}
        if not all(isinstance(form, Numbers) for form in forms):
            return None
        ranks, dtypes = {form.rank for form in forms}, {form.dtype for form in forms}
        if (
            len(ranks) != 1
            or 0 in ranks
            or not all(d.startswith(("int", "uint", "float", "bool")) for d in dtypes)
        ):
            return None
        shared = np.result_type(*dtypes).name
        if len(dtypes) > 1 and ("bool" in dtypes or ("uint64" in dtypes and shared != "uint64")):
            return None
        return None if self.large and "float" in shared else Numbers(shared, ranks.pop())

    @property
    def has_dicts(self) -> bool:
        """Whether some of the values are dicts."""
        return any(isinstance(form, frozenset) for form in self.forms.get((), ()))

    @property
    def varies(self) -> bool:
        """Whether the values differ in form as they are."""
        return self.uneven or any(map(_differ, self.forms.values()))


def _differ(forms: set[Any]) -> bool:
    filled = forms - {_EMPTY}
    if len(filled) != 1:
        return len(filled) > 1
    [form] = filled
    is_list = form == _LIST or (isinstance(form, Numbers) and form.rank > 0)
    return _EMPTY in forms and not is_list


def _as_array(value: Any) -> tuple[str, tuple[int, ...]] | None:
    """Return the dtype and shape that a batch would give a value, if any."""
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.name, value.shape
    if type(value) is int and not -(2**63) <= value < 2**63:
        return _HUGE, ()
    if type(value) in _SCALARS:
        return _SCALARS[type(value)], ()
    if not isinstance(value, list | tuple) or not value:
        return None
    classes = set(map(type, value))
    if int in classes and any(type(n) is int and not -(2**63) <= n < 2**63 for n in value):
        return _HUGE, (len(value),)
    if classes == {int, float}:
        return "float64", (len(value),)
    items = set(map(_as_array, value[:1] if classes <= _SCALARS.keys() else value))
    item = items.pop() if len(items) == len(classes) == 1 else None
    return item and (item[0], (len(value), *item[1]))


def inner_shape(value: list[Any]) -> tuple[int, ...]:
    """Return the sizes after the first axis of lists that nest evenly."""
    sizes = []
    while value and type(value[0]) is list:
        value = value[0]
        sizes.append(len(value))
    return tuple(sizes)
