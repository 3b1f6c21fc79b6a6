"""The per-example arguments of a decorated call: make one with `each`, and find the first."""

from collections import UserDict, deque
from collections.abc import Callable, Iterable
from itertools import chain
from types import SimpleNamespace
from typing import Any

from matchbox import upcalls
from matchbox.merge import merge_column
from matchbox.state.lanes import Lanes
from matchbox.values.base import PerExample
from matchbox.values.grouped import Grouped

_RECORD_DEPTH = 2  # A record may be one node of a large graph.
_SURELY_ACYCLIC = 4


def each(values: Iterable[Any]) -> Any:
    """Give each example a Python value of its own: a number, a string, a tree or any object.

    `values` has one item for each example, in the same order as the examples of the batches that
    you pass with it. Pass the result to a function that has `@matchbox.batch`. Inside the function,
    each example sees its own item. Raises `ValueError` if `values` is empty.

    >>> each(["a", "bc"]).examples()
    ['a', 'bc']
    """
    values = list(values)
    if not values:
        raise ValueError("each needs a value for at least one example.")
    upcalls.install_patches()
    lanes = Lanes.all(len(values))
    merged = merge_column(values, lanes, from_sizes=type(values[0]) is int)  # They may be lengths.
    return merged if isinstance(merged, PerExample) else Grouped([(lanes, merged)])


class BatchlessTypes(set[type]):
    """The types that one function has been given which neither are batches nor hold them."""

    def __reduce__(self) -> Any:
        return BatchlessTypes, ()


def _fields(value: Any) -> list[Any]:
    return [getattr(value, name, None) for name in value.__dataclass_fields__]


def _attributes(value: Any) -> Iterable[Any]:
    return list(vars(value).values())


def _opener(kind: type) -> Callable[[Any], Iterable[Any]] | None:
    if issubclass(kind, (tuple, list, deque)):
        return iter
    if issubclass(kind, dict):
        return dict.values
    if issubclass(kind, UserDict):
        return lambda value: value.data.values()
    if kind is slice:
        return lambda value: (value.start, value.stop, value.step)
    if hasattr(kind, "__dataclass_fields__"):
        return _fields
    return _attributes if kind is SimpleNamespace else None


def first_batch(values: list[Any], batchless: BatchlessTypes) -> PerExample | None:
    """The least deeply nested batch. Goes level by level, so that C code walks long lists."""
    depth = records = 0
    seen: dict[int, Any] = {}
    while not batchless.issuperset(map(type, values)):
        kinds = set(map(type, values))
        if any(issubclass(kind, PerExample) for kind in kinds):
            return next(value for value in values if isinstance(value, PerExample))
        if depth >= _SURELY_ACYCLIC:
            values = [seen.setdefault(id(v), v) for v in values if id(v) not in seen]
        inside: list[Any] = []
        opened = False
        for kind in kinds - batchless:
            opener = _opener(kind)
            record = opener in (_fields, _attributes)
            if opener is None:
                if len(batchless) > 64:  # Classes that are made on the fly must be able to die.
                    batchless.clear()
                batchless.add(kind)
            elif not record or records < _RECORD_DEPTH:
                own = values if len(kinds) == 1 else [v for v in values if type(v) is kind]
                inside += chain.from_iterable(map(opener, own))
                opened |= record
        values, depth, records = inside, depth + 1, records + opened
    return None
