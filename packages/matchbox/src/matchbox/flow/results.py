"""What crosses the boundary of a decorated call: a value for each example in, plain results out."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from matchbox import upcalls
from matchbox.flow import ledger
from matchbox.flow.containers import Forked, Local, plain, refill
from matchbox.merge import UNSET, merge
from matchbox.state.lanes import Lanes
from matchbox.values.base import PerExample, fields_of, rebuild
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList


def each(values: Iterable[Any]) -> Any:
    """Give each example a Python value of its own: a number, a string, a tree or any object.

    Pass the result to a function that has `@matchbox.batch`, where it is that example's value.
    `values` has one item for each example, in the order of the batches that go with it.
    Raises `ValueError` if it is empty.

    >>> each(["a", "bc"]).examples()
    ['a', 'bc']
    """
    values = list(values)
    if not values:
        raise ValueError("each needs a value for at least one example.")
    upcalls.install_patches()
    lanes = Lanes.all(len(values))
    merged = merge(list(zip(lanes.singles(), values, strict=True)))
    return merged if isinstance(merged, PerExample) else Grouped([(lanes, merged)])


def _same_array(a: Any, b: Any) -> bool:
    if not type(a) is type(b) is np.ndarray or not b.flags.writeable:
        return False
    return (a.dtype, a.shape, a.tobytes()) == (b.dtype, b.shape, b.tobytes())


def export(value: Any) -> Any:
    """A result as the caller should see it: plain containers, with the examples inside them."""
    if value is UNSET:
        UNSET.fail()
    exporter = _Exporter()
    result = exporter.convert(value)
    while exporter.objects:  # Not by recursion, since a linked list may be long.
        fields = exporter.objects.pop()
        for name, item in fields.items():
            fields[name] = exporter.convert(item)
    ledger.keep(result)
    return result


class _Exporter:
    """Converts each container once, so two names for one still are."""

    def __init__(self) -> None:
        self.objects: list[dict[str, Any]] = []
        self._done: dict[int, tuple[Any, Any]] = {}

    def convert(self, value: Any) -> Any:
        if value is UNSET:
            UNSET.fail()
        if id(value) in self._done:
            return self._done[id(value)][1]
        if isinstance(value, Grouped):
            groups = value._groups
            alone = len(groups) == groups[0][0].total
            if alone and all(_same_array(groups[0][1], x) for _, x in groups):
                return groups[0][1]  # Each example had its own only in case it wrote to it.
            return merge([(lanes, self.convert(own)) for lanes, own in groups], copy=True)
        if isinstance(value, UnevenList):
            entries = [(lanes, self.convert(item)) for lanes, item in value._entries]
            return UnevenList(entries, value._lanes)._as(value._kind)
        if isinstance(value, Forked):
            for index, (lanes, own) in enumerate(value._groups):
                items = own.values() if isinstance(own, dict) else own
                value._groups[index] = lanes, refill(own, [self.convert(item) for item in items])
        if type(value) is LocalList or isinstance(value, Local):
            result = list(value) if type(value) is LocalList else plain(value)
            self._done[id(value)] = value, result
            if not isinstance(result, set):
                for key in list(result) if isinstance(result, dict) else range(len(result)):
                    result[key] = self.convert(result[key])
            return result
        if type(value) is tuple or (isinstance(value, tuple) and hasattr(value, "_make")):
            return rebuild(value, [self.convert(item) for item in value])
        if fields := fields_of(value):
            self._done[id(value)] = value, value
            self.objects.append(fields)
        return value
