"""Which examples are running, which take a branch, and which reach each item of a loop."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from matchbox import private
from matchbox.errors import refusal
from matchbox.flow import ledger
from matchbox.masked import MaskedBatch
from matchbox.outside import journal
from matchbox.state.lanes import ACTIVE, Lanes, running
from matchbox.values.base import unpack
from matchbox.values.grouped import Grouped
from matchbox.values.lists import LocalList, UnevenList
from matchbox.values.number import Number


def active() -> Lanes:
    lanes = ACTIVE.get()
    if lanes is None:
        raise refusal("This code was made under @matchbox.batch, and must run under it.")
    return lanes


def takers(condition: Any, lanes: Lanes) -> Lanes:
    """The lanes for which a condition holds."""
    if isinstance(condition, Grouped):
        parts = []
        for part, value in condition._within(lanes):
            if type(value) is bool or value is None:
                parts.append(part if value else part.some(0))
                continue
            with running(part):
                parts.append(takers(value, part))
        return lanes & Lanes.union(parts)
    if isinstance(condition, UnevenList):
        return lanes.where(condition._lengths(lanes) > 0)
    if isinstance(condition, MaskedBatch):
        with private.unobserved():
            x = condition._narrow(lanes)
            if x._rows.numel() != lanes.count or (x._axes and (x._layout.counts != 1).any()):
                raise refusal(
                    "A condition must have one element for each example. Use .any() or .all()."
                )
            return lanes.where(x._rows.bool().cpu().numpy().reshape(-1))
    if isinstance(condition, Number):
        numbers = unpack(condition, lanes)
        return lanes if all(numbers) else lanes.where(np.array(list(map(bool, numbers))))
    return lanes if condition else lanes.some(0)


def positions(iterable: Any, lanes: Lanes) -> Iterator[tuple[Lanes, Any]]:
    """The items of a loop, each with the lanes that get as far."""
    if isinstance(iterable, MaskedBatch):
        iterable = iterable.unbind(0)
    if isinstance(iterable, Grouped):
        entries = []
        for part, value in iterable._within(lanes):
            with running(part):
                entries += list(positions(value, part))
        iterable = UnevenList(entries, lanes)
    if not isinstance(iterable, (UnevenList, LocalList)):
        journal.read(iterable)
        return ((lanes, item) for item in ledger.read(iterable))
    return _list_positions(iterable, lanes)


def _list_positions(items: Any, lanes: Lanes) -> Iterator[tuple[Lanes, Any]]:
    """Goes by index, since the loop's body may change the list, or make it uneven."""
    index, edits, entries = 0, None, []
    while not isinstance(items, UnevenList):
        if index >= len(items):
            return
        yield lanes, items[index]
        index += 1
    while True:
        if items._edits != edits:
            edits, entries = items._edits, items._aligned(lanes)
        if index >= len(entries):
            return
        yield entries[index]
        index += 1
