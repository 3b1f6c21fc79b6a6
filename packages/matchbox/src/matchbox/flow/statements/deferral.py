"""Loops in which some work feeds nothing but a sum, a list or a dict: a *sink*.

The rewriter has copied such work into a function, which puts its results in *outputs*. If it is
the loop's whole body, the loop forks. Otherwise the loop runs without it, and it forks afterwards
for all the steps at once.
"""

import operator
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matchbox import private, upcalls
from matchbox.flow.containers.local import LocalDict, UnevenContainer
from matchbox.flow.effects.sharing import visible_to
from matchbox.flow.expressions.comparisons import contains
from matchbox.flow.expressions.operators import add, operate
from matchbox.flow.expressions.subscripts import set_item
from matchbox.flow.forks import attempts
from matchbox.flow.forks.attempts import Attempt
from matchbox.flow.forks.items import LARGE
from matchbox.flow.forks.running import LISTED, STORED, forked, site_of
from matchbox.flow.per_group import active, fold
from matchbox.flow.statements.frame import Frame, State
from matchbox.masked import MaskedBatch
from matchbox.state.lanes import ACTIVE, Lanes
from matchbox.state.speculation import forbid
from matchbox.tracking import aliases, ownership, twins
from matchbox.values.base import leaves
from matchbox.values.columns import ATOMS
from matchbox.values.lists import Entries, LocalList, UnevenList, entries_of, evened, sequence
from matchbox.values.number import Number

_MOST_WAITING = 256  # Steps. Only an error in their work may be what ends the loop.
_MOST_KEPT = 2**21  # Elements of their inputs.
_SUMS: dict[str, Callable[[Any, Any], Any]] = {
    "+": add,
    "+=": add,
    "-": lambda left, right: operate(operator.sub, left, right),
    "-=": lambda left, right: operate(operator.sub, left, right),
}


def emit(output: Entries, value: Any) -> None:
    output.append((active(), value))


class _Sinks:
    """The variables that take a loop's outputs.

    `kinds` has "append", "store", "emit" or an operator for each. After their values comes a fresh
    object, which shows how many references a value has if its variable is its only name.
    """

    def __init__(self, kinds: Sequence[str], values: tuple[Any, ...]) -> None:
        counts = list(map(sys.getrefcount, values))
        self.kinds, self.values = kinds, values[:-1]
        self.can_wait = all(
            _can_wait(kind, value, count <= counts[-1])
            for kind, value, count in zip(kinds, values, counts, strict=False)
        )
        self.starts = [
            x if kind in _SUMS else STORED if kind == "store" else LISTED
            for kind, x in zip(kinds, values, strict=False)
        ]

    def totals(self, outputs: list[list[Any]]) -> State:
        """The part that may fail: the sums, and a look at the keys."""
        lanes, totals = active(), []
        for kind, value, output in zip(self.kinds, self.values, outputs, strict=True):
            if kind in _SUMS:
                terms = entries_of(output, lanes)
                if kind[1:] and not _adds_alike(value, terms):
                    forbid("adds in place what does not have the form of the sum")
                totals.append(fold(_SUMS[kind], terms, value))
            elif kind == "store":
                for part, pair in entries_of(output, lanes):
                    ACTIVE.set(part)
                    key, _ = pair
                    if contains(value, key) is not False:  # The loop may have read the old item.
                        forbid("replaces an item of a dict")
                ACTIVE.set(lanes)
        return tuple(totals)

    def store(self, outputs: list[list[Any]]) -> None:
        lanes = active()
        for kind, value, output in zip(self.kinds, self.values, outputs, strict=True):
            if kind == "emit":
                value += entries_of(output, lanes)
            elif kind == "append":
                _extend(value, evened(output, lanes), lanes)
            elif kind == "store":
                for part, pair in entries_of(output, lanes):
                    ACTIVE.set(part)
                    set_item(value, *pair)
                ACTIVE.set(lanes)

    def unchanged(self) -> State:
        return tuple(x for kind, x in zip(self.kinds, self.values, strict=True) if kind in _SUMS)


def _can_wait(kind: str, value: Any, has_one_name: bool) -> bool:
    """Whether the loop could not tell if this sink were changed only after it."""
    if kind in ("+", "-", "emit") or (
        kind in _SUMS and (type(value) in ATOMS or type(value) is Number)
    ):
        return True
    if not has_one_name:
        return False
    if kind == "append":
        return type(value) in (LocalList, UnevenList) and value._kind is list
    if kind == "store":
        return isinstance(value, (LocalDict, UnevenContainer)) and value._kind is dict
    return isinstance(value, Tensor) and _is_alone(value)


