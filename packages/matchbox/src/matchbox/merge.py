"""Join the values of disjoint sets of examples into one value."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.errors import user_line
from matchbox.masked import MaskedBatch, pack, unused, wrap
from matchbox.masked.axes import make_dynamic
from matchbox.masked.gathering import reread, take
from matchbox.masked.packing import shared
from matchbox.state.lanes import ACTIVE, Ints, Lanes
from matchbox.tracking import aliases, identity, provenance, strides, twins
from matchbox.values.base import rebuild
from matchbox.values.columns import column
from matchbox.values.grouped import Grouped, Parts, key_of, partition
from matchbox.values.layout import Layout, index_tensor, spans
from matchbox.values.lists import UnevenList, entries_of
from matchbox.values.number import DTYPES, Number, is_host, number

_MOST_FLAGS = 2**14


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
    if _are_alike_numbers(parts):
        return _merge_numbers(parts)
    if _are_alike_batches(parts):
        return _merge_alike(parts, copy)
    if not copy and (joined := _merge_columns(parts)) is not UNSET:
        return joined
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


def merge_column(values: list[Any], lanes: Lanes, from_sizes: bool = False) -> Any:
    """One value from that of each lane. An item may be per-example itself, and hold more lanes.

    `from_sizes` says whether sizes alone have decided which lane has which.
    """
    kinds = set(map(type, values))
    if is_host(kinds) and not (
        any(issubclass(kind, tuple) for kind in kinds) and _is_state(values)
    ):
        return number(values, lanes, from_sizes)
    if lanes.cohort.fork is not None and kinds == {tuple} and len(set(map(len, values))) == 1:
        return tuple(merge_column(list(own), lanes) for own in zip(*values, strict=True))
    if lanes.cohort.fork is not None and kinds == {Tensor}:
        with private.unobserved(), torch.enable_grad():
            if (lent := _lend_tensors(values, lanes)) is not None:
                return lent
    if kinds == {MaskedBatch} and lanes.cohort.fork is not None:
        with private.unobserved(), torch.enable_grad():
            if (lent := _lend_column(values, lanes)) is not None:
                return lent
    cohort = lanes.cohort
    before, cohort.split_by_sizes = cohort.split_by_sizes, from_sizes
    try:
        return merge(partition(values, lanes, id if kinds == {MaskedBatch} else key_of))
    finally:
        cohort.split_by_sizes = before


def _is_state(values: list[Any]) -> bool:
    """Whether tuples hold only tensors, as an LSTM's state does, and so may go into an op whole."""
    first = next(x for x in values if isinstance(x, tuple))
    return bool(first) and all(issubclass(type(x), Tensor) for x in first)


def _lend_tensors(values: list[Tensor], items: Lanes) -> MaskedBatch | None:
    """For the items of a fork that each have a tensor of their own from around it."""
    forms = {
        (x.dim(), x.dtype, x.device, x.layout is torch.strided and x.is_contiguous())
        for x in values
    }
    if len(forms) > 1 or not forms.pop()[3] or 2 * len(set(map(id, values))) <= len(values) + 1:
        return None
    if not all(twins.is_from_around(x, items) for x in values):
        return None
    lent = pack(values, items)
    if any(unused.BYPASSED in x.__dict__ for x in values):
        vars(lent)[unused.BYPASSED] = True
    return twins.Loan(values, lambda: dict(zip(items.ids.tolist(), values, strict=True))).cover(
        lent
    )


