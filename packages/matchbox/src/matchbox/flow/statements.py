"""Branches, loops and jumps. Each narrows the running examples, and merges where control joins.

The rewritten code hands over the variables at stake as a tuple, the *state*, and assigns what
it gets back. Examples that jump are *parked* with their state until their target is reached.
"""

from collections.abc import Iterator
from types import GeneratorType
from typing import Any

from matchbox.errors import is_partial, mark_partial, refusal
from matchbox.flow import ledger, modes
from matchbox.flow.expressions import verdict
from matchbox.flow.parking import fetch, stow
from matchbox.flow.paths import active, positions
from matchbox.flow.streams import Pulled, Shared, Stream, is_followed, stream
from matchbox.masked import MaskedBatch
from matchbox.merge import UNSET, merge
from matchbox.state.lanes import ACTIVE, Lanes, diverged
from matchbox.state.raising import Gone, abandon, go_on, survivors

State = tuple[Any, ...]
Parked = list[tuple[Lanes, State]]


class Frame:
    """One call of a rewritten function. `live` is false while every example is parked."""

    __slots__ = ("_captured", "_caught", "_entry", "_left", "_modes", "_returned", "live", "loops")

    def __init__(self) -> None:
        self.live = True
        self._entry = active()
        self._left = self._entry.count
        self._returned: list[tuple[Lanes, Any]] = []
        self._captured: Parked = []
        self._modes = [modes.current()]  # And those of the first return, which may be in a `with`.
        self._caught: BaseException | None = None
        self.loops: list[Loop] = []  # Those under way that read a stream.

    def release(self, depth: int) -> None:
        """Let go of the iterators of loops that have ended, so that a generator cleans up now."""
        while len(self.loops) > depth:
            self.loops.pop().drop()
            ledger.check()

    def resume(self, lanes: Lanes) -> None:
        self.live = lanes.bits != 0
        if self.live:
            ACTIVE.set(lanes)

    def park(self, parked: Parked, state: State) -> None:
        if self.live:
            parked.append((active(), stow(state)))
            self.live = False

    def join(self, parked: Parked, state: State, within: Lanes) -> State:
        """Go on with the running and the parked examples together."""
        if not parked:
            return state
        self.park(parked, state)
        self.resume(Lanes.union(lanes for lanes, _ in parked) & within)
        states = [(lanes, fetch(own, lanes)) for lanes, own in parked]
        parked.clear()
        return tuple(merge([(lanes, own[i]) for lanes, own in states]) for i in range(len(state)))

    def branch(self, condition: Any, state: State) -> "Branch":
        taken = condition if type(condition) is bool else verdict(condition)
        if isinstance(taken, bool):
            return _TAKEN if taken else _SKIPPED
        return _Split(self, active(), taken, state)

    def loop(self, iterable: Any = (), named: bool = False) -> "Loop":
        """Start a loop. A `named` iterable can be reached again after it."""
        if isinstance(iterable, (list, MaskedBatch)) or not is_followed(iterable):
            if named or type(iterable) is not GeneratorType:
                shared = named and isinstance(iterable, Iterator)
                return Loop(self, positions(iterable, active()), shared)
            iterable = Shared(iterable)
        loop = Loop(self, _pulls(source := stream(iterable)), False)
        loop.source = source  # Until the loop has ended for all examples, and they have joined.
        self.loops.append(loop)
        return loop

    def leave(self, value: Any, captured: State = ()) -> bool:
        """`return value`. True if no example is left anywhere in the function."""
        if value is UNSET:
            UNSET.fail()
        lanes = active()
        self._returned.append((lanes, value))
        self._left -= lanes.count
        if self._left and len(self._returned) == 1:
            self._modes.append(modes.current())
        if captured and (self._left or self._captured):
            self._captured.append((lanes, stow(captured)))
        self.live = not self._left
        return self.live

    def result(self) -> Any:
        if not self._returned:
            raise Gone
        return self._returned[0][1] if len(self._returned) == 1 else merge(self._returned)

    def close(self, captured: State = ()) -> State:
        """The function ends. Closures may outlive it, so the variables they read are merged."""
        if self._captured:
            self.live = False
            captured = self.join(self._captured, captured, self._entry)
        if self.loops:
            self.release(0)
        ACTIVE.set(survivors(self._entry))
        self._caught = None  # Its traceback holds the frame that holds this object.
        if len(self._returned) > 1:
            modes.require(*self._modes)
        return captured

    def drop(self, error: BaseException) -> bool:
        """Whether the running examples can wait for a handler, so that parked ones go on."""
        dropped = isinstance(error, Gone) or (self.live and abandon(error, active()))
        self.live &= not dropped
        return dropped

    def fail(self, error: BaseException, lanes: Lanes | None = None) -> None:
        """An exception leaves the function, or a block that `lanes` entered."""
        if active() != survivors(lanes or self._entry):
            mark_partial(error)
        self.doubt(error)

    def doubt(self, error: BaseException) -> None:
        self._caught = error if is_partial(error) else None

    def handled(self) -> None:
        """An exception may have been caught or suppressed, which takes every example along."""
        error, self._caught = self._caught, None
        if error is not None:
            raise refusal(
                f"This would handle {type(error).__name__} for all examples, though only some "
                "may have raised it, in a place that the others cannot go on from. Move the try "
                "closer to what raises, or test for the case with an if statement."
            ) from error