def _is_alone(x: Tensor) -> bool:
    """Whether nothing shows the difference between `x += y` and `x = x + y`."""
    with private.unobserved():
        if isinstance(x, MaskedBatch):
            has_twins = next(twins.live_twins(x, -1), None) is not None
            if x._origin is not None or aliases.views_of(x) or has_twins:
                return False
            x = x._rows
        else:
            scope: Any = ownership.current()
            copies = scope.copied.get(private.storage_id(x), ())
            if (
                not scope.owns(x)
                or not private.are_sole_owners([x])
                or any(ref() is not None for ref in copies)
            ):
                return False
        keeps = x.requires_grad and (
            x.is_leaf or not torch.is_grad_enabled() or private.is_hooked(x)
        )
        return not keeps


def _adds_alike(start: Any, terms: Entries) -> bool:
    """Whether `+=` gives what `+` does: no tensor would change its shape or dtype."""
    forms, values = set[Any](), [x for _, x in terms]
    with private.unobserved():
        for x in [start, *values]:
            if type(x) is MaskedBatch and not x._axes:
                forms.add((x._rows.shape[1:], x._rows.dtype))
            elif type(x) is Tensor:
                forms.add((x.shape, x.dtype))
            elif type(x) not in ATOMS and type(x) is not Number:
                return False
    only_tensors = all(type(x) in (MaskedBatch, Tensor) for x in values)
    return not forms or (len(forms) == 1 and forms.pop()[1].is_floating_point and only_tensors)


def _extend(target: Any, items: list[Any], lanes: Lanes) -> None:
    ownership.require_own_object(target)
    is_empty = type(target) is LocalList and not target and visible_to(target._held, lanes) == lanes
    if is_empty and type(items) is UnevenList:  # It takes over whichever form they have.
        target.__class__ = UnevenList
        target._become([], lanes)
        target._log, target._own, target._packed = items._log, items._own, items._packed
    else:
        target.extend(items)


def _outputs(body: Callable[..., None], count: int, *inputs: Any) -> list[Entries]:
    outputs: list[Entries] = [[] for _ in range(count)]
    body(*outputs, *inputs)
    return outputs


class ForkedLoop:
    """A `for` whose steps do not depend on each other. If it can, it runs as it is made."""

    def __init__(
        self,
        iterable: Any,
        body: Callable[..., None],
        weight: int,
        kinds: Sequence[str],
        sinks: State,
    ) -> None:
        own = _Sinks(kinds, sinks)
        self._rest, self.totals = iterable, own.unchanged()

        def check(outputs: list[list[Any]]) -> bool:
            attempt = Attempt(site_of(body))
            try:
                totals = own.totals(outputs)
                attempt.commit()
            except BaseException as error:
                if not attempt.fail(error):
                    raise
                return False
            self.totals = totals
            return True

        run = partial(_outputs, body, len(kinds))
        outputs = (
            forked(iterable, run, body, weight, own.starts, check=check) if own.can_wait else None
        )
        if outputs is not None:
            if hasattr(type(iterable), "_peek"):
                iterable.close()
            own.store(outputs)
            self._rest = ()

    def rest(self) -> Any:
        """What is left for the ordinary loop."""
        rest, self._rest, self.totals = self._rest, (), ()
        return rest


class Retried:
    """Statements that run as an attempt first, and in the ordinary way if that fails:

    while retried.again():
        try:
            ...
            retried.finish()
        except BaseException as error:
            state = retried.undo(error)
    """

    def __init__(self, frame: Frame, site: Any, wanted: bool = True) -> None:
        self.on = wanted and attempts.is_allowed(site)
        self._frame, self._depth, self._site = frame, len(frame.loops), site
        self._state: State = ()
        self._again = True

    def keep(self, state: State) -> None:
        """Take the variables that the statements assign. Otherwise old values would stay alive."""
        self._state = state if self.on else ()

    def again(self) -> bool:
        again, self._again = self._again, False
        if again and self.on:
            self._attempt = Attempt(self._site)
            self._attempt.speculation.hoists = type(self) is Hoisting
        return again

    def finish(self) -> Any:
        if self.on:
            self._attempt.commit()
            self._end()
            if (made := self._attempt.speculation.effects) is not None:
                made.keep(active())

    def _end(self) -> State:
        state, self._state, self.on = self._state, (), False
        return state

    def undo(self, error: BaseException) -> State:
        """The variables as they were. It raises the error unless that has only ended an attempt."""
        if not self.on:
            raise
        state = self._end()
        del self._frame.loops[self._depth :]
        self._frame.live = True
        if not self._attempt.fail(error):
            raise
        self._again = True
        return state


