"""Run a loop's body once, on the items of all examples."""

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from matchbox.diagnostics import report
from matchbox.flow.forks import attempts, items
from matchbox.flow.forks.attempts import Attempt
from matchbox.flow.forks.effects import Effects, Withheld
from matchbox.flow.forks.results import Results
from matchbox.flow.per_group import active
from matchbox.masked import MaskedBatch
from matchbox.state.call import CALL
from matchbox.state.lanes import Fork, Lanes
from matchbox.values.base import PerExample
from matchbox.values.grouped import Grouped
from matchbox.values.lists import Entries, entries_of, sequence
from matchbox.values.number import Number
from matchbox.values.uneven_iteration import closed_over

CALL_WEIGHT = 4
LISTED, STORED = object(), object()  # For the outputs that go into a list and into a dict.
_WIDEST = 2**15
_SUMMED = (torch.float32, torch.float64)  # Halves must round after each term, as the loop's do.


def site_of(function: Any) -> int:
    """What stands for a loop: the code of its body."""
    code: CodeType | type = getattr(function, "__code__", type(function))
    return id(code)


def forked(
    iterable: Any,
    body: Callable[[Any], Sequence[Entries]],
    source: Any,
    weight: int = CALL_WEIGHT,
    starts: Sequence[Any] = (LISTED,),
    siblings: bool = False,
    check: Callable[[list[list[Any]]], bool] | None = None,
    is_lazy: bool = False,
) -> list[list[Any]] | None:
    """The lists that `body` makes from the items. None if the loop must run in order after all.

    Args:
        body: From an item to the entries that it adds to each output.
        source: The function that the user's code for one item lies in.
        weight: About how many ops that code has.
        starts: For each output that is only added up, what it is added to. Some of its terms may
            then be added up already.
        siblings: Whether the items are the calls of a recursion.
        check: Gets the lists, and says whether the fork can stand.
        is_lazy: Whether the loop's reader would run between one item and the next.
    """
    site, outer = site_of(source), CALL.get().speculation
    if outer is not None and outer.fork is not None:
        outer.reached.add(site)
    if weight < 2 or not attempts.is_allowed(site):
        return None
    lanes = active()
    if not (chunks := items.plan(iterable, lanes, _captures(source), weight, siblings)):
        return None
    done, outputs = Effects(), list[list[list[Any]]]()
    listed = getattr(iterable, "_items", None) if hasattr(type(iterable), "_peek") else iterable

    def may_change(made: list[list[Any]]) -> bool:
        """Whether neither the iterable nor the reader could have seen a change come about."""
        return listed is not None and (not is_lazy or _is_plain_sum(made[0], starts[0]))

    try:
        while len(outputs) < len(chunks):
            made = _run(chunks[len(outputs)], body, site, starts, siblings, done, may_change)
            if made is not None:
                outputs.append(made)
            elif (wanted := done.wanted) is None or wanted is listed:
                return None
            else:
                done.withheld[id(wanted)], done.wanted = Withheld(wanted), None
        lists = outputs[0]
        if len(outputs) > 1:
            lists = [_joined(own, lanes) for own in zip(*outputs, strict=True)]
        if check is not None and not check(lists):
            return None
        done.keep(lanes)
    finally:
        done.undo()
    for entry in report.loops():
        entry.forks += len(chunks)
        entry.items += sum(len(chunk.owners) for chunk in chunks)
    return lists


def _run(
    chunk: items.Items,
    body: Any,
    site: int,
    starts: Sequence[Any],
    siblings: bool,
    done: Effects,
    may_change: Callable[[list[list[Any]]], bool],
) -> list[list[Any]] | None:
    """One attempt. It adds its effects to `done`, or says there which list it wants withheld."""
    lanes = active()
    own = (fork := Fork(lanes, chunk.owners)).lanes()
    attempt = Attempt(site, own)
    speculation = attempt.speculation
    speculation.uniform = chunk.uniform
    try:
        # It may be meant to be cut short by a cache, which is filled only on the way back.
        if own.count > _WIDEST and speculation.first_of_its_site():
            attempt.give_up("the recursion has too many calls at one depth")
        made = [[entry for entry in found if entry[0]] for found in body(chunk.build(own))]
        results = Results(attempt, own, chunk.places)
        attempt.commit()
        # In lockstep, the results of a recursion could not be written to either.
        recursive = siblings or site in speculation.reached
        summed = [_are_terms(found, start) for found, start in zip(made, starts, strict=True)]
        listed = [x for found, sums in zip(made, summed, strict=True) if not sums for x in found]
        results.admit(listed, recursive or lanes.cohort.fork is not None, sum(summed))
        lists = [
            sequence([results.total(x, part) for part, x in found], lanes)
            if sums
            else results.as_list(found, by_place=siblings or start is STORED)
            for found, sums, start in zip(made, summed, starts, strict=True)
        ]
        changes = speculation.effects
        if changes and (changes.stores or changes.appends) and not may_change(lists):
            attempt.give_up("it changes something while an iterator is being read")
    except BaseException as error:
        if not attempt.fail(error):
            raise
        done.wanted = speculation.effects and speculation.effects.wanted
        return None
    if speculation.effects is not None:
        done.take(speculation.effects, fork)
    return lists


def _is_plain_sum(terms: list[Any], start: Any) -> bool:
    """Whether adding them up runs none of the user's code, and raises nothing that is caught."""
    values = [start, *(x for _, x in entries_of(terms, active()))]
    return CALL.get().catcher is None and all(isinstance(x, (Tensor, int, float)) for x in values)


def _joined(lists: Sequence[list[Any]], lanes: Lanes) -> list[Any]:
    return sequence([entry for own in lists for entry in entries_of(own, lanes)], lanes)


def _captures(function: Any) -> bool:
    """Whether a function's closure has something that may differ between examples."""
    if not hasattr(function, "__closure__"):
        return False
    return any(
        isinstance(x, PerExample) or (hasattr(type(x), "_kind") and not isinstance(x, type))
        for x in closed_over(function)
    )


def _are_terms(entries: Entries, start: Any) -> bool:
    """Whether adding these up among themselves first changes nothing but the rounding."""
    if (
        start is LISTED
        or start is STORED
        or not entries
        or not all(type(x) is MaskedBatch and not x._axes for _, x in entries)
    ):
        return False
    return all(x.dtype in _SUMMED and can_take(start, x.dtype) for _, x in entries) and (
        len({x.dtype for _, x in entries}) < 2
    )


def can_take(start: Any, dtype: torch.dtype) -> bool:
    """Whether a sum that begins with `start` has the dtype of its terms."""
    if type(start) is Grouped:
        return all(can_take(own, dtype) for _, own in start._groups)
    if type(start) in (int, float, Number):
        return True
    return isinstance(start, Tensor) and start.dtype is dtype
