"""Join the values of disjoint sets of examples into one value."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import user_line
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.masked.axes import make_dynamic
from matchbox.masked.gathering import take
from matchbox.masked.packing import shared
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.tracking import identity, provenance, strides, twins
from matchbox.values.base import rebuild, unpack
from matchbox.values.grouped import Grouped, Parts
from matchbox.values.layout import Layout, spans
from matchbox.values.lists import UnevenList, entries_of
from matchbox.values.number import DTYPES, Number, number


class _Unset:
    """The value of a variable that has not been assigned. Any use of it raises."""

    def fail(self, *args: Any, **kwargs: Any) -> Any:
        raise UnboundLocalError(f"{user_line()}: a local variable is used before it has a value.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self.fail()

    __bool__ = __call__ = __iter__ = __getitem__ = __eq__ = __format__ = fail
    __hash__ = object.__hash__


UNSET = _Unset()


def merge(parts: Parts, copy: bool = False) -> Any:
    """One value from `(lanes, value)` pairs. A value may hold more lanes than its pair gives it.

    Different lists and dicts stay apart, since other names may refer to them, unless `copy`.
    """
    first = parts[0][1]
    if all(value is first for _, value in parts):
        return first
    if _are_alike_batches(parts):
        return _merge_alike(parts, copy)
    present: list[tuple[Lanes, Any]] = []
    for lanes, value in parts:
        if isinstance(value, (MaskedBatch, Number, Grouped)):
            lanes = lanes & value._lanes  # Unset in the others; using it there still raises.
        if isinstance(value, Grouped):
            present += value._within(lanes)
        elif lanes and value is not UNSET:
            present.append((lanes, value))
    if not present:
        return UNSET
    kinds: dict[Any, list[tuple[Lanes, Any]]] = {}
    with private.unobserved():
        for lanes, value in present:
            kinds.setdefault(_kind(value, copy), []).append((lanes, value))
    groups = [
        # A group may hold a value with more lanes than its own, which saves a copy.
        group[0]
        if len(group) == 1 < len(kinds) and isinstance(group[0][1], Tensor)
        else (Lanes.union(lanes for lanes, _ in group), _merge_alike(group, copy))
        for group in kinds.values()
    ]
    whole = groups[0][0].count == sum(lanes.count for lanes, _ in parts)
    if len(groups) == 1 and (whole or isinstance(groups[0][1], (MaskedBatch, Number))):
        return groups[0][1]
    return Grouped(groups)


def _are_alike_batches(parts: Parts) -> bool:
    """A quick test for the usual case, in which there is nothing to sort out."""
    for lanes, x in parts:
        if type(x) is not MaskedBatch or not lanes.bits or lanes.bits & ~x._layout.lanes.bits:
            return False
    with private.unobserved():
        kinds = {(x._rank, x._rows.dtype, x._rows.device, x._rows.layout) for _, x in parts}
    return len(kinds) == 1 and kinds.pop()[3] is torch.strided


def _kind(value: Any, copy: bool) -> Any:
    """Equal for values that can be vectorised together."""
    if isinstance(value, Number):
        return type(value._numbers[0])
    if type(value) in DTYPES:
        return type(value)
    if isinstance(value, Tensor) and value.layout is torch.strided:
        return value.dim(), value.dtype, value.device
    if isinstance(value, tuple):
        return tuple if isinstance(value, torch.Size) else type(value), len(value)
    if copy and isinstance(value, list):
        return list
    if copy and isinstance(value, dict) and type(value).__init__ is dict.__init__:
        return dict, tuple(value)
    if isinstance(value, (str, bytes, torch.device)):
        return type(value), value
    return id(value)


def _merge_alike(parts: Parts, copy: bool) -> Any:
    first = parts[0][1]
    lanes = Lanes.union(part for part, _ in parts)
    if (running := ACTIVE.get()) is not None and running == lanes:
        lanes = running  # That object has the cached index maps.
    exact = not isinstance(first, (MaskedBatch, Number)) or first._lanes == lanes
    if exact and all(value is first for _, value in parts):
        return first
    if isinstance(first, Number) or type(first) in DTYPES:
        values = np.empty(lanes.total, object)
        for part, value in parts:
            values[part.ids] = unpack(value, part) if isinstance(value, Number) else value
        return number(values[lanes.ids].tolist(), lanes, _is_from_sizes(parts, lanes))
    if isinstance(first, Tensor):
        # A merge is not an op of the user's, so their `no_grad` must not cut the graph.
        with private.unobserved(), torch.enable_grad():
            merged = merge_tensors(parts, lanes)
            twins.link_twins(merged, parts)
            strides.inherit(merged, parts)
        if _is_from_sizes(parts, lanes):
            provenance.mark(merged)
        return merged

    def column(key: Any) -> Any:
        return merge([(part, value[key]) for part, value in parts], copy)

    if isinstance(first, dict):
        return {key: column(key) for key in first}
    if isinstance(first, list) and any(
        isinstance(value, UnevenList) or len(value) != len(first) for _, value in parts
    ):
        return UnevenList([e for part, value in parts for e in entries_of(value, part)], lanes)
    if isinstance(first, (tuple, list)):
        joined = rebuild(first, [column(index) for index in range(len(first))])
        if not copy and joined:
            identity.link_tuples(joined, parts)
        return joined
    return first


def _is_from_sizes(parts: Parts, lanes: Lanes) -> bool:
    return lanes.cohort.split_by_sizes and provenance.is_from_sizes([value for _, value in parts])


def merge_tensors(parts: Parts, lanes: Lanes) -> MaskedBatch:
    """Merge tensors of one rank with one concatenation and one gather."""
    batches = [shared(value, part) for part, value in parts]
    if len({(x._axes, x._rows.shape[1:]) for x in batches}) > 1:
        uneven = [
            dim
            for dim, sizes in enumerate(zip(*(x._sizes() for x in batches), strict=True))
            if not all(isinstance(size, int) and size == sizes[0] for size in sizes)
        ]
        batches = [make_dynamic(x, uneven) for x in batches]
    axes, offset = batches[0]._axes, 0
    starts = np.empty(lanes.total, np.int64)
    sizes = [np.empty(lanes.total, np.int64) for _ in axes]
    for (part, _), x in zip(parts, batches, strict=True):
        own = x._layout
        positions = own.lanes.positions(part)
        if part.count < own.lanes.count:
            unused.watch(x._rows)
        starts[part.ids] = offset + (own.starts[positions] if axes else positions)
        for merged, size in zip(sizes, own.sizes, strict=True):
            merged[part.ids] = size[positions]
        offset += own.total if axes else own.lanes.count
    layout = Layout.of(lanes, [size[lanes.ids] for size in sizes])
    index = spans(starts[lanes.ids], layout.counts) if axes else starts[lanes.ids]
    rows = unused.joined(torch.cat([x._rows for x in batches]), [part for part, _ in parts])
    return wrap(take(rows, index), layout, axes)
