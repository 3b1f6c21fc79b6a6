"""Python numbers that differ between examples: sizes, counters and the results of `.item()`."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch

from matchbox import private, upcalls
from matchbox.errors import disagreement
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.raising import abandon_one, go_on
from matchbox.values.base import SHOWN_CLASS, PerExample, PerExampleTensor, lanes_for, unpack
from matchbox.values.grouped import OPERATORS, Grouped
from matchbox.values.layout import Size

DTYPES = {bool: torch.bool, int: torch.int64, float: torch.float64}
_INT = frozenset({int})
_COMPARISONS = operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge
ARITHMETIC = frozenset({*_COMPARISONS, *(getattr(operator, f"__{name}__") for name in OPERATORS)})


class Number(PerExampleTensor):
    """A bool, int or float for each example, with Python's own arithmetic.

    It is a tensor only so that PyTorch accepts it as a size or an index.
    """

    __class__ = SHOWN_CLASS
    _is_number = True
    _numbers: list[Any]
    _held: Lanes
    _from_sizes: bool  # See `matchbox.tracking.provenance`.
    _recent: tuple[Any, Any] = None, None  # The latest lanes that `_own` was given, and its result.

    @property
    def _lanes(self) -> Lanes:
        return self._held

    def _narrow(self, lanes: Lanes) -> Any:
        if self._held.are(lanes):
            return self
        return number(self._own(lanes), lanes, self._from_sizes)

    def _own(self, lanes: Lanes) -> list[Any]:
        """The number of each lane. Do not change the list."""
        if self._held is lanes or self._held.are(lanes):
            return self._numbers
        recent, own = self._recent
        if recent is not lanes:
            own = list(map(self._numbers.__getitem__, self._held.positions(lanes).tolist()))
            self._recent = lanes, own
        return own  # type: ignore[no-any-return]

    def _unpack(self) -> list[Any]:
        return list(self._numbers)

    @property
    def _kind(self) -> type:
        return type(self._numbers[0]) if self._numbers else int

    # Library code that takes it for a tensor asks for these.
    device, requires_grad, grad_fn = torch.device("cpu"), False, None

    def dim(self) -> int:
        return 0

    def _single(self) -> Any:
        values = self.examples()
        if not values or not _all_equal(values):
            raise disagreement(f"A number ({self!r})")
        return values[0]

    def __bool__(self) -> bool:
        truths = set(map(bool, self.examples()))
        if len(truths) != 1:
            raise disagreement("A condition")
        return truths.pop()

    def __index__(self) -> int:
        return operator.index(self._single())

    def __int__(self) -> int:
        return int(self._single())

    def __float__(self) -> float:
        return float(self._single())

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        return np.asarray(self._single(), *args, **kwargs)

    def __hash__(self) -> int:
        return hash(self._single())

    def __format__(self, spec: str) -> str:
        return format(self._single(), spec)

    def __repr__(self) -> str:  # type: ignore[override]
        more = ", ..." if len(self._numbers) > 8 else ""
        return f"PerExample({', '.join(map(repr, self._numbers[:8]))}{more})"

    def __reduce_ex__(self, protocol: Any) -> Any:
        return number, (self._numbers, self._held)

    def __deepcopy__(self, memo: Any) -> "Number":
        return self


def _all_equal(values: list[Any]) -> bool:
    first = values[0]
    if (first != values[-1] and first is not values[-1]) or values.count(first) != len(values):
        return False
    return first != 0 or type(first) is not float or len(set(map(repr, values))) == 1  # -0.0


def number(values: list[Any], lanes: Lanes, from_sizes: bool = False) -> Any:
    """One value for each lane: a plain number if they agree."""
    kinds = set(map(type, values)) or {int}
    if len(kinds) > 1 or not kinds <= DTYPES.keys():
        return Grouped.of_column(values, lanes) if is_host(kinds) else _of_singles(values, lanes)
    return _of_kind(kinds.pop(), values, lanes, from_sizes)


def _of_kind(kind: type, values: list[Any], lanes: Lanes, from_sizes: bool) -> Any:
    if values and _all_equal(values):
        return values[0]
    result = private.placeholder(Number, DTYPES[kind])
    result._numbers, result._held, result._from_sizes = values, lanes, from_sizes
    return result


def is_host(kinds: set[type]) -> bool:
    """Whether values of these types can stand in a column."""
    return not any(issubclass(kind, (torch.Tensor, PerExample)) for kind in kinds)


def _of_singles(values: list[Any], lanes: Lanes) -> Any:
    return Grouped.of(list(zip(lanes.singles(), values, strict=True)))


def as_size(value: Any) -> Size:
    """A size or an index as rules want it. The value is already narrowed."""
    if isinstance(value, Number):
        if value._numbers and type(value._numbers[0]) is not int:
            raise TypeError(f"Expected integers, got {value!r}.")
        return np.array(value._numbers, np.int64)
    if isinstance(value, (torch.Tensor, bool)):
        raise TypeError("A tensor or a bool as a size has no rule.")
    return operator.index(value)


def from_size(size: Size, lanes: Lanes) -> Any:
    return size if isinstance(size, int) else number(size.tolist(), lanes, True)


def compute(func: Callable[..., Any], *args: Any) -> Any:
    """Apply a Python function to each example's numbers."""
    lanes = lanes_for(args)
    calls = map(func, *[_column(arg, lanes) for arg in args])
    results: list[Any] = []
    for failed in itertools.count():
        try:
            results.extend(calls)  # After an error the results so far stay, and `calls` goes on.
            break
        except Exception as error:
            if not abandon_one(error, lanes, len(results) + failed):
                raise
    return number(results, go_on(lanes), all(map(_is_from_sizes, args)))