def _lend_column(values: list[MaskedBatch], items: Lanes) -> MaskedBatch | None:
    """For the items of a fork that each pick one of many batches from around it, as from a chart.

    It makes no set of lanes for each batch.
    """
    names = np.fromiter(map(id, values), np.uintp, len(values))
    _, firsts, picks = np.unique(names, return_index=True, return_inverse=True)
    picks, firsts = firsts.argsort().argsort()[picks], np.sort(firsts)  # Not in the order of ids.
    batches = [values[at] for at in firsts.tolist()]
    tensors, holders = [x._rows for x in batches], [x._layout.lanes for x in batches]
    forms = {(x.shape[1:], x.dtype, x.device, provenance.MARK in x.__dict__) for x in tensors}
    cohort, *others = {own.cohort for own in holders}
    if len(batches) < 2 or len(forms) > 1 or forms.pop()[3] or others:
        return None
    if cohort.fork is items.cohort.fork or any(x._axes or x._permuted for x in batches):
        return None
    Lanes.union(holders).require(items)
    counts, width = np.array([own.count for own in holders]), holders[0].total
    held = np.concatenate([own.ids for own in holders]) + width * np.arange(len(counts)).repeat(
        counts
    )
    wanted = picks * width + items.owners(holders[0])
    index = held.searchsorted(wanted).clip(max=len(held) - 1)
    if (held[index] != wanted).any():
        return None
    is_read = np.bincount(index, minlength=len(held)) > 0
    for at in np.flatnonzero(~np.logical_and.reduceat(is_read, counts.cumsum() - counts)).tolist():
        unused.watch(tensors[at])

    def route(bits: int) -> list[int]:
        return [
            (items.where(picks == at) & items.some(bits & items.bits)).owning(own).bits
            for at, own in enumerate(holders)
        ]

    rows = unused.routed(torch.cat(tensors), route)
    lent = wrap(reread(rows, index_tensor(index, rows.device)), Layout.of(items))
    unused.copied(lent._rows, rows, lambda: index, counts.tolist())
    lent._recipe = None if all(map(strides.is_contiguous, batches)) else strides.UNKNOWN
    lenders = list(map(aliases.root_of, batches))
    return twins.Loan(lenders, lambda: dict(zip(items.ids.tolist(), values, strict=True))).cover(
        lent
    )


def _merge_columns(parts: Parts) -> Any:
    """The merged value, if some part is a column and the others can join it. Otherwise `UNSET`."""
    if not any(type(value) is Grouped and value._is_column for _, value in parts):
        return UNSET
    found: dict[int, Any] = {}
    for lanes, value in parts:
        if type(value) in (Number, Grouped):
            own = None if lanes - value._lanes else column(value, lanes)
        else:
            own = [value] * lanes.count if is_host({type(value)}) and value is not UNSET else None
        if own is None:
            return UNSET
        found.update(zip(lanes.ids.tolist(), own, strict=True))
    lanes = _union(parts)
    return merge_column([found[lane] for lane in lanes.ids.tolist()], lanes)


def _union(parts: Parts) -> Lanes:
    lanes, running = Lanes.union(part for part, _ in parts), ACTIVE.get()
    return running if running is not None and running == lanes else lanes  # It has cached maps.


def _are_alike_numbers(parts: Parts) -> bool:
    """As `_are_alike_batches`, for counters and indices."""
    kinds = set()
    for lanes, x in parts:
        kind = type(x)
        if kind is Number and lanes.cohort is x._held.cohort and not lanes.bits & ~x._held.bits:
            kind = x._kind
        if kind not in DTYPES or not lanes.bits:
            return False
        kinds.add(kind)
    return len(kinds) == 1


def _merge_numbers(parts: Parts) -> Any:
    lanes, found = _union(parts), dict[int, Any]()
    for part, value in parts:
        own = value._own(part) if type(value) is Number else itertools.repeat(value)
        found.update(zip(part.ids.tolist(), own, strict=False))
    values = list(map(found.__getitem__, sorted(found)))
    return number(values, lanes, _is_from_sizes(parts, lanes))


def _are_alike_batches(parts: Parts) -> bool:
    """A quick test for the usual case, in which there is nothing to sort out."""
    for lanes, x in parts:
        if type(x) is not MaskedBatch or not lanes.bits:
            return False
        held = x._layout.lanes
        if (lanes if lanes.cohort is held.cohort else lanes.owning(held)).bits & ~held.bits:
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
    if isinstance(value, tuple) and not getattr(value, "__dict__", None):
        return tuple if isinstance(value, torch.Size) else type(value), len(value)
    if copy and isinstance(value, list):
        return list
    if copy and isinstance(value, dict) and type(value).__init__ is dict.__init__:
        return dict, tuple(value)
    if isinstance(value, (str, bytes, torch.device)):
        return type(value), value
    return key_of(value)


