"""Turn the containers that a decorated call has made back into Python's own, for its caller."""

from typing import Any

import numpy as np

from matchbox.flow.containers.local import LocalContainer, UnevenContainer, plain_copy, refill
from matchbox.flow.effects import changes
from matchbox.merge import UNSET, merge
from matchbox.values.base import PerExample, fields_of, rebuild
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList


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
    changes.keep_in_result(result)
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
            merged = merge([(lanes, self.convert(own)) for lanes, own in groups], copy=True)
            is_partial = value._lanes.count < value._lanes.total  # Only some examples set it.
            if is_partial and not issubclass(type(merged), PerExample):
                return Grouped([(value._lanes, merged)])
            return merged
        if isinstance(value, UnevenList):
            entries = [(lanes, self.convert(item)) for lanes, item in value._entries]
            return UnevenList(entries, value._lanes)._as(value._kind)
        if isinstance(value, UnevenContainer):
            for index, (lanes, own) in enumerate(value._groups):
                items = own.values() if isinstance(own, dict) else own
                value._groups[index] = lanes, refill(own, [self.convert(item) for item in items])
            vars(value).pop("_by_lane", None)
        if type(value) is LocalList or isinstance(value, LocalContainer):
            result = list(value) if type(value) is LocalList else plain_copy(value)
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