class Work(NamedTuple):
    """Some statements of a loop's body that no later step depends on."""

    body: Callable[..., None]
    sinks: tuple[int, ...]  # Which of the loop's sinks they feed.
    weight: int
    has_closures: bool  # If one outlives its step, it must see the loop's own variables.


class Hoisting(Retried):
    """A loop whose steps leave some `Work` for after it."""

    def __init__(
        self, frame: Frame, works: Sequence[Any], kinds: Sequence[str], sinks: State
    ) -> None:
        own = _Sinks(kinds, sinks)
        self._works = [Work(*work) for work in works]
        super().__init__(frame, ("hoisting", site_of(works[0][0])), own.can_wait)
        self._sinks: Any = own if self.on else None
        self._outputs: list[Entries] = [[] for _ in kinds]
        self._steps: list[Entries | None] = [None for _ in works]

    def defer(self, index: int, inputs: State) -> None:
        work, steps = self._works[index], self._steps[index]
        if any(hasattr(type(x), "__next__") for x in leaves(inputs)):
            forbid("keeps an iterator")
        if steps is None and work.weight > 1:
            self._steps[index] = []
        # The first step runs at once, so that work with an effect gives the attempt up early.
        if steps is None and not work.has_closures:
            work.body(*[self._outputs[sink] for sink in work.sinks], *inputs)
        else:
            waiting: Any = self._steps[index]
            waiting.append((lanes := active(), inputs))
            with private.unobserved():
                size = sum(x._rows.numel() for x in leaves(inputs) if type(x) is MaskedBatch)
            if len(waiting) == _MOST_WAITING or size > LARGE or size * len(waiting) > _MOST_KEPT:
                self._steps[index] = []
                self._run(work, waiting, Lanes.union(part for part, _ in waiting))
                ACTIVE.set(lanes)

    def finish(self, totals: State = ()) -> State:
        if not self.on:
            return totals
        lanes, sinks = active(), self._sinks
        for work, steps in zip(self._works, self._steps, strict=True):
            self._run(work, steps or [], lanes)
        outputs = [sequence(entries, lanes) for entries in self._outputs]
        totals = sinks.totals(outputs)
        super().finish()
        sinks.store(outputs)
        return tuple(totals)

    def _run(self, work: Work, steps: Entries, lanes: Lanes) -> None:
        def body(inputs: State) -> list[Entries]:
            return _outputs(work.body, len(work.sinks), *inputs)

        ACTIVE.set(lanes)
        own = [self._outputs[sink] for sink in work.sinks]
        starts = [self._sinks.starts[sink] for sink in work.sinks]
        if (
            lists := forked(UnevenList(steps, lanes), body, work.body, work.weight, starts)
        ) is not None:
            for output, items in zip(own, lists, strict=True):
                output += entries_of(items, lanes)
            return
        for part, inputs in steps:
            if work.has_closures:
                forbid("makes a function or a generator")
            ACTIVE.set(part)
            work.body(*own, *inputs)
        ACTIVE.set(lanes)

    def _end(self) -> State:
        self._sinks, self._outputs, self._steps = None, [], []
        return super()._end()


class Siblings(Retried):
    """Statements in which a function calls itself several times. The calls run first, together."""

    def __init__(self, frame: Frame, site: Any) -> None:
        super().__init__(frame, site_of(site))
        self._source = site
        self.calls: Entries = []  # Each has its number, the callee and the arguments.
        self._results: dict[int, Any] = {}

    def run(self, names: tuple[str, ...]) -> None:
        """`names` are those of the keyword arguments, which come last."""

        def body(item: Any) -> list[Entries]:
            func, *args = item
            given = len(args) - len(names)
            named = dict(zip(names, args[given:], strict=True))
            return [[(active(), upcalls.call(func, *args[:given], **named))]]

        lanes, calls = active(), self.calls.copy()
        self.calls.clear()
        lists = forked(
            UnevenList([(part, x[1:]) for part, x in calls], lanes),
            body,
            self._source,
            siblings=True,
        )
        if lists is None:
            self.finish()
        else:
            pairs = zip(calls, entries_of(lists[0], lanes), strict=True)
            self._results = {x[0]: result for (_, x), (_, result) in pairs}

    def result(self, index: int, is_last: bool) -> Any:
        result = self._results.pop(index)
        if is_last:
            self.finish()
        return result

    def _end(self) -> State:
        self._results, self.calls = {}, []
        return super()._end()
