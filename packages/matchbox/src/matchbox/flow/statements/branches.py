"""`if`. When the examples disagree, each arm runs for its own, and the variables are merged."""

from typing import Any

from matchbox.flow.effects import modes
from matchbox.flow.expressions.conditions import verdict
from matchbox.flow.per_group import active
from matchbox.flow.statements.frame import Frame, Parked, State, fetch, stow
from matchbox.state.lanes import Lanes


class Branch:
    """An `if` on which the examples agree."""

    def __init__(self, then: bool, otherwise: bool) -> None:
        self.then, self.otherwise = then, otherwise

    def switch(self, state: State) -> State:
        return state

    def join(self, state: State) -> State:
        return state


_TAKEN, _SKIPPED = Branch(True, False), Branch(False, True)


class _SplitBranch(Branch):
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


def branch(frame: Frame, condition: Any, state: State) -> Branch:
    """Start an `if`. If the examples disagree, those of its first arm are left running."""
    taken = condition if type(condition) is bool else verdict(condition)
    if isinstance(taken, bool):
        return _TAKEN if taken else _SKIPPED
    return _SplitBranch(frame, active(), taken, state)
