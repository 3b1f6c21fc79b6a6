"""`for` and `while`. A loop runs until its last example is done, and parks each as it finishes."""

from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from matchbox.diagnostics import report
from matchbox.errors import refusal
from matchbox.flow.containers.iterators import (
    Pulled,
    SharedIterator,
    Stream,
    needs_stream,
    positions,
    stream,
)
from matchbox.flow.effects import modes
from matchbox.flow.expressions.conditions import verdict
from matchbox.flow.per_group import active
from matchbox.flow.statements.frame import Frame, Parked, State, stow
from matchbox.masked import MaskedBatch
from matchbox.state.call import CALL
from matchbox.state.lanes import ACTIVE, Lanes, diverged
from matchbox.state.raising import Gone, go_on


def _pulls(items: Stream) -> Iterator[Pulled]:
    while True:
        lanes = active()
        pulled = items.pull(lanes)
        go_on(lanes)
        if not pulled[0]:
            return
        yield pulled


class Loop:
    """A `for` or `while` that sheds examples as they finish."""

    def __init__(self, frame: Frame, why: str, iterable: Any = (), named: bool = False) -> None:
        """`why` says, for `explain`, what the rewriter found to keep the steps in order.

        The iterable is `named` if it is no temporary, and so can be reached after the loop.
        """
        self._reported, self._why = report.loops(), why
        self._source: Stream | None = None  # Kept until all examples have finished and joined.
        if not isinstance(iterable, (list, MaskedBatch)) and needs_stream(iterable):
            self._source = stream(iterable)
        elif type(iterable) is GeneratorType and not named:
            self._source = SharedIterator(iterable)
        if self._source is None:
            self._items = positions(iterable, active())
        else:
            self._items = _pulls(self._source)
            frame.loops.append(self)
        self._shared = named and self._source is None and isinstance(iterable, Iterator)
        self._frame, self._lanes = frame, active()
        self._item: Any = None
        self._finished: Parked = []
        self._broken: Parked = []
        self._skipping: Parked = []
        self._pass, self._modes = self._lanes, modes.current()
        self._late: list[tuple[int, Lanes, State]] | None = None  # The last is the next to begin.
        self._steps = 0

    def stagger(self, state: State) -> None:
        """Have shorter examples begin later, if all then get one item, which needs no merge."""
        delays, lanes = self._source.delays() if self._source else {}, self._lanes
        starts = sorted((at, bits & lanes.bits) for at, bits in delays.items() if bits & lanes.bits)
        scope = CALL.get().scope  # A seeded generator has the loop's numbers while all draw.
        if len(starts) > 1 and not (scope and scope.seeded):
            (self._steps, first), kept = starts[0], stow(state)
            self._late = [(at, lanes.some(bits), kept) for at, bits in starts[:0:-1]]
            ACTIVE.set(lanes.some(first))

    def step(self, state: State) -> bool:
        """Move a `for` to its next item, if any example has one."""
        if not self._frame.live:
            return False
        if self._shared and diverged():
            raise refusal(
                "Only some examples advance this iterator, but all of them share it. "
                "Loop over a list of its items instead."
            )
        try:
            having, self._item = next(self._items, (None, None))
        except Gone:
            if not self._late:
                raise
            self._frame.live = False
            return True
        lanes = active()
        if having is not None and self._keep(lanes & having, lanes, state):
            return True
        if self._late:  # A pass in which no example runs, and at whose end the next ones begin.
            self._frame.park(self._finished, state)
        return bool(self._late)

    def item(self) -> Any:
        item, self._item = self._item, None
        return item

    def test(self, condition: Any, state: State) -> bool:
        """Whether any example stays in a `while`."""
        staying = verdict(condition)
        if isinstance(staying, bool):
            self._pass = active()
            if staying and self._reported:
                self._report()
            return staying
        return self._keep(staying, active(), state)

    def _keep(self, staying: Lanes, lanes: Lanes, state: State) -> bool:
        if not staying.bits:
            return False
        if staying.count != lanes.count:
            self._finished.append((lanes - staying, stow(state)))
        ACTIVE.set(staying)
        self._pass = staying
        if self._reported:
            self._report()
        return True

    def _report(self) -> None:
        for entry in self._reported:
            entry.reason = entry.reason or self._why
            entry.steps += 1
            entry.examples += self._pass.count

    def drop(self) -> None:
        self._items, self._source = iter(()), None

    def end(self) -> None:
        """After the join, since a generator's `finally` may assign variables."""
        if self in self._frame.loops:
            self._frame.release(self._frame.loops.index(self))
        self.drop()

    def leave(self, state: State) -> None:
        """`break`."""
        self._frame.park(self._broken, state)

    def skip(self, state: State) -> None:
        """`continue`."""
        self._frame.park(self._skipping, state)

    def rejoin(self, state: State) -> State:
        """The end of the body, where `continue` leads."""
        self._steps += 1
        if self._late and (
            self._late[-1][0] <= self._steps or not (self._frame.live or self._skipping)
        ):
            self._steps, lanes, kept = self._late.pop()
            self._skipping.append((lanes, kept))
            self._pass = Lanes.union([self._pass, lanes])
            self._items = _pulls(self._source)  # type: ignore[arg-type]
        return self._frame.join(self._skipping, state, self._pass)

    def finish(self, state: State) -> State:
        """The start of the `else` clause, for the examples that did not break."""
        return self._frame.join(self._finished, state, self._lanes)

    def join(self, state: State) -> State:
        self._broken += self._finished
        self._finished.clear()
        if self._pass.count < self._lanes.count or self._late is not None:
            modes.require(self._modes)
        return self._frame.join(self._broken, state, self._lanes)
