"""Gather the items of all running examples into one value, with a lane for each item."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from matchbox import private
from matchbox.masked import MaskedBatch, unused, wrap
from matchbox.merge import merge, merge_column
from matchbox.outside import journal, places
from matchbox.state.lanes import Ints, Lanes
from matchbox.tracking import aliases, provenance, strides, twins
from matchbox.values import columns
from matchbox.values.base import PerExample, leaves
from matchbox.values.grouped import Grouped
from matchbox.values.layout import Layout, spans
from matchbox.values.lists import Entries, LocalList, UnevenList, by_position

_FORK_WEIGHT = 16  # A fork costs about as much as this many ops.
LARGE = 2**17  # Elements in one step. Beside such kernels, Python's time does not count.
_MOST = 2**16  # Lanes in one fork.
_MOST_WITHOUT_GRAD = 8  # Items of an example at once. With gradients, all are kept in any case.


class Items(NamedTuple):
    """The plan of a fork. An example's items are in the order of their `places`."""

    owners: Ints
    places: Ints
    build: Callable[[Lanes], Any]  # Makes the item, given the fork's lanes.
    uniform: bool = False  # Whether at each place all examples have the same item.


def plan(
    iterable: Any, lanes: Lanes, captures: bool, weight: int, siblings: bool = False
) -> list[Items]:
    """The forks that cover an iterable, or none if they would not pay. It is not advanced.

    `captures` says whether the loop's body has per-example values other than its item.
    """
    most = _MOST if torch.is_grad_enabled() else max(256, _MOST_WITHOUT_GRAD * lanes.count)
    if hasattr(type(iterable), "_peek"):
        iterable = iterable._peek(lanes)
    kind = type(iterable)
    if kind is MaskedBatch and iterable.dim():
        if (whole := _of_rows(iterable, lanes, most)) is not None:
            return whole
        kind = type(iterable := iterable.unbind(0))
    packed = iterable._packed if kind is UnevenList and not siblings else None
    if packed and (own := packed.as_items(lanes, most)) is not None:
        return [own]
    if (rows := _rows_of(iterable, lanes)) is not None:
        counts = np.array(list(map(len, rows)))
        if counts.sum() <= most:
            flat = list(itertools.chain.from_iterable(rows))
            if any(map(_is_code, set(map(type, flat)))):
                return []
            return _by_example(counts, lanes, lambda items: merge_column(flat, items))
        entries = by_position(rows, lanes)
    elif kind is UnevenList:
        entries = iterable._within(lanes)
    elif kind in (LocalList, list, tuple, range):
        if kind is list:
            journal.read(iterable)
        if (len(iterable) - 1) * weight < _FORK_WEIGHT or len(iterable) > _MOST:
            return []
        entries = [(lanes, item) for item in iterable]
    else:
        return []
    uniform = not any(isinstance(x, PerExample) for _, item in entries for x in leaves(item))
    if siblings:  # The callee comes first. What it gets may be shared, as a table is.
        pays = not uniform and _are_alike([(part, x[1:]) for part, x in entries], False, True)
    else:
        pays = (captures or not uniform) and _are_alike(entries, uniform, False)
    if len(entries) < 2 or not pays:
        return []
    return [_by_place(chunk, uniform) for chunk in _chunks(entries, most)]


def _rows_of(iterable: Any, lanes: Lanes) -> list[Any] | None:
    """Each lane's own sequence, if those are at hand."""
    if type(iterable) is UnevenList and iterable._is_by_example():
        return list(map(iterable._lists(lanes).__getitem__, lanes.ids.tolist()))
    rows = iterable._column(lanes) if type(iterable) is Grouped else None
    if rows is None or not columns.SEQUENCES.issuperset(map(type, rows)):
        return None
    journal.read_columns(rows, [places.WHOLE] * len(rows), lanes)
    return rows


def _by_example(counts: Ints, lanes: Lanes, build: Callable[[Lanes], Any]) -> list[Items]:
    if counts.max() < 2:
        return []
    return [Items(lanes.ids.repeat(counts), spans(np.zeros_like(counts), counts), build)]


def _of_rows(whole: MaskedBatch, lanes: Lanes, most: int) -> list[Items] | None:
    """The rows of a batch of sequences are its items already."""
    if whole._axes != (0,) or not strides.is_contiguous(whole):
        return None
    with private.unobserved():
        x = whole._narrow(lanes)
    if x._layout.total > most:
        return None

    def build(items: Lanes) -> MaskedBatch:
        with private.unobserved():
            item = wrap(unused.lent(x._rows, lanes, items), Layout.of(items))
            provenance.mark(item, vars(x._rows).get(provenance.MARK))
        return twins.Loan([aliases.root_of(whole)]).cover(item)

    return _by_example(x._layout.counts, lanes, build)


def _is_code(kind: type) -> bool:
    """Different modules or functions would be called one after another all the same."""
    return any("__call__" in vars(base) for base in kind.__mro__[:-1]) and kind is not Grouped


def _are_alike(entries: Entries, uniform: bool, any_size: bool) -> bool:
    """Whether merging the items gives small values that one op can work on."""
    forms: dict[int, Any] = {}
    first = list(leaves(entries[0][1])) if entries else []
    with private.unobserved():
        for _, item in entries[1:]:
            for at, (x, other) in enumerate(zip(leaves(item), first, strict=False)):
                if x is other:  # If that holds throughout, it is not merged.
                    continue
                for y in (x, other):
                    if type(y) is MaskedBatch and not any_size:
                        form = y._axes, y._rows.shape[1:], y._rows.dtype
                        if forms.setdefault(at, form) != form or y._rows.numel() > LARGE:
                            return False
                    elif _is_code(type(y)) or _is_shared(y, uniform):
                        return False
    return True


def _is_shared(x: Any, uniform: bool) -> bool:
    """Whether this is a tensor or a table that would only be copied for each example."""
    if isinstance(x, PerExample):
        return False
    if isinstance(x, Tensor):
        return uniform or x.numel() > LARGE // 64
    return uniform and type(x) not in (int, float)


def _chunks(entries: Entries, most: int) -> Iterator[Entries]:
    start = size = 0
    for at, (part, _) in enumerate(entries):
        if size and size + part.count > most:
            yield entries[start:at]
            start, size = at, 0
        size += part.count
    yield entries[start:]


def _by_place(entries: Entries, uniform: bool) -> Items:
    counts = [part.count for part, _ in entries]

    def build(items: Lanes) -> Any:
        parts, start = [], 0
        for owners, value in entries:
            part = items.some((1 << owners.count) - 1 << start)
            vars(part).update(ids=items.ids[start : start + owners.count], _parents=owners)
            parts.append((part, value))
            start += owners.count
        return merge(parts)

    owners = np.concatenate([part.ids for part, _ in entries])
    return Items(owners, np.arange(len(entries)).repeat(counts), build, uniform)