def _merge_alike(parts: Parts, copy: bool) -> Any:
    first = parts[0][1]
    lanes = _union(parts)
    exact = not isinstance(first, (MaskedBatch, Number)) or first._lanes == lanes
    if exact and all(value is first for _, value in parts):
        return first
    if isinstance(first, Number) or type(first) in DTYPES:
        return _merge_numbers(parts)
    if isinstance(first, Tensor):
        # A merge is not an op of the user's, so their `no_grad` must not cut the graph.
        with private.unobserved(), torch.enable_grad():
            merged = merge_tensors(parts, lanes)
            twins.link_twins(merged, parts)
            if any(unused.BYPASSED in vars(x) for _, x in parts):
                vars(merged)[unused.BYPASSED] = True
            strides.inherit(merged, parts)
        if _is_from_sizes(parts, lanes):
            provenance.mark(merged)
        return merged

    def item(key: Any) -> Any:
        return merge([(part, value[key]) for part, value in parts], copy)

    if isinstance(first, dict):
        return {key: item(key) for key in first}
    if isinstance(first, list) and any(
        isinstance(value, UnevenList) or len(value) != len(first) for _, value in parts
    ):
        return UnevenList([e for part, value in parts for e in entries_of(value, part)], lanes)
    if isinstance(first, (tuple, list)):
        joined = rebuild(first, [item(index) for index in range(len(first))])
        if not copy and joined:
            identity.link_tuples(joined, parts)
        return joined
    return first


def _is_from_sizes(parts: Parts, lanes: Lanes) -> bool:
    return lanes.cohort.split_by_sizes and provenance.is_from_sizes([value for _, value in parts])


def merge_tensors(parts: Parts, lanes: Lanes) -> MaskedBatch:
    """Merge tensors of one rank with one concatenation and one gather."""
    if len(parts) == lanes.count and all(type(x) is Tensor for _, x in parts):
        packed = pack([x for _, x in sorted(parts, key=lambda part: part[0].bits)], lanes)
        unused.copied_plain(packed._rows, [x for _, x in parts])
        return packed
    batches = [shared(value, part) for part, value in parts]
    if len({(x._axes, x._rows.shape[1:]) for x in batches}) > 1:
        uneven = [
            dim
            for dim, sizes in enumerate(zip(*(x._sizes() for x in batches), strict=True))
            if not all(isinstance(size, int) and size == sizes[0] for size in sizes)
        ]
        batches = [make_dynamic(x, uneven) for x in batches]
    axes, holders = batches[0]._axes, [x._layout.lanes for x in batches]
    for (part, _), held, x in zip(parts, holders, batches, strict=True):
        if (part if part.cohort is held.cohort else part.owning(held)).count < held.count:
            unused.watch(x._rows)
    index = None if axes else _static_index([part for part, _ in parts], holders)
    layout, index = (
        (Layout.of(lanes), index) if index is not None else _index(parts, batches, lanes)
    )
    rows = torch.cat([x._rows for x in batches])
    rows = unused.joined(rows, [part for part, _ in parts], holders)
    # In a fork, several items may have their owner's value.
    taken = (
        reread(rows, index_tensor(index, rows.device)) if lanes.cohort.fork else take(rows, index)
    )
    unused.copied(taken, rows, lambda: index, [x._rows.size(0) for x in batches])
    unused.copied_plain(taken, [x for _, x in parts])
    return wrap(taken, layout, axes)


def _static_index(parts: list[Lanes], holders: list[Lanes]) -> Ints | None:
    """`_index` in a few passes over a table of flags, where each example has one row."""
    fork, width = parts[0].cohort.fork, -(-parts[0].total // 8)
    if len(parts) < 3 or len(parts) * width > _MOST_FLAGS // 8:
        return None
    for part, held in zip(parts, holders, strict=True):
        if held.cohort.fork is not fork:
            return None
        held.require(part)
    packed = b"".join([lanes.bits.to_bytes(width, "little") for lanes in (*parts, *holders)])
    flags = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    wanted, held_flags = flags.reshape(2, len(parts), -1)
    rows = held_flags.cumsum(dtype=np.int64).reshape(wanted.shape)
    return rows.T[wanted.T.view(np.bool_)] - 1  # type: ignore[no-any-return]


def _index(parts: Parts, batches: list[MaskedBatch], lanes: Lanes) -> tuple[Layout, Ints]:
    """The merged layout, and where its rows lie among those of all the batches."""
    axes, offset = batches[0]._axes, 0
    starts = np.empty(lanes.total, np.int64)
    sizes = [np.empty(lanes.total, np.int64) for _ in axes]
    for (part, _), x in zip(parts, batches, strict=True):
        own = x._layout
        positions = own.lanes.positions(part)
        starts[part.ids] = offset + (own.starts[positions] if axes else positions)
        for merged, size in zip(sizes, own.sizes, strict=True):
            merged[part.ids] = size[positions]
        offset += own.total if axes else own.lanes.count
    layout = Layout.of(lanes, [size[lanes.ids] for size in sizes])
    return layout, spans(starts[lanes.ids], layout.counts) if axes else starts[lanes.ids]