def _is_from_sizes(value: Any) -> bool:
    return value._from_sizes if type(value) is Number else not isinstance(value, PerExample)


def _column(value: Any, lanes: Lanes) -> list[Any]:
    if type(value) is Number:
        return value._own(lanes)
    return [value] * lanes.count if type(value) in DTYPES else unpack(value, lanes)


def arithmetic(op: Callable[[Any, Any], Any], left: Any, right: Any) -> Any:
    """`compute` for an operator, which has no side effect and so can be tried for all at once."""
    lanes, from_sizes, columns = ACTIVE.get(), True, list[Iterable[Any]]()
    if lanes is None:
        lanes = lanes_for((left, right))
    for value in (left, right):
        if type(value) is Number:
            from_sizes = from_sizes and value._from_sizes
            columns.append(value._numbers if value._held is lanes else value._own(lanes))
        else:
            columns.append(itertools.repeat(value))
    try:
        results = list(map(op, *columns))
    except (ArithmeticError, TypeError, ValueError):
        results = None
    if results is None:
        return compute(op, left, right)
    if op is operator.pow or not results:  # Only a power's type depends on the values.
        return number(results, lanes, from_sizes)
    return _of_kind(type(results[0]), results, lanes, from_sizes)


def _binary(op: Callable[[Any, Any], Any], flipped: bool) -> Callable[..., Any]:
    def method(self: Number, other: Any) -> Any:
        args = (other, self) if flipped else (self, other)
        if type(other) is Number or type(other) in DTYPES:
            return arithmetic(op, *args)
        if isinstance(other, Grouped):
            return NotImplemented
        if isinstance(other, (str, bytes, tuple, list)):
            return compute(op, *args)
        return upcalls.dispatch(op, args, {})

    return method


def _unary(op: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: compute(op, *args)


for _name in OPERATORS:
    _op = getattr(operator, f"__{_name}__")
    setattr(Number, f"__{_name}__", _binary(_op, False))
    setattr(Number, f"__i{_name}__", _binary(_op, False))  # Numbers are immutable.
    setattr(Number, f"__r{_name}__", _binary(_op, True))
for _op in _COMPARISONS:
    setattr(Number, f"__{_op.__name__}__", _binary(_op, False))
for _op in (operator.neg, operator.pos, operator.invert, abs, round, math.floor, math.ceil):
    setattr(Number, f"__{_op.__name__}__", _unary(_op))
for _name in ("is_integer", "bit_length", "bit_count"):
    setattr(Number, _name, _unary(operator.methodcaller(_name)))


class Shape(tuple[Any, ...]):
    """Stands in for `torch.Size` where a size differs between examples."""

    __slots__ = ()
    _kind = torch.Size
    __class__ = SHOWN_CLASS

    def __getitem__(self, index: Any) -> Any:
        item = tuple.__getitem__(self, index)
        return shape_of(item) if type(index) is slice else item

    def __add__(self, other: Any) -> Any:
        return shape_of((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return shape_of((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def numel(self) -> Any:
        return math.prod(self)


TUPLES = frozenset({tuple, torch.Size, Shape})


def shape_of(sizes: Sequence[Any]) -> Any:
    return torch.Size(sizes) if _INT.issuperset(map(type, sizes)) else Shape(sizes)