class Branch:
    """An `if` on which the examples agree."""

    def __init__(self, then: bool, otherwise: bool) -> None:
        self.then, self.otherwise = then, otherwise

    def switch(self, state: State) -> State:
        return state

    def join(self, state: State) -> State:
        return state


_TAKEN, _SKIPPED = Branch(True, False), Branch(False, True)


class _Split(Branch):
    """An `if` whose arms both run, each on its own examples."""

    def __init__(self, frame: Frame, lanes: Lanes, taken: Lanes, state: State) -> None:
        super().__init__(True, True)
        self._frame, self._lanes, self._rest = frame, lanes, lanes - taken
        self._before = stow(state)
        self._parked: Parked = []
        self._modes, self._by_sizes = modes.current(), lanes.cohort.split_by_sizes
        frame.resume(taken)

    def _end_arm(self) -> None:
        modes.require(self._modes)
        self._lanes.cohort.split_by_sizes = self._by_sizes

    def switch(self, state: State) -> State:
        self._end_arm()
        self._frame.park(self._parked, state)
        self._frame.resume(self._rest)
        before, self._before = self._before, ()
        return fetch(before, self._rest)

    def join(self, state: State) -> State:
        self._end_arm()
        return self._frame.join(self._parked, state, self._lanes)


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

    source: Stream | None = None

    def __init__(self, frame: Frame, items: Iterator[Pulled], shared: bool) -> None:
        self._shared = shared
        self._frame, self._lanes = frame, active()
        self._items = items
        self._item: Any = None
        self._finished: Parked = []
        self._broken: Parked = []
        self._skipping: Parked = []
        self._pass, self._modes = self._lanes, modes.current()

    def step(self, state: State) -> bool:
        """Move a `for` to its next item, if any example has one."""
        if not self._frame.live:
            return False
        if self._shared and diverged():
            raise refusal(
                "Only some examples advance this iterator, but all of them share it. "
                "Loop over a list of its items instead."
            )
        having, self._item = next(self._items, (None, None))
        lanes = active()
        return having is not None and self._keep(lanes & having, lanes, state)

    def item(self) -> Any:
        item, self._item = self._item, None
        return item

    def test(self, condition: Any, state: State) -> bool:
        """Whether any example stays in a `while`."""
        staying = verdict(condition)
        if isinstance(staying, bool):
            self._pass = active()
            return staying
        return self._keep(staying, active(), state)

    def _keep(self, staying: Lanes, lanes: Lanes, state: State) -> bool:
        if not staying.bits:
            return False
        if staying.count != lanes.count:
            self._finished.append((lanes - staying, stow(state)))
        ACTIVE.set(staying)
        self._pass = staying
        return True

    def drop(self) -> None:
        self._items, self.source = iter(()), None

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
        return self._frame.join(self._skipping, state, self._pass)

    def finish(self, state: State) -> State:
        """The start of the `else` clause, for the examples that did not break."""
        return self._frame.join(self._finished, state, self._lanes)

    def join(self, state: State) -> State:
        self._broken += self._finished
        self._finished.clear()
        if self._pass.count < self._lanes.count:
            modes.require(self._modes)
        return self._frame.join(self._broken, state, self._lanes)
